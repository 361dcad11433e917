"""The divide pass: gives each chunk's rolled layers an optimizer of their own.

The cut has divided the layers within each loop. Outside, one rolled op still updates a weight of
all layers, which would tie all ranks' weights together. This pass divides those ops as the loops'
stacks are divided. It needs loops with their backward ops, and leaves them as they are.
"""

from collections import defaultdict

from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Program, Value
from jaxpipe.passes.compilation import Compilation
from jaxpipe.rolling.divide import divided
from jaxpipe.rolling.stacks import along_layers, rolled_stacks


def run(compilation: Compilation) -> Compilation:
    program = compilation.program
    if not (stacks := rolled_stacks(program)):
        return compilation
    inputs_of, cuts = _loop_inputs(program), {}
    for op in program.ops:
        if along_layers(op, "stack") and op.outputs[0] in stacks:
            inputs = [inputs_of[value] for value in op.inputs]
            cuts[op.outputs[0]] = [i for i in range(1, len(inputs)) if inputs[i] != inputs[i - 1]]
    return compilation.with_program(divided(program, cuts))


def _loop_inputs(program: Program) -> dict[Value, set[Value]]:
    """For each value, the inputs of loops that it is, or that are made from it."""
    found: dict[Value, set[Value]] = defaultdict(set)
    for op in reversed(program.ops):
        if isinstance(op, Loop):
            for inner, outer in op.operands.items():
                found[outer].add(inner)
        else:
            inputs = set().union(*(found[value] for value in op.outputs if value.ndim))
            for value in op.inputs if inputs else ():
                found[value].update(inputs)
    return found
