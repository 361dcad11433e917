"""The hoist pass: moves what is the same for every micro-batch to before its loop.

It needs loops with their backward ops, since differentiating is what adds such work: a transposed
or cast weight, for example. It leaves them in the same form.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxpipe.ir.invariants import invariant, without_barriers_on_weights, worth_moving
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, ancestors, prune, rewrite, rewrite_each
from jaxpipe.passes.compilation import Compilation


def run(compilation: Compilation) -> Compilation:
    return compilation.with_program(prune(rewrite_each(compilation.program, Loop, _hoist)))


def _hoist(builder: Builder, loop: Loop) -> Sequence[Value]:
    shared = loop.shared_inputs
    body = _with_stacks_cast_first(without_barriers_on_weights(loop.body, shared), shared)
    chosen = worth_moving(_within_chunks(body), shared, ())
    outside = loop.operands
    for op in ancestors(body.ops, (), also=chosen):
        copies = builder.copy(op, [outside[value] for value in op.inputs])
        outside.update(zip(op.outputs, copies, strict=True))
    moved = [*shared, *(value for op in body.ops if op in chosen for value in op.outputs)]
    body = prune(body.with_ops([op for op in body.ops if op not in chosen]))
    return builder.add(loop.with_shared_inputs(body, {value: outside[value] for value in moved}))


def _with_stacks_cast_first(body: Program, shared: Sequence[Value]) -> Program:
    """`body`, with a stack of weights cast before the scan whose steps would each narrow a layer.

    The cast can then leave the loop. Otherwise the forward scan would stash a copy of the narrow
    weights for each micro-batch, and FSDP would gather the wide ones.
    """
    same, casts = invariant(body.ops, shared), dict[Hashable, Value]()

    def rule(builder: Builder, scan: Scan) -> Sequence[Value] | None:
        first = scan.consts + scan.carries
        stacks = scan.body.inputs[first:]
        weights = [x for x, outer in zip(stacks, scan.stacked_inputs, strict=True) if outer in same]
        inner = scan.body.once((_reading_narrow, *weights), partial(_reading_narrow, scan, weights))
        if inner is scan.body:
            return None
        operands = list(scan.inputs)
        for i, (old, new) in enumerate(zip(scan.inputs, inner.inputs, strict=True)):
            if old.dtype != new.dtype:
                if (key := (old, new.dtype, scan.tag.chunk)) not in casts:
                    [casts[key]] = builder.call(partial(_cast, new.dtype), [old], scan.tag)
                operands[i] = casts[key]
        builder.add(scan.with_bodies(inner, inputs=tuple(operands)))
        # A residual that only stacks the layers again is the stack itself.
        passed = dict(zip(inner.inputs[first:], operands[first:], strict=True))
        ends = list(zip(inner.outputs, scan.outputs, strict=True))[scan.carries :]
        return [*scan.outputs[: scan.carries], *(passed.get(y, stack) for y, stack in ends)]

    return prune(rewrite_each(body, Scan, rule))


def _cast(dtype: Any, x: Any) -> list[Any]:
    return [x.astype(dtype)]


def _reading_narrow(scan: Scan, weights: Sequence[Value]) -> Program:
    """The body of `scan`, which takes in the narrow type those `weights` that it only narrows."""
    body, narrowed = scan.body, dict[Value, Value]()
    plain = without_barriers_on_weights(body, weights)
    for weight in weights:
        readers = plain.consumers[weight]
        forms = {(op.name, op.outputs[0].dtype) for op in readers if op.outputs}
        only_cast = len(forms) == 1 and all(op.name == "convert_element_type" for op in readers)
        if only_cast and weight not in plain.outputs:
            result = readers[0].outputs[0]
            if result.is_inexact and result.itemsize < weight.itemsize:
                narrowed[weight] = result.fresh()
    if not narrowed:
        return body
    plain = rewrite(plain, lambda _, op: [narrowed[x] for x in op.inputs if x in narrowed] or None)
    return replace(plain, inputs=tuple(narrowed.get(value, value) for value in plain.inputs))


def _within_chunks(body: Program) -> list[Op]:
    """The ops whose results only their own chunk reads.

    A linear loss has a constant cotangent, which the chunk before it reads. Moved out of the loop,
    that cotangent would connect two ranks' weights, and they would have to live together.
    """
    readers = body.consumers
    return [
        op
        for op in body.ops
        if all(other.tag.chunk == op.tag.chunk for v in op.outputs for other in readers[v])
    ]
