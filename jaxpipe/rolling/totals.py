"""Sums a number of each layer with one op, as for a global norm.

`total = e + q0 + k0 + q1 + k1 + ...` would keep an addition for every leaf of the model. It becomes
`e + sum(q) + sum(k)`, where `q` and `k` are the stacks that the optimizer's rolled ops make.
"""

from collections import Counter
from collections.abc import Sequence

from jax import lax

from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, combined, prune, rewrite
from jaxpipe.rolling.stacks import Regrouping, is_update


def with_rolled_totals(program: Program) -> Program:
    outputs = set(program.outputs)

    def is_partial_total(value: Value) -> bool:
        readers = program.consumers[value]
        is_added_once = len(readers) == 1 and _adds_numbers(readers[0]) and value not in outputs
        is_added_once = is_added_once and readers[0].inputs.count(value) == 1
        return is_added_once and _adds_numbers(program.producers.get(value))

    renamed: dict[Value, Value] = {}

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if not _adds_numbers(op) or is_partial_total(total := op.outputs[0]):
            return None
        terms, pending = Counter[Value](), list(program.producers[total].inputs)
        while pending:
            if is_partial_total(value := pending.pop()):
                pending += program.producers[value].inputs
            else:
                terms[value] += 1
        sums = []
        for maker in dict.fromkeys(map(program.producers.get, terms)):
            if maker and _unstacks_updates(program, maker) and all(map(terms.get, maker.outputs)):
                sums += builder.call(lambda x: [lax.reduce_sum(x, [0])], maker.inputs, op.tag)
                terms.subtract(maker.outputs)
        if not sums:
            return None
        others = [renamed.get(value, value) for value in terms.elements()]
        renamed[total] = combined(builder, [*others, *sums], op.tag)
        return [renamed[total]]

    rewritten = rewrite(program, rule)
    return prune(rewritten, marks=True) if renamed else program


def _adds_numbers(op: Op | None) -> bool:
    if op is None or op.name != "add":
        return False
    [total] = op.outputs
    return not total.ndim and total.is_inexact and total.itemsize >= 4 and not total.weak


def _unstacks_updates(program: Program, op: Op) -> bool:
    if not (isinstance(op, Regrouping) and op.name == "unstack"):
        return False
    return is_update(program.producers[op.inputs[0]])
