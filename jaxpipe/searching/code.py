"""A candidate as Python code, to paste into a script on the cluster."""

import keyword
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jax.sharding import PartitionSpec

from jaxpipe.frontend.specs import Rules
from jaxpipe.ir import compat
from jaxpipe.ir.layout import Sizes
from jaxpipe.searching.request import SAVE_PRODUCTS

_WIDTH, _LONGEST_LITERAL = 92, 400


def call_of_parallelize(
    name: str, sizes: Sizes, options: Mapping[str, Any], defaults: Mapping[str, Any]
) -> list[str]:
    """The lines that build the step. An option with no short literal reads `in_specs=in_specs`."""
    axes = ", ".join(f"{axis}={n}" for axis, n in sizes.items())
    lines = [f"jp.make_mesh({axes if all(map(_is_name, sizes)) else f'**{dict(sizes)!r}'}),", ""]
    for option, value in options.items():
        literal = _literal(value)
        if literal == repr(defaults[option]):
            continue
        text = f"{option}={literal if literal and len(literal) <= _LONGEST_LITERAL else option},"
        if lines[-1] and len(lines[-1]) + len(text) > _WIDTH:
            lines.append("")
        lines[-1] = f"{lines[-1]} {text}".lstrip()
    body = [f"    {line}" for line in lines]
    return ["step = jp.parallelize(", *body, f")({name if _is_name(name) else 'fn'})"]


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _literal(value: Any) -> str | None:
    """An expression for `value` that needs only `jax` and `jp`, if there is one."""
    if value is SAVE_PRODUCTS:
        return "jax.checkpoint_policies.dots_with_no_batch_dims_saveable"
    if type(value) in (bool, int, str, type(None)):
        return repr(value)
    if isinstance(value, Rules):
        if any(re.compile(x.pattern) != x for x, _ in value.entries):  # A pattern has flags.
            return None
        return _joined("jp.rules({})", [{x.pattern: spec for x, spec in value.entries}])
    if isinstance(value, PartitionSpec):
        return _joined("jax.P({})", compat.spec_entries(value))
    if type(value) is dict:
        pairs = [_joined("{}", pair, ": ") for pair in value.items()]
        return "{" + ", ".join(filter(None, pairs)) + "}" if all(pairs) else None
    if type(value) is list:
        return _joined("[{}]", value)
    return _joined("({},)" if len(value) == 1 else "({})", value) if type(value) is tuple else None


def _joined(form: str, items: Iterable[Any], between: str = ", ") -> str | None:
    parts = list(map(_literal, items))
    return form.format(between.join(filter(None, parts))) if all(parts) else None
