"""What the passes need to know about each primitive, stated once.

A primitive that the table doesn't name has no traits, so it is not taken for harmless. Sharding
rules, and the precision in which `autocast` runs a primitive, have tables of their own.
"""

import enum
import functools


class Trait(enum.Flag):
    """A property of an op. Ask with `op.has(Trait.VIEW)`."""

    ELEMENTWISE = enum.auto()
    """Each entry of the result is computed from the same entry of the operands."""

    ARITHMETIC = enum.auto()
    """One of the common elementwise ops, several of which share one pass over memory."""

    TRANSCENDENTAL = enum.auto()
    """XLA would rather store its result than compute it again for each of several readers."""

    ADDS = enum.auto()
    """Adds its two operands. JAX adds cotangents with a primitive of their own."""

    VIEW = enum.auto()
    """Gives its operand another shape, which XLA folds into whatever reads it."""

    REARRANGES = enum.auto()
    """Only copies entries, at fixed positions. So a cast may come before it as well as after."""

    KEEPS_ORDER = enum.auto()
    """If its result has as many entries as its operand, both are the same bytes in memory."""

    SLICES = enum.auto()
    """Reads no more of an operand than it returns."""

    UPDATES = enum.auto()
    """Writes into an array that is there already, and touches only the part that it changes."""

    RECOMPUTABLE = enum.auto()
    """Cheaper to compute again than to write to memory and read back."""

    ANY_FLOAT = enum.auto()
    """It and its derivative run in any floating-point type, with no change to a parameter."""

    FUSIBLE = enum.auto()
    """XLA can compute it inside the kernel that reads it, so its result takes no memory."""

    FUSES_OPERANDS = enum.auto()
    """XLA can compute fusible operands inside this op's kernel."""

    IN_PLACE = enum.auto()
    """Its result can take the memory of an operand that nothing else reads."""

    REDUCES = enum.auto()
    """Its time goes into reading its operands, as well as into writing its result."""

    SCATTERS = enum.auto()
    """Writes rows into a table, as the gradient of a lookup does."""

    PRODUCT = enum.auto()
    """A matrix product or a convolution."""

    EXPENSIVE = enum.auto()
    """Running it a second time would be felt."""

    HARMLESS = enum.auto()
    """Takes about one pass over memory, whatever its operands hold, and nobody can notice it."""

    COMMUNICATES = enum.auto()
    """Waits for the other devices along its mesh axes."""

    AGREES = enum.auto()
    """Leaves the same result on all devices along its mesh axes."""

    __hash__ = object.__hash__  # Passes ask all the time, and an enum's own hash is in Python.


_T = Trait
_NONE = Trait(0)
_FUSED = _T.FUSIBLE | _T.FUSES_OPERANDS
_CHEAP = _T.RECOMPUTABLE | _T.ANY_FLOAT
_ARITHMETIC = _T.ELEMENTWISE | _T.ARITHMETIC | _T.IN_PLACE | _CHEAP | _FUSED
_VIEW = _T.VIEW | _T.REARRANGES | _CHEAP | _FUSED

_HARMLESS_ROWS = (
    # Elementwise ops.
    (
        _ARITHMETIC,
        """abs and ceil clamp convert_element_type cos eq erfc exp2 expm1 floor fma
        fmuladd ge gt integer_pow is_finite le log1p lt max min mul ne neg not one_minus_square or
        rem round select_n sign sin square sub xor""",
    ),
    (_ARITHMETIC | _T.ADDS, "add add_any"),
    (_ARITHMETIC | _T.TRANSCENDENTAL, "div erf exp log logistic pow rsqrt sqrt tanh"),
    (
        _T.ELEMENTWISE,
        """acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
        cbrt clz complex conj cosh cospi digamma eq_to erf_inv exp2m1 imag le_to lgamma log2 log2p1
        lt_to mulhi nextafter polygamma polynomial population_count real shift_left
        shift_right_arithmetic shift_right_logical sinh sinpi tan tanpi zeta""",
    ),
    (_T.ELEMENTWISE | _T.REDUCES, "reduce_precision"),
    # Ops that move entries.
    (_VIEW | _T.KEEPS_ORDER, "broadcast_in_dim reshape squeeze"),
    (_VIEW, "transpose"),
    (_T.REARRANGES | _CHEAP | _FUSED | _T.KEEPS_ORDER | _T.SLICES, "slice"),
    (_T.REARRANGES | _CHEAP | _FUSED, "concatenate pad split stack"),
    (_T.REARRANGES | _CHEAP, "unstack"),
    (_T.REARRANGES | _T.ANY_FLOAT | _FUSED, "rev"),
    (_T.REARRANGES | _T.ANY_FLOAT, "name pvary reshard sharding_constraint stop_gradient tile"),
    (_FUSED | _T.ANY_FLOAT | _T.SLICES, "dynamic_slice"),
    (_FUSED | _T.SLICES, "gather"),
    (_T.FUSES_OPERANDS | _T.IN_PLACE | _T.ANY_FLOAT | _T.UPDATES, "dynamic_update_slice"),
    (_T.SCATTERS | _T.UPDATES | _T.IN_PLACE, "scatter scatter-add"),
    (_T.SCATTERS | _T.UPDATES, "scatter-max scatter-min scatter-mul scatter-sub"),
    (_T.ELEMENTWISE | _T.ANY_FLOAT, "change_memory xla_metadata_value"),
    (_NONE, "bitcast_convert_type"),
    # Reductions.
    (_T.REDUCES | _T.FUSES_OPERANDS | _T.ANY_FLOAT | _T.KEEPS_ORDER, "reduce_sum"),
    (_T.REDUCES | _T.FUSES_OPERANDS | _T.ANY_FLOAT, "reduce_max reduce_min"),
    (_T.REDUCES, "reduce_and reduce_or reduce_prod reduce_xor"),
    (_NONE, "argmax argmin cumlogsumexp cummax cummin cumprod cumsum"),
    # Ops that make arrays.
    (_T.RECOMPUTABLE, "constant"),
    (_T.RECOMPUTABLE | _FUSED, "iota"),
    (_T.RECOMPUTABLE, "random_fold_in"),
    (
        _NONE,
        """axis_index empty random_bits random_clone random_seed random_split random_unwrap
        random_wrap threefry2x32""",
    ),
    # Collectives, and other ops that only order or place values.
    (_T.COMMUNICATES | _T.AGREES, "all_gather pmax pmin psum"),
    (_T.COMMUNICATES, "all_to_all ppermute psum_scatter"),
    (_T.COMMUNICATES | _T.REDUCES, "reduce_scatter"),
    (_T.KEEPS_ORDER | _T.ANY_FLOAT, "optimization_barrier"),
    (_NONE, "cond"),  # Its branches decide.
    # jaxpipe's own ops.
    (_T.KEEPS_ORDER, "alias result"),
    (_T.IN_PLACE, "layer"),  # Its body decides.
    (_T.ANY_FLOAT, "join_stack split_stack"),
    (_FUSED | _T.IN_PLACE, "by_rank"),
    (_FUSED, "from_rank join_halves mask splice"),
    (_FUSED | _T.SLICES, "half"),
    (_FUSED | _T.KEEPS_ORDER | _T.SLICES, "local_slice"),
    # The ops by which the models of time and memory count a loop's buffers.
    (_T.FUSIBLE | _T.SLICES, "load"),
    (_T.FUSES_OPERANDS | _T.UPDATES, "accumulate store"),
)

CUDNN_ATTENTION = " ".join(
    f"dot_product_attention{fp8}_{direction}_wrapper"
    for fp8 in ("", "_fp8")
    for direction in ("fwd", "bwd")
)

CUDNN_HEADS_FIRST = 1
"""JAX's number for the layout [batch, heads, time, features]. In the other, time is second."""

_OTHER_ROWS = (
    # These iterate until their series converges.
    (
        _T.ELEMENTWISE,
        "igamma igamma_grad_a igammac random_gamma_grad regularized_incomplete_beta",
    ),
    (_T.REDUCES, "reduce reduce_window reduce_window_max reduce_window_min reduce_window_sum"),
    (_T.PRODUCT | _T.EXPENSIVE | _T.ANY_FLOAT, "dot_general"),
    (_T.PRODUCT | _T.EXPENSIVE, "conv_general_dilated ragged_dot_general"),
    (
        _T.EXPENSIVE,
        """cholesky eigh ffi_call fft lu pallas_call pure_callback qr shard_map sort svd top_k
        triangular_solve""",
    ),
    (_T.EXPENSIVE, f"{CUDNN_ATTENTION} scaled_matmul scaled_matmul_wrapper"),
    (_T.COMMUNICATES, "ragged_all_to_all"),
    (_T.IN_PLACE, "rolled scan"),
    (_T.IN_PLACE | _T.EXPENSIVE, "while"),
)

_ROWS = (*((traits | _T.HARMLESS, names) for traits, names in _HARMLESS_ROWS), *_OTHER_ROWS)
_TRAITS = {name: traits for traits, names in _ROWS for name in names.split()}
assert len(_TRAITS) == sum(len(names.split()) for _, names in _ROWS), "a name is in two rows"


@functools.cache
def names_with(traits: Trait) -> frozenset[str]:
    """The names of the ops that have any of `traits`."""
    return frozenset(name for name, own in _TRAITS.items() if own & traits)


def declare_expensive(name: str) -> None:
    """Gives a user's primitive the one trait that follows from its having a cost."""
    _TRAITS[name] = _TRAITS.get(name, _NONE) | Trait.EXPENSIVE
    names_with.cache_clear()
