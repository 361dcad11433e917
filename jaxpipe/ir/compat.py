"""Everything that differs between the JAX versions that jaxpipe supports."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core


def unclose(jaxpr: Any) -> tuple[Any, Sequence[Any], Sequence[Any]]:
    """A jaxpr, closed or not, as (jaxpr, the variables of its constants, their values)."""
    consts = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    return jaxpr, jaxpr.constvars, consts


def constants_as_inputs(closed: Any, after: int) -> Any:
    """A closed jaxpr that takes the constants of `closed` as inputs, `after` its first ones."""
    jaxpr, constvars, _ = unclose(closed)
    inputs = [*jaxpr.invars[:after], *constvars, *jaxpr.invars[after:]]
    names = jaxpr.debug_info.with_unknown_names()
    return core.ClosedJaxpr(
        core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names), []
    )


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in params:  # 0.12
        consts, carries, _ = params["ft_in"].unpack()
        return len(consts), len(carries)
    return params["num_consts"], params["num_carry"]
