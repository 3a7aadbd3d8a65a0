import pytest
import torch

from attn_inputs import InputsBuilder, PyAttentionInputs
from tests.support.reference import small_config
from tests.support.tensors import ints, rtp_decode, rtp_prefill


def built_clone():
    return InputsBuilder(small_config()).prefill([3, 2], [0, 4], block_ids=[[7], [2, 9]]).clone()


@pytest.mark.parametrize("make", [rtp_prefill, rtp_decode, built_clone, PyAttentionInputs])
def test_a_consistent_container_passes_until_it_is_spoilt(make):
    inputs = make()
    inputs.validate()
    inputs.is_target_verify, inputs.is_prefill = True, False
    with pytest.raises(ValueError, match="is_target_verify is set without is_prefill"):
        inputs.validate()


@pytest.mark.parametrize(
    "name",
    [
        *("kv_lengths", "sequence_lengths", "sequence_lengths_plus_1", "last_token_index"),
        *("cu_seqlens", "cu_kv_seqlens", "decode_cu_seqlens", "position_ids"),
        *("batch_id_per_token", "padding_offset", "slot_mapping"),
    ],
)
def test_a_wrong_value_is_named(name):
    inputs = built_clone()
    getattr(inputs, name)[-1] += 1
    with pytest.raises(ValueError, match=rf"but {name}_device\[\d\] is"):
        inputs.validate()
    inputs.upload()
    with pytest.raises(ValueError, match=rf"{name}\[\d\] is \d+, but the other fields make it"):
        inputs.validate()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input_lengths": ints(1, 2), "cu_seqlens": ints(0, 1)}, "is for 1 rows, but input_le"),
        ({"input_lengths": ints(1, -2)}, "holds -2"),
        ({"cu_seqlens": ints(1, 2)}, "must start at 0"),
        ({"input_lengths": ints(1, 2), "total_tokens": 4}, "total_tokens is 4.*make it 3"),
        ({"input_lengths": ints(2), "padding_offset": ints(0)}, "1 tokens, but the rows have 2"),
        ({"kv_lengths": ints(2), "kv_lengths_device": ints(2, 0)}, r"is \[1\], but .* is \[2\]"),
        (
            {
                "kv_cache_block_id_by_group": [ints([1]), ints([1])],
                "kv_cache_block_id_device_by_group": [ints([1])],
            },
            "has 2 groups, but",
        ),
    ],
)
def test_disagreements(fields, message):
    with pytest.raises(ValueError, match=message):
        PyAttentionInputs("cpu", **fields).validate()


def test_shared_memory_is_found_exactly(device):
    table = torch.tensor([[1, 1], [1, 1]], dtype=torch.int32, device=device)
    inputs = PyAttentionInputs(device, input_lengths_device=table[:, 0])
    inputs.prefix_lengths_device = inputs.sequence_lengths_device = table[:, 1]
    inputs.validate()
    inputs.prefix_lengths_device = table[0]
    with pytest.raises(ValueError, match="input_lengths_device and prefix_lengths_device share"):
        inputs.validate()
