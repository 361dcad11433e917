"""Rules that users register for their own primitives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from rule_cases import Draw
from test_rules import check, last_op, prepare, spell

from jaxpipe.errors import JaxpipeError
from jaxpipe.sharding.rule import Rule
from jaxpipe.sharding.rules import RULES, register_rule, rule_for

kernel = Primitive("kernel")
mlir.register_lowering(kernel, mlir.lower_fun(lambda *xs, fn: fn(*xs), multiple_results=False))


@kernel.def_abstract_eval
def _(*xs, fn):
    result = jax.eval_shape(fn, *xs)
    return jax.core.ShapedArray(result.shape, result.dtype)


def as_kernel(fn):
    return lambda *xs: kernel.bind(*xs, fn=fn)


@pytest.fixture(autouse=True)
def forget_the_rule():
    yield
    RULES.pop(kernel.name, None)


def test_a_primitive_has_no_rule_until_one_is_registered():
    op = last_op(as_kernel(jnp.sin), (4,))
    assert rule_for(op) is None
    register_rule("kernel", "i->i")
    assert spell(rule_for(op)) == "a->a"


@pytest.mark.parametrize(
    ("rule", "expected", "fn", "shapes"),
    [
        ("ij, jk -> ik", "ab,bc->ac", jnp.matmul, [(4, 6), (6, 2)]),
        ("..._,->..._", "ab_,->ab_", lambda x, t: jax.nn.softmax(x * t), [(2, 4, 6), ()]),
        ("...i,...i->...i", "a_b,cb->acb", jnp.add, [(2, 1, 6), (4, 6)]),
        (lambda op: "ij"[: op.inputs[0].ndim] + "->ji", "ab->ba", jnp.transpose, [(2, 4)]),
        (Rule((("i", "j"),), (("i",),), "max"), "ab->a", lambda x: x.max(1), [(2, 4)]),
    ],
)
def test_a_registered_rule_splits_the_primitive(rule, expected, fn, shapes):
    register_rule(kernel, rule)
    draw = Draw(0)
    programs, arguments, trials = prepare(
        [(as_kernel(fn), *(draw.whole(*shape) for shape in shapes))], draw.rng
    )
    assert spell(trials[0].rule) == expected
    check(programs, arguments, trials)


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ("ij", 'one "->"'),
        ("i...->i...", "after any"),
        ("ii->i", "'i' twice"),
        ("i->ij", "No operand has 'j'"),
        ("ij->i", "lacks 'j'.*added up"),
        ("ij,jk,k->ik", "lacks 'j'"),
        ("...i,...i->i", "every result"),
        (3, "Give a string"),
        (Rule((["i"],), (("i",),)), "tuples of tuples"),
        (Rule((("i",),), ((),), "mean"), "combine must be"),
        (Rule((("i",),), (("i",),), linear=((1,),)), "positions below 1"),
    ],
)
def test_a_malformed_rule_is_refused_at_once(rule, advice):
    with pytest.raises(JaxpipeError, match=f"for kernel is malformed.*{advice}"):
        register_rule(kernel, rule)
    assert kernel.name not in RULES


def test_a_function_is_not_a_primitive():
    with pytest.raises(JaxpipeError, match="Primitive or its name"):
        register_rule(jnp.sin, "i->i")


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ("ij->ij", r"1 operand\(s\), but there are 2"),
        ("ij,jk->ik,ik", r"2 result\(s\), but there are 1"),
        ("ij,j->i", r"operand 1 has shape \(6, 2\)"),
        ("ij,ij->ij", "'i' has lengths 4 and 6"),
        ("..._,__->...__", "lacks some of the dimensions"),
        (lambda op: None, "Give a string"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused_with_the_users_line(rule, advice):
    register_rule(kernel, rule)
    with pytest.raises(JaxpipeError, match=f"{advice}.*\n  at .*test_rules_custom.py"):
        rule_for(last_op(as_kernel(jnp.matmul), (4, 6), (6, 2)))


def test_a_string_is_refused_for_a_primitive_with_a_fixed_result_shape():
    register_rule(kernel, "i->i")
    case = as_kernel(lambda x: jnp.resize(x, 4)), np.zeros(4, np.float32)
    with pytest.raises(JaxpipeError, match=r"gives shapes \(\(4,\),\)"):
        check(*prepare([case], np.random.default_rng(0)))
