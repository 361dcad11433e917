"""A setting's time and memory in closed form, which is far quicker to find than its plan.

The estimates only decide the order in which settings are planned. The bounds rule settings out.

Say that one device needs 80 ms for a micro-batch, forward and backward, and that the model is cut
into 8 equal chunks on 4 ranks. A chunk then takes 10 ms. With 16 micro-batches a rank runs a chunk
32 times, and idles for as long as 3 take. So the loop takes 350 ms. `_rounds` counts
those 35, and `_seconds` adds hand-offs, the gradients' reduction and the optimizer.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

from jaxpipe import schedules
from jaxpipe.ir.layout import Sizes, entry_axes, ways
from jaxpipe.schedules import Schedule
from jaxpipe.searching.profile import Amounts, Profile
from jaxpipe.searching.request import Setting
from jaxpipe.searching.space import Space
from jaxpipe.target.timer import Timer


class _ScheduleModel(NamedTuple):
    """A schedule, roughly as its tables simulate for a transformer on p ranks.

    Attributes:
      bubble: A rank idles for this many times p - 1 rounds. See `_rounds`.
      held: It holds this many times p micro-batches of activations.
      kept: How much more than usual it keeps of each, for the weight gradients.
      is_split: Whether weight gradients are jobs of their own.
      has_phases: Whether forward and backward jobs have ticks of their own. If not, every hand-off
        is waited for.
    """

    bubble: float
    held: float
    kept: float = 1.0
    is_split: bool = False
    has_phases: bool = True

    @property
    def ticks(self) -> int:
        """The jobs that one chunk has for one micro-batch."""
        return 3 if self.is_split else 2


_SCHEDULES = {
    "gpipe": _ScheduleModel(1.0, math.inf),
    "1f1b": _ScheduleModel(1.0, 1.0, 1.3, True, False),
    "v_half": _ScheduleModel(1.0, 0.6, 1.8, True, False),
    **dict.fromkeys(
        ("zb_h1", "zb_interleaved", "zb_v"), _ScheduleModel(0.7, 1.0, 1.8, True, False)
    ),
}

_SPLITTING = 1.03
"""Split jobs stash more, and a tick with jobs of several kinds lasts as long as the longest."""

_RESIDUALS = 2
"""JAX's residuals are this many times as large as a stash, which leaves cheap values out."""

_TEMPORARIES = 3
"""A job holds about this many arrays as large as its largest."""

_CHEAP_OPS = 0.25
"""The share of a forward pass that a policy which saves products computes again."""


class Estimate(NamedTuple):
    """A step's time and a device's peak memory, and what neither can be less than."""

    seconds: float
    memory: float
    least_seconds: float
    least_memory: float


class _Mesh(NamedTuple):
    """What all settings with one mesh and one number of micro-batches have in common."""

    sizes: Sizes
    timer: Timer
    ranks: int
    microbatches: int
    amounts: Amounts
    hand_off: float  # Seconds.
    broadcast: float  # Seconds, to take a hand-off to all ranks.
    moving_layers: float  # Seconds, to send stacked layers to the ranks that run them, and back.


class _Split(NamedTuple):
    """A setting, in numbers.

    Attributes:
      chunks: On each rank.
      share: The slowest chunk's share of the model's work.
      own: The heaviest rank's share of the model.
      zero: Into how many parts the optimizer's state is split.
      fsdp: Likewise for the weights.
      moves_layers: Whether stacked layers travel to their ranks in every step.
    """

    chunks: int
    schedule: _ScheduleModel
    spans: bool
    share: float
    own: float
    zero: int
    fsdp: int
    moves_layers: bool


class Estimator:
    """Estimates the settings of `space`, on any number of devices."""

    def __init__(self, space: Space, profile: Profile) -> None:
        self.space, self.profile, self._hardware = space, profile, space.request.hardware
        self._mesh, self._gathers = cache(self._make_mesh), cache(self._time_gathers)
        self._timer = cache(lambda sizes: space.planner.neutral(dict(sizes), None).target.timer)
        self._slowest = cache(space.segments.slowest if space.segments else lambda *_: 1.0)

    def _make_mesh(self, sizes: tuple[tuple[str, int], ...], count: int | None) -> _Mesh:
        space, timer = self.space, self._timer(sizes)
        links, pipe = timer.links, timer.links.named((space.request.pipe_axis,))
        ranks = ways(pipe, links.sizes)
        amounts = self.profile.amounts(links, math.ceil(space.local_rows(links.sizes, count)))
        return _Mesh(
            links.sizes,
            timer,
            ranks,
            count or space.own_microbatches or 1,
            amounts,
            hand_off=links.seconds("ppermute", pipe, amounts.hand_off),
            broadcast=links.seconds("psum", pipe, amounts.hand_off),
            moving_layers=2 * links.seconds("all_to_all", pipe, amounts.operands / ranks),
        )

    def _time_gathers(self, sizes: tuple[tuple[str, int], ...], axes: tuple[str, ...]) -> float:
        """The seconds for each byte of a weight that is gathered over `axes`."""
        links, nbytes = self._timer(sizes).links, 1e9
        return links.seconds("reduce_scatter", links.named(axes), nbytes) / nbytes

    def moves_layers(self, setting: Setting) -> bool:
        """Whether stacked layers must travel to the ranks that run them, in every step."""
        ranks, segments = self._mesh(setting.sizes, setting.microbatches).ranks, self.space.segments
        if not (segments and segments.stacked and ranks > 1):
            return False
        chunks = chunks_of(setting.schedule, ranks, setting.chunks)
        return chunks > 1 or segments.stacked % ranks > 0

    def estimate(self, setting: Setting) -> Estimate:
        mesh = self._mesh(setting.sizes, setting.microbatches)
        chunks = chunks_of(setting.schedule, mesh.ranks, setting.chunks)
        name = setting.schedule if isinstance(setting.schedule, str) else ""
        schedule = _SCHEDULES.get(name, _ScheduleModel(1.0, 1 + 1 / chunks))
        if name == "zb_eager":
            schedule = _ScheduleModel(0.4, 1 + 1 / chunks, 1 + 1 / chunks, True)
        spans = bool(setting.span) and mesh.ranks > 1
        share = self._slowest(mesh.ranks * chunks, spans)
        fsdp_axes = entry_axes(setting.fsdp_axis)
        fsdp = ways(fsdp_axes, mesh.sizes)
        zero = ways({*fsdp_axes, *entry_axes(setting.zero_axis)}, mesh.sizes)
        own = max(share * chunks, 1 / mesh.ranks)
        split = _Split(chunks, schedule, spans, share, own, zero, fsdp, self.moves_layers(setting))

        hardware, amounts = self._hardware, mesh.amounts
        rate = hardware.peak * max(1.0, hardware.float8_speed) * hardware.sustained_flops
        ticks = mesh.microbatches * chunks * (mesh.ranks > 1)
        devices, (whole_state, unused) = math.prod(mesh.sizes.values()), self.profile.state
        copies = ways(unused, mesh.sizes) if zero == 1 else 1
        state = (amounts.weights / fsdp + amounts.moments / zero) / mesh.ranks
        return Estimate(
            self._seconds(setting, mesh, split),
            state + self._memory_beside_state(setting, mesh, split),
            self.profile.flops / devices / rate + ticks * mesh.timer.tick_seconds,
            whole_state * copies / devices,
        )

    def _seconds(self, setting: Setting, mesh: _Mesh, split: _Split) -> float:
        amounts, ranks, count = mesh.amounts, mesh.ranks, mesh.microbatches
        recomputed = _recomputed(setting, mesh, split, self.space.layers)
        # One micro-batch through the whole model, and the collectives after the loop.
        work = amounts.forward * (1 + recomputed) + amounts.backward
        reduction = amounts.reduction
        if split.fsdp > 1:
            per_byte = self._gathers(setting.sizes, entry_axes(setting.fsdp_axis))
            has_loop = setting.microbatches or self.space.own_microbatches
            is_by_layer = setting.fsdp_gather == "job" or not has_loop
            if is_by_layer and mesh.timer.platform.adds_in_products:
                # Prefetched, they hide behind the layers, but for a job's first and last.
                sent = per_byte * amounts.operands * (3 if setting.fsdp_gather == "job" else 2)
                bare = min(ranks * split.chunks / max(self.space.layers, 1), 1)
                work += sent - self._hardware.overlap * min(sent, work) * (1 - bare)
                reduction = 0.0
            elif setting.fsdp_gather == "job":
                sent = (2 + recomputed) * amounts.operands + amounts.gradients
                work += (1 - self._hardware.overlap) * per_byte * sent
                reduction = 0.0
            else:  # ZeRO would gather the weights in the type in which they are stored.
                reduction -= per_byte * max(amounts.weights - amounts.operands, 0)
        around, optimizer = max(reduction, 0.0) * split.own, amounts.optimizer / ranks / split.zero
        if ranks == 1:
            return count * work + around + optimizer

        platform, schedule = mesh.timer.platform, split.schedule
        chunk = work * split.share * (_SPLITTING if schedule.is_split else 1)
        rounds = _rounds(ranks, split.chunks, count, schedule)
        # The pipeline fills in the forward jobs of this many rounds, and drains in their others.
        filling = min(ranks * split.chunks, rounds)
        waits = schedule.ticks * rounds * mesh.hand_off
        if schedule.has_phases and platform.overlaps_hand_offs:
            late = max(mesh.hand_off - chunk / 3, 0.0)  # A forward job is a third of the chunk.
            waits = 2 * (filling * mesh.hand_off + (rounds - filling) * late)
        if split.moves_layers:
            around += mesh.moving_layers / split.fsdp
        if platform.overlaps_transfers:  # The first chunk's collectives have nothing beside them.
            around -= self._hardware.overlap * min(around, filling * chunk) * (1 - 1 / split.chunks)
        seconds = rounds * (chunk + schedule.ticks * mesh.timer.tick_seconds)
        seconds += waits + around + optimizer
        if split.spans and self.space.segments:
            # Each of the two ends meets its neighbour twice, forward and backward.
            seconds += count * (work * self.space.segments.ends / ranks + 4 * mesh.broadcast)
        return seconds

    def _memory_beside_state(self, setting: Setting, mesh: _Mesh, split: _Split) -> float:
        amounts, ranks = mesh.amounts, mesh.ranks
        copies = amounts.operands if split.moves_layers or split.fsdp > 1 else amounts.casts
        model = (copies + amounts.gradients) * split.own
        if setting.fsdp_gather == "job":
            model /= split.fsdp

        if ranks == 1:
            is_shrunk = self.space.layers and mesh.timer.platform.adds_in_products
            held, stash = 1.0, (1 if is_shrunk else _RESIDUALS) * amounts.stash
        else:
            held = min(mesh.microbatches, max(split.schedule.held * ranks, 1)) * split.schedule.kept
            stash = held * split.own * amounts.stash
        parts = max(ranks * split.chunks, self.space.layers)
        if setting.remat and parts > 1:
            # Only inputs and saved products wait, and one chunk or layer at a time has residuals.
            saved = 0.0 if setting.remat is True else min(amounts.products, amounts.stash)
            stash = held * (saved * split.own + parts / ranks * amounts.hand_off)
            stash += _RESIDUALS * amounts.stash * (1 / parts if self.space.layers else split.share)
        head = max(amounts.head_stash, 0) + _TEMPORARIES * amounts.head_largest
        working = max(_TEMPORARIES * amounts.largest, head / (ranks if split.spans else 1))
        results = amounts.results / ranks / split.zero
        return model + stash + working + amounts.inputs + results


def _rounds(ranks: int, chunks: int, microbatches: int, schedule: _ScheduleModel) -> float:
    """A loop's length in rounds. In a round, a chunk runs all its jobs for one micro-batch.

    The loop is as long as the longer of two paths through it:

    - One rank's. It works for a round on each of its `chunks` and each micro-batch, and idles while
      the pipeline fills and drains.
    - The last micro-batch's. It starts a round after the one before it. It then needs a forward
      tick and a backward tick in each chunk of the model, while no job waits for a weight gradient.

    On 4 ranks with 2 chunks each, 2 micro-batches give 2 * 2 + 3 = 7 rounds for the first, but
    1 + 8 = 9 for the second. From 4 micro-batches on, the first is as long.
    """
    of_a_rank = microbatches * chunks + schedule.bubble * (ranks - 1)
    of_the_last = microbatches - 1 + 2 * ranks * chunks / schedule.ticks
    return max(of_a_rank, of_the_last)


def _recomputed(setting: Setting, mesh: _Mesh, split: _Split, layers: int) -> float:
    """The share of the forward pass for which `remat` takes time again."""
    if not setting.remat:
        return 0.0
    share = 1.0 if setting.remat is True else _CHEAP_OPS
    if layers:
        return share
    if mesh.ranks == 1:
        return share * (1 - 1 / split.chunks)  # The last chunk isn't computed again.
    # The last chunk's backward job has all its forward ops, and the other ranks wait for it.
    return 1.0 if split.chunks == 1 and not split.spans else share


@lru_cache(maxsize=1024)
def chunks_of(schedule: str | Schedule, ranks: int, chunks: int | None) -> int:
    """The number on each rank."""
    if isinstance(schedule, Schedule):
        return len(schedule.placement) // ranks
    return len(schedules.placement(schedule, ranks, chunks)) // ranks
