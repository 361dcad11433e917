"""Refusing, before anything is written, the trees and paths that couldn't be restored."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxpipe.errors import JaxpipeError
from jaxpipe.runtime import transfer
from jaxpipe.runtime.checksums import LeafKey
from jaxpipe.trees import KeyPath, is_key, named_leaves

ARRAYS = (jax.Array, np.ndarray, np.generic)
PLAIN = (int, float, str)

# TensorStore's limits. A name leaves room in its 65,535 bytes for the index of a chunk.
_MAX_NAME_BYTES, _MAX_DIMENSIONS = 64_000, 32

_NOT_UTF8 = re.compile(r"[\ud800-\udfff]")

_BAD_IN_A_PATH = re.compile(r"\[[^/]+\]|\\|\.__lock(?=/|$)|" + _NOT_UTF8.pattern)
"""Orbax takes brackets for a pattern when it collects its files. TensorStore reserves the rest."""


def key_of(path: KeyPath) -> LeafKey:
    """What Orbax keeps of a leaf's path, where keys, indices and attributes are all alike."""
    return tuple(jax.tree_util.keystr((step,), simple=True) for step in path)


def is_empty(leaf: Any) -> bool:
    return 0 in getattr(leaf, "shape", ())


def refuse_path(path: str) -> None:
    if found := _BAD_IN_A_PATH.search(path):
        raise JaxpipeError(
            f"Orbax can't read back what it writes to {path!r}, because of the {found[0]!r} in "
            "it. Save to a path without that."
        )


def refuse_tree(tree: Any, can_hold: Callable[[np.dtype], bool]) -> None:
    """`can_hold` tells whether the storage has a dtype."""
    refuse_ambiguous_keys("tree", tree)
    named = named_leaves("tree", tree)
    transfer.refuse_unreadable(named)
    if all(is_empty(leaf) for _, leaf in named):
        raise JaxpipeError("The tree has nothing to save.")
    for name, leaf in named:
        _refuse_leaf(name, leaf, can_hold)
    _refuse_names(tree)


def refuse_ambiguous_keys(name: str, tree: Any) -> None:
    """A checkpoint keeps keys as text, so it can't tell 1 from "1", even as the key of a None."""
    try:
        ends = jax.tree.leaves_with_path(tree, is_leaf=lambda node: not jax.tree.leaves(node))
    except (TypeError, ValueError) as error:
        raise JaxpipeError(
            f"JAX can't flatten `{name}`: {error} Give each dict keys of one type."
        ) from error
    seen: dict[LeafKey, KeyPath] = {}
    for path, _ in ends:
        key = key_of(path)
        for depth in range(1, len(path) + 1):
            if (other := seen.setdefault(key[:depth], path[:depth])) != path[:depth]:
                first, second = (
                    name + jax.tree_util.keystr(tuple(p)) for p in (other, path[:depth])
                )
                raise JaxpipeError(f"A checkpoint can't tell {first} from {second}. Rename a key.")


def _refuse_leaf(name: str, leaf: Any, can_hold: Callable[[np.dtype], bool]) -> None:
    if not isinstance(leaf, ARRAYS + PLAIN):
        raise JaxpipeError(
            f"{name} is a {type(leaf).__name__}, and a checkpoint holds only real arrays, "
            "numbers and strings. Put None in its place."
        )
    if isinstance(leaf, np.ma.MaskedArray):
        raise JaxpipeError(f"{name} would lose its mask. Save its data and its mask as two leaves.")
    if is_empty(leaf) or is_key(leaf):
        return
    if isinstance(leaf, str) and not isinstance(leaf, np.generic):
        if _NOT_UTF8.search(leaf):
            raise JaxpipeError(f"{name} is not valid Unicode. Save its bytes as a uint8 array.")
        return
    array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    dtype = array.dtype.newbyteorder("=")
    if not (can_hold(dtype) and jax.extend.core.valid_jaxtype(np.zeros((), dtype))):
        raise JaxpipeError(
            f"{name} has dtype {array.dtype}, which a checkpoint can't hold. "
            "Convert it to a common one of JAX's types, or to a Python string."
        )
    if array.ndim > _MAX_DIMENSIONS:
        raise JaxpipeError(
            f"{name} has {array.ndim} dimensions, and a checkpoint holds at most "
            f"{_MAX_DIMENSIONS}. Reshape it."
        )


def _refuse_names(tree: Any) -> None:
    """Orbax names a leaf by its keys, joined by dots.

    An array's name is then a folder, so "a" and "a/" are one. A string's name is a JSON pointer
    into one document, so "a/b" lies inside "a", and "~" starts an escape.
    """
    files: dict[str, str] = {}
    strings: dict[str, str] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name, stored = "tree" + jax.tree_util.keystr(path), ".".join(key_of(path))
        if _NOT_UTF8.search(stored) or len(stored.encode()) > _MAX_NAME_BYTES:
            raise JaxpipeError(
                f"The keys of {name[:80]!a} must be valid Unicode, and at most "
                f"{_MAX_NAME_BYTES:,} bytes in all. Rename a key."
            )
        if (file := stored.rstrip("/")) in files:
            _refuse_pair(files[file], name)
        files[file] = name
        if isinstance(leaf, str):
            if re.search("~(?![01])", stored):
                raise JaxpipeError(f"Orbax can't put a string at {name}. Take '~' out of the key.")
            strings[stored] = name
    for stored, name in strings.items():
        for slash in re.finditer("/", stored):
            if (outer := stored[: slash.start()]) in strings:
                _refuse_pair(strings[outer], name)


def _refuse_pair(first: str, second: str) -> None:
    raise JaxpipeError(f"Orbax would write {first} and {second} to one file. Rename a key.")
