"""Copying the keys and values that each row can see into one packed buffer."""

import triton
import triton.language as tl

from attn_inputs.backends.triton.loads import load_pages, load_vectors
from attn_inputs.kernels.float8 import from_float8
from attn_inputs.kernels.launch import await_previous_kernel, jit


@jit(sizes=["last_page", "lanes"])
def gather(
    k: tl.tensor,  # pages × PAGE × heads × dim, or tokens × heads × dim if PAGE is 0
    v: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,  # 2 × (rows + 1): where each row starts in `packed`, and in its source
    scales: tl.tensor,  # of float8 keys and values; otherwise unread
    packed: tl.tensor,  # keys × HEADS × (K_WIDTH + V_WIDTH)
    k_strides: tl.tuple,  # page, entry, head, dim
    v_strides: tl.tuple,
    table_strides: tl.tuple,
    last_page: int,
    lanes: int,  # programs that share one head of one row
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    K_WIDTH: tl.constexpr,  # zeros fill what the head sizes leave of these
    V_WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    HAS_FLOAT8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    head, lane = (tl.program_id(0) % HEADS).to(tl.int64), tl.program_id(0) // HEADS % lanes
    row, rows = tl.program_id(0) // (HEADS * lanes), tl.num_programs(0) // (HEADS * lanes)
    target, first_key = tl.load(spans + row), tl.load(spans + rows + 1 + row)
    key_end = first_key + tl.load(spans + row + 1) - target
    table += row.to(tl.int64) * table_strides[0]
    for start in range(first_key + lane * KEYS, key_end, lanes * KEYS):
        keys = start + tl.arange(0, KEYS)
        live = keys < key_end
        pages, entries = 0, keys.to(tl.int64)
        if PAGE:
            pages = load_pages(table, table_strides[1], keys, key_end, PAGE)
            pages = tl.minimum(tl.maximum(pages, 0), last_page).to(tl.int64)
            entries %= PAGE
        cells = (target + keys - first_key).to(tl.int64) * HEADS + head
        targets = packed + cells * (K_WIDTH + V_WIDTH)
        k_vectors = k + pages * k_strides[0] + entries * k_strides[1] + head * k_strides[2]
        v_vectors = v + pages * v_strides[0] + entries * v_strides[1] + head * v_strides[2]
        _copy(k_vectors, k_strides[3], scales, targets, live, K_DIM, K_WIDTH, HAS_FLOAT8)
        _copy(
            v_vectors, v_strides[3], scales + 1, targets + K_WIDTH, live, V_DIM, V_WIDTH, HAS_FLOAT8
        )


@jit()
def _copy(
    sources: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    targets: tl.tensor,
    live: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_FLOAT8: tl.constexpr,
) -> None:
    dims = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    values = load_vectors(sources, live, stride, 0, triton.next_power_of_2(WIDTH), DIM)
    if values.dtype == tl.uint8:
        values = from_float8(values, HAS_FLOAT8) * tl.load(scale)
    tl.store(targets[:, None] + dims, values, live[:, None] & (dims < WIDTH))
