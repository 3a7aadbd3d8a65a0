"""The layer that a model holds and calls."""

from typing import Literal, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attn_inputs.attention.dispatcher import Dispatcher, Result
from attn_inputs.attention.operator import call_operator
from attn_inputs.attention.settings import Arguments, Settings
from attn_inputs.backends import Backend, KVCache
from attn_inputs.backends.checks import check_types, given
from attn_inputs.container.inputs import PyAttentionInputs


class Attention:
    """One attention layer's settings, called as `attention(q, k, v, inputs, cache=None)`.

    Query i of a row sees the keys below kv_len − q_len + i + 1, and of those the last `window`.
    With `causal=False` it sees the whole row, or the keys less than `window` away on either side.

    Args:
        v_head_dim: The size of a value head, if it isn't `head_dim`.
        scale: What scores are multiplied by; 1 / √`head_dim` by default.
        softcap: A scaled score s becomes softcap · tanh(s / softcap).
        group: The cache group whose blocks and slots this layer uses. By default, the container's.
        backend: "sdpa", "triton", "flashinfer", "varlen", or a `Backend` class. "auto" is Triton
            on CUDA where it can do the job, and sdpa elsewhere.
    """

    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        v_head_dim: int | None = None,
        scale: float | None = None,
        causal: bool = True,
        window: int | None = None,
        softcap: float | None = None,
        group: int | None = None,
        backend: str | type[Backend] = "auto",
    ) -> None:
        self.layer = Settings(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            v_head_dim=head_dim if v_head_dim is None else v_head_dim,
            scale=scale,
            causal=causal,
            window=window,
            softcap=softcap,
            group=group,
            backend=backend,
        )
        self._dispatcher = Dispatcher.shared(self.layer)

    @overload
    def __call__(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        inputs: PyAttentionInputs,
        cache: KVCache | None = None,
        *,
        sinks: Tensor | None = None,
        kv_scales: Tensor | None = None,
        return_lse: Literal[False] = False,
    ) -> Tensor: ...

    @overload
    def __call__(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        inputs: PyAttentionInputs,
        cache: KVCache | None = None,
        *,
        sinks: Tensor | None = None,
        kv_scales: Tensor | None = None,
        return_lse: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...

    def __call__(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        inputs: PyAttentionInputs,
        cache: KVCache | None = None,
        *,
        sinks: Tensor | None = None,
        kv_scales: Tensor | None = None,
        return_lse: bool = False,
    ) -> Result:
        """Write `k` and `v` to the cache, attend, and return T × num_heads × v_head_dim.

        Args:
            q: T × num_heads × head_dim.
            k, v: The new tokens, T × num_kv_heads × dim. With no cache they are all the keys there
                are, so rows with a prefix bring it along, packed as `cu_kv_seqlens` says. If both
                are None, the call attends to what the cache holds and writes nothing.
            cache: `(k_cache, v_cache)`, each kernel blocks × kernel_block_size × num_kv_heads ×
                dim, at any strides.
            sinks: A float32 logit for each head, which joins the softmax's denominator.
            kv_scales: A float32 tensor of K's and V's positive scales, on the device, for a
                float8_e4m3fn cache. That stores x / scale, clamped to ±448.
            return_lse: Also return the natural log of each softmax's denominator, T × num_heads
                float32, which is −inf with no keys. `ops.merge_attention` takes it.
        """
        try:
            if (
                is_dynamo_compiling()
                or q.requires_grad
                or (k is not None and k.requires_grad)
                or (v is not None and v.requires_grad)
                or (sinks is not None and sinks.requires_grad and torch.is_grad_enabled())
            ):
                call = Arguments(q, k, v, cache, sinks, kv_scales, return_lse)
                return call_operator(self._dispatcher.name, inputs, call)
            return self._dispatcher.run(q, k, v, inputs, cache, sinks, kv_scales, return_lse)
        except AttributeError:
            caches = zip(("k_cache", "v_cache"), () if cache is None else cache, strict=False)
            optional = given(k=k, v=v, sinks=sinks, kv_scales=kv_scales)
            check_types(inputs, q=q, **dict(caches), **optional)
            raise

    def __repr__(self) -> str:
        return f"Attention({', '.join(f'{name}={value!r}' for name, value in self.layer)})"
