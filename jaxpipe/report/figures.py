"""A plan's figures, as plain data. All bytes are those of one device."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from jaxpipe.target.allowance import Allowance
from jaxpipe.target.hardware import Hardware


@dataclass(frozen=True)
class Chunk:
    """A part of the model.

    Attributes:
      loop: The position of its loop in `Plan.loops`.
      index: Its position in the model.
      weights: The paths of the weights that it reads, other than those in `layers`.
      layers: For the path of each stack of layers, those that it runs.
      cost: Estimated operations for one micro-batch, with memory traffic and collectives counted
        in: its seconds on one device, times the hardware's `flops`.
      spans: Whether all ranks share its work. Each of them then lists it.
    """

    loop: int
    index: int
    weights: tuple[str, ...]
    layers: Mapping[str, tuple[int, ...]]
    cost: int
    spans: bool = False


@dataclass(frozen=True)
class Rank:
    """A place on the pipe axis, and the bytes that it needs. `Memory` has what it allocates."""

    chunks: tuple[Chunk, ...]
    cost: int
    state: int
    gradients: int
    stash: int


@dataclass(frozen=True)
class Memory:
    """What every device allocates. All run one program, so this includes padding.

    Attributes:
      state: The arguments that hold weights, or are fed back.
      gradients: The loops' accumulators.
      stash: Activations and hand-offs that wait for a later job.
      arguments: `state` and all other arguments.
      total: An estimate of the peak: the arguments, and all else that is live at the same time.
    """

    state: int
    gradients: int
    stash: int
    arguments: int
    total: int


@dataclass(frozen=True)
class Host:
    """What every device has in its host's memory. None of it is counted in `Memory`.

    Attributes:
      arguments: Those that the step takes in host memory.
      stash: The offloaded activations that wait for a later job of a pipeline.
      total: An estimate of the peak, with what is offloaded outside a pipeline's stash.
      copied: The bytes that cross the link to the host in a step, both ways together.
    """

    arguments: int
    stash: int
    total: int
    copied: int


@dataclass(frozen=True)
class LoopFigures:
    """A micro-batch loop, simulated in lock step on estimated costs.

    Attributes:
      schedule: The schedule's name, or None for a loop that is not pipelined.
      duration: In the unit of a chunk's cost.
      efficiency: The share of `duration` in which the average rank is busy.
      idle: For each rank, the share in which it is not.
      peak_activations: For each rank, in micro-batches of its part of the model.
    """

    where: str
    schedule: str | None
    microbatches: int
    duration: float
    efficiency: float
    idle: tuple[float, ...]
    peak_activations: tuple[float, ...]


@dataclass(frozen=True)
class CollectiveFigures:
    """One collective of the emitted program.

    Attributes:
      kind: The name of JAX's primitive.
      shape: Of one device's operand.
      phase: "forward", "backward" or "weight gradient" in a job, "hand-off" between jobs, and
        "step" outside the loops.
      runs: How often each rank runs it in a step.
      sent: The bytes that a device of the busiest rank sends in a step, if devices form a ring.
        That rank differs between collectives, so for a total see `Plan.sent`.
      conditional: Whether it is in a user's `cond` or `while`, which counts as running once.
      where: The user's line.
    """

    kind: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    phase: str
    runs: tuple[int, ...]
    sent: int
    conditional: bool
    where: str


@dataclass(frozen=True)
class Transfer:
    """Weights that travel in every step, and the bytes that a device sends for them.

    Between ranks, the `reason` is "dealt", "tied", "split at rest" or "on another rank". Within a
    rank it is "sharded". The way back of their gradients is not counted in `sent`.
    """

    weights: tuple[str, ...]
    reason: str
    axes: tuple[str, ...]
    sent: int


def paths_in(transfers: Iterable[Transfer]) -> list[str]:
    return list(itertools.chain.from_iterable(each.weights for each in transfers))


@dataclass(frozen=True)
class Unruled:
    """A primitive without a sharding rule: its operands are gathered, and every device runs it."""

    primitive: str
    where: str


@dataclass(frozen=True)
class Avoidable:
    """A cost that could be avoided: its `share` of the step, `what` it is, and the way out."""

    share: float
    what: str
    remedy: str
    where: str


@dataclass(frozen=True)
class Assumption:
    """An op whose time its shapes don't tell, and what it is `counted_as`."""

    op: str
    counted_as: str
    where: str


@dataclass(frozen=True)
class PlanFigures:
    """See `Plan`."""

    name: str
    mesh: Mapping[str, int]
    loops: tuple[LoopFigures, ...]
    ranks: tuple[Rank, ...]
    memory: Memory
    collectives: tuple[CollectiveFigures, ...]
    moved: tuple[Transfer, ...]
    gathered: tuple[Transfer, ...]
    unruled: tuple[Unruled, ...]
    sent: Mapping[str, int]
    hardware: Hardware | None
    seconds: float | None
    mfu: float | None
    allowance: Allowance | None
    fits: bool | None
    time: Mapping[str, float] | None
    avoidable: tuple[Avoidable, ...]
    assumptions: tuple[Assumption, ...]
    host: Host
