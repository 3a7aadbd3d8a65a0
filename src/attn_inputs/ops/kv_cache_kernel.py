"""The Triton kernel behind `write_kv_cache`."""

import triton
import triton.language as tl
from torch import Tensor

from attn_inputs.kernels.dtypes import FP8_MAX
from attn_inputs.kernels.float8 import to_float8
from attn_inputs.kernels.launch import Kernel, Launch, await_previous_kernel, jit

_ELEMENTS_PER_PROGRAM = 1024
_LIMIT = tl.constexpr(FP8_MAX)


@jit()
def _copy(
    source: tl.tensor,
    source_strides: tl.tuple,  # token, head, dim
    target: tl.tensor,
    target_strides: tl.tuple,  # page, entry, head, dim
    heads: tl.tensor,
    scale: tl.tensor,  # a pointer, or None to copy the values as they are
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HAS_FLOAT8: tl.constexpr,
) -> None:
    """Copy some heads of one token."""
    heads = heads.to(tl.int64)[:, None]
    dims = tl.arange(0, triton.next_power_of_2(DIM)).to(tl.int64)[None, :]
    inside = (heads < HEADS) & (dims < DIM)
    source += heads * source_strides[1]
    target += heads * target_strides[2]
    values = tl.load(source + dims * source_strides[2], inside)
    if scale is not None:
        values = tl.div_rn(values.to(tl.float32), tl.load(scale))
        values = tl.where(values > _LIMIT, _LIMIT, tl.where(values < -_LIMIT, -_LIMIT, values))
        values = to_float8(values, HAS_FLOAT8)
    tl.store(target + dims * target_strides[3], values, inside)


@jit(sizes=["pages"])
def _write(
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slot_mapping: tl.tensor,
    kv_scales: tl.tensor,  # or None
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_cache_strides: tl.tuple,
    v_cache_strides: tl.tuple,
    slot_strides: tl.tuple,
    pages: int,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    HAS_FLOAT8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    parts = tl.cdiv(HEADS, BLOCK_HEADS)
    token = (tl.program_id(0) // parts).to(tl.int64)
    heads = tl.program_id(0) % parts * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    slot = tl.load(slot_mapping + token * slot_strides[0]).to(tl.int64)
    page, entry = slot // PAGE_SIZE, slot % PAGE_SIZE
    if (slot >= 0) & (page < pages):
        k_cache += page * k_cache_strides[0] + entry * k_cache_strides[1]
        v_cache += page * v_cache_strides[0] + entry * v_cache_strides[1]
        k += token * k_strides[0]
        v += token * v_strides[0]
        k_scale, v_scale = kv_scales, None if kv_scales is None else kv_scales + 1
        _copy(k, k_strides, k_cache, k_cache_strides, heads, k_scale, HEADS, K_DIM, HAS_FLOAT8)
        _copy(v, v_strides, v_cache, v_cache_strides, heads, v_scale, HEADS, V_DIM, HAS_FLOAT8)


def plan_write(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    kv_scales: Tensor | None = None,
) -> Launch:
    pages, page_size, heads, k_dim = k_cache.shape
    tokens, _, v_dim = v.shape
    fitting = _ELEMENTS_PER_PROGRAM // triton.next_power_of_2(max(k_dim, v_dim))
    block = min(max(fitting, 1), triton.next_power_of_2(heads))
    strides = [tensor.stride() for tensor in (k, v, k_cache, v_cache, slot_mapping)]
    scalars = (
        *[None] * (kv_scales is None),
        *strides,
        pages,
        page_size,
        heads,
        k_dim,
        v_dim,
        block,
    )
    return Kernel(_write, k.device).bind(tokens * triton.cdiv(heads, block), *scalars)
