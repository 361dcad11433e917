"""The `Plan`, and how it is put together from a compilation."""

import itertools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from jaxpipe.backend.estimates import peak_bytes
from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.meshes import under_mesh
from jaxpipe.ir.loop import Pipeline
from jaxpipe.ir.memories import device_bytes
from jaxpipe.ir.printing import format_program
from jaxpipe.ir.program import Program
from jaxpipe.passes.compilation import Compilation
from jaxpipe.report import footprint
from jaxpipe.report.advice import Adviser
from jaxpipe.report.bars import Bar, find_bars
from jaxpipe.report.collectives import Messenger, find_collectives, sent_by_axes
from jaxpipe.report.figures import Chunk, LoopFigures, Memory, PlanFigures, Rank, Unruled
from jaxpipe.report.names import printable
from jaxpipe.report.products import find_assumptions, model_flops
from jaxpipe.report.render import as_html, as_text
from jaxpipe.report.sections import sections
from jaxpipe.report.timeline import as_svg, as_trace
from jaxpipe.report.timing import TimedLoop, time_step
from jaxpipe.report.weights import Reading, find_readings, find_transfers, weight_paths
from jaxpipe.target.hardware import Hardware
from jaxpipe.target.timer import total
from jaxpipe.trees import path_text

_FORMATS = {".svg": as_svg, ".json": as_trace}


@dataclass(frozen=True, repr=False)
class Plan(PlanFigures):
    """What a step will do, found without compiling it. It prints as a report.

    Attributes:
      name: The name of the step's function.
      mesh: The size of each axis.
      hardware: What the step is timed for. If it is None, so are the next three.
      seconds: One step's estimated time.
      time: Those seconds by cause: "compute", "recomputation", "idle", "optimizer", and the wait
        for the collectives over each axis, such as "collectives over model". A step that
        offloads also has "copies to and from the host".
      mfu: The operations in the undecorated step's products, without recomputation, as a share of
        what the devices could do at their peak in that time.
      allowance: The bytes that a step can have on a `device` and on its `host`, and what was set
        aside. It is None, as is `fits`, if neither the hardware nor the devices tell.
      fits: Whether the estimated peaks, `memory.total` and `host.total`, are within those.
      avoidable: What takes over 5% of the step and could be avoided. The report marks it with "!".
      assumptions: The ops whose time their shapes don't tell, and what each counts as.
      loops: Each micro-batch loop's schedule, with its simulated idle time.
      ranks: Each rank's chunks and weights, its cost, and the bytes that it needs.
      memory: The bytes that every device allocates, and an estimate of their peak.
      host: The bytes that every device has in host memory, and copies to and from there.
      collectives: Each collective of the emitted program, with how often it runs and what it sends.
      sent: The bytes that a device of the busiest rank sends in a step, by axes, such as "data".
      moved: The weights that travel between ranks in every step.
      gathered: The weights that are sharded within a rank and gathered for use, as in FSDP.
      unruled: The primitives that met a sharded operand and have no rule.
    """

    _passes: Mapping[str, Program] = field(compare=False)
    _bars: Sequence[Bar] = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The plan as plain data.

        >>> step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))(lambda x: x.sum())
        >>> step.plan(jnp.ones(4)).to_dict()["mesh"]
        {'data': 2}

        Returns:
          The attributes as nested dicts and tuples, ready for `json.dumps`.
        """
        return asdict(PlanFigures(*(getattr(self, each.name) for each in fields(PlanFigures))))

    def program(self, after: str = "lower") -> str:
        """The step's program, as one of the compiler's passes left it.

        >>> step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))(lambda x: x.sum())
        >>> plan = step.plan(jnp.ones(4))
        >>> "psum" in plan.program(after="trace"), "psum" in plan.program(after="partition")
        (False, True)

        Args:
          after: "trace", "cut", "differentiate", "divide", "hoist", "regroup", "pad", "span",
            "layout", "schedule", "place", "partition", "unroll", "halve", "overlay", "prefetch",
            "combine" or "lower". The last gives what every device runs.

        Returns:
          Text with one op on each line, followed by its role, chunk and rank.
        """
        if not isinstance(after, str) or after not in self._passes:
            names = ", ".join(self._passes)
            raise JaxpipeError(f"There is no pass named {after!r}. Use one of {names}.")
        return "\n".join(map(printable, format_program(self._passes[after]).split("\n")))

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """Writes when each rank runs each job, and waits for collectives, as simulated.

        The step needs a pipelined loop.

        >>> model = jp.microbatched(lambda params, x: x @ params[0] @ params[1], microbatches=2)
        >>> step = jp.parallelize(jp.make_mesh(pipe=2))(model)
        >>> step.plan([jnp.eye(2), jnp.eye(2)], jnp.ones((4, 2))).save_timeline("timeline.svg")

        Args:
          path: The file to write. End it with .svg for a picture, or .json for a Perfetto trace.

        Returns:
          Nothing.
        """
        file = Path(path_text(path))
        if (write := _FORMATS.get(file.suffix.lower())) is None:
            raise JaxpipeError(
                f"The format of {file.name!r} is not known. End the name with .svg for a picture, "
                "or with .json for a Perfetto trace."
            )
        if not self._bars:
            raise JaxpipeError(
                "This step has no pipelined loop, so it has no timeline. That takes "
                "value_and_grad or microbatched, and a pipe axis of two ranks or more."
            )
        file.write_text(write(self, self._bars), encoding="utf-8")

    def __repr__(self) -> str:
        return as_text(sections(self))

    def _repr_html_(self) -> str:
        return as_html(sections(self), as_svg(self, self._bars) if self._bars else "")


def make_plan(compilation: Compilation) -> Plan:
    target, program = compilation.target, compilation.program
    readings = find_readings(compilation.history["cut"])
    weights: set[int] = set()
    for reading in itertools.chain(*readings):
        weights.update(reading.leaves)
    # Without a loop or ranks, the weights are known only by being fed back.
    fed_back = compilation.successors.values() if not (readings or target.pipe_axis) else ()
    paths = weight_paths(compilation, {*weights, *fed_back})
    messenger = Messenger(target.timer.links, target.pipe_axis)
    with under_mesh(None):
        collectives = find_collectives(program, target.ranks, messenger)
        transfers = find_transfers(compilation, readings, paths, messenger)

    timed, hardware = time_step(program, target), target.hardware
    rate = target.timer.hardware.flops  # The unit of a chunk's cost is an operation at this rate.
    chunks = _chunks(timed.loops, readings, paths, target.ranks, rate)
    state = footprint.state(compilation, weights)
    gradients, stash = footprint.gradients(compilation), footprint.stash(compilation)
    ranks = []
    for own, *needed in zip(chunks, state.needed, gradients.needed, stash.needed, strict=True):
        ranks.append(Rank(tuple(own), sum(chunk.cost for chunk in own), *needed))
    arguments = sum(map(device_bytes, program.inputs))
    host = footprint.host(compilation)
    peak = peak_bytes(program, compilation.input_groups, target)
    allowance = target.allowance
    spare = allowance.device - peak if allowance else None
    return Plan(
        name=compilation.name,
        mesh=dict(target.sizes),
        loops=tuple(_loop(each, target.ranks, rate) for each in timed.loops),
        ranks=tuple(ranks),
        memory=Memory(state.allocated, gradients.allocated, stash.allocated, arguments, peak),
        collectives=collectives,
        moved=tuple(each for each in transfers if each.reason != "sharded"),
        gathered=tuple(each for each in transfers if each.reason == "sharded"),
        unruled=tuple(Unruled(op.name, op.tag.where) for op in compilation.unruled),
        sent=sent_by_axes(collectives, target.sizes),
        hardware=hardware,
        seconds=timed.seconds if hardware else None,
        mfu=_utilization(compilation, hardware, timed.seconds) if hardware else None,
        allowance=allowance,
        fits=bool(peak <= allowance.device and host.total <= allowance.host) if allowance else None,
        time=timed.causes() if hardware else None,
        avoidable=Adviser(compilation, timed, transfers, paths, spare).advise(),
        assumptions=find_assumptions(compilation.traced.program),
        host=host,
        _passes=compilation.history,
        _bars=find_bars(timed, target.ranks, only_jobs=not hardware),
    )


def _utilization(compilation: Compilation, hardware: Hardware, seconds: float) -> float:
    target = compilation.target
    flops = model_flops(compilation.history["differentiate"], target.sizes)
    return flops / (target.mesh.size * hardware.peak * seconds) if seconds else 0.0


def _chunks(
    loops: Sequence[TimedLoop],
    readings: Sequence[Sequence[Reading]],
    paths: Mapping[int, str],
    ranks: int,
    rate: float,
) -> list[list[Chunk]]:
    """The figures of each rank's chunks."""
    chunks: list[list[Chunk]] = [[] for _ in range(ranks)]
    for number, loop in enumerate(loops):
        costs: Counter[int] = Counter()
        for task, timings in loop.tasks.items():
            costs[task.chunk] += round(rate * total(timings))
        for index, reading in enumerate(readings[loop.op.number]):
            whole = tuple(paths[leaf] for leaf in sorted(reading.whole))
            layers = {paths[leaf]: tuple(sorted(n)) for leaf, n in sorted(reading.layers.items())}
            rank = loop.op.rank_of(index)
            chunk = Chunk(number, index, whole, layers, costs[index], spans=rank is None)
            if rank is not None:
                chunks[rank].append(chunk)
            elif chunk.cost:
                for own in chunks:
                    own.append(chunk)
    return chunks


def _loop(timed: TimedLoop, ranks: int, rate: float) -> LoopFigures:
    loop, run, duration = timed.op, timed.timeline, float(rate * timed.seconds)
    where, length = loop.tag.where, loop.microbatches
    if not (isinstance(loop, Pipeline) and run):
        held = 1.0 if loop.gradients else 0.0
        return LoopFigures(where, None, length, duration, 1.0, (0.0,) * ranks, (held,) * ranks)
    idle = tuple(time / (run.duration or 1) for time in run.idle)
    return LoopFigures(
        where, loop.table.name, length, duration, run.efficiency, idle, run.peak_activations
    )
