"""How big a piece of attention one program takes. The sizes were tuned on an H100."""

from bisect import bisect_left
from dataclasses import dataclass, replace

import torch
import triton

from attn_inputs.backends.protocol import AttentionSpec
from attn_inputs.kernels import hardware
from attn_inputs.ops.mla_layout import ENTRY_SIZES, TILES

TILE_SIZES = (16, 64, 128, 256)
_SMALLEST_DOT = 16


@dataclass(frozen=True)
class Tiling:
    queries: int  # (token, head) pairs that share one kv head
    keys: int
    warps: int
    stages: int
    programs_per_processor: int = 2  # keys are split until the device has this many programs
    min_split_keys: int = 256
    registers: int | None = None  # a cap, so that more programs fit on one of Hopper's processors
    parts: int = 1  # that a value is read in, as `loads.py` describes
    paired: bool = False
    tails: bool = False  # see `schedule.py`; they pay where one program can't use up the bandwidth
    prefetch: bool = False  # for keys so long that shared memory has no room to read ahead


def padded(dim: int) -> int:
    return max(_SMALLEST_DOT, int(triton.next_power_of_2(dim)))


def dim_blocks(dim: int) -> tuple[int, int]:
    """Two powers of two that cover `dim`, so that 192 costs 128 + 64. The second may be 0."""
    main = max(_SMALLEST_DOT, 1 << dim.bit_length() - 1)
    rest = padded(dim - main) if dim > main else 0
    return (2 * main, 0) if rest == main else (main, rest)


def is_quantised(spec: AttentionSpec) -> bool:
    return spec.cache_format in ("fp8_cache", "mla_fp8")


def choose_tiling(spec: AttentionSpec, queries: int, aligned: bool) -> Tiling:
    """The tiling for tiles of about `queries`, shrunk until it fits in shared memory.

    `aligned` says that keys and values can be read 16 bytes at a time.
    """
    device = hardware.describe(spec.device)
    is_hopper = device.capability[0] == 9 or not device.is_gpu  # the interpreter tests its tiles
    if spec.dtype == torch.float32 or not aligned:
        # Exact float32 products can't use the matrix units, so large tiles gain nothing. Unaligned
        # keys and values take turns in one buffer, and from 64 queries up ptxas 12.8 can then
        # leave the values' descriptor uninitialised, which gives wrong results.
        tiling = Tiling(min(queries, 32), 32, 4, 2, min_split_keys=128)
    elif not is_hopper and queries > 16 and spec.v_head_dim > 256:
        # Only Hopper has room for the sums of 64 such queries.
        tiling = Tiling(32, 32, 4, 3, parts=8, paired=is_quantised(spec), tails=True)
    else:
        # The largest tile leaves each thread too few registers, except on Hopper.
        tiling = _fastest(spec, queries if is_hopper else min(queries, 128))
    while _shared_bytes(spec, tiling) > device.shared_bytes and (smaller := _shrunk(tiling)):
        tiling = smaller
    width = padded(spec.v_head_dim)
    return replace(
        tiling,
        parts=TILES if spec.cache_format == "mla_fp8" else min(tiling.parts, max(width // 64, 1)),
        paired=tiling.paired and width > _SMALLEST_DOT,
        prefetch=tiling.prefetch and device.capability[0] == 9,
        registers=tiling.registers if is_hopper else None,
    )


def _fastest(spec: AttentionSpec, queries: int) -> Tiling:
    if spec.is_mla:
        return _MLA_DECODE[spec.cache_format] if queries == 16 else _MLA_LARGE
    dim = max(spec.head_dim, spec.v_head_dim)
    table = _FASTEST_FP8 if is_quantised(spec) else _FASTEST
    return table[queries][bisect_left(_HEAD_SIZES, dim)]


def _shrunk(tiling: Tiling) -> Tiling | None:
    if tiling.stages > 2:
        return replace(tiling, stages=tiling.stages - 1)
    if tiling.keys > _SMALLEST_DOT and tiling.queries <= 2 * tiling.keys:
        return replace(tiling, keys=tiling.keys // 2)
    if tiling.queries > _SMALLEST_DOT:
        return replace(tiling, queries=tiling.queries // 2, warps=max(tiling.warps // 2, 4))
    return None


def _shared_bytes(spec: AttentionSpec, tiling: Tiling) -> int:
    """The queries, the scores, and the keys and values in flight."""
    size, k_width = spec.dtype.itemsize, sum(dim_blocks(spec.head_dim))
    width = k_width + (0 if spec.is_mla else padded(spec.v_head_dim))
    stored = {"fp8_cache": width, "mla_fp8": ENTRY_SIZES["fp8_ds_mla"]}.get(spec.cache_format)
    per_key = (tiling.stages - 1) * (stored or width * size)
    if tiling.queries >= 64 or size > 2:  # these multiply from shared memory, not from registers
        per_key += width * size
    return tiling.queries * (k_width + tiling.keys) * size + tiling.keys * per_key


_HEAD_SIZES = (64, 128, 256, 512)  # the most that each column below serves
_NARROW_PREFILL = Tiling(64, 64, 4, 3, 4, registers=128)
_WIDE_PREFILL = Tiling(128, 64, 8, 3, 1)
_WIDEST_PREFILL = Tiling(64, 32, 8, 2, 1, parts=2)
# By tile size, then by head size.
_FASTEST = {
    16: (
        Tiling(16, 64, 4, 3, 4, 128),
        Tiling(16, 128, 4, 2, 2, 128),
        Tiling(16, 64, 4, 2, 2, 128),
        Tiling(16, 32, 4, 3, 1, 128, parts=4, tails=True),
    ),
    64: (_NARROW_PREFILL, Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 2), _WIDEST_PREFILL),
    128: (_NARROW_PREFILL, Tiling(128, 32, 8, 3, registers=128), _WIDE_PREFILL, _WIDEST_PREFILL),
    256: (
        Tiling(128, 64, 8, 3, registers=128),
        Tiling(256, 64, 16, 3, 1),
        _WIDE_PREFILL,
        _WIDEST_PREFILL,
    ),
}
_FP8_PREFILL = (_NARROW_PREFILL, Tiling(128, 128, 8, 3, 1), _WIDE_PREFILL, _WIDEST_PREFILL)
_FASTEST_FP8 = {
    16: (
        Tiling(16, 256, 4, 2, paired=True, tails=True),
        Tiling(16, 128, 4, 2, 3, 128, registers=168, paired=True, tails=True),
        Tiling(16, 64, 4, 3, 3, registers=168, paired=True),
        Tiling(16, 32, 4, 3, parts=4, paired=True, tails=True),
    ),
    64: _FASTEST[64],
    128: _FP8_PREFILL,
    256: _FP8_PREFILL,
}
_MLA_DECODE = {
    "mla": Tiling(16, 64, 4, 3, 1, 64, parts=8, tails=True),
    "mla_fp8": Tiling(16, 32, 4, 3, 2, 64, paired=True, tails=True),
}
_MLA_LARGE = Tiling(64, 64, 8, 2, 1, parts=4, tails=True, prefetch=True)
