"""The arithmetic that one op does, whatever the hardware."""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax.extend import core

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir import compat
from jaxpipe.ir.program import Op, Value
from jaxpipe.ir.traits import CUDNN_ATTENTION, CUDNN_HEADS_FIRST, Trait


class Work(NamedTuple):
    """What one run of an op computes.

    Attributes:
      flops: Operations in products, two for each term.
      elementwise: Other operations, where an addition is one.
      sides: The rows, terms and columns of a product, which a chip pads to whole tiles.
      repeated: Those of `flops` that compute again what a forward pass has computed.
      nbytes: Its traffic to memory, if it states that. Else that is its operands and results.
    """

    flops: float = 0.0
    elementwise: float = 0.0
    sides: tuple[int, ...] = ()
    repeated: float = 0.0
    nbytes: float | None = None


TRANSCENDENTAL = 8
"""The additions that take as long as an exponential or a division."""

_HASH = 100
"""The operations in one of Threefry's hashes, which makes one random entry."""


def work_of(op: Op) -> Work:
    """The work of `op` itself, without that of its bodies."""
    if rule := WORK.get(op.name):
        return rule(op)
    if op.has(Trait.ELEMENTWISE):
        is_simple = op.has(Trait.ARITHMETIC | Trait.ANY_FLOAT) and not op.has(Trait.TRANSCENDENTAL)
        return Work(elementwise=op.outputs[0].size * (1 if is_simple else TRANSCENDENTAL))
    if op.has(Trait.SCATTERS):
        return Work(elementwise=op.inputs[-1].size)
    return Work(elementwise=op.inputs[0].size if op.has(Trait.REDUCES) else 0)


def is_opaque(op: Op) -> bool:
    """Whether `op` may do any amount of work, of which nothing is known."""
    is_known = op.name in WORK or op.has(Trait.HARMLESS | Trait.ELEMENTWISE | Trait.REDUCES)
    return (
        op.primitive is not None and not (is_known or op.bodies or op.effect) and bool(op.outputs)
    )


def stated_by_user(flops: Callable[[Op], float], op: Op) -> Work:
    """The work of a primitive whose rule came with the function `flops`."""
    count = flops(op)
    if isinstance(count, bool) or not isinstance(count, numbers.Real) or not 0 <= count < math.inf:
        message = f"The flops of {op.name} gave {count!r}. Return a finite number, 0 or more."
        raise JaxpipeError(message, where=op.tag.where)
    return Work(float(count))


def _dot(lhs: Any, rhs: Any, numbers: Any, groups: tuple[int, ...] = ()) -> Work:
    """A product of arrays with the shapes of `lhs` and `rhs`.

    Each row meets only one of the matrices that the dimensions `groups` of `rhs` count.
    """
    (left_summed, right_summed), (left_batch, right_batch) = numbers

    def free(shape: tuple[int, ...], *others: int) -> int:
        return math.prod(n for dim, n in enumerate(shape) if dim not in others)

    rows = free(lhs.shape, *left_summed, *left_batch)
    columns = free(rhs.shape, *right_summed, *right_batch, *groups)
    terms = math.prod(lhs.shape[dim] for dim in left_summed)
    return Work(2.0 * math.prod(lhs.shape) * columns, sides=(rows, terms, columns))


def _dot_general(op: Op) -> Work:
    lhs, rhs = op.inputs
    return _dot(lhs, rhs, op.params["dimension_numbers"])


def _ragged_dot_general(op: Op) -> Work:
    """The same whether the rows are ragged or, as in a weight's gradient, the terms are.

    If devices have different experts, each is taken to own an equal share of the rows.
    """
    (lhs, rhs, *_), numbers = op.inputs, op.params["ragged_dot_dimension_numbers"]
    owners, ragged = getattr(op, "owners", 1), numbers.lhs_ragged_dimensions
    shape = tuple(math.ceil(n / owners) if d in ragged else n for d, n in enumerate(lhs.shape))
    lhs = Value(shape, lhs.dtype)
    return _dot(lhs, rhs, numbers.dot_dimension_numbers, tuple(numbers.rhs_group_dimensions))


def _scaled_matmul(op: Op) -> Work:
    lhs, rhs, *_ = op.inputs
    return _dot(lhs, rhs, (((2,), (2,)), ((0,), (0,))))


def _conv(op: Op) -> Work:
    """The zeros that dilate the image, as in the gradient of a strided one, are skipped."""
    kernel = op.inputs[1]
    features = kernel.shape[op.params["dimension_numbers"].rhs_spec[0]]
    terms = kernel.size // max(features, 1)
    return Work(2.0 * op.outputs[0].size * terms / math.prod(op.params["lhs_dilation"]))


def _cudnn_attention(op: Op) -> Work:
    """The forward kernel has two products. The backward one has four, and repeats the first."""
    query, key, value = (x.shape for x in op.inputs[:3])
    time = 2 if op.params["layout"] == CUDNN_HEADS_FIRST else 1
    queries, keys = query[time], key[time]
    seen: float = keys
    mask = op.params.get("mask_type")  # The kernels for 8-bit floats have a flag instead.
    if "CAUSAL" in mask.name if mask else op.params["use_causal_mask"]:
        window = min(op.params.get("sliding_window_length") or keys, keys, queries)
        seen = window * (1 - window / (2 * max(queries, 1)))
    scores = math.prod(query[:-1]) * seen
    first, second = 2.0 * scores * query[-1], 2.0 * scores * value[-1]
    softmax = scores * (TRANSCENDENTAL + 4)
    if "bwd" in op.name:
        return Work(3 * first + 2 * second, 2 * softmax, repeated=first)
    return Work(first + second, softmax)


def _pallas_call(op: Op) -> Work:
    """The kernel's own estimate, or else the products in it, once for each point of its grid."""
    # A rule's `local` function may run the kernel on a part of what its parameters describe.
    described = sum(math.prod(aval.shape) for aval in op.params["out_avals"])
    part = sum(value.size for value in op.outputs) / described if described else 1
    if estimate := op.params.get("cost_estimate"):
        elementwise = TRANSCENDENTAL * estimate.transcendentals
        nbytes = part * estimate.bytes_accessed or None
        return Work(part * estimate.flops, part * elementwise, nbytes=nbytes)
    points = math.prod(n for n in op.params["grid_mapping"].grid if isinstance(n, int))
    return Work(part * points * sum(_flops_in(op.params["jaxpr"])))


def _flops_in(jaxpr: Any) -> Iterator[float]:
    """The operations of each product in a kernel's jaxpr, which has `Ref`s and is no `Program`."""
    for eqn in compat.unclose(jaxpr)[0].eqns:
        if eqn.primitive.name == "dot_general":
            lhs, rhs = (var.aval for var in eqn.invars)
            yield _dot(lhs, rhs, eqn.params["dimension_numbers"]).flops
        bodies = (sum(_flops_in(body)) for body in core.jaxprs_in_params(eqn.params))
        yield max(bodies, default=0) * eqn.params.get("length", 1)


def _random_bits(op: Op) -> Work:
    is_threefry = "fry" in str(op.inputs[0].dtype)
    return Work(elementwise=op.outputs[0].size * (_HASH if is_threefry else TRANSCENDENTAL))


def _sort(op: Op) -> Work:
    length = op.inputs[0].shape[op.params.get("dimension", -1)]
    return Work(elementwise=len(op.inputs) * op.inputs[0].size * math.log2(length + 1) ** 2)


def _in_rounds(op: Op) -> Work:
    return Work(elementwise=op.inputs[0].size * math.log2(op.inputs[0].size + 1))


def _factorization(op: Op) -> Work:
    """Cubic in a matrix's side, and in steps too small for the unit that does products."""
    return Work(elementwise=2.0 * op.inputs[-1].size * min(op.inputs[0].shape[-2:]))


def _for(names: str, rule: Callable[[Op], Work]) -> dict[str, Callable[[Op], Work]]:
    return dict.fromkeys(names.split(), rule)


WORK: dict[str, Callable[[Op], Work]] = {
    "conv_general_dilated": _conv,
    "dot_general": _dot_general,
    "pallas_call": _pallas_call,
    "ragged_dot_general": _ragged_dot_general,
    "random_bits": _random_bits,
    "sort": _sort,
    **_for("scaled_matmul scaled_matmul_wrapper", _scaled_matmul),
    **_for(CUDNN_ATTENTION, _cudnn_attention),
    **_for("fft top_k", _in_rounds),
    **_for("cholesky eigh lu qr svd triangular_solve", _factorization),
    "select_and_scatter_add": lambda op: Work(elementwise=op.outputs[0].size),
}
"""The primitives whose work doesn't follow from their traits. `register_rule` adds users' own."""
