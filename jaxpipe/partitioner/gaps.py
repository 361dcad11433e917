"""Lengthens dimensions that their axes don't divide, without changing any result.

To split 10 logits over 4 devices, they get a *gap* of 2 more entries. `exp` runs on all 12. Before
the sum, the gap is set to zero, and before a maximum to minus infinity.

An array's *padded form* has gaps in some dimensions. An op runs on padded forms where it treats the
entries along a dimension independently. A gap may then hold anything, even a NaN, so it is masked
before it is reduced. Along any other dimension, the op gets its operands without gaps.

The pad pass does this for the axes that the user names, and the span pass for the ranks.
"""

import copy
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpipe.ir.control import is_test
from jaxpipe.ir.dtypes import has_zero
from jaxpipe.ir.jaxprs import trace
from jaxpipe.ir.loop import Loop, TracedLoop
from jaxpipe.ir.ops import Alias, Barrier, Cond, Constraint, Iteration, XlaCall
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.reductions import Reduction, identity_of
from jaxpipe.ir.rewrite import Builder, prune
from jaxpipe.ir.traits import Trait
from jaxpipe.rolling.stacks import by_layer
from jaxpipe.sharding.halos import Blockwise, Splice
from jaxpipe.sharding.rule import Factor, Rule, Shard, Split
from jaxpipe.sharding.rules import rule_for

_TAKE_ANY_VALUES = (
    *("conv_general_dilated", "dot_general", "select_and_scatter_add", "sort", "top_k"),
    *("reduce_window_max", "reduce_window_min", "reduce_window_sum"),
)
"""These aren't harmless, since they take long, but nothing in a gap can upset them."""


@dataclass(frozen=True)
class Padding:
    """A dimension of `length`, in `parts` that each have a `gap` at their end.

    If other axes split the dimension already, a gap in each of their parts means that no entry
    changes its place along those axes.
    """

    length: int
    parts: int
    gap: int

    @property
    def part(self) -> int:
        return self.length // self.parts

    @property
    def padded(self) -> int:
        return self.length + self.parts * self.gap

    def resize(self, x: Any, dim: int, grows: bool) -> Any:
        """`x` with gaps of zeros in `dim`, or without its gaps."""
        before, after = x.shape[:dim], x.shape[dim + 1 :]
        if self.parts > 1:
            x, dim = x.reshape(*before, self.parts, x.shape[dim] // self.parts, *after), dim + 1
        if grows:
            config = [(0, self.gap if d == dim else 0, 0) for d in range(x.ndim)]
            x = lax.pad(x, np.zeros((), x.dtype), config)
        else:
            x = lax.slice_in_dim(x, 0, self.part, axis=dim)
        return x.reshape(*before, self.parts * x.shape[dim], *after)

    def masked(self, x: Any, dim: int, combine: str) -> Any:
        """`x`, with the identity of `combine` in the gaps of `dim`."""
        offsets = lax.broadcasted_iota("int32", x.shape, dim)
        offsets = offsets % (self.part + self.gap) if self.parts > 1 else offsets
        return lax.select(offsets < self.part, x, lax.full_like(x, identity_of(combine, x.dtype)))

    def iota(self, like: Value, dim: int) -> list[Any]:
        """The position that each entry of the padded form `like` has in the array itself."""
        places = lax.broadcasted_iota("int32", like.shape, dim)
        return [(places - places // (self.part + self.gap) * self.gap).astype(like.dtype)]

    def indices(self, indices: Any, column: int, clamps: bool) -> list[Any]:
        """`indices`, pointing into the padded form in `column`. Those out of bounds stay so."""
        wide = indices if indices.dtype.itemsize >= 4 else indices.astype("int32")
        inside = jnp.clip(wide, 0, self.length - 1)
        moved = inside + inside // self.part * self.gap
        if not clamps:
            moved = jnp.where(wide < self.length, jnp.where(wide < 0, wide, moved), self.padded)
        columns = lax.broadcasted_iota("int32", wide.shape, wide.ndim - 1)
        return [jnp.where(columns == column, moved, wide)]


Gaps = tuple[Padding | None, ...]
"""How each dimension of an array is padded, if it is."""


class Padded(NamedTuple):
    """A padded form of some array. `is_zero` says that its gaps are known to hold zeros."""

    value: Value
    gaps: Gaps
    is_zero: bool = False

    @staticmethod
    def new(like: Value, gaps: Gaps, is_zero: bool = False) -> "Padded":
        """A new value for `like` with `gaps`. Without any, it is `like` itself."""
        shape = tuple(x.padded if x else n for x, n in zip(gaps, like.shape, strict=True))
        return Padded(replace(like, shape=shape) if any(gaps) else like, gaps, is_zero)


class Padder:
    """Rewrites a program op by op. Each value stays defined, and what isn't read is pruned.

    A subclass says which dimensions have gaps, and which ops run on padded forms.

    Attributes:
      made: The padded form of each value that is made or given in one.
      in_loops: Likewise for the values in the bodies of micro-batch loops.
      stacks: The stacks of rolled layers, which gain and lose their gaps layer by layer.
    """

    def __init__(self) -> None:
        self.stacks: Collection[Value] = ()
        self.in_loops: dict[Value, Padded] = {}
        self._traces: dict[Hashable, Program] = {}
        self._bodies: dict[Hashable, Program] = {}
        self._touched: dict[Program, bool] = {}
        self._start(in_loop=False)

    def gaps(self, value: Value) -> Gaps:
        """The gaps that `value` should have."""
        raise NotImplementedError

    def pads(self, op: Op) -> bool:
        """Whether `op` should run on padded forms, if it can."""
        raise NotImplementedError

    def touches(self, op: Op) -> bool:
        """Whether there is anything to pad in `op` or its bodies."""
        for body in op.bodies:
            if body not in self._touched:
                self._touched[body] = any(map(self.touches, body.ops))
        inside = any(self._touched[body] for body in op.bodies)
        return inside or any(any(self.gaps(value)) for value in (*op.inputs, *op.outputs))

    def pinned(self, value: Value, form: Value, tag: Tag) -> Value:
        """`form`, a padded form of `value` that has just gained its gaps or will now lose them."""
        return form

    def rewritten(self, program: Program) -> Program:
        for op in program.ops:
            self.add(op)
        return prune(self.builder.program(program.inputs, program.outputs))

    def add(self, op: Op) -> None:
        """Adds `op`, on padded forms if it `pads` and can run on them, and else as it is."""
        if isinstance(op, TracedLoop) or not (self.touches(op) and self.pads(op)):
            self.builder.add(op)
        elif isinstance(op, Loop):
            self._loop(op)
        elif isinstance(op, Iteration | Cond | XlaCall):
            self._control_flow(op)
        elif isinstance(op, Alias | Barrier | Constraint):
            inputs = [self.get(value, self._possible_gaps(value), op.tag) for value in op.inputs]
            each = zip(op.outputs, inputs, strict=True)
            self._add(op, inputs, [Padded.new(value, x.gaps, x.is_zero) for value, x in each])
        else:
            self.add_primitive(op)

    def add_primitive(self, op: Op) -> None:
        is_known = op.is_harmless or op.name in _TAKE_ANY_VALUES
        rule = rule_for(op) if is_known else None
        if rule is None or not any(map(any, gaps := self.agreed(op, rule))):
            self.builder.add(op)
            return
        inputs = self.operands(op, rule, gaps)
        outputs = list(map(Padded.new, op.outputs, gaps[len(inputs) :]))
        if op.name in ("convert_element_type", "transpose") and inputs[0].is_zero:
            outputs = [outputs[0]._replace(is_zero=has_zero(op.outputs[0].dtype))]
        if fn := _by_position(op, rule, outputs[0]):
            [result] = self.builder.call(fn, [x.value for x in inputs], op.tag)
            self.define(op.outputs[0], outputs[0]._replace(value=result), op.tag)
        else:
            self._add(replace(op, params=_params(op, inputs, outputs)), inputs, outputs)

    def agreed(self, op: Op, rule: Rule) -> list[Gaps]:
        """The gaps that `op` can take in each operand, and then those of each result.

        The dimensions of one factor have gaps only if they are equally long.
        """
        arrays = list(zip((*op.inputs, *op.outputs), rule.operands + rule.results, strict=True))
        found: dict[Factor, Padding] = {}
        for value, labels in arrays:
            found |= {label: x for label, x in zip(labels, self.gaps(value), strict=True) if x}
        for value, labels in arrays:
            for label, length in zip(labels, value.shape, strict=True):
                # A convolution's parameters count its groups.
                is_fixed = label in (None, "group") or value.is_key
                if label not in found:
                    continue
                if (
                    is_fixed
                    or _goes_by_position(op, label, found[label])
                    or length != found[label].length
                ):
                    del found[label]
        return [tuple(map(found.get, labels)) for _, labels in arrays]

    def operands(self, op: Op, rule: Rule, gaps: Sequence[Gaps]) -> list[Padded]:
        """The operands of `op` with `gaps`, which are masked where it reduces them."""
        inputs = [self.get(value, x, op.tag) for value, x in zip(op.inputs, gaps, strict=False)]
        for i, labels in enumerate(rule.operands):
            reduced = [dim for dim, label in enumerate(labels) if label not in rule.results[0]]
            if op.name != "gather":
                inputs[i] = self.masked(inputs[i], reduced, rule.combine, op.tag)
        if _looks_up(op):
            mode, modes = op.params["mode"], lax.GatherScatterMode
            clamps = mode == modes.CLIP or (op.name == "gather" and mode != modes.FILL_OR_DROP)
            for column, dim in enumerate(op.params["dimension_numbers"][2]):
                if padding := inputs[0].gaps[dim]:
                    move = partial(padding.indices, column=column, clamps=clamps)
                    [moved] = self.builder.call(move, [inputs[1].value], op.tag)
                    inputs[1] = Padded(moved, inputs[1].gaps)
        return inputs

    def masked(self, x: Padded, dims: Sequence[int], combine: str, tag: Tag) -> Padded:
        """`x` with the identity of `combine` in any gaps of `dims`."""
        if not (x.is_zero and combine == "sum"):
            for dim in dims:
                if padding := x.gaps[dim]:
                    x = Padded(self._apply(padding.masked, x.value, tag, dim, combine), x.gaps)
        return x

    def get(self, value: Value, gaps: Gaps, tag: Tag) -> Padded:
        """`value` with `gaps`, for an op with `tag`. The jobs of a loop share no copy."""
        if not any(gaps):
            return Padded(value, gaps)
        source = self.made.get(value) or Padded(value, (None,) * value.ndim, is_zero=True)
        key = value, gaps, (tag.role, tag.chunk) if self._in_loop else None
        if source.gaps != gaps and key not in self._copies:
            form = self._resized(value, source, gaps, tag)
            form = form if value in self.made else self.pinned(value, form, tag)
            self._copies[key] = Padded(form, gaps, source.is_zero)
        return self._copies.get(key, source)

    def define(self, value: Value, form: Padded, tag: Tag) -> None:
        """Defines `value` from `form`, which the last op has made unless it has gaps."""
        if form.value is value:
            return
        if any(form.gaps):
            self.made[value] = form
            pinned = form._replace(value=self.pinned(value, form.value, tag))
            self._resized(value, pinned, (None,) * value.ndim, tag)
        last = self.builder.ops.pop()
        self.builder.add(last.rewired(last.inputs, [value], last.tag))

    def _start(self, in_loop: bool) -> None:
        self.builder, self._in_loop = Builder(), in_loop
        self.made: dict[Value, Padded] = {}
        self._copies: dict[Hashable, Padded] = {}

    def _inner(self, in_loop: bool) -> Self:
        """A padder for a body."""
        inner = copy.copy(self)
        inner._start(in_loop)
        return inner

    def _possible_gaps(self, value: Value) -> Gaps:
        return (None,) * value.ndim if value.is_key else self.gaps(value)

    def _resized(self, value: Value, source: Padded, gaps: Gaps, tag: Tag) -> Value:
        """`value` with `gaps`, from its form `source`."""
        if value in self.stacks and not (source.gaps[0] or gaps[0]):
            resize_layer = partial(self._regapped, source.gaps[1:], gaps[1:], tag)
            return by_layer(self.builder, resize_layer, source.value, tag)
        return self._regapped(source.gaps, gaps, tag, source.value)

    def _regapped(self, before: Gaps, after: Gaps, tag: Tag, x: Value) -> Value:
        for dim, (old, new) in enumerate(zip(before, after, strict=True)):
            if old and old != new:
                x = self._apply(old.resize, x, tag, dim, False)
            if new and old != new:
                x = self._apply(new.resize, x, tag, dim, True)
        return x

    def _apply(self, method: Callable[..., Any], x: Value, tag: Tag, *rest: Hashable) -> Value:
        """Adds the ops of `method(x, *rest)`, a method of a `Padding`. It is traced once a type."""
        key = method.__name__, method.__self__, x.type, x.weak, rest  # type: ignore[attr-defined]
        if key not in self._traces:
            self._traces[key] = trace(lambda x: [method(x, *rest)], [x], final=False)
        return self.builder.inline(self._traces[key], [x], lambda _: tag)[0]

    def _add(self, op: Op, inputs: Sequence[Padded], outputs: Sequence[Padded]) -> None:
        self.builder.add(op.rewired([x.value for x in inputs], [x.value for x in outputs], op.tag))
        for value, form in zip(op.outputs, outputs, strict=True):
            self.define(value, form, op.tag)

    def _control_flow(self, op: Iteration | Cond | XlaCall) -> None:
        """A scan's stacks have no gap along their steps."""
        wanted, results = (list(map(self._possible_gaps, each)) for each in (op.inputs, op.outputs))
        carries = range(0)
        if isinstance(op, Iteration):
            carries = range(op.consts, op.consts + op.carries)
            wanted[carries.stop :] = [(None, *x[1:]) for x in wanted[carries.stop :]]
            stacked = [(None, *x[1:]) for x in results[op.carries :]]
            results = [*op.parts(wanted).carries, *stacked]
        inputs = [self.get(value, x, op.tag) for value, x in zip(op.inputs, wanted, strict=True)]
        given = [(x.gaps, x.is_zero and i not in carries) for i, x in enumerate(inputs)]
        passed = tuple(given[len(given) - len(op.body.inputs) :])
        bodies = [
            self._body(body, passed, ((),) if is_test(op, body) else results) for body in op.bodies
        ]
        self._add(op.with_bodies(*bodies), inputs, list(map(Padded.new, op.outputs, results)))

    def _body(
        self, body: Program, given: tuple[tuple[Gaps, bool], ...], results: Sequence[Gaps]
    ) -> Program:
        """`body`, for operands with the `given` gaps, which may be zero, and for `results`."""
        key = body, given, *results
        if key not in self._bodies:
            inner, inputs = self._inner(in_loop=False), []
            for value, (gaps, is_zero) in zip(body.inputs, given, strict=True):
                inputs.append(form := Padded.new(value, _last(gaps, value), is_zero))
                inner.define(value, form, Tag())
            for op in body.ops:
                inner.add(op)
            each = zip(body.outputs, results, strict=True)
            outputs = [inner.get(v, _last(x, v), body.tag_of(v)).value for v, x in each]
            self._bodies[key] = prune(inner.builder.program([x.value for x in inputs], outputs))
        return self._bodies[key]

    def _loop(self, loop: Loop) -> None:
        """Weights are padded before the loop, and accumulators lose their gaps after it.

        The body may read an operand in both forms, and the loop keeps those that it does read.
        """
        inner = self._inner(in_loop=True)
        shared, sliced = dict[Value, Value](), dict[Value, Value]()
        for i, (value, operand) in enumerate(loop.operands.items()):
            is_shared, gaps = i < loop.shared, self._possible_gaps(value)
            operands = shared if is_shared else sliced
            operands[value] = operand
            if any(gaps) and (is_shared or operand in self.made):
                form = self.get(operand, gaps if is_shared else (None, *gaps), loop.tag)
                inner.made[value] = Padded.new(value, gaps, form.is_zero)
                operands[inner.made[value].value] = form.value
        for op in loop.body.ops:
            inner.add(op)
        self.in_loops |= inner.made

        summands, totals = [], []
        for value, total, how in zip(loop.body.outputs, loop.outputs, loop.reductions, strict=True):
            form = inner.made.get(value) or Padded(value, (None,) * value.ndim)
            summands.append(form.value)
            gaps = (None, *form.gaps) if how is Reduction.STACK else form.gaps
            totals.append(Padded.new(total, gaps))
        body = prune(inner.builder.program([*shared, *sliced], summands))
        outputs = tuple(x.value for x in totals)
        new = replace(loop, bodies=(body,), shared=len(shared), outputs=outputs)
        new = new.with_operands([*shared.values(), *sliced.values()])
        self.builder.add(new.with_shared_inputs(body, shared))
        for total, form in zip(loop.outputs, totals, strict=True):
            self.define(total, form, loop.tag)


def _last(gaps: Gaps, value: Value) -> Gaps:
    """The gaps of `value`, from its own or from those of a stack of it."""
    return gaps[len(gaps) - value.ndim :]


def _goes_by_position(op: Op, factor: Factor, padding: Padding) -> bool:
    """Whether `op` goes by positions along `factor` that `padding` would change."""
    if isinstance(op, Blockwise):
        return isinstance(factor, tuple) and factor[0] == "block"
    counts_entries = op.name == "random_bits" or (isinstance(op, Splice) and factor == op.dim)
    return counts_entries and padding.parts > 1


def _looks_up(op: Op) -> bool:
    return op.name == "gather" or op.has(Trait.SCATTERS)


def _params(op: Op, inputs: Sequence[Padded], outputs: Sequence[Padded]) -> Mapping[str, Any]:
    """The parameters of `op`, for padded forms."""
    params = dict(op.params)
    params |= {name: outputs[0].value.shape for name in ("shape", "new_sizes") if name in params}
    for name in {"slice_sizes", "limit_indices"}.intersection(params):
        each = zip(params[name], inputs[0].gaps, strict=True)
        params[name] = tuple(x.padded if x and n == x.length else n for n, x in each)
    if _looks_up(op) and any(inputs[1].gaps):
        params |= {"unique_indices": False, "indices_are_sorted": False}
    return params


def _by_position(op: Op, rule: Rule, result: Padded) -> Callable[..., Any] | None:
    """The function that makes `result`, if `op` computes each entry from its position."""
    if op.name == "iota" and (padding := result.gaps[dim := op.params["dimension"]]):
        return partial(padding.iota, result.value, dim) if padding.parts > 1 else None
    if op.name == "random_bits" and rule.local:
        # The rule can draw any part of an array, even one that reaches past its end.
        split: Split = dict.fromkeys(range(result.value.ndim), ())
        return partial(rule.local, Shard(op, split, (result.value.shape,)))
    return None


def first_extreme(op: Op, x: Any) -> list[Any]:
    """`argmax` or `argmin` by two reductions, whose parts collectives can combine.

    As in JAX, the first NaN wins.
    """
    [axis], dtype = op.params["axes"], op.outputs[0].dtype
    x = lax.optimization_barrier(x)  # Computed in two kernels, it might be rounded in two ways.
    extreme = (jnp.max if op.name == "argmax" else jnp.min)(x, axis, keepdims=True)
    positions = lax.broadcasted_iota(jnp.promote_types(dtype, "int32"), x.shape, axis)
    last = lax.full_like(positions, x.shape[axis] - 1)
    return [lax.select((x == extreme) | (x != x), positions, last).min(axis).astype(dtype)]
