"""Cutting a step into work items of similar size, on the device, once for all layers.

The queries of one kv head are numbered token × group + head in the group, and a tile is a run of
them within a row. An item is a tile with a range of keys. Only real lengths decide the cut, so a
graph's upper bounds cost nothing.

A share is the step's work divided by the items that fill the device. A tile whose keys make n
whole shares becomes n leading items, and `merge` joins their results. The leaders divide what is
left over among themselves, or with `TAILS`, leave it to one more item, the tile's tail. Leaders
come first in the list. Tails and short tiles follow, longest first, and so fill the gaps.
"""

import triton.language as tl

from attn_inputs.backends.window_kernel import key_range
from attn_inputs.kernels.launch import await_previous_kernel, jit

# An item is this many int32: see the three functions below.
ITEM_SIZE = tl.constexpr(10)
_BLOCK = tl.constexpr(512)


@jit()
def load_tile(items: tl.tensor, item: tl.tensor) -> tl.tuple:
    """An item's first query, the end of its tile, and the slot of its partial result, or −1."""
    cells = items + item * ITEM_SIZE
    return tl.load(cells), tl.load(cells + 1), tl.load(cells + 2)


@jit()
def load_keys(items: tl.tensor, item: tl.tensor) -> tl.tuple:
    """Where an item's row keeps its keys, position minus token index, and its range of keys."""
    cells = items + item * ITEM_SIZE + 3
    return tl.load(cells), tl.load(cells + 1), tl.load(cells + 2), tl.load(cells + 3)


@jit()
def load_split(items: tl.tensor, item: tl.tensor) -> tl.tuple:
    """Which of its tile's items this is, how many there are, and how many of them lead."""
    cells = items + item * ITEM_SIZE + 7
    return tl.load(cells), tl.load(cells + 1), tl.load(cells + 2)


@jit()
def _store_items(items: tl.tensor, item: tl.tensor, values: tl.tuple, mask: tl.tensor) -> None:
    for cell in tl.static_range(ITEM_SIZE):
        tl.store(items + item * ITEM_SIZE + cell, values[cell], mask)


@jit()
def _describe(
    row: tl.tensor,
    step: tl.tuple,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    PAGED: tl.constexpr,
) -> tl.tuple:
    """Rows' tokens, keys, tiles and keys a tile. The padding tokens are one more row, with no keys.

    Lengths are clamped, so that a wrong hand-filled field can't lead outside a tensor.
    """
    cu_seqlens, cu_stride, key_field, key_stride, rows, tokens, key_limit, behind, ahead = step
    real = row < rows
    start = tl.load(cu_seqlens + row * cu_stride, row <= rows, tokens)
    start = tl.minimum(tl.maximum(start, 0), tokens)
    end = tl.load(cu_seqlens + (row + 1) * cu_stride, real, tokens)
    end = tl.minimum(tl.maximum(end, start), tokens)
    if PAGED:
        origin = row
        kv_length = tl.minimum(tl.load(key_field + row * key_stride, real, 0), key_limit)
    else:
        origin = tl.maximum(tl.load(key_field + row * key_stride, real, 0), 0)
        kv_end = tl.load(key_field + (row + 1) * key_stride, real, 0)
        kv_length = tl.minimum(tl.maximum(kv_end, 0), key_limit) - origin
    kv_length = tl.maximum(kv_length, 0)
    tiles = tl.cdiv((end - start) * GROUP, QUERIES)
    keys = kv_length - tl.where(ahead == 0, (end - start) // 2, 0)
    keys = tl.minimum(tl.maximum(keys, 0), behind + ahead + 1)
    return start, end, origin, kv_length, tiles, keys


@jit()
def _cut(
    keys: tl.tensor, total: tl.tensor, target: tl.tensor, MIN: tl.constexpr, TAILS: tl.constexpr
) -> tl.tuple:
    """A tile's leaders, and the keys of its one other item, or −1 if it has none."""
    # Rounded down, so that all leaders number at most `target`.
    leaders = (keys.to(tl.int64) * target // tl.maximum(total, 1)).to(tl.int32)
    leaders, rest = tl.minimum(leaders, keys // MIN), -1
    if TAILS:
        led = (leaders * tl.maximum(total // tl.maximum(target, 1), MIN)).to(tl.int32)
        # A short tail would cost more to start and to merge than it saves.
        rest = tl.where(keys - led > tl.maximum(led // 10, MIN // 2), keys - led, -1)
    return leaders, tl.where(leaders == 0, keys, rest)


@jit(sizes=["rows", "tokens", "key_limit", "capacity", "target", "behind", "ahead"])
def schedule(
    items: tl.tensor,  # capacity × ITEM_SIZE
    cu_seqlens: tl.tensor,
    key_field: tl.tensor,  # kv_lengths if PAGED, else cu_kv_seqlens
    strides: tl.tuple,  # of those two
    rows: int,
    tokens: int,
    key_limit: int,
    capacity: int,
    target: int,  # items that fill the device
    behind: int,  # a query sees this many keys before its own position
    ahead: int,  # and this many after
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MIN_SPLIT_KEYS: tl.constexpr,
    TAILS: tl.constexpr,
    PAGED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Program r writes row r's items."""
    await_previous_kernel(OVERLAP)
    step = (cu_seqlens, strides[0], key_field, strides[1], rows, tokens, key_limit, behind, ahead)
    row, lanes = tl.program_id(0), tl.arange(0, _BLOCK)
    start, end, origin, kv_length, tiles, keys = _describe(row, step, GROUP, QUERIES, PAGED)

    total = tl.zeros([], tl.int64)
    for block in range(0, rows, _BLOCK):
        _, _, _, _, their_tiles, their_keys = _describe(block + lanes, step, GROUP, QUERIES, PAGED)
        total += tl.sum(their_tiles.to(tl.int64) * their_keys)
    leaders, rest = _cut(keys, total, target, MIN_SPLIT_KEYS, TAILS)
    first_leader, first_other = 0, 0
    for block in range(0, rows, _BLOCK):
        others = block + lanes
        _, _, _, _, their_tiles, their_keys = _describe(others, step, GROUP, QUERIES, PAGED)
        their_leaders, their_rest = _cut(their_keys, total, target, MIN_SPLIT_KEYS, TAILS)
        leads = (their_keys > keys) | ((their_keys == keys) & (others < row))
        first_leader += tl.sum(tl.where(leads, their_tiles * their_leaders, 0))
        precedes = (their_rest > rest) | ((their_rest == rest) & (others < row))
        first_other += tl.sum(their_tiles * (their_leaders + precedes))

    splits, shift = leaders + (rest >= 0), kv_length - end
    # The padding row is last in the order, and also marks the rest of the list as unused.
    count = tl.where(row == rows, capacity - first_other, tiles * splits)
    for block in range(0, count, _BLOCK):
        index = block + lanes
        rank, split = index // splits, index % splits
        tile = tiles - 1 - rank  # later tiles see more keys
        first_query = start * GROUP + tile * QUERIES
        query_end = tl.where(tile < 0, first_query, tl.minimum(first_query + QUERIES, end * GROUP))
        low = tl.maximum(key_range(first_query // GROUP + shift, kv_length, behind, ahead)[0], 0)
        high = key_range((query_end - 1) // GROUP + shift, kv_length, behind, ahead)[1]
        steps = tl.cdiv(tl.maximum(high - low, 0), KEYS)
        led, ways = steps, tl.maximum(leaders, 1)
        if TAILS:
            led -= (steps.to(tl.int64) * tl.maximum(rest, 0) // tl.maximum(keys, 1)).to(tl.int32)
        first_key = low + led * split // ways * KEYS
        last_step = tl.where(split < leaders, led * (split + 1) // ways, steps)
        key_end = tl.minimum(low + last_step * KEYS, high)
        leader = first_leader + rank * leaders
        slot = tl.where(splits > 1, leader * (1 + TAILS) + split, -1)
        item = tl.where(split < leaders, leader + split, first_other + rank)
        cells = (
            first_query, query_end, slot,
            origin, shift, first_key, key_end,
            split, splits, leaders,
        )  # fmt: skip
        _store_items(items, item, cells, (index < count) & (item < capacity))
