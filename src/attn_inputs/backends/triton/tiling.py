"""How big a piece of attention one program takes. The sizes were tuned on an H100."""

from dataclasses import dataclass, replace

import torch
import triton

from attn_inputs.backends.protocol import AttentionSpec

SMALLEST_DOT = 16


@dataclass(frozen=True)
class Tiling:
    queries: int  # (token, head) pairs that share one kv head
    keys: int
    warps: int
    stages: int
    programs_per_processor: int  # keys are split until the device has this many programs
    min_split_keys: int


def dim_blocks(dim: int) -> tuple[int, int]:
    """Two powers of two that cover `dim`, so that 192 costs 128 + 64. The second may be 0."""
    main = max(SMALLEST_DOT, 1 << dim.bit_length() - 1)
    rest = padded(dim - main) if dim > main else 0
    return (2 * main, 0) if rest == main else (main, rest)


def padded(dim: int) -> int:
    return max(SMALLEST_DOT, int(triton.next_power_of_2(dim)))


def processors_and_shared_bytes(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":  # Triton's interpreter: few enough to be quick, and keys still split
        return 4, 227 << 10
    properties = torch.cuda.get_device_properties(device)
    shared = getattr(properties, "shared_memory_per_block_optin", 1 << 16)
    return properties.multi_processor_count, shared


def choose_tiling(spec: AttentionSpec, queries: int) -> Tiling:
    """The tiling for rows of about 16, 64, or 128 and more (token, head) pairs."""
    tiling = _fastest(spec, queries)
    limit = processors_and_shared_bytes(spec.device)[1]
    while _shared_bytes(spec, tiling) > limit and tiling.keys > SMALLEST_DOT:
        if tiling.stages > 2:
            tiling = replace(tiling, stages=tiling.stages - 1)
        elif tiling.queries > 2 * tiling.keys:
            tiling = replace(tiling, queries=tiling.queries // 2, warps=4)
        else:
            tiling = replace(tiling, keys=tiling.keys // 2)
    return tiling


def _shared_bytes(spec: AttentionSpec, tiling: Tiling) -> int:
    """The queries, the keys and values in flight, and the scores."""
    k_width, v_width = sum(dim_blocks(spec.head_dim)), padded(spec.v_head_dim)
    streamed = tiling.stages * tiling.keys * (k_width + v_width)
    return (tiling.queries * (k_width + tiling.keys) + streamed) * spec.dtype.itemsize


def _fastest(spec: AttentionSpec, queries: int) -> Tiling:
    if spec.dtype == torch.float32:  # exact products run without the matrix units
        return Tiling(min(queries, 32), 32, 4, 2, 2, 128)
    if queries == 16:
        return Tiling(16, 64, 4, 3, 3, 128)
    if queries == 64:
        return Tiling(64, 64, 4, 2, 2, 256)
    return Tiling(128, 64, 8, 3, 1, 256)
