"""The sharding rule of each primitive."""

from collections.abc import Callable
from functools import partial

from jax.extend.core import Primitive

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.program import Op
from jaxpipe.ir.traits import declare_expensive
from jaxpipe.sharding.rule import Rule
from jaxpipe.sharding.rules import (
    custom,
    elementwise,
    halos,
    indexing,
    kernels,
    linalg,
    partitioned,
    products,
    random,
    reductions,
    shapes,
)
from jaxpipe.sharding.rules.common import RuleTable
from jaxpipe.target.work import WORK, stated_by_user
from jaxpipe.trees import accepts

__all__ = ["RULES", "register_rule", "rule_for"]

RULES: RuleTable = {
    **halos.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **kernels.RULES,
    **linalg.RULES,
    **partitioned.RULES,
    **products.RULES,
    **random.RULES,
    **reductions.RULES,
    **shapes.RULES,
}


def rule_for(op: Op) -> Rule | None:
    """How `op` can be split, or None if its primitive has no rule."""
    make = RULES.get(op.name)
    return halos.in_blocks(op, make(op)) if make else None


def register_rule(
    primitive: Primitive | str, rule: custom.UserRule, *, flops: Callable[[Op], float] | None = None
) -> None:
    """Says how a primitive can be split over devices, in place of any earlier rule.

    A string labels the dimensions of the operands and results, as in `einsum`. Dimensions with the
    same letter are split together, and each device runs the primitive on its parts. "_" marks a
    dimension that stays whole, and a leading "..." stands for shared batch dimensions:

    >>> jp.register_rule("my_rms_norm", "..._,_->..._")
    >>> jp.register_rule("my_matmul", "ij,jk->ik")

    **A letter that a result lacks says that the devices' results add up to the true one.** That
    holds for `j` above, but not for a maximum, a mean, or a product with a bias or an activation
    fused in: write "_" there. To catch such slips, a string may drop only a letter that two or more
    operands have, and none lacks. A `Rule` can state any other reduction.

    Args:
      primitive: The primitive, or its name.
      rule: A string, a `Rule`, or a function from an `Op` to either, for a rule that depends on the
        op's shapes or parameters.
      flops: A function from an `Op` to its floating-point operations, by which the cut and the plan
        time it. Count them from the shapes of `op.inputs`, which may be one device's. Without it,
        the primitive costs only the reading of its operands and the writing of its results, unless
        jaxpipe knows its work, or an earlier call gave it.

    Returns:
      Nothing. The rule holds for the steps that this process compiles from now on.

    Raises:
      JaxpipeError: If the rule is malformed. One that doesn't fit an op is refused when a step
        with that op is planned.
    """
    name = primitive.name if isinstance(primitive, Primitive) else primitive
    if not isinstance(name, str):
        raise JaxpipeError(
            f"register_rule takes a Primitive or its name, not {primitive!r}. "
            "jax.make_jaxpr shows the names of a function's primitives."
        )
    if not callable(rule):
        custom.check(name, rule)
    if not (flops is None or (callable(flops) and accepts(flops, 1))):
        raise JaxpipeError(
            f"flops={flops!r} for {name}. Pass a function of the op, such as "
            "lambda op: 4 * op.inputs[0].size."
        )
    RULES[name] = partial(custom.fit, rule)
    if flops:
        WORK[name] = partial(stated_by_user, flops)
        declare_expensive(name)
