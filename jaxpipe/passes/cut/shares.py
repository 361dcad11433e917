"""Each segment's share of a model's cost, from which a search foresees how evenly it can be cut."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

from jaxpipe.frontend.options import Cut
from jaxpipe.passes.cut.choice import granularities, without
from jaxpipe.passes.cut.ends import find_ends
from jaxpipe.passes.cut.graph import Graph
from jaxpipe.passes.cut.segments import between

_ByGranularity = Sequence[Sequence[float]]
"""For each set of possible cuts, coarsest first, each segment's share of the model's cost."""


@dataclass(frozen=True)
class SegmentShares:
    """The segments of the `whole` model, and of its `middle`, which lacks the ends that may span.

    Attributes:
      stacked: The number of layers that are in scans over stacked weights.
    """

    whole: _ByGranularity
    middle: _ByGranularity
    stacked: int

    @staticmethod
    def of(graph: Graph, cut: Cut) -> "SegmentShares":
        nodes, options = graph.nodes, granularities(graph, cut)
        cost = sum(node.cost for node in nodes) or 1.0

        def shares(left_out: Collection[int]) -> _ByGranularity:
            found = []
            for option in options:
                kept = without(between(graph, option.positions), left_out)
                found.append([sum(nodes[i].cost for i in own) / cost for own in kept])
            return found

        stacked = sum(bool(node.stacked_inputs) for node in nodes)
        return SegmentShares(shares(()), shares(find_ends(graph, 2).nodes), stacked)

    @property
    def has_ends(self) -> bool:
        return self.middle != self.whole

    @property
    def ends(self) -> float:
        """The ends' share of the cost."""
        return sum(self.whole[0]) - sum(self.middle[0])

    @property
    def most_chunks(self) -> int:
        return max(map(len, self.whole))

    def slowest(self, chunks: int, spans: bool) -> float:
        """The share of the slowest of `chunks` chunks, under the coarsest cuts that are enough."""
        options = [*self.middle, *self.whole] if spans else self.whole
        shares = next((x for x in options if len(x) >= chunks), options[-1])
        before = [0.0, *accumulate(shares)]
        low, high = 0.0, before[-1]
        # A bisection on the share. Each try fills the chunks in turn, as far as that allows.
        for _ in range(20):
            tried, end = (low + high) / 2, 0
            for _ in range(chunks):
                end = bisect_right(before, before[end] + tried) - 1
            low, high = (low, tried) if end == len(shares) else (tried, high)
        return high
