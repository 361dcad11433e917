"""Primitives about a value's layout: one pins it, and one changes only what its type says."""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

pin_p = Primitive("pin_layout")
"""Unlike JAX's own constraint, it needs no mesh to be traced."""
pin_p.def_impl(lambda x, spec: x)
pin_p.def_abstract_eval(lambda x, spec: x)
mlir.register_lowering(pin_p, lambda _, x, spec: [x])
ad.deflinear2(pin_p, lambda cotangent, _, spec: [pin_p.bind(cotangent, spec=spec)])


def _pin_rows(args: Any, dims: Any, spec: PartitionSpec) -> Any:
    rows = PartitionSpec(PartitionSpec.UNCONSTRAINED, *spec)
    return pin_p.bind(jnp.moveaxis(args[0], dims[0], 0), spec=rows), 0


batching.primitive_batchers[pin_p] = _pin_rows

retype_p = Primitive("retype_sharding")
"""Tracing drops it, so it never runs."""
retype_p.def_abstract_eval(lambda x, sharding: x.update(sharding=sharding))
ad.deflinear2(
    retype_p, lambda cotangent, x, sharding: [retype_p.bind(cotangent, sharding=x.aval.sharding)]
)
