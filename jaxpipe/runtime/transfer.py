"""Moving arrays between the host, the ranks and the whole mesh, outside a step."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding


def put(leaves: Sequence[Any], shardings: Sequence[NamedSharding]) -> list[jax.Array]:
    """Each leaf with its sharding. A device receives only its own part."""
    return jax.device_put(list(leaves), list(shardings))


def gather(tree: Any) -> Any:
    """NumPy copies of every leaf of `tree`, on every host. Typed keys stay keys."""

    def fetch(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = fetch(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return np.array(leaf)

    return jax.tree.map(fetch, tree)
