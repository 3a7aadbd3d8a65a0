"""A cache that is sized after a first step, with one builder and one runner."""

import pickle

import pytest
import torch

from attn_inputs import (
    Attention,
    BatchConfig,
    CacheGroup,
    GraphRunner,
    InputsBuilder,
    RefusedRowsError,
    StateGroup,
    StaticInputs,
)
from attn_inputs.testing import dense_attention

GROUPS = [CacheGroup(4, 3), CacheGroup(8, 3, kernel_block_size=4)]


def small_builder(device="cpu", **options):
    return InputsBuilder(BatchConfig(2, 8, 8, GROUPS, device), **options)


def cache_of(pages, device):
    return tuple(torch.full((2, pages, 4, 1, 16), torch.nan, device=device))


def test_graphs_follow_to_the_new_cache_though_the_old_one_lives(device):
    builder, attention = small_builder(device), Attention(1, 1, 16, group=1)
    caches = [cache_of(6, device)]
    runner = GraphRunner(builder, lambda i, x: attention(x, x, x, i, caches[-1]), [2], [8])
    x = torch.randn(4, 1, 16, generator=torch.Generator().manual_seed(0)).to(device)
    runner.capture(x=x)
    builder.blocks.assign(1, [2])

    builder.set_num_blocks(5000, group=1)
    builder.blocks.assign(1, [4999], group=1)
    inputs = builder.prefill([3], request_indices=[1])
    with pytest.raises(ValueError, match="has 6 kernel blocks, but group 1 addresses 10000"):
        runner.run(inputs, x=x[:3])
    caches.append(cache_of(10_000, device))
    prompt = runner.run(inputs, x=x[:3])
    token = runner.run(builder.decode([3], [1]), x=x[3:])

    expected = dense_attention(x, x, x, [4]).float()
    torch.testing.assert_close(torch.cat([prompt, token]).cpu(), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(caches[1][0][2 * 4999], x)
    assert caches[0][0].isnan().all()
    assert runner.stats.eager == 0


def test_every_check_of_ids_follows():
    builder = small_builder()
    before = builder.decode([0], block_ids_by_group=[[[2]], [[2]]])
    builder.set_num_blocks(100_000)
    assert builder.config.groups == (CacheGroup(4, 100_000), GROUPS[1])
    assert before.slot_mapping.tolist() == [8]

    inputs = builder.decode([1], block_ids_by_group=[[[99_999]], [[2]]])
    assert inputs.config is builder.config
    inputs.upload()
    saved = pickle.loads(pickle.dumps(inputs))
    assert (saved.config, saved.slot_mapping.tolist()) == (builder.config, [4 * 99_999 + 1])
    with pytest.raises(ValueError, match="both write block 99999"):
        builder.decode([0, 0], block_ids_by_group=[[[99_999], [99_999]], [[1], [2]]])
    with pytest.raises(ValueError, match="outside -1 to 99999"):
        builder.blocks.assign(0, [100_000])
    with pytest.raises(ValueError, match="outside -1 to 2"):
        builder.blocks.assign(0, [3], group=1)
    with pytest.raises(ValueError, match=r"num_blocks=100000.* in the source"):
        StaticInputs(before.config).copy_from(inputs)
    StaticInputs(builder.config).copy_from(inputs)


def test_a_state_group_gains_slots():
    builder = InputsBuilder(BatchConfig(2, 8, 8, [StateGroup(2, every=4)], "cpu"))
    builder.set_num_blocks(70)
    assert builder.config.groups == (StateGroup(70, every=4),)
    assert builder.decode([4], block_ids=[[1, 69]]).state_target.tolist() == [69]


def test_the_device_checks_an_engines_tables_against_it(device):
    tables = [torch.tensor([[block], [0]], dtype=torch.int32, device=device) for block in (7, 1)]
    builder = small_builder(device, block_tables=tables)
    with pytest.raises(RefusedRowsError, match="outside -1 to num_blocks"):
        builder.decode([0], [0]).validate()
    builder.set_num_blocks(8)
    assert builder.decode([0], [0]).slot_mapping_device.tolist() == [28]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((2,), ValueError, "can only grow, but group 0 has 3 and was given 2"),
        ((-5,), ValueError, "num_blocks"),
        ((2**30, 1), ValueError, "don't fit in int32"),
        ((9, 2), ValueError, "no cache group 2"),
        ((9, -1), ValueError, "no cache group -1"),
        ((9.0,), TypeError, "integer"),
    ],
)
def test_a_refusal_changes_nothing(arguments, error, message):
    builder = small_builder()
    config, runner = builder.config, GraphRunner(builder, lambda inputs: None, [1])
    runner.capture()
    with pytest.raises(error, match=message):
        builder.set_num_blocks(*arguments)
    runner.run(inputs := builder.decode([0], block_ids_by_group=[[[2]], [[2]]]))
    assert builder.config is inputs.config is config
    assert runner.stats.captures == 1


def test_not_in_a_capture(device):
    builder = small_builder(device)
    with pytest.raises(RuntimeError, match="set_num_blocks can't be called in a capture"):
        GraphRunner(builder, lambda inputs: builder.set_num_blocks(9), [1]).capture()
    assert builder.config.groups[0].num_blocks == 3
