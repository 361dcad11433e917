"""A case's weights and batches, made with NumPy so that nothing is compiled for them."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from fuzz.case import Case


def nested(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The step's arguments as trees, from leaves by paths such as "params/layers/0/up"."""
    tree: dict[str, Any] = {"params": {}, "frozen": {}, "batch": {}}
    for path, leaf in leaves.items():
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = leaf
    return tree


def weights(case: Case) -> tuple[Any, Any]:
    """The trained weights and the frozen ones."""
    rng = np.random.RandomState(case.seed)  # NumPy keeps only this generator's streams fixed.
    leaves = {}
    for path, shape in case.model.shapes().items():
        own = shape
        if "layers" in path:
            own = shape[len(case.model.layers[int(path.split("/")[2])].stack) :]
        # Larger weights in the narrowest layers would let a repeated one overflow in a step.
        scale = max(own[-2], 4) ** -0.5 if len(own) > 1 else 0.3
        scale = 0.8 if path == "params/embed" else scale
        leaves[path] = np.asarray(rng.normal(0, scale, shape), "float32")
    tree = nested(leaves)
    return tree["params"], tree["frozen"]


def inputs(case: Case, step: int) -> tuple[Any, Any, float]:
    """A step's batch, its key, and what is added to one gradient before the optimizer sees it."""
    rng = np.random.RandomState([case.seed, step])
    shape = case.rows, case.model.length
    shares = rng.choice([0, 0.3, 0.7, 1], case.microbatches)
    mask = rng.uniform(size=shape) < np.repeat(shares, case.rows // case.microbatches)[:, None]
    mask[rng.randint(case.rows), 0] = True
    batch = {"tokens": rng.randint(case.model.vocabulary, size=shape, dtype="int32"), "mask": mask}
    if case.plain:
        batch |= {name: batch[name].T for name in case.plain.time_major}
    key: Any = rng.randint(2**32, size=2, dtype="uint32")
    spike = np.inf if case.overflow and step == 0 else 0.0
    return batch, key if case.raw_key else jax.random.wrap_key_data(key), spike


def spiked(grads: Any, spike: Any) -> Any:
    return grads | {"embed": grads["embed"] + spike}
