"""The ends of a model, and whether they should be spanning chunks, which all ranks run together.

A head with a large vocabulary costs several layers, and with the embedding it makes two ranks
unlike the rest. Without the two, the other chunks can be whole layers, and all alike.
"""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.options import Cut, Span, compile_pattern
from jaxpipe.ir.ops import Rolled
from jaxpipe.passes.cut.choice import Choice
from jaxpipe.passes.cut.graph import Graph, Node, Origin
from jaxpipe.passes.cut.prices import Prices
from jaxpipe.passes.cut.segments import Segments, automatic_cuts, between, side_by_side
from jaxpipe.schedules.table import with_ends

_WORTH_SPANNING = 1.03
"""Spanning must be this much faster, since it adds collectives on which all ranks wait."""


class Ends(NamedTuple):
    """The nodes of the lookups that a model starts with, and of its last layer with the loss."""

    front: frozenset[int] = frozenset()
    head: frozenset[int] = frozenset()

    @property
    def nodes(self) -> frozenset[int]:
        return self.front | self.head


def choose_with_ends(
    graph: Graph,
    cut: Cut,
    span: Span,
    chunks: int,
    prices: Prices,
    choose: Callable[[Graph], Choice],
) -> Choice:
    """The cut, with spanning ends if `span` says so. `choose` cuts a graph into `chunks` chunks."""
    may_span = span is True or (span == "auto" and cut == "auto")
    ends = _unpinned(graph, find_ends(graph, chunks), cut) if may_span else Ends()
    if not ends.nodes or (span == "auto" and _are_tied_down(graph, ends)):
        return choose(graph)
    try:
        middle = choose(replace(graph, left_out=ends.nodes))
    except JaxpipeError:
        # The ends count as segments, so the cut may need them. A chunk is then left empty.
        return _with_ends(choose(graph), ends) if span is True else choose(graph)
    if span == "auto" and (prices.step_trains or not _leaves_in_place(graph, middle, ends)):
        plain, spanning = choose(graph), _spanning_seconds(graph, middle, ends, prices)
        if _plain_seconds(graph, plain, ends, prices) <= _WORTH_SPANNING * spanning:
            return plain
    return _with_ends(middle, ends)


def find_ends(graph: Graph, chunks: int) -> Ends:
    """Layers of a scan are never an end, so a model may have one end, or none."""
    nodes, in_order = graph.nodes, between(graph, automatic_cuts(graph)[0].positions)
    by_depth = side_by_side(graph, in_order, chunks)
    segments = _with_one_head(graph, by_depth or in_order)
    segments = segments if by_depth else _with_final_norm_in_head(graph, segments)
    if len(segments) < 2:
        return Ends()

    head = set(segments[-1] if all(nodes[i].layer is None for i in segments[-1]) else ())
    ends = _first_lookups(graph, segments) | head
    # Class weights may be looked up at the start, though only the loss reads them.
    others = {i for i, x in enumerate(nodes) if i not in ends or _is_heavy(x) or x.op.effect}
    front = (ends - head) & (others | graph.ancestors(others)) if head else ends
    head = ends - front
    # A decoder looks its tokens up in the encoder's table, in the middle of the model.
    tables, readers = _weights(graph, ends), {link.target for link in graph.links}
    for i, node in enumerate(nodes):
        is_lookup = node.looks_up and i not in readers and i not in head
        if is_lookup and node.weights and tables.issuperset(node.weights):
            front.add(i)
    return Ends(frozenset(front), frozenset(head))


def last_rolled_layers(graph: Graph) -> dict[Rolled, set[int]]:
    """The rolled layers that end a model without a head. Written out, they can be its head."""
    heavy = [i for i, node in enumerate(graph.nodes) if _is_heavy(node)]
    hidden, found = graph.ancestors(heavy), {}
    for i in heavy:
        node = graph.nodes[i]
        if i not in hidden and isinstance(node.op, Rolled) and node.op.carries:
            found[node.op] = set(node.layers)
    return found


def _is_heavy(node: Node) -> bool:
    return node.layer is not None or (node.op.is_expensive and not node.looks_up)


def _first_lookups(graph: Graph, segments: Segments) -> set[int]:
    """The segments before the first heavy one, and any lookups with which that one starts."""
    nodes = graph.nodes
    light = itertools.takewhile(lambda each: not any(_is_heavy(nodes[i]) for i in each), segments)
    first = next((i for i, node in enumerate(nodes) if _is_heavy(node)), 0)
    lookups = [i for i in range(first) if nodes[i].looks_up and nodes[i].weights]
    return set().union(*light, range(graph.narrowest(lookups[-1], first) if lookups else 0))


def _with_one_head(graph: Graph, segments: Segments) -> Segments:
    """`segments`, with all merged that follow the layers on which the model's output depends.

    The output is the first product with a weight that feeds no other, and that costs more than all
    later ones. So the head also has what runs beside it: class weights, a value head, or the same
    product on other blocks of tokens.
    """
    nodes = graph.nodes
    products = {}  # The position of the segment of each product with a weight.
    for position, segment in enumerate(segments):
        for i in segment:
            if nodes[i].weights and _is_heavy(nodes[i]):
                products[i] = position
    hidden, output, later = graph.ancestors(products), None, 0.0
    for i in reversed(products):
        if i not in hidden and nodes[i].cost >= later:
            output = i
        later += nodes[i].cost
    if output is None:
        return segments
    before = [products[i] for i in graph.ancestors([output]) if i in products]
    start = min(max(before, default=len(segments)) + 1, products[output])
    return [*segments[:start], list(itertools.chain(*segments[start:]))]


def _with_final_norm_in_head(graph: Graph, segments: Segments) -> Segments:
    """`segments`, with the last layer as long as the one before, if it can be cut there."""
    if len(segments) < 3:
        return segments
    *others, before, last, head = segments
    extra, (arrays, _) = last[len(before) :], graph.crossing
    if not extra or arrays[extra[0]] > max(arrays[head[0]], 1):
        return segments
    if any(graph.nodes[i].layer is not None or graph.nodes[i].op.is_expensive for i in extra):
        return segments
    return [*others, before, last[: len(before)], [*extra, *head]]


def _unpinned(graph: Graph, ends: Ends, cut: Cut) -> Ends:
    """`ends`, without one that the user has pinned to a chunk."""
    patterns = list(map(compile_pattern, cut)) if isinstance(cut, Mapping) else []

    def is_pinned(nodes: Collection[int]) -> bool:
        labels = (label for i in nodes for label in graph.nodes[i].labels)
        return any(pattern.search(label) for label in labels for pattern in patterns)

    return Ends(*(frozenset() if is_pinned(nodes) else nodes for nodes in ends))


def _weights(graph: Graph, nodes: Collection[int]) -> set[Origin]:
    return {weight for i in nodes for weight in graph.nodes[i].weights}


def _are_tied_down(graph: Graph, ends: Ends) -> bool:
    """Whether a weight of the ends lives on one rank already, or is read by another layer too."""
    own, others = ends.nodes, set(range(len(graph.nodes))) - ends.nodes
    weights = _weights(graph, own)
    return any(x.rank is not None for x in weights) or bool(weights & _weights(graph, others))


def _leaves_in_place(graph: Graph, middle: Choice, ends: Ends) -> bool:
    """Whether a weight of the ends is split over the ranks now, and `middle` moves no other.

    An evaluation step then spans too. A train step can't go by this: one that doesn't span may
    also leave its ends split, and would change its plan in the second call.
    """
    for node, chunk in zip(graph.nodes, middle.chunks, strict=True):
        if any(weight.rank not in (None, middle.placement[chunk]) for weight in node.weights):
            return False
    return any(weight.pipe_dim is not None for weight in _weights(graph, ends.nodes))


def _plain_seconds(graph: Graph, choice: Choice, ends: Ends, prices: Prices) -> float:
    """A step's time if the `ends` are in chunks of `choice`, with their weights split at rest."""
    readers = {graph.nodes[i].weights: graph.nodes[i].op for i in sorted(ends.nodes)}
    others = (node.op for i, node in enumerate(graph.nodes) if i not in ends.nodes)
    return _in_lock_step(choice, prices) + prices.gathering(readers.values(), others)


def _spanning_seconds(graph: Graph, middle: Choice, ends: Ends, prices: Prices) -> float:
    """A step's time if the `ends` span, and `middle` is the cut of the rest."""
    part_of = {i: end for end in ends for i in end}
    crossing = {x.value for x in graph.links if part_of.get(x.source) != part_of.get(x.target)}
    shared = sum(prices.on_all_ranks([graph.nodes[i].op for i in end]) for end in ends)
    each = shared + prices.spreading(crossing)
    return _in_lock_step(middle, prices) + prices.microbatches * each


def _in_lock_step(choice: Choice, prices: Prices) -> float:
    """A loop's time. A rank runs each of its chunks on each micro-batch, and has a bubble."""
    ranks = max(choice.placement) + 1
    busy = prices.microbatches * len(choice.placement) / ranks
    return (busy + ranks - 1) * choice.slowest


def _with_ends(choice: Choice, ends: Ends) -> Choice:
    own = dict.fromkeys(ends.front, 0) | dict.fromkeys(ends.head, len(choice.placement) + 1)
    chunks = [own.get(node, chunk + 1) for node, chunk in enumerate(choice.chunks)]
    return Choice(chunks, with_ends(choice.placement), choice.slowest, spans=True)
