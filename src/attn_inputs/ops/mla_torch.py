"""The MLA cache in plain torch operations, for devices without Triton."""

import torch
from torch import Tensor

from attn_inputs.kernels.dtypes import FP8_MAX, float8_as_bytes
from attn_inputs.ops.dispatch import torch_form
from attn_inputs.ops.mla_layout import (
    MIN_SCALE,
    ROPE_START,
    SCALES_START,
    TILE,
    TILES,
    without_head,
)
from attn_inputs.ops.slots import write_slots


@torch_form
def write(
    kv_nope: Tensor, kv_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quantized: bool
) -> None:
    if len(slot_mapping):
        parts = [kv_nope.flatten(1), kv_pe.flatten(1)]
        entries = torch.cat(_quantize(*parts) if quantized else parts, dim=1)
        write_slots(slot_mapping, (entries, without_head(float8_as_bytes(kv_cache))))


@torch_form
def read(
    kv_nope: Tensor, kv_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quantized: bool
) -> None:
    cache = without_head(float8_as_bytes(kv_cache))
    tokens, places = _locate(cache, slot_mapping)
    entries = cache[places].contiguous()
    parts = dequantize(entries) if quantized else entries.tensor_split([kv_nope.shape[1]], dim=1)
    for output, values in zip((kv_nope, kv_pe), parts, strict=True):
        output.zero_()[tokens] = values


def _locate(cache: Tensor, slot_mapping: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The tokens whose slots are in the cache, and their blocks and places in them."""
    blocks, block_size, _ = cache.shape
    slots = slot_mapping.long()
    tokens = ((slots >= 0) & (slots < blocks * block_size)).nonzero()[:, 0]
    slots = slots[tokens]
    return tokens, (slots // block_size, slots % block_size)


def _quantize(kv_nope: Tensor, kv_pe: Tensor) -> list[Tensor]:
    tiles = kv_nope.float().reshape(-1, TILES, TILE)
    largest = tiles.abs().nan_to_num_(0.0, 0.0).amax(dim=2, keepdim=True)
    # frexp is exact where log2 is not. Its mantissa is 0.5 for a power of two.
    least = (largest / FP8_MAX).clamp_min(MIN_SCALE)
    mantissa, _ = torch.frexp(least)
    scales = torch.where(mantissa == 0.5, least, least / mantissa)
    values = tiles.div_(scales).nan_to_num_(torch.nan, torch.nan, torch.nan)
    parts = values.to(torch.float8_e4m3fn), scales, kv_pe.bfloat16()
    return [part.flatten(1).contiguous().view(torch.uint8) for part in parts]


def dequantize(entries: Tensor) -> tuple[Tensor, Tensor]:
    """The latent and RoPE values, in bfloat16, of tokens × 656 bytes."""
    values, scales, kv_pe = entries.tensor_split([SCALES_START, ROPE_START], dim=1)
    tiles = values.view(torch.float8_e4m3fn).float().reshape(-1, TILES, TILE)
    tiles *= scales.view(torch.float32)[:, :, None]
    return tiles.flatten(1).bfloat16(), kv_pe.view(torch.bfloat16)
