"""Finds the fastest zero-bubble table for two ranks, by a shortest-path search.

With two ranks there is little idle time to win back, and a greedy table loses as much again in
ticks that pair a short job with a long one. But two ranks are also few enough to search.

The search keeps one *counter* for each kind of job and each chunk: how many such jobs have run.
Those jobs run in the order of their micro-batches, so a counter's value is also the micro-batch of
its next job. A *state* is the values of all counters, and a *move* is one tick, in which each rank
advances at most one counter. Only the first few micro-batches are searched. For the rest, a cycle
of moves from the steady state is repeated.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from operator import add

from jaxpipe.schedules.greedy import Constraints
from jaxpipe.schedules.jobs import KINDS, Job
from jaxpipe.schedules.simulator import Costs
from jaxpipe.schedules.table import Ticks

_MAX_MODEL_CHUNKS = 4
_SEARCHED_MICROBATCHES = 8

_Counters = tuple[int, ...]
"""The value of each counter: first those of every chunk's F jobs, then B jobs, then W jobs."""

_TickChoice = tuple[int | None, ...]
"""For each rank, the position in the state of the counter that it advances, or None to idle."""


def search(constraints: Constraints, microbatches: int, costs: Costs) -> Ticks | None:
    """The fastest table with the placement and capacity of `constraints`, whose queues are ignored.

    Returns None unless there are two ranks with at most two chunks each, and also if the table for
    the searched micro-batches has no cycle to repeat for the others.
    """
    placement = constraints.placement
    if max(placement) != 1 or len(placement) > _MAX_MODEL_CHUNKS:
        return None
    # A cycle can cover two micro-batches, as a round-robin group does, so leave an even number.
    searched = min(microbatches, _SEARCHED_MICROBATCHES + microbatches % 2)
    space = _SearchSpace.of(placement, constraints.capacity, searched, costs)
    moves = _extend(space, _fastest(space), microbatches - searched)
    if moves is None:
        return None
    return tuple(
        tuple(None if counter is None else space.job(state, counter) for counter in move)
        for state, move in zip(space.states(moves), moves, strict=False)
    )


@dataclass(frozen=True)
class _SearchSpace:
    """The states that the two ranks can reach, and the moves between them."""

    chunks: int
    """The number in the model."""
    owned: tuple[tuple[int, ...], ...]
    """Each rank's chunks."""
    capacity: int
    microbatches: int
    times: tuple[int, ...]
    """For each counter, how long one of its jobs takes."""

    @classmethod
    def of(
        cls, placement: tuple[int, ...], capacity: int, microbatches: int, costs: Costs
    ) -> "_SearchSpace":
        """Rounds the costs to integers, so that equally fast paths tie exactly."""
        overhead = costs.tick + costs.hand_off  # In such a table, most ticks wait for a hand-off.
        times = [time + overhead for time in (*costs.forward, *costs.backward, *costs.weight)]
        longest = max(times) or 1
        rounded = tuple(round(1e6 * time / longest) for time in times)
        owned = tuple(tuple(c for c, r in enumerate(placement) if r == rank) for rank in (0, 1))
        return cls(len(placement), owned, capacity, microbatches, rounded)

    @property
    def start(self) -> _Counters:
        return (0,) * len(self.times)

    def moves(self, state: _Counters) -> Iterator[_TickChoice]:
        """The possible ticks. A rank may idle though it has work, to pair its jobs up better."""
        moves = product(*(self._runnable(state, chunks) for chunks in self.owned))
        return (move for move in moves if move != (None, None))

    def states(self, moves: list[_TickChoice]) -> list[_Counters]:
        """The state before each of `moves`, and the one after the last."""
        states = [self.start]
        for move in moves:
            states.append(_advance(states[-1], move))
        return states

    def time(self, move: _TickChoice) -> int:
        return max(self.times[counter] for counter in move if counter is not None)

    def idle(self, move: _TickChoice) -> tuple[int, int]:
        """How long each rank waits for the other in this tick."""
        first, second = (0 if counter is None else self.times[counter] for counter in move)
        return (second - first, 0) if first < second else (0, first - second)

    def mismatch(self, move: _TickChoice) -> int:
        """A penalty for mixing kinds in a tick: 1 for F beside B, and 2 for W beside either.

        A W job's time is the least like the others', because ops without weights, such as softmax,
        take time in F and B jobs and none in W jobs.
        """
        kinds = {KINDS[counter // self.chunks] for counter in move if counter is not None}
        return 0 if len(kinds) == 1 else 1 + ("W" in kinds)

    def pending_w_jobs(self, state: _Counters) -> int:
        """How many W jobs have yet to run although their B jobs are done."""
        return sum(state[self.chunks : -self.chunks]) - sum(state[-self.chunks :])

    def work(self, chunks: tuple[int, ...]) -> int:
        """The time that a rank with these chunks is busy."""
        return self.microbatches * sum(sum(self.times[chunk :: self.chunks]) for chunk in chunks)

    def job(self, state: _Counters, counter: int) -> Job:
        """The job that advances `counter` from `state`."""
        kind, chunk = divmod(counter, self.chunks)
        return Job(KINDS[kind], chunk, state[counter])

    def _runnable(self, state: _Counters, chunks: tuple[int, ...]) -> list[int | None]:
        """The counters that the rank with `chunks` can advance, and None for idling."""
        n = self.chunks
        forward, backward, weight = state[:n], state[n : 2 * n], state[2 * n :]
        inputs = (self.microbatches, *forward)
        gradients = (*backward[1:], forward[-1])
        counters = [n + c for c in chunks if backward[c] < gradients[c]]
        if sum(forward[c] - weight[c] for c in chunks) < self.capacity:
            counters += [c for c in chunks if forward[c] < inputs[c]]
        # Only the oldest pending W job is offered, which keeps the search small.
        if pending := [c for c in reversed(chunks) if weight[c] < backward[c]]:
            counters.append(2 * n + min(pending, key=weight.__getitem__))
        return [*counters, None]


def _advance(state: _Counters, move: _TickChoice) -> _Counters:
    counts = list(state)
    for counter in move:
        if counter is not None:
            counts[counter] += 1
    return tuple(counts)


def _fastest(space: _SearchSpace) -> list[_TickChoice]:
    """The moves of a fastest path from the start to the state in which every job has run.

    This is an A* search. Its lower bound on a rank's finishing time is all of that rank's work plus
    the time that it has idled so far. Costs are only estimates, so among equally fast paths it
    takes the one whose ticks mix kinds least, and then the one that keeps W jobs waiting least. A
    path's score is those three numbers.
    """
    goal = (space.microbatches,) * len(space.start)
    frontier = [((0, 0, 0), space.start, [space.work(chunks) for chunks in space.owned])]
    scores = {space.start: (0, 0, 0)}
    came_from: dict[_Counters, tuple[_Counters, _TickChoice]] = {}
    idle, mismatch = cache(space.idle), cache(space.mismatch)
    while True:
        score, state, finishes = heapq.heappop(frontier)
        if state == goal:
            break
        if score > scores[state]:
            continue
        _, mismatched, waited = score
        waited += space.pending_w_jobs(state)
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


def _extend(
    space: _SearchSpace, moves: list[_TickChoice], microbatches: int
) -> list[_TickChoice] | None:
    """`moves`, lengthened by an even number of `microbatches`, or None if they have no cycle.

    A cycle is a run of moves that advances every counter by the same amount, one or two. The ranks
    hold as many activations after it as before it, so repeating it needs no more memory. The cycle
    that takes least time for each micro-batch is the one repeated.
    """
    if not microbatches:
        return moves
    cycles = []
    for (start, before), (end, after) in combinations(enumerate(space.states(moves)), 2):
        gain = after[0] - before[0]
        if gain in (1, 2) and all(b + gain == a for b, a in zip(before, after, strict=True)):
            cycles.append((sum(map(space.time, moves[start:end])) / gain, start, end, gain))
    if not cycles:
        return None
    _, start, end, gain = min(cycles)
    return moves[:start] + moves[start:end] * (microbatches // gain) + moves[start:]
