"""Choosing the chunk of every node, from the user's `cut`, the costs and where weights live.

Six equal layers on four ranks can be cut between layers, as 2, 2, 1 and 1, or also between a
layer's attention and its MLP, as about 1.5 each. Each such set of possible cuts is balanced by
itself, and a finer one wins only if it is faster by its handicap.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.options import Cut, compile_pattern
from jaxpipe.ir.loop import Placement
from jaxpipe.ir.ops import Iteration
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.weights import is_weight
from jaxpipe.passes.cut.balance import balance
from jaxpipe.passes.cut.graph import Graph, Node
from jaxpipe.passes.cut.layers import stored_as
from jaxpipe.passes.cut.prices import Prices
from jaxpipe.passes.cut.segments import (
    Granularity,
    Segments,
    automatic_cuts,
    between,
    no_match,
    pattern_positions,
    side_by_side,
)

_WORTH_MOVING_LAYERS = 1.03
"""A cut that moves stacked layers must be this much faster, since moved layers take room twice."""


class TooFewSegments(JaxpipeError):
    """The model can't be cut into as many chunks as were asked for."""


@dataclass(frozen=True, eq=False)
class Choice:
    """The chunk of each node, the rank of each chunk, and the cost of the slowest chunk.

    If it `spans`, the first and the last chunk are spanning, and don't count as the slowest.
    """

    chunks: Sequence[int]
    placement: Placement
    slowest: float
    spans: bool = False


def gives_counts(cut: Cut) -> TypeGuard[Sequence[int]]:
    """Whether `cut` lists each chunk's number of segments."""
    return isinstance(cut, Sequence) and not isinstance(cut, str)


def is_pattern(cut: Cut) -> TypeGuard[str | re.Pattern[str]]:
    return isinstance(cut, str | re.Pattern) and cut != "auto"


def granularities(graph: Graph, cut: Cut) -> list[Granularity]:
    """The sets of places where the user's `cut` lets `graph` be cut."""
    if is_pattern(cut):
        return [Granularity(pattern_positions(graph, compile_pattern(cut)))]
    return [Granularity(graph.marks)] if graph.marks else automatic_cuts(graph)


def choose_cut(
    body: Program,
    graph: Graph,
    cut: Cut,
    placements: Sequence[Placement],
    prices: Prices,
) -> Choice:
    """Chooses the chunk of each node of `graph`, as the user's `cut` says.

    The first of `placements` is the one asked for. Another is taken only if it lets weights stay on
    the ranks where they are.
    """
    placement = placements[0]
    if len(placement) == 1:
        return Choice([0] * len(graph.nodes), placement, 0.0)
    if gives_counts(cut):
        return _by_counts(graph, list(map(int, cut)), placement)

    options = granularities(graph, cut)
    if isinstance(cut, Mapping):
        return _by_pins(graph, options, cut, placement)

    ranks = max(placement) + 1
    even = _even_ranks(body, graph, ranks)
    # Weights that already live on ranks stay there, if some placement has a cut that allows it.
    if cut == "auto" and (current := _current_ranks(graph, even)):
        for other in placements:
            if followed := _best(graph, options, other, _on_ranks(current, other)):
                return followed

    free = _best(graph, options, placement, {})
    if free is None:
        raise _too_few(graph, options, placement, cut)
    # Stacked layers that are cut evenly needn't move, which can make up for a less balanced cut.
    if even and (in_place := _best(graph, options, placement, _on_ranks(even, placement))):
        scans = {node.op: node.stacked_inputs for node in even}
        jobs = prices.microbatches * len(placement) / ranks
        moving = prices.moving(value for stacked in scans.values() for value in stacked)
        if jobs * in_place.slowest <= _WORTH_MOVING_LAYERS * jobs * free.slowest + moving:
            return in_place
    return free


def _best(
    graph: Graph,
    options: Sequence[Granularity],
    placement: Placement,
    allowed: Mapping[Node, np.ndarray],
) -> Choice | None:
    """The best cut at one of `options`. `allowed` limits some nodes to certain chunks."""
    found: dict[Choice, float] = {}
    is_side_by_side = False
    for option in options:
        # Models that can be cut side by side must not lose that to a finer cut in program order.
        if found and (option.is_last_resort or (is_side_by_side and not option.is_narrow)):
            break
        segments = between(graph, option.positions)
        if option.is_narrow and (by_depth := side_by_side(graph, segments, len(placement))):
            segments, is_side_by_side = by_depth, True
        if graph.left_out:
            segments = without(segments, graph.left_out)
        if len(segments) < len(placement):
            continue
        costs = [sum(graph.nodes[node].cost for node in segment) for segment in segments]
        if found and min(found.values()) <= option.handicap * sum(costs) / len(placement):
            continue  # Not even equal chunks would make up for the handicap.
        matrix = np.ones((len(segments), len(placement)), bool)
        for row, segment in zip(matrix, segments, strict=True):
            for node in segment:
                row &= allowed.get(graph.nodes[node], True)
        if owners := balance(costs, matrix):
            choice = _choice(graph, segments, owners, placement)
            found[choice] = choice.slowest * option.handicap
    return min(found, key=found.__getitem__, default=None)


def without(segments: Segments, nodes: Collection[int]) -> Segments:
    """`segments` without `nodes`, and without those that are then empty."""
    kept = [[node for node in segment if node not in nodes] for segment in segments]
    return [segment for segment in kept if segment]


def _choice(
    graph: Graph, segments: Segments, owners: Sequence[int], placement: Placement
) -> Choice:
    chunks = [0] * len(graph.nodes)
    costs = [0.0] * len(placement)
    for segment, chunk in zip(segments, owners, strict=True):
        for node in segment:
            chunks[node] = chunk
            costs[chunk] += graph.nodes[node].cost
    return Choice(chunks, placement, max(costs))


def _by_counts(graph: Graph, counts: Sequence[int], placement: Placement) -> Choice:
    """The cut for `cut=[...]`, which gives each chunk's number of segments."""
    segments = between(graph, graph.marks or automatic_cuts(graph)[0].positions)
    if sum(counts) != len(segments):
        raise JaxpipeError(
            f"cut={list(counts)} deals out {sum(counts)} segments, but the model has "
            f"{len(segments)}. {_explain_segments(graph, segments)} Make the counts add up to "
            f"{len(segments)}."
        )
    owners = [chunk for chunk, count in enumerate(counts) for _ in range(count)]
    return _choice(graph, segments, owners, placement)


def _explain_segments(graph: Graph, segments: Segments) -> str:
    def reads(segment: Sequence[int]) -> str:
        paths = dict.fromkeys(w.path for node in segment for w in graph.nodes[node].weights)
        shown = ", ".join([*paths][:3]) or "no weight"
        return f"{shown}, ..." if len(paths) > 3 else shown

    what = "Each layer is one, and so are the embedding before them and the head after them."
    if graph.marks:
        what = f"Its {len(graph.marks)} marks lie between them."
    return f"{what} The first reads {reads(segments[0])}, and the last {reads(segments[-1])}."


def _by_pins(
    graph: Graph, options: Sequence[Granularity], pins: Mapping[str, int], placement: Placement
) -> Choice:
    """The best cut for `cut={regex: chunk}`. Where patterns overlap, the first one wins."""
    allowed: dict[Node, np.ndarray] = {}
    for text, chunk in pins.items():
        pattern = compile_pattern(text)
        matched = [node for node in graph.nodes if any(map(pattern.search, node.labels))]
        if not matched:
            raise no_match(graph, pattern)
        allowed = dict.fromkeys(matched, np.arange(len(placement)) == chunk) | allowed
    # Setting models side by side merges segments, which the pins may need apart.
    in_order = [option._replace(is_narrow=False) for option in options]
    for each in options, in_order:
        if choice := _best(graph, each, placement, allowed):
            return choice
    if _best(graph, options, placement, {}) is None:
        raise _too_few(graph, options, placement, pins)
    raise JaxpipeError(
        f"No cut satisfies the pins {dict(pins)}. Chunks are consecutive parts of the model, and "
        "each needs a segment: pin layers in the order they run, and leave some for every chunk."
    )


def _stacked_weight(node: Node) -> Value | None:
    """The largest stack of weights that `node` reads a layer of, if it reads any."""
    stacked = node.stacked_inputs
    return max(filter(is_weight, stacked), key=lambda value: value.size, default=None)


def _even_ranks(body: Program, graph: Graph, ranks: int) -> dict[Node, int]:
    """The rank that would hold each stacked layer, were its stack split evenly over the ranks."""
    found = {}
    for node in graph.nodes if ranks > 1 else ():
        stacked = _stacked_weight(node)
        if stacked is not None and node.layer is not None:
            _, layers = stored_as(body, stacked)
            if layers % ranks == 0:
                found[node] = node.layer % layers // (layers // ranks)
    return found


def _current_ranks(graph: Graph, even: Mapping[Node, int]) -> dict[Node, int]:
    """The rank of each node whose weights already live on one."""
    current = {}
    for node in graph.nodes:
        ranks = Counter(weight.rank for weight in node.weights if weight.rank is not None)
        if ranks:
            current[node] = ranks.most_common(1)[0][0]
        elif node in even and node.weights and (stacked := _stacked_weight(node)):
            layer_dim = max(weight.ndim for weight in node.weights) - stacked.ndim
            if any(weight.pipe_dim == layer_dim for weight in node.weights):
                current[node] = even[node]
    return current


def _on_ranks(ranks: Mapping[Node, int], placement: Placement) -> dict[Node, np.ndarray]:
    """For each node, a mask of the chunks that are on its rank."""
    return {node: np.array(placement) == rank for node, rank in ranks.items()}


def _too_few(
    graph: Graph, options: Sequence[Granularity], placement: Placement, cut: Cut
) -> JaxpipeError:
    count, ranks = max(len(option.positions) for option in options) + 1, max(placement) + 1
    if is_pattern(cut):
        more = "use a pattern that matches more layers"
    else:
        more = "add more calls of boundary" if graph.marks else "mark cuts with boundary"
    if any(isinstance(node.op, Iteration) and node.layer is None for node in graph.nodes):
        more += ". A loop is cut only if it is a scan over its weights, or has a boundary in it"
    return TooFewSegments(
        f"The model has {count} segments, too few for {len(placement)} chunks on {ranks} ranks. "
        f"Use fewer ranks or chunks, or {more}."
    )
