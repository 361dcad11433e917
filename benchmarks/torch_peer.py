"""The same models in PyTorch, on one device and under `torch.distributed.pipelining`.

They use PyTorch's fused attention and fused AdamW, and stages that are balanced by cost.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining

from benchmarks.contenders import Reference
from benchmarks.models import ADAMW, Transformer
from benchmarks.timing import alternate

SCHEDULES = {
    "GPipe": (0, 1),
    "1F1B": (0, 1),
    "Interleaved1F1B": (0, 1, 0, 1),
    "InterleavedZeroBubble": (0, 1, 0, 1),
    "ZBVZeroBubble": (0, 1, 1, 0),
    "DualPipeV": (0, 1, 1, 0),
}
"""The rank of each stage."""

TRIAL_ROUNDS = 3


class Layer(nn.Module):
    def __init__(self, weights: dict[str, np.ndarray], heads: int) -> None:
        super().__init__()
        self.heads = heads
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(torch.tensor(weight)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = _normalize(x, self.norm1)
        q, k, v = (
            (h @ weight).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for weight in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2) @ self.out
        return x + F.gelu(_normalize(x, self.norm2) @ self.up, approximate="tanh") @ self.down


class Stage(nn.Module):
    """Part `number` of a model that is cut into `stages`."""

    def __init__(self, model: Transformer, number: int, stages: int, compiled: bool) -> None:
        super().__init__()
        params, cuts = model.init(), _cuts(model, stages)
        self.indices = range(cuts[number], cuts[number + 1])
        self.layers = nn.Sequential(*(Layer(_layer(params, i), model.heads) for i in self.indices))
        self.embeds = bool(model.vocabulary) and number == 0
        self.projects = bool(model.vocabulary) and number == stages - 1
        tied = self.embeds or self.projects
        self.embed = nn.Parameter(torch.tensor(params["embed"])) if tied else None
        for layer in self.layers if compiled else ():
            layer.compile()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.layers(F.embedding(x, self.embed) if self.embeds else x)
        return F.linear(_normalize(x), self.embed) if self.projects else x


class Trainer(ABC):
    """This process's stages, with their optimizer and the batch."""

    def __init__(self, model: Transformer, microbatches: int, stages: list[Stage]) -> None:
        self.microbatches, self.stages = microbatches, nn.ModuleList(stages)
        self.losses: list[torch.Tensor] = []
        self.x, self.y = (
            torch.from_numpy(array).to(torch.int64 if model.vocabulary else torch.float32)
            for array in model.batch(microbatches).values()
        )
        self.loss_fn = _cross_entropy if model.vocabulary else F.mse_loss
        self.optimizer = torch.optim.AdamW(
            self.stages.parameters(),
            lr=ADAMW["learning_rate"],
            betas=(ADAMW["b1"], ADAMW["b2"]),
            eps=ADAMW["eps"],
            weight_decay=ADAMW["weight_decay"],
            fused=True,
        )

    def __call__(self) -> None:
        self.losses.clear()
        self.optimizer.zero_grad()
        self.differentiate()
        self.optimizer.step()

    @abstractmethod
    def differentiate(self) -> None:
        """Fills in the gradients, and `losses`."""

    def compare(self, reference: Reference) -> Iterator[tuple[str, Any, Any]]:
        """The name, value and expected value of all that this process holds."""
        moments, state = reference.moments, self.optimizer.state
        if self.losses:
            yield "loss", torch.stack(self.losses).mean().item(), reference.loss
        for stage in self.stages:
            if stage.embed is not None:
                yield "embed", state[stage.embed]["exp_avg"], moments["embed"]
            for i, layer in zip(stage.indices, stage.layers, strict=True):
                for name, weight in layer.named_parameters():
                    yield f"{name} of layer {i}", state[weight]["exp_avg"], _layer(moments, i)[name]


class OneDevice(Trainer):
    def __init__(self, model: Transformer, microbatches: int, compiled: bool) -> None:
        super().__init__(model, microbatches, [Stage(model, 0, 1, compiled)])

    def differentiate(self) -> None:
        count = self.microbatches
        for x, y in zip(self.x.chunk(count), self.y.chunk(count), strict=True):
            loss = self.loss_fn(self.stages[0](x), y)
            (loss / count).backward()
            self.losses.append(loss.detach())


class Pipeline(Trainer):
    trial = ""
    """The times that made this schedule the choice."""

    def __init__(self, model: Transformer, microbatches: int, compiled: bool, name: str) -> None:
        ranks = SCHEDULES[name]
        mine = [number for number, rank in enumerate(ranks) if rank == dist.get_rank()]
        modules = [Stage(model, number, len(ranks), compiled) for number in mine]
        self.tied = [module for module in modules if module.embed is not None]
        for module in self.tied:
            module.embed = self.tied[0].embed
        super().__init__(model, microbatches, modules)

        stages = [
            pipelining.PipelineStage(module, number, len(ranks), torch.device("cpu"))
            for module, number in zip(modules, mine, strict=True)
        ]
        # Schedules scale gradients stage by stage, and would scale a shared weight's twice.
        self.schedule = getattr(pipelining, f"Schedule{name}")(
            stages if len(stages) > 1 else stages[0],
            microbatches,
            loss_fn=lambda *pair: self.loss_fn(*pair) / microbatches,
            scale_grads=False,
        )
        self.inputs = (self.x,) if 0 in mine else ()
        self.target = self.y if len(ranks) - 1 in mine else None

    def differentiate(self) -> None:
        shares: list[torch.Tensor] = []
        self.schedule.step(*self.inputs, target=self.target, losses=shares, return_outputs=False)
        self.losses += [share.detach() * self.microbatches for share in shares]
        if len(self.tied) == 1:
            dist.all_reduce(self.tied[0].embed.grad)


def fastest_pipeline(
    model: Transformer, microbatches: int, compiled: bool, scratch: Path
) -> Pipeline:
    """A fresh pipeline with the schedule that wins a short trial."""
    if not dist.is_initialized():
        store = dist.FileStore(str(scratch / "torch"), jax.process_count())
        dist.init_process_group(
            "gloo", store=store, rank=jax.process_index(), world_size=jax.process_count()
        )
    make = partial(Pipeline, model, microbatches, compiled)
    names = [name for name, ranks in SCHEDULES.items() if len(ranks) <= microbatches]
    if compiled:
        # PyTorch can't split the backward pass of a compiled layer.
        names = [name for name in names if "Zero" not in name and name != "DualPipeV"]
    seconds = alternate({name: make(name) for name in names}, TRIAL_ROUNDS)
    names.sort(key=lambda name: np.median(seconds[name]))
    winner = make(names[0])
    winner.trial = ", ".join(f"{name} {1e3 * np.median(seconds[name]):.0f}" for name in names)
    return winner


def _cuts(model: Transformer, stages: int) -> list[int]:
    """Each stage's first layer, and the end. A head counts as the layers that cost as much."""
    head = model.vocabulary / (12 * model.width + 2 * model.length)
    share = min((model.layers + head) / stages, model.layers / max(stages - 1, 1))
    return [*(round(share * number) for number in range(stages)), model.layers]


def _layer(params: Any, i: int) -> dict[str, np.ndarray]:
    layers = params["layers"]
    return layers[i] if isinstance(layers, list) else {name: layers[name][i] for name in layers}


def _normalize(x: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:], scale, eps=1e-6)


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())
