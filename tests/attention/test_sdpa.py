from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attn_inputs import Attention, BatchConfig, CacheGroup, InputsBuilder, attention_mask
from attn_inputs.backends.sdpa import plan, runs, split
from attn_inputs.kernels.graphs import tensors_in
from attn_inputs.testing import CASES, Case, batches, check_case, dense_attention
from tests.support.specs import spec_of

REPLAYED = [name for name, case in CASES.items() if case.replayed]


@pytest.fixture
def sdpa(monkeypatch):
    spy = Mock(wraps=torch.nn.functional.scaled_dot_product_attention)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    return spy


def cacheless_step(lengths, device="cpu"):
    config = BatchConfig(
        max_batch_size=len(lengths),
        max_tokens=sum(lengths),
        max_seq_len=max(lengths),
        device=device,
    )
    torch.manual_seed(0)
    q, k, v = (torch.randn(sum(lengths), heads, 8, device=device) for heads in (2, 1, 1))
    return q, k, v, InputsBuilder(config).prefill(lengths)


def test_a_cacheless_batch_is_one_call_under_one_mask_for_all_layers(sdpa):
    *tensors, inputs = cacheless_step([5, 1, 9])
    for _ in range(2):
        Attention(2, 1, 8, backend="sdpa")(*tensors, inputs)
    first, second = (call.kwargs for call in sdpa.call_args_list)
    assert first["is_causal"] is False
    assert torch.equal(first["attn_mask"], attention_mask(inputs))
    assert second["attn_mask"] is first["attn_mask"]


def test_masks_grow_with_each_rows_square_not_the_batchs(sdpa):
    lengths = [10, 300, 40, 77] * 16
    q, k, v, inputs = cacheless_step(lengths)
    output = Attention(2, 1, 8, backend="sdpa")(q, k, v, inputs)
    torch.testing.assert_close(output, dense_attention(q, k, v, lengths).float())
    entries = sum(call.kwargs["attn_mask"].numel() for call in sdpa.call_args_list)
    assert entries / q.shape[1] <= 2 * sum(length**2 for length in lengths)


@pytest.mark.parametrize("lengths", [[4, 3, 5], [4, 3, 3000]], ids=["one call", "split"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("poisoned", [1, 2], ids=["k", "v"])
def test_a_nan_stays_in_its_own_row(device, lengths, poison, poisoned):
    step = cacheless_step(lengths, device)
    attention = Attention(2, 1, 8, backend="sdpa")
    clean = attention(*step)
    step[poisoned][4] = poison
    output = attention(*step)
    assert not output[4:7].isfinite().any()
    assert torch.equal(output[:4], clean[:4])
    assert torch.equal(output[7:], clean[7:])


def test_short_rows_on_the_cpu_are_read_in_place_and_keep_their_nans(sdpa):
    lengths = [7, 2, 12, 5] * 16
    inputs = cacheless_step(lengths)[-1]
    q, k, v = torch.randn(3, sum(lengths), 2, 64)
    attention, expected = Attention(2, 2, 64), dense_attention(q, k, v, lengths).float()
    torch.testing.assert_close(attention(q, k, v, inputs), expected)
    keys = [call.args[1] for call in sdpa.call_args_list]
    assert max(x.shape[2] for x in keys) < 64
    assert {x.untyped_storage().data_ptr() for x in keys} == {k.untyped_storage().data_ptr()}
    v[7] = expected[7:9] = torch.nan
    torch.testing.assert_close(attention(q, k, v, inputs), expected, equal_nan=True)


@pytest.mark.parametrize("name", REPLAYED)
@pytest.mark.parametrize("one_call", [True, False])
def test_a_recorded_graph_follows_each_step(monkeypatch, name, one_call, graph_device):
    if not one_call:
        monkeypatch.setitem(plan._ONE_CALL, "cpu", 0)
        monkeypatch.setattr(plan, "_ACCELERATOR_ONE_CALL", 0)
        monkeypatch.setattr(plan, "_MAX_KEPT", 0)
        monkeypatch.setattr(split, "_MAX_MASK", 2000)
    check_case("sdpa", CASES[name], device=graph_device)


@pytest.mark.parametrize("head_dim", [8, 32], ids=["tiles", "runs too"])
def test_random_steps_match_the_reference_when_cut_small(monkeypatch, head_dim):
    monkeypatch.setattr(runs, "_KEYS", 8)
    monkeypatch.setitem(plan._ONE_CALL, "cpu", 0)
    monkeypatch.setattr(split, "_MAX_MASK", 1000)
    groups = [CacheGroup(block_size=4, num_blocks=100)]
    config = BatchConfig(max_batch_size=6, max_tokens=90, max_seq_len=70, groups=groups)

    @given(batches(config), st.booleans(), st.booleans(), st.sampled_from([None, 1, 4, 9]))
    def check(batch, cached, causal, window):
        steps = (replace(batch, block_ids_by_group=()),)
        case = Case(steps=steps, head_dim=head_dim, cached=cached, causal=causal, window=window)
        check_case("sdpa", case, device="cpu", page_size=4)

    check()


def test_a_plans_memory_grows_with_the_tokens_not_their_square():
    def plan_bytes(tokens):
        spec = spec_of(2, 1, 8, torch.float32, page_size=None)
        tiles = plan.make_plan(cacheless_step([tokens])[-1], spec, tokens)
        tensors = tensors_in([list(vars(tile).values()) for tile in tiles])
        return sum(tensor.nbytes for tensor in tensors)

    assert plan_bytes(2**16) < 5 * plan_bytes(2**14)
