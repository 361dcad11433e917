"""The fastest zero-bubble table for two ranks, by search.

Two ranks have so small a bubble that unequal jobs cost a greedy table all that it gains. They
also have few enough states to search: a state is how many jobs of each kind each chunk has run.
The search covers a few micro-batches, and a stretch of its steady state is repeated for the rest.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from operator import add

from jaxpipe.schedules.greedy import Blueprint
from jaxpipe.schedules.jobs import KINDS, Job
from jaxpipe.schedules.simulator import Costs
from jaxpipe.schedules.table import Ticks

_MOST_CHUNKS = 4
_MICROBATCHES = 8

_State = tuple[int, ...]
"""Jobs run so far, by slot: the F jobs of each chunk, then the B jobs, then the W jobs."""

_Move = tuple[int | None, ...]
"""One tick: the slot that each rank advances."""


def search(blueprint: Blueprint, microbatches: int, costs: Costs) -> Ticks | None:
    """The fastest table with the blueprint's placement and capacity, in any order.

    None if the pipeline is too large to search, or that table has no steady state to repeat.
    """
    placement = blueprint.placement
    if max(placement) != 1 or len(placement) > _MOST_CHUNKS:
        return None
    # Round robin moves micro-batches in pairs, so the number left to repeat must be even.
    searched = min(microbatches, _MICROBATCHES + microbatches % 2)
    space = _Space.of(placement, blueprint.capacity, searched, costs)
    moves = _extend(space, _fastest(space), microbatches - searched)
    if moves is None:
        return None
    return tuple(
        tuple(None if slot is None else space.job(state, slot) for slot in move)
        for state, move in zip(space.states(moves), moves, strict=False)
    )


@dataclass(frozen=True)
class _Space:
    """The states that the two ranks can reach, and the moves between them."""

    chunks: int
    owned: tuple[tuple[int, ...], ...]
    capacity: int
    microbatches: int
    times: tuple[int, ...]

    @classmethod
    def of(
        cls, placement: tuple[int, ...], capacity: int, microbatches: int, costs: Costs
    ) -> "_Space":
        """Times become integers, so that equally fast paths tie exactly."""
        times = [time + costs.tick for time in (*costs.forward, *costs.backward, *costs.weight)]
        longest = max(times) or 1
        rounded = tuple(round(1e6 * time / longest) for time in times)
        owned = tuple(tuple(c for c, r in enumerate(placement) if r == rank) for rank in (0, 1))
        return cls(len(placement), owned, capacity, microbatches, rounded)

    @property
    def start(self) -> _State:
        return (0,) * len(self.times)

    def moves(self, state: _State) -> Iterator[_Move]:
        """A rank may also idle by choice, to fall into step with the other."""
        moves = product(*(self._runnable(state, chunks) for chunks in self.owned))
        return (move for move in moves if move != (None, None))

    def states(self, moves: list[_Move]) -> list[_State]:
        states = [self.start]
        for move in moves:
            states.append(_advance(states[-1], move))
        return states

    def time(self, move: _Move) -> int:
        return max(self.times[slot] for slot in move if slot is not None)

    def idle(self, move: _Move) -> tuple[int, int]:
        first, second = (0 if slot is None else self.times[slot] for slot in move)
        return (second - first, 0) if first < second else (0, first - second)

    def mismatch(self, move: _Move) -> int:
        """How unlike the two jobs are. W differs most: ops without weights add nothing to it."""
        kinds = {KINDS[slot // self.chunks] for slot in move if slot is not None}
        return 0 if len(kinds) == 1 else 1 + ("W" in kinds)

    def pending_weights(self, state: _State) -> int:
        return sum(state[self.chunks : -self.chunks]) - sum(state[-self.chunks :])

    def work(self, chunks: tuple[int, ...]) -> int:
        """The time that a rank with these chunks is busy."""
        return self.microbatches * sum(sum(self.times[chunk :: self.chunks]) for chunk in chunks)

    def job(self, state: _State, slot: int) -> Job:
        kind, chunk = divmod(slot, self.chunks)
        return Job(KINDS[kind], chunk, state[slot])

    def _runnable(self, state: _State, chunks: tuple[int, ...]) -> list[int | None]:
        n = self.chunks
        forward, backward, weight = state[:n], state[n : 2 * n], state[2 * n :]
        inputs = (self.microbatches, *forward)
        gradients = (*backward[1:], forward[-1])
        slots = [n + c for c in chunks if backward[c] < gradients[c]]
        if sum(forward[c] - weight[c] for c in chunks) < self.capacity:
            slots += [c for c in chunks if forward[c] < inputs[c]]
        if pending := [c for c in reversed(chunks) if weight[c] < backward[c]]:
            slots.append(2 * n + min(pending, key=weight.__getitem__))
        return [*slots, None]


def _advance(state: _State, move: _Move) -> _State:
    counts = list(state)
    for slot in move:
        if slot is not None:
            counts[slot] += 1
    return tuple(counts)


def _fastest(space: _Space) -> list[_Move]:
    """A* search: each rank's finish is at least its work plus the time that it has idled.

    Costs are only estimates, so among equally fast paths it takes the one whose ticks mix kinds
    least, and then the one that keeps W jobs waiting least.
    """
    goal = (space.microbatches,) * len(space.start)
    frontier = [((0, 0, 0), space.start, [space.work(chunks) for chunks in space.owned])]
    scores = {space.start: (0, 0, 0)}
    came_from: dict[_State, tuple[_State, _Move]] = {}
    idle, mismatch = cache(space.idle), cache(space.mismatch)
    while frontier[0][1] != goal:
        score, state, finishes = heapq.heappop(frontier)
        if score > scores[state]:
            continue
        _, mismatched, waited = score
        waited += space.pending_weights(state)
        for move in space.moves(state):
            later = list(map(add, finishes, idle(move)))
            after = _advance(state, move)
            score = (max(later), mismatched + mismatch(move), waited)
            if after not in scores or score < scores[after]:
                scores[after], came_from[after] = score, (state, move)
                heapq.heappush(frontier, (score, after, later))
    moves, state = [], goal
    while state != space.start:
        state, move = came_from[state]
        moves.append(move)
    return moves[::-1]


def _extend(space: _Space, moves: list[_Move], microbatches: int) -> list[_Move] | None:
    """Adds an even number of micro-batches, by repeating a stretch that advances all slots alike.

    The stretch ends holding what it held at its start, so repeats need no more memory.
    """
    if not microbatches:
        return moves
    stretches = []
    for (start, before), (end, after) in combinations(enumerate(space.states(moves)), 2):
        gain = after[0] - before[0]
        if gain in (1, 2) and all(b + gain == a for b, a in zip(before, after, strict=True)):
            stretches.append((sum(map(space.time, moves[start:end])) / gain, start, end, gain))
    if not stretches:
        return None
    _, start, end, gain = min(stretches)
    return moves[:start] + moves[start:end] * (microbatches // gain) + moves[start:]
