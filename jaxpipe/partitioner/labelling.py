"""Giving each node of a graph a label, so that the costs of the nodes and edges sum to little.

The best labelling is NP-hard to find. This is sequential tree-reweighted message passing (TRW-S):
V. Kolmogorov's algorithm, which is exact on a chain. A program is close to one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add, sub

Costs = Sequence[float]
Table = Sequence[Costs]

_SWEEPS = 6


@dataclass(slots=True)
class _End:
    """An edge, as one of its nodes sees it.

    Attributes:
      table: For each label of the `other` node, the edge's cost under each label of this one.
      messages: The last that each of the edge's two nodes has received, by its number.
    """

    other: int
    table: Table
    messages: dict[int, Costs]


class Graph:
    """Nodes are numbered as they are added. The search does best if neighbours come close."""

    def __init__(self) -> None:
        self._costs: list[Costs] = []
        self._ends: list[list[_End]] = []

    def add_node(self, costs: Costs) -> int:
        """Adds a node with a cost for each of its labels, and returns its number."""
        self._costs.append(costs)
        self._ends.append([])
        return len(self._costs) - 1

    def charge(self, node: int, costs: Costs) -> None:
        self._costs[node] = list(map(add, self._costs[node], costs))

    def add_edge(self, a: int, b: int, table: Table) -> None:
        """`table[i][j]` is the cost if `a` has the label `i`, and `b` has `j`."""
        turned = list(zip(*table, strict=True))
        if len(table) == 1:
            self.charge(b, table[0])
        elif len(turned) == 1:
            self.charge(a, turned[0])
        else:
            messages: dict[int, Costs] = {a: [0.0] * len(table), b: [0.0] * len(turned)}
            self._ends[a].append(_End(b, turned, messages))
            self._ends[b].append(_End(a, table, messages))

    def solve(self) -> list[int]:
        """A label for each node: the cheapest labelling that a few sweeps find."""
        nodes, found = range(len(self._costs)), []
        for _ in range(_SWEEPS):
            for node in nodes:
                self._send(node, forwards=True)
            for node in reversed(nodes):
                self._send(node, forwards=False)
            found.append(self._read_labels())
        return min(found)[1]

    def _send(self, node: int, forwards: bool) -> None:
        """Tells the neighbours ahead what each of their labels would cost from here back."""
        ends = self._ends[node]
        ahead = [end for end in ends if (end.other > node) == forwards]
        if not ahead:
            return
        share = 1 / max(len(ahead), len(ends) - len(ahead))
        received = (end.messages[node] for end in ends)
        belief = [share * sum(each) for each in zip(self._costs[node], *received, strict=True)]
        for end in ahead:
            rest = list(map(sub, belief, end.messages[node]))
            message = [min(map(add, rest, row)) for row in end.table]
            least = min(message)
            end.messages[end.other] = [cost - least for cost in message]

    def _read_labels(self) -> tuple[float, list[int]]:
        """Gives each node in turn its best label beside the earlier ones, and sums the costs."""
        total, labels = 0.0, list[int]()
        for node, (costs, ends) in enumerate(zip(self._costs, self._ends, strict=True)):
            known = [costs, *(end.table[labels[end.other]] for end in ends if end.other < node)]
            expected = (end.messages[node] for end in ends if end.other > node)
            beliefs = list(map(sum, zip(*known, *expected, strict=True)))
            labels.append(beliefs.index(min(beliefs)))
            total += sum(each[labels[-1]] for each in known)
        return total, labels
