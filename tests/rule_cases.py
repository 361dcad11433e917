"""Small programs that between them use every primitive with a rule.

A family yields `(function, *arguments)`. Shapes and values come from a seeded `Draw`.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.random import threefry2x32_p

from jaxpipe.ir.memories import change_memory_p

# What jax 0.10 lacks or, in the case of mulhi, can't compile inside `shard_map`.
NEWER = {
    *("acospi", "asinpi", "atan2pi", "atanpi", "cospi", "exp2m1", "fma", "fmuladd", "log2"),
    *("log2p1", "mulhi", "one_minus_square", "polynomial", "random_gamma_grad", "sinpi", "tanpi"),
}
HAS_NEWER = jax.__version_info__ >= (0, 12)


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def shape(self, ndim):
        return tuple(int(n) for n in self.rng.choice([2, 4, 6, 8], ndim))

    def whole(self, *shape, dtype=np.float32, low=-4, high=5):
        """Whole numbers, whose sums are exact in any order."""
        return self.rng.integers(low, high, shape).astype(dtype)

    def unit(self, *shape):
        return self.rng.uniform(0.2, 0.9, shape).astype(np.float32)

    def flags(self, *shape, chance=0.5):
        return self.rng.random(shape) < chance

    def indices(self, *shape, length):
        """Indices of which some are out of bounds, on either side."""
        return self.whole(*shape, dtype=np.int32, low=-2, high=length + 2)


def with_transpose(fn):
    def both(*args):
        y, pull = jax.vjp(fn, *args)
        return y, pull(y)

    return both


def elementwise(draw):
    by_operands = {
        (draw.unit, 1): """abs acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e
            bessel_i1e cbrt ceil cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor
            is_finite lgamma log log1p log2 log2p1 logistic neg one_minus_square round rsqrt sign
            sin sinh sinpi sqrt square tan tanh tanpi""",
        (draw.unit, 2): """add atan2 atan2pi complex div eq ge gt igamma igamma_grad_a igammac le lt
            max min mul ne nextafter polygamma pow rem sub zeta""",
        (draw.unit, 3): "betainc fma fmuladd",
        (partial(draw.whole, dtype=np.int32), 1): "bitwise_not clz population_count",
        (partial(draw.whole, dtype=np.int8, low=1), 2): """add bitwise_and bitwise_or bitwise_xor
            div mul mulhi shift_left shift_right_arithmetic shift_right_logical""",
    }
    for (make, count), names in by_operands.items():
        for name in names.split():
            if HAS_NEWER or name not in NEWER:
                a, b = draw.shape(2)
                others = [[(a, b), (1, b), (a, 1), ()][i] for i in draw.rng.integers(4, size=count)]
                yield getattr(lax, name), make(a, b), *(make(*shape) for shape in others[1:])
    x, y = draw.whole(2, *draw.shape(2))
    for primitive in (lax.eq_to_p, lax.le_to_p, lax.lt_to_p):
        yield primitive.bind, x, y
    for fn in (lax.real, lax.imag, lax.conj):
        yield fn, (x + 1j * y).astype(np.complex64)
    yield partial(lax.integer_pow, y=3), x
    yield partial(set_xla_metadata, label="x"), x
    yield partial(lax.reduce_precision, exponent_bits=5, mantissa_bits=1), x
    yield jax.grad(lambda x: (x * x).sum()), x
    yield lax.clamp, np.float32(-1), x, np.abs(y)
    yield lax.select, x > 0, x, y
    yield lax.select_n, np.int32(2), x, y, x + y
    for before, after in ("ef", "fe", "fi", "bi", "if", "?f", "f?", "fF"):
        yield partial(lax.convert_element_type, new_dtype=np.dtype(after)), x.astype(before)
    for dtype in (np.int32, np.uint8):
        yield partial(lax.bitcast_convert_type, new_dtype=dtype), x
    yield partial(lax.bitcast_convert_type, new_dtype=np.int32), draw.whole(4, 2, dtype=np.int16)
    if HAS_NEWER:
        yield lambda x, y: lax.polynomial(x, [y, 2.0, y]), x, y


def shapes(draw):
    a, b, c = draw.shape(3)
    x = draw.whole(a, b, c)
    for shape in ((a * b, c), (a, 1, 2, b * c // 2), (c, b, a), (-1,)):
        yield partial(jnp.reshape, shape=shape), x
    yield partial(lax.reshape, new_sizes=(c * a, b), dimensions=(2, 0, 1)), x
    yield partial(lax.reshape, new_sizes=(4, 6, 2)), draw.whole(1, 6, 4, 2)
    yield partial(lax.squeeze, dimensions=(0, 2)), x[None, :, None]
    yield partial(lax.transpose, permutation=(1, 2, 0)), x
    yield partial(jnp.broadcast_to, shape=(4, a, b, c)), x[:, :1]
    yield partial(lax.rev, dimensions=(1,)), x
    yield partial(change_memory_p.bind, to_host=True), x
    yield partial(lax.tile, reps=(1, 2, 1)), x
    yield lambda *xs: jnp.concatenate(xs, 1), x, draw.whole(a, 2, c)
    yield lambda *xs: jnp.stack(xs, 1), x, x + 1
    yield partial(jnp.split, indices_or_sections=2, axis=2), draw.whole(a, b, 8)
    yield partial(jnp.unstack, axis=1), x
    yield (
        with_transpose(lambda x: lax.slice(x, (0, 2, 1), (a, 4, 8), (1, 1, 2))),
        draw.whole(a, 4, 8),
    )
    yield lambda x: lax.slice(x, (0, 0), (7, 4), (2, 1)), draw.whole(8, 4)
    yield partial(lax.pad, padding_config=[(0, 0, 0), (2, -2, 0), (1, 1, 0)]), x, np.float32(3)
    yield partial(lax.pad, padding_config=[(0, 1, 1), (2, -1, 1), (1, 1, 2)]), x, np.float32(3)
    start = draw.whole(dtype=np.int32, low=1)
    yield lambda x, i: lax.dynamic_slice(x, (i, i, i), (a, 2, c)), draw.whole(a, 6, c), start
    update = lambda x, y, i: lax.dynamic_update_slice(x, y, (i, i))  # noqa: E731
    yield update, draw.whole(a, 6), draw.whole(a, 2), start
    yield (lambda: lax.broadcasted_iota(np.int32, (a, b), 1),)
    yield (lambda: lax.iota(jnp.bfloat16, 1048),)
    yield (lambda: lax.empty((a, b), np.float32),)


def reductions(draw):
    x = draw.whole(*draw.shape(3))
    holed = np.where(draw.flags(*x.shape, chance=0.05), np.nan, x)
    for fn in (lax.reduce_max, lax.reduce_min):
        yield partial(fn, axes=(0, 2)), holed
    yield partial(lax.reduce_sum, axes=(0, 2)), x
    yield partial(lax.reduce_prod, axes=(1,)), x
    yield partial(lax.reduce_or, axes=(1,)), draw.flags(*x.shape, chance=0.2)
    yield partial(lax.reduce_and, axes=(1,)), draw.flags(*x.shape, chance=0.8)
    for fn in (lax.reduce_and, lax.reduce_or, lax.reduce_xor):
        yield partial(fn, axes=(1,)), x.astype(np.int32)
    yield lambda x: lax.reduce((x, x), (1.0, 2.0), lambda p, q: (p[0] + q[0], p[1] * q[1]), (1,)), x
    for fn in (jnp.argmax, jnp.argmin, jnp.argsort, lax.cumsum, lax.cumprod, lax.cummax):
        yield partial(fn, axis=int(draw.rng.integers(3))), x
    for fn in (lax.cummin, lax.cumlogsumexp):
        yield partial(fn, axis=1, reverse=True), x
    yield partial(lax.top_k, k=2), x
    yield partial(lax.top_k, k=2, axis=0), x
    yield partial(lax.approx_max_k, k=2), draw.unit(*x.shape)

    def pool(init, op, window=(1, 2, 1), strides=(1, 2, 1), padding="VALID", **options):
        return lambda x: lax.reduce_window(x, init, op, window, strides, padding, **options)

    yield with_transpose(pool(-np.inf, lax.max)), x
    yield with_transpose(pool(0.0, lax.add, (1, 3, 1), (1, 1, 1), "SAME")), x
    yield pool(np.inf, lax.min, padding=[(0, 0), (0, 0), (1, 1)]), x
    yield pool(1.0, lax.mul, (1, 1, 1), base_dilation=(3, 1, 1)), x
    yield lambda x, t: jax.jvp(pool(-np.inf, lax.max), (x,), (t,)), x, draw.whole(*x.shape)


def products(draw):
    a, b, c, d = draw.shape(4)
    numbers = (((3, 0), (0, 2)), ((2,), (1,)))
    yield (
        partial(lax.dot, dimension_numbers=numbers),
        draw.whole(a, b, c, d),
        draw.whole(d, c, a, 2),
    )
    x, y = draw.whole(a, b), draw.whole(b, c)
    yield lax.dot, x > 2, y > 2
    yield partial(lax.dot, preferred_element_type=np.int32), x.astype(np.int8), y.astype(np.int8)
    groups = np.array([1, 0, 5, 2], np.int32)
    ragged = partial(lax.ragged_dot, group_sizes=groups)
    yield with_transpose(ragged), draw.whole(8, a), draw.whole(4, a, b)

    def conv(strides=(1, 1), padding="SAME", **options):
        return partial(
            lax.conv_general_dilated,
            window_strides=strides,
            padding=padding,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            **options,
        )

    image = draw.whole(a, 4, 4, 8)
    yield with_transpose(conv((2, 1))), image, draw.whole(3, 1, 8, b)
    yield with_transpose(conv(feature_group_count=2)), image, draw.whole(3, 3, 4, 8)
    yield conv(feature_group_count=8, padding="VALID"), image, draw.whole(4, 2, 1, 16)
    yield conv(batch_group_count=2), draw.whole(8, 4, 4, c), draw.whole(2, 2, c, 8)


def gathers(draw):
    table, logits = draw.whole(8, *draw.shape(1)), draw.whole(4, 2, 8)
    for mode in ("fill", "clip", "promise_in_bounds"):
        yield partial(lookup, mode=mode), table, draw.indices(4, 6, 1, length=8)
    yield partial(lookup, mode="fill", fill_value=7), table, draw.indices(8, 1, length=8)
    for dtype in (np.int32, np.uint8, bool):
        yield partial(lookup, mode="fill"), table.astype(dtype), draw.indices(8, 1, length=8)
    for dtype in (np.int8, np.uint8, np.uint32):
        indices = draw.whole(16, 1, dtype=np.int32, low=-128, high=128).astype(dtype)
        yield partial(lookup, mode="clip"), draw.whole(320, 2), indices
    along = partial(jnp.take_along_axis, indices=draw.indices(4, 2, 2, length=8), axis=2)
    yield along, logits
    yield lambda x, i, j: x[i, :, j], logits, draw.indices(6, length=4), draw.indices(6, length=8)
    # Windows that span part of a dimension, all of one that is indexed, and one position.
    numbers = lax.GatherDimensionNumbers((0, 2, 3), (), (2, 0, 1))
    for mode in ("fill", "clip"):
        windows = partial(lax.gather, dimension_numbers=numbers, slice_sizes=(2, 4, 1), mode=mode)
        yield windows, draw.whole(4, 4, 4), draw.indices(16, 3, length=2) * np.int32([1, 1, 0])
    yield lambda data, i: jax.random.wrap_key_data(data)[i], key_data(draw, 4, 2), np.int32([3, 0])


def lookup(table, indices, **options):
    numbers = lax.GatherDimensionNumbers((indices.ndim - 1,), (0,), (0,))
    return lax.gather(table, indices, numbers, (1, table.shape[1]), **options)


def scatters(draw):
    [width] = draw.shape(1)
    table, numbers = draw.whole(8, width), lax.ScatterDimensionNumbers((1,), (0,), (0,))
    modes = itertools.cycle(("drop", "clip", "promise_in_bounds"))
    for fn in (*[lax.scatter_add] * 3, lax.scatter_sub, lax.scatter_max, lax.scatter_min):
        write = partial(fn, dimension_numbers=numbers, mode=next(modes))
        yield write, table, draw.indices(12, 1, length=8), draw.whole(12, width)
    distinct = draw.rng.permutation(np.arange(-2, 10, dtype=np.int32))[:6, None]
    for fn in (lax.scatter, lax.scatter_mul):
        write = partial(fn, dimension_numbers=numbers, unique_indices=True)
        yield write, table, distinct, draw.whole(6, width)
    yield lambda x, i: x.at[i].apply(jnp.square), table, np.int32([5, 0])
    yield lambda x, i: x.at[i, 2:4].add(1), draw.whole(8, 6), draw.indices(4, length=8)
    along = partial(jnp.take_along_axis, indices=draw.indices(4, 2, length=8), axis=1)
    yield jax.grad(lambda x: along(x).sum()), draw.whole(4, 8)


def key_data(draw, *shape, words=2):
    return draw.whole(*shape, words, dtype=np.uint32, low=0, high=2**32)


def random(draw):
    def keyed(fn, impl="threefry2x32"):
        return lambda data, *args: fn(jax.random.wrap_key_data(data, impl=impl), *args)

    for dtype in (np.uint8, np.uint16, np.uint32):
        yield keyed(partial(jax.random.bits, shape=draw.shape(3), dtype=dtype)), key_data(draw)
    bits = jax.vmap(partial(jax.random.bits, shape=draw.shape(1)))
    yield keyed(bits), key_data(draw, 4)
    yield keyed(bits, "rbg"), key_data(draw, 4, words=4)
    yield keyed(jax.vmap(partial(jax.random.split, num=4))), key_data(draw, 2)
    data = draw.whole(4, dtype=np.uint32, low=0)
    yield keyed(jax.vmap(jax.random.fold_in, (None, 0))), key_data(draw), data
    yield keyed(lambda keys: jax.random.key_data(jax.random.clone(keys))), key_data(draw, 4)
    # The older gradient is a loop, not a primitive.
    gamma = jax.value_and_grad(jax.random.gamma, argnums=1) if HAS_NEWER else jax.random.gamma
    yield keyed(jax.vmap(gamma)), key_data(draw, 2), draw.unit(2)
    yield jax.vmap(jax.random.key), data
    yield threefry2x32_p.bind, *key_data(draw, 4, 2, words=4)


def linalg(draw):
    x = draw.whole(2, 4, 4, low=-1, high=2)
    positive = x @ x.mT + 4 * np.eye(4, dtype=np.float32)
    for fn in (lax.linalg.qr, lax.linalg.svd, lax.linalg.lu, lax.linalg.eig):
        yield fn, positive
    for fn in (lax.linalg.cholesky, lax.linalg.eigh):
        yield partial(fn, symmetrize_input=False), positive
    yield lax.linalg.triangular_solve, positive, x
    yield partial(lax.linalg.triangular_solve, left_side=True), positive, x
    pivots = draw.whole(4, 4, dtype=np.int32, low=0, high=4)
    yield partial(lax.linalg.lu_pivots_to_permutation, permutation_size=4), pivots
    yield jnp.fft.rfft, x


FAMILIES = (elementwise, shapes, reductions, products, gathers, scatters, random, linalg)
