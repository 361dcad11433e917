"""Reshards: plans for every pair of layouts, and their moves on a mesh."""

import functools
import itertools
import math
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device_parts import assemble, distribute, on_devices

from jaxpipe.ir.layout import Layout, ways
from jaxpipe.sharding.moves import apply
from jaxpipe.sharding.reshards import plan

MESHES = {"1": {"a": 4}, "2": {"a": 2, "b": 4}, "3": {"a": 2, "b": 2, "c": 2}}
PAIR = MESHES["2"]


def layout(text):
    """Reads "ab,_ max(c)", where a letter is an axis."""
    dims, combine, partial = re.fullmatch(r"(\S*)(?: (\w+)\((\w+)\))?", text).groups("")
    return Layout(tuple(tuple(d.strip("_")) for d in dims.split(","))).with_partial(
        partial, combine
    )


def all_layouts(shape, sizes, combines=("sum",)):
    found = []
    for order in itertools.permutations(sizes):
        for places in itertools.product(
            ["partial", "copied", *range(len(shape))], repeat=len(sizes)
        ):
            held = {
                p: tuple(a for a, q in zip(order, places, strict=True) if p == q) for p in places
            }
            sharded = Layout(tuple(held.get(d, ()) for d in range(len(shape))))
            found += [sharded.with_partial(held.get("partial", ()), how) for how in combines]
    return [each for each in dict.fromkeys(found) if divides(each, shape, sizes)]


def divides(layout, shape, sizes):
    return all(n % ways(axes, sizes) == 0 for n, axes in zip(shape, layout.dims, strict=True))


def single_move(source, target, shape, sizes):
    """The kind and cost of the one move from `source` to `target`, if there is one."""
    left, joined, changed = set(), set(), 0
    for old, new in zip(source.dims, target.dims, strict=True):
        if old[: len(new)] != new[: len(old)]:
            return None
        left, joined = left | set(old[len(new) :]), joined | set(new[len(old) :])
        changed += old != new
    reduced = set(source.partial) - set(target.partial)
    masked = set(target.partial) - set(source.partial)
    if source.partial and target.partial and source.combine != target.combine:
        return None
    part = math.prod(source.local_shape(shape, sizes))
    share = part * (1 - 1 / ways(reduced | left, sizes))
    if masked:
        return ("mask", 0) if left <= masked and not joined | reduced else None
    if reduced and not changed:
        return "p" + source.combine, 2 * share
    if reduced:
        scatters = source.combine == "sum" and joined == reduced and not left
        return ("psum_scatter", share) if scatters else None
    if left and joined:
        return ("all_to_all", share) if left == joined else None
    return ("all_gather", part * (ways(left, sizes) - 1)) if left else ("slice", 0)


@functools.cache
def all_plans(mesh, shape):
    sizes = MESHES[mesh]
    layouts = all_layouts(shape, sizes, ("sum", "max") if len(sizes) < 3 else ("sum",))
    return {(s, t): plan(shape, s, t, sizes) for s in layouts for t in layouts}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("mesh", "shape"),
    [("1", (4, 8)), ("2", (8, 8)), ("2", (4, 6, 8)), ("3", (8, 8)), ("3", (4,))],
)
def test_every_pair_of_layouts_has_a_valid_plan(mesh, shape):
    sizes = MESHES[mesh]
    for (source, target), moves in all_plans(mesh, shape).items():
        assert [source, *(move.layout for move in moves)] == [*(m.source for m in moves), target]
        assert {axis for move in moves for axis in move.axes} <= usable_axes(source, target)
    for move in {move for moves in all_plans(mesh, shape).values() for move in moves}:
        assert (move.kind, move.sent) == single_move(move.source, move.layout, shape, sizes)
        assert divides(move.layout, shape, sizes)


def usable_axes(source, target):
    """Those that either layout names, unless both have them in the same place."""
    named = {*source.sharded, *source.partial, *target.sharded, *target.partial}
    for old, new in zip(source.dims, target.dims, strict=True):
        named -= {axis for i, axis in enumerate(old) if old[: i + 1] == new[: i + 1]}
    kept = set(source.partial) & set(target.partial) if source.combine == target.combine else set()
    return named - kept


@pytest.mark.parametrize(("mesh", "shape"), [("2", (8, 8)), ("2", (4, 6, 8)), ("3", (8, 8))])
def test_no_sequence_of_moves_is_cheaper_than_the_plan(mesh, shape):
    """Floyd and Warshall's shortest paths, over the layouts that are not partial."""
    sizes, plans = MESHES[mesh], all_plans(mesh, shape)
    layouts = [each for each in all_layouts(shape, sizes) if not each.partial]

    def cost(sent):
        return sent + (sent > 0) / 1024  # Of equals, the one with fewer collectives.

    moves = [[single_move(s, t, shape, sizes) for t in layouts] for s in layouts]
    best = np.array([[cost(move[1]) if move else np.inf for move in row] for row in moves])
    for via in range(len(layouts)):
        best = np.minimum(best, best[:, via, None] + best[via])
    for (i, source), (j, target) in itertools.product(enumerate(layouts), repeat=2):
        if usable_axes(source, target) == set(sizes):
            assert sum(cost(m.sent) for m in plans[source, target]) == best[i, j], (source, target)


def run(cases, sizes):
    """Checks that each `(x, moves)` leaves `x` in the last move's layout."""
    rng = np.random.default_rng(0)

    def local(parts):
        pairs = zip(cases, parts, strict=True)
        return [functools.reduce(lambda x, m: apply(m, x), moves, x) for (_, moves), x in pairs]

    parts = [distribute(x, moves[0].source, sizes, rng) for x, moves in cases]
    results = jax.device_get(on_devices(local, sizes)(parts))
    for (x, moves), result in zip(cases, results, strict=True):
        assert result.dtype == x.dtype
        for copy in assemble(result, moves[-1].layout, sizes):
            np.testing.assert_array_equal(np.float64(copy), np.float64(x), err_msg=str(moves))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("mesh", MESHES)
def test_every_move_of_every_plan_keeps_the_value(mesh):
    """A move acts on its own axes alone, so one of those that treat them alike stands for all."""

    def action(move):
        ends = move.source, move.layout
        roles = {axis: (i, MESHES[mesh][axis]) for i, axis in enumerate(move.axes)}
        dims = [tuple(roles[a] for a in held if a in roles) for end in ends for held in end.dims]
        return move.kind, move.layout.combine, *roles.values(), *dims

    moves = {action(move): move for moves in all_plans(mesh, (8, 8)).values() for move in moves}
    x = np.random.default_rng(0).permutation(64).reshape(8, 8).astype(np.int32) - 32
    run([(x, [move]) for move in moves.values()], MESHES[mesh])


TABLE = [
    ("_,_", "ba,_", "slice"),
    ("_,_", "_,_ sum(ab)", "mask"),
    ("a,_", "_,_ max(ab)", "mask"),
    ("_,a", "_,_ min(ab)", "mask"),
    ("b,a", "_,_", "all_gather"),
    ("ba,_", "_,ab", "all_to_all"),
    ("_,_ sum(ab)", "_,_", "psum"),
    ("_,_ sum(ab)", "_,_ sum(b)", "psum"),
    ("_,_ sum(ab)", "b,a", "psum_scatter"),
    ("_,_ sum(a)", "b,_", "slice psum"),
    ("_,_ max(ab)", "_,_", "pmax"),
    ("_,_ min(b)", "b,_", "pmin slice"),
    ("_,_ max(a)", "_,_ sum(a)", "pmax mask"),
]


@pytest.mark.parametrize(("source", "target", "kinds"), TABLE)
def test_the_program_has_just_the_planned_collectives(source, target, kinds):
    moves = plan((8, 8), layout(source), layout(target), PAIR)
    assert [move.kind for move in moves] == kinds.split()
    fn = on_devices(lambda x: functools.reduce(lambda x, m: apply(m, x), moves, x), PAIR)
    text = fn.lower(np.zeros((8, *layout(source).local_shape((8, 8), PAIR)), np.float32)).as_text()
    names = dict.fromkeys(("psum", "pmax", "pmin"), "all_reduce") | {
        "psum_scatter": "reduce_scatter"
    }
    found = re.findall(r"stablehlo\.(all_\w+|reduce_scatter|collective_\w+)", text)
    assert Counter(found) == Counter(names.get(m.kind, m.kind) for m in moves if m.sent)


@pytest.mark.parametrize("dtype", [bool, np.uint8, jnp.bfloat16, np.float32])
def test_moves_are_exact_for_every_dtype(dtype):
    x = np.random.default_rng(0).integers(-2, 3, (8, 8)).astype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        x[::3, 0], x[1::3, 3], x[2::3, 6] = np.nan, np.inf, -np.inf
    run([(x, plan(x.shape, layout(s), layout(t), PAIR)) for s, t, _ in TABLE], PAIR)


def test_a_float_without_infinity_is_masked_with_its_extremes():
    x = np.array([[-448, -1], [0.5, 448]]).astype(jnp.float8_e4m3fn)
    ends = [(layout("a,_"), layout(f"_,_ {how}(a)"), layout("_,_")) for how in ("max", "min")]
    run([(x, plan((2, 2), s, via, PAIR) + plan((2, 2), via, t, PAIR)) for s, via, t in ends], PAIR)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_are_sliced_exchanged_and_gathered(impl):
    stops = [layout(text) for text in ("_,_", "ab,_", "_,ba", "a,_")]
    moves = [m for s, t in itertools.pairwise(stops) for m in plan((8, 8), s, t, PAIR)]
    data = np.asarray(jax.random.key_data(jax.random.split(jax.random.key(0, impl=impl), (8, 8))))

    def local(data):
        keys = jax.random.wrap_key_data(data, impl=impl)
        moved = functools.reduce(lambda x, m: apply(m, x), moves, keys)
        assert moved.dtype == keys.dtype
        return jax.random.key_data(moved)

    parts = on_devices(local, PAIR)(distribute(data, stops[0], PAIR, None))
    for copy in assemble(np.asarray(parts), stops[-1], PAIR):
        np.testing.assert_array_equal(copy, data)


def test_axes_trade_places_by_way_of_a_free_dimension():
    sizes = dict.fromkeys("abcd", 2)
    moves = plan((4, 4, 4, 4, 16), layout("a,b,c,d,_"), layout("b,c,d,a,_"), sizes)
    assert [(move.kind, move.sent) for move in moves] == [("all_to_all", 240)] * 2
