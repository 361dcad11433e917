"""Gives each node of a graph a label, so that the costs of the nodes and edges sum to little.

Take the chain a - b - c. For each pair of labels of `a` and `c`, one label of `b` is cheapest. So
`b` can be replaced by an edge between the two, and labelled once they are. That elimination is
exact, and removes most of a program's nodes (B. Scholz and E. Eckstein, "Register allocation for
irregular architectures", 2002).

The best labelling of the rest is NP-hard to find. It gets a few sweeps of tree-reweighted message
passing (V. Kolmogorov, "Convergent tree-reweighted message passing for energy minimization", 2006).
A sweep may make things worse in places, so only the patches that it improves are kept.
"""

from collections.abc import Iterable, Mapping, Sequence, Set

import numpy as np

Labelling = dict[int, int]

_MOST_SWEEPS = 20
_PATIENCE = 3
"""The search ends after this many sweeps in a row that improve nothing."""

_MARGIN = 0.2
"""Costs are estimates. So a patch has to save this share of what its edges cost to begin with."""

_PREFERENCE = 1e-3
"""What a change of label costs by itself, as a share of the cheapest edge."""


class CostGraph:
    """Nodes are numbered as they are added. The search does best if neighbours come close.

    Attributes:
      costs: For each node, the cost of each of its labels.
      edges: `edges[a][b][i, j]` is the cost if `a` has the label `i`, and `b` has `j`.
    """

    def __init__(self) -> None:
        self.costs: dict[int, np.ndarray] = {}
        self.edges: dict[int, dict[int, np.ndarray]] = {}

    def add_node(self, costs: np.ndarray) -> int:
        node = len(self.costs)
        self.costs[node], self.edges[node] = costs, {}
        return node

    def add_edge(self, a: int, b: int, table: np.ndarray) -> None:
        if table.shape[0] == 1:
            self.costs[b] = self.costs[b] + table[0]
        elif table.shape[1] == 1:
            self.costs[a] = self.costs[a] + table[:, 0]
        else:
            table = table + self.edges[a][b] if b in self.edges[a] else table
            self.edges[a][b], self.edges[b][a] = table, table.T

    def solve(self, around: Set[int], undecided: Iterable[int] = ()) -> Labelling:
        """A label for each node. It is 0 but in patches that are cheaper, and reach `around`.

        The `undecided` nodes start from their best label beside their neighbours' 0.
        """
        labels = dict.fromkeys(self.costs, 0)
        for node in undecided:
            labels[node] = _best(self.costs[node], self.edges[node], labels)

        core = CostGraph()
        core.costs = self._with_ties_broken()
        core.edges = {node: dict(edges) for node, edges in self.edges.items()}
        eliminated = core._eliminate()
        proposed = dict(labels)
        core._pass_messages(proposed)
        for node, costs, edges in reversed(eliminated):
            proposed[node] = _best(costs, edges, proposed)
        self._adopt(proposed, labels, around, _MARGIN)
        return labels

    def _with_ties_broken(self) -> dict[int, np.ndarray]:
        """The nodes' costs, with a slight preference for label 0.

        Rows and columns may serve a loop equally well. If rounding chose between them, its first
        half could get one and its second half the other, with a reshard at each border.
        """
        tables = [table for edges in self.edges.values() for table in edges.values()]
        least = min((table[table > 0].min() for table in tables if table.any()), default=0.0)
        found = {}
        for node, costs in self.costs.items():
            found[node] = costs + _PREFERENCE * least * (np.arange(len(costs)) > 0)
        return found

    def _eliminate(self) -> list[tuple[int, np.ndarray, dict[int, np.ndarray]]]:
        """Removes nodes with at most two neighbours. Returns each, with its costs and edges."""
        eliminated, due = [], list(self.costs)
        while due:
            node = due.pop()
            if node not in self.edges or len(self.edges[node]) > 2:
                continue
            costs, edges = self.costs.pop(node), self.edges.pop(node)
            eliminated.append((node, costs, edges))
            for other in edges:
                del self.edges[other][node]
                due.append(other)
            if len(edges) == 1:
                [(a, to_a)] = edges.items()
                self.costs[a] = self.costs[a] + (costs[:, None] + to_a).min(0)
            elif edges:
                (a, to_a), (b, to_b) = edges.items()
                total = (costs[:, None] + to_a)[:, :, None] + to_b[:, None, :]
                self.add_edge(a, b, total.min(0))
        return eliminated

    def _pass_messages(self, labels: Labelling) -> None:
        """Improves `labels`. `inbox[a][b]` is what each label of `a` costs on the side of `b`."""
        inbox = {a: dict.fromkeys(edges, 0 * self.costs[a]) for a, edges in self.edges.items()}
        nodes, idle = list(self.costs), 0
        for _ in range(_MOST_SWEEPS):
            for node in nodes:
                self._send(node, [other for other in self.edges[node] if other > node], inbox)
            for node in reversed(nodes):
                self._send(node, [other for other in self.edges[node] if other < node], inbox)

            proposed: Labelling = {}
            for node in nodes:
                edges = self.edges[node]
                later = (message for other, message in inbox[node].items() if other > node)
                earlier = {other: table for other, table in edges.items() if other < node}
                proposed[node] = _best(sum(later, self.costs[node]), earlier, proposed)
            idle = 0 if self._adopt(proposed, labels, self.costs.keys(), 1e-6) else idle + 1
            if idle == _PATIENCE:
                return

    def _send(
        self, node: int, ahead: Sequence[int], inbox: Mapping[int, dict[int, np.ndarray]]
    ) -> None:
        """Tells the neighbours `ahead` what each of their labels would cost from here back."""
        if not ahead:
            return
        received = inbox[node]
        chains = max(len(ahead), len(received) - len(ahead))
        belief = sum(received.values(), self.costs[node]) / chains
        belief -= belief.min()
        for other in ahead:
            inbox[other][node] = (self.edges[other][node] + (belief - received[other])).min(1)

    def _adopt(
        self, proposed: Labelling, labels: Labelling, around: Set[int], margin: float
    ) -> bool:
        """Puts such connected patches of `proposed` into `labels`. Says if there were any."""
        differing = {node for node, label in proposed.items() if label != labels[node]}
        improved = False
        while differing:
            patch = [differing.pop()]
            for node in patch:  # It grows meanwhile.
                neighbours = differing.intersection(self.edges[node])
                differing -= neighbours
                patch += neighbours
            if around.isdisjoint(patch):
                continue
            nodes, edges = self._cost(set(patch), labels)
            if sum(self._cost(set(patch), proposed)) < nodes + (1 - margin) * edges:
                labels.update((node, proposed[node]) for node in patch)
                improved = True
        return improved

    def _cost(self, patch: set[int], labels: Labelling) -> tuple[float, float]:
        """The cost of the nodes in `patch`, and that of their edges."""
        nodes = edges = 0.0
        for node in sorted(patch):
            nodes += self.costs[node][labels[node]]
            for other, table in self.edges[node].items():
                if other < node or other not in patch:
                    edges += table[labels[node], labels[other]]
        return nodes, edges


def _best(costs: np.ndarray, edges: Mapping[int, np.ndarray], labels: Labelling) -> int:
    """The cheapest label of a node with `costs`, if those across its `edges` have `labels`."""
    for other, table in edges.items():
        costs = costs + table[:, labels[other]]
    return int(costs.argmin())
