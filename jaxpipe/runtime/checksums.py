"""A checkpoint's checksums. Orbax has none for an array's data, so a flipped bit would restore.

A checksum is a leaf's fingerprint, which is the same for any sharding. With 64-bit types off, JAX
narrows a leaf as it is read, so a 64-bit leaf also has the checksum of its narrowed values.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxpipe.runtime import fingerprints, shards

LeafKey = tuple[str, ...]

Digests = dict[str, dict[str, str]]
"""A digest for each leaf, by its name in Orbax, and for each type that it can be restored as."""

_NARROWED = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}


def table_of(leaves: Mapping[LeafKey, Any]) -> tuple[Digests, bool]:
    """Also tells whether all replicas agree. Every process must call it.

    The table of process 0 is the one to save, since Orbax writes that process's host values.
    """
    arrays = {key: _as_array(leaf) for key, leaf in leaves.items()}
    forms = [(key, array.dtype.name) for key, array in arrays.items()]
    forms += [(key, _NARROWED[dtype]) for key, dtype in forms if dtype in _NARROWED]
    found = fingerprints.of([arrays[key] for key, _ in forms], [np.dtype(t) for _, t in forms])
    table: Digests = {".".join(key): {} for key in leaves}
    for (key, dtype), fingerprint in zip(forms, found, strict=True):
        if fingerprint:
            table[".".join(key)][dtype] = fingerprint.digest
    return table, all(each.replicas_agree for each in found if each)


def damaged(table: Digests, leaves: Mapping[LeafKey, Any]) -> list[LeafKey]:
    """Those of the restored `leaves` that aren't what was saved, as far as this process holds them.

    Every process must call it.
    """
    arrays = list(map(_as_array, leaves.values()))
    keys = []
    for key, array, found in zip(leaves, arrays, fingerprints.of(arrays), strict=True):
        saved = table.get(".".join(key), {}).get(array.dtype.name)
        if found and not (found.digest == saved and found.replicas_agree):
            keys.append(key)
    return keys


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, str):
        return np.frombuffer(leaf.encode(errors="surrogatepass"), np.uint8)
    return shards.raw(leaf) if isinstance(leaf, jax.Array) else np.asarray(leaf)
