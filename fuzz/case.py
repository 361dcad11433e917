"""A case: plain data that says what to run."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from fuzz.blocks import BLOCKS, CLASSES

Spec = tuple[tuple[str, ...], ...]
"""The mesh axes that split each dimension."""

Job = tuple[str, int, int]


@dataclass(frozen=True)
class Layer:
    block: str
    width: int
    hidden: int
    out: int
    owner: int
    """The layer whose weights this one reads: itself, or an earlier one."""
    stack: tuple[int, ...] = ()
    """The leading dimensions of stacked weights, which a scan runs over."""
    frozen: bool = False
    wrapper: str | None = None
    skip_from: int | None = None
    """An earlier layer, whose input is added to this one's."""
    marked: bool = False
    """Whether `boundary` comes before it: in a stack, before each of its layers."""
    pin: Spec | None = None
    inner_pin: Spec | None = None
    by_row: bool = False
    """Whether the block sees each row alone, under `vmap`, so that it can't mix rows."""
    repeats: int | None = None
    """An earlier layer that this one is a copy of, with the same specs, as in a Python loop."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        sizes = {"d": self.width, "o": self.out, "h": self.hidden, "1": 1, "3": 3}
        sizes |= {"a": 8, "f": 24}  # Attention's heads side by side, and a fused q, k and v.
        sizes |= {"k": 4, "t": 24}  # Two heads of keys, and the steps of a scan over time.
        sizes |= {"c": CLASSES, "e": CLASSES}  # Tensor parallelism splits only the experts, "e".
        weights = BLOCKS[self.block].weights
        return {name: (*self.stack, *map(sizes.__getitem__, weights[name])) for name in weights}


@dataclass(frozen=True)
class Model:
    layers: tuple[Layer, ...]
    length: int
    vocabulary: int
    head: str
    head_marked: bool
    label_lookup: str
    """How a cross-entropy finds each label's log-probability."""
    shifted: bool
    """Whether the logits lose their last position, and the labels their first."""
    weight_penalty: bool
    aux: dict[str, str]
    """The name of each aux output's reduction: over micro-batches, or in a plain step over rows."""

    @property
    def mixes_rows(self) -> bool:
        return any(BLOCKS[layer.block].mixes_rows and not layer.by_row for layer in self.layers)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each weight's shape, by a path that starts with its argument: "params" or "frozen"."""
        shapes: dict[str, tuple[int, ...]] = {
            "params/embed": (self.vocabulary, self.layers[0].width)
        }
        if self.head != "tied":
            shapes["params/head"] = self.layers[-1].out, self.vocabulary
        for i, layer in enumerate(self.layers):
            if layer.owner == i:
                prefix = f"{'frozen' if layer.frozen else 'params'}/layers/{i}"
                shapes |= {f"{prefix}/{name}": shape for name, shape in layer.shapes().items()}
        return shapes


@dataclass(frozen=True)
class Plain:
    """A step written for the whole batch, which `parallelize` cuts into micro-batches."""

    gradient: str
    """The function of JAX that takes it."""
    summed: bool
    """Whether the loss is a sum, which with its gradient is divided by the count afterwards."""
    names_batch: bool
    """Whether `split_argnums` is given."""
    time_major: tuple[str, ...]
    """The batch's leaves that are passed transposed, with a spec that shows their rows."""


@dataclass(frozen=True)
class Case:
    seed: int
    plain: Plain | None
    """None for a step that uses `jp.value_and_grad`."""
    model: Model
    mesh: dict[str, int]
    explicit_axes: bool
    microbatches: int
    rows: int
    """In the whole batch."""
    schedule: str | tuple[tuple[Job, ...], ...]
    chunks: int | None
    cut: str | list[int] | dict[str, int]
    hardware: str | None
    """What the cut and the schedule are chosen for. The step runs on CPUs all the same."""
    no_latency: bool
    """Whether that hardware has none, and slow matmuls, so that a small model counts as large."""
    slow_network: bool
    """Whether that hardware has a node for each rank, far apart, so that hand-offs are split."""
    as_on_gpus: bool
    """Whether the CPUs run the form of the program that GPUs get."""
    span: bool | str
    layout: str
    specs_as_rules: bool
    zero_axis: str | tuple[str, ...] | None
    fsdp_gather: str | None
    """If it is given, `zero_axis` is passed as `fsdp_axis`."""
    uneven_specs: bool
    """Whether specs keep the axes that don't divide their dimension."""
    state_in_host: bool
    """Whether the step fetches the optimizer's state from host memory, and returns it there."""
    remat: bool | str
    donate: bool
    by_name: bool
    """Whether static and donated arguments are given by their names, and not their numbers."""
    positional: int
    """How many of the train step's arguments are passed by position. The rest go by keyword."""
    ahead_of_time: bool
    """Whether `step.lower(...).compile()` is called in place of the step."""
    feed: str
    evaluation: str | None
    weighted: bool
    raw_key: bool
    key_in_tree: bool
    ambient_mesh: bool
    debug_nans: bool
    """Whether the step runs under `jax_debug_nans`, which must find none."""
    dtype: str
    level: str
    scaling: str | None
    optimizer: str
    overflow: bool
    """Whether the optimizer is shown an infinite gradient in the first step."""
    specs: dict[str, Spec] = field(default_factory=dict)
    """By the paths of `Model.shapes`, and "batch/tokens" and "batch/mask" with their rows first."""

    def __str__(self) -> str:
        model = _fields(self.model, "layers")
        layers = [f"  {i}: {_changed(layer)}" for i, layer in enumerate(self.model.layers)]
        options = [f"{k}: {v}" for k, v in (_fields(self, "model", "specs") | model).items()]
        specs = [f"  {path}: {spec}" for path, spec in self.specs.items()]
        return "\n".join([*options, "layers:", *layers, "specs:", *specs])


def _fields(item: Any, *but: str) -> dict[str, Any]:
    return {name: value for name, value in vars(item).items() if name not in but}


def _changed(layer: Layer) -> str:
    pairs = [(each, getattr(layer, each.name)) for each in dataclasses.fields(layer)]
    return " ".join(f"{each.name}={value}" for each, value in pairs if value != each.default)
