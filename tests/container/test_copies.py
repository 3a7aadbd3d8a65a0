import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

from attn_inputs import (
    CacheGroup,
    Extra,
    HostDeviceTensor,
    InputsBuilder,
    PyAttentionInputs,
    StateGroup,
)
from attn_inputs.testing import no_sync
from tests.support.reference import (
    Scheduler,
    assert_fields,
    expected_fields,
    mixed_config,
    small_config,
)
from tests.support.tensors import ints, rtp_prefill

DEEP = {
    "clone": lambda inputs: inputs.clone(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda inputs: pickle.loads(pickle.dumps(inputs)),
    "pickle 0": lambda inputs: pickle.loads(pickle.dumps(inputs, protocol=0)),
}


@pytest.mark.parametrize("duplicate", DEEP.values(), ids=DEEP)
def test_deep_copies_own_their_memory(device, duplicate):
    scheduler = Scheduler(InputsBuilder(mixed_config(device)), seed=5)
    inputs, expected = scheduler.step("target_verify")
    inputs.headwise_config = {"sinks": 4}
    kept = duplicate(inputs.for_group(1))
    for _ in range(10):
        scheduler.step()
    assert_fields(kept, expected)
    assert kept.slot_mapping_device.tolist() == expected["slot_mapping"][1]
    assert (kept.is_target_verify, kept.headwise_config, kept.group) == (True, {"sinks": 4}, 1)
    kept.validate()


def test_a_shallow_copy_shares_tensors_but_not_fields():
    inputs = rtp_prefill()
    other = copy.copy(inputs)
    other.cu_seqlens = None
    assert other.input_lengths is inputs.input_lengths
    assert inputs.cu_seqlens.tolist() == [0, 3, 4]


def test_format_1_still_opens():
    inputs = pickle.loads((Path(__file__).parent / "inputs_format_1.pickle").read_bytes())
    assert inputs.config == small_config()
    assert_fields(inputs, expected_fields(small_config(), [3, 2], [0, 4], [[[7], [2, 9]]]))
    assert (inputs.is_prefill, inputs.total_tokens, inputs.dtype) == (True, 5, torch.bfloat16)


def test_format_2_still_opens():
    inputs = pickle.loads((Path(__file__).parent / "inputs_format_2.pickle").read_bytes())
    assert inputs.config.extras == {"gain": Extra("rows", torch.float16, padding=1.0)}
    assert_fields(inputs, expected_fields(small_config(), [1], [5], [[[7, 2]]]), ["_device"])
    assert (inputs.extras.gain.tolist(), inputs.extras.gain_device.tolist()) == ([0.5], [0.5])
    assert (inputs.lengths_are_bounds, inputs.kv_lengths) == (True, None)
    assert (inputs.request_indices.tolist(), inputs.cache_store_writer) == ([3], "writer")


def test_format_3_still_opens():
    inputs = pickle.loads((Path(__file__).parent / "inputs_format_3.pickle").read_bytes())
    assert inputs.config.groups == (CacheGroup(4, 10), StateGroup(10, every=4))
    assert (inputs.state_source.tolist(), inputs.state_target_device.tolist()) == ([0, 5], [1, 6])
    assert (inputs.group, inputs.slot_mapping, inputs.state_source_by_group[0]) == (1, None, None)
    assert inputs.for_group(0).slot_mapping_device.tolist() == [28, 29, 30, 36, 37]


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="saved in format 4"):
        PyAttentionInputs().__setstate__({"version": 4})


def test_inputs_saved_on_any_device_load_on_the_cpu(device):
    inputs, file = rtp_prefill(device), io.BytesIO()
    inputs.upload()
    torch.save(inputs, file)
    file.seek(0)
    loaded = torch.load(file, map_location="cpu", weights_only=False)
    assert (loaded.device.type, loaded.cu_seqlens_device.tolist()) == ("cpu", [0, 3, 4])


def test_a_pair_pickles_and_shows_itself():
    pair = pickle.loads(pickle.dumps(HostDeviceTensor(ints(1, 2))))
    assert repr(pair) == "HostDeviceTensor(host=int32[2] on cpu, device=None)"


def test_repr_is_a_table_and_does_not_sync(device):
    builder = InputsBuilder(small_config(device))
    repr(builder.decode([0], block_ids=[[1]]))
    with no_sync():
        text = repr(builder.prefill([3, 2], [0, 30], block_ids=[[7], range(10, 18)]))
    assert text.splitlines()[1:] == [
        "  row  input_lengths  prefix_lengths  kv_lengths  cu_seqlens  blocks",
        "    0              3               0           3           0  7",
        "    1              2              30          32           3  10 11 12 13 14 15 … (8)",
    ]
    assert text.startswith(f"PyAttentionInputs(prefill, on {device}")


def test_repr_of_hand_filled_containers():
    inputs = PyAttentionInputs("cpu", input_lengths=ints(*[1] * 20), kv_lengths_device=ints(1))
    assert repr(inputs).splitlines()[-3:] == [
        "  … 4 more rows",
        "  host only: input_lengths",
        "  device only: kv_lengths",
    ]
