"""Builds the program in which a `Rolled` op takes the place of each set of repeated ops."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.analysis import literal, only_sums
from jaxpipe.ir.ops import Alias, Rolled
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, descendants, prune, without_aliases
from jaxpipe.ir.scopes import DIRECTION_SCOPES, direction
from jaxpipe.rolling.columns import Column, OpColumn, Repeated, operands_of, results_of
from jaxpipe.rolling.likeness import Likeness
from jaxpipe.rolling.stacks import stack, unstack


def assembled(program: Program, likeness: Likeness, repeats: Sequence[Repeated]) -> Program | None:
    """`program` with all `repeats` rolled, or None if that would leave its ops in a cycle.

    Each rolled op stacks all that it makes, and unstacks that into the old values. So the other ops
    can stay as they are, and pruning drops what nothing reads.
    """
    assembly = _Assembly(program, likeness, repeats)
    positions = {op: i for i, op in enumerate(program.ops)}
    at_last_op = {max(each.columns[-1], key=positions.__getitem__): each for each in repeats}
    for op in program.ops:
        if op in at_last_op:
            assembly.add_rolled(at_last_op[op])
        elif op not in assembly.replaced:
            assembly.builder.add(op)
    if (ops := _in_running_order(assembly.builder.ops)) is None:
        return None
    return prune(without_aliases(program.with_ops(ops)), marks=True)


class _Assembly:
    """The new program's ops. One may come before the op that makes its operand.

    A cast of each layer's weight, or of its gradient, becomes one cast of the stack. The passes
    move that out of the micro-batch loop, as they do for a scanned model.
    """

    def __init__(self, program: Program, likeness: Likeness, repeats: Sequence[Repeated]) -> None:
        self._program, self._likeness = program, likeness
        self.builder = Builder()
        self.replaced = {op for each in repeats for ops in each.columns for op in ops}
        self._stacks: dict[Column, Value] = {}
        self._casts: dict[Column, OpColumn] = {}
        for each in repeats:
            for column in _results(each):
                self._stacks.setdefault(column, column[0].stacked(each.length))
            for column in each.made if each.reverse else ():
                self._note_casts(column)
        self._unmade = dict(self._stacks)

    def _note_casts(self, column: Column) -> None:
        """Notes the casts of a column of gradients, if nothing else reads it."""
        readers = [self._program.consumers[value] for value in column]
        if any(len(own) != 1 or own[0] in self.replaced for own in readers):
            return
        casts = tuple(own[0] for own in readers)
        if self._are_casts(casts):
            [results] = results_of(casts)
            self._casts[column] = casts
            self.replaced.update(casts)
            self._stacks[results] = results[0].stacked(len(results))

    def add_rolled(self, each: Repeated) -> None:
        tag, results = _tag(each), {}
        for column, inner in _results(each).items():
            if column in self._unmade:
                results[self._unmade.pop(column)] = inner
        inputs = (*each.consts.values(), *each.carries.values(), *each.stacked.values())
        body = each.body.program(inputs, [each.made[column] for _, column in each.carries])

        # What the layers only add to, as the gradient of a weight that they share, starts from
        # zero. A micro-batch's term could not be passed in, and each chunk can sum its own.
        starts, ends, after = [], [], Builder()
        totals: dict[Value, Value] = {}
        for (start, column), inner in each.carries.items():
            end = total = column[0].fresh()
            if literal(self._program, start) != 0 and self._is_sum(each, body, inner, column):
                [total] = after.call(lambda x, y: [lax.add(x, y)], [start, end], tag)
                [start] = self.builder.call(lambda x=start: [jnp.zeros(*x.type)], [], tag)
            starts.append(start)
            ends.append(end)
            totals[column[each.last]] = total

        stacks = [self._stack_of(column, tag) for column in each.stacked]
        rolled = Rolled(
            (*each.consts, *starts, *stacks),
            (*ends, *results),
            tag,
            consts=len(each.consts),
            carries=len(starts),
            length=each.length,
            reverse=each.reverse,
        )
        body = replace(body, outputs=(*body.outputs, *results.values()))
        self.builder.ops += [rolled.with_bodies(body), *after.ops]
        for old, new in totals.items():
            self.builder.add(Alias((new,), (old,)))
        for column in each.made:
            self._unstack(column, [v.fresh() if v in totals else v for v in column], tag)

    def _unstack(self, column: Column, layers: Sequence[Value], tag: Tag) -> None:
        if casts := self._casts.get(column):
            [results] = results_of(casts)
            stacks = [self._stacks[column]], [self._stacks[results]]
            self.builder.add(casts[0].rewired(*stacks, casts[0].tag))
            self._unstack(results, results, tag)
        readers = self._program.consumers[column[len(column) // 2]]
        if not any(op not in self.replaced and direction(op.tag.scope) for op in readers):
            tag = replace(tag, scope="")  # A gradient is then summed as a stack, and only once.
        self.builder.add(unstack(self._stacks[column], layers, tag))

    def _is_sum(self, each: Repeated, body: Program, start: Value, column: Column) -> bool:
        """Whether the layers only add to a carry, and nothing reads it until the last one has."""
        if not (start.is_inexact and only_sums(body, start, each.made[column])):
            return False
        sums = descendants(body.ops, [start])
        for own in (own for own, inner in each.made.items() if inner in sums):
            for value in own:
                is_read = len(self._program.consumers[value]) > 1 or value in self._program.outputs
                if is_read and value is not column[each.last]:
                    return False
        return True

    def _stack_of(self, column: Column, tag: Tag) -> Value:
        if column not in self._stacks:
            stacked = self._stacks[column] = column[0].stacked(len(column))
            casts = self._likeness.makers(column)
            if casts and self._are_casts(casts):
                source = self._stack_of(operands_of(casts)[0], casts[0].tag)
                self.builder.add(casts[0].rewired([source], [stacked], casts[0].tag))
            else:
                self.builder.add(stack(column, stacked, tag))
        return self._stacks[column]

    def _are_casts(self, ops: OpColumn) -> bool:
        first = ops[0]
        return first.name == "convert_element_type" and all(
            self._likeness.are_alike(first, op) and op.inputs[0].type == first.inputs[0].type
            for op in ops
        )


def _results(each: Repeated) -> dict[Column, Value]:
    """What the body can stack. A backward pass reads each layer's input too, which is a carry."""
    found = dict(each.made)
    for (start, column), inner in each.carries.items():
        found[each.delayed(start, column)] = inner
    return found


def _tag(each: Repeated) -> Tag:
    """The body's ops keep their whole scopes. The op's own says only which pass it is in."""
    ops = [column[0] for column in each.columns]
    main = next((op for op in ops if op.is_expensive), ops[0]).tag
    return replace(
        main,
        scope=DIRECTION_SCOPES[direction(main.scope)],
        checkpoints=main.checkpoints[: each.shared_checkpoints],
        rematerialized=all(op.tag.rematerialized for op in ops),
    )


def _in_running_order(ops: Sequence[Op]) -> list[Op] | None:
    """`ops`, each delayed until its operands are made. None if some wait for each other."""
    makers = {value: i for i, op in enumerate(ops) for value in op.outputs}
    missing = [{makers[value] for value in op.inputs if value in makers} for op in ops]
    waiting = defaultdict(list)
    for i, sources in enumerate(missing):
        for source in sources:
            waiting[source].append(i)
    ready = [i for i, sources in enumerate(missing) if not sources]
    ordered = []
    while ready:
        done = heapq.heappop(ready)
        ordered.append(ops[done])
        for i in waiting[done]:
            missing[i].remove(done)
            if not missing[i]:
                heapq.heappush(ready, i)
    return ordered if len(ordered) == len(ops) else None
