"""Chooses how a step is served. Its masks and indices are made once, for all layers."""

import torch

from attn_inputs.backends.mask import packed_mask
from attn_inputs.backends.planning import host_lengths
from attn_inputs.backends.protocol import AttentionSpec
from attn_inputs.backends.sdpa.runs import Run, make_runs, runs_beat_tiles
from attn_inputs.backends.sdpa.split import cut_evenly, holds_scores, split
from attn_inputs.backends.sdpa.tile import Tile, tile_from_host, tiles_from_device
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.kernels.graphs import has_graphs

# In mask entries: the largest cacheless batch that one call serves about as soon as its tiles,
_ONE_CALL = {"cpu": 2**15}
_ACCELERATOR_ONE_CALL = 2**22
# and the most that a plan holds. Past that, each layer makes one tile's slots and mask at a time.
_MAX_KEPT = 2**26

# The whole block-diagonal mask, runs of its rows, or its tiles.
Plan = torch.Tensor | tuple[Run, ...] | list[Tile]


def plans_on_device(inputs: PyAttentionInputs) -> bool:
    """If so, the plan's shapes follow from the scalars alone. A plain CPU's graphs freeze none."""
    return inputs.lengths_are_bounds or (inputs.is_cuda_graph and has_graphs(inputs.device))


def make_plan(inputs: PyAttentionInputs, spec: AttentionSpec, held: int) -> Plan:
    """`held` is the length of the cache in pages, or with none, of k and v."""
    paged = spec.page_size is not None
    room = (
        (spec.page_size or 0) * inputs.kv_cache_kernel_block_id_device.shape[1] if paged else held
    )
    rows, tokens, longest = inputs.batch_size, inputs.total_tokens, min(inputs.max_kv_seqlen, room)
    one_call = _ONE_CALL.get(spec.device.type, _ACCELERATOR_ONE_CALL)
    cut = (
        cut_evenly(spec, rows, tokens, inputs.max_seqlen, longest)
        if plans_on_device(inputs)
        else None
    )
    if cut and not holds_scores(spec):
        # Any row may be the longest, so tiles can cost more than the whole mask.
        one_call = max(one_call, min(cut.pieces * cut.queries * cut.keys, _MAX_KEPT))
    if not paged and tokens * held <= one_call:
        return packed_mask(inputs, held, spec.causal, spec.window)

    if cut:
        tiles = tiles_from_device(inputs, spec, cut)
    elif runs_beat_tiles(spec, longest) and inputs.cu_seqlens[-1] == tokens:
        return make_runs(inputs, spec)
    else:
        q_bounds, kv_lengths = host_lengths(inputs, room)
        batches = split(spec, (q_bounds[1:] - q_bounds[:-1]).tolist(), kv_lengths.tolist())
        tiles = [tile_from_host(inputs, spec, batch) for batch in batches]
    if sum(tile.first.numel() * tile.width for tile in tiles) > _MAX_KEPT:
        return tiles
    return [tile.keeping(inputs, spec, held) for tile in tiles]
