"""The named schedules: valid at any size, and as fast and as small as documented."""

import random
from collections import Counter
from itertools import accumulate, product

import pytest

from jaxpipe import JaxpipeError
from jaxpipe.schedules import (
    NAMES,
    Costs,
    Schedule,
    build,
    choose,
    forward_only,
    placement,
    simulate,
    tabulate,
)

ALTERNATING = ("gpipe", "eager_1f1b", "interleaved")
SPLIT = ("1f1b", "zb_h1", "zb_interleaved", "zb_eager", "zb_v", "v_half")
V_SHAPES = ("zb_v", "v_half")
EQUAL = (1.0, 1.0, 1.0)
MEASURED = (9.3, 8.8, 6.9)
RANKS = range(2, 17)


def even_costs(ranks, chunks, times=EQUAL):
    """`times` are F, B and W for a rank's whole share."""
    return Costs(*((time / chunks,) * (ranks * chunks) for time in times))


def random_costs(rng, model_chunks):
    def times():
        return tuple(rng.choice([0.0, 1.0, rng.uniform(0.5, 3)]) for _ in range(model_chunks))

    return Costs(times(), times(), times(), tick=rng.choice([0.0, 0.1]))


def timeline(name, ranks, chunks, microbatches, times=EQUAL):
    costs = even_costs(ranks, chunks, times)
    return simulate(build(name, ranks, chunks, microbatches, costs), costs)


def assert_meets(result, idle, peak):
    assert max(result.idle) <= idle + 1e-6
    assert max(result.peak_activations) <= peak + 1e-6


def ticks_of_jobs(table):
    return {job: t for t, tick in enumerate(table.ticks) for job in tick if job}


def orders_of(table):
    return [[job for job in column if job] for column in zip(*table.ticks, strict=True)]


def assert_valid(table, owners, microbatches, kinds):
    """Checks a table from the definitions, with none of the product's checker."""
    assert (table.placement, table.microbatches) == (owners, microbatches)
    assert (table.ranks, table.splits_backward) == (max(owners) + 1, "W" in kinds)
    placed = [(job, rank) for rank, order in enumerate(orders_of(table)) for job in order]
    expected = product(kinds, range(len(owners)), range(microbatches))
    assert sorted(placed) == sorted((job, owners[job[1]]) for job in expected)
    when = ticks_of_jobs(table)
    for (kind, c, i), t in when.items():
        needs = {"F": [("F", c - 1)], "B": [("F", c), ("B", c + 1)], "W": [("B", c)]}[kind]
        assert all(when[k, d, i] < t for k, d in needs if 0 <= d < len(owners))
    if table.period > 1:
        assert len(table.ticks) % table.period == 0
        assert all(job.kind in ("W", "FBW"[t % table.period]) for job, t in when.items())
    else:
        assert all(any(tick) for tick in table.ticks)


def peaks(table):
    """The most values alive at once, for each kind of lifetime, by chunk and by rank."""
    when = ticks_of_jobs(table)
    lifetimes = [("F", "B", 0), ("F", "W", 0), ("B", "W", 0), ("F", "F", 1), ("B", "B", -1)]
    changes = {}
    for (kind, c, i), start in when.items():
        for first, last, hop in lifetimes:
            if kind == first and (last, c + hop, i) in when:
                for holder in (("chunk", c + hop), ("rank", table.placement[c + hop])):
                    change = changes.setdefault((first, last, holder), Counter())
                    change[start] += 1
                    change[when[last, c + hop, i] + 1] -= 1
    return {key: max(accumulate(n for _, n in sorted(c.items()))) for key, c in changes.items()}


@pytest.mark.parametrize("p", RANKS)
def test_alternating_schedules_meet_their_figures_at_unequal_costs(p):
    whole = sum(MEASURED)
    for m in (1, 2 * p + 1):
        assert_meets(timeline("gpipe", p, 1, m, MEASURED), (p - 1) * whole, m)
        assert_meets(timeline("eager_1f1b", p, 1, m, MEASURED), (p - 1) * whole, 2 * p - 1)
    for v, m in ((2, 3 * p), (3, p)):
        result = timeline("interleaved", p, v, m, MEASURED)
        assert_meets(result, (p - 1) * whole / v, p + (p - 1) / v)


@pytest.mark.parametrize("p", RANKS)
def test_split_schedules_meet_their_figures(p):
    for m in (p, 2 * p + 1):
        assert_meets(timeline("1f1b", p, 1, m), (p - 1) * 3, p)
        assert_meets(timeline("zb_h1", p, 1, m), p - 1, p)
    for v, m in ((2, 2 * p), (3, p)):
        assert_meets(timeline("zb_interleaved", p, v, m), (p - 1) / v, p)
    for v, m in ((1, 3 * p), (2, 2 * p), (3, 3 * p)):
        held = 2 * p - 1 if v == 1 else p + (p - 1) / v
        assert_meets(timeline("zb_eager", p, v, m), (p - 1) / v, held)


@pytest.mark.parametrize("p", RANKS)
def test_v_shapes_meet_their_figures(p):
    half_idle = 0.5 if p == 2 else 3 * ((p - 1) // 2) - 0.5
    for extra in (0, 4 * p) if p <= 5 else (0,):
        assert_meets(timeline("zb_v", p, 2, 2 * p - 1 + extra), (p - 1) / 2, p)
        assert_meets(timeline("v_half", p, 2, 2 * p + extra), half_idle, p // 2 + 1)


@pytest.mark.parametrize("p", [2, 4, 8])
@pytest.mark.parametrize(("name", "v"), [("zb_h1", 1), ("zb_interleaved", 2), ("zb_v", 2)])
def test_zero_bubble_beats_interleaved_at_measured_costs(name, p, v):
    split, whole = (timeline(n, p, v, 4 * p, MEASURED) for n in (name, "interleaved"))
    assert split.duration < whole.duration
    assert max(split.peak_activations) <= max(whole.peak_activations)


@pytest.mark.parametrize("believed", [MEASURED, EQUAL])
@pytest.mark.parametrize(("name", "efficiency"), [("zb_interleaved", 0.965), ("zb_v", 0.97)])
def test_two_ranks_come_close_to_the_limit_even_on_wrong_costs(name, efficiency, believed):
    table = build(name, 2, 2, 8, even_costs(2, 2, believed))
    assert simulate(table, even_costs(2, 2, MEASURED)).efficiency > efficiency


def test_leftover_microbatches_add_no_idle_time():
    assert max(timeline("interleaved", 4, 2, 9).idle) == pytest.approx(4.5)


@pytest.mark.parametrize("name", ALTERNATING + SPLIT)
def test_tables_are_valid_at_odd_sizes(name):
    rng = random.Random(name)
    for _ in range(20):
        ranks, microbatches = rng.randint(1, 7), rng.choice([1, 2, 3, 5, 7, 10, 13, 17])
        chunks = 2 if name in V_SHAPES else rng.randint(1, 3)
        owners, kinds = placement(name, ranks, chunks), "FBW" if name in SPLIT else "FB"
        costs = random_costs(rng, len(owners))
        table = build(name, ranks, chunks, microbatches, costs)
        assert_valid(table, owners, microbatches, kinds)
        assert table.period in ((3,) if name == "zb_eager" else (1, 3) if name in SPLIT else (2,))

        repacked = tabulate(Schedule(orders_of(table)), costs)
        assert_valid(repacked, owners, microbatches, kinds)
        assert orders_of(repacked) == orders_of(table)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["interleaved", "1f1b", "zb_interleaved", *V_SHAPES])
def test_memory_does_not_grow_with_microbatches(name, ranks):
    rng = random.Random(ranks)
    for chunks in (2,) if name in V_SHAPES else (1, 2):
        for costs in (even_costs(ranks, chunks, MEASURED), random_costs(rng, ranks * chunks)):
            few, many = (build(name, ranks, chunks, m, costs) for m in (16, 64))
            assert (peaks(few), few.period) == (peaks(many), many.period)


@pytest.mark.parametrize("owners", [(0,), (0, 1, 2) * 2, (0, 1, 1, 0), (1, 1, 0, 2, 1)])
def test_forward_only_keeps_nothing_waiting(owners):
    few, many = (forward_only(owners, m) for m in (16, 64))
    assert_valid(few, owners, 16, "F")
    assert few.period == 1
    assert peaks(few) == peaks(many)
    assert max(peaks(many).values(), default=0) <= 2


@pytest.mark.parametrize("name", ["interleaved", "zb_v"])
def test_forward_only_idles_only_to_fill_the_pipeline(name):
    assert len(forward_only(placement(name, 4, 2), 12).ticks) <= 2 * 12 + 2 * 3


def test_placements():
    assert placement("auto", 3, None) == (0, 1, 2)
    assert placement("vpp", 2, None) == placement("gpipe", 2, 2) == (0, 1, 0, 1)
    assert placement("zb_v", 3, None) == (0, 1, 2, 2, 1, 0)
    assert set(NAMES) == {*ALTERNATING, *SPLIT, "fthenb", "vpp"}


def test_auto_takes_the_fastest_that_fits_and_asks_lazily():
    costs, asked = even_costs(2, 2, MEASURED), []

    def memory(table):
        asked.append(table.name)
        return 2 if table.name in (*V_SHAPES, "zb_eager") else 1

    assert choose(2, 2, 8, costs, memory, v_shapes=True).name == "zb_interleaved"
    assert asked == ["interleaved", "zb_eager", "zb_v", "zb_interleaved"]
    assert choose(2, 2, 8, costs, lambda table: 0, v_shapes=True).name == "zb_eager"
    for v_shapes, name in (True, "zb_v"), (False, "zb_interleaved"):
        chosen = choose(2, 2, 8, costs, lambda table: table.name == "zb_eager", v_shapes=v_shapes)
        assert chosen.name == name


def test_auto_falls_back_on_the_eager_schedule():
    costs = even_costs(4, 1)
    too_large = choose(4, 1, 8, costs, lambda table: table.splits_backward, v_shapes=True)
    assert too_large.name == "eager_1f1b"
    tied = choose(1, 2, 8, even_costs(1, 2, MEASURED), pytest.fail, v_shapes=True)
    assert tied.name == "interleaved"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("interleave", 2, 1, 4), "Did you mean 'interleaved'"),
        ((None, 2, 1, 4), "no schedule named None"),
        (("zb_v", 2, 3, 4), "'zb_v' puts 2 chunks on each rank, but chunks=3"),
        (("gpipe", 2, 0, 4), "chunks=0"),
        (("gpipe", 2, 1, 2.0), "microbatches=2.0"),
        (("gpipe", 2, 2, 4), "costs are for 2 chunks"),
        (("zb_h1", 2, 1, 10**7), "the limit is 8,000,000"),
        (("gpipe", 2, 10**12, 1), "the limit is 4,096"),
        (("gpipe", 2000, 1, 1), "the limit is 8,000,000"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(JaxpipeError, match=message):
        build(*arguments, even_costs(2, 1))
