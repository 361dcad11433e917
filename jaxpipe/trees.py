"""Users' arguments: their names, their kinds, and the leaves of their pytrees."""

import inspect
import itertools
import math
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import jax
from jax.extend.core import valid_jaxtype
from jax.tree_util import GetAttrKey

from jaxpipe.errors import JaxpipeError

KeyPath = Sequence[Any]

Structure = Any
"""A `PyTreeDef`, which type checkers can't see into."""

_MOST_LISTED = 2**20


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def slashed(path: KeyPath) -> str:
    """A path as patterns see it, such as "layers/3/up/kernel"."""
    # Flax wraps an array in a box, whose attribute is no part of the weight's name.
    if path and isinstance(path[-1], GetAttrKey) and path[-1].name in ("value", "raw_value"):
        path = path[:-1]
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    """What `fn` calls its first `count` positional arguments, for error messages."""
    names = [p.name for p in parameters_of(fn) if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"args[{i}]" for i in range(len(names), count))][:count]


def in_signature_order(fn: Callable[..., Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """`kwargs` as a tree that flattens in the order of `fn`'s parameters, and then by name."""
    named = [p.name for p in parameters_of(fn) if p.name in kwargs] if len(kwargs) > 1 else []
    return OrderedDict((name, kwargs[name]) for name in [*named, *sorted(kwargs)])


def parameters_of(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """A function that has no signature, as one from C may not, is taken to accept anything."""
    try:
        return list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        return parameters_of(lambda *args, **kwargs: None)


def accepts(fn: Callable[..., Any], count: int) -> bool:
    """Whether the signature of `fn` allows `count` positional arguments."""
    try:
        inspect.signature(fn).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # It has no signature.
        pass
    return True


def path_text(path: Any) -> str:
    """A user's path to a file or a folder, as a string."""
    if not isinstance(path, str | os.PathLike):
        raise JaxpipeError(f"The path must be a string or a Path, not a {type(path).__name__}.")
    return os.fspath(path)


def named_leaves(name: str, tree: Any) -> list[tuple[str, Any]]:
    """Each leaf with the Python expression that reaches it, such as "batch['tokens']"."""
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return [(name + jax.tree_util.keystr(path), leaf) for path, leaf in leaves]


def listed(name: str, given: Any) -> list[Any]:
    """The option `name`, which may be one value, several, or None for none."""
    is_collection = isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0
    if isinstance(given, str | bytes) or not is_collection:
        return [] if given is None else [given]
    values = list(itertools.islice(given, _MOST_LISTED + 1))
    if len(values) > _MOST_LISTED:
        raise JaxpipeError(f"{name} lists too many values. The limit is {_MOST_LISTED:,}.")
    return values


def argnums(name: str, given: int | Iterable[int] | None, count: int) -> tuple[int, ...]:
    """The option `name` as positions among `count` arguments."""
    numbers = listed(name, given)
    for number in numbers:
        if not isinstance(number, int | Integral) or not -count <= int(number) < count:
            raise JaxpipeError(
                f"{name} names argument {number!r}, but the call has {count} positional "
                f"arguments. Count them from 0, and pass those that {name} names by position."
            )
    return tuple(dict.fromkeys(int(number) % count for number in numbers))


def indivisible_rows(name: str, rows: int, microbatches: int) -> str:
    """The start of the error for a leaf of the batch, up to the advice to pad it."""
    counts = divisors(rows)
    below, above = [n for n in counts if n < microbatches], [n for n in counts if n > microbatches]
    near = " or ".join(map(str, below[-1:] + above[:1]))
    other = f"Use microbatches={near}, or pad" if near else "Pad"
    return (
        f"{name} has {rows} rows, which {microbatches} micro-batches don't divide.\n"
        f"{other} the batch to {rows + microbatches - rows % microbatches} rows"
    )


def is_array(leaf: Any) -> bool:
    """Whether JAX takes a leaf, real or abstract, as an array. It does so with Python's numbers."""
    return isinstance(leaf, jax.ShapeDtypeStruct) or valid_jaxtype(leaf)


def is_key(leaf: Any) -> bool:
    """Whether a leaf, real or abstract, is an array of typed PRNG keys."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
