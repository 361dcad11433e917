"""Keeping stashes small: a job computes again what is cheaper to compute than to store.

Storing a value costs a write and a read, and room for every micro-batch in flight. An
elementwise op that is fused into its reader costs next to nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from jaxpipe.ir.costs import ELEMENTWISE, VIEWS
from jaxpipe.ir.evaluate import scan_parts
from jaxpipe.ir.program import Op, Program, Role, Tag, Value
from jaxpipe.ir.rewrite import Builder, ancestors, free_values, prune, substitute
from jaxpipe.pipeline.invariants import invariant
from jaxpipe.pipeline.mincut import values_to_remake

_CHEAP = ELEMENTWISE | VIEWS | {"concatenate", "constant", "iota", "pad", "slice", "split"}
_CHEAP |= {"random_fold_in", "stack", "unstack"}


def job_of(op: Op) -> tuple[str, int]:
    assert op.tag.chunk is not None
    return op.tag.role.value, op.tag.chunk


def thin_stashes(body: Program, whole: Sequence[Value], roles: Collection[Role]) -> Program:
    """Makes each job with one of `roles` read as few bytes from other jobs as it can."""
    same = invariant(body.ops, whole)
    body = _thin_scans(body, roles, same)
    constants = invariant(body.ops, ())
    producers = dict(body.producers)
    jobs: dict[tuple[str, int], list[Op]] = defaultdict(list)
    for op in body.ops:
        jobs[job_of(op)].append(op)

    order = {op: i for i, op in enumerate(body.ops)}
    ops: list[Op] = []
    for key in sorted(jobs, key=lambda key: ("FBW".index(key[0]), key[1] * (key[0] == "F" or -1))):
        job = jobs[key]
        if job[0].tag.role in roles:
            job = _thin_job(job, key, producers, same, constants, order)
        ops += job
    return prune(body.with_ops(ops))


def _thin_job(
    job: Sequence[Op],
    key: tuple[str, int],
    producers: dict[Value, Op],
    same: Collection[Value],
    constants: Collection[Value],
    order: dict[Op, int],
) -> list[Op]:
    def made_from(value: Value) -> Sequence[Value] | None:
        op = producers.get(value)
        if op is None:
            return ()
        # Another chunk's weights are on another rank, so only its constants can be remade here.
        if op.tag.chunk != key[1]:
            return op.inputs if value in constants else None
        return op.inputs if value in same or op.name in _CHEAP else None

    def price(value: Value) -> float:
        op = producers.get(value)
        if op is None:
            return 0
        # The input gradient has stashed most forward values that the weight gradient could use.
        stored = op.tag.chunk != key[1] or (key[0] == "W" and op.tag.role is Role.FORWARD)
        return max(value.nbytes, 1) / (2 if stored else 1)

    remade = values_to_remake(free_values(job), made_from, price)
    again = sorted(
        {producers[value] for value in remade if value in producers}, key=order.__getitem__
    )
    role, chunk = job[0].tag.role, key[1]
    return _with_copies(job, again, remade, lambda tag: replace(tag, role=role, chunk=chunk))


def _with_copies(
    ops: Sequence[Op], again: Sequence[Op], remade: Collection[Value], retag: Callable[[Tag], Tag]
) -> list[Op]:
    """`ops`, reading the `remade` values from copies of the ops in `again`."""
    builder = Builder()
    new: dict[Value, Value] = {}
    for op in again:
        copies = builder.copy(op, [new.get(value, value) for value in op.inputs], retag(op.tag))
        new.update(pair for pair in zip(op.outputs, copies, strict=True) if pair[0] in remade)
    return [*builder.ops, *(substitute(op, new) for op in ops)]


def _thin_scans(body: Program, roles: Collection[Role], same: Collection[Value]) -> Program:
    """The same for the residuals that one scan over layers stacks for another."""
    current = {op: op for op in body.ops}
    for late in body.ops:
        if late.name != "scan" or late.tag.role not in roles:
            continue
        stacked = scan_parts(late, late.inputs)[2]
        for early in dict.fromkeys(filter(None, map(body.producers.get, stacked))):
            if early.name == "scan" and early.tag.chunk == late.tag.chunk:
                current[early], current[late] = _thin_pair(current[early], current[late], same)
    return body.with_ops(list(current.values()))


def _thin_pair(early: Op, late: Op, same: Collection[Value]) -> tuple[Op, Op]:
    source, count = early.body, early.params["carries"]
    behind = dict(zip(early.outputs[count:], source.outputs[count:], strict=True))
    consts, carries, stacked = scan_parts(
        late, list(zip(late.body.inputs, late.inputs, strict=True))
    )
    needed = {inner: behind[outer] for inner, outer in stacked if outer in behind}
    given_consts, _, given_stacked = map(
        dict, scan_parts(early, list(zip(source.inputs, early.inputs, strict=True)))
    )
    given = given_consts | given_stacked
    free = invariant(source.ops, [inner for inner, outer in given.items() if outer in same])

    def made_from(value: Value) -> Sequence[Value] | None:
        op = source.producers.get(value)
        if op is None:
            return () if value in free else None
        return op.inputs if op.name in _CHEAP or value in free else None

    def price(value: Value) -> float:
        return max(value.nbytes, 1) / (2 if value in given else 1)

    remade = values_to_remake(needed.values(), made_from, price)
    again = [op for op in source.ops if not remade.isdisjoint(op.outputs)]
    reading = [substitute(op, needed) for op in late.body.ops]
    ends = Op("ends", tuple(needed.get(v, v) for v in late.body.outputs), (), lambda *_: ())
    *ops, ends = _with_copies([*reading, ends], again, remade, lambda tag: tag)
    ops = ancestors(ops, ends.inputs, also=[op for op in ops if op.effect])

    kept = [v for v in free_values([*ops, ends]) if v in source.producers or v in source.inputs]
    saved = {inner: outer for outer, inner in behind.items()} | given_stacked
    more = {
        value: replace(value, shape=(early.params["length"], *value.shape))
        for value in kept
        if value not in saved and value not in given_consts
    }
    fresh = {value: value.fresh() for value in kept}
    consts = [*consts, *((fresh[v], given_consts[v]) for v in kept if v in given_consts)]
    stacked = [pair for pair in stacked if pair[0] not in needed]
    stacked += [(fresh[v], (saved | more)[v]) for v in kept if v not in given_consts]
    inner, outer = zip(*consts, *carries, *stacked, strict=True)
    ops = [substitute(op, fresh) for op in ops]
    return (
        replace(
            early,
            outputs=(*early.outputs, *more.values()),
            bodies=(replace(source, outputs=(*source.outputs, *more)),),
        ),
        replace(
            late,
            inputs=outer,
            params={**late.params, "consts": len(consts)},
            bodies=(Program(inner, tuple(ops), substitute(ends, fresh).inputs),),
        ),
    )
