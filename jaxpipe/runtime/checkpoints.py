"""Checkpoints of the logical tree, which any mesh, schedule and number of hosts can resume."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxpipe.errors import JaxpipeError
from jaxpipe.runtime import caching, checksums, hosts, inventory, savable, shards, transfer
from jaxpipe.runtime.folders import Folder
from jaxpipe.runtime.savable import ARRAYS, PLAIN, is_empty
from jaxpipe.trees import Structure, is_key, named_leaves, path_text

_ATTEMPTS = 10
"""How often `restore` starts again because a save has replaced what it was reading."""


def save(path: str | os.PathLike[str], tree: Any, *, overwrite: bool = False) -> None:
    """Writes `tree` as an Orbax checkpoint, shard by shard. Every process must call it.

    >>> jp.save("latest", {"w": jnp.ones(2), "step": 7})
    >>> jp.save("latest", {"w": jnp.zeros(2), "step": 8}, overwrite=True)

    Args:
      path: A folder that all hosts see. An unfinished checkpoint there counts as absent.
      tree: A pytree of arrays, Python numbers and strings. The arrays may be on any devices.
      overwrite: Whether to replace a checkpoint at `path`. The old one is kept until the new one is
        complete. A folder that also holds anything else is refused.

    Returns:
      Nothing. The checkpoint is complete when the call returns.
    """
    storage, path = _storage(), _text_of(path)
    with jax.set_mesh(None), caching.only_if_safe(), _failing_as(f"write a checkpoint at {path}"):
        with hosts.together():
            folder = _folder_of(path)
            savable.refuse_path(str(folder.path) if folder else path)
            savable.refuse_tree(tree, storage.can_hold)
            if jax.process_index() == 0:
                _refuse_loss(path, folder, overwrite)
        writable = jax.tree.map(_writable, _boxed(tree))
        leaves = {savable.key_of(at): leaf for at, leaf in jax.tree.leaves_with_path(writable)}
        table, agree = checksums.table_of(leaves)
        with _draft_in(folder, overwrite) if folder else _draft_at(path) as draft:
            storage.write(draft, writable, table, in_place=not folder, replicas_agree=agree)
            with hosts.together():
                if jax.process_index() == 0:
                    _refuse_unreadable(path, draft, leaves, table)


def restore(path: str | os.PathLike[str], like: Any) -> Any:
    """The checkpoint at `path`. Each device reads only its part. Every process must call it.

    >>> jp.save("checkpoint", {"w": jnp.ones(2), "step": 7})
    >>> state = jp.restore("checkpoint", {"w": jnp.zeros(2), "step": 0})
    >>> state["w"].tolist(), state["step"]
    ([1.0, 1.0], 7)

    Args:
      path: As given to `save`.
      like: Gives the structure, and each leaf's type and place. It may be real, or abstract as
        `Step.place` returns it. What it leaves out, or has None for, is not read.

    Returns:
      A tree like `like`, with the saved values.
    """
    storage, path = _storage(), _text_of(path)
    savable.refuse_ambiguous_keys("like", like)
    with jax.set_mesh(None), caching.only_if_safe():
        for _ in range(_ATTEMPTS):
            with hosts.together(), _failing_as(f"read the checkpoint at {path}"):
                folder = _folder_of(path)
                version = folder.version() if folder else None
            source = version[0] if version else storage.remote(path)
            with contextlib.suppress(_Replaced):
                with _unchanged(folder, version):
                    reader = _open(path, source)
                with _unchanged(folder, version):
                    return _restore(path, reader, like)
    raise JaxpipeError(
        f"Saves replaced the checkpoint at {path} {_ATTEMPTS} times while it was being read. "
        "Save less often, or to a new path each time."
    )


def _restore(path: str, reader: Any, like: Any) -> Any:
    structure: Structure
    paths, structure = jax.tree.flatten_with_path(_boxed(like))
    leaves = {savable.key_of(path): leaf for path, leaf in paths}
    names = dict(zip(leaves, dict(named_leaves("like", like)), strict=True))
    with hosts.together():
        wanted = {}
        for key, leaf in leaves.items():
            if key in reader.leaves:
                wanted[key] = _request(path, names[key], leaf, reader.leaves[key])
            elif not is_empty(leaf):
                raise _missing(path, names[key], key, reader.leaves)
        found = _read(path, reader, wanted, names)
    if reader.checksums is not None:
        _refuse_damage(path, reader.checksums, {key: found[key] for key in wanted}, names)
    restored = structure.unflatten(_as(leaf, found.get(key)) for key, leaf in leaves.items())
    return restored[0] if _is_leaf(like) else restored


class _Replaced(Exception):
    """A save has replaced the checkpoint that was being read."""


@contextlib.contextmanager
def _unchanged(folder: Folder | None, version: Any) -> Iterator[None]:
    """Raises `_Replaced` on all processes if any sees another version after the block.

    The block may then have read parts of two checkpoints, so its result or error means nothing.
    `folder` is None for a URL, where a checkpoint is never replaced.
    """
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    if folder:
        changed = np.array([folder.version() != version], np.int32)
        if hosts.total(changed).any():
            raise _Replaced
    if failure:
        raise failure


def _storage() -> ModuleType:
    try:
        import jaxpipe.runtime.storage as storage
    except ModuleNotFoundError as error:
        raise JaxpipeError(
            f"Checkpoints need Orbax ({error}). Run: pip install 'jaxpipe[checkpoint]'"
        ) from error
    return storage


def _text_of(path: str | os.PathLike[str]) -> str:
    text = path_text(path)
    if re.match(r"(gs|s3):/[^/]", text):
        raise JaxpipeError(f"{text} lacks a slash, which pathlib drops. Pass a URL as a string.")
    return text


def _is_url(path: str) -> bool:
    return "://" in path


def _folder_of(path: str) -> Folder | None:
    """None for a URL."""
    return None if _is_url(path) else Folder(Path(os.path.realpath(path)))


def _is_leaf(tree: Any) -> bool:
    return jax.tree_util.all_leaves([tree])


def _boxed(tree: Any) -> Any:
    """`tree`, in a list if it is a bare leaf, since Orbax needs a container at the root."""
    return [tree] if _is_leaf(tree) else tree


def _brief(error: Exception) -> str:
    """The message of `error`, without the pages of context that TensorStore adds."""
    return str(error).split(" [")[0]


@contextlib.contextmanager
def _failing_as(action: str) -> Iterator[None]:
    try:
        yield
    except JaxpipeError:
        raise
    except (OSError, ValueError) as error:
        raise JaxpipeError(f"Can't {action}: {_brief(error)}") from error


def _refuse_loss(path: str, folder: Folder | None, overwrite: bool) -> None:
    """A save replaces all that is at its path. `folder` is None for a URL."""
    if folder:
        folder.refuse_loss(overwrite)
    elif re.fullmatch(r"\w+://[^/]*/*", path):
        raise JaxpipeError(f"{path} is a whole bucket. Save to a folder in it.")
    elif not inventory.is_vacant(_storage().remote(path)):
        raise JaxpipeError(
            f"{path} exists, and an object store can't replace it safely. Use a new path."
        )


@contextlib.contextmanager
def _draft_in(folder: Folder, overwrite: bool) -> Iterator[str]:
    """Where all processes write. Process 0 picks the place, and makes it the checkpoint."""
    with contextlib.ExitStack() as replacement:
        token = np.zeros(1, np.uint64)
        with hosts.together():
            if jax.process_index() == 0:
                token[0] = replacement.enter_context(folder.replacing(overwrite))
        yield str(folder.draft(int(hosts.total(token)[0])))
        with hosts.together():
            replacement.close()


@contextlib.contextmanager
def _draft_at(url: str) -> Iterator[str]:
    """An object store can't rename, so the draft is written in place."""
    with hosts.together():
        if jax.process_index() == 0:
            _refuse_loss(url, None, False)  # A save may have finished during the checksums.
            inventory.discard_unfinished(_storage().remote(url))
    yield url


def _refuse_unreadable(path: str, draft: str, leaves: dict[Any, Any], table: Any) -> None:
    """Opens what was written, since Orbax can report success for what it can't read."""
    try:
        reader = _storage().Reader(draft)
    except Exception as error:
        raise JaxpipeError(
            f"What was written for {path} can't be read back: {_brief(error)}"
        ) from error
    if reader.checksums != table or reader.leaves.keys() != leaves.keys():
        raise JaxpipeError(
            f"What was written for {path} reads back as another tree. If another job saves "
            "there, use another path."
        )


def _writable(leaf: Any) -> Any:
    """`leaf` in a form that Orbax accepts.

    Orbax refuses an array without elements, and one that a single host of several holds.
    """
    if is_empty(leaf):
        return None
    if isinstance(leaf, np.generic | bool):
        return np.asarray(leaf)
    if not isinstance(leaf, jax.Array) or jax.process_count() == 1:
        return leaf
    if leaf.committed and len(hosts.holders(leaf.sharding)) > 1:
        return leaf
    devices = np.array(sorted(jax.devices(), key=lambda device: device.process_index))
    everywhere = Mesh(devices.reshape(jax.process_count(), -1), ("hosts", "devices"))
    return transfer.reshard(leaf, everywhere)


def _open(path: str, source: Any) -> Any:
    with hosts.together(), _failing_as(f"read the checkpoint at {path}"):
        # Only the process that commits a save lists the folder, since a store's client may cache.
        if jax.process_index() == 0 and inventory.is_vacant(source):
            raise JaxpipeError(f"There is no checkpoint at {path}.")
    with hosts.together():
        try:
            return _storage().Reader(str(source))
        except Exception as error:
            raise JaxpipeError(
                f"{path} is not a whole checkpoint. Restore an earlier one.\n  {_brief(error)}"
            ) from error


def _missing(path: str, name: str, key: tuple[str, ...], saved: Any) -> JaxpipeError:
    nearest = difflib.get_close_matches("/".join(key), map("/".join, saved), cutoff=0)
    return JaxpipeError(
        f"The checkpoint at {path} has nothing for {name}. Its nearest leaves are "
        f"{', '.join(nearest)}. Give `like` the saved structure, or None for this leaf."
    )


def _request(path: str, name: str, like: Any, saved: Any) -> jax.ShapeDtypeStruct | None:
    """How to read the leaf `saved`, if it fits `like`. A string needs no instructions."""
    if not isinstance(like, (*ARRAYS, *PLAIN, jax.ShapeDtypeStruct)):
        raise JaxpipeError(f"{name} is a {type(like).__name__}, not an array. Put None there.")
    if _fits(like, saved):
        if isinstance(like, str):
            return None
        dtype = saved.dtype if type(like) in PLAIN else _stored(like).dtype
        return jax.ShapeDtypeStruct(saved.shape, dtype, sharding=_place_of(like))
    raise JaxpipeError(
        f"{name} is {_describe(like)}, but the checkpoint at {path} has {_describe(saved)} there. "
        "Restore it as it was saved, and convert it afterwards."
    )


def _place_of(like: Any) -> jax.sharding.Sharding | None:
    is_placed = isinstance(like, jax.ShapeDtypeStruct) or transfer.is_placed(like)
    return like.sharding if is_placed else None


def _stored(like: Any) -> Any:
    """Something with the shape and dtype that `like` would have in a checkpoint."""
    if is_key(like):
        return shards.raw(jax.ShapeDtypeStruct(like.shape, like.dtype))
    if isinstance(like, np.ndarray):  # The byte order isn't kept.
        return np.broadcast_to(np.zeros((), like.dtype.newbyteorder("=")), like.shape)
    return like if hasattr(like, "dtype") else np.asarray(like)


def _fits(like: Any, saved: Any) -> bool:
    """Whether the leaf `saved` can be restored as `like`, without changing its shape or type."""
    if isinstance(like, str) or not hasattr(saved, "dtype"):
        return isinstance(like, str) and not hasattr(saved, "dtype")
    stored, dtypes = _stored(like), [saved.dtype]
    if not isinstance(like, np.ndarray | np.generic):  # JAX narrows what it is given.
        dtypes.append(jax.dtypes.canonicalize_dtype(saved.dtype))
    if type(like) in PLAIN:  # A Python number has a kind, but no width.
        kind = jnp.integer if type(like) is int else jnp.floating
        return not saved.shape and jnp.issubdtype(saved.dtype, kind)
    return tuple(saved.shape) == stored.shape and stored.dtype in dtypes


def _describe(leaf: Any) -> str:
    if hasattr(leaf, "dtype"):
        return f"{leaf.dtype} of shape {tuple(leaf.shape)}"
    return f"a Python {type(leaf).__name__}" if isinstance(leaf, int | float) else "a string"


def _read(path: str, reader: Any, wanted: dict[Any, Any], names: dict[Any, str]) -> dict[Any, Any]:
    """Reads the `wanted` leaves. A failure is narrowed down by halves, as Orbax names no leaf."""
    try:
        return reader.read(wanted)
    except Exception as error:
        keys = list(wanted)
        if middle := len(keys) // 2:
            for half in keys[:middle], keys[middle:]:
                _read(path, reader, {key: wanted[key] for key in half}, names)
        what = names[keys[0]] if len(keys) == 1 else "the leaves"
        raise JaxpipeError(
            f"Can't read {what} from the checkpoint at {path}. If it is truncated or damaged, "
            f"restore an earlier one.\n  {_brief(error)}"
        ) from error


def _refuse_damage(
    path: str, table: checksums.Digests, found: dict[Any, Any], names: dict[Any, str]
) -> None:
    damaged = checksums.damaged(table, found)
    with hosts.together():
        if damaged:
            others = f", and so do {len(damaged) - 1} more" if len(damaged) > 1 else ""
            raise JaxpipeError(
                f"The checkpoint at {path} is damaged: {names[damaged[0]]} differs from its "
                f"checksum{others}. Restore an earlier one."
            )


def _as(like: Any, found: Any) -> Any:
    """What was read, as the kind of leaf that `like` is."""
    if is_empty(like):
        empty = np.zeros(_stored(like).shape, _stored(like).dtype)
        found = transfer.reshard(empty, _place_of(like))
    if isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return shards.typed(found if isinstance(found, jax.Array) else jnp.asarray(found), like)
    return np.asarray(found, like.dtype) if isinstance(like, np.ndarray) else type(like)(found)
