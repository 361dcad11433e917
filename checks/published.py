"""Plans training runs whose step times were published, and compares the times.

The runs in published.csv are Megatron-LM's on A100s, from Korthikanti et al., "Reducing Activation
Recomputation in Large Transformer Models", arXiv 2205.05198, tables 3 and 5. So this tests the
model of time, and says nothing of jaxpipe's own speed.
"""

import argparse
import csv
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks.models import OPTIMIZER, normalize, run_layers, train_step

TOLERANCE = 0.2
SMALLEST_RANKED = 10
"""The ranking of layouts is judged in the groups that have this many."""


@dataclass(frozen=True)
class Run:
    """A row of the table. `tp`, `pp` and `dp` are the mesh, and `vpp` the chunks on a rank."""

    group: str
    layers: int
    hidden: int
    ffn: int
    mlp: str
    heads: int
    vocab: int
    seq: int
    global_batch: int
    micro_batch: int
    tp: int
    pp: int
    vpp: int
    dp: int
    seq_parallel: int
    zero: int
    recompute: str
    attention: str
    gpu: str
    step_s: float

    @staticmethod
    def of(row: dict[str, str]) -> "Run":
        return Run(*(each.type(row[each.name]) for each in fields(Run)))

    @property
    def is_gpt(self) -> bool:
        """A GPT has dropout and a tied embedding. The other models are Llamas."""
        return self.mlp == "gelu"

    @property
    def is_stacked(self) -> bool:
        """Whether a chunk's layers are scanned, which is much faster to plan.

        A pipeline adds each layer's gradient in place, as these frameworks do. Without a pipeline,
        a scan would first stack the gradients, so there the layers are a list.
        """
        return self.pp > 1

    @property
    def specs(self) -> dict[str, P]:
        layers = (None,) * self.is_stacked
        return {
            r"/(qkv|up)$": P(*layers, None, None, "model"),
            r"/(out|down)$": P(*layers, "model", None),
            r"^(embed|head)$": P("model", None),
        }

    def plan(self) -> jp.Plan:
        """With a whole backward pass, as these frameworks run 1F1B, and equal numbers of layers."""
        mesh = AbstractMesh((self.pp, self.dp, self.tp), ("pipe", "data", "model"))
        microbatches = self.global_batch // (self.micro_batch * self.dp)
        gradient = jp.value_and_grad(self.loss, microbatches=microbatches, rng_argnums=2)
        step = jp.parallelize(
            mesh,
            in_specs=(jp.rules(self.specs), None, (P("data"), None)),
            schedule="interleaved" if self.vpp > 1 else "eager_1f1b",
            chunks=self.vpp,
            span=False,  # Megatron keeps the embedding and the head on one rank each.
            zero_axis="data" if self.zero else None,
            hardware=self.gpu,
            donate_argnums=(0, 1),
        )(train_step(lambda params, batch: gradient(params, *batch)))
        params = self.params()
        tokens = jax.ShapeDtypeStruct((self.global_batch, self.seq + 1), jnp.int32)
        return step.plan(
            params, jax.eval_shape(OPTIMIZER.init, params), (tokens, jax.random.key(0))
        )

    def params(self) -> dict[str, Any]:
        def weight(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jnp.float32)

        def layer(*stack: int) -> dict[str, Any]:
            return {
                "norms": [weight(*stack, self.hidden)] * 2,
                "qkv": weight(*stack, 3, self.hidden, self.hidden),
                "out": weight(*stack, self.hidden, self.hidden),
                "up": weight(*stack, 1 if self.is_gpt else 2, self.hidden, self.ffn),
                "down": weight(*stack, self.ffn, self.hidden),
            }

        counts = map(len, np.array_split(range(self.layers), self.pp * self.vpp))
        chunks = [layer(n) if self.is_stacked else [layer()] * n for n in counts]
        tables = ["embed"] if self.is_gpt else ["embed", "head"]
        return {"chunks": chunks} | {name: weight(self.vocab, self.hidden) for name in tables}

    def loss(self, params: Any, tokens: jax.Array, key: jax.Array) -> jax.Array:
        params = optax.tree.cast(params, jnp.bfloat16)
        layer = jax.checkpoint(self.layer) if self.recompute == "full" else self.layer
        x = self.stream(jp.shard(params["embed"][tokens[:, :-1]], P("data")))
        for i, chunk in enumerate(params["chunks"]):
            x = run_layers(partial(layer, key), chunk, jp.boundary(x) if i else x)
        logits = by_columns(self.norm(x, 1), params.get("head", params["embed"]).T[None])[0]
        logits = logits.astype(jnp.float32)
        right = jnp.where(tokens[:, 1:, None] == jnp.arange(self.vocab), logits, 0).sum(-1)
        return jnp.mean(jax.nn.logsumexp(logits, -1) - right)

    def layer(self, key: jax.Array, p: Any, x: jax.Array) -> jax.Array:
        """Only the time of the dropout masks counts, so all layers have one key."""
        keys = jax.random.split(key, 3)
        attend = jax.checkpoint(self.attend) if self.recompute == "selective" else self.attend
        if self.attention == "fused":
            attend = jp.as_kernel(self.attend, flops=0.5)
        qkv = by_columns(self.norm(x, p["norms"][0]), p["qkv"])
        mixed = attend(*qkv.reshape(*qkv.shape[:3], self.heads, -1), keys[0]).reshape(x.shape)
        x += self.dropout(self.stream(mixed @ p["out"]), keys[1])
        up = by_columns(self.norm(x, p["norms"][1]), p["up"])
        hidden = jax.nn.gelu(up[0]) if self.is_gpt else jax.nn.silu(up[0]) * up[1]
        return x + self.dropout(self.stream(hidden @ p["down"]), keys[2])

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, key: jax.Array) -> jax.Array:
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(self.seq, dtype=bool), scores, -1e9))
        return jnp.einsum("bhqk,bkhd->bqhd", self.dropout(weights.astype(v.dtype), key), v)

    def dropout(self, x: jax.Array, key: jax.Array) -> jax.Array:
        """A byte decides for each entry, as a framework's mask is a byte."""
        return x * (jax.random.bits(key, x.shape, jnp.uint8) > 25) if self.is_gpt else x

    def stream(self, x: jax.Array) -> jax.Array:
        return jp.shard(x, P("data", "model" if self.seq_parallel else None))

    def norm(self, x: jax.Array, scale: Any) -> jax.Array:
        return self.stream(normalize(x.astype(jnp.float32)).astype(x.dtype) * scale)


def by_columns(x: jax.Array, matrices: jax.Array) -> jax.Array:
    """The products of `x` with each of `matrices`, whose columns the model axis splits."""
    return jp.shard(jnp.einsum("btd,nde->nbte", x, matrices), P(None, "data", None, "model"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checks.published", description=__doc__)
    default = Path(__file__).with_suffix(".csv")
    parser.add_argument("table", nargs="?", type=Path, default=default, help="other runs")
    with parser.parse_args().table.open(encoding="utf-8", newline="") as file:
        runs = list(map(Run.of, csv.DictReader(file)))

    row = "{:<22}{:>4}{:>4}{:>4}{:>4}  {:<10}{:>10}{:>9}{:>8}".format
    print(row("run", "tp", "pp", "dp", "sp", "recompute", "measured", "planned", "error"))
    errors, groups = [], defaultdict(list)
    for run in runs:
        seconds = run.plan().seconds
        errors.append(seconds / run.step_s - 1)
        groups[run.group].append((seconds, run.step_s))
        layout = run.group, run.tp, run.pp, run.dp, run.seq_parallel, run.recompute
        times = f"{run.step_s:.2f} s", f"{seconds:.2f} s", f"{errors[-1]:+.0%}"
        print(row(*layout, *times), flush=True)

    median, worst = (of(map(abs, errors)) for of in (statistics.median, max))
    print(f"The median error is {median:.1%}, and the largest {worst:.1%}.")
    for name, times in groups.items():
        if len(times) >= SMALLEST_RANKED:
            loss = min(times)[1] / min(measured for _, measured in times) - 1
            print(
                f"{name}: the layout that is planned fastest ran {loss:.1%} slower than the best."
            )
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
