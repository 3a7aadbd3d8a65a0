"""The entry that one token takes in an MLA cache, and the shapes that such a cache comes in."""

from math import gcd

from torch import Tensor

LATENT = 512
ROPE = 64

# fp8_ds_mla: float8 latent values in tiles, a float32 scale a tile, bfloat16 RoPE values.
TILE = 128
TILES = LATENT // TILE
SCALES_START = LATENT
ROPE_START = SCALES_START + 4 * TILES
MIN_SCALE = 2.0**-13  # FlashMLA's floor of 1e-4, rounded up to a power of two

ENTRY_SIZES = {"fp8_ds_mla": ROPE_START + 2 * ROPE, "none": LATENT + ROPE}


def without_head(kv_cache: Tensor) -> Tensor:
    """A cache of any accepted shape as blocks × block_size × entry."""
    if kv_cache.ndim == 3:
        return kv_cache
    return kv_cache.squeeze(1 if kv_cache.shape[1] == 1 else 2)


def with_head(kv_cache: Tensor) -> Tensor:
    """As blocks × block_size × 1 × entry. Any other shape is left for the checks to refuse."""
    if kv_cache.ndim == 3:
        return kv_cache.unsqueeze(2)
    return kv_cache.transpose(1, 2) if kv_cache.ndim == 4 and kv_cache.shape[1] == 1 else kv_cache


def check_alignment(kv_cache: Tensor) -> None:
    """What the kernels need of an fp8_ds_mla cache."""
    steps = zip(kv_cache.shape[:-1], kv_cache.stride(), strict=False)
    if gcd(kv_cache.data_ptr(), *[stride for size, stride in steps if size > 1]) % 4:
        raise ValueError(
            "kv_cache's entries hold float32 scales, so each must start on a 4-byte boundary; "
            f"its storage offset is {kv_cache.storage_offset()} and its strides {kv_cache.stride()}"
        )
