"""Says where the `remat` option of `parallelize` applies, and asks it what to save.

Take a last chunk with a scan over 8 layers, and then the head. Each layer saves its input, and what
the policy asks for. The backward scan computes one layer again, takes its gradient, and goes on to
the next, so only one layer's activations exist at a time. The head's backward ops follow its
forward ops at once, so nothing of it is computed again. Other ops, such as an embedding or layers
that are too unlike to be rolled, are computed again together when the backward job starts.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import ad_checkpoint

from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.options import Remat
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.memories import HOST_KIND
from jaxpipe.ir.ops import Constant
from jaxpipe.ir.program import Op, Role
from jaxpipe.ir.rewrite import ancestors
from jaxpipe.ir.weights import forms_of_weights, runs_layers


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


def head_of(loop: Loop, remat: Remat) -> Sequence[Op]:
    """The last chunk's forward ops that its backward job runs, whatever `remat` says.

    That job follows the forward one at once, so they need not run twice, and a spanning chunk
    needs no stash. But if the chunk is the whole model, it has all there is to offload.
    """
    last, body = len(loop.placement) - 1, loop.body
    ops = [op for op in body.ops if op.tag.chunk == last and op.tag.role is not Role.BACKWARD]
    if loop.spans:
        return ops
    if not remat or (last == 0 and offloads(body.ops, remat)):
        return []
    weights = forms_of_weights(body, loop.shared_inputs)
    before = set(ancestors(ops, (), also=[op for op in ops if runs_layers(op, weights)]))
    return [op for op in ops if op not in before]


def with_head_in_backward_job(loop: Loop, remat: Remat) -> Loop:
    """`loop`, which has its backward ops, with the ops of `head_of` before them in their job."""
    last, ops = len(loop.placement) - 1, loop.body.ops
    head = set(head_of(loop, remat))
    if not any(op.tag.chunk == last and op.tag.role is Role.BACKWARD for op in ops):
        return loop
    forward = [op for op in ops if op.tag.role is not Role.BACKWARD and op not in head]
    moved = [op.tagged(role=Role.BACKWARD) for op in ops if op in head]
    backward = [op for op in ops if op.tag.role is Role.BACKWARD]
    return loop.with_bodies(loop.body.with_ops([*forward, *moved, *backward]))
