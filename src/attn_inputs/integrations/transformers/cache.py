"""Sizes and allocates a model's cache. Layers with the same window share a group."""

from collections.abc import Sequence
from math import frexp, inf, prod
from typing import Any

import torch
from torch import Tensor

from attn_inputs.integrations.transformers.probe import Entry
from attn_inputs.integrations.transformers.stores import FP8, Store
from attn_inputs.schema.config import BatchConfig, CacheGroup, StateGroup
from attn_inputs.step.transport import check_memory

# float8 keeps its precision from 2⁻⁶ to 448. The largest value seen is stored at up to this, which
# leaves 28 times as much for tokens that weren't seen, and 2¹⁰ below it for the small elements.
_LARGEST_STORED = 16

_Kept = tuple[bool, int | None]  # whether a group keeps states, and its window


class Cache:
    """Each layer's store, group, tensors and scales. One that shares keys has its owner's.

    `peaks` are the largest key and value of each layer that has scales.
    """

    @torch.inference_mode(False)  # or it could be written only in that mode
    def __init__(
        self, config: BatchConfig, stores: Sequence[Store], peaks: Sequence[Sequence[float]] = ()
    ) -> None:
        self.stores = stores
        self.groups: Sequence[int] = config.layer_to_group or [0] * len(stores)
        self.tensors: list[tuple[Tensor, ...]] = []
        self.scales: list[Tensor | None] = []
        sizes = [_size(config.groups[g]) if config.groups else () for g in self.groups]
        for layer, (store, size) in enumerate(zip(stores, sizes, strict=True)):
            # Separate tensors, since torch.compile may copy a view's whole base to write to it.
            tensors = tuple(_empty(size, entry, config.device) for entry in store.entries)
            scales = None
            if store.has_scales:
                values = [*map(_scale_for, peaks[layer])]
                scales = torch.tensor(values, dtype=torch.float32, device=config.device)
            self.tensors.append(tensors if store.owner is None else self.tensors[store.owner])
            self.scales.append(scales if store.owner is None else self.scales[store.owner])

    @property
    def owners(self) -> list[int]:
        return [layer for layer, store in enumerate(self.stores) if store.entries]


def with_groups(
    limits: BatchConfig,
    stores: Sequence[Store],
    block_size: int,
    num_blocks: int | Sequence[int] | None,
    cache_bytes: int | None,
) -> BatchConfig:
    """Adds the groups that `limits` lacks: full attention, ever narrower windows, then states."""
    if block_size < 1:
        raise ValueError(f"block_size must be at least 1, not {block_size}")
    slots = 1 + limits.max_requests
    if cache_bytes is not None:
        if num_blocks is not None:
            raise ValueError("give num_blocks or cache_bytes, not both")
        if limits.groups:
            raise ValueError("groups fix the size of the cache, so cache_bytes can't be given too")
        num_blocks = _blocks_within(cache_bytes, stores, block_size, slots)
    elif num_blocks is None:
        num_blocks = 1 + limits.max_batch_size * -(-limits.max_seq_len // block_size)

    needed: list[_Kept] = [(store.form == "state", store.window) for store in stores]
    given: list[_Kept] = [(isinstance(g, StateGroup), g.window) for g in limits.groups]
    added = sorted({*needed} - {*given}, key=lambda kept: (kept[0], -(kept[1] or inf)))
    if not isinstance(num_blocks, Sequence):
        num_blocks = [slots if is_state else num_blocks for is_state, _ in added]
    if len(num_blocks) != len(added):
        windows = [window for is_state, window in added if not is_state]
        raise ValueError(
            f"num_blocks has {len(num_blocks)} entries, but the model adds a cache group for each "
            f"of the windows {windows}" + ", and a state group" * (len(windows) < len(added))
        )
    groups = [
        StateGroup(count) if is_state else CacheGroup(block_size, count, window=window)
        for count, (is_state, window) in zip(num_blocks, added, strict=True)
    ]
    layer_to_group = [(given + added).index(kept) for kept in needed]
    changes: dict[str, Any] = {
        "groups": [*limits.groups, *groups],
        "layer_to_group": layer_to_group,
    }
    config = BatchConfig(**dict(limits) | changes)
    _check_fits(config, stores, layer_to_group)
    return config


def _check_fits(config: BatchConfig, stores: Sequence[Store], groups: Sequence[int]) -> None:
    entries = (prod(_size(config.groups[group])) for group in groups)
    size = sum(count * store.entry_bytes for count, store in zip(entries, stores, strict=True))
    try:
        check_memory(torch.device(config.device), size, 0)
    except ValueError as error:
        error.add_note("That is the key-value cache, which num_blocks or cache_bytes can limit.")
        raise


def _empty(size: tuple[int, ...], entry: Entry, device: str) -> Tensor:
    shape, dtype = (*size, *entry[0]), entry[1]
    # Small float8 heads are read faster when a block has each head's tokens together.
    heads_first = dtype == FP8 and len(shape) == 4 and shape[-1] <= 64
    order = (0, 2, 1, 3) if heads_first else tuple(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype, device=device)


def _size(group: CacheGroup | StateGroup) -> tuple[int, ...]:
    """The dimensions before an entry's."""
    if isinstance(group, StateGroup):
        return (group.num_slots,)
    return group.num_blocks * group.split, group.kernel_block_size


def _blocks_within(cache_bytes: int, stores: Sequence[Store], block_size: int, slots: int) -> int:
    """How many blocks every layer can have, once each request has its states."""
    state_bytes = slots * sum(store.entry_bytes for store in stores if store.form == "state")
    block_bytes = block_size * sum(store.entry_bytes for store in stores if store.form != "state")
    if cache_bytes < (least := state_bytes + 2 * block_bytes):
        states = f"{slots} slots of recurrent state, " if state_bytes else ""
        raise ValueError(
            f"cache_bytes is {cache_bytes}, but {states}the reserved block and one more take "
            f"{least}"
        )
    return int((cache_bytes - state_bytes) // block_bytes)


def _scale_for(peak: float) -> float:
    """A power of two, so that scaling itself rounds nothing. It is 1 for 0, NaN and infinity."""
    return 2.0 ** frexp(peak / _LARGEST_STORED)[1]
