"""A batch of pieces as tensors: where its queries and keys are, and its mask."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from attn_inputs._core import PyAttentionInputs
from attn_inputs.backends.mask import range_mask, visible_keys
from attn_inputs.backends.protocol import AttentionSpec
from attn_inputs.backends.sdpa.split import Piece


@dataclass(frozen=True)
class Tile:
    """R diagonal blocks of the step's mask, stacked and padded to Q queries and K keys.

    The G heads that share a key head go in as more queries, so that keys are never repeated.
    """

    sources: torch.Tensor  # R·Q: each query's token; padding reads token 0
    targets: torch.Tensor  # R·Q: the same, but padding writes to a spare token, T
    slots: torch.Tensor  # R × K: each key's place in the cache, or in k and v
    first: torch.Tensor  # R × 1 × Q·G: a query sees its block's keys [first, end)
    end: torch.Tensor
    kept_mask: torch.Tensor | None

    def mask(self, dtype: torch.dtype) -> torch.Tensor:
        if self.kept_mask is not None:
            return self.kept_mask
        return _additive_mask(self.first, self.end, self.slots.shape[1], dtype)


def mask_entries(spec: AttentionSpec, pieces: list[Piece]) -> int:
    return len(pieces) * pieces[0].queries * spec.num_heads // spec.num_kv_heads * _width(pieces)


def make_tile(
    inputs: PyAttentionInputs, spec: AttentionSpec, pieces: list[Piece], *, keep_mask: bool
) -> Tile:
    """The pieces give the shape and the step the values, since a graph's pieces are bounds."""
    counts, _, rows, offsets = np.array(list(zip(*pieces, strict=True)))[:, :, None]
    q_bounds, kv_len = inputs.cu_seqlens.numpy(), inputs.kv_lengths.numpy()[rows]
    q_start, q_stop = q_bounds[rows] + offsets, q_bounds[rows + 1]
    tokens = q_start + np.arange(pieces[0].queries)
    last = np.minimum(q_start + counts, q_stop) - 1
    # Padded queries stand where the piece's last one does, and padded keys repeat the last key
    # that it sees: a masked NaN would still reach the output, so none may be gathered.
    positions = np.minimum(tokens, last) + (kv_len - q_stop)
    lows, highs = visible_keys(positions, np.zeros_like(kv_len), kv_len, spec.causal, spec.window)
    base = 0 if spec.page_size else inputs.cu_kv_seqlens.numpy()[rows]
    repeats = spec.num_heads // spec.num_kv_heads
    sources, targets, first, end, table_rows, first_key, last_key = _upload(
        spec.device,
        np.where(tokens <= last, tokens, 0).ravel(),
        np.where(tokens <= last, tokens, inputs.total_tokens).ravel(),
        *((edge - lows[:, :1]).repeat(repeats, axis=1)[:, None] for edge in (lows, highs)),
        rows,
        base + lows[:, :1],
        np.maximum(base + highs[:, -1:] - 1, 0),  # a row with no keys has its output dropped
    )

    width = _width(pieces)
    slots = torch.minimum(first_key + torch.arange(width, device=spec.device), last_key)
    if spec.page_size:
        pages = inputs.kv_cache_kernel_block_id_device[table_rows, slots // spec.page_size]
        slots = (slots % spec.page_size).add_(pages.clamp_(min=0), alpha=spec.page_size)
    mask = _additive_mask(first, end, width, spec.dtype) if keep_mask else None
    return Tile(sources, targets, slots, first, end, mask)


def _width(pieces: list[Piece]) -> int:
    """CUDA's kernel copies a mask whose rows are not aligned."""
    return -(-max(piece.keys for piece in pieces) // 16) * 16


def _upload(device: torch.device, *arrays: npt.NDArray[np.int64]) -> list[torch.Tensor]:
    """One copy for all. torch keeps the pinned block until that copy has run."""
    sizes = [array.size for array in arrays]
    staged = torch.empty(sum(sizes), dtype=torch.int64, pin_memory=device.type == "cuda")
    np.concatenate(arrays, axis=None, out=staged.numpy())
    parts = staged.to(device, non_blocking=True).split_with_sizes(sizes)
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def _additive_mask(
    first: torch.Tensor, end: torch.Tensor, keys: int, dtype: torch.dtype
) -> torch.Tensor:
    """The form that the kernels read, which every call would otherwise make from booleans."""
    seen = range_mask(first, end, keys)
    return torch.full_like(seen, -torch.inf, dtype=dtype).masked_fill_(seen, 0)
