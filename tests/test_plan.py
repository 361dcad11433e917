"""The plan, held against the emitted program, the compiler and real arrays."""

import dataclasses
import json
import re
from collections import Counter
from functools import cache
from html.parser import HTMLParser
from itertools import pairwise
from xml.etree import ElementTree

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import lm_loss, mlp, mlp_loss, regression, stacked, tokens, transformer
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks.limits import total_bytes
from jaxpipe.report.names import compact

ADAM = optax.adam(1e-3)


def abstract_mesh(**sizes):
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def training(mesh, loss_fn, params, batch, specs=None, microbatches=4, **options):
    """A step and its arguments."""

    def train(params, state, batch):
        loss, grads = jp.value_and_grad(loss_fn, microbatches=microbatches)(params, batch)
        updates, state = ADAM.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    in_specs = specs, None, P("data") if "data" in mesh.shape else None
    step = jp.parallelize(mesh, in_specs=in_specs, **options)(train)
    return step, (params, jax.eval_shape(ADAM.init, params), batch)


def plan_of(*args, **options):
    step, args = training(*args, **options)
    return step.plan(*args)


def scanned_loss(params, x, reverse=False):
    x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"], reverse=reverse)
    return jnp.mean(x**2)


def stack(layers, width=128):
    return {"stack": jax.ShapeDtypeStruct((layers, width, width), "float32")}, jnp.ones((8, width))


@cache
def four_layers(schedule):
    """On two ranks, with micro-batches of 4 x 8 floats."""
    mesh = abstract_mesh(pipe=2)
    return plan_of(mesh, mlp_loss, mlp([8] * 5), regression(16), schedule=schedule)


def tensor_parallel():
    specs = jp.rules({r"/(q|k|v|up)$": P(None, None, "model"), "out|down": P(None, "model")})
    params = stacked(transformer(3, width=64, vocabulary=256, tied=True))
    mesh = abstract_mesh(pipe=2, data=2, model=2)
    return training(mesh, lm_loss, params, tokens(8), specs, schedule="zb_h1", zero_axis="data")


def own_shard_map():
    mesh = abstract_mesh(pipe=2, data=2)

    def mix(x):
        shifted = lax.ppermute(x, "data", [(0, 1), (1, 0)])
        return x + shifted + lax.psum(x, "data") + lax.pmax(lax.stop_gradient(x), "data")

    def loss_fn(params, batch):
        x = helpers.dense(params[0], batch["x"])
        x = jax.shard_map(mix, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(x)
        return jnp.mean(helpers.dense(params[1], jp.boundary(x)))

    return training(mesh, loss_fn, mlp([8] * 3), regression(8), schedule="gpipe")


def keys_and_booleans():
    def fn(keys, x):
        return keys, jnp.any(x > 0), x.max()

    step = jp.parallelize(abstract_mesh(data=4), in_specs=(P("data"),) * 2, out_specs=(P(),) * 3)
    return step(fn), (jax.random.split(jax.random.key(0), 4), jnp.ones(8))


def two_loops():
    def fn(teacher, student, batch):
        y = jp.microbatched(lambda p, b: mlp_loss(p, b) + b["y"], microbatches=2)(teacher, batch)
        return jp.value_and_grad(mlp_loss, microbatches=4)(student, batch | {"y": y})

    step = jp.parallelize(abstract_mesh(pipe=2, data=2), in_specs=(None, None, P("data")))(fn)
    return step, (mlp([8] * 3), mlp([8] * 3), regression(8))


def fsdp():
    return training(abstract_mesh(data=4), scanned_loss, *stack(3), P(None, "data"), microbatches=2)


@pytest.mark.parametrize(
    "case", [tensor_parallel, own_shard_map, keys_and_booleans, two_loops, fsdp]
)
def test_collectives_are_those_emitted(case):
    step, args = case()
    planned = [
        (c.kind, tuple(sorted(c.axes)), c.shape, c.dtype) for c in step.plan(*args).collectives
    ]
    emitted = [
        (kind, axes, x.shape, str(x.dtype)) for kind, axes, x in helpers.collectives(step, *args)
    ]
    assert emitted
    assert Counter(planned) == Counter(emitted)


def test_collectives_count_their_runs_and_bytes():
    def loss_fn(params, x):
        def layer(x, p):
            return x @ p["up"] @ p["down"], None

        return lax.scan(layer, x, params)[0].sum()

    params = {name: jnp.ones((6, 64, 64)) for name in ("up", "down")}
    specs = {"up": P(None, None, "model"), "down": P(None, "model")}
    plan = plan_of(abstract_mesh(pipe=2, model=4), loss_fn, params, jnp.ones((10, 64)), specs, 5)
    forward = [c for c in plan.collectives if c.phase == "forward" and c.shape]
    assert {(c.kind, c.axes, c.shape) for c in forward} == {("psum", ("model",), (2, 64))}
    assert [sum(c.runs[rank] for c in forward) for rank in (0, 1)] == [3 * 5, 3 * 5]
    assert forward[0].sent == 15 * (2 * 64 * 4) * 2 * 3 / 4
    line = loss_fn.__code__.co_firstlineno + 2
    assert all(f"test_plan.py:{line}," in c.where for c in forward)


@pytest.mark.parametrize("schedule", ["gpipe", "zb_h1"])
def test_hand_offs_count_as_often_as_they_run(schedule, monkeypatch):
    mesh = jp.make_mesh(pipe=2)
    step, (params, _, batch) = training(
        mesh, mlp_loss, mlp([8] * 3), regression(16), schedule=schedule
    )
    args = params, ADAM.init(params), batch
    hand_offs = [c for c in step.plan(*args).collectives if c.phase == "hand-off"]
    calls, ppermute = [], lax.ppermute

    def counted(x, *rest):
        jax.debug.callback(lambda: calls.append(None))
        return ppermute(x, *rest)

    monkeypatch.setattr(lax, "ppermute", counted)
    jax.block_until_ready(step(*args))
    jax.effects_barrier()
    assert sum(sum(c.runs) for c in hand_offs) == len(calls) > 0


def test_state_is_what_devices_hold():
    mesh, params, batch = jp.make_mesh(pipe=2), mlp([8, 16, 4]), regression(8, outputs=4)
    step, args = training(mesh, mlp_loss, params, batch)
    plan = step.plan(*args)
    held = helpers.bytes_per_device(step.place(params, ADAM.init(params), batch)[:2])
    assert [rank.state for rank in plan.ranks] == [held[device] for device in mesh.devices]
    layers = [4 * (8 * 16 + 16), 4 * (16 * 4 + 4)]
    assert [rank.gradients for rank in plan.ranks] == layers
    # No two weights are alike, so each rank has padding for the other's. Gradients share a buffer.
    assert plan.memory.state == 3 * sum(layers) + 4
    assert plan.memory.gradients == max(layers)


def test_stash_follows_the_schedule():
    gpipe, lean = four_layers("gpipe"), four_layers("1f1b")
    assert gpipe.loops[0].peak_activations == (4, 4)
    assert gpipe.ranks[0].stash >= 4 * (4 * 8 * 4)
    assert lean.ranks[0].stash < gpipe.ranks[0].stash
    for plan in gpipe, lean:
        assert max(rank.stash for rank in plan.ranks) <= plan.memory.stash


def test_idle_time_of_equal_chunks():
    plan = plan_of(abstract_mesh(pipe=4), scanned_loss, *stack(32), schedule="gpipe")
    [loop] = plan.loops
    assert (loop.schedule, loop.microbatches) == ("gpipe", 4)
    assert loop.efficiency == pytest.approx(4 / (4 + 3), rel=0.05)
    busy = [(1 - idle) * loop.duration for idle in loop.idle]
    assert busy == pytest.approx([4 * rank.cost for rank in plan.ranks])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("width", "length", "options"),
    [(32, 128, {"remat": True}), (256, 4, {"zero_axis": "data", "donate_argnums": (0, 1)})],
    ids=["activations", "weights"],
)
def test_memory_is_near_the_compilers(width, length, options):
    params, mesh = stacked(transformer(4, width)), jp.make_mesh(pipe=2, data=2)
    step, args = training(mesh, lm_loss, params, tokens(16, length), schedule="gpipe", **options)
    memory, compiled = step.plan(*args).memory, step.lower(*args).compile()
    arguments = compiled.memory_analysis().argument_size_in_bytes
    assert memory.arguments == pytest.approx(arguments, rel=0.01)
    assert memory.total == pytest.approx(total_bytes(compiled), rel=0.2)


def test_chunks_name_their_weights():
    ranks = four_layers("interleaved").ranks
    assert [[(c.index, c.weights) for c in rank.chunks] for rank in ranks] == [
        [(0, ("0/b", "0/w")), (2, ("2/b", "2/w"))],
        [(1, ("1/b", "1/w")), (3, ("3/b", "3/w"))],
    ]


@pytest.mark.parametrize(
    ("loss_fn", "layers"),
    [
        (scanned_loss, [(0, 1), (2, 3, 4, 5)]),
        (lambda p, x: scanned_loss(p, x, reverse=True), [(4, 5), (0, 1, 2, 3)]),
    ],
)
def test_chunks_name_their_layers_of_an_uneven_stack(loss_fn, layers):
    plan = plan_of(abstract_mesh(pipe=2), loss_fn, *stack(6), cut=[2, 4])
    assert [rank.chunks[0].layers for rank in plan.ranks] == [{"stack": each} for each in layers]
    assert {(t.weights, t.reason) for t in plan.moved} == {(("stack",), "dealt")}
    assert "dealt out" in str(plan)


def test_a_python_loop_over_a_stack_has_layers_too():
    def loss_fn(params, x):
        for i in range(4):
            x = jnp.tanh(x @ params["stack"][i])
        return x.sum()

    ranks = plan_of(abstract_mesh(pipe=2), loss_fn, *stack(4)).ranks
    assert [rank.chunks[0].layers for rank in ranks] == [{"stack": (0, 1)}, {"stack": (2, 3)}]


def test_an_even_stack_stays():
    assert not plan_of(abstract_mesh(pipe=2), scanned_loss, *stack(4)).moved


@pytest.mark.parametrize(("tied", "reason"), [(True, "tied"), (False, "split at rest")])
def test_gathered_embeddings_are_flagged(tied, reason):
    def loss_fn(params, tokens):
        x = params["embed"][tokens]
        for _ in range(3):
            x = jp.boundary(jnp.tanh(x))
        return jnp.tanh(x @ params["embed"].T if tied else x @ params["head"]).mean()

    params = {"embed": jnp.ones((4096, 64))} | ({} if tied else {"head": jnp.ones((64, 2))})
    [moved] = plan_of(abstract_mesh(pipe=4), loss_fn, params, tokens(4)).moved
    assert dataclasses.astuple(moved) == (("embed",), reason, ("pipe",), 3 * 2**20 // 4)


def test_fsdp_is_listed_but_not_flagged():
    step, args = fsdp()
    plan = step.plan(*args)
    [gathered] = plan.gathered
    assert (gathered.weights, gathered.axes) == (("stack",), ("data",))
    assert gathered.sent == sum(c.sent for c in plan.collectives if c.shape == (32, 128))
    assert "!" not in str(plan)


def test_a_primitive_without_a_rule_is_flagged():
    mystery = Primitive("mystery")
    mystery.def_abstract_eval(lambda x: x)
    step = jp.parallelize(abstract_mesh(data=2), in_specs=(P("data"),))(lambda x: mystery.bind(x))
    with pytest.warns(jp.JaxpipeWarning, match="mystery"):
        plan = step.plan(jnp.ones(4))
    assert re.search(r"mystery +test_plan.py:\d+", str(plan))
    assert plan.loops == ()


def test_several_loops(tmp_path):
    step, args = two_loops()
    plan = step.plan(*args)
    assert [loop.microbatches for loop in plan.loops] == [2, 4]
    assert [chunk.weights[-1] for chunk in plan.ranks[1].chunks] == ["teacher/1/w", "student/1/w"]
    first = [job for job in traced_jobs(plan, tmp_path) if job["tid"] == 1]
    assert [job["args"]["microbatch"] for job in first[:3]] == [0, 1, 0]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(first))


def traced_jobs(plan, folder):
    plan.save_timeline(folder / "step.json")
    events = json.loads((folder / "step.json").read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X"]


def test_the_timeline_has_every_job(tmp_path):
    plan = four_layers("1f1b")
    jobs = traced_jobs(plan, tmp_path)
    assert len({(job["name"], job["args"]["microbatch"]) for job in jobs}) == len(jobs) == 3 * 2 * 4
    plan.save_timeline(tmp_path / "step.svg")
    paths = ElementTree.parse(tmp_path / "step.svg").findall("{*}path[@fill]")
    assert [path.get("d").count("M") for path in paths[:3]] == [2 * 4] * 3


def test_refusals(tmp_path):
    plan = four_layers("gpipe")
    with pytest.raises(jp.JaxpipeError, match=r"no pass named 'cat'.*cut"):
        plan.program(after="cat")
    with pytest.raises(jp.JaxpipeError, match=r"\.svg"):
        plan.save_timeline(tmp_path / "step.png")
    with pytest.raises(jp.JaxpipeError, match="no pipelined loop"):
        plan_of(abstract_mesh(data=2), scanned_loss, *stack(2)).save_timeline(tmp_path / "a.svg")
    assert not list(tmp_path.iterdir())


def test_programs_and_plain_data():
    plan = four_layers("gpipe")
    assert "# backward, chunk 1" not in plan.program(after="cut")
    assert "# backward, chunk 1" in plan.program(after="differentiate")
    assert json.loads(json.dumps(plan.to_dict()))["ranks"][1]["stash"] == plan.ranks[1].stash
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.name = "other"


def test_a_large_plan_is_summarized():
    def loss_fn(params, x):
        for i, block in enumerate(params["blocks"]):
            x = (jp.boundary(x) if i else x) * jnp.stack(jax.tree.leaves(block)).sum(0)
        return x.sum()

    names = [f"a_weight_with_a_long_name_{i:x}x" for i in range(44)]
    params = {"blocks": [dict.fromkeys(names, jnp.ones(2)) for _ in range(16)]}
    step = jp.parallelize(abstract_mesh(pipe=16))(
        jp.microbatched(loss_fn, microbatches=2, reduce="sum")
    )
    lines = str(step.plan(params, jnp.ones((2, 2)))).splitlines()
    assert max(map(len, lines)) <= 100
    assert len(lines) < 60
    assert re.search(r"15 +blocks/15/\*", "\n".join(lines))


def test_paths_are_compact():
    layers = [f"layers/{i}/{name}" for i in (0, 1, 2, 5) for name in ("q", "Dense_0", "Dense_1")]
    assert compact(["embed", *layers]) == "embed, layers/{0-2,5}/{q,Dense_{0-1}}"
    assert compact(layers, depth=2) == "layers/{0-2,5}/*"
    assert compact(["w1", "w01"]) == "w01, w1"


def test_names_stay_text(tmp_path):
    hostile = "</text><script>&\"'\x1b[2J\x00\n\ud800"
    shown = r"""</text><script>&"'\x1b[2J\x00\n\ud800"""

    def loss_fn(params, batch):
        return mlp_loss(params[hostile], batch)

    def fn(params, batch):
        return jp.value_and_grad(loss_fn, microbatches=2)(params, batch)

    fn.__name__ = hostile[:-1]
    plan = jp.parallelize(abstract_mesh(pipe=2))(fn).plan({hostile: mlp([8] * 3)}, regression(4))
    assert f"{shown}/1/" in str(plan)
    assert str(plan).replace("\n", "").isprintable()

    title = shown.removesuffix(r"\ud800")
    plan.save_timeline(tmp_path / "a.svg")
    assert ElementTree.parse(tmp_path / "a.svg").find("{*}title").text.startswith(title)
    plan.save_timeline(tmp_path / "a.json")
    assert title in json.loads((tmp_path / "a.json").read_text())["traceEvents"][0]["args"]["name"]

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(plan._repr_html_())
    assert {"svg", "table"} <= set(tags)
    assert "script" not in tags
    assert f"{shown}/1/{{b,w}}" in texts


def test_sent_is_one_devices_total_where_ranks_run_different_code():
    def loss_fn(params, x):
        for i, layer in enumerate(params):
            x = jp.boundary(x) if i else x
            x = (jnp.tanh, jnp.sin)[i](x @ layer["up"]) @ layer["down"]
        return x.sum()

    params = [dict.fromkeys(("up", "down"), jnp.ones((64, 64)))] * 2
    specs = jp.rules({"up": P(None, "model"), "down": P("model")})
    plan = plan_of(abstract_mesh(pipe=2, model=2), loss_fn, params, jnp.ones((256, 64)), specs)
    # Each rank reduces one array of activations for each micro-batch: forward, or backward.
    assert plan.sent["model"] == pytest.approx(256 * 64 * 4, rel=0.01)
    assert "64.0 KiB over model" in " ".join(str(plan).split())


@pytest.mark.parametrize("scanned", [True, False])
def test_a_stack_along_the_second_axis_has_layers_too(scanned):
    def loss_fn(params, x):
        if scanned:
            return scanned_loss({"stack": jnp.moveaxis(params["stack"], 1, 0)}, x)
        for i in range(4):
            x = jnp.tanh(x @ params["stack"][:, i])
        return x.sum()

    params = {"stack": jax.ShapeDtypeStruct((128, 4, 128), "float32")}
    ranks = plan_of(abstract_mesh(pipe=2), loss_fn, params, jnp.ones((8, 128))).ranks
    assert [rank.chunks[0].layers for rank in ranks] == [{"stack": (0, 1)}, {"stack": (2, 3)}]


def test_axes_of_size_one_are_left_out_of_the_report():
    unused = [f"an_axis_that_is_not_used_{i}" for i in range(8)]
    axes, mesh = ("data", *unused), abstract_mesh(data=2, **dict.fromkeys(unused, 1))
    fn = jax.shard_map(lambda x: lax.psum(x, axes), mesh=mesh, in_specs=P(axes), out_specs=P())
    text = str(jp.parallelize(mesh)(fn).plan(jnp.ones(8)))
    assert "psum" in text and "not_used" not in text


def test_a_refused_list_of_counts_names_the_segments_at_the_ends():
    with pytest.raises(
        jp.JaxpipeError, match=r"has 6\..*embedding.*reads embed, and the last head"
    ):
        plan_of(abstract_mesh(pipe=2), lm_loss, transformer(4), tokens(4), cut=[2, 2])


def test_a_ragged_exchange_of_the_users_is_listed():
    mesh = jp.make_mesh(data=2).abstract_mesh

    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    def exchange(x, at):
        return jax.lax.ragged_all_to_all(x, x, at, at, at, at, axis_name="data")

    step = jp.parallelize(mesh, in_specs=P("data"), hardware="h100")(exchange)
    plan = step.plan(np.ones((8, 4), "float32"), np.ones(4, "int32"))
    assert [(x.kind, x.sent) for x in plan.collectives] == [("ragged_all_to_all", 4 * 4 * 4 / 2)]
