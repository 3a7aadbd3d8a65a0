"""Storing a tile's result, and combining the partial results of one whose keys were split.

An unfinished result is three sums over some of a query's keys: the weighted values, in parts; the
top score, in base 2; and the weights, which are relative to that. Added into one logarithm, a huge
score would swallow the weights.
"""

import triton.language as tl

from attn_inputs.backends.triton.schedule import load_split, load_tile
from attn_inputs.kernels.launch import await_previous_kernel, jit

LOG2_E = tl.constexpr(1.4426950408889634)
# Below every real score. It is finite, so that subtracting it from itself gives no NaN.
NO_SCORE = tl.constexpr(-3e38)
PARTIAL_EXTRA = tl.constexpr(16)  # room for the top and the weight that keeps the values aligned


@jit()
def _partial_cells(
    partials: tl.tensor,
    index: tl.tensor,  # slot × kv heads + kv head
    query: tl.tensor,
    QUERIES: tl.constexpr,
    V_BLOCK: tl.constexpr,
) -> tl.tensor:
    return partials + (index * QUERIES + query) * (V_BLOCK + PARTIAL_EXTRA)


@jit()
def store_partial(
    partials: tl.tensor, index: tl.tensor, sums: tl.tuple, live: tl.tensor, V_BLOCK: tl.constexpr
) -> None:
    totals, top, weight = sums
    QUERIES: tl.constexpr = top.shape[0]
    SIZE: tl.constexpr = totals[0].shape[1]
    cells = _partial_cells(partials, index, tl.arange(0, QUERIES), QUERIES, V_BLOCK)
    for i in tl.static_range(len(totals)):
        tl.store(cells[:, None] + i * SIZE + tl.arange(0, SIZE), totals[i], live[:, None])
    tl.store(cells + V_BLOCK, top, live)
    tl.store(cells + V_BLOCK + 1, weight, live)


@jit()
def store_output(
    tensors: tl.tuple,
    sums: tl.tuple,
    place: tl.tuple,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    V_DIM: tl.constexpr,
    SINKS: tl.constexpr,
    LSE: tl.constexpr,
) -> None:
    """Finish the softmax from sums over all the keys, so that a sink is counted once."""
    out, lse, sinks = tensors
    totals, top, weight = sums
    queries, live, kv_head, first_dim = place
    heads = kv_head * GROUP + queries % GROUP
    vectors = (queries // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads
    has_no_keys = weight == 0
    weight, decay = tl.where(has_no_keys, 1.0, weight), 1.0
    if SINKS:
        sink = tl.load(sinks + heads) * LOG2_E
        new_top = tl.maximum(top, sink)
        decay = tl.exp2(top - new_top)
        # Not `sink - new_top`: fused with the product above, that isn't 0 for a huge sink.
        top, weight = new_top, weight * decay + tl.exp2(tl.minimum(sink - top, 0.0))
    if LSE:
        logs = tl.where(has_no_keys, float("-inf"), (top + tl.log2(weight)) / LOG2_E)
        tl.store(lse + vectors, logs, live)
    SIZE: tl.constexpr = totals[0].shape[1]
    for i in tl.static_range(len(totals)):
        values = (totals[i] * (decay / weight)[:, None]).to(out.dtype.element_ty)
        dims = first_dim + i * SIZE + tl.arange(0, SIZE)[None, :]
        tl.store(out + vectors[:, None] * V_DIM + dims, values, live[:, None] & (dims < V_DIM))


@jit(sizes=["lse", "sinks"])
def merge(
    items: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    V_DIM: tl.constexpr,
    V_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    DIMS: tl.constexpr,
    SINKS: tl.constexpr,
    LSE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program for each leader, kv head and run of `DIMS` elements of a value."""
    RUNS: tl.constexpr = V_BLOCK // DIMS
    index, first_dim = tl.program_id(0) // RUNS, tl.program_id(0) % RUNS * DIMS
    item, kv_head = index // KV_HEADS, index % KV_HEADS
    # The items are older than `attend`, the previous kernel, so they can be read while it runs.
    first_query, query_end, slot = load_tile(items, item)
    split, splits, leaders = load_split(items, item)
    # The time is that of waiting for loads, so the shape that needs fewer of them wins.
    queries = tl.cdiv(query_end - first_query, tl.maximum(leaders, 1))
    is_tall = tl.cdiv(queries, 16) * tl.cdiv(splits, 4) < tl.cdiv(queries, 2) * tl.cdiv(splits, 32)
    await_previous_kernel(OVERLAP)
    if (slot < 0) | (split >= leaders):
        return
    tensors = (out, lse, sinks)
    work = (first_query, query_end, slot - split, split, splits, leaders, kv_head, first_dim)
    for tall in tl.static_range(2):
        if is_tall == tall:
            _merge(
                partials, tensors, work, 16 if tall else 2, 4 if tall else 32,
                DIMS, KV_HEADS, GROUP, V_DIM, V_BLOCK, QUERIES, SINKS, LSE,
            )  # fmt: skip


@jit()
def _merge(
    partials: tl.tensor,
    tensors: tl.tuple,
    work: tl.tuple,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    V_DIM: tl.constexpr,
    V_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    SINKS: tl.constexpr,
    LSE: tl.constexpr,
) -> None:
    """A tile's leaders deal its queries among themselves, a block at a time."""
    first_query, query_end, first_slot, split, splits, leaders, kv_head, first_dim = work
    dims = first_dim + tl.arange(0, DIMS)
    for start in range(first_query + split * BLOCK_QUERIES, query_end, leaders * BLOCK_QUERIES):
        queries = start + tl.arange(0, BLOCK_QUERIES)
        top = tl.full([BLOCK_QUERIES], NO_SCORE, tl.float32)
        weight = tl.zeros([BLOCK_QUERIES], tl.float32)
        total = tl.zeros([BLOCK_QUERIES, DIMS], tl.float32)
        for block in range(0, splits, BLOCK_SPLITS):
            parts = block + tl.arange(0, BLOCK_SPLITS)[None, :]
            indices = (first_slot + parts) * KV_HEADS + kv_head
            in_tile = (queries - first_query)[:, None]
            cells = _partial_cells(partials, indices, in_tile, QUERIES, V_BLOCK)
            live = (queries < query_end)[:, None] & (parts < splits)
            tops = tl.load(cells + V_BLOCK, live, NO_SCORE)
            weights = tl.load(cells + V_BLOCK + 1, live, 0.0)
            totals = tl.load(cells[:, :, None] + dims, live[:, :, None], 0.0)
            new_top = tl.maximum(top, tl.max(tops, 1))
            shares, decay = tl.exp2(tops - new_top[:, None]), tl.exp2(top - new_top)
            top, weight = new_top, weight * decay + tl.sum(weights * shares, 1)
            total = total * decay[:, None] + tl.sum(totals * shares[:, :, None], 1)
        place = (queries, queries < query_end, kv_head, first_dim)
        store_output(tensors, ((total,), top, weight), place, KV_HEADS, GROUP, V_DIM, SINKS, LSE)
