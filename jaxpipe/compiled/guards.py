"""Finding the collectives of a compiled program that could wait for a rank that isn't coming.

Say rank 0 runs a job, and rank 1 skips it. An all-reduce among rank 0's devices is safe there. One
over both ranks hangs, and so does any permute, which waits for the whole mesh. jaxpipe emits
neither under such a guard, but XLA can add or move collectives, and a GPU's guard is a `while` like
any other. So this follows through the compiled program which values may differ between ranks, and
looks under each `conditional` and `while` that one of them decides.

To differ between ranks is to differ between two devices that have the same place on all other axes.
A device's number does, but `number % 4` may not. So integers that are computed from that number and
constants alone are followed exactly, and arrays by their columns where that can be done.
"""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxpipe.compiled import columns
from jaxpipe.compiled.columns import Ranges
from jaxpipe.compiled.hlo import Group, Instruction, Module, numbers


class _Fact(NamedTuple):
    """What is known of an array. A scalar may have an `exact` value: one, or each device's.

    If there are `columns`, nothing differs outside those ranges of the last dimension.
    """

    differs: bool
    exact: tuple[int, ...] | None = None
    columns: Ranges | None = None


_Facts: TypeAlias = "_Fact | list[_Facts]"
"""A list has the facts of a tuple's elements. One fact for a tuple holds for all of them."""

_SAME, _DIFFERS = _Fact(False), _Fact(True)


class _Reach(enum.Enum):
    """How a collective's groups lie over the ranks."""

    EACH_RANK_ALIKE = "Each is within a rank, and all ranks group their devices in the same way."
    EACH_RANK = "Each is within a rank."
    ALL_RANKS = "Each has the same places in all ranks."
    SOME_RANKS = "They cross ranks in any other way."


_ARITHMETIC = {
    "add": np.add,
    "and": np.bitwise_and,
    "divide": np.floor_divide,
    "multiply": np.multiply,
    "remainder": np.remainder,
    "shift-right-arithmetic": np.right_shift,
    "shift-right-logical": np.right_shift,
    "subtract": np.subtract,
}
"""What `lax.axis_index` becomes. It is followed only on numbers from 0 to `_LARGEST`."""

_LARGEST = 2**31 - 1
_INTEGERS = "s32[]", "u32[]", "s64[]", "u64[]"
_COPIES = "bitcast", "convert", "copy", "reshape"
_CALLS = "async", "call", "fusion"
_GIVE_ALL_THE_SAME = "all-gather", "all-reduce"


def hazards(module: Module, ranks: np.ndarray, differ: Sequence[bool]) -> list[Instruction]:
    """The instructions that wait for other ranks, under a guard that may differ between ranks.

    Args:
      module: The compiled program.
      ranks: A row of device numbers for each rank, in the same order along all other axes.
      differ: Whether each of the step's arguments differs between ranks. JAX puts parameters of its
        own before them, for constants and tokens, which don't.
    """
    parameters = [each for each in module.computations[module.entry] if each.opcode == "parameter"]
    is_tupled = len(parameters) == 1 and parameters[0].type.startswith("(")
    count = parameters[0].type.count("[") if is_tupled else len(parameters)
    facts: list[_Facts] = [_SAME] * (count - len(differ))
    facts += map(_Fact, differ)
    interpreter = _Interpreter(module, ranks)
    interpreter.call(module.entry, [facts] if is_tupled else facts, guarded=False)
    return list(interpreter.found)


class _Interpreter:
    """Runs a program on facts in place of arrays, and notes the hazards in `found`."""

    def __init__(self, module: Module, ranks: np.ndarray) -> None:
        self.module, self.ranks = module, ranks
        self.found: dict[Instruction, None] = {}
        self._results: dict[tuple[str, object, bool], _Facts] = {}
        self._named = {op.name: op for op in module.instructions}
        self._reaches: dict[tuple[Group, ...], _Reach] = {}

    def call(self, computation: str, args: Sequence[_Facts], guarded: bool) -> _Facts:
        """The result of a computation. It is `guarded` if some ranks may not run it."""
        key = computation, _frozen(list(args)), guarded
        if key not in self._results:
            values: dict[str, _Facts] = {}
            for each in self.module.computations[computation]:
                if guarded and self._waits_for_other_ranks(each):
                    self.found[each] = None
                if each.opcode == "parameter":
                    values[each.name] = args[int(each.inside)]
                else:
                    values[each.name] = self._run(each, [values[x] for x in each.operands], guarded)
            self._results[key] = values[self.module.root(computation).name]
        return self._results[key]

    def _run(self, op: Instruction, args: list[_Facts], guarded: bool) -> _Facts:
        if op.opcode.endswith("-update"):
            return args[0]
        if op.opcode.endswith("-done"):
            return _element(args[0], 1)
        opcode = op.opcode.removesuffix("-start")
        result = self._result(op, opcode, args, guarded)
        # An asynchronous start holds its operands, and then the result.
        return result if opcode == op.opcode else [_merged(args), result]

    def _result(self, op: Instruction, opcode: str, args: list[_Facts], guarded: bool) -> _Facts:
        if opcode == "tuple":
            return args
        if opcode == "get-tuple-element":
            return _element(args[0], op.index)
        if opcode == "while":
            return self._loop(op, args[0], guarded)
        if opcode == "conditional":
            return self._branch(op, args, guarded)
        if opcode in _CALLS:
            return self.call(op.callees[0], args, guarded)
        if op.collective:
            return self._collective(op, args)
        if opcode == "partition-id":
            return self._exactly(np.arange(self.ranks.size))
        if op.type.startswith(_INTEGERS) and (exact := self._integer(op, args)) is not None:
            return exact
        if opcode in ("copy", "opt-barrier"):
            return args[0]
        return self._computed(op, args)

    def _computed(self, op: Instruction, args: list[_Facts]) -> _Fact:
        """The result differs where an operand does. Some ops keep that to a few columns."""
        anywhere = _merged(args)
        if not anywhere.differs:
            return anywhere
        operands, marked = [self._named[name] for name in op.operands], []
        for operand, fact in zip(operands, args, strict=True):
            width = columns.width(operand)
            if width is None or not isinstance(fact, _Fact):
                return anywhere
            marked.append((fact.columns or (range(width),)) if fact.differs else ())
        found = columns.follow(op, operands, marked)
        if found is None:
            return anywhere
        return _Fact(True, columns=found) if found else _SAME

    def _integer(self, op: Instruction, args: list[_Facts]) -> _Fact | None:
        """The exact value of an integer scalar, if it follows from its operands'."""
        if op.opcode == "constant":
            return self._exactly(np.array(numbers(op.inside), object))
        known = [np.array(x.exact) for x in args if isinstance(x, _Fact) and x.exact is not None]
        if len(known) < len(args):
            return None
        if op.opcode in _COPIES:
            return self._exactly(known[0])
        if op.opcode in ("divide", "remainder") and not known[1].all():
            return None
        return self._exactly(_ARITHMETIC[op.opcode](*known)) if op.opcode in _ARITHMETIC else None

    def _exactly(self, value: np.ndarray) -> _Fact:
        by_rank = np.broadcast_to(value, self.ranks.size)[self.ranks]
        is_in_range = value.min() >= 0 and value.max() <= _LARGEST
        if not is_in_range:
            return _Fact(value.size > 1)
        return _Fact(bool((by_rank != by_rank[0]).any()), tuple(value.tolist()))

    def _loop(self, op: Instruction, start: _Facts, guarded: bool) -> _Facts:
        """Repeats the body until nothing more is lost of what is known of the carried values."""
        body, condition = op.called("body"), op.called("condition")
        carried, trips_differ = start, False
        while True:
            test = _merged(self.call(condition, [carried], guarded or trips_differ)).differs
            after = self.call(body, [carried], guarded or test)
            merged = _either(carried, self._unless_kept(body, after) if test else after)
            if (merged, test) == (carried, trips_differ):
                return carried
            carried, trips_differ = merged, test

    def _unless_kept(self, body: str, after: _Facts) -> _Facts:
        """If the trips differ between ranks, so does all that a loop's `body` changes."""
        root = self.module.root(body)
        if root.opcode != "tuple":
            return _DIFFERS
        facts: list[_Facts] = []
        for i, name in enumerate(root.operands):
            source = self._named[name]
            is_kept = source.opcode == "get-tuple-element" and source.index == i
            is_kept = is_kept and self._named[source.operands[0]].opcode == "parameter"
            facts.append(_element(after, i) if is_kept else _DIFFERS)
        return facts

    def _branch(self, op: Instruction, args: list[_Facts], guarded: bool) -> _Facts:
        choice_differs = _merged(args[0]).differs
        results = []
        for branch, operand in zip(op.callees, args[1:], strict=True):
            results.append(self.call(branch, [operand], guarded or choice_differs))
        return _DIFFERS if choice_differs else functools.reduce(_either, results)

    def _collective(self, op: Instruction, args: list[_Facts]) -> _Facts:
        reach = self._reach(op)
        if reach is _Reach.ALL_RANKS and op.collective in _GIVE_ALL_THE_SAME:
            return _SAME
        if reach is not _Reach.EACH_RANK_ALIKE:
            return _DIFFERS
        if len(args) > 1 and op.collective in (*_GIVE_ALL_THE_SAME, "reduce-scatter"):
            return [_merged(x) for x in args]  # XLA has combined several into one.
        return self._computed(op, args)

    def _reach(self, op: Instruction) -> _Reach:
        is_permute = op.collective == "collective-permute"
        groups = tuple(op.pairs if is_permute else op.groups(self.ranks.size))
        if groups not in self._reaches:
            self._reaches[groups] = _reach_of(groups, self.ranks)
        return self._reaches[groups]

    def _waits_for_other_ranks(self, op: Instruction) -> bool:
        if op.collective == "collective-permute" or '"barrier_type":"GLOBAL"' in op.rest:
            return True  # The second is how a TPU's collective waits for every device.
        return bool(op.collective) and self._reach(op) in (_Reach.SOME_RANKS, _Reach.ALL_RANKS)


def _reach_of(groups: Sequence[Group], ranks: np.ndarray) -> _Reach:
    rank_of, place_of = np.divmod(np.argsort(ranks, axis=None), ranks.shape[1])
    by_rank: list[set[Group]] = [set() for _ in ranks]
    crosses, has_all_ranks = False, True
    for group in map(list, groups):
        places = tuple(place_of[group].tolist())
        crosses |= len(set(rank_of[group])) > 1
        has_all_ranks &= len(group) == len(ranks) * len(set(places))
        by_rank[rank_of[group[0]]].add(places)
    if crosses:
        return _Reach.ALL_RANKS if has_all_ranks else _Reach.SOME_RANKS
    are_alike = all(each == by_rank[0] for each in by_rank)
    return _Reach.EACH_RANK_ALIKE if are_alike else _Reach.EACH_RANK


def _element(facts: _Facts, index: int) -> _Facts:
    return facts[index] if isinstance(facts, list) and index < len(facts) else _merged(facts)


def _merged(facts: _Facts) -> _Fact:
    """What holds for anything that is computed from a value, or from all elements of a tuple."""
    if isinstance(facts, _Fact):
        return _Fact(facts.differs)
    return _Fact(any(_merged(each).differs for each in facts))


def _either(a: _Facts, b: _Facts) -> _Facts:
    """What holds for a value that is one of two, where all ranks make the same choice."""
    if a == b:
        return a
    count = max(len(x) if isinstance(x, list) else 0 for x in (a, b))
    if count:
        return [_either(_element(a, i), _element(b, i)) for i in range(count)]
    return _merged([a, b])


def _frozen(facts: _Facts) -> object:
    return facts if isinstance(facts, _Fact) else (None, *map(_frozen, facts))
