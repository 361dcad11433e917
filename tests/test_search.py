"""`search` finds what planning everything finds, and its candidates are what they say they are."""

import dataclasses
import itertools
import math
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import (
    MEGATRON,
    check_training,
    lm_loss,
    mlp,
    mlp_loss,
    normal,
    regression,
    stacked,
    tokens,
    train_step,
    transformer,
)
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from jaxpipe.searching import budget

OPTIMIZER = optax.sgd(0.1, momentum=0.9)
ROWS = None, None, P("data")
SIMPLE = {"schedule": "eager_1f1b", "chunks": 1, "span": False, "remat": False}
WHOLE = {"zero_axis": None, "fsdp_axis": None}

GPIPE = jp.Schedule([[(kind, rank, i) for kind in "FB" for i in range(4)] for rank in range(2)])

FAST = jp.Hardware("fast", "gpu", 1e12, 1e12, 1e12, 1e12, 1e12)
SLOW_LINKS = dataclasses.replace(FAST, link_bandwidth=1e8, network_bandwidth=1e8)


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    """Only the counted work then ends a search, however slow the machine is."""
    monkeypatch.setattr(budget.Budget, "elapsed", 0.0)


def plain(loss_fn):
    def step(params, state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


def abstract(params, batch):
    return jax.eval_shape(lambda: (params, OPTIMIZER.init(params), batch))


def layers(width=256, count=4, rows=16):
    return abstract(mlp([width] * (count + 1)), regression(rows, width, width))


def search(fn, args, hardware=FAST, devices=4, **options):
    options = {"in_specs": ROWS, "progress": False} | options
    return jp.search(fn, *args, hardware=hardware, devices=devices, **options)


def plan_of(fn, args, sizes, **options):
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
    with warnings.catch_warnings(action="ignore", category=jp.JaxpipeWarning):
        return jp.parallelize(mesh, **options)(fn).plan(*args)


def every_plan(fn, args, devices, rows, choices, **options):
    """The plan of each mesh of ranks and data shards, with each of the other `choices`."""
    for ranks in (n for n in range(1, devices + 1) if devices % n == 0):
        counts = [n for n in range(1, rows + 1) if rows % (n * devices // ranks) == 0]
        for count, choice in itertools.product([None] * (ranks == 1) + counts, choices):
            sizes = {"pipe": ranks, "data": devices // ranks}
            yield plan_of(fn, args, sizes, microbatches=count, **choice, **options)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("hardware", [FAST, SLOW_LINKS, "h100"], ids=["fast", "slow", "h100"])
def test_the_best_is_that_of_planning_everything(hardware):
    fn, args, options = plain(mlp_loss), layers(rows=8), SIMPLE | {"fsdp_axis": None}
    found = search(fn, args, hardware, **options)
    choices = [{"zero_axis": None}, {"zero_axis": "data"}]
    plans = every_plan(fn, args, 4, 8, choices, in_specs=ROWS, hardware=hardware, **options)
    assert found.exhaustive
    assert found[0].plan.seconds == min(plan.seconds for plan in plans)


@pytest.mark.slow
def test_the_best_of_all_options_that_fits_is_that_of_planning_everything():
    """The compiler is asked for more than the search tries. Memory rules the fastest out."""
    params = stacked(transformer(4, 128, vocabulary=2048))
    fn, args = plain(lm_loss), abstract(params, tokens(4, 256))
    names = {
        1: ["gpipe", "eager_1f1b", "1f1b", "zb_h1"],
        2: ["interleaved", "zb_interleaved", "zb_v"],
    }
    choices = [
        {"chunks": chunks, "schedule": name, "span": span, "remat": remat}
        for chunks in names
        for name, span, remat in itertools.product(names[chunks], [False, True], [False, True])
    ]
    options = {"in_specs": ROWS, "hardware": SLOW_LINKS, "donate_argnums": (0, 1), **WHOLE}
    sizes = {"pipe": 2, "data": 1}
    plans = [plan_of(fn, args, sizes, microbatches=4, **each, **options) for each in choices]
    limit = 0.55 * min(plans, key=lambda plan: plan.seconds).memory.total
    best = min(plan.seconds for plan in plans if plan.memory.total <= limit)
    options |= {"microbatches": 4, "sizes": sizes, "margin": 1 - (limit + 1) / SLOW_LINKS.memory}
    found = search(fn, args, devices=2, time_limit=200, **options)
    assert found.exhaustive and found[0].plan.memory.total <= limit + 1
    assert found[0].plan.seconds <= best


def test_a_pipeline_wins_on_slow_links_and_data_parallelism_on_fast_ones():
    fn, args = plain(mlp_loss), layers(512, rows=32)
    options = SIMPLE | WHOLE | {"devices": 2}
    slow, fast = (search(fn, args, hardware, **options) for hardware in (SLOW_LINKS, FAST))
    assert (slow[0].sizes, fast[0].sizes) == ({"pipe": 2, "data": 1}, {"pipe": 1, "data": 2})
    # Each shows how the other mesh does, and why it loses.
    assert "collectives over data +" in str(slow) and any(x.sizes["pipe"] == 2 for x in fast)


@pytest.mark.slow
def test_a_large_space_takes_few_plans_and_beats_the_usual_layouts():
    fn = plain(lm_loss)
    params = jax.eval_shape(lambda: stacked(transformer(8, 1024, vocabulary=8192)))
    args = params, jax.eval_shape(OPTIMIZER.init, params), tokens(64, 1024)
    specs = jp.rules({"/(q|k|v|up)$": P(None, None, "model"), "/(out|down)$": P(None, "model")})
    options = {"in_specs": (specs, None, P("data")), "hardware": "h100", "donate_argnums": (0, 1)}
    found = search(fn, args, devices=16, time_limit=8, **options)
    assert not found.exhaustive
    usual = [
        plan_of(fn, args, {"pipe": 1, "data": 16, "model": 1}, **options),
        plan_of(fn, args, {"pipe": 2, "data": 4, "model": 2}, microbatches=8, **options),
    ]
    assert found[0].plan.seconds <= min(plan.seconds for plan in usual)


def sharded_inside(params, batch):
    """It has all that a trace could keep of a mesh, or of being cut."""
    x = batch["x"]
    for layer in params:
        x = checkpoint_name(jax.nn.relu(jp.boundary(x) @ layer["w"]), "hidden")
        x = jax.lax.with_sharding_constraint(x, P("data", "model"))
    return jnp.mean(x**2)


def mapped_inside(params, batch):
    double = jax.shard_map(lambda x: 2 * x, in_specs=P("data"), out_specs=P("data"))
    return mlp_loss(params, batch | {"x": double(batch["x"])})


@pytest.mark.parametrize("own_loop", [False, True], ids=["plain", "value_and_grad"])
@pytest.mark.parametrize("loss_fn", [sharded_inside, mapped_inside])
def test_each_candidate_has_the_plan_of_its_options(loss_fn, own_loop):
    fn = train_step(loss_fn, OPTIMIZER, 2) if own_loop else plain(loss_fn)
    args, traces = layers(64, 2, rows=8), []

    def counted(*args):
        traces.append(1)
        return fn(*args)

    found = search(counted, args, sizes={"model": [1, 2]}, **SIMPLE, **WHOLE)
    assert len(traces) == 1 or loss_fn is mapped_inside
    assert len(found) >= 4 and None in {each.options.get("microbatches") for each in found}
    for each in found:
        plan = plan_of(counted, args, each.sizes, **each.options)
        assert (plan.seconds, plan.memory) == (each.plan.seconds, each.plan.memory)
        assert math.prod(each.sizes.values()) == 4 and each.sizes["model"] <= 2
    times = [each.plan.seconds for each in found]
    assert times == sorted(times)


@pytest.mark.slow
@pytest.mark.parametrize("own_loop", [False, True], ids=["plain", "value_and_grad"])
def test_every_candidate_runs_and_equals_jit(own_loop):
    params, batch = transformer(2), tokens(8)
    fn = train_step(lm_loss, OPTIMIZER, 2) if own_loop else plain(lm_loss)
    state, specs = (params, OPTIMIZER.init(params)), (MEGATRON, None, P("data"))
    found = search(fn, (*state, batch), in_specs=specs, time_limit=10)
    assert len(found) > 4 and {each.sizes["pipe"] > 1 for each in found} == {False, True}
    for each in found:
        check_training(fn, jp.make_mesh(**each.sizes), state, batch, steps=1, **each.options)


def test_a_step_with_its_own_loop_keeps_its_micro_batches():
    found = search(train_step(mlp_loss, OPTIMIZER, 4), layers(rows=8), **SIMPLE)
    assert {loop.microbatches for each in found for loop in each.plan.loops} == {4}
    assert not any("microbatches" in each.options for each in found)
    assert {each.sizes["data"] for each in found} == {1, 2}  # Four shards would lack rows.


def test_rows_that_interact_stay_whole_with_the_reason():
    def loss_fn(params, batch):
        x = batch["x"] @ params[0]["w"]
        return jnp.mean(((x - x.mean(0)) @ params[1]["w"]) ** 2)

    found = search(plain(loss_fn), layers(count=2), **SIMPLE)
    assert {each.options.get("microbatches") for each in found} == {None, 1}
    assert any(each.options["zero_axis"] == "data" for each in found)
    assert "interact" in str(found)


def test_an_evaluation_step():
    params, _, batch = layers()
    found = search(mlp_loss, (params, batch), in_specs=ROWS[1:], devices=2, chunks=1)
    assert {each.sizes["pipe"] for each in found} == {1, 2}
    assert not any(each.options["remat"] or each.options["zero_axis"] for each in found)


def test_a_split_sequence_and_rows_that_come_second():
    def loss_fn(params, x):
        return jnp.mean(jnp.tanh(x @ params[0]) @ params[1])

    params = [normal(i, 8, 8) for i in range(2)]
    options = SIMPLE | {"fsdp_axis": None, "sizes": {"pipe": 2}}
    for spec, counts in (P(None, "data"), {1, 2}), (P("data", "seq"), {1, 2, 3, 6}):
        args = abstract(params, normal(0, 6, 4, 8))
        found = search(plain(loss_fn), args, in_specs=(None, None, spec), **options)
        assert {each.options["microbatches"] for each in found} == counts


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"cut": [1, 3]}, {1, 2}),
        ({"schedule": "zb_v"}, {1, 2}),
        ({"pipe_axis": "stage", "chunks": 1}, {1, 2, 4}),
        ({"schedule": GPIPE}, {2}),
    ],
    ids=["cut", "name", "axis", "schedule"],
)
def test_what_the_caller_fixes_stays(options, ranks):
    options = {"span": False, "remat": False, "microbatches": 4} | WHOLE | options
    found = search(plain(mlp_loss), layers(), **options)
    assert all(each.options.items() >= options.items() for each in found)
    assert {each.sizes[options.get("pipe_axis", "pipe")] for each in found} <= ranks
    assert max(ranks) in {next(iter(each.sizes.values())) for each in found}


def test_rows_that_no_mesh_divides_are_padded():
    found = search(plain(mlp_loss), layers(rows=1022), microbatches=None)
    assert found[0].sizes == {"pipe": 1, "data": 4}
    assert search(plain(mlp_loss), layers(rows=1022), time_limit=2)[0].sizes["data"] == 4


def test_one_row_on_each_device_can_be_rematerialized():
    found = search(plain(mlp_loss), layers(rows=4), sizes={"pipe": 1}, remat=True, **WHOLE)
    assert {each.options["microbatches"] for each in found} == {1}
    assert all(each.plan.time["recomputation"] for each in found)


def test_equal_layers_are_rematerialized_on_one_rank_without_chunks():
    found = search(plain(mlp_loss), layers(64, 8), sizes={"pipe": 1}, remat=True, **WHOLE)
    assert {each.options["chunks"] for each in found} == {1}
    assert any("microbatches" not in each.options for each in found)
    assert all(each.plan.time["recomputation"] for each in found)


def test_weights_that_only_an_odd_axis_divides_are_counted_as_split():
    fn, args = plain(mlp_loss), layers(243, 2, rows=2)
    options = {"in_specs": (jp.rules({"w$": P(None, "model")}), None, None), "microbatches": None}
    needed = plan_of(fn, args, {"pipe": 1, "model": 3}, **options).memory.total
    hardware = dataclasses.replace(FAST, memory=1.02 * needed)
    assert search(fn, args, hardware, 3, margin=0, **options)[0].sizes["model"] == 3


def test_a_step_with_a_loop_too_short_to_cut():
    def loss_fn(params, batch):
        x, w = batch["x"], params[0]["w"]
        return mlp_loss(params[1:], batch | {"x": x @ w - (x @ w).mean(0)})

    fn, args = plain(loss_fn), layers(64, 5)
    assert {each.sizes["pipe"] for each in search(fn, args, time_limit=2)} == {1}
    # A pass reorders these loops, and the plan must still know which is which.
    plan = plan_of(fn, args, {"pipe": 1, "data": 4}, in_specs=ROWS, microbatches=2, chunks=2)
    longest = max(plan.ranks[0].chunks, key=lambda chunk: chunk.cost)
    assert len(plan.loops) > 1 and len(longest.weights) > 2


def test_a_step_without_a_model():
    found = search(lambda x: 2 * x, [normal(0, 8, 8)], in_specs=P("data"))
    assert found[0].sizes == {"pipe": 1, "data": 4}


def test_a_decorated_step_and_an_axis_that_only_the_model_names():
    with pytest.raises(jp.JaxpipeError, match="undecorated"):
        search(jp.parallelize(jp.make_mesh(data=2))(mlp_loss), layers())
    with pytest.raises(ValueError, match="Name any other in sizes"):
        search(plain(sharded_inside), layers())


def test_the_margin_is_left_free():
    fn, args, options = plain(mlp_loss), layers(), SIMPLE | {"microbatches": 2, "devices": 2}
    fastest = search(fn, args, **options)[0].plan
    hardware = dataclasses.replace(FAST, memory=fastest.memory.total)
    assert search(fn, args, hardware, margin=0, **options)[0].plan.seconds == fastest.seconds
    found = search(fn, args, hardware, margin=0.1, **options)
    assert all(each.plan.memory.total <= 0.9 * hardware.memory for each in found)


@pytest.mark.slow
def test_if_nothing_fits_the_error_says_what_would():
    fn, args = plain(mlp_loss), layers(512, rows=64)
    options = SIMPLE | {"hardware": dataclasses.replace(FAST, memory=4e6), "donate_argnums": (0, 1)}
    with pytest.raises(jp.JaxpipeError, match="Nothing fits on 2 devices") as caught:
        search(fn, args, devices=2, **options)
    message = str(caught.value)
    assert re.search(r"nearest candidate needs .* MiB: pipe=", message)
    assert "MiB of weights and optimizer state" in message
    fewest = int(re.search(r"would do are (\d+)", message)[1])
    assert search(fn, args, devices=fewest, time_limit=3, **options)
    with pytest.raises(jp.JaxpipeError, match="Nothing fits"):
        search(fn, args, devices=fewest // 2, **options)


def test_if_no_number_of_devices_would_do():
    hardware = dataclasses.replace(FAST, memory=1e4)
    with pytest.raises(jp.JaxpipeError, match=r"(?s)Nothing was found on up to.*donate_argnums"):
        search(plain(mlp_loss), layers(rows=4), hardware, devices=2, **SIMPLE, **WHOLE)


def test_the_printed_code_builds_the_best():
    fn, args = plain(mlp_loss), layers(rows=4)
    specs = jp.rules({"0/w$": P(None, "model")}), None, {"x": P(("data",)), "y": None}
    found = search(fn, args, SLOW_LINKS, 2, in_specs=specs, donate_argnums=(0,), **SIMPLE)
    code = re.search(r"  (step = jp.parallelize.*?\)\(step\))", str(found), re.DOTALL)[1]
    names = {"jax": jax, "jp": jp, "hardware": SLOW_LINKS, "step": fn}
    exec(code, names)
    assert names["step"].plan(*args).time == found[0].plan.time


def test_the_report_keeps_names_as_text_and_draws_each_candidate():
    fn, axis = plain(mlp_loss), "<b>\x1b"
    fn.__name__ = "<script>"
    options = SIMPLE | WHOLE | {"in_specs": (None, None, P(axis))}
    found = search(fn, layers(rows=4), devices=2, **options)
    page = ElementTree.fromstring(found._repr_html_())
    assert not list(page.iter("script")) and "<script>" in "".join(page.itertext())
    assert len(list(page.iter("{http://www.w3.org/2000/svg}circle"))) == len(found) > 1
    assert "\x1b" not in str(found) + repr(found[0]) and "Time against memory" in str(found)


def test_progress_and_the_winners_warnings(capsys):
    specs = jp.rules({"nowhere": P("data")}), None, P("data")
    with pytest.warns(jp.JaxpipeWarning, match="matches no leaf") as caught:
        search(plain(mlp_loss), layers(rows=4), in_specs=specs, progress=True, **SIMPLE, **WHOLE)
    printed = capsys.readouterr()
    assert len(caught) == 1 and "the best takes" in printed.err and not printed.out


def test_the_time_limit_stops_it_by_work_and_by_the_clock(monkeypatch):
    def planned(**options):
        found = search(plain(mlp_loss), layers(), **options)
        assert "longer time_limit" in " ".join(str(found).split())
        return int(re.search(r"(\d+) got a plan", str(found))[1])

    assert planned(time_limit=1e-3) == 1
    monkeypatch.setattr(budget.Budget, "elapsed", 1e6)
    assert planned() == 1
    # In a job of several processes the clock is ignored, since each has its own.
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert planned(time_limit=1) > 1


def test_a_plan_that_runs_into_the_time_limit_is_given_up(monkeypatch):
    """The machine stalls in the first pass of the second plan, and no other pass follows."""
    passes, count_pass = [], budget.Budget.count_pass

    def stalling(self, name, *args, **options):
        if "lower" in passes:
            monkeypatch.setattr(budget.Budget, "elapsed", 1e6)
        passes.append(name)
        count_pass(self, name, *args, **options)

    monkeypatch.setattr(budget.Budget, "count_pass", stalling)
    found = search(plain(mlp_loss), layers())
    assert len(found) == 1 and "longer time_limit" in " ".join(str(found).split())
    assert passes[passes.index("lower") :] == ["lower", "trace"]


@pytest.mark.slow
def test_other_processes_get_the_same_answer():
    script = (
        "import jax, test_search as t; jax.distributed.is_initialized = lambda: True;"
        "print(t.search(t.plain(t.mlp_loss), t.layers(), 'h100', 8, time_limit=6))"
    )

    def printed(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        command, folder = [sys.executable, "-c", script], Path(__file__).parent
        return subprocess.check_output(command, cwd=folder, env=environment, timeout=100)

    assert printed("1") == printed("2")


BAD = {
    "devices=0": {"devices": 0},
    "margin=1": {"margin": 1},
    "time_limit=-1": {"time_limit": -1},
    "no hardware named 'h1000'": {"hardware": "h1000"},
    "Did you mean 'remat'": {"remats": True},
    "sizes maps 'data' to 0": {"sizes": {"data": 0}},
    "sizes=3": {"sizes": 3},
    r"No mesh of 4 devices.*data may be \[3\]": {"sizes": {"data": 3}},
    "No mesh of 8 devices.*4 segments": {"devices": 8, "in_specs": None},
    "no schedule named 'zb'": {"schedule": "zb"},
    "remat='yes'": {"remat": "yes"},
    "zero_axis='dta'": {"zero_axis": "dta"},
    "fsdp_axis=3": {"fsdp_axis": 3},
    "chunks=0": {"chunks": 0},
    "in_specs has 2 entries": {"in_specs": (None, P("data"))},
    "16 rows": {"microbatches": 3},
    "split_argnums names argument 5": {"split_argnums": 5},
    "no axis to search": {"pipe_axis": None, "in_specs": None},
    "4 segments; you fixed schedule": {"schedule": "zb_v", "sizes": {"pipe": 4}},
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_argument(words):
    with pytest.raises(jp.JaxpipeError, match=words):
        search(plain(mlp_loss), layers(), **BAD[words])
