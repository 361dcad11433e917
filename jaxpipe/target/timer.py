"""How long one device takes over a program: the model of time behind every choice and every plan.

A kernel takes as long as its arithmetic or its traffic to memory, whichever is longer, and a
latency. On a CPU, a cache may serve some of that traffic, and a product waits for the rest. A
collective, or a copy to or from host memory, can hide in part behind kernels that don't need it.

Take a matmul of [4096, 4096] by [4096, 4096] in bfloat16, on a chip that does 1e14 operations and
moves 1e12 bytes in a second. Its arithmetic takes 1.4 ms and its 100 MB take 0.1 ms, so it takes
1.4 ms. With one row in place of 4096, reading the weight's 34 MB decides. This is a roofline model.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax import lax

from jaxpipe.ir.layout import Axes
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.memories import HostCopy
from jaxpipe.ir.ops import Collective, Cond, Constant, Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.traits import Trait
from jaxpipe.target.buffers import one_step
from jaxpipe.target.cache import hits
from jaxpipe.target.hardware import Hardware
from jaxpipe.target.kernels import Kernel, fusion_of, is_alias
from jaxpipe.target.links import SENT, Links
from jaxpipe.target.platform import Platform
from jaxpipe.target.prepare import Declared
from jaxpipe.target.work import work_of

_PASSES = {lax.Precision.HIGH: 3, lax.Precision.HIGHEST: 6}
"""The products that an accelerator needs for one float32 product at a raised precision."""

_CONTENTION = 0.15
"""Published measurements have matmuls 10 to 20% slower beside a collective."""

_KERNELS_IN_A_TICK = 4
"""A tick's guards and its look-ups in the tables take about as long as this many kernels."""

_KERNELS_IN_A_READ = 8
"""Likewise a GPU's wait for its host, which reads a guard's condition."""


class Timing(NamedTuple):
    """The time of a kernel, or the wait for a collective, over all of its runs in a program.

    Attributes:
      op: The kernel's product, or else its last op.
      axes: Those of a collective. A kernel has none.
      recomputed: Whether it repeats a checkpointed part of the forward pass.
      runs: How often the op runs in that time.
    """

    op: Op
    seconds: float
    axes: Axes = ()
    recomputed: bool = False
    runs: int = 1


def total(timings: Sequence[Timing]) -> float:
    return sum(timing.seconds for timing in timings)


@dataclass(frozen=True, eq=False)
class Timer:
    """Times programs with one device's shapes. `platform` is that of the hardware."""

    hardware: Hardware
    platform: Platform
    links: Links

    @property
    def tick_seconds(self) -> float:
        """What each tick of a pipeline takes beyond its jobs and hand-offs."""
        kernels = _KERNELS_IN_A_TICK + _KERNELS_IN_A_READ * self.platform.guards_with_while
        return kernels * self.hardware.kernel_latency

    @property
    def contention(self) -> float:
        """The share of a hand-off by which the job beside it is slower: NCCL runs on its cores."""
        return _CONTENTION if self.platform.uses_nccl and self.hardware.overlap else 0.0

    def memory_seconds(self, nbytes: float) -> float:
        return nbytes / (self.hardware.memory_bandwidth * self.hardware.sustained_memory)

    def host_seconds(self, nbytes: float) -> float:
        return nbytes / self.hardware.host_bandwidth

    def seconds(self, program: Program) -> float:
        return total(self.timings(program))

    def timings(self, program: Program, kept: Collection[Value] = ()) -> list[Timing]:
        return [timing for each in self.by_op(program, kept).values() for timing in each]

    def by_op(self, program: Program, kept: Collection[Value] = ()) -> dict[Op, list[Timing]]:
        """The timings of one run of `program`, under those of its own ops that they belong to.

        A `cond` counts its slowest branch, and a `while` one step. Micro-batch loops are left out,
        since their time depends on a schedule. For `kept`, see `hits`.
        """
        kernels, cache = fusion_of(program, self.platform).kernels, self.hardware.cache
        cached = hits(program, kernels, cache, kept) if cache else itertools.repeat(0)
        found = list(map(self._timings, kernels, cached))
        sending = {i for i, kernel in enumerate(kernels) if _sends(kernel.root) and found[i]}
        if sending and (overlap := self.hardware.overlap):
            # XLA leaves a job's stores to its end, so they hide little.
            each = zip(kernels, found, strict=True)
            seconds = [0.0 if kernel.root.name == "store" else total(x) for kernel, x in each]
            for i, wait in _waits(kernels, seconds, sending).items():
                [whole] = found[i]
                hidden = overlap * (whole.seconds - wait)
                found[i] = [whole._replace(seconds=whole.seconds - hidden)]
        return {kernel.main: each for kernel, each in zip(kernels, found, strict=True) if each}

    def _timings(self, kernel: Kernel, hit: int) -> list[Timing]:
        op = kernel.main
        recomputed = op.tag.rematerialized
        if isinstance(op, Constant | Loop) or is_alias(op):
            return []
        if isinstance(op, HostCopy):
            return [Timing(op, self.host_seconds(op.inputs[0].nbytes))]
        if isinstance(op, Collective) and _sends(op):
            axes, nbytes = self.links.named(op.axes), sum(value.nbytes for value in op.payload)
            seconds = self.links.seconds(op.name, axes, nbytes, self.links.devices(op))
            return [Timing(op, seconds, axes, recomputed)] if axes else []
        if op.bodies:
            trips = op.trips
            return [
                Timing(x.op, x.seconds * trips, x.axes, recomputed or x.recomputed, x.runs * trips)
                for x in self._inside(op)
            ]
        stated = work_of(op).nbytes if len(kernel.ops) == 1 else None
        arithmetic = sum(map(self._arithmetic, kernel.ops))
        traffic = stated or kernel.nbytes
        cached = min(hit, traffic)
        memory = self.memory_seconds(traffic - cached)
        if self.hardware.cache and op.has(Trait.PRODUCT):
            arithmetic += memory  # It copies its operands into the cache before it multiplies.
        seconds = max(arithmetic, memory + cached / self.hardware.cache_bandwidth)
        return [Timing(op, seconds + self.hardware.kernel_latency, (), recomputed)]

    def _inside(self, op: Op) -> list[Timing]:
        """The timings of one trip through the bodies of `op`."""
        if isinstance(op, Scan):
            body, key = op.body, (self, op.consts, op.carries)
            kept = {*body.inputs[: op.consts + op.carries], *body.outputs[: op.carries]}
            return body.once(key, lambda: self.timings(_without_last_joins(one_step(op)), kept))
        each = map(self.timings, op.bodies)
        return max(each, key=total) if isinstance(op, Cond) else [x for one in each for x in one]

    def _arithmetic(self, op: Op) -> float:
        if isinstance(op, Declared):
            return op.scale * sum(map(self._arithmetic, op.members))
        if op.bodies:  # Only within a declared kernel.
            return op.trips * sum(self._arithmetic(x) for body in op.bodies for x in body.ops)
        hardware, work = self.hardware, work_of(op)
        seconds = work.elementwise / hardware.vector_flops
        if not work.flops:
            return seconds
        rounded_up = math.prod((n + -n % hardware.tile) / n for n in work.sides)
        # The last wave is half empty on average. A very small product is cut into smaller tiles.
        entries = work.flops / (2 * work.sides[1]) if work.sides else math.inf
        last_wave = min(hardware.wave / 2 / entries, 1)
        rate = hardware.flops * hardware.sustained_flops * self._speed(op)
        return seconds + work.flops * rounded_up * (1 + last_wave) / rate

    def _speed(self, product: Op) -> float:
        """The speed of a product in its operands' type, relative to one in bfloat16."""
        hardware = self.hardware
        width = max((value.itemsize for value in product.inputs[:2]), default=2)
        if width <= 2:
            return hardware.float8_speed if width == 1 else 1.0
        precision = product.params.get("precision")
        precision = precision[0] if isinstance(precision, tuple) else precision
        passes = 1 if self.platform.is_cpu else _PASSES.get(precision, 1)  # type: ignore[arg-type]
        return hardware.float32_speed / passes / (width / 4)


def _without_last_joins(body: Program) -> Program:
    """Halves that a layer returns are joined by what stores them, or else never."""
    joins = [
        op for op in body.ops if op.name == "join_halves" and not body.consumers[op.outputs[0]]
    ]
    if not joins:
        return body
    halves = {op.outputs[0]: op.inputs for op in joins}
    outputs = tuple(half for value in body.outputs for half in halves.get(value, (value,)))
    return Program(body.inputs, tuple(op for op in body.ops if op not in joins), outputs)


def _sends(op: Op) -> bool:
    return isinstance(op, HostCopy) or (isinstance(op, Collective) and op.name in SENT)


def _waits(
    kernels: Sequence[Kernel], seconds: Sequence[float], sending: set[int]
) -> Mapping[int, float]:
    """How long the device waits for each collective, by its position among `kernels`.

    Collectives run one at a time, each as soon as its operands are ready. Meanwhile the device
    runs a kernel that waits for nothing: first those that the earliest collective needs. So a
    gather of 3 ms, beside a matmul of 2 ms that doesn't read it, is waited for 1 ms.
    """
    made_by = {value: i for i, kernel in enumerate(kernels) for value in kernel.root.outputs}
    missing = [{made_by[value] for value in kernel.reads if value in made_by} for kernel in kernels]
    readers: list[list[int]] = [[] for _ in kernels]
    for i, sources in enumerate(missing):
        for source in sources:
            readers[source].append(i)

    needed_by = [i if i in sending else len(kernels) for i in range(len(kernels))]
    for i in reversed(range(len(kernels))):
        needed_by[i] = min([needed_by[i], *(needed_by[reader] for reader in readers[i])])

    def freed_by(done: int) -> Iterator[int]:
        for reader in readers[done]:
            missing[reader].remove(done)
            if not missing[reader]:
                yield reader

    ready: list[tuple[int, int]] = []
    in_flight: deque[tuple[float, int]] = deque()  # When each collective ends, and its position.
    now, waits, freed = 0.0, {}, [i for i, sources in enumerate(missing) if not sources]
    while True:
        for i in freed:
            if i in sending:
                in_flight.append((max(now, in_flight[-1][0] if in_flight else 0) + seconds[i], i))
            else:
                heapq.heappush(ready, (needed_by[i], i))
        if in_flight and (not ready or in_flight[0][0] <= now):
            end, done = in_flight.popleft()
            waits[done], now = max(end - now, 0.0), max(end, now)
        elif ready:
            _, done = heapq.heappop(ready)
            now += seconds[done]
        else:
            return waits
        freed = list(freed_by(done))
