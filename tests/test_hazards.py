"""The check of a compiled program, on programs that must be caught and on their safe twins.

They are compiled for CPUs, and never run. `make check-gpu` has some from the GPU's compiler.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_gradient, normal
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from checks import hazards as hazardous
from jaxpipe.compiled import communicators, guards, options
from jaxpipe.compiled.check import read
from jaxpipe.compiled.hlo import Module
from jaxpipe.target import nccl
from jaxpipe.target.platform import Platform


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(communicators, "_COMPILED", {})


@pytest.mark.parametrize("name", hazardous.PROGRAMS)
def test_hazards_are_found_and_nothing_else(name):
    assert hazardous.is_caught(name, jax.devices()) == hazardous.PROGRAMS[name].hangs


def test_the_pipe_axis_may_come_last():
    for name in "a permute under a rank's guard", "a guard by the sum of the data shards' parts":
        caught = hazardous.is_caught(name, jax.devices(), axes=("data", "pipe"))
        assert caught == hazardous.PROGRAMS[name].hangs


def module_with(line, guarded=True):
    """A program for two ranks of two devices, in which `line` may be under a rank's guard."""
    return f"""
%job (x: f32[8]) -> f32[8] {{
  %x = f32[8]{{0:T(128)}} parameter(0)
  ROOT %y = f32[8]{{0:T(128)S(1)}} {line}
}}

%skip (z: f32[8]) -> f32[8] {{
  ROOT %z = f32[8]{{0}} parameter(0)
}}

ENTRY %main (all: (s32[], f32[8])) -> f32[8] {{
  %all = (s32[], /*index=1*/f32[8]{{0}}) parameter(0)
  %table = s32[] get-tuple-element(%all), index=0
  %a = f32[8]{{0}} get-tuple-element(%all), index=1
  %id = u32[] partition-id()
  %two = u32[] constant(2)
  %own = u32[] {"divide" if guarded else "remainder"}(%id, %two)
  %due = s32[] add(%own, %table)
  ROOT %b = f32[8]{{0}} conditional(%due, %a, %a), branch_computations={{%skip, %job}}
}}
"""


@pytest.mark.parametrize(("barrier", "count"), [("GLOBAL", 1), ("CUSTOM", 0)])
def test_a_tpus_global_barrier(barrier, count):
    config = f'backend_config={{"barrier_config":{{"barrier_type":"{barrier}"}}}}'
    line = f"all-to-all(%x), replica_groups={{{{0,1}},{{2,3}}}}, {config}"
    ranks = np.arange(4).reshape(2, 2)
    assert len(guards.hazards(Module(module_with(line)), ranks, [True])) == count
    assert not guards.hazards(Module(module_with(line, guarded=False)), ranks, [True])


@pytest.mark.parametrize(
    ("collective", "taken", "count"),
    [
        ("all-reduce(%both)", "0:1", 0),
        ("all-reduce(%both)", "2:3", 0),
        ("all-reduce(%both)", "1:2", 1),
        ("all-reduce(%both)", "0:2", 1),
        ("all-reduce(%both)", "1:3:2", 1),
        ("all-gather(%both), dimensions={0}", "2:3", 0),
        ("all-gather(%both), dimensions={1}", "4:5", 1),
        ("all-to-all(%both), dimensions={1}", "0:1", 1),
    ],
)
def test_a_flag_that_travels_beside_one_that_differs(collective, taken, count):
    """Of three columns that share a collective within each rank, only the middle one differs."""
    text = module_with("all-reduce(%x), replica_groups={{0,2},{1,3}}")
    width = 6 if collective == "all-gather(%both), dimensions={1}" else 3
    lines = f"""
  %same = s32[1,1]{{1,0}} bitcast(%table)
  %other = s32[1,1]{{1,0}} bitcast(%own)
  %both = s32[1,3]{{1,0}} concatenate(%same, %other, %same), dimensions={{1}}
  %moved = s32[1,{width}]{{1,0}} {collective}, replica_groups={{{{0,1}},{{2,3}}}}
  %flat = s32[{width}]{{0}} bitcast(%moved)
  %part = s32[1]{{0}} slice(%flat), slice={{[{taken}]}}
  %due = s32[] bitcast(%part)"""
    module = Module(text.replace("\n  %due = s32[] add(%own, %table)", lines))
    assert len(guards.hazards(module, np.arange(4).reshape(2, 2), [False])) == count


def test_an_attribute_with_line_breaks():
    """Pallas writes a kernel's metadata so."""
    metadata = 'frontend_attributes={kernel_metadata={\n"a":{\n"b":"c"\n}\n}}'
    line = f'custom-call(%x), {metadata}, backend_config={{"barrier_type":"GLOBAL"}}'
    module = read("step", module_with(line))
    assert guards.hazards(module, np.arange(4).reshape(2, 2), [True]) == [module.root("job")]
    with pytest.raises(jp.JaxpipeError, match="can't read %job"):
        read("step", module_with(line).replace("ROOT %y", "%y"))


@pytest.mark.parametrize(
    "line",
    [
        "collective-reduce(%x), replica_groups={{0,1},{2,3}}",
        "all-shuffle-start(%x)",
        'custom-call(%x), custom_call_target="new", replica_groups={{0,1},{2,3}}',
        "send(%x), channel_id=1",
        "no instruction at all",
    ],
)
def test_what_is_unknown_fails(line):
    with pytest.raises(jp.JaxpipeError, match="step can't be checked"):
        read("step", module_with(line, guarded=False))
    read("step", module_with("send(%x), channel_id=1, is_host_transfer=true"))


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{}", [(0, 1, 2, 3, 4, 5, 6, 7)]),
        ("{{3,2,1,0},{4,5,6,7}}", [(3, 2, 1, 0), (4, 5, 6, 7)]),
        ("[4,2]<=[2,4]T(1,0)", [(0, 4), (1, 5), (2, 6), (3, 7)]),
        ("mesh['a'=2,'b'=4] {'b','a'}", [(0, 4, 1, 5, 2, 6, 3, 7)]),
        ("mesh['a'=2,'b'=4] {'b':(1)2}", [(0, 2), (1, 3), (4, 6), (5, 7)]),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'a'}", [(0, 1, 2, 3), (4, 5, 6, 7)]),
    ],
)
def test_groups_in_each_notation(text, groups):
    module = Module(module_with(f"all-gather(%x), replica_groups={text}, dimensions={{0}}"))
    assert module.root("job").groups(8) == groups


def summing(mesh, *groupings):
    """A step with a user's all-reduce over each of `groupings`."""

    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    def step(x):
        for groups in groupings:
            x = jnp.sin(lax.all_gather(x, "data", axis_index_groups=groups)[0])
        return x

    return jp.parallelize(mesh, in_specs=P("data"), donate_argnums=0)(step)


PAIRS = [[0, 1], [2, 3], [4, 5], [6, 7]]
CLASHING = [[0, 1], [2, 3], [4, 5], [7, 6]], [[0, 1], [2, 3], [4, 6], [5, 7]]


@pytest.mark.parametrize("groups", CLASHING)
def test_groups_that_clash_are_refused_before_anything_is_donated(groups, emit_for):
    emit_for("gpu")
    mesh = jp.make_mesh(data=8)
    x = jax.device_put(normal(0, 8), jax.NamedSharding(mesh, P("data")))
    with pytest.raises(jp.JaxpipeError, match=r"would hang on GPUs.* \(0, 1\) come with"):
        summing(mesh, PAIRS, groups)(x)
    x = summing(mesh, groups)(x)  # The refused step has left nothing behind.
    with pytest.raises(jp.JaxpipeError, match="would hang on GPUs"):
        summing(mesh, PAIRS)(x)
    assert not x.is_deleted()


def test_meshes_of_other_sizes_and_orders(emit_for):
    emit_for("gpu")

    def compile_on(ids):
        mesh = Mesh(np.array(jax.devices())[ids], ("data", "model"))
        step = jp.parallelize(mesh, in_specs=P("data", "model"))(lambda x: x.sum(1))
        step.lower(normal(0, 8, 8)).compile()

    for ids in PAIRS, PAIRS[:2], PAIRS[1:3], [[0, 1]], [[0, 1, 2, 3], [4, 5, 6, 7]]:
        compile_on(np.array(ids))
    with pytest.raises(jp.JaxpipeError, match="keep the devices in one order"):
        compile_on(np.array(CLASHING[0]))


def windowed(params, x):
    for w in params:
        padded = jnp.pad(x, ((0, 0), (2, 1), (0, 0)))
        x = jnp.tanh((padded[:, 3:] + padded[:, :-3]) @ w)
    return jnp.mean(x**2)


def test_halos_under_a_guard_use_groups_that_any_later_step_can_share(emit_for):
    emit_for("gpu")
    params, x = [normal(i, 4, 4, scale=0.4) for i in range(4)], normal(4, 4, 32, 4)
    for sizes in {"pipe": 2, "seq": 4}, {"pipe": 4, "seq": 2}:
        check_gradient(windowed, jp.make_mesh(**sizes), params, x, in_specs=(P(), P(None, "seq")))
    for grouping in communicators._COMPILED:  # All groups are one group, moved.
        assert len({tuple(np.subtract(group, min(group))) for group in grouping}) == 1
    assert len(communicators._COMPILED) > 2


@pytest.fixture
def miscompiles(monkeypatch, emit_for):
    """Makes the compiler seem to put a permute in place of some collectives, as a TPU's can."""
    emit_for("tpu")
    as_text = jax.stages.Compiled.as_text

    def replacing(kind):
        permute = " collective-permute(\\1), source_target_pairs={{0,1}}, "
        pattern = rf" (?:{kind})\((.*?)\), "
        monkeypatch.setattr(
            jax.stages.Compiled, "as_text", lambda self: re.sub(pattern, permute, as_text(self))
        )

    return replacing


def scattering(mesh, groups):
    @jax.shard_map(
        mesh=mesh, in_specs=P(None, "model"), out_specs=P(None, "model"), check_vma=False
    )
    def mix(x):
        whole = lax.all_gather(x, "model", axis=1, tiled=True, axis_index_groups=groups)
        whole = jnp.sin(whole * x.sum(1, keepdims=True))
        part = lax.psum_scatter(
            whole, "model", scatter_dimension=1, tiled=True, axis_index_groups=groups
        )
        return jnp.tanh(part)

    return lambda params, x: jnp.mean(mix(mix(x @ params[0]) @ params[1]) ** 2)


@pytest.mark.parametrize("groups", [None, [[2, 0], [3, 1]]])
def test_a_reduce_scatter_that_gets_a_permute_is_compiled_in_another_form(groups, miscompiles):
    miscompiles("reduce-scatter")
    mesh = jp.make_mesh(pipe=2, model=4)
    params, x = [normal(0, 8, 8, scale=0.3), normal(1, 8, 8, scale=0.3)], normal(2, 4, 8)
    loss, specs = scattering(mesh, groups), (P(None, "model"), P())
    step = jp.parallelize(mesh, in_specs=specs)(jp.value_and_grad(loss, microbatches=2))
    lowered = step.lower(params, x)
    assert "reduce_scatter" in lowered.as_text()
    assert (
        " reduce-scatter("
        not in lowered.compile().runtime_executable().hlo_modules()[0].to_string()
    )
    check_gradient(loss, mesh, params, x, in_specs=specs)


def test_a_step_with_no_safe_form_is_refused(miscompiles):
    miscompiles("all-gather")
    mesh = jp.make_mesh(pipe=2, model=4)
    step = jp.parallelize(mesh)(jp.value_and_grad(scattering(mesh, None), microbatches=2))
    with pytest.raises(jp.JaxpipeError, match=r"could hang.*collective-permute \(.*_chunk_"):
        step([normal(0, 8, 8)] * 2, normal(2, 4, 8))


LIMIT = "xla_gpu_experimental_parallel_collective_overlap_limit"
HIDING, DISABLED = "xla_gpu_enable_latency_hiding_scheduler", "xla_disable_hlo_passes"
MATMULS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
OWN = {HIDING: True, DISABLED: "rematerialization", LIMIT: 64, **MATMULS}


@pytest.mark.parametrize(
    ("flags", "given", "want"),
    [
        ("", {}, OWN),
        ("", {LIMIT: 2}, OWN | {LIMIT: 2}),
        (f"--{HIDING}=false", {}, {DISABLED: "rematerialization", LIMIT: 64, **MATMULS}),
        ("", {DISABLED: "cse"}, OWN | {DISABLED: "cse,rematerialization"}),
        (f"--{DISABLED}=cse,dce", {}, OWN | {DISABLED: "cse,dce,rematerialization"}),
        ("", {DISABLED: ""}, OWN | {DISABLED: ""}),
    ],
)
def test_the_users_options_go_on_top_of_the_steps(flags, given, want, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert options.options_for(Platform.named("gpu"), given) == want
    assert options.options_for(Platform.named("tpu"), given) == given


def test_an_option_that_this_xla_lacks_is_left_out(monkeypatch):
    monkeypatch.setitem(options._FOR_GPUS, "xla_gpu_long_gone", True)
    assert options.options_for(Platform.named("gpu"), {}) == OWN


@pytest.mark.parametrize(
    ("value", "backend", "holds"),
    [
        (None, None, True),
        (None, "cpu", True),
        (None, "gpu", False),
        ("1", "gpu", True),
        ("0", None, False),
    ],
)
def test_nccls_variable_is_set_if_that_is_early_enough(value, backend, holds, monkeypatch):
    environment = {} if value is None else {nccl.VARIABLE: value}
    monkeypatch.setattr(nccl.os, "environ", environment)
    if backend:
        monkeypatch.setitem(nccl.sys.modules, "jax_plugins.xla_cuda13", nccl)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert nccl.order_launches() == holds
    assert environment == {nccl.VARIABLE: value or "1", "NCCL_COMM_SPLIT_SHARE_RESOURCES": "0"}


def test_without_that_variable_one_collective_runs_at_a_time(monkeypatch, emit_for):
    emit_for("gpu")
    fn, args = jp.value_and_grad(windowed, microbatches=4), ([np.eye(4)] * 2, normal(0, 4, 8, 4))

    def lowered():
        return jp.parallelize(jp.make_mesh(pipe=2), schedule="eager_1f1b")(fn).lower(*args)

    assert "_xla_stream_annotation" in lowered().as_text()
    monkeypatch.setattr(nccl, "ORDERS_LAUNCHES", False)
    assert "_xla_stream_annotation" not in lowered().as_text()
    assert LIMIT not in options.options_for(Platform.named("gpu"), {})
    with pytest.warns(jp.JaxpipeWarning, match=nccl.VARIABLE):
        lowered().compile()
