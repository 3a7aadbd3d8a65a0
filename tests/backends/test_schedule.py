"""The Triton schedule's items, checked against what `attend` and `merge` take for granted."""

from collections import defaultdict
from itertools import pairwise
from random import Random

import pytest
import torch

from attn_inputs import BatchConfig, CacheGroup, InputsBuilder
from attn_inputs.backends.triton.tiling import Tiling
from attn_inputs.backends.triton.variant import Variant
from tests.support.specs import spec_of

GROUP, QUERIES, PAGE = 3, 16, 4096


@pytest.mark.parametrize("tails", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_items_cover_each_tiles_keys_once_and_share_no_slot(seed, tails, device):
    rng = Random(seed)
    new = [rng.choice([1, 1, 1, 0, 7] if seed % 2 else [1]) for _ in range(rng.randint(2, 9))]
    cached = [rng.choice([rng.randrange(60), rng.randrange(1100, 4000)]) for _ in new]
    new[0], cached[0], window = 1, 3000, rng.choice([None, 700])
    config = BatchConfig(9, 63, PAGE, [CacheGroup(PAGE, 10)], device=device)
    inputs = InputsBuilder(config).prefill(
        new, cached, block_ids=[[r + 1] for r in range(len(new))]
    )
    spec = spec_of(GROUP, 1, 16, page_size=PAGE, window=window, device=inputs.device)
    tiling = Tiling(QUERIES, 32, 4, 2, rng.choice([3, 7]), 64, tails=tails)
    variant = Variant(spec, tiling, (1, 1, 1, 1), (1, 1, 1, 1))
    step = variant.plan(inputs, (1, 1, 1), torch.Size([10, PAGE, 1, 16]))

    tiles = defaultdict(list)
    for place, item in enumerate(step.items.tolist()):
        first_query, query_end, slot, row, _, first_key, key_end, split, splits, leaders = item
        if first_query < query_end:
            tiles[row, first_query, query_end].append((split, splits, slot, first_key, key_end))
            assert slot < 0 or split >= leaders or place < step.split_items  # `merge` gets there

    slots, start = [], 0
    for row, (count, prefix) in enumerate(zip(new, cached, strict=True)):
        for first in range(0, count * GROUP, QUERIES):
            end = min(first + QUERIES, count * GROUP)
            items = sorted(tiles.pop((row, start + first, start + end)))
            assert [item[:2] for item in items] == [(i, len(items)) for i in range(len(items))]
            seen = range(prefix + (end - 1) // GROUP + 1)[
                max(prefix + first // GROUP + 1 - (window or PAGE), 0) :
            ]
            assert [key for item in items for key in range(*item[3:])] == list(seen)
            own = [item[2] for item in items]
            assert all(b == a + 1 for a, b in pairwise(own)) if len(own) > 1 else own == [-1]
            slots += own if len(own) > 1 else []
        start += count * GROUP
    assert not tiles
    assert len(set(slots)) == len(slots) > 1
    assert (max(slots) + 1) * QUERIES * (16 + 16) <= variant.partials_size
