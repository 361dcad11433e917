"""The replay of compiled programs, against closed forms. The programs are written out as text."""

import numpy as np
import pytest

from checks import loop
from checks.replay import Hang, replay
from checks.replay.device import CONTENTION, HOST_READ_SECONDS
from checks.replay.kernels import EXPOSED, LAUNCH_SECONDS, MEMORY_BANDWIDTH, SUSTAINED_FLOPS
from checks.replay.links import HOP_SECONDS, LATENCY, NETWORK_BANDWIDTH, NVLINK_BANDWIDTH
from jaxpipe.compiled.hlo import Module

N = 8192
MATRIX, BYTES = f"bf16[{N},{N}]{{1,0}}", 2 * N * N
WAVE = 132 * 128 * 128
PRODUCT = LAUNCH_SECONDS + 2 * 32 * WAVE * N / SUSTAINED_FLOPS  # 4,096 tiles are 31.03 waves.
CONTRACTING = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
NODE = "replica_groups={{0,1,2,3,4,5,6,7},{8,9,10,11,12,13,14,15}}"
ACROSS = "source_target_pairs={{0,8},{8,0}}"
GATHER_IN_NODE = LATENCY["nvlink"] + 7 * (HOP_SECONDS["nvlink"] + BYTES / NVLINK_BANDWIDTH)
PERMUTE_ACROSS = LATENCY["network"] + BYTES / NETWORK_BANDWIDTH


def exactly(seconds):
    return pytest.approx(seconds, rel=1e-9, abs=1e-12)


def computation(name, *lines):
    """Its last line is its root. Each has a matrix %x, which takes no time to make."""
    body = [f"%x = {MATRIX} custom-call()", *lines[:-1], f"ROOT {lines[-1]}"]
    return f"{name} () -> () {{\n" + "".join(f"  {line}\n" for line in body) + "}\n"


def program(*lines, uses=()):
    return Module("".join(uses) + computation("ENTRY %main", *lines))


def product(name="y"):
    return f"%{name} = {MATRIX} dot(%x, %x), {CONTRACTING}"


def start(name, kind, attributes):
    return f"%{name} = ({MATRIX}, {MATRIX}) {kind}-start(%x), {attributes}"


def done(name, kind):
    return f"%{name}.done = {MATRIX} {kind}-done(%{name})"


def on_first_device(then, otherwise=("%nothing = () tuple()",)):
    """A program in which device 0 runs some lines, and the other devices others."""
    return program(
        "%id = u32[] partition-id()",
        "%zero = u32[] constant(0)",
        "%first = pred[] compare(%id, %zero), direction=EQ",
        "%if = () conditional(%first, %x, %x), true_computation=%then, false_computation=%else",
        uses=[computation("%then", *then), computation("%else", *otherwise)],
    )


@pytest.mark.parametrize(
    "call",
    [
        "%y = bf16[4096,2048]{1,0} dot(%a, %b), lhs_contracting_dims={0}, rhs_contracting_dims={1}",
        "%y = (bf16[4096,2048]{1,0}, s8[64]{0}) custom-call(%a, %b), "
        'custom_call_target="__cublas$gemm", backend_config={"lhs_contracting_dimensions":["0"]}',
    ],
    ids=["dot", "cuBLAS"],
)
def test_a_large_product_takes_its_operations_in_whole_waves(call):
    operands = "%a = bf16[8192,4096]{1,0} parameter(0)", "%b = bf16[2048,8192]{1,0} parameter(1)"
    step = replay(program(*operands, call), 1)
    assert step.seconds == exactly(LAUNCH_SECONDS + 2 * 4 * WAVE * 8192 / SUSTAINED_FLOPS)
    assert step.products == exactly(step.seconds)


def test_a_product_that_adds_to_float32_pays_for_the_further_bytes():
    call = (
        f"%y = (f32[{N},{N}]{{1,0}}, s8[64]{{0}}) custom-call(%x, %x, %sum), "
        'custom_call_target="__cublas$gemm", backend_config={"lhs_contracting_dimensions":["1"]}'
    )
    step = replay(program(f"%sum = f32[{N},{N}]{{1,0}} parameter(0)", call), 1)
    assert step.seconds == exactly(PRODUCT + EXPOSED * 6 * N * N / MEMORY_BANDWIDTH)


def test_a_product_with_a_vector_takes_its_bytes():
    vector = f"%v = f32[{N}]{{0}} parameter(0)"
    step = replay(program(vector, f"%y = f32[{N}]{{0}} dot(%x, %v), {CONTRACTING}"), 1)
    assert step.seconds == exactly(LAUNCH_SECONDS + (BYTES + 2 * 4 * N) / MEMORY_BANDWIDTH)


def test_adding_to_one_layer_of_a_stack_moves_three_layers():
    stack, layer = f"f32[32,{N}]{{1,0}}", f"f32[1,{N}]{{1,0}}"
    fused = computation(
        "%fused",
        f"%stack = {stack} parameter(0)",
        f"%term = {layer} parameter(1)",
        "%i = s32[] constant(0)",
        f"%old = {layer} dynamic-slice(%stack, %i, %i)",
        f"%new = {layer} add(%old, %term)",
        f"%updated = {stack} dynamic-update-slice(%stack, %new, %i, %i)",
    )
    lines = f"%a = {stack} parameter(0)", f"%b = {layer} parameter(1)"
    step = replay(program(*lines, f"%y = {stack} fusion(%a, %b), calls=%fused", uses=[fused]), 1)
    assert step.other_kernels == exactly(LAUNCH_SECONDS + 3 * 4 * N / MEMORY_BANDWIDTH)


@pytest.mark.parametrize(
    ("kind", "groups", "link", "seconds_a_byte", "near", "far"),
    [
        ("all-gather", "[4,8]<=[32]", "nvlink", 7 / NVLINK_BANDWIDTH, 7, 0),
        ("reduce-scatter", "[4,8]<=[32]", "nvlink", 7 / 8 / NVLINK_BANDWIDTH, 7, 0),
        ("all-reduce", "[4,8]<=[32]", "nvlink", 2 * 7 / 8 / NVLINK_BANDWIDTH, 14, 0),
        ("all-to-all", "[4,8]<=[32]", "nvlink", 7 / 8 / NVLINK_BANDWIDTH, 7, 0),
        # One device of each node, then all eight, whose links a ring shares and an exchange can't.
        ("all-reduce", "[8,4]<=[4,8]T(1,0)", "network", 2 * 3 / 4 / 1e9, 0, 4),
        ("all-reduce", "{}", "network", 2 * 31 / 32 / 8e9, 14, 4),
        ("all-gather", "{}", "network", 31 / 8e9, 28, 3),
        ("all-to-all", "{}", "network", 24 / 32 / 1e9, 28, 3),
    ],
)
def test_a_collective_takes_what_one_device_sends(kind, groups, link, seconds_a_byte, near, far):
    module = program(f"%y = {MATRIX} {kind}(%x), replica_groups={groups}")
    step = replay(module, 32, network_bandwidth=1e9)
    hops = near * HOP_SECONDS["nvlink"] + far * HOP_SECONDS["network"]
    assert step.seconds == step.waits == exactly(LATENCY[link] + hops + BYTES * seconds_a_byte)


@pytest.mark.parametrize("products", [0, 1, 3])
def test_a_collective_beside_kernels_costs_the_longer_and_their_contention(products):
    work = [product(f"y{i}") for i in range(products)]
    module = program(start("a", "all-gather", NODE), *work, done("a", "all-gather"))
    shorter, longer = sorted([products * PRODUCT, GATHER_IN_NODE])
    assert PRODUCT < GATHER_IN_NODE < 3 * PRODUCT
    assert replay(module, 16).seconds == exactly(longer + CONTENTION * shorter)


def test_a_start_that_is_marked_synchronous_overlaps_nothing():
    gather = start("a", "all-gather", NODE + ', backend_config={"is_sync":true}')
    module = program(gather, product(), done("a", "all-gather"))
    assert replay(module, 16).seconds == exactly(GATHER_IN_NODE + PRODUCT)


OWN_STREAM = ', frontend_attributes={_xla_stream_annotation="1"}'


@pytest.mark.parametrize(
    ("stream", "pairs", "until_second_ends"),
    [
        ("", ACROSS, PERMUTE_ACROSS + GATHER_IN_NODE),
        (OWN_STREAM, ACROSS, GATHER_IN_NODE),
        (
            OWN_STREAM,
            "source_target_pairs={{0,1}}",
            LATENCY["nvlink"] + BYTES / NVLINK_BANDWIDTH + GATHER_IN_NODE,
        ),
    ],
    ids=["one stream", "two streams", "two streams on one link"],
)
def test_collectives_queue_on_a_stream_and_on_a_link(stream, pairs, until_second_ends):
    first = start("a", "collective-permute", pairs + stream)
    module = program(first, start("b", "all-gather", NODE), done("b", "all-gather"))
    assert replay(module, 16).seconds == exactly(until_second_ends)


@pytest.mark.parametrize("shared", [0, 1])
def test_communicators_that_share_resources_take_turns(shared, monkeypatch):
    monkeypatch.setenv("NCCL_COMM_SPLIT_SHARE_RESOURCES", str(shared))
    across = "replica_groups=[8,2]<=[2,8]T(1,0)"
    far, near = start("a", "all-gather", across + OWN_STREAM), start("b", "all-gather", NODE)
    alone = replay(program(far, done("a", "all-gather")), 16).seconds
    both = replay(program(far, near, done("b", "all-gather")), 16).seconds
    assert both == exactly(shared * alone + GATHER_IN_NODE)


def pipeline(ranks, microbatches, tick):
    """Rank r has a job in the ticks from r to r + microbatches, under a guard as on a GPU.

    A rank is a node. `tick` has the lines of a tick, among them `GUARD`.
    """
    ticks = microbatches + ranks - 1
    table = np.array([[r <= t < r + microbatches for r in range(ranks)] for t in range(ticks)])
    entries = str(table.tolist()).lower().replace("[", "{").replace("]", "}")
    due = "%state = (pred[]) parameter(0)", "%due = pred[] get-tuple-element(%state), index=0"
    job = computation(
        "%job",
        product() + ', metadata={op_name="forward_chunk_1"}',
        "%again = pred[] constant(false)",
        "%next = (pred[]) tuple(%again)",
    )
    body = computation(
        "%tick",
        "%state = (s32[]) parameter(0)",
        "%t = s32[] get-tuple-element(%state), index=0",
        "%id = u32[] partition-id()",
        "%eight = u32[] constant(8)",
        "%rank = u32[] divide(%id, %eight)",
        f"%table = pred[{ticks},{ranks}]{{1,0}} constant({entries})",
        "%entry = pred[1,1]{1,0} dynamic-slice(%table, %t, %rank)",
        "%due = pred[] bitcast(%entry)",
        "%guarded = (pred[]) tuple(%due)",
        *tick,
        "%one = s32[] constant(1)",
        "%later = s32[] add(%t, %one)",
        "%next = (s32[]) tuple(%later)",
    )
    return program(
        "%zero = s32[] constant(0)",
        "%first = (s32[]) tuple(%zero)",
        "%loop = (s32[]) while(%first), condition=%counted, body=%tick, "
        f'backend_config={{"known_trip_count":{{"n":"{ticks}"}}}}',
        uses=[job, computation("%is_due", *due), body],
    )


GUARD = "%guard = (pred[]) while(%guarded), condition=%is_due, body=%job"
HAND_OFF = ', metadata={op_name="hand_off"}'


@pytest.mark.parametrize(("ranks", "microbatches"), [(2, 1), (2, 6), (4, 4), (8, 3)])
def test_a_pipeline_takes_its_microbatches_and_its_bubble(ranks, microbatches):
    pairs = ",".join(f"{{{8 * r},{8 * r + 8}}}" for r in range(ranks - 1))
    send = f"%sent = {MATRIX} collective-permute(%x), source_target_pairs={{{pairs}}}"
    step = replay(pipeline(ranks, microbatches, [GUARD, send]), 8 * ranks, ranks)
    tick = 2 * HOST_READ_SECONDS + PRODUCT + PERMUTE_ACROSS
    assert step.seconds == exactly((microbatches + ranks - 1) * tick)
    assert step.products == exactly(microbatches * PRODUCT)


def test_a_guard_costs_one_read_if_its_job_is_skipped_and_two_if_it_runs():
    step = replay(pipeline(4, 5, [GUARD]), 32, 4)
    assert step.seconds == exactly(5 * (PRODUCT + 2 * HOST_READ_SECONDS) + 3 * HOST_READ_SECONDS)


def test_only_the_device_that_takes_a_branch_pays_for_it():
    step = replay(on_first_device([product()]), 16, 2)
    assert step.seconds == exactly(HOST_READ_SECONDS + PRODUCT)
    assert step.products == exactly(PRODUCT / 2)


@pytest.mark.parametrize(("index", "products"), [(0, 1), (1, 2), (2, 3), (7, 3), (-2, 3)])
def test_a_switch_takes_its_last_branch_for_an_index_out_of_range(index, products):
    branches = [computation(f"%b{n}", *map(product, "abc"[:n])) for n in (1, 2, 3)]
    switch = "%y = () conditional(%i, %x, %x, %x), branch_computations={%b1, %b2, %b3}"
    step = replay(program(f"%i = s32[] constant({index})", switch, uses=branches), 1)
    assert step.products == exactly(products * PRODUCT)


def test_a_table_is_read_through_a_fusion_and_a_change_of_layout():
    # In memory, the table is 1 4 2 5 3 6. So the loop has 4 trips, and would have 2 by rows.
    fused = computation(
        "%fused",
        "%i = s32[] parameter(0)",
        "%table = s32[2,3]{0,1} constant({ { 1, 2, 3 }, { 4, 5, 6 } })",
        "%flat = s32[6]{0} bitcast(%table)",
        "%entry = s32[1]{0} slice(%flat), slice={[1:2]}",
        "%trips = s32[] reshape(%entry)",
        "%again = pred[] compare(%i, %trips), direction=LT",
    )
    counter = "%i = s32[] parameter(0)"
    condition = computation("%condition", counter, "%again = pred[] fusion(%i), calls=%fused")
    count = "%one = s32[] constant(1)", "%next = s32[] add(%i, %one)"
    uses = [fused, condition, computation("%body", counter, product(), *count)]
    lines = "%zero = s32[] constant(0)", "%n = s32[] while(%zero), condition=%condition, body=%body"
    assert replay(program(*lines, uses=uses), 1).products == exactly(4 * PRODUCT)


def test_a_collective_under_a_guard_is_safe_within_a_rank():
    step = replay(on_first_device([f"%y = {MATRIX} all-gather(%x), {NODE}"]), 16, 2)
    assert step.seconds == exactly(HOST_READ_SECONDS + GATHER_IN_NODE)


@pytest.mark.parametrize(
    "call", [f"collective-permute(%x), {ACROSS}", "all-reduce(%x), replica_groups={}"]
)
def test_a_collective_between_ranks_hangs_under_a_guard(call):
    with pytest.raises(Hang, match="device 0 waits for stuck"):
        replay(on_first_device([f"%stuck = {MATRIX} {call}"]), 16, 2)


def test_two_collectives_that_the_ranks_start_in_opposite_orders_hang():
    def calls(*names):
        return [f"%call.{name} = () call(), to_apply=%{name}" for name in names]

    def module(first, second):
        both = on_first_device(calls(*first), calls(*second))
        for name in "ab":
            lines = start(name, "all-reduce", "replica_groups={}"), done(name, "all-reduce")
            both.computations |= Module(computation(f"%{name}", *lines)).computations
        return both

    one = LATENCY["network"] + 2 * 15 / 16 * BYTES / min(8 * NETWORK_BANDWIDTH, NVLINK_BANDWIDTH)
    one += 14 * HOP_SECONDS["nvlink"] + 2 * HOP_SECONDS["network"]
    assert replay(module("ab", "ab"), 16, 2).seconds == exactly(HOST_READ_SECONDS + 2 * one)
    with pytest.raises(Hang, match="device 0 waits for a, device 8 waits for b"):
        replay(module("ab", "ba"), 16, 2)


@pytest.mark.parametrize(
    "line",
    [
        "%odd = () conditional(%data, %x, %x), true_computation=%job, false_computation=%job",
        f"%odd = {MATRIX} collective-broadcast(%x), replica_groups={{}}",
        f"%odd = ({MATRIX}) unknown-start(%x)",
    ],
    ids=["a branch on data", "a collective without a model", "an unknown asynchronous op"],
)
def test_what_the_replay_cannot_time_is_refused(line):
    module = program("%data = pred[] parameter(0)", line, uses=[computation("%job", product())])
    with pytest.raises(NotImplementedError, match="odd"):
        replay(module, 8)


SEND = start("a", "collective-permute", ACROSS + HAND_OFF)
ARRIVE = done("a", "collective-permute")


@pytest.mark.parametrize(
    ("tick", "spanning", "is_beside_job"),
    [
        ([SEND, GUARD, ARRIVE], (), True),
        ([SEND, GUARD, ARRIVE], (1,), False),
        ([SEND, ARRIVE, GUARD], (), False),
        ([SEND + ', backend_config={"is_sync":true}', GUARD, ARRIVE], (), False),
    ],
    ids=["around a job", "around a spanning job", "before the job", "synchronous"],
)
def test_a_hand_off_overlaps_only_a_job_between_its_start_and_its_end(
    tick, spanning, is_beside_job
):
    module = pipeline(2, 2, tick)
    [hand_off] = loop.hand_offs(module, loop.find_loop(module), spanning)
    assert hand_off.beside_job == is_beside_job


@pytest.mark.parametrize(("stream", "delays_job"), [("", True), (OWN_STREAM, False)])
def test_a_hand_off_delays_a_job_whose_collective_has_its_stream(stream, delays_job):
    module = pipeline(2, 2, [SEND + stream, GUARD, ARRIVE])
    gather = Module(computation("%more", start("b", "all-gather", NODE))).root("more")
    module.computations["job"].insert(1, gather)
    [hand_off] = loop.hand_offs(module, loop.find_loop(module))
    assert hand_off.delays_job == delays_job
