"""A stand-in for cuDNN's attention kernels, so that steps which call them can run on CPUs.

JAX traces and lowers such a step as it would for a GPU. Only the innermost call is replaced.
"""

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters import mlir


def install(monkeypatch):
    cudnn = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 92000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: True, raising=False)
    for primitive, kernel in [
        (cudnn._dot_product_attention_fwd_p, _forward),
        (cudnn._dot_product_attention_bwd_p, _backward),
    ]:
        mlir.register_lowering(primitive, mlir.lower_fun(kernel), platform="cpu")
    return cudnn


def _attend(q, k, v, bias, q_lengths, kv_lengths, statistics=None, *, scale, mask_type, **params):
    """The result and the softmax's statistics, in float32."""
    if params["layout"] == 1:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q, k) + (bias if bias.size else 0)
    queries, keys = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    if "CAUSAL" in mask_type.name:
        scores = jnp.where(keys <= queries, scores, -1e9)
    if "PADDING" in mask_type.name:
        scores = jnp.where(keys < kv_lengths[:, None, None, None], scores, -1e9)
    own = jax.nn.logsumexp(scores, axis=-1)
    # The backward kernel relies on the statistics that it is given.
    used = own if statistics is None else own + jax.lax.stop_gradient(statistics - own)
    weights = jnp.exp(scores - used[..., None])
    if "PADDING" in mask_type.name:
        weights = jnp.where(queries < q_lengths[:, None, None, None], weights, 0)
    out = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
    return out.swapaxes(1, 2) if params["layout"] == 1 else out, own


def _forward(*operands, is_training, **params):
    wide = (x.astype("float32") for x in operands[:4])
    out, statistics = _attend(*wide, *operands[4:6], **params)
    return [out.astype(operands[0].dtype), statistics][: 1 + is_training]


def _backward(*operands, variadic_args, **params):
    statistics, _, cotangent = operands[10:13]
    wide = (x.astype("float32") for x in operands[:4])
    _, pull = jax.vjp(lambda *xs: _attend(*xs, *operands[4:6], statistics, **params)[0], *wide)
    gradients = pull(cotangent.astype("float32"))[: 3 + variadic_args[1]]
    return [x.astype(operands[0].dtype) for x in gradients]
