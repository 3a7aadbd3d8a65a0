"""Flash attention over the schedule's items: one kernel for every phase, paged or packed."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from attn_inputs.backends.triton.loads import load_pages, load_parts, prefetch, unpaired
from attn_inputs.backends.triton.merge import LOG2_E, NO_SCORE, store_output, store_partial
from attn_inputs.backends.triton.schedule import load_keys, load_tile
from attn_inputs.backends.window_kernel import key_range
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.kernels.launch import await_previous_kernel, jit

_HUGE = tl.constexpr(2.0**24)  # from here on, float32 holds no fractions


def key_source(k: Tensor, inputs: PyAttentionInputs) -> tuple[Tensor, tuple[int, ...], int]:
    """The page table, its strides, and the most keys a row can have. Packed keys get a dummy."""
    table = k if k.ndim == 3 else inputs.kv_cache_kernel_block_id_device
    return table, *table_layout(k.shape, inputs)


def table_layout(k_shape: Sequence[int], inputs: PyAttentionInputs) -> tuple[tuple[int, ...], int]:
    if len(k_shape) == 3:
        return (0, 0), k_shape[0]
    table = inputs.kv_cache_kernel_block_id_device
    return table.stride(), table.shape[1] * k_shape[1]


@jit()
def _next_power_of_2(x: tl.tensor) -> tl.tensor:
    bits = tl.cast(x, tl.float32).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@jit()
def _scaled_top(top: tl.tensor, factor: tl.tensor, exact_factor: tl.tensor) -> tl.tensor:
    """A huge top score is scaled by a power of two, and so are the other scores of its query.

    Scaling a score and subtracting the top are one fused operation, which for the top itself leaves
    what rounding took from it. For a huge one, that would overflow `exp2`. Scores so large have
    no fractions left, and the factor's error is no worse than theirs. Subtracting first would be
    exact, but makes a prefill up to a tenth slower.
    """
    return top * tl.where(tl.abs(top * factor) < _HUGE, factor, exact_factor)


@jit()
def _in_float16(q: tl.tuple) -> tl.tuple:
    """Each query in units of a power of two, chosen so that float16 has room for it."""
    largest = tl.full([q[0].shape[0]], 2.0**-40, tl.float32)
    for i in tl.static_range(len(q)):
        largest = tl.maximum(largest, tl.max(tl.abs(q[i].to(tl.float32)), 1))
    unit = _next_power_of_2(largest * 2.0**-14)
    return [(part * (1 / unit)[:, None]).to(tl.float16) for part in q], unit


@jit()
def _scores(q: tl.tuple, k: tl.tuple, APART: tl.constexpr) -> tl.tensor:
    """With `APART`, no product feeds another. Triton gives one that does to each of a program's
    warp groups in whole, where the others are divided between them."""
    scores = tl.dot(q[0], k[0].T, input_precision="ieee")
    for i in tl.static_range(1, len(q)):
        if APART:  # a plain sum would be folded into the product
            scores = tl.fma(tl.dot(q[i], k[i].T, input_precision="ieee"), 1.0, scores)
        else:
            scores = tl.dot(q[i], k[i].T, scores, input_precision="ieee")
    return scores


@jit()
def _accumulated(totals: tl.tuple, decay: tl.tensor, shares: tl.tensor, v: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for i in tl.static_range(len(totals)):
        sums += (tl.dot(shares, v[i], totals[i] * decay[:, None], input_precision="ieee"),)
    return sums


@jit()
def _held(pages: tl.tensor, last_page: tl.tensor) -> tl.tensor:
    """A wrong id never leads outside the cache."""
    return tl.minimum(pages.to(tl.uint32), last_page.to(tl.uint32)).to(tl.int64)


@jit(sizes=["lse", "sinks", "kv_scales", "last_page", "behind", "ahead"])
def attend(
    q: tl.tensor,
    k: tl.tensor,  # pages × PAGE × heads × dim, or tokens × heads × dim if PAGE is 0
    v: tl.tensor,
    table: tl.tensor,
    items: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    kv_scales: tl.tensor,
    q_strides: tl.tuple,
    table_strides: tl.tuple,
    last_page: tl.int32,
    behind: int,
    ahead: int,
    scale: float,
    softcap: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_MAIN: tl.constexpr,
    DIM_REST: tl.constexpr,
    V_DIM: tl.constexpr,
    V_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PARTS: tl.constexpr,  # of a value
    PAIRED: tl.constexpr,
    PREFETCH: tl.constexpr,
    PAGE: tl.constexpr,
    K_STRIDES: tl.constexpr,  # page, entry, head, dim
    V_STRIDES: tl.constexpr,
    FORMAT: tl.constexpr,
    WINDOWED: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    LSE: tl.constexpr,
    HAS_FLOAT8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    item, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    first_query, query_end, slot = load_tile(items, item)
    origin, shift, first_key, key_end = load_keys(items, item)
    if first_query >= query_end:
        return

    lanes = tl.arange(0, KEYS)
    k += kv_head.to(tl.int64) * K_STRIDES[2]
    v += kv_head.to(tl.int64) * V_STRIDES[2]
    if PAGE:
        table += origin.to(tl.int64) * table_strides[0]
        # Pages are looked up an iteration early, so that keys and values stream without a stall.
        next_pages = load_pages(table, table_strides[1], first_key + lanes, key_end, PAGE)
        far_pages = load_pages(table, table_strides[1], first_key + KEYS + lanes, key_end, PAGE)

    # MLA's values are its keys' main parts, which are read once for both.
    IS_MLA: tl.constexpr = FORMAT == "mla" or FORMAT == "mla_fp8"
    K_PARTS: tl.constexpr = PARTS if IS_MLA else 1
    K_PAIRED: tl.constexpr = PAIRED and IS_MLA
    queries = first_query + tl.arange(0, QUERIES)
    tokens, heads = queries // GROUP, kv_head * GROUP + queries % GROUP
    q += tokens.to(tl.int64) * q_strides[0] + heads.to(tl.int64) * q_strides[1]
    q_parts = load_parts(
        q, queries < query_end, q_strides[2], q.dtype.element_ty,
        DIM_MAIN, DIM_REST, DIM, K_PARTS, K_PAIRED, "plain", HAS_FLOAT8,
    )  # fmt: skip
    scales = tl.full([QUERIES], scale, tl.float32)
    if FORMAT == "fp8_cache":
        scales *= tl.load(kv_scales)
        if q.dtype.element_ty == tl.bfloat16:  # float8 becomes float16 in a quarter of the time
            q_parts, units = _in_float16(q_parts)
            scales *= units
    dtype: tl.constexpr = q_parts[0].dtype
    # Every query of the tile sees the keys in this range, so they need no mask.
    clear_start = key_range((query_end - 1) // GROUP + shift, key_end, behind, ahead)[0]
    clear_end = key_range(first_query // GROUP + shift, key_end, behind, ahead)[1]
    to_log2 = (softcap if CAPPED else scales) * LOG2_E
    exact_to_log2 = _next_power_of_2(to_log2)

    top = tl.full([QUERIES], NO_SCORE, tl.float32)
    weight = tl.zeros([QUERIES], tl.float32)
    V_PARTS: tl.constexpr = 2 * PARTS if PAIRED else PARTS
    totals = (tl.zeros([QUERIES, V_BLOCK // V_PARTS], tl.float32),) * V_PARTS
    for start in range(first_key, key_end, KEYS):
        keys = start + lanes
        live = keys < key_end
        if PAGE:
            pages = _held(next_pages, last_page)
            # Spelled so that the compiler sees when entries are the same in every iteration.
            entries = first_key + lanes if KEYS % PAGE == 0 else keys
            entries = (entries.to(tl.uint32) % PAGE).to(tl.int64)
            next_pages = load_pages(table, table_strides[1], keys + KEYS, key_end, PAGE)
            if PREFETCH:
                far = _held(far_pages, last_page) * K_STRIDES[0]
                prefetch(k + far + ((keys + KEYS).to(tl.uint32) % PAGE) * K_STRIDES[1], DIM)
                far_pages = load_pages(table, table_strides[1], keys + 2 * KEYS, key_end, PAGE)
        else:
            pages, entries = 0, (origin + keys).to(tl.int64)
        k_parts = load_parts(
            k + pages * K_STRIDES[0] + entries * K_STRIDES[1], live, K_STRIDES[3], dtype,
            DIM_MAIN, DIM_REST, DIM, K_PARTS, K_PAIRED, FORMAT, HAS_FLOAT8,
        )  # fmt: skip
        scores = _scores(q_parts, k_parts, IS_MLA and QUERIES >= 64)
        if CAPPED:
            scores = 2 * tl.sigmoid(scores * (2 * scales / softcap)[:, None]) - 1  # tanh
        if (start < clear_start) | (start + KEYS > clear_end):
            positions = (tokens + shift - start)[:, None]
            first_seen, seen_end = key_range(positions, key_end - start, behind, ahead)
            seen = lanes[None, :] < seen_end
            if WINDOWED:
                seen &= lanes[None, :] >= first_seen
            scores = tl.where(seen, scores, float("-inf"))

        new_top = tl.maximum(top, _scaled_top(tl.max(scores, 1), to_log2, exact_to_log2))
        factor = tl.where(tl.abs(new_top) < _HUGE, to_log2, exact_to_log2)
        shares = tl.exp2(scores * factor[:, None] - new_top[:, None])
        decay = tl.exp2(top - new_top)
        top, weight = new_top, weight * decay + tl.sum(shares, 1)
        v_parts = k_parts
        if not IS_MLA:
            v_parts = load_parts(
                v + pages * V_STRIDES[0] + entries * V_STRIDES[1], live, V_STRIDES[3], dtype,
                V_BLOCK, 0, V_DIM, PARTS, PAIRED, FORMAT, HAS_FLOAT8,
            )  # fmt: skip
        totals = _accumulated(totals, decay, shares.to(dtype), v_parts)

    top = tl.where(tl.abs(top) < _HUGE, top, top * (to_log2 / exact_to_log2))  # see `_scaled_top`
    if PAIRED:
        totals = unpaired(totals)
    if FORMAT == "fp8_cache":
        totals = [total * tl.load(kv_scales + 1) for total in totals]
    sums, live_queries = (totals, top, weight), queries < query_end
    if slot < 0:
        place = (queries, live_queries, kv_head, 0)
        store_output((out, lse, sinks), sums, place, KV_HEADS, GROUP, V_DIM, SINKS, LSE)
    else:
        store_partial(partials, slot * KV_HEADS + kv_head, sums, live_queries, V_BLOCK)
