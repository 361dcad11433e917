"""On GPUs, FSDP's gathers and reduce-scatters travel beside the neighbouring layers."""

from functools import partial

import jax
import pytest
from helpers import block, check_training, lm_loss, stacked, tokens, transformer
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from jaxpipe.compiled.options import options_for
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Layer
from jaxpipe.ir.rewrite import ancestors
from jaxpipe.target.platform import Platform

PRODUCTS = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
FSDP = {"in_specs": (None, None, P("data")), "fsdp_axis": "data", "fsdp_gather": "job"}


def train(grad):
    def step(params, state, batch):
        loss, grads = grad(params, batch)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads), state, loss

    return step


PLAIN = train(jax.value_and_grad(lm_loss))
TRACED = train(jp.value_and_grad(lm_loss, microbatches=2))
CHECKPOINTED = train(jax.value_and_grad(partial(lm_loss, layer=jax.checkpoint(block))))

CASES = {
    "no loop": (1, PLAIN, stacked(transformer(4)), {"remat": PRODUCTS}),
    "gathered once": (1, PLAIN, stacked(transformer(3)), {"fsdp_gather": "step"}),
    "listed": (1, PLAIN, transformer(4, tied=True), {"microbatches": 1}),
    "traced": (1, TRACED, stacked(transformer(4)), {"remat": True}),
    "checkpoints": (1, CHECKPOINTED, transformer(4), {"microbatches": 2}),
    "too few to roll": (1, TRACED, transformer(2), {"chunks": 2, "remat": True}),
    "pipeline": (2, TRACED, stacked(transformer(6)), {"remat": PRODUCTS}),
    "split backward": (2, PLAIN, transformer(6), {"microbatches": 2, "schedule": "zb_h1"}),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", CASES)
def test_results_are_those_of_one_device(name, emit_for):
    emit_for("gpu")
    ranks, fn, params, options = CASES[name]
    mesh, state = jp.make_mesh(pipe=ranks, data=2), (params, ())
    check_training(fn, mesh, state, tokens(8), steps=2, **FSDP | options)


def test_prefetches_have_their_own_stream_beside_tensor_parallelism(emit_for):
    emit_for("gpu")
    specs = jp.rules({"up$": P(None, None, "model"), "down$": P(None, "model")}), None, P("data")
    params, mesh = stacked(transformer(3)), jp.make_mesh(data=2, model=2)
    state, options = (params, ()), FSDP | {"in_specs": specs}
    step, _ = check_training(PLAIN, mesh, state, tokens(8), steps=1, **options)
    lines = step.lower(*state, tokens(8)).as_text().splitlines()
    marked = [line for line in lines if "_xla_stream_annotation" in line]
    assert marked and not any("stablehlo.add" in line for line in marked)


def plan_of(layers, listed=False, rows=8, length=4, **options):
    def weights():
        params = transformer(layers, width=256)
        return params if listed else stacked(params)

    params = jax.eval_shape(weights)
    options = FSDP | {"hardware": "h100", "remat": True, "donate_argnums": 0} | options
    step = jp.parallelize(AbstractMesh((8,), ("data",)), **options)(PLAIN)
    return step.plan(params, (), tokens(rows, length))


@pytest.mark.parametrize("microbatches", [None, 1])
@pytest.mark.parametrize("listed", [False, True])
def test_each_collective_is_free_to_run_beside_one_layer_and_no_other(listed, microbatches):
    program = plan_of(6, listed, microbatches=microbatches)._passes["lower"]
    ops = (program.find(Loop)[0].body if microbatches else program).ops
    layers = [op for op in ops if isinstance(op, Layer) and op.is_expensive]
    assert len(layers) == 12
    before = {op: set(ancestors(ops, (), also=[op])) for op in ops}

    def beside(kind):
        """For each large collective, the layers that it neither waits for nor holds up."""
        for op in ops:
            if op.name == kind and max(x.size for x in (*op.inputs, *op.outputs)) >= 256 * 256:
                free = (op not in before[x] and x not in before[op] for x in layers)
                yield tuple(i for i, is_free in enumerate(free) if is_free)

    # The first layer's gathers and the last one's scatters have only the embedding beside them.
    assert set(beside("all_gather")) == {(), *((i,) for i in (0, 1, 2, 3, 4, 6, 7, 8, 9, 10))}
    assert set(beside("psum_scatter")) == {(), *((i,) for i in range(7, 12))}


def test_xla_may_merge_a_layers_gathers():
    def threshold(plan):
        given = options_for(Platform.named("gpu"), {}, plan._passes["lower"])
        return given.get("xla_gpu_all_gather_combine_threshold_bytes")

    layer = sum(x.nbytes for x in jax.tree.leaves(transformer(1, width=256)["layers"]))
    assert layer <= threshold(plan_of(6)) <= 2 * layer
    assert threshold(plan_of(6, fsdp_axis=None)) is None


def test_whole_weights_and_gradients_take_no_more_room_in_a_deeper_model():
    def beside_state(layers):
        memory = plan_of(layers).memory
        return memory.total - 2.1 * memory.state  # The parts of the weights and the gradients.

    assert beside_state(32) < 1.1 * beside_state(8)


@pytest.mark.parametrize(("microbatches", "faster"), [(1, "job"), (64, "step")])
def test_auto_gathers_in_the_loop_if_that_is_faster(microbatches, faster):
    def plan(gather):
        return plan_of(8, rows=512, length=512, microbatches=microbatches, fsdp_gather=gather)

    plans = {gather: plan(gather) for gather in ("job", "step")}
    assert min(plans, key=lambda gather: plans[gather].seconds) == faster
    assert plan("auto").sent == plans[faster].sent


def test_a_layer_that_runs_again_gathers_its_weights_only_once_more():
    def gathered(remat):
        return sum(x.sent for x in plan_of(8, remat=remat).collectives if x.kind == "all_gather")

    assert gathered(True) <= 1.01 * gathered(False)
