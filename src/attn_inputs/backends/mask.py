"""A step's masks."""

from typing import SupportsIndex

import torch

from attn_inputs.backends.checks import check_types
from attn_inputs.backends.window import Reach
from attn_inputs.container.door import for_attention
from attn_inputs.container.inputs import PyAttentionInputs


def attention_mask(
    inputs: PyAttentionInputs, causal: bool = True, window: int | None = None
) -> torch.Tensor:
    """The step's block-diagonal mask, True where a query sees a key. It is made with no sync.

    Returns a `total_tokens` × `context_total_kv_length` bool tensor on the inputs' device. Keys
    are packed as `cu_kv_seqlens` says. For `input_lengths=[2, 1]` and `prefix_lengths=[0, 2]`::

        1 0 0 0 0
        1 1 0 0 0
        0 0 1 1 1
    """
    check_types(inputs)
    check_window(window)
    inputs = for_attention(inputs, None)
    if inputs.lengths_are_bounds and not (inputs.total_tokens and inputs.context_total_kv_length):
        # Deriving the mask's shape from the device sides would sync.
        raise ValueError("the inputs lack total_tokens or context_total_kv_length")
    return packed_mask(inputs, inputs.context_total_kv_length, causal, window)


def check_window(window: int | None) -> None:
    if window is None:
        return
    if not isinstance(window, SupportsIndex):
        raise TypeError(f"window must be an integer, or None for no window, not {window!r}")
    if window < 1:
        raise ValueError(f"window must be at least 1, or None for no window, not {window}")


def packed_mask(
    inputs: PyAttentionInputs, keys: int, causal: bool, window: int | None
) -> torch.Tensor:
    """`attention_mask` over the first `keys` keys."""
    bounds = inputs.cu_seqlens_device, inputs.cu_kv_seqlens_device
    return range_mask(*key_ranges(*bounds, inputs.total_tokens, causal, window), keys)


def key_ranges(
    q_bounds: torch.Tensor, kv_bounds: torch.Tensor, queries: int, causal: bool, window: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The packed keys [first, end) that each query sees. A graph's padding sees none."""
    tokens = torch.arange(queries, dtype=q_bounds.dtype, device=q_bounds.device)
    # Padding lands in row B, which starts and ends at the last bound.
    rows = torch.searchsorted(q_bounds[1:].contiguous(), tokens, right=True)
    next_rows = (rows + 1).clamp_(max=len(q_bounds) - 1)
    start, stop = kv_bounds[rows], kv_bounds[next_rows]
    return Reach.of(causal, window).key_range(tokens + stop - q_bounds[next_rows], start, stop)


def range_mask(first: torch.Tensor, end: torch.Tensor, keys: int) -> torch.Tensor:
    """Add an axis of `keys` entries that is True in [first, end)."""
    columns = torch.arange(keys, dtype=first.dtype, device=first.device)
    return (columns >= first[..., None]).logical_and_(columns < end[..., None])
