"""Which of a step's results will be fed back as which of its arguments.

Such a result is given its argument's layout, so that the next call neither compiles nor moves it.
A wrong guess costs time, never correctness.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from jaxpipe.ir.program import Program, Value
from jaxpipe.trees import Structure

_FAR = 1 << 30
"""The distance to an input that an output is not an update of."""

_MOST_SOURCES = 8
"""Only this many of the nearest inputs are tracked for a value, which keeps the search linear."""


def find_successors(
    program: Program,
    arguments: Structure,
    results: Structure,
    *,
    has_loop: bool,
    scalars: bool = False,
) -> dict[int, int]:
    """For each output that *succeeds* an input, by being fed back as it, that input's position.

    A subtree of the result succeeds the subtree of the arguments that has its structure and types.
    If several do, it is the one from which it is most directly computed. A single array could match
    by chance, so it must be an update of the input, or the input must be an argument by itself in
    a step that `has_loop`. Scalars have no layout to keep, and count only with `scalars`.
    """
    parts = defaultdict(list)
    tops = [tree for group in arguments.children() for tree in group.children()]
    for tree, start in _subtrees(arguments, 0):
        parts[_types(program.inputs, start, tree)].append((tree, start))
    starts = [sum(tree.num_leaves for tree in tops[:i]) for i in range(len(tops))]
    bare_arrays = {start for tree, start in zip(tops, starts, strict=True) if tree.num_leaves == 1}
    distances = program.once(_distances, partial(_distances, program))
    successors: dict[int, int] = {}

    def match(tree: Structure, start: int) -> None:
        outputs = program.outputs[start : start + tree.num_leaves]

        def distance(first: int) -> int:
            return sum(distances[value].get(first + i, _FAR) for i, value in enumerate(outputs))

        found = [
            s for like, s in parts.get(_types(program.outputs, start, tree), ()) if like == tree
        ]
        if len(outputs) == 1:
            through_loop = bare_arrays if has_loop else ()
            found = [first for first in found if distance(first) < _FAR or first in through_loop]
        if found:
            first = min(found, key=distance)
            kept = (i for i, value in enumerate(outputs) if value.ndim or scalars)
            successors.update((start + i, first + i) for i in kept)
            return
        for child in tree.children():
            match(child, start)
            start += child.num_leaves

    match(results, 0)
    return successors


def _subtrees(tree: Structure, start: int) -> Iterator[tuple[Structure, int]]:
    """Every subtree of `tree`, with the position of its first leaf, counted from `start`."""
    yield tree, start
    for child in tree.children():
        yield from _subtrees(child, start)
        start += child.num_leaves


def _types(values: Sequence[Value], start: int, tree: Structure) -> tuple:
    return tuple(value.type for value in values[start : start + tree.num_leaves])


def _distances(program: Program) -> dict[Value, dict[int, int]]:
    """For each value, the nearest inputs that it is an update of, and by how many ops.

    An *update* of an input is computed from it by cheap ops that keep its shape.
    """
    found: dict[Value, dict[int, int]] = defaultdict(dict)
    found.update((value, {i: 0}) for i, value in enumerate(program.inputs))
    for op in program.ops:
        if op.bodies or op.is_expensive:
            continue
        for result in op.outputs:
            sources = [found[v] for v in op.inputs if v in found and v.shape == result.shape]
            if not sources:
                continue
            steps = sorted((n + 1, i) for source in sources for i, n in source.items())
            found[result] = {i: n for n, i in reversed(steps[:_MOST_SOURCES])}
    return found
