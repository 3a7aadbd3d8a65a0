import numpy as np
import pytest
import torch
from pydantic import ValidationError

from attn_inputs import BatchConfig, CacheGroup, InputsBuilder, PlacementError, StaticInputs
from tests.support.reference import assert_fields, expected_fields, small_config

BAD_VALUES = {
    r"row 1: input_lengths is -2.*64": lambda b: b.prefill([1, -2], None, [0, 1]),
    r"row 0: prefix_lengths is -1": lambda b: b.decode([-1], [0]),
    r"row 0: 64 cached and 1 new.*65.*max_seq_len=64": lambda b: b.decode([64], [0]),
    r"row 1: .*80 tokens.*max_tokens=64": lambda b: b.prefill([40, 40], None, [0, 1]),
    r"9 entries, above max_batch_size=8": lambda b: b.decode([0] * 9, [0] * 9),
    r"1000000000000 entries": lambda b: b.decode(range(10**12), [0]),
    r"\[1\] is 4294967296, outside int32": lambda b: b.decode([0, 2**32], [0, 1]),
    r"\[0\] is 4294967297, outside int32": lambda b: b.decode(np.array([2**32 + 1]), [0]),
    r"is 18446744073709551615": lambda b: b.decode(np.array([2**64 - 1], "u8"), [0]),
    r"is 1000000000000000000000000000000": lambda b: b.decode([10**30], [0]),
    r"2 rows, but prefix_lengths has 1": lambda b: b.prefill([1, 1], [0], [0, 1]),
    r"2 rows, but request_indices has 1": lambda b: b.decode([0, 0], [0]),
    r"must be 1-D, not 2-D": lambda b: b.decode(np.zeros((1, 1), int), [0]),
    r"row 1: request index 12.*max_requests=12": lambda b: b.decode([0, 0], [0, 12]),
    r"row 0: request index -1": lambda b: b.decode([0], [-1]),
    r"rows 0 and 2 repeat request index 1": lambda b: b.decode([0, 0, 0], [1, 0, 1]),
    r"row 0 \(request 0\).*index 2.*3 blocks, but it has 2": lambda b: b.decode([8], [0]),
    r"row 0 \(request 5\).*has 0": lambda b: b.decode([0], [5]),
    r"row 0, group 0: no block at index 0": lambda b: b.decode([4], block_ids=[[-1, 9]]),
    r"row 1, group 0: block id 200.*num_blocks=200": lambda b: b.decode(
        [0, 0], block_ids=[[1], [200]]
    ),
    r"block id -2": lambda b: b.decode([0], block_ids=[[1, -2]]),
    r"rows 0 and 1 both write block 7": lambda b: b.decode([0, 5], block_ids=[[7], [8, 7]]),
    r"row 0 writes block 7 of group 0 twice": lambda b: b.prefill([6], block_ids=[[7, 7]]),
    r"1 rows, but block_ids has 2": lambda b: b.decode([0], block_ids=[[1], [2]]),
    r"must be 2-D": lambda b: b.decode([0], block_ids=np.array([1])),
    r"exactly one of": lambda b: b.decode([0]),
    r"pass exactly one": lambda b: b.decode([0], [0], block_ids=[[1]]),
    r"2 tables, but the config has 1": lambda b: b.decode([0], block_ids_by_group=[[[1]]] * 2),
    r"request index 12 is outside": lambda b: b.blocks.assign(12, [1]),
    r"request index -1 is outside": lambda b: b.blocks.release(-1),
    r"request 0: block id 200 at index 1": lambda b: b.blocks.assign(0, [9, 200]),
    r"70000 entries, above the longest padded row": lambda b: b.blocks.assign(0, [1] * 70000),
    r"request 0: block id 999 at index 16": lambda b: b.blocks.assign(0, [1] * 16 + [999]),
    r"Block 0 is reserved": lambda b: b.decode([0], block_ids=[[0]]),
    r"then call set_num_blocks": lambda b: b.prefill([3]),
    r"no cache group 1": lambda b: b.blocks.assign(0, [1], group=1),
    r"request index 99": lambda b: b.blocks.append([0, 99], [9, 10]),
    r"append: block id 999": lambda b: b.blocks.append([0, 1], [9, 999]),
    r"2 request indices for 3 block ids": lambda b: b.blocks.append([0, 1], [7, 8, 9]),
}
BAD_TYPES = {
    r"\[0\] must be a host integer, not float": lambda b: b.decode([1.0], [0]),
    r"not bool": lambda b: b.decode([True], [0]),
    r"not float64": lambda b: b.decode(np.ones(1), [0]),
    r"not torch.bool": lambda b: b.decode(torch.ones(1, dtype=torch.bool), [0]),
    r"prefix_lengths must be a list.*not NoneType": lambda b: b.target_verify([1], None, [0]),
    r"not str": lambda b: b.decode("1", [0]),
    r"dense tensor": lambda b: b.decode(torch.ones(1, dtype=torch.int32, device="meta"), [0]),
    r"block_ids\[0\] must be a list": lambda b: b.decode([0], block_ids=[1]),
    r"request_index must be a host integer": lambda b: b.blocks.assign(0.0, [1]),
}


@pytest.mark.parametrize("message", BAD_VALUES | BAD_TYPES)
def test_bad_input_is_named_and_changes_nothing(message):
    config = small_config()
    builder = InputsBuilder(config)
    builder.blocks.assign(0, [1, 2])
    builder.blocks.assign(1, [3])
    before = builder.decode([5, 2], [0, 1])
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError, match=message):
        (BAD_VALUES | BAD_TYPES)[message](builder)
    expected = expected_fields(config, [1, 1], [5, 2], [[[1, 2], [3]]])
    assert_fields(before, expected)
    assert_fields(builder.decode([5, 2], [0, 1]), expected)


def test_sums_past_int32():
    builder = InputsBuilder(small_config(groups=[], max_seq_len=2**30))
    with pytest.raises(ValueError, match="row 1: kv_lengths sum to 2147483648"):
        builder.decode([2**30 - 1] * 2)
    builder = InputsBuilder(BatchConfig(40_000, 120_000, 70_000, device="cpu"))
    with pytest.raises(ValueError, match="padding_offset is 2147"):
        builder.prefill([70_000] + [1] * 39_999)


def test_only_what_a_row_can_see_needs_a_block():
    builder = InputsBuilder(small_config(groups=[CacheGroup(4, 20, window=5)]))
    assert builder.decode([8], block_ids=[[0, 6, 7]]).slot_mapping.tolist() == [28]
    with pytest.raises(ValueError, match="no block at index 0"):
        builder.decode([7], block_ids=[[0, 6, 7]])
    assert builder.prefill([0], [40], block_ids=[[]]).kv_lengths.tolist() == [40]


def test_a_hole_is_found_after_the_request_goes_back():
    builder = InputsBuilder(small_config(groups=[CacheGroup(4, 20, window=2)]))
    builder.blocks.assign(0, [1, 0, 3, 4])
    for position in (14, 2, 10):
        builder.decode([position], [0])
    with pytest.raises(ValueError, match="no block at index 1"):
        builder.decode([8], [0])


def test_rows_may_share_blocks_that_one_of_them_writes():
    inputs = InputsBuilder(small_config()).prefill([4, 1], [0, 4], block_ids=[[7], [7, 8]])
    assert inputs.slot_mapping.tolist() == [28, 29, 30, 31, 32]


def test_a_list_that_changes_while_it_is_read():
    class Shrinking:
        def __index__(self):
            lengths.clear()
            return 0

    lengths = [Shrinking(), 0, 0]
    with pytest.raises(ValueError, match="changed while"):
        InputsBuilder(small_config(groups=[])).decode(lengths)


@pytest.mark.gpu
def test_device_tensors_are_refused():
    builder = InputsBuilder(small_config("cuda", groups=[]))
    with pytest.raises(PlacementError, match="would sync"):
        builder.decode(torch.zeros(1, dtype=torch.int32, device="cuda"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CacheGroup(16, 10, 5), "must divide"),
        (lambda: CacheGroup(0, 10), "greater than 0"),
        (lambda: CacheGroup(16, 1), "num_blocks"),
        (lambda: CacheGroup(True, 10), "not a bool"),
        (lambda: CacheGroup(16, 2**30, 1), "int32"),
        (lambda: small_config(layer_to_group=[0, 1]), "layer 1 in group 1"),
        (lambda: small_config(device="gpu"), "'cpu', 'cuda'"),
        (lambda: small_config(max_batch=3), "max_batch"),
        (lambda: InputsBuilder(small_config().model_copy(update={"max_tokens": -1})), "max_tokens"),
    ],
)
def test_bad_configs(make, message):
    with pytest.raises(ValidationError, match=message):
        make()


def test_config_defaults_and_freezing():
    config = BatchConfig(4, 8, 16, [{"block_size": np.int64(2), "num_blocks": 9}])
    assert config.device == ("cuda" if torch.cuda.is_available() else "cpu")
    assert (config.max_requests, config.groups[0].kernel_block_size) == (4, 2)
    assert BatchConfig.model_validate_json(config.model_dump_json()) == config
    with pytest.raises(ValidationError, match="frozen"):
        config.max_tokens = 3


@pytest.mark.parametrize("make", [InputsBuilder, StaticInputs])
def test_a_config_too_large_for_memory(device, make):
    config = BatchConfig(2**20, 2**20, 2**24, [CacheGroup(16, 100)], device)
    with pytest.raises(ValueError, match=r"needs \d+,\d{3}\.\d GiB"):
        make(config)
