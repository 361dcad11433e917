"""Finds the smallest set of values to keep, from which cheap ops can make those that are needed.

If `sin(a + b)` and `cos(a + b)` are needed, keeping them takes two arrays, and so does keeping `a`
and `b`. Keeping `a + b` takes one.

Each value is an edge whose capacity is the price of keeping it, so the cheapest set is a minimum
cut, found by shortest augmenting paths (Edmonds-Karp). The method is from Horace He and
Shangdi Yu, "Transcending Runtime-Memory Tradeoffs in Checkpointing by being Fusion Aware",
MLSys 2023.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from jaxpipe.ir.program import Value

_Vertex = tuple[Value, bool]  # A value as it is needed (False), and as it is remade (True).
_SINK: _Vertex = Value((), None), False


def values_to_remake(
    needed: Iterable[Value],
    made_from: Callable[[Value], Sequence[Value] | None],
    price: Callable[[Value], float],
    effort: Callable[[Value], float],
) -> set[Value]:
    """The values to compute again, so that keeping some and remaking those costs least.

    It is a minimum cut between the needed values and those that can't be remade. Of equally cheap
    cuts it is the one that remakes least.

    Args:
      needed: The values that must be at hand.
      made_from: A value's operands, or None if it can only be kept.
      price: What keeping a value costs.
      effort: What remaking it from its operands costs. That is an edge straight to the sink.
    """
    capacity: dict[_Vertex, dict[_Vertex, float]] = defaultdict(dict)
    seen: set[_Vertex] = set()
    cut_off: set[_Vertex] = set()  # No more flow gets from these to the sink.

    def edges(vertex: _Vertex) -> dict[_Vertex, float]:
        if vertex not in seen:
            seen.add(vertex)
            value, remade = vertex
            if remade:
                operands = made_from(value)
                capacity[vertex][_SINK] = math.inf if operands is None else effort(value)
                capacity[vertex].update({(x, False): math.inf for x in operands or ()})
            else:
                capacity[vertex][value, True] = price(value)
        return capacity[vertex]

    def push(start: _Vertex) -> bool:
        """Sends flow along a shortest path to the sink, if there is still one."""
        parents: dict[_Vertex, _Vertex] = {start: start}
        queue = [start]
        for vertex in queue:
            if vertex is _SINK:
                path = []
                while vertex != start:
                    path.append((parents[vertex], vertex))
                    vertex = parents[vertex]
                flow = min(capacity[a][b] for a, b in path)
                for a, b in path:
                    capacity[a][b] -= flow
                    capacity[b][a] = capacity[b].get(a, 0) + flow
                return True
            for other, left in edges(vertex).items():
                if left > 0 and other not in parents and other not in cut_off:
                    parents[other] = vertex
                    queue.append(other)
        cut_off.update(parents)
        return False

    for value in needed:
        while (value, False) not in cut_off and push((value, False)):
            pass
    return {value for value, remade in cut_off if remade}
