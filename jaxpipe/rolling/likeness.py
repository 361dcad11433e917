"""Says which ops of a program could be the same op in different layers."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jaxpipe.ir.analysis import frozen, program_signature, signature
from jaxpipe.ir.jaxprs import trace
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Barrier, Constant, CustomDerivative, Mark, Scan, ShardMap, XlaCall
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import descendants
from jaxpipe.ir.scopes import declared_kernel, direction


class Likeness:
    """Gives each op a number, which it shares with the ops that could take its place in a layer.

    Those compute the same, from the same kinds of inputs, in the same pass of a gradient.

    Unless the program is `final`, it is a loss, and their gradients must be the same too. A scan
    gives all its steps one backward pass. In a layer whose statistic the loss doesn't read, that
    would multiply a zero by a derivative that may be infinite.

    Attributes:
      numbers: The number of each op but the constants, in the program's order. Constants may differ
        from layer to layer, as the number that is folded into a key does.
    """

    def __init__(
        self, program: Program, kinds: Mapping[Value, Hashable], platform: str, final: bool
    ) -> None:
        self._program, self._platform, self._final = program, platform, final
        self._gradients: dict[Hashable, Program] = {}
        self._known: dict[Hashable, int] = {}
        self._kinds = {value: self._number(kind) for value, kind in kinds.items()}
        self._sources: dict[Value, Value] = {}
        self._stopped: set[Value] = set()
        self._driven = set() if final else _with_cotangents(program)
        self.numbers: dict[Op, int] = {}
        previous = None
        for op in program.ops:
            if not isinstance(op, Constant):
                self.numbers[op] = self._number(self._description(op, previous))
                self._note_sources(op)
                previous = op

    def source(self, value: Value) -> Value:
        """What `value` was before any casts and barriers."""
        return self._sources.get(value, value)

    def kind(self, value: Value) -> int | None:
        """The kind of the input that `value` is a form of, if it is one.

        A weight that `stop_gradient` has frozen is of another kind than a trained one.
        """
        kind = self._kinds.get(self.source(value))
        return self._number((kind, "frozen")) if value in self._stopped else kind

    def makers(self, values: Sequence[Value]) -> tuple[Op, ...] | None:
        """The ops that make `values`, if each has its own and they are all alike."""
        producers = self._program.producers
        first = producers.get(values[0])
        if first not in self.numbers or first is None:
            return None
        position = first.outputs.index(values[0])
        ops = []
        for value in values:
            op = producers.get(value)
            if op is None or not self.are_alike(first, op) or op.outputs[position] is not value:
                return None
            ops.append(op)
        return tuple(ops) if len(set(ops)) == len(ops) else None

    def are_alike(self, first: Op, second: Op) -> bool:
        return first in self.numbers and self.numbers[first] == self.numbers.get(second)

    def one_constant(self, values: Sequence[Value]) -> Constant | None:
        """The constant that all of `values` equal, if there is one."""
        first = self._program.producers.get(values[0])
        if not isinstance(first, Constant):
            return None
        number = frozen(first.value)
        for value in values:
            op = self._program.producers.get(value)
            if not isinstance(op, Constant) or value.type != values[0].type:
                return None
            if op.value is not first.value and frozen(op.value) != number:
                return None
        return first

    def _number(self, description: Hashable) -> int:
        return self._known.setdefault(description, len(self._known))

    def _description(self, op: Op, previous: Op | None) -> Hashable:
        if op.effect or (op.bodies and self._needs_own_cuts(op)):
            return op
        tag = op.tag
        checkpoints = []
        for call in tag.checkpoints:
            is_entered = previous is None or call not in previous.tag.checkpoints
            checkpoints.append((_policy(call.policy), call.prevent_cse, is_entered))
        scope = direction(tag.scope), declared_kernel(tag.scope), tag.rematerialized
        computes = self._with_bodies(op) if op.bodies else signature(op)
        driven = tuple(map(self._driven.__contains__, op.outputs))
        return computes, scope, tuple(checkpoints), tuple(map(self.kind, op.inputs)), driven

    def _with_bodies(self, op: Op) -> Hashable:
        """JAX makes a new jaxpr for each `shard_map`, and a new rule for each custom derivative.

        So such ops are compared by their bodies, or by what tracing them with their gradient gives.
        """
        if not any(isinstance(x, CustomDerivative | ShardMap | XlaCall) for x in op.walk()):
            return signature(op)
        if self._final:
            return signature(_without_jaxprs(op))
        if (key := (signature(op), *(value.type for value in op.inputs))) not in self._gradients:
            fn, types = partial(_with_gradient, op), op.inputs + op.outputs
            try:
                both = trace(fn, types, final=True, platform=self._platform)
            except Exception:  # The step may never take this op's gradient.
                return op
            self._gradients[key] = both.with_ops(list(map(_without_jaxprs, both.ops)))
        both = self._gradients[key]
        return op.context, both.once(signature, partial(program_signature, both))

    def _needs_own_cuts(self, op: Op) -> bool:
        """Whether a cut could fall inside `op`, as in a scan over stacked weights."""
        if isinstance(op, Loop) or any(isinstance(inner, Mark) for inner in op.walk()):
            return True
        if not isinstance(op, Scan):
            return False
        slices = []
        for outer, inner in zip(op.stacked_inputs, op.parts(op.body.inputs).stacked, strict=True):
            if self.kind(outer) is not None:
                slices.append(inner)
        from_inputs = descendants(op.body.ops, slices)
        return any(x.is_expensive and not from_inputs.isdisjoint(x.inputs) for x in op.body.ops)

    def _note_sources(self, op: Op) -> None:
        if isinstance(op, Barrier) or op.name in ("convert_element_type", "stop_gradient"):
            for old, new in zip(op.inputs, op.outputs, strict=True):
                self._sources[new] = self.source(old)
                is_stopped = op.name == "stop_gradient" or old in self._stopped
                if is_stopped and self.source(old) in self._kinds:
                    self._stopped.add(new)


def _with_cotangents(loss: Program) -> set[Value]:
    """The values that the gradient of the first output of `loss` reaches."""
    found = set(loss.outputs[:1])
    for op in reversed(loss.ops):
        if op.name != "stop_gradient" and not found.isdisjoint(op.outputs):
            found.update(value for value in op.inputs if value.is_inexact)
    return found


def _policy(policy: Any) -> Hashable:
    """Equal for what two equal calls of `save_only_these_names`, or of its like, return."""
    if isinstance(policy, set):
        return frozenset(policy)
    if inspect.isfunction(policy) and policy.__module__.startswith("jax."):
        cells = policy.__closure__ or ()
        return policy.__code__, *(_policy(cell.cell_contents) for cell in cells)
    return frozen(policy)


def _with_gradient(op: Op, *args: Any) -> list[Any]:
    """The results of `op` and the gradients. `args` are its operands, and then the cotangents."""
    operands = dict(enumerate(args[: len(op.inputs)]))
    floats = {i: x for i, x in operands.items() if op.inputs[i].is_inexact}

    def run(floats: dict[int, Any]) -> tuple[list[Any], Sequence[Any]]:
        results = list(op.run(*(operands | floats).values()))  # A shard_map's are no pytree.
        return _floats(op.outputs, results), results

    _, pull_back, results = jax.vjp(run, floats, has_aux=True)
    [gradients] = pull_back(_floats(op.outputs, args[len(op.inputs) :]))
    return [*results, *gradients.values()]


def _floats(values: Sequence[Value], arrays: Sequence[Any]) -> list[Any]:
    return [x for value, x in zip(values, arrays, strict=True) if value.is_inexact]


def _without_jaxprs(op: Op) -> Op:
    """`op` without the parameter that its body stands for, to be compared."""
    if not op.bodies:
        return op
    params = {key: value for key, value in op.params.items() if key != "jaxpr"}
    bodies = tuple(body.with_ops(list(map(_without_jaxprs, body.ops))) for body in op.bodies)
    return replace(op, params=params, bodies=bodies)
