"""DeepSeek's attention on the compressed cache.

The layer expands each token's latent to keys and values with `kv_b_proj`. Being linear, that can be
applied to the query and to the result instead, so that only the latents are kept.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from attn_inputs.attention import MLAAttention
from attn_inputs.integrations.transformers.step import running
from attn_inputs.kernels import compat
from attn_inputs.ops.mla_layout import LATENT, ROPE

_ROUNDING = 0.02  # of keys in bfloat16, through an adapter's several products


def fits(module: Module) -> bool:
    sizes = getattr(module, "kv_lora_rank", None), getattr(module, "qk_rope_head_dim", None)
    return sizes == (LATENT, ROPE) and hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")


def is_plain(projection: Any) -> bool:
    """Whether its `weight` says all that it does."""
    return (
        type(projection) is Linear
        and type(projection.weight) is Parameter
        and projection.bias is None
        and "forward" not in projection.__dict__
        and not any(compat.forward_hooks(projection))
    )


class LatentLayer:
    """Attends for `module`, which from now on hands over its latents as they are."""

    def __init__(self, module: Any, attention: MLAAttention, cache: Tensor, dtype: torch.dtype):
        self._attention, self._cache, self._dtype = attention, cache, dtype
        module.expand_kv = _unexpanded

    def __call__(self, module: Any, q: Tensor, latent: Tensor, rope: Tensor, sinks: None) -> Tensor:
        to_keys, to_values = _matrices(module, latent, q.shape[1], q.shape[2] - ROPE)
        absorbed = (q[..., :-ROPE].transpose(0, 1) @ to_keys).transpose(0, 1)
        parts = torch.cat([absorbed, q[..., -ROPE:]], -1), latent, rope
        q, kv_nope, kv_pe = (part.to(self._dtype) for part in parts)
        output = self._attention(q, kv_nope, kv_pe, running.inputs, self._cache)
        return (output.to(absorbed.dtype).transpose(0, 1) @ to_values.mT).transpose(0, 1)


class Expansion:
    """Feeds latents of its own to a module's `expand_kv`, to see what the layer makes of them."""

    def __init__(self, module: Any) -> None:
        self._module, self._expand = module, module.expand_kv
        self._given: list[Tensor] = []
        module.expand_kv = self._substitute

    def gave(self, key: Tensor, value: Tensor) -> bool:
        """Whether these, 1 × heads × T × dim, are the ones that `LatentLayer` stands for."""
        if not self._given:
            return False
        latent, rope = self._given
        heads, width = key.shape[1], key.shape[3] - ROPE
        to_keys, to_values = _matrices(self._module, latent, heads, width)
        parts = latent @ to_keys.mT, rope.expand(-1, heads, -1, -1), latent @ to_values.mT
        expected, given = torch.cat(parts, -1).float(), torch.cat([key, value], -1).float()
        if given.shape != expected.shape:
            return False
        return bool(torch.dist(given, expected) <= _ROUNDING * expected[..., :width].norm())

    def _substitute(self, latent: Tensor, rope: Tensor) -> Any:
        """The probe's own latents may be zeros, which would show nothing."""
        generator = torch.Generator().manual_seed(0)
        self._given = [
            torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in (latent, rope)
        ]
        return self._expand(*self._given)


def _unexpanded(latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    return latent, rope


def _matrices(module: Any, like: Tensor, heads: int, key_width: int) -> tuple[Tensor, Tensor]:
    """W_UK and W_UV, each heads × dim × 512. They are read at each call, so they never go stale."""
    projection = module.kv_b_proj
    if is_plain(projection):
        weight = projection.weight
    else:  # it has been given an adapter since the cache was made
        weight = projection(torch.eye(LATENT, dtype=like.dtype, device=like.device)[None])[0].T
    by_head = weight.unflatten(0, (heads, -1))
    return by_head[:, :key_width], by_head[:, key_width:]
