"""A setting's time and memory in closed form, which is far quicker to find than its plan.

The estimates only decide the order in which settings are planned. The bounds rule settings out.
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


class _Shape(NamedTuple):
    """A schedule, roughly as its tables simulate for a transformer on p ranks.

    Attributes:
      bubble: A rank idles for this many times p - 1 jobs, forward and backward together.
      held: It holds this many times p micro-batches of activations.
      kept: How much more than usual it keeps of each, for the weight gradients.
      is_split: Whether weight gradients are jobs of their own. Hand-offs are then waited for.
    """

    bubble: float
    held: float
    kept: float = 1.0
    is_split: bool = False


_SHAPES = {
    "gpipe": _Shape(1.0, math.inf),
    "1f1b": _Shape(1.0, 1.0, 1.3, True),
    "v_half": _Shape(1.0, 0.6, 1.8, True),
    **dict.fromkeys(("zb_h1", "zb_interleaved", "zb_v"), _Shape(0.7, 1.0, 1.8, True)),
}

_MISMATCH = 1.03
"""With split jobs, a tick holds jobs of several kinds, and lasts as long as the longest."""

_UNTHINNED = 2
"""Without a pipeline no stash is thinned, and JAX's residuals are this many times as large."""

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
    spreading: float  # Seconds, to take a hand-off to all ranks.
    dealing: float  # Seconds, to send stacked layers to the ranks that run them, and back.


class _Form(NamedTuple):
    """A setting, in numbers.

    Attributes:
      chunks: On each rank.
      share: The slowest chunk's share of the model's work.
      own: The heaviest rank's share of the model.
      zero: Into how many parts the optimizer's state is split.
      fsdp: Likewise for the weights.
    """

    chunks: int
    shape: _Shape
    spans: bool
    share: float
    own: float
    zero: int
    fsdp: int
    is_dealt: bool


class Estimator:
    """Estimates the settings of `space`, on any number of devices."""

    def __init__(self, space: Space, profile: Profile) -> None:
        self.space, self.profile, self._hardware = space, profile, space.request.hardware
        self._mesh, self._gathers = cache(self._make_mesh), cache(self._time_gathers)
        self._timer = cache(lambda sizes: space.planner.neutral(dict(sizes), None).target.timer)
        self._slowest = cache(space.outline.slowest if space.outline else lambda *_: 1.0)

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
            spreading=links.seconds("psum", pipe, amounts.hand_off),
            dealing=2 * links.seconds("all_to_all", pipe, amounts.operands / ranks),
        )

    def _time_gathers(self, sizes: tuple[tuple[str, int], ...], axes: tuple[str, ...]) -> float:
        """The seconds for each byte of a weight that is gathered over `axes`."""
        links, nbytes = self._timer(sizes).links, 1e9
        return links.seconds("reduce_scatter", links.named(axes), nbytes) / nbytes

    def is_dealt(self, setting: Setting) -> bool:
        """Whether stacked layers must travel to the ranks that run them, in every step."""
        ranks, outline = self._mesh(setting.sizes, setting.microbatches).ranks, self.space.outline
        if not (outline and outline.stacked and ranks > 1):
            return False
        return chunks_of(setting.schedule, ranks, setting.chunks) > 1 or outline.stacked % ranks > 0

    def estimate(self, setting: Setting) -> Estimate:
        mesh = self._mesh(setting.sizes, setting.microbatches)
        chunks = chunks_of(setting.schedule, mesh.ranks, setting.chunks)
        name = setting.schedule if isinstance(setting.schedule, str) else ""
        shape = _SHAPES.get(name, _Shape(1.0, 1 + 1 / chunks))
        spans = bool(setting.span) and mesh.ranks > 1
        share = self._slowest(mesh.ranks * chunks, spans)
        fsdp_axes = entry_axes(setting.fsdp_axis)
        fsdp = ways(fsdp_axes, mesh.sizes)
        zero = ways({*fsdp_axes, *entry_axes(setting.zero_axis)}, mesh.sizes)
        own = max(share * chunks, 1 / mesh.ranks)
        form = _Form(chunks, shape, spans, share, own, zero, fsdp, self.is_dealt(setting))

        hardware, amounts = self._hardware, mesh.amounts
        rate = hardware.peak * max(1.0, hardware.float8_speed) * hardware.sustained_flops
        ticks = mesh.microbatches * chunks * (mesh.ranks > 1)
        devices, (whole_state, unused) = math.prod(mesh.sizes.values()), self.profile.state
        copies = ways(unused, mesh.sizes) if zero == 1 else 1
        state = (amounts.weights / fsdp + amounts.moments / zero) / mesh.ranks
        return Estimate(
            self._seconds(setting, mesh, form),
            state + self._beside_state(setting, mesh, form),
            self.profile.flops / devices / rate + ticks * mesh.timer.tick_seconds,
            whole_state * copies / devices,
        )

    def _seconds(self, setting: Setting, mesh: _Mesh, form: _Form) -> float:
        amounts, ranks, count = mesh.amounts, mesh.ranks, mesh.microbatches
        overlap = self._hardware.overlap
        again = 1.0 if setting.remat is True else _CHEAP_OPS * bool(setting.remat)
        if ranks == 1:
            again *= 1 - 1 / form.chunks  # The last chunk isn't computed again.
        elif setting.remat and not form.spans and form.chunks == 1:
            again = 1.0  # Its backward job has all its forward ops, and the other ranks wait.
        work = amounts.forward * (1 + again) + amounts.backward
        outside = amounts.reduction
        if form.fsdp > 1:
            per_byte = self._gathers(setting.sizes, entry_axes(setting.fsdp_axis))
            if setting.fsdp_gather == "job":
                sent = (2 + again) * amounts.operands + amounts.gradients
                work, outside = work + (1 - overlap) * per_byte * sent, 0.0
            else:  # ZeRO would gather the weights in the type in which they are stored.
                outside -= per_byte * max(amounts.weights - amounts.operands, 0)
        outside = max(outside, 0.0) * form.own + amounts.optimizer / ranks / form.zero
        if ranks == 1:
            return count * work + outside

        shape, job, ticks = form.shape, work * form.share, 2
        if shape.is_split:
            job, ticks = job * _MISMATCH, 3
        hides = not shape.is_split and mesh.timer.platform.overlaps_hand_offs
        waits = max(mesh.hand_off - hides * job / 3, 0.0) + mesh.timer.tick_seconds
        through = ranks * form.chunks * 2 / ticks + count - 1  # If there are few micro-batches.
        jobs = max(count * form.chunks + shape.bubble * (ranks - 1), through)
        seconds = jobs * (job + ticks * waits) + outside + form.is_dealt * mesh.dealing / form.fsdp
        if form.spans and self.space.outline:
            seconds += count * (work * self.space.outline.ends / ranks + 4 * mesh.spreading)
        return seconds

    def _beside_state(self, setting: Setting, mesh: _Mesh, form: _Form) -> float:
        amounts, ranks = mesh.amounts, mesh.ranks
        own = form.own
        in_jobs = form.fsdp > 1 and setting.fsdp_gather == "job"
        copies = amounts.operands if form.is_dealt or form.fsdp > 1 else amounts.casts
        model = (copies + amounts.gradients) * own / (form.fsdp if in_jobs else 1)

        held = (
            min(mesh.microbatches, max(form.shape.held * ranks, 1)) * form.shape.kept
            if ranks > 1
            else 1
        )
        stash = amounts.stash * (own * held if ranks > 1 else _UNTHINNED)
        if setting.remat and ranks * form.chunks > 1:
            saved = 0.0 if setting.remat is True else min(amounts.products, amounts.stash)
            stash = held * (saved * own + form.chunks * amounts.hand_off)
            stash += _UNTHINNED * amounts.stash * form.share
        head = max(amounts.head_stash, 0) + _TEMPORARIES * amounts.head_largest
        working = max(_TEMPORARIES * amounts.largest, head / (ranks if form.spans else 1))
        results = amounts.results / ranks / form.zero
        return model + stash + working + amounts.inputs + results


@lru_cache(maxsize=1024)
def chunks_of(schedule: str | Schedule, ranks: int, chunks: int | None) -> int:
    """The number on each rank."""
    if isinstance(schedule, Schedule):
        return len(schedule.placement) // ranks
    return len(schedules.placement(schedule, ranks, chunks)) // ranks
