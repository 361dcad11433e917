"""The forward pass in a plain step's loop, on which the cut is chosen, and what mirrors it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from jaxpipe.ir.analysis import DisjointSets
from jaxpipe.ir.invariants import invariant
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Op, Program, Role, Value
from jaxpipe.ir.reductions import Reduction
from jaxpipe.ir.rewrite import prune
from jaxpipe.ir.weights import forms_of_weights
from jaxpipe.passes.compilation import Compilation
from jaxpipe.rolling.stacks import along_layers, rolled_stacks


def weights_of_gradients(compilation: Compilation, loop: Loop) -> list[list[Value]]:
    """For each gradient, the shared inputs that it updates, or that it is fed back as."""
    program, sets = compilation.program, DisjointSets()
    stacks = rolled_stacks(program)
    for op in program.ops:
        for result in () if isinstance(op, Loop) else op.outputs:
            sets.join([result, *(v for v in op.inputs if v.ndim and v.size == result.size)])
        if along_layers(op, "stack", "unstack") and not stacks.isdisjoint(op.inputs + op.outputs):
            sets.join(op.inputs + op.outputs)
    for output, position in compilation.successors.items():
        sets.join([program.outputs[output], program.inputs[position]])
    weights = defaultdict(list)
    for inner, outer in zip(loop.shared_inputs, loop.shared_operands, strict=True):
        weights[sets.find(outer)].append(inner)
    return [weights[sets.find(value)] for value in loop.outputs[loop.first_gradient :]]


def forward_pass(loop: Loop) -> Loop:
    """`loop` with only the ops of its loss, and not those that make residuals."""
    body, same = loop.body, invariant(loop.body.ops, loop.shared_inputs)
    ops = [op for op in body.ops if op.tag.role is not Role.BACKWARD]
    made = {value for op in ops for value in op.outputs}
    roots = [value for value in body.outputs if value in made]
    weights = forms_of_weights(body, loop.shared_inputs)
    for op in ops:
        if isinstance(op, Scan) and op.carries:
            roots += op.outputs[: op.carries]
        elif (op.is_expensive or not weights.isdisjoint(op.inputs)) and op.outputs:
            roots += [op.outputs[0]] * (op.outputs[0] not in same)
    forward = prune(Program(body.inputs, tuple(ops), tuple(roots)), marks=True)
    outputs = [v for v in dict.fromkeys(roots) if v in body.outputs or not forward.consumers[v]]
    return loop.with_bodies(
        Program(body.inputs, forward.ops, tuple(outputs)),
        outputs=tuple(value.fresh() for value in outputs),
        reductions=(Reduction.LAST,) * len(outputs),
        gradients=0,
    )


def mirrored_steps(
    body: Program, steps: Mapping[Op, Sequence[tuple[int, int]]]
) -> dict[Op, list[tuple[int, int]]]:
    """The chunk and the layer of each step of the backward scans, from those of forward ones."""
    by_residual: dict[Value, Mapping[int, int]] = {}
    by_weight: dict[Value, Mapping[int, int]] = {}
    found: dict[Op, list[tuple[int, int]]] = {}
    for scan in body.find(Scan):
        chunks: Mapping[int, int] = {layer: chunk for chunk, layer in steps.get(scan, ())}
        if scan.tag.role is Role.BACKWARD:
            known = (
                each[v]
                for each in (by_residual, by_weight)
                for v in scan.stacked_inputs
                if v in each
            )
            if chunks := next(known, {}):
                found[scan] = [(chunks[layer], layer) for layer in scan.order]
        elif len(chunks) == scan.length:
            by_weight |= dict.fromkeys(scan.stacked_inputs, chunks)
        if len(chunks) == scan.length:
            by_residual |= dict.fromkeys(scan.outputs[scan.carries :], chunks)
    return found
