"""Writing and reading a checkpoint's arrays. This is the one file that imports Orbax."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from jaxpipe.runtime import inventory
from jaxpipe.runtime.checksums import Digests, LeafKey
from jaxpipe.runtime.savable import key_of
from jaxpipe.trees import Structure

_CHECKSUMS = "jaxpipe_checksums_v1"

_READ_BYTES = 8 * 2**30
"""How much a process reads to its devices at a time.

A copy to a GPU goes through XLA's pool of pinned host memory, which has 64 GiB by default and also
holds offloaded state. Orbax's own limit won't do: it refuses a larger shard, and doesn't wait for
the copies.
"""


def can_hold(dtype: np.dtype) -> bool:
    """TensorStore lacks some of JAX's narrow types, such as uint4."""
    return isinstance(getattr(tensorstore, dtype.name, None), tensorstore.dtype)


def remote(url: str) -> Any:
    """`url` with the methods of a `pathlib.Path`."""
    return epath.Path(url)


class _LogicalArrays(ocp.type_handlers.ArrayHandler):
    """Written shard by shard, but listed as NumPy arrays, so reading them needs no devices."""

    def typestr(self) -> str:
        return "np.ndarray"


def write(
    path: str, tree: Any, checksums: Digests, *, in_place: bool, replicas_agree: bool
) -> None:
    """Every process writes its own shards.

    Args:
      in_place: For an object store, which can't rename. Whatever is at `path` is lost, and a commit
        file is added when all processes have finished. Otherwise `path` appears only then.
      replicas_agree: If so, a shard's replicas share the work of writing it. Otherwise the first
        writes it all, since the checksum is of that one.
    """
    # Orbax notes which arrays are typed keys in this store, whose class it doesn't export.
    store = getattr(ocp.type_handlers.get_type_handler(jax.Array), "_array_metadata_store", None)
    arrays = _LogicalArrays(
        enable_write_sharding_file=False,
        array_metadata_store=store,
        use_replica_parallel=None if replicas_agree else False,
    )
    args = ocp.args.PyTreeSave(tree, custom_metadata={_CHECKSUMS: checksums})
    commit = ocp.path.atomicity.CommitFileTemporaryPath if in_place else None
    # On GPUs, Orbax would copy all shards to pinned host memory at once, and overflow XLA's pool.
    # Its `save_device_host_concurrent_gb` doesn't prevent that: by default it exempts every array.
    handler = _handler(arrays, enable_pinned_host_transfer=False)
    note = inventory.IN_PLACE if in_place else None
    with ocp.Checkpointer(handler, temporary_path_class=commit) as checkpointer:
        checkpointer.save(path, args, force=in_place, custom_metadata=note)


class Reader:
    """A checkpoint, as one process reads it, without waiting for any other.

    Attributes:
      leaves: Orbax's description of each saved leaf. An array's has its shape and dtype.
      checksums: None if the checkpoint has none, as when plain Orbax wrote it.
    """

    def __init__(self, path: str) -> None:
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        self._handler = _handler(ocp.type_handlers.ArrayHandler(), multiprocessing_options=alone)
        self._path = epath.Path(path)
        described = self._handler.metadata(self._path)
        custom = described.custom_metadata
        self.checksums: Digests | None = (
            custom.get(_CHECKSUMS) if isinstance(custom, dict) else None
        )
        self._structure: Structure
        leaves, self._structure = jax.tree.flatten_with_path(described.tree)
        self.leaves = {key_of(path): leaf for path, leaf in leaves}

    def read(self, wanted: Mapping[LeafKey, jax.ShapeDtypeStruct | None]) -> dict[LeafKey, Any]:
        """Each wanted leaf: on devices if it comes with a sharding, and else on the host."""
        found = {}
        for batch in _batches(wanted):
            found.update(jax.block_until_ready(self._read(batch)))
        return found

    def _read(self, wanted: Mapping[LeafKey, jax.ShapeDtypeStruct | None]) -> dict[LeafKey, Any]:
        item = [self.leaves[key] if key in wanted else ocp.PLACEHOLDER for key in self.leaves]
        hows = [_how(wanted.get(key)) for key in self.leaves]
        args = ocp.args.PyTreeRestore(*map(self._structure.unflatten, (item, hows)))
        leaves = jax.tree.leaves_with_path(self._handler.restore(self._path, args=args))
        return {key_of(path): leaf for path, leaf in leaves if key_of(path) in wanted}


def _batches(wanted: Mapping[LeafKey, Any]) -> Iterator[dict[LeafKey, Any]]:
    """Splits `wanted` into parts of at most `_READ_BYTES`. A larger leaf is a part of its own."""
    batch: dict[LeafKey, Any] = {}
    total = 0
    for key, like in wanted.items():
        size = 0
        if like is not None and like.sharding is not None:
            shard = math.prod(like.sharding.shard_shape(like.shape)) * like.dtype.itemsize
            size = shard * len(like.sharding.addressable_devices)
        if batch and total + size > _READ_BYTES:
            yield batch
            batch, total = {}, 0
        batch[key] = like
        total += size
    if batch:
        yield batch


def _how(like: jax.ShapeDtypeStruct | None) -> Any:
    if like is None:
        return ocp.RestoreArgs()
    if like.sharding is None:
        return ocp.RestoreArgs(restore_type=np.ndarray, dtype=like.dtype)
    return ocp.ArrayRestoreArgs(sharding=like.sharding, global_shape=like.shape, dtype=like.dtype)


def _handler(arrays: Any, **options: Any) -> Any:
    handlers = ocp.type_handlers
    scalars = handlers.ScalarHandler()
    registry = handlers.create_type_handler_registry(
        (jax.Array, arrays),
        (np.ndarray, handlers.NumpyHandler()),
        (str, handlers.StringHandler()),
        *((kind, scalars) for kind in (int, float)),
    )
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **options)
