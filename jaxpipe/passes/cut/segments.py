"""Where a graph may be cut: at marks, at a user's pattern, or where little data crosses."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.analysis import DisjointSets
from jaxpipe.passes.cut.graph import Graph, Node

Segments = Sequence[Sequence[int]]
"""The nodes of each segment. A node reads only from its own segment and earlier ones."""


def between(graph: Graph, positions: Sequence[int]) -> Segments:
    """The segments that cuts at `positions` make."""
    return [range(a, b) for a, b in itertools.pairwise([0, *positions, len(graph.nodes)])]


def pattern_positions(graph: Graph, pattern: re.Pattern[str]) -> list[int]:
    """Where the text that `pattern` matches changes."""
    positions: list[int] = []
    current, last = None, None
    for i, node in enumerate(graph.nodes):
        match = next(filter(None, map(pattern.search, node.labels)), None)
        if match and (match.group(), node.scanned_layer) != current:
            current = match.group(), node.scanned_layer
            positions += [] if last is None else [graph.narrowest(last, i)]
        if match or node.weights:
            last = i
    if current is None:
        raise no_match(graph, pattern)
    return positions


def no_match(graph: Graph, pattern: re.Pattern[str]) -> JaxpipeError:
    paths = list(dict.fromkeys(weight.path for node in graph.nodes for weight in node.weights))
    return JaxpipeError(
        f"The cut's pattern {pattern.pattern!r} matches no parameter path and no name scope. "
        "A scalar parameter doesn't count, since it is on every rank. "
        f"Paths look like {', '.join(map(repr, paths[:4]))}."
    )


class Granularity(NamedTuple):
    """A set of possible cuts.

    Attributes:
      positions: Where the cuts may be, as positions in the graph.
      handicap: A cut here must be faster by this factor to beat one at a coarser set. Finer cuts
        send more, and let fewer chunks share code.
      is_narrow: Whether so little crosses these cuts that models can be set side by side at them.
      is_last_resort: Whether it is used only if no coarser set has enough segments.
    """

    positions: Sequence[int]
    handicap: float = 1.0
    is_narrow: bool = True
    is_last_resort: bool = False


def automatic_cuts(graph: Graph) -> list[Granularity]:
    """Sets of possible cuts, each finer than the one before."""
    readers = [i for i, node in enumerate(graph.nodes) if node.weights or node.layer is not None]
    products = [i for i in readers if graph.nodes[i].is_product]
    gaps = list(itertools.pairwise(products))
    positions = [graph.narrowest(a, b) for a, b in gaps]
    arrays_crossing, _ = graph.crossing
    counts = [max(arrays_crossing[position], 1) for position in positions]
    narrow = [i for i, n in enumerate(counts) if n == min(counts[max(i - 1, 0) : i + 2])]
    # Between layers, as the weights' paths number them.
    layers = [positions[i] for i in narrow if len({_layer(graph.nodes[j]) for j in gaps[i]}) > 1]
    weights = [graph.narrowest(a, b) for a, b in itertools.pairwise(readers)]
    return [
        Granularity(layers),
        # Wherever fewer arrays cross than nearby, such as between attention and MLP.
        Granularity([positions[i] for i in narrow], handicap=1.05),
        # Between any two products, and then between any two weights.
        Granularity(positions, handicap=1.25, is_narrow=False),
        Granularity(weights, handicap=1.25, is_narrow=False, is_last_resort=True),
    ]


def _layer(node: Node) -> tuple[int | None, str]:
    """Names the layer of `node`: its step in a scan, and a path such as "layers/3".

    The path is that of the node's first weight, up to the end of the first number in it.
    """
    path = node.weights[0].path if node.weights else ""
    return node.scanned_layer, re.sub(r"(?<=\d)\D.*", "", path)


def side_by_side(graph: Graph, segments: Segments, at_least: int) -> Segments | None:
    """`segments`, merged by depth, if the loss runs several models one after the other.

    Cut in program order, a reference model and a trained one would get half of the ranks each,
    and a model that is called twice would need its weights on two ranks.
    """
    segment_of = {node: i for i, segment in enumerate(segments) for node in segment}
    parts = DisjointSets()
    for link in graph.links:
        if segment_of[link.source] == segment_of[link.target]:
            parts.join((link.source, link.target))
    # A node's depth is the most products on a path to it. A part is as deep as its deepest node.
    sources = defaultdict(list)
    for link in graph.links:
        sources[link.target].append(link.source)
    depths: list[int] = []
    levels: dict[int, int] = defaultdict(int)
    for i, node in enumerate(graph.nodes):
        depths.append(max((depths[source] for source in sources[i]), default=0) + node.is_product)
        before = (levels[parts.find(other)] for other in (i, *sources[i]))
        levels[parts.find(i)] = max(depths[i], *before)
    merged = defaultdict(list)
    for i in segment_of:
        merged[levels[parts.find(i)]].append(i)
    if at_least <= len(merged) <= 0.75 * len(segments):
        return [merged[level] for level in sorted(merged)]
    return None
