"""A tile's keys and values, gathered from a cache of any format or from packed tokens."""

import torch
from torch import Tensor

from attn_inputs.backends.protocol import AttentionSpec, KVCache
from attn_inputs.kernels.dtypes import float8_as_bytes
from attn_inputs.ops.mla_torch import dequantize


def gather_keys(
    spec: AttentionSpec, source: KVCache, kv_scales: Tensor | None, slots: Tensor
) -> KVCache:
    """Each R × heads × K × dim in the spec's dtype, for R × K slots."""
    keys = _gather(source[0], slots)
    if spec.cache_format == "mla_fp8":
        keys = torch.cat(dequantize(keys.flatten(0, 2)), 1).view(*slots.shape, 1, -1).to(spec.dtype)
    values = keys[..., : spec.v_head_dim] if spec.is_mla else _gather(source[1], slots)
    if kv_scales is not None:
        wide = torch.promote_types(spec.dtype, torch.float32)
        keys, values = (
            codes.view(torch.float8_e4m3fn).to(wide).mul_(scale).to(spec.dtype)
            for codes, scale in zip((keys, values), kv_scales.unbind(), strict=True)
        )
    return keys.transpose(1, 2), values.transpose(1, 2)


def _gather(source: Tensor, slots: Tensor) -> Tensor:
    source = float8_as_bytes(source)
    if source.ndim == 4:
        page_size = source.shape[1]
        if source.stride(0) != page_size * source.stride(1):
            return source[slots // page_size, slots % page_size].contiguous()
        source = source.flatten(0, 1)
    return torch.unflatten(source.index_select(0, slots.flatten()), 0, slots.shape)
