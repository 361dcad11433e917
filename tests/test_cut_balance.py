"""The automatic cut against explicit cuts near it, judged by the plan's own costs."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp


class Model(NamedTuple):
    """Without a `vocabulary`, there is no embedding and no head."""

    layers: int
    ranks: int
    hardware: str | None
    has_attention: bool = True
    width: int = 32
    vocabulary: int = 0
    is_scanned: bool = False
    is_plain: bool = True
    data: int = 1

    def block(self, x, p):
        def norm(x):
            return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5)

        if self.has_attention:
            qkv = (norm(x) @ p["qkv"]).reshape(*x.shape[:2], 6, -1)
            x = x + jax.nn.dot_product_attention(*jnp.split(qkv, 3, 2)).reshape(x.shape) @ p["out"]
        return x + jax.nn.gelu(norm(x) @ p["up"]) @ p["down"], None

    def loss(self, params, batch):
        x = params["embed"][batch] if self.vocabulary else batch
        if self.is_scanned:
            x, _ = lax.scan(self.block, x, params["layers"])
        else:
            for layer in params["layers"]:
                x, _ = self.block(x, layer)
        if not self.vocabulary:
            return (x**2).mean()
        scores = jax.nn.log_softmax(x @ params["head"])
        return -jnp.take_along_axis(scores, batch[..., None], -1).mean()

    def plan(self, **options):
        def array(*shape):
            return jax.ShapeDtypeStruct(shape, "float32")

        d, leading = self.width, [self.layers] if self.is_scanned else []
        layer = {"up": array(*leading, d, 4 * d), "down": array(*leading, 4 * d, d)}
        if self.has_attention:
            layer |= {"qkv": array(*leading, d, 3 * d), "out": array(*leading, d, d)}
        params = {"layers": layer if self.is_scanned else [layer] * self.layers}
        batch = array(16, d // 2, d)
        if self.vocabulary:
            params |= {"embed": array(self.vocabulary, d), "head": array(d, self.vocabulary)}
            batch = jax.ShapeDtypeStruct(batch.shape[:2], "int32")
        if self.is_plain:
            step, options = jax.value_and_grad(self.loss), {"microbatches": 8, **options}
        else:
            step = jp.value_and_grad(self.loss, microbatches=8)
        mesh = AbstractMesh((self.ranks, self.data), ("pipe", "data"))
        options = {"in_specs": (None, P("data")), "hardware": self.hardware, **options}
        return jp.parallelize(mesh, **options)(step).plan(params, batch)

    def segments(self, plan):
        """How many layers start in each rank's chunk, counting the embedding and the head too."""
        counts = []
        for [chunk] in (rank.chunks for rank in plan.ranks):
            firsts = "qkv" if self.has_attention else "up", "embed", "head"
            scanned = max(map(len, chunk.layers.values()), default=0)
            counts.append(scanned + sum(path.endswith(firsts) for path in chunk.weights))
        return counts


def near_cuts(counts):
    """The cuts in which one chunk has given a segment to another."""
    for giver, taker in itertools.permutations(range(len(counts)), 2):
        near = list(counts)
        near[giver] -= 1
        near[taker] += 1
        if near[giver]:
            yield near


def slowest(plan):
    return max(rank.cost for rank in plan.ranks)


def random_model(seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([32, 256, 2048]))
    return Model(
        layers=int(rng.integers(4, 8)),
        ranks=int(rng.integers(2, 4)),
        hardware=[None, "h100", "v5p"][seed % 3],
        has_attention=bool(rng.integers(2)),
        width=width,
        vocabulary=width * int(rng.choice([0, 2, 8, 24])),
        is_scanned=bool(rng.integers(2)),
        is_plain=bool(rng.integers(2)),
        data=int(rng.integers(1, 3)),
    )


@pytest.fixture(autouse=True)
def default_precision():
    with jax.default_matmul_precision("default"):
        yield


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("seed", range(12))
def test_no_near_cut_has_a_much_faster_slowest_chunk(seed):
    """The schedule is named, since a chunk costs a little more if its backward pass is split."""
    model = random_model(seed)
    chosen = model.plan(span=False, schedule="eager_1f1b")
    for counts in near_cuts(model.segments(chosen)):
        near = model.plan(cut=counts, schedule="eager_1f1b")
        assert slowest(chosen) <= 1.03 * slowest(near), (model, counts)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("layers", "ranks"), [(6, 3), (8, 4), (30, 2)])
@pytest.mark.parametrize("hardware", [None, "h100"])
def test_equal_layers_are_cut_evenly(layers, ranks, hardware):
    model = Model(layers, ranks, hardware)
    plan = model.plan()
    assert [len(rank.chunks[0].weights) for rank in plan.ranks] == [4 * layers // ranks] * ranks
    assert slowest(plan) < 1.1 * min(rank.cost for rank in plan.ranks)


def test_the_last_chunk_gets_no_more_layers_for_skipping_recomputation():
    """Its backward job runs its forward ops, so it is as long as the others' backward jobs."""
    model = Model(16, 2, "h100", has_attention=False, width=2048, is_scanned=True)
    chosen = model.plan(remat=True)
    assert model.segments(chosen) == [8, 8]
    assert chosen.seconds < model.plan(remat=True, cut=[7, 9]).seconds
