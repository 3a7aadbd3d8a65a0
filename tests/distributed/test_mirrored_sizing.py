import pytest

from attn_inputs import BatchConfig, CacheGroup
from attn_inputs.distributed import MirroredBuilder, RankError
from tests.distributed.ranks import run_ranks

CONFIG = BatchConfig(2, 8, 16, [CacheGroup(4, 3)], "cpu")


def grows(builder):
    if builder.is_leader:
        builder.blocks.assign(0, [2])
        builder.keep_alive()
    builder.set_num_blocks(50)
    if builder.is_leader:
        builder.blocks.append(0, 49)
    inputs = builder.prefill([2], [3], [0]) if builder.is_leader else builder.receive()
    assert inputs.slot_mapping.tolist() == [2 * 4 + 3, 49 * 4]
    assert inputs.config.groups[0].num_blocks == 50


def disagrees(builder, leaders, followers, message):
    def call(count):
        if count:
            builder.set_num_blocks(count)
        else:
            builder.decode([]) if builder.is_leader else builder.receive()

    if builder.is_leader:
        call(leaders)
    with pytest.raises(RankError, match="rank 1 did not take" if builder.is_leader else message):
        call(None if builder.is_leader else followers)


def every_case(rank):
    grows(MirroredBuilder(CONFIG))
    disagrees(MirroredBuilder(CONFIG), 50, 40, r"\(40, 0\), but the leader set_num_blocks\(50, 0")
    disagrees(MirroredBuilder(CONFIG), 50, None, "which every rank must call")
    disagrees(MirroredBuilder(CONFIG), None, 50, "but the leader did not")


def test_ranks_set_num_blocks_together_or_hear_of_it():
    run_ranks(every_case, 2)
