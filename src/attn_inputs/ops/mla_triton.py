"""The MLA cache's Triton kernels. Offsets are int64, since a cache may be larger than 2 GiB."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from attn_inputs.kernels.dtypes import FP8_MAX
from attn_inputs.kernels.float8 import from_float8, to_float8
from attn_inputs.kernels.launch import Kernel, await_previous_kernel, jit
from attn_inputs.ops import mla_layout

LATENT = tl.constexpr(mla_layout.LATENT)
ROPE = tl.constexpr(mla_layout.ROPE)
TILE = tl.constexpr(mla_layout.TILE)
TILES = tl.constexpr(mla_layout.TILES)
SCALES_START = tl.constexpr(mla_layout.SCALES_START)
ROPE_START = tl.constexpr(mla_layout.ROPE_START)
MIN_LARGEST = tl.constexpr(FP8_MAX * mla_layout.MIN_SCALE)
TOKENS_PER_PROGRAM = 4


def plan_write(
    kv_nope: Tensor, kv_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quantized: bool
) -> Callable[..., None]:
    strides = kv_nope.stride(0), kv_nope.stride(-1), kv_pe.stride(0), kv_pe.stride(-1)
    return _plan(_write_kernel, kv_cache, slot_mapping, quantized, *strides)


def plan_read(kv_cache: Tensor, slot_mapping: Tensor, quantized: bool) -> Callable[..., None]:
    return _plan(_read_kernel, kv_cache, slot_mapping, quantized)


def _plan(
    kernel: object, kv_cache: Tensor, slot_mapping: Tensor, quantized: bool, *strides: int
) -> Callable[..., None]:
    cache = mla_layout.without_head(kv_cache)
    blocks, block_size, _ = cache.shape
    block_stride, entry_stride, _ = cache.stride()
    tokens = len(slot_mapping)
    launch = Kernel(kernel, kv_cache.device).bind(
        triton.cdiv(tokens, TOKENS_PER_PROGRAM),
        *strides,
        *(tokens, slot_mapping.stride(0), blocks * block_size, block_stride, entry_stride),
        *(block_size, quantized, TOKENS_PER_PROGRAM),
    )
    if not quantized:
        return launch

    def launch_aligned(kv_nope: Tensor, kv_pe: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if (block_stride | entry_stride | kv_cache.data_ptr()) % 4:
            mla_layout.check_alignment(kv_cache)
        launch(kv_nope, kv_pe, kv_cache, slots)

    return launch_aligned


@jit(sizes=["tokens", "capacity"])
def _write_kernel(
    kv_nope: tl.tensor,  # T × 512
    kv_pe: tl.tensor,  # T × 64
    kv_cache: tl.tensor,
    slot_mapping: tl.tensor,  # T
    nope_token_stride: tl.tensor,
    nope_stride: tl.tensor,
    pe_token_stride: tl.tensor,
    pe_stride: tl.tensor,
    tokens: tl.tensor,
    slot_stride: tl.tensor,
    capacity: tl.tensor,
    block_stride: tl.tensor,
    entry_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    QUANTIZED: tl.constexpr,
    TOKENS: tl.constexpr,
    HAS_FLOAT8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    token, latent, rope = _indices(TOKENS)
    # These loads don't wait for the slots: at small sizes their latency is the kernel's time.
    real = token < tokens
    nope = tl.load(kv_nope + token * nope_token_stride + latent.to(tl.int64) * nope_stride, real)
    pe = tl.load(kv_pe + token * pe_token_stride + rope.to(tl.int64) * pe_stride, real)
    slot = _load_slots(slot_mapping, slot_stride, tokens, TOKENS)
    entry, cached = _entries(kv_cache, slot, capacity, block_stride, entry_stride, BLOCK_SIZE)
    if QUANTIZED:
        values, scales, ropes = _parts(entry)
        nope, scale = _quantize(nope.to(tl.float32))
        tl.store(values + latent, to_float8(nope, HAS_FLOAT8), cached)
        tl.store(scales, scale, cached)
        tl.store(ropes + rope, pe.to(tl.bfloat16), cached)
    else:
        tl.store(entry + latent, nope, cached)
        tl.store(entry + LATENT + rope, pe, cached)


@jit(sizes=["tokens", "capacity"])
def _read_kernel(
    kv_nope: tl.tensor,  # T × 512, contiguous
    kv_pe: tl.tensor,  # T × 64, contiguous
    kv_cache: tl.tensor,
    slot_mapping: tl.tensor,  # T
    tokens: tl.tensor,
    slot_stride: tl.tensor,
    capacity: tl.tensor,
    block_stride: tl.tensor,
    entry_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    QUANTIZED: tl.constexpr,
    TOKENS: tl.constexpr,
    HAS_FLOAT8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    token, latent, rope = _indices(TOKENS)
    real = token < tokens
    slot = _load_slots(slot_mapping, slot_stride, tokens, TOKENS)
    entry, cached = _entries(kv_cache, slot, capacity, block_stride, entry_stride, BLOCK_SIZE)
    if QUANTIZED:
        values, scales, ropes = _parts(entry)
        nope = from_float8(tl.load(values + latent, cached, 0), HAS_FLOAT8)
        nope = nope * tl.load(scales, cached, 0.0)
        pe = tl.load(ropes + rope, cached, 0.0)
    else:
        nope = tl.load(entry + latent, cached, 0.0)
        pe = tl.load(entry + LATENT + rope, cached, 0.0)
    tl.store(kv_nope + token * LATENT + latent, nope, real)
    tl.store(kv_pe + token * ROPE + rope, pe, real)


@jit()
def _tokens(TOKENS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)


@jit()
def _load_slots(
    slot_mapping: tl.tensor, stride: tl.tensor, tokens: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    # Loaded with three axes, a slot would be fetched again for each value that a thread holds.
    token = _tokens(TOKENS)
    return tl.load(slot_mapping + token * stride, token < tokens, -1).to(tl.int64)[:, None, None]


@jit()
def _indices(TOKENS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tokens and their values' indices, on the axes token × tile × value."""
    latent = tl.arange(0, TILES)[:, None] * TILE + tl.arange(0, TILE)
    return _tokens(TOKENS)[:, None, None], latent[None], tl.arange(0, ROPE)[None, None]


@jit()
def _entries(
    kv_cache: tl.tensor,
    slot: tl.tensor,
    capacity: tl.tensor,
    block_stride: tl.tensor,
    entry_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where each slot's entry starts, and whether the cache has such a slot."""
    entry = kv_cache + slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * entry_stride
    return entry, (slot >= 0) & (slot < capacity)


@jit()
def _parts(entry: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Typed pointers to an fp8_ds_mla entry's first value, its scales and its first RoPE value."""
    scales = (entry + SCALES_START).to(tl.pointer_type(tl.float32))
    ropes = (entry + ROPE_START).to(tl.pointer_type(tl.bfloat16))
    values = entry.to(tl.pointer_type(tl.uint8))
    return values, scales + tl.arange(0, TILES)[None, :, None], ropes


@jit()
def _quantize(tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scaled values, and for each tile the least power of two that brings it within ±448."""
    # Float8 has no infinity. This makes it NaN, which the maximum skips.
    tiles = tl.fma(tiles, 0.0, tiles)
    largest = tl.max(tl.abs(tiles), axis=2, keep_dims=True)
    largest = tl.where(largest > MIN_LARGEST, largest, MIN_LARGEST)
    # 448 is 1.75 × 2⁸: a mantissa above 1.75 carries into the biased exponent.
    exponent = ((largest.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return tiles * inverse, scale
