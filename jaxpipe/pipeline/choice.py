"""Choosing the chunk of every node, from the user's `cut`, the costs and where weights live."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.costs import LINK_BYTE
from jaxpipe.ir.evaluate import scan_parts
from jaxpipe.ir.program import Program, Value
from jaxpipe.pipeline import segments as find
from jaxpipe.pipeline.balance import balance
from jaxpipe.pipeline.graph import Graph, Node, is_weight
from jaxpipe.pipeline.layers import stored_as

Cut = str | re.Pattern[str] | Sequence[int] | Mapping[str, int]
Placement = tuple[int, ...]

_HANDICAPS = 1.0, 1.05, 1.25, 1.25
"""For each set of automatic cuts. Finer ones send more, and let fewer chunks share code."""

_WORTH_MOVING_LAYERS = 1.03  # On top of the time to move them: they also take room twice.


class TooFewSegments(JaxpipeError):
    """The model can't be cut into as many chunks as were asked for."""


@dataclass(frozen=True, eq=False)
class Choice:
    """The chunk of each node, the rank of each chunk, and the cost of the slowest chunk."""

    chunks: Sequence[int]
    placement: Placement
    slowest: float


def check_cut(cut: Cut, chunks: int | None) -> None:
    """Refuses a `cut` that no model could satisfy. Without a pipe axis, `chunks` is None."""
    if isinstance(cut, str | re.Pattern):
        _compile(cut)
    elif isinstance(cut, Mapping):
        for pattern, chunk in cut.items():
            _compile(pattern)
            if chunks and chunk not in range(chunks):
                raise JaxpipeError(
                    f"cut pins {pattern!r} to chunk {chunk!r}, but the last is {chunks - 1}."
                )
    elif not isinstance(cut, Sequence) or not all(isinstance(n, int) and n > 0 for n in cut):
        raise JaxpipeError(
            f'cut={cut!r} is not understood. Pass "auto", a regex, a list with a positive count '
            "of segments for each chunk, or {regex: chunk}."
        )
    elif chunks and len(cut) != chunks:
        raise JaxpipeError(f"cut has {len(cut)} counts for {chunks} chunks. Give one for each.")


def choose_cut(
    body: Program, graph: Graph, cut: Cut, placements: Sequence[Placement], microbatches: int
) -> Choice:
    """The first of `placements` is the one asked for. The others may serve to follow weights."""
    placement = placements[0]
    if len(placement) == 1:
        return Choice([0] * len(graph.nodes), placement, 0.0)
    if isinstance(cut, Sequence) and not isinstance(cut, str):
        return _by_counts(graph, cut, placement)

    if isinstance(cut, str | re.Pattern) and cut != "auto":
        options = [find.pattern_positions(graph, _compile(cut))]
    else:
        options = [list(graph.marks)] if graph.marks else list(find.automatic_positions(graph))
    if isinstance(cut, Mapping):
        return _by_pins(graph, options, cut, placement)

    ranks = max(placement) + 1
    even = {
        node: rank for node in graph.nodes if (rank := _even_rank(body, node, ranks)) is not None
    }
    if cut == "auto" and (homes := _homes(body, graph, even)):
        for other in placements:
            if followed := _best(graph, options, other, _on_ranks(homes, other)):
                return followed

    free = _best(graph, options, placement, {})
    if free is None:
        raise _too_few(graph, options, placement, cut)
    if even and (in_place := _best(graph, options, placement, _on_ranks(even, placement))):
        scans = {node.op for node in even}
        moved = sum(value.nbytes for scan in scans for value in scan_parts(scan, scan.inputs)[2])
        jobs = microbatches * len(placement) / ranks
        moving = 2 * LINK_BYTE * moved / ranks
        if jobs * in_place.slowest <= _WORTH_MOVING_LAYERS * jobs * free.slowest + moving:
            return in_place
    return free


def _best(
    graph: Graph,
    options: Sequence[Sequence[int]],
    placement: Placement,
    allowed: Mapping[Node, np.ndarray],
) -> Choice | None:
    """The best cut at one of `options`, where a finer one must be faster by its handicap.

    The first two are narrow enough to set models side by side. The fourth is a last resort.
    """
    found: dict[Choice, float] = {}
    merged = False
    for i, positions in enumerate(options):
        if found and i >= (2 if merged else 3):
            break
        segments = find.between(graph, positions)
        if i < 2 and (by_depth := find.side_by_side(graph, segments, len(placement))):
            segments, merged = by_depth, True
        matrix = np.ones((len(segments), len(placement)), bool)
        for row, segment in zip(matrix, segments, strict=True):
            for node in segment:
                row &= allowed.get(graph.nodes[node], True)
        costs = [sum(graph.nodes[node].cost for node in segment) for segment in segments]
        if owners := balance(costs, matrix):
            choice = _choice(graph, segments, owners, placement)
            found[choice] = choice.slowest * _HANDICAPS[i]
    return min(found, key=found.__getitem__, default=None)


def _choice(
    graph: Graph, segments: find.Segments, owners: Sequence[int], placement: Placement
) -> Choice:
    chunks = [0] * len(graph.nodes)
    costs = [0.0] * len(placement)
    for segment, chunk in zip(segments, owners, strict=True):
        for node in segment:
            chunks[node] = chunk
            costs[chunk] += graph.nodes[node].cost
    return Choice(chunks, placement, max(costs))


def _by_counts(graph: Graph, counts: Sequence[int], placement: Placement) -> Choice:
    segments = find.between(graph, graph.marks or next(find.automatic_positions(graph)))
    if sum(counts) != len(segments):
        why = f"{len(graph.marks)} marks" if graph.marks else "its layers and what is around them"
        raise JaxpipeError(
            f"cut={list(counts)} deals out {sum(counts)} segments, but the model has "
            f"{len(segments)}, from {why}. Make the counts add up to {len(segments)}."
        )
    owners = [chunk for chunk, count in enumerate(counts) for _ in range(count)]
    return _choice(graph, segments, owners, placement)


def _by_pins(
    graph: Graph, options: Sequence[Sequence[int]], pins: Mapping[str, int], placement: Placement
) -> Choice:
    allowed: dict[Node, np.ndarray] = {}
    for text, chunk in pins.items():
        pattern = _compile(text)
        matched = [node for node in graph.nodes if any(map(pattern.search, node.labels))]
        if not matched:
            raise find.no_match(graph, pattern)
        allowed = dict.fromkeys(matched, np.arange(len(placement)) == chunk) | allowed
    if choice := _best(graph, options, placement, allowed):
        return choice
    if _best(graph, options, placement, {}) is None:
        raise _too_few(graph, options, placement, pins)
    raise JaxpipeError(
        f"No cut satisfies the pins {dict(pins)}. Chunks are consecutive parts of the model, and "
        "each needs a segment: pin layers in the order they run, and leave some for every chunk."
    )


def _stacked_weight(node: Node) -> Value | None:
    stacked = () if node.layer is None else scan_parts(node.op, node.op.inputs)[2]
    return max(filter(is_weight, stacked), key=lambda value: value.size, default=None)


def _even_rank(body: Program, node: Node, ranks: int) -> int | None:
    """The rank that has a stacked layer, if the stack is sharded along its layers."""
    stacked = _stacked_weight(node)
    if stacked is None or node.layer is None or ranks == 1:
        return None
    _, row = stored_as(body, stacked)
    return None if row % ranks else node.layer % row // (row // ranks)


def _homes(body: Program, graph: Graph, even: Mapping[Node, int]) -> dict[Node, int]:
    """The rank of each node whose weights already live on one."""
    homes = {}
    for node in graph.nodes:
        stages = Counter(weight.stage for weight in node.weights if weight.stage is not None)
        if stages:
            homes[node] = stages.most_common(1)[0][0]
        elif node in even and (stacked := _stacked_weight(node)):
            layer_dim = max(weight.ndim for weight in node.weights) - stacked.ndim
            if any(weight.pipe_dim == layer_dim for weight in node.weights):
                homes[node] = even[node]
    return homes


def _on_ranks(ranks: Mapping[Node, int], placement: Placement) -> dict[Node, np.ndarray]:
    return {node: np.array(placement) == rank for node, rank in ranks.items()}


def _too_few(
    graph: Graph, options: Sequence[Sequence[int]], placement: Placement, cut: Cut
) -> JaxpipeError:
    count, ranks = max(map(len, options)) + 1, max(placement) + 1
    if isinstance(cut, str | re.Pattern) and cut != "auto":
        more = "use a pattern that matches more layers"
    else:
        more = "add more calls of boundary" if graph.marks else "mark cuts with boundary"
    if any(node.op.name in ("scan", "while") and node.layer is None for node in graph.nodes):
        more += ". A loop is cut only if it is a scan over its weights, or has a boundary in it"
    return TooFewSegments(
        f"The model has {count} segments, too few for {len(placement)} chunks on {ranks} ranks. "
        f"Use fewer ranks or chunks, or {more}."
    )


def _compile(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise JaxpipeError(f"The cut's pattern {pattern!r} is not a regex: {error}.") from None
