"""Asks the `remat` option of `parallelize` what to save of a chunk's ops."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import ad_checkpoint

from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.options import Remat
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.memories import HOST_KIND
from jaxpipe.ir.ops import Constant
from jaxpipe.ir.program import Op


def verdict_on(op: Op, remat: Remat) -> bool | ad_checkpoint.Offloadable:
    """Whether `remat` saves the results of `op`, or that it offloads them."""
    if not callable(remat) or op.primitive is None or isinstance(op, Constant):
        return False
    types = [jax.core.ShapedArray(*value.type, value.weak) for value in op.inputs]
    answer: Any = remat(op.primitive, *types, **op.params)
    if not isinstance(answer, ad_checkpoint.Offloadable):
        return answer is not ad_checkpoint.Recompute and bool(answer)
    if answer.dst != HOST_KIND:
        raise JaxpipeError(
            f"remat would offload the result of {op.name} to {answer.dst} memory. Use {HOST_KIND}.",
            where=op.tag.where,
        )
    return answer


def offloads(ops: Iterable[Op], remat: Remat) -> bool:
    """Whether `remat` offloads a result of any of `ops`, or of an op in one."""
    nested = (inner for op in ops for inner in op.walk()) if callable(remat) else ()
    return any(isinstance(verdict_on(op, remat), ad_checkpoint.Offloadable) for op in nested)


def ends_in_one_job(loop: Loop, remat: Remat) -> bool:
    """Whether the last chunk's backward job runs its forward ops too, whatever `remat` says.

    That job follows the forward one at once, so nothing has to be computed twice, and a spanning
    chunk needs no stash. But if the chunk is the whole model, it has all there is to offload.
    """
    if offloads(loop.body.ops, remat) and len(loop.placement) == 1:
        return False
    return bool(remat) or loop.spans
