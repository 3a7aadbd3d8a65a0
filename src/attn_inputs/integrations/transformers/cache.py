"""Sizes and allocates a model's paged cache. Layers with the same window share a group."""

from collections.abc import Sequence

import torch

from attn_inputs.backends import KVCache
from attn_inputs.integrations.transformers.probe import LayerCall
from attn_inputs.schema.config import BatchConfig, CacheGroup
from attn_inputs.step.transport import check_memory


def with_groups(
    limits: BatchConfig,
    calls: list[LayerCall],
    block_size: int,
    num_blocks: int | Sequence[int] | None,
    cache_bytes: int | None,
) -> BatchConfig:
    """Adds a group for each window that `limits` lacks: full attention, then ever narrower."""
    if block_size < 1:
        raise ValueError(f"block_size must be at least 1, not {block_size}")
    if cache_bytes is not None:
        if num_blocks is not None:
            raise ValueError("give num_blocks or cache_bytes, not both")
        if limits.groups:
            raise ValueError("groups fix the size of the cache, so cache_bytes can't be given too")
        num_blocks = _blocks_within(cache_bytes, calls, block_size)
    elif num_blocks is None:
        num_blocks = 1 + limits.max_batch_size * -(-limits.max_seq_len // block_size)

    layer_windows = [call.settings["window"] for call in calls]
    given = [group.window for group in limits.groups]
    windows = sorted({*layer_windows} - {*given}, key=lambda window: -(window or float("inf")))
    counts = num_blocks if isinstance(num_blocks, Sequence) else [num_blocks] * len(windows)
    if len(counts) != len(windows):
        raise ValueError(
            f"num_blocks has {len(counts)} entries, but the model adds a cache group for each of "
            f"the windows {windows}"
        )
    added = [
        CacheGroup(block_size=block_size, num_blocks=count, window=window)
        for count, window in zip(counts, windows, strict=True)
    ]
    groups = [*limits.groups, *added]
    layer_to_group = [(given + windows).index(window) for window in layer_windows]
    return BatchConfig(**{**dict(limits), "groups": groups, "layer_to_group": layer_to_group})


@torch.inference_mode(False)  # or it could be written only in that mode
def allocate(config: BatchConfig, calls: list[LayerCall]) -> list[KVCache]:
    """Separate tensors, since torch.compile may copy a view's whole base to write to it."""
    layers = list(zip(calls, (config.groups[g] for g in config.layer_to_group or ()), strict=True))
    size = sum(_token_bytes(call) * group.num_blocks * group.block_size for call, group in layers)
    try:
        check_memory(calls[0].device, size, 0)
    except ValueError as error:
        error.add_note("That is the key-value cache, which num_blocks or cache_bytes can limit.")
        raise
    caches = []
    for call, group in layers:
        blocks = group.num_blocks * group.split, group.kernel_block_size
        k_cache, v_cache = (
            torch.empty(*blocks, *shape, dtype=call.dtype, device=call.device)
            for shape in _token_shapes(call)
        )
        caches.append((k_cache, v_cache))
    return caches


def layout(calls: list[LayerCall]) -> list[object]:
    """What a cache, once it is made, fixes about each layer."""
    return [(c.settings["causal"], c.settings["window"], _token_shapes(c)) for c in calls]


def _blocks_within(cache_bytes: int, calls: list[LayerCall], block_size: int) -> int:
    """How many blocks every layer can have."""
    block_bytes = block_size * sum(map(_token_bytes, calls))
    if cache_bytes < 2 * block_bytes:
        raise ValueError(
            f"cache_bytes is {cache_bytes}, but the reserved block and one more take "
            f"{2 * block_bytes}"
        )
    return int(cache_bytes // block_bytes)


def _token_bytes(call: LayerCall) -> int:
    return call.dtype.itemsize * sum(heads * dim for heads, dim in _token_shapes(call))


def _token_shapes(call: LayerCall) -> list[tuple[int, int]]:
    """Of one token's key, and of its value."""
    return [(call.settings["num_kv_heads"], call.settings[d]) for d in ("head_dim", "v_head_dim")]
