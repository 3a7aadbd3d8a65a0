import pytest
from hypothesis import find, given

from attn_inputs import BatchConfig, CacheGroup, InputsBuilder
from attn_inputs.testing import Batch, batches, place_blocks, random_batch

LIMITS = {"max_batch_size": 6, "max_tokens": 40, "max_seq_len": 50, "device": "cpu"}
GROUPS = {
    "no cache": [],
    "one block": [CacheGroup(block_size=8, num_blocks=2)],
    "two groups": [
        CacheGroup(block_size=8, num_blocks=20, kernel_block_size=4),
        CacheGroup(block_size=3, num_blocks=60, window=7),
    ],
}
CONFIG = BatchConfig(**LIMITS, groups=GROUPS["two groups"])


@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
def test_every_batch_builds(groups):
    builder = InputsBuilder(BatchConfig(**LIMITS, groups=groups))

    @given(batches(builder.config))
    def check(batch):
        inputs = batch.build(builder)
        inputs.validate()
        assert inputs.input_lengths.tolist() == batch.input_lengths
        assert inputs.prefix_lengths.tolist() == batch.prefix_lengths
        assert inputs.is_prefill == (batch.phase != "decode")
        assert inputs.is_target_verify == (batch.phase == "target_verify")

    check()


def test_seeds_repeat_and_reach_the_hard_cases():
    drawn = [random_batch(CONFIG, seed) for seed in range(100)]
    assert drawn == [random_batch(CONFIG, seed) for seed in range(100)]
    assert {batch.phase for batch in drawn} == {"prefill", "decode", "target_verify"}
    assert {len(batch.input_lengths) for batch in drawn} == set(range(7))
    assert any(0 in batch.input_lengths for batch in drawn)
    assert any(sum(batch.input_lengths) == 40 for batch in drawn)
    assert any(0 in blocks for batch in drawn for blocks in batch.block_ids_by_group[1])


def test_failures_shrink():
    smallest = find(batches(CONFIG, "decode"), lambda batch: len(batch.input_lengths) > 1)
    assert smallest.prefix_lengths == [0, 0]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="phase must be one of decode, prefill, target_verify"):
        random_batch(CONFIG, phase="verify")
    with pytest.raises(ValueError, match="needs 24 blocks, but only 19 exist"):
        place_blocks(Batch("decode", [1] * 4, [47] * 4), CONFIG)
