"""Which of a step's arguments are static or donated, by the rules of `jax.jit`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from jaxpipe.errors import JaxpipeError, did_you_mean
from jaxpipe.frontend.options import Options
from jaxpipe.trees import parameters_of

ArgumentKey = int | str
"""An argument of a call: its position, or its keyword."""

_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Marked:
    """Some parameters of a function.

    Attributes:
      positions: A negative one counts from the end of a call, for a function with `*args`.
      names: Their keywords.
    """

    positions: frozenset[int]
    names: frozenset[str]

    def within(self, count: int, kwargs: Mapping[str, Any]) -> list[ArgumentKey]:
        """Those that a call passes, if it has `count` positional arguments."""
        positions = {i % count for i in self.positions if -count <= i < count}
        return [*sorted(positions), *sorted(self.names.intersection(kwargs))]


def static_and_donated(fn: Callable[..., Any], options: Options) -> tuple[Marked, Marked]:
    """The parameters of `fn` that `options` make static, and those that they donate."""
    static = _marked(fn, "static", options.static_argnums, options.static_argnames)
    donated = _marked(fn, "donate", options.donate_argnums, options.donate_argnames)
    both = [*(static.names & donated.names), *(static.positions & donated.positions)]
    if both:
        raise JaxpipeError(f"The argument {both[0]!r} is both static and donated. Choose one.")
    return static, donated


def _marked(fn: Callable[..., Any], prefix: str, numbers: Any, names: Any) -> Marked:
    """Where only positions are given, the signature gives their names, and the other way round."""
    kinds = {parameter.name: parameter.kind for parameter in parameters_of(fn)}
    positional = [name for name in kinds if kinds[name] <= _Parameter.POSITIONAL_OR_KEYWORD]
    either = [name for name in kinds if kinds[name] is _Parameter.POSITIONAL_OR_KEYWORD]
    keywords = either + [name for name in kinds if kinds[name] is _Parameter.KEYWORD_ONLY]
    takes_more = _Parameter.VAR_POSITIONAL in kinds.values()
    takes_any_name = _Parameter.VAR_KEYWORD in kinds.values()

    count = len(positional)
    for number in numbers:
        if not isinstance(number, Integral) or not (takes_more or -count <= int(number) < count):
            raise JaxpipeError(
                f"{prefix}_argnums names argument {number!r}, but the step has {count} positional "
                f"arguments. Count them from 0, or give its name in {prefix}_argnames."
            )
    for name in names:
        if not isinstance(name, str) or not (takes_any_name or name in keywords):
            raise JaxpipeError(
                f"{prefix}_argnames names {name!r}, but the step's keywords are {keywords}."
                f"{did_you_mean(name, keywords)}"
            )

    positions = {int(number) if takes_more else int(number) % count for number in numbers}
    if not names:
        names = [name for name in either if positional.index(name) in positions]
    elif not numbers:
        positions = {positional.index(name) for name in either if name in names}
    return Marked(frozenset(positions), frozenset(names))
