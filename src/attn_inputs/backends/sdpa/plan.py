"""The masks and gather indices of one step, made once for all layers."""

from dataclasses import dataclass

import torch

from attn_inputs._core import PyAttentionInputs
from attn_inputs.backends.mask import packed_mask, range_mask, visible_keys
from attn_inputs.backends.protocol import AttentionSpec
from attn_inputs.backends.sdpa.split import Piece, split

# In mask entries: the largest cacheless batch that one call serves sooner than its split form,
_ONE_CALL = {"cpu": 2**15}
_ACCELERATOR_ONE_CALL = 2**22
# and the most that a plan holds. Past that, each layer makes one tile's mask at a time.
_MAX_KEPT = 2**26


@dataclass(frozen=True)
class Tile:
    """R diagonal blocks of the step's mask, stacked and padded to Q queries and K keys."""

    sources: torch.Tensor  # R·Q: each query's token; padding reads token 0
    targets: torch.Tensor  # R·Q: the same, but padding writes to a spare token, T
    slots: torch.Tensor  # R × K: each key's place in the cache, or in k and v
    first: torch.Tensor  # R × Q: a query sees its block's keys [first, end)
    end: torch.Tensor
    kept_mask: torch.Tensor | None

    def mask(self) -> torch.Tensor:
        if self.kept_mask is not None:
            return self.kept_mask
        return range_mask(self.first, self.end, self.slots.shape[1])


# The whole block-diagonal mask, or its tiles.
Plan = torch.Tensor | list[Tile]


def shapes_are_frozen(inputs: PyAttentionInputs) -> bool:
    """On the CPU a graph's container is run anew at each step, so its plan may change shape."""
    return inputs.is_cuda_graph and inputs.device.type != "cpu"


def make_plan(inputs: PyAttentionInputs, spec: AttentionSpec, keys: int) -> Plan:
    """`keys` is the length of k and v."""
    frozen = shapes_are_frozen(inputs)
    one_call = _ONE_CALL.get(spec.device.type, _ACCELERATOR_ONE_CALL)
    if frozen:
        # Any row may be the longest, so tiles can cost more than the whole mask.
        tiled = inputs.batch_size * inputs.max_seqlen * min(inputs.max_kv_seqlen, keys)
        one_call = max(one_call, min(tiled, _MAX_KEPT if spec.softcap is None else 0))
    if spec.page_size is None and inputs.total_tokens * keys <= one_call:
        return packed_mask(inputs, keys, spec.causal, spec.window)

    if frozen:
        longest = inputs.max_kv_seqlen if spec.page_size else min(inputs.max_kv_seqlen, keys)
        lengths = [inputs.max_seqlen] * inputs.batch_size, [longest] * inputs.batch_size
    else:
        lengths = inputs.cu_seqlens.diff().tolist(), inputs.kv_lengths.tolist()
    batches = split(spec, *lengths, bounds=frozen)
    entries = sum(len(batch) * batch[0].queries * _width(batch) for batch in batches)
    return [_make_tile(inputs, spec, batch, keep_mask=entries <= _MAX_KEPT) for batch in batches]


def _width(pieces: list[Piece]) -> int:
    """CUDA's kernel copies a mask whose rows are not aligned."""
    return -(-max(piece.keys for piece in pieces) // 16) * 16


def _make_tile(
    inputs: PyAttentionInputs, spec: AttentionSpec, pieces: list[Piece], *, keep_mask: bool
) -> Tile:
    """The pieces give the shape only. Values come from the device, as a graph's tiles need."""
    device, width = spec.device, _width(pieces)
    places = [[piece.row, piece.row + 1, piece.offset, piece.queries] for piece in pieces]
    staged = torch.tensor(places, pin_memory=device.type == "cuda")
    rows, next_rows, offsets, counts = staged.to(device, non_blocking=True).chunk(4, dim=1)

    q_start, q_stop = inputs.cu_seqlens_device[rows], inputs.cu_seqlens_device[next_rows]
    kv_len = inputs.kv_lengths_device[rows]
    q_start = q_start + offsets
    tokens = q_start + torch.arange(pieces[0].queries, device=device)
    last = torch.minimum(q_start + counts, q_stop) - 1
    is_real = tokens <= last
    # Padded queries stand where the piece's last one does, and padded keys repeat the last key
    # that it sees: a masked NaN would still reach the output, so none may be gathered.
    positions = torch.minimum(tokens, last) + (kv_len - q_stop)
    first, end = visible_keys(positions, torch.zeros_like(kv_len), kv_len, spec.causal, spec.window)
    origin = first[:, :1]
    keys = torch.minimum(origin + torch.arange(width, device=device), end[:, -1:] - 1)
    first, end = first - origin, end - origin
    return Tile(
        sources=(tokens * is_real).flatten(),
        targets=tokens.where(is_real, inputs.total_tokens).flatten(),
        slots=_slots(inputs, spec, rows, keys),
        first=first,
        end=end,
        kept_mask=range_mask(first, end, width) if keep_mask else None,
    )


def _slots(
    inputs: PyAttentionInputs, spec: AttentionSpec, rows: torch.Tensor, keys: torch.Tensor
) -> torch.Tensor:
    """A row with no keys asks for key −1. Its output is dropped, so any slot will do."""
    if spec.page_size is None:
        return (inputs.cu_kv_seqlens_device[rows] + keys).clamp_(min=0)
    pages = inputs.kv_cache_kernel_block_id_device[rows, keys // spec.page_size]
    return (keys % spec.page_size).add_(pages, alpha=spec.page_size).clamp_(min=0)
