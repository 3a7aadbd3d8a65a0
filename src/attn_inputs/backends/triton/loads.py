"""Reading queries, keys and values, in each format that a cache comes in.

A head is read as a tuple of parts: its first MAIN elements in PARTS equal runs, then its REST.
With PAIRED each run is two parts, its even and its odd elements. float8 can then be read as
16-bit words, which unlike bytes the GPU can transpose on their way to the matrix units.
"""

import triton.language as tl

from attn_inputs.kernels.float8 import from_float8, from_float8_pairs
from attn_inputs.kernels.launch import jit
from attn_inputs.ops.mla_triton import ROPE_START, SCALES_START, TILE


@jit()
def load_vectors(
    vectors: tl.tensor,  # a pointer to each
    live: tl.tensor,
    stride: tl.tensor,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Elements FIRST to FIRST + BLOCK of each vector. What is not live is never read."""
    dims = FIRST + tl.arange(0, BLOCK)[None, :]
    mask = live[:, None]
    if FIRST + BLOCK > DIM:
        mask &= dims < DIM
    return tl.load(vectors[:, None] + dims.to(tl.int64) * stride, mask, 0.0)


@jit()
def load_pages(
    table: tl.tensor, stride: tl.tensor, keys: tl.tensor, key_end: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    return tl.load(table + (keys.to(tl.uint32) // PAGE).to(tl.int32) * stride, keys < key_end, 0)


@jit()
def prefetch(vectors: tl.tensor, DIM: tl.constexpr) -> None:
    """Start bringing long vectors into L2. It is only a hint, so it can't fault."""
    lines = vectors[:, None] + tl.arange(0, 16)[None, :] * (DIM // 16)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, False, 1)


@jit()
def load_parts(
    vectors: tl.tensor,
    live: tl.tensor,
    stride: tl.tensor,
    dtype: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    PAIRED: tl.constexpr,
    FORMAT: tl.constexpr,
    HAS_FLOAT8: tl.constexpr,
) -> tl.tuple:
    """The parts, in `dtype`. The scales of an "fp8_cache" are left to the caller."""
    parts: tl.tuple = ()
    SIZE: tl.constexpr = MAIN // PARTS
    for first in tl.static_range(0, MAIN, SIZE):
        run = _load_run(vectors, live, stride, first, SIZE, DIM, PAIRED, HAS_FLOAT8)
        if FORMAT == "mla_fp8":
            tl.static_assert(SIZE == TILE)
            scales = (vectors + SCALES_START).to(tl.pointer_type(tl.float32)) + first // TILE
            scale = tl.load(scales, live, 0.0)[:, None]
            run = (run[0] * scale, run[1] * scale) if PAIRED else (run[0] * scale,)
        parts += run
    if FORMAT == "mla_fp8":
        rope = (vectors + ROPE_START).to(tl.pointer_type(tl.bfloat16))
        parts += (load_vectors(rope, live, 1, 0, REST, REST),)
    elif REST:
        parts += _load_run(vectors, live, stride, MAIN, REST, DIM, False, HAS_FLOAT8)
    return [part.to(dtype) for part in parts]


@jit()
def _load_run(
    vectors: tl.tensor,
    live: tl.tensor,
    stride: tl.tensor,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    PAIRED: tl.constexpr,
    HAS_FLOAT8: tl.constexpr,
) -> tl.tuple:
    if vectors.dtype.element_ty != tl.uint8:
        values = load_vectors(vectors, live, stride, FIRST, SIZE, DIM)
        run = values.reshape(values.shape[0], SIZE // 2, 2).split() if PAIRED else (values,)
    elif PAIRED:
        words = vectors.to(tl.pointer_type(tl.uint16))
        words = load_vectors(words, live, 1, FIRST // 2, SIZE // 2, DIM // 2)
        run = from_float8_pairs(words, 0, HAS_FLOAT8), from_float8_pairs(words, 1, HAS_FLOAT8)
    else:
        run = (from_float8(load_vectors(vectors, live, stride, FIRST, SIZE, DIM), HAS_FLOAT8),)
    return run


@jit()
def unpaired(parts: tl.tuple) -> tl.tuple:
    """Each run whole again."""
    runs: tl.tuple = ()
    for even in tl.static_range(0, len(parts), 2):
        runs += (tl.interleave(parts[even], parts[even + 1]),)
    return runs
