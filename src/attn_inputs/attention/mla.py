"""DeepSeek's multi-head latent attention, in the absorbed form that reads its compressed cache."""

from typing import Literal, overload

import torch
from pydantic import ConfigDict
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attn_inputs.attention.dispatcher import Dispatcher, Result, mla_pages
from attn_inputs.attention.operator import call_mla_operator
from attn_inputs.attention.settings import Arguments, Settings
from attn_inputs.backends.checks import check_types, given
from attn_inputs.backends.protocol import Backend, CacheFormat
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.ops import mla_cache
from attn_inputs.ops.checks import check_dtype, check_same_device, check_shape
from attn_inputs.ops.mla_layout import LATENT, ROPE


class MLAAttention:
    """One MLA layer's settings, called as `attention(q, kv_nope, kv_pe, inputs, kv_cache)`.

    All heads share one key of 576 elements a token, whose first 512 are also the value. The caller
    multiplies each head's query by W_UK beforehand, and the result by W_UV afterwards.

    Args:
        scale: What scores are multiplied by. It is the model's own, which follows from the size of
            a head before it was absorbed, such as 192.
        window, group, backend: As for `Attention`.
    """

    def __init__(
        self,
        num_heads: int,
        *,
        scale: float,
        window: int | None = None,
        group: int | None = None,
        backend: str | type[Backend] = "auto",
    ) -> None:
        if scale is None:
            raise TypeError("MLAAttention needs the model's scale, which the sizes don't tell")
        self.layer = MLASettings(
            num_heads=num_heads,
            num_kv_heads=1,
            head_dim=LATENT + ROPE,
            v_head_dim=LATENT,
            scale=scale,
            causal=True,
            window=window,
            softcap=None,
            group=group,
            backend=backend,
        )
        self._dispatcher = Dispatcher.shared(self.layer)

    @overload
    def __call__(
        self,
        q: Tensor,
        kv_nope: Tensor | None,
        kv_pe: Tensor | None,
        inputs: PyAttentionInputs,
        kv_cache: Tensor,
        *,
        return_lse: Literal[False] = False,
    ) -> Tensor: ...

    @overload
    def __call__(
        self,
        q: Tensor,
        kv_nope: Tensor | None,
        kv_pe: Tensor | None,
        inputs: PyAttentionInputs,
        kv_cache: Tensor,
        *,
        return_lse: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...

    def __call__(
        self,
        q: Tensor,
        kv_nope: Tensor | None,
        kv_pe: Tensor | None,
        inputs: PyAttentionInputs,
        kv_cache: Tensor,
        *,
        return_lse: bool = False,
    ) -> Result:
        """Write the new tokens to the cache, attend, and return T × num_heads × 512.

        Args:
            q: T × num_heads × 576, float16 or bfloat16: q_nope · W_UK, then q_pe.
            kv_nope, kv_pe: T × 512 and T × 64, in q's dtype. If both are None, nothing is written.
            kv_cache: As for `ops.write_mla_cache`. One in q's dtype holds 576 values a token, and
                one of uint8 or float8 the 656-byte format.
            return_lse: As for `Attention`.
        """
        try:
            if (
                is_dynamo_compiling()
                or q.requires_grad
                or (kv_nope is not None and kv_nope.requires_grad)
                or (kv_pe is not None and kv_pe.requires_grad)
            ):
                name = self._dispatcher.name
                return call_mla_operator(name, q, kv_nope, kv_pe, inputs, kv_cache, return_lse)
            cache = mla_pages(kv_cache)
            return self._dispatcher.run(q, kv_nope, kv_pe, inputs, cache, None, None, return_lse)
        except AttributeError:
            check_types(inputs, q=q, kv_cache=kv_cache, **given(kv_nope=kv_nope, kv_pe=kv_pe))
            raise

    def __repr__(self) -> str:
        names = ("num_heads", "scale", "window", "group", "backend")
        return f"MLAAttention({', '.join(f'{n}={getattr(self.layer, n)!r}' for n in names)})"


class MLASettings(Settings):
    """The arguments of `MLAAttention`. A call's `k` and `v` are its `kv_nope` and `kv_pe`."""

    model_config = ConfigDict(frozen=True, title="MLAAttention")

    def _check_tensors(self, call: Arguments) -> CacheFormat:
        assert call.cache is not None
        q, pages = call.q, call.cache[0]
        quant = mla_cache.quant_of(pages)
        check_same_device(q=q, kv_cache=pages)
        mla_cache.check_cache(pages, quant)
        check_dtype(
            "q", q, *([pages.dtype] if quant == "none" else [torch.float16, torch.bfloat16])
        )
        check_shape("q", q, ("tokens", self.num_heads, self.head_dim))
        for name, new, width in ("kv_nope", call.k, LATENT), ("kv_pe", call.v, ROPE):
            if new is not None:
                check_same_device(q=q, **{name: new})
                check_dtype(name, new, q.dtype)
                check_shape(name, new, (len(q), width), (len(q), 1, width))
        return "mla" if quant == "none" else "mla_fp8"
