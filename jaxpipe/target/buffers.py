"""A loop's body with its reads and writes of the loop's buffers as ops, so that they are counted.

These programs are for the models of time and memory, and never run.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress

from jaxpipe.ir.loop import Loop, Result
from jaxpipe.ir.ops import Constant, Layer, Rolled, Scan
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import free_values


def with_buffers(
    body: Program,
    loaded: Iterable[Value],
    stored: Iterable[Value],
    added: Mapping[Value, Value] | None = None,
    streamed: Collection[Value] = (),
    flattened: Collection[Value] = (),
) -> Program:
    """`body`, copying some inputs out of buffers, and some outputs into them.

    Args:
      body: One step of a loop, or one job.
      loaded: The inputs that are a slice of a buffer.
      stored: The outputs that are written into one, once for each time that they are named.
      added: For each output that is accumulated, a value with the type of its accumulator.
      streamed: The stacks that a scan reads from a buffer, or writes to one, a layer at a time.
      flattened: The values that take a pass over memory to get into a buffer's shape, or out of it.
    """
    added, stored = added or {}, list(stored)
    loaded = dict.fromkeys(loaded)
    streamed = _at_layers(body, loaded, stored, added).difference(flattened).union(streamed)
    sources, before = {}, []
    for value in (value for value in loaded if value not in streamed):
        source = sources[value] = value.fresh()
        readers = body.consumers[value]
        name = "reorder" if value in flattened else "load"
        before.append(Op((source,), (value,), readers[0].tag if readers else Tag(), name=name))

    # A streamed stack is named by its scan's result, and one that is summed by its `Result` too.
    sums = {x.inputs[0]: added[x.outputs[0]] for x in body.find(Result) if x.outputs[0] in added}
    gone = {value for value in streamed if value in body.producers}
    ops: list[Op] = []
    for op in body.ops:
        if not gone.isdisjoint(op.inputs):
            gone.update(op.outputs)
        elif isinstance(op, Rolled | Layer):
            reads = [value in loaded and value in streamed for value in op.inputs]
            ops.append(_streaming(op, list(compress(op.body.inputs, reads)), gone, sums))
        elif isinstance(op, Scan) and not gone.isdisjoint(op.outputs):
            ops.append(_streaming(op, (), gone, sums))
        else:
            ops.append(op)

    for value in (value for value in (*stored, *added) if value not in gone):
        tag, written = body.tag_of(value), value
        if value in flattened:
            ops.append(Op((value,), (written := value.fresh(),), tag, name="reorder"))
        if value in added:
            held = Constant((), (added[value].fresh(),), tag, value=None)  # It takes no new room.
            ops += [held, Op((written, *held.outputs), (), tag, name="accumulate")]
        else:
            ops.append(Op((written,), (), tag, name="store"))
    leaving = {*stored, *added}
    outputs = tuple(value for value in body.outputs if value not in leaving)
    inputs = tuple(sources.get(value, value) for value in body.inputs)
    return Program(inputs, (*before, *ops), outputs)


def _at_layers(
    body: Program, loaded: Iterable[Value], stored: Sequence[Value], added: Collection[Value]
) -> set[Value]:
    """What only a `Layer`, or a rolled one, reads from a buffer or writes to one.

    XLA sees no bounds around a layer, so it fuses those copies with the layer's own ops.
    """
    found = set()
    for value in loaded:
        readers = body.consumers[value]
        if readers and all(isinstance(op, Rolled | Layer) for op in readers):
            found.add(value)
    counts = Counter(stored)
    for op in body.ops:
        for value in op.outputs[op.carries :] if isinstance(op, Rolled | Layer) else ():
            readers = body.consumers[value]
            is_added = [isinstance(x, Result) and x.outputs[0] in added for x in readers] == [True]
            if (is_added and not counts[value]) or (not readers and counts[value] == 1):
                found.add(value)
    return found


def _streaming(
    scan: Scan, loaded: Sequence[Value], gone: Collection[Value], sums: Mapping[Value, Value]
) -> Scan:
    """`scan` without the results that are `gone`. Its steps store them, or add them to `sums`.

    They also copy the `loaded` inputs of the body out of their buffers.
    """
    pairs = list(zip(scan.body.outputs, scan.outputs, strict=True))
    stored = tuple(inner for inner, outer in pairs if outer in gone and outer not in sums)
    added = {inner: sums[outer].dtype for inner, outer in pairs if outer in gone and outer in sums}
    kept = tuple(pair for pair in pairs if pair[1] not in gone)

    def make() -> Program:
        layers = {inner: Value(inner.shape, dtype) for inner, dtype in added.items()}
        body = with_buffers(scan.body, loaded, stored, layers)
        return Program(body.inputs, body.ops, tuple(inner for inner, _ in kept))

    key = _streaming, tuple(loaded), stored, *added.items(), *(x for x, _ in kept)
    body = scan.body.once(key, make)
    return replace(scan, outputs=tuple(outer for _, outer in kept), bodies=(body,))


def one_step(op: Scan | Loop) -> Program:
    """One step of a scan, or one micro-batch of a loop that is not pipelined."""
    body = op.body
    if isinstance(op, Rolled | Layer):  # Each layer has arrays of its own.
        return body
    if isinstance(op, Scan):
        slices, results = op.parts(body.inputs).stacked, body.outputs[op.carries :]
        key = one_step, op.consts, op.carries
        return body.once(key, lambda: with_buffers(body, slices, results))
    added = _summed_outputs(op)
    return with_buffers(body, op.sliced_inputs, (v for v in body.outputs if v not in added), added)


def one_job(loop: Loop, ops: Sequence[Op]) -> Program:
    """The `ops` of one task of a loop that has no buffers yet.

    The job loads what other jobs made, stores what they will read, and adds to the accumulators.
    """
    own, summed = set(ops), _summed_outputs(loop)
    results = [op.outputs[0] for op in ops if isinstance(op, Result)]
    made = (value for op in ops for value in op.outputs)
    leaving = [value for value in made if not own.issuperset(loop.body.consumers[value])]
    job = Program(tuple(free_values(ops)), tuple(ops), (*results, *leaving))

    # A stack stays in its buffer if scans only read it from there, or one only writes it.
    streamed = set()
    for scan in job.find(Scan):
        for value in (*scan.stacked_inputs, *scan.outputs[scan.carries :]):
            allowed = Scan if value in job.inputs else Result
            if all(isinstance(reader, allowed | Result) for reader in job.consumers[value]):
                streamed.add(value)
    shared = set(loop.shared_inputs)
    return with_buffers(
        job,
        loaded=[value for value in job.inputs if value not in shared],
        stored=[value for value in job.outputs if value not in summed],
        added={value: summed[value] for value in results if value in summed},
        streamed=streamed,
    )


def _summed_outputs(loop: Loop) -> dict[Value, Value]:
    """For each output of the body that is summed, a value with the type of its accumulator."""
    positions = loop.accumulator_of or range(len(loop.body.outputs))
    return {
        value: how.accumulator(value, loop.microbatches)
        for value, position in zip(loop.body.outputs, positions, strict=True)
        if (how := loop.reductions[position]).is_sum
    }
