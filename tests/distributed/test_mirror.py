import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from attn_inputs import BatchConfig, CacheGroup, InputsBuilder
from attn_inputs.distributed import MirroredBuilder
from attn_inputs.schema.fields import FLAGS, SCALARS, TENSOR_NAMES
from attn_inputs.testing import random_batch
from tests.distributed.ranks import run_ranks
from tests.support.state import SOURCES, Engine, assert_state, hybrid_config

FORMS = [
    list,
    tuple,
    lambda values: [np.int16(value) for value in values],
    lambda values: np.array(values, ">i8"),
    lambda values: np.array(values, np.uint16).repeat(2)[::2],
    lambda values: torch.tensor(values),
]


def small_config(device="cpu"):
    groups = [CacheGroup(4, 200, kernel_block_size=2), CacheGroup(8, 100, window=10)]
    return BatchConfig(6, 64, 48, groups, device, max_requests=9)


def assert_same_step(actual, expected):
    for name in (*TENSOR_NAMES, *SCALARS, *FLAGS):
        values = getattr(actual, name), getattr(expected, name)
        torch.testing.assert_close(*values, rtol=0, atol=0, msg=name)


def as_table(rows, rng):
    if rng.random() < 0.5:
        return [rng.choice(FORMS)(row) for row in rows]
    table = np.full((len(rows), 12), rng.choice([0, -1]))
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return rng.choice([np.asfortranarray, torch.from_numpy])(table)


def give_blocks(blocks, requests, tables, rng):
    for request in requests:
        blocks.release(rng.choice([int, np.int8, torch.tensor])(request))
    for group, table in enumerate(tables):
        for request, row in zip(requests, table, strict=True):
            kept = rng.randint(0, len(row))
            blocks.assign(request, rng.choice(FORMS)(row[:kept]), group)
            if kept + 1 == len(row):
                blocks.append(np.int64(request), torch.tensor(row[-1]), group)
            else:
                blocks.append([request] * len(row[kept:]), rng.choice(FORMS)(row[kept:]), group)


def random_step(builder, seed):
    """Any phase, with every form of argument, stateful or stateless."""
    rng = Random(seed)
    batch = random_batch(builder.config, rng)
    lengths = [rng.choice(FORMS)(each) for each in (batch.input_lengths, batch.prefix_lengths)]
    lengths = lengths[1:] if batch.phase == "decode" else lengths
    build = getattr(builder, batch.phase)
    if rng.random() < 0.4:
        first, second = batch.block_ids_by_group
        tables = [as_table(first, rng), [rng.choice(FORMS)(row) for row in second]]
        return build(*lengths, block_ids_by_group=tables)
    requests = rng.sample(range(9), len(batch.input_lengths))
    give_blocks(builder.blocks, requests, batch.block_ids_by_group, rng)
    return build(*lengths, rng.choice(FORMS)(requests))


def mirror_history(config, steps, group=None, leader=0):
    """Each of `steps` is called on the leader, and on every rank with a builder of its own."""
    alone = InputsBuilder(config)
    with MirroredBuilder(config, group, leader=leader) as builder:
        assert builder.is_leader == (dist.get_rank(group) == leader)
        for step in steps:
            assert_same_step(step(builder) if builder.is_leader else builder.receive(), step(alone))
        if not builder.is_leader:
            assert list(builder) == []
            assert builder.receive() is None


def random_steps(seeds):
    return [lambda builder, seed=seed: random_step(builder, seed) for seed in seeds]


def random_history(rank, device, leader):
    mirror_history(small_config(device), random_steps(range(100)), leader=leader)


@pytest.mark.parametrize(("ranks", "leader"), [(1, 0), (2, 0), (4, 2)])
def test_every_rank_builds_what_a_lone_builder_does(device, ranks, leader):
    run_ranks(random_history, ranks, device, leader)


@pytest.mark.gpu
def test_a_group_with_only_nccl_serves_too():
    run_ranks(random_history, 2, "cuda", 0, backend="nccl")


def state_history(rank, device):
    for source in SOURCES:
        config = hybrid_config(device)
        alone, mirrored = Engine(config, source, 0), Engine(config, source, 0, MirroredBuilder)
        with mirrored.builder as builder:
            for _ in range(20):
                _, slots, _ = alone.step()
                for ours, theirs in zip(
                    mirrored.device_tables or (), alone.device_tables or (), strict=True
                ):
                    ours.copy_(theirs)
                assert_state(builder.receive() if rank else mirrored.step()[0], slots, ["_device"])
            assert builder.is_leader or builder.receive() is None


def test_every_rank_gets_the_state_slots(device):
    run_ranks(state_history, 2, device)


def two_groups(rank):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    with pytest.raises(ValueError, match=f"rank {rank} is not a member"):
        MirroredBuilder(small_config(), groups[1 - rank % 2])
    for _ in range(1 + rank % 2):
        mirror_history(small_config(), random_steps(range(rank % 2, 20, 2)), groups[rank % 2])
    mirror_history(small_config(), random_steps(range(3)))


def test_groups_mirror_their_own_leaders():
    run_ranks(two_groups, 4)


def long_messages(rank):
    def assigned(blocks):
        def step(builder):
            builder.blocks.assign(0, range(1, blocks + 1))
            return builder.decode([blocks - 1], [0])

        return step

    def stateless(builder):
        return builder.decode([4], block_ids=np.pad([[5, 4, 3, 2, 1]], ((0, 0), (0, 99_000))))

    config = BatchConfig(1, 1, 100_000, [CacheGroup(1, 100_001)], "cpu")
    around_one_frame = range(2**14 - 26, 2**14 - 14)
    mirror_history(config, [*map(assigned, (100_000, 3, *around_one_frame)), stateless])


def test_messages_of_any_length():
    run_ranks(long_messages, 4)


def refusals(rank):
    def step(builder):
        builder.blocks.assign(0, [7])
        with pytest.raises(ValueError, match="block id 99"):
            builder.blocks.append([0, 0], [8, 99])
        with pytest.raises(TypeError):
            builder.blocks.assign(0, [1.5])
        with pytest.raises(ValueError, match="block"):
            builder.decode([4], [0])
        builder.blocks.append(0, [3])
        return builder.prefill([6], request_indices=[0])

    mirror_history(BatchConfig(2, 8, 16, [CacheGroup(4, 10)], "cpu"), [step])


def test_a_refused_call_reaches_no_one_and_loses_no_change():
    run_ranks(refusals, 2)


def wrong_role(rank):
    with MirroredBuilder(BatchConfig(2, 8, 8, device="cpu")) as builder:
        if builder.is_leader:
            with pytest.raises(RuntimeError, match="only followers receive"):
                builder.receive()
            builder.prefill([3, 2])
            return
        for call in lambda: builder.prefill([1]), lambda: builder.blocks.release(0):
            with pytest.raises(RuntimeError, match="only the leader, rank 0"):
                call()
        assert [inputs.cu_seqlens.tolist() for inputs in builder] == [[0, 3, 5]]


def test_only_the_leader_builds_and_only_followers_receive():
    run_ranks(wrong_role, 2)


def threads_append(rank):
    with MirroredBuilder(BatchConfig(1, 1, 4000, [CacheGroup(1, 4001)], "cpu")) as builder:

        def append_from(first):
            for block in range(first, first + 1000):
                builder.blocks.append(0, block)

        if builder.is_leader:
            sys.setswitchinterval(1e-6)
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(append_from, range(1, 4001, 1000)))
        inputs = builder.decode([3999], [0]) if builder.is_leader else builder.receive()
        leaders = inputs.kv_cache_block_id.clone()
        dist.broadcast(leaders, 0)
        assert torch.equal(inputs.kv_cache_block_id, leaders)
        assert builder.is_leader or builder.receive() is None


def test_followers_get_changes_in_the_order_that_the_leaders_threads_made_them():
    run_ranks(threads_append, 2)


def feeds_back(rank):
    """The builder is made inside modes, and used inside and outside them."""
    config = BatchConfig(2, 8, 16, [CacheGroup(4, 10)], "cpu")
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        builder = MirroredBuilder(config)
        first = builder.prefill([3, 1], block_ids=[[5], [2]]) if rank == 0 else builder.receive()
    if rank == 0:
        for refused in (range(10**12), [2**40], np.array([np.nan]), "3"):
            with pytest.raises((TypeError, ValueError), match="prefix_lengths"):
                builder.decode(refused, block_ids=[[1]])
        inputs = builder.decode(first.kv_lengths_device, block_ids=first.kv_cache_block_id_device)
    else:
        inputs = builder.receive()
    assert inputs.slot_mapping.tolist() == [5 * 4 + 3, 2 * 4 + 1]


def test_arguments_that_the_build_overwrites_arrive_as_they_were_given():
    run_ranks(feeds_back, 2)
