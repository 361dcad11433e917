"""Every sharding rule, run on a mesh, against its op on one device."""

import functools
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device_parts import assemble, distribute, on_devices
from jax import lax
from rule_cases import FAMILIES, HAS_NEWER, NEWER, Draw, key_data, lookup

from jaxpipe.ir.evaluate import run_op
from jaxpipe.ir.jaxprs import trace
from jaxpipe.ir.layout import ways
from jaxpipe.ir.program import Op, Value
from jaxpipe.sharding.rule import Rule, Shard, operand_layout, result_layout
from jaxpipe.sharding.rules import RULES, rule_for
from jaxpipe.sharding.rules.random import flat_position

SIZES = {"a": 2, "b": 2, "c": 2}
BUILT_IN = set(RULES)
SEED = 0

TRIED_ELSEWHERE = {
    "splice",  # In test_split_sequence.py, since only the pad pass makes one.
    "custom_partitioning",  # In test_custom_partitioning.py.
    *(name for name in RULES if name.startswith(("dot_product_attention", "scaled_matmul"))),
}
"""The last of these are GPU kernels. test_kernels.py has stand-ins for them."""


@dataclass(frozen=True)
class Trial:
    """One way to run an op: the operands in `group` are partial sums over the `partial` axes."""

    op: Op
    rule: Rule
    split: dict
    group: tuple[int, ...]
    partial: tuple[str, ...]

    def operand_layouts(self):
        return [
            operand_layout(factors, self.split).with_partial(self.partial * (i in self.group))
            for i, factors in enumerate(self.rule.operands)
        ]

    def result_layouts(self):
        layouts = [result_layout(f, self.split, self.rule.combine) for f in self.rule.results]
        return [y.with_partial(y.partial + self.partial, y.combine) for y in layouts]

    def run(self, operands):
        op, operands = self.op, list(map(from_bits, operands, self.op.inputs))
        pairs = zip(self.result_layouts(), op.outputs, strict=True)
        shapes = tuple(layout.local_shape(y.shape, SIZES) for layout, y in pairs)
        if self.split and self.rule.local:
            results = self.rule.local(Shard(op, self.split, shapes), *operands)
        else:
            results = op.run(*operands)
        expected = [(shape, y.dtype) for shape, y in zip(shapes, op.outputs, strict=True)]
        assert [(y.shape, y.dtype) for y in results] == expected, self
        return list(map(to_bits, results, op.outputs))

    def __repr__(self):
        return f"{self.op.name} {self.rule} split {self.split}, {self.group} over {self.partial}"


def to_bits(x, value):
    return jax.random.key_data(x) if value.is_key else jnp.asarray(x, value.dtype)


def from_bits(x, value):
    return jax.random.wrap_key_data(x, dtype=value.dtype) if value.is_key else x


def draw_trials(op, rng):
    """Random ways to run `op`, until each factor has been split and each linear group partial."""
    rule = rule_for(op)
    lengths = rule.lengths(op)
    factors = [factor for factor, length in lengths.items() if length % 2 == 0]
    groups = list(rule.linear)
    while factors or groups:
        axes = [str(axis) for axis in rng.permutation(list(SIZES))]
        group = groups.pop() if groups else ()
        partial, split = (axes.pop(),) if group else (), {}
        for axis in axes:
            fitting = [
                f for f, n in lengths.items() if n % ways((*split.get(f, ()), axis), SIZES) == 0
            ]
            if choices := factors or fitting:
                factor = choices.pop(rng.integers(len(choices)))
                split[factor] = (*split.get(factor, ()), axis)
        yield Trial(op, rule, split, group, partial)


def program_of(fn, *args):
    inputs = [Value(x.shape, x.dtype) for x in args]
    return trace(lambda *xs: jax.tree.leaves(fn(*xs)), inputs, final=True)


def prepare(cases, rng):
    """The programs of `cases`, their arguments, and trials of their ops."""
    programs, arguments, trials = [], [], []
    for fn, *args in cases:
        programs.append(program_of(fn, *args))
        arguments.append(args)
        for op in programs[-1].ops:
            trials += draw_trials(op, rng) if op.name != "constant" else []
    return programs, arguments, trials


@functools.cache
def prepare_family(family):
    draw = Draw(SEED)
    return prepare(family(draw), draw.rng)


def check(programs, arguments, trials):
    values = list(dict.fromkeys(v for t in trials for v in (*t.op.inputs, *t.op.outputs)))

    def on_one_device(arguments):
        env = {}
        for program, args in zip(programs, arguments, strict=True):
            env.update(zip(program.inputs, args, strict=True))
            for op in program.ops:
                run_op(op, env)
        return [to_bits(env[value], value) for value in values]

    def on_each_device(operands):
        return [trial.run(parts) for trial, parts in zip(trials, operands, strict=True)]

    whole = dict(zip(values, jax.device_get(jax.jit(on_one_device)(arguments)), strict=True))
    rng = np.random.default_rng(SEED)
    operands = [
        [
            distribute(whole[x], layout, SIZES, rng)
            for x, layout in zip(trial.op.inputs, trial.operand_layouts(), strict=True)
        ]
        for trial in trials
    ]
    results = jax.device_get(on_devices(on_each_device, SIZES)(operands))
    for trial, parts in zip(trials, results, strict=True):
        for y, layout, part in zip(trial.op.outputs, trial.result_layouts(), parts, strict=True):
            for copy in assemble(part, layout, SIZES) if trial.op.name != "empty" else ():
                if y.dtype in (np.float32, np.complex64):
                    np.testing.assert_allclose(copy, whole[y], 1e-5, 1e-5, err_msg=repr(trial))
                else:
                    np.testing.assert_array_equal(copy, whole[y], err_msg=repr(trial))


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_split_ops_match_one_device(family):
    check(*prepare_family(family))


def test_every_rule_is_tried_on_a_split():
    tried = {t.op.name for family in FAMILIES for t in prepare_family(family)[2] if t.split}
    assert BUILT_IN - tried - TRIED_ELSEWHERE == (set() if HAS_NEWER else NEWER)


@pytest.mark.parametrize(
    ("setting", "dtype"),
    [
        (partial(jax.enable_x64, True), np.uint64),
        (partial(jax.threefry_partitionable, False), None),
    ],
    ids=["x64", "original_threefry"],
)
def test_random_bits_match_under_other_settings(setting, dtype):
    def bits(data):
        return jax.random.bits(jax.random.wrap_key_data(data), (4, 6), dtype)

    draw = Draw(SEED)
    with setting():
        check(*prepare([(jax.vmap(bits), key_data(draw, 2))], draw.rng))


def test_positions_in_a_draw_carry_past_32_bits():
    shape = (70_001, 4_000_000_007, 3)
    positions = np.append(np.random.default_rng(SEED).integers(np.prod(shape), size=64), 2**32)
    coordinates = [c.astype(np.uint32) for c in np.unravel_index(positions, shape)]
    high, low = jax.jit(partial(flat_position, shape=shape))(coordinates)
    np.testing.assert_array_equal(np.int64(high) * 2**32 + np.int64(low), positions)


def last_op(fn, *shapes, dtype=np.float32):
    args = [np.zeros(x, dtype) if isinstance(x, tuple) else x for x in shapes]
    return program_of(fn, *args).ops[-1]


def spell(rule):
    letters = {None: "_"}

    def word(factors):
        return "".join(letters.setdefault(f, chr(ord("a") + len(letters) - 1)) for f in factors)

    return "->".join(",".join(map(word, arrays)) for arrays in (rule.operands, rule.results))


def embed_gradient(table, tokens):
    return jax.grad(lambda table: table[tokens].sum())(table)


TOKENS = np.zeros((2, 4), np.int32)
GROUPED = partial(lax.conv_general_dilated, window_strides=(1,), padding="SAME")


@pytest.mark.parametrize(
    ("expected", "fn", "shapes"),
    [
        ("ab,_b->ab", lax.add, [(4, 4), (1, 4)]),
        ("abc,cd->abd", jnp.matmul, [(2, 4, 6), (6, 8)]),
        ("a_b->ab_", lambda x: x.reshape(8, 2, 4), [(2, 4, 8)]),
        ("ab->a", lambda x: x.max(1), [(2, 4)]),
        ("a_->a", lambda x: x.argmax(1), [(2, 4)]),
        ("ab->ab", lambda x: lax.slice(x, (0, 1), (2, 8), (1, 2)), [(2, 8)]),
        ("ab,cd_->cdb", lambda table, tokens: table[tokens], [(8, 6), TOKENS]),
        ("ab,cd_,cdb->ab", embed_gradient, [(8, 6), TOKENS]),
        ("ab,ac_->ac", partial(jnp.take_along_axis, axis=1), [(2, 8), TOKENS]),
        ("ab_,cb_->ac_", GROUPED, [(2, 4, 8), (6, 4, 3)]),
        ("ab_,b__->ab_", partial(GROUPED, feature_group_count=2), [(2, 4, 8), (6, 2, 3)]),
        ("->ab", lambda: jax.random.bits(jax.random.key(0), (2, 4)), []),
    ],
)
def test_rules_leave_free_what_models_need_to_split(expected, fn, shapes):
    assert spell(rule_for(last_op(fn, *shapes))) == expected


@pytest.mark.parametrize(
    ("expected", "fn", "dtype"),
    [
        (((0, 1),), lambda x: x - x, np.float32),
        (((0,), (1,)), lambda x: x @ x, np.float32),
        (((0,),), lambda x: x / x, np.float32),
        ((), lambda x: lax.div(x, x), np.int32),
        (((0,),), lambda x: x.astype(np.float32), jnp.bfloat16),
        ((), lambda x: x.astype(jnp.bfloat16), np.float32),
        ((), lambda x: x.astype(np.float16), jnp.bfloat16),
        ((), lambda x: x.T, bool),
        (((0,),), lambda x: lookup(x, TOKENS[..., None], mode="fill"), np.float32),
        ((), lambda x: x.at[TOKENS].set(1), np.float32),
    ],
)
def test_linearity_depends_on_the_dtype_and_the_options(expected, fn, dtype):
    assert rule_for(last_op(fn, (4, 4), dtype=dtype)).linear == expected


def test_like_ops_have_equal_rules():
    for family in FAMILIES:
        for trial in prepare_family(family)[2]:
            assert len({trial.rule, rule_for(trial.op.tagged(chunk=1))}) == 1, trial
