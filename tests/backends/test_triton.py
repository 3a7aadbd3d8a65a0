from dataclasses import replace

import pytest
import torch

from attn_inputs import Attention, PyAttentionInputs
from attn_inputs.backends import UnsupportedError
from attn_inputs.testing import CASES, Batch, Case, check_case, dense_attention


def decode(*prefixes):
    return Batch("decode", [1] * len(prefixes), prefixes)


SHORT = (decode(0, 7, 40), Batch("prefill", [1, 37, 0, 3], [20, 0, 4, 9]))
# One long row among short ones has its keys split, whichever tile size the step takes.
SPLIT = (
    decode(2, 700, 0, 30),
    Batch("target_verify", [5, 2], [700, 3]),
    Batch("prefill", [20, 1], [700, 5]),
    Batch("prefill", [40], [1100]),
)
ONE_KV_HEAD = {"num_heads": 2, "num_kv_heads": 1}
SHAPES = {
    "tiny heads": Case(steps=SHORT, head_dim=4),
    "odd heads": Case(steps=SHORT, head_dim=25, v_head_dim=7),
    "values wider than keys": Case(steps=SHORT, head_dim=32, v_head_dim=96),
    "a group of 7": Case(steps=SHORT, num_heads=14, num_kv_heads=2),
    "a group wider than a tile": Case(steps=SHORT[:1], num_heads=71, num_kv_heads=1, head_dim=16),
    "split": Case(steps=SPLIT, **ONE_KV_HEAD),
    "split, replayed": Case(steps=(decode(1), *SPLIT), replayed=True, **ONE_KV_HEAD),
    "split window": Case(steps=SPLIT, window=530, softcap=2.0, **ONE_KV_HEAD),
    "split non-causal": Case(steps=SPLIT[1:], causal=False, window=600, **ONE_KV_HEAD),
    "split cacheless": Case(steps=SPLIT, cached=False, **ONE_KV_HEAD),
    "split MLA": Case(steps=SPLIT[2:], head_dim=192, v_head_dim=128, **ONE_KV_HEAD),
    "tiles of a long prompt": Case(steps=(Batch("prefill", [300, 2], [11, 0]),), window=150),
}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_equals_the_dense_reference(name, dtype, device):
    check_case("triton", SHAPES[name], device=device, dtype=dtype)


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/attention runs them compiled")
@pytest.mark.parametrize("name", [name for name in CASES if name != "head size 320"])
def test_conformance_in_the_interpreter(name):
    check_case("triton", CASES[name], device="cpu")


@pytest.mark.parametrize("page_size", [1, 5, 256])
def test_takes_any_page_size(page_size, device):
    case = Case(steps=SHORT, window=18, strided=True)
    check_case("triton", case, device=device, page_size=page_size)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 96, 128, 192, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_tiling_fits_the_device(head_dim, dtype):
    check_case("triton", replace(SHAPES["split"], head_dim=head_dim), device="cuda", dtype=dtype)


@pytest.mark.gpu
def test_schedules_more_rows_than_one_block_of_lanes():
    prefixes = [row * 7 % 50 for row in range(1200)]
    prefixes[900] = 9000
    check_case("triton", Case(steps=(decode(*prefixes),)), device="cuda")


def hand_filled(device, tokens, cu_seqlens, kv_lengths, table):
    inputs = PyAttentionInputs(
        device=device,
        cu_seqlens=torch.tensor(cu_seqlens, dtype=torch.int32),
        kv_lengths=torch.tensor(kv_lengths, dtype=torch.int32),
        kv_cache_kernel_block_id=torch.tensor(table, dtype=torch.int32),
        slot_mapping=torch.full((tokens,), -1),
        batch_size=len(kv_lengths),
        total_tokens=tokens,
        max_seqlen=1,
        max_kv_seqlen=1,
    )
    inputs.upload()
    return inputs


def test_wrong_maxima_and_phase_in_hand_filled_inputs_change_nothing(device):
    torch.manual_seed(0)
    q, k, v = (torch.randn(size, 1, 16, device=device) for size in (40, 600, 600))
    inputs = hand_filled(device, 40, [0, 40], [600], [[0, 1]])
    cache = (k.view(2, 300, 1, 16), v.view(2, 300, 1, 16))
    output = Attention(1, 1, 16, backend="triton")(q, q, q, inputs, cache)
    expected = dense_attention(q, k, v, [40], [560])
    torch.testing.assert_close(output.cpu().double(), expected, atol=2e-6, rtol=0)  # not tf32


@pytest.mark.parametrize(
    ("cu_seqlens", "kv_lengths", "table"),
    [
        ([0, 2, 2**31 - 1], [4, 4], [[0], [1]]),
        ([-(2**31), 3, 1], [4, 4], [[0], [1]]),
        ([0, 2, 4], [2**31 - 1, -5], [[0], [1]]),
        ([0, 2, 4], [4, 4], [[2**31 - 1], [-(2**31)]]),
    ],
)
def test_wrong_hand_filled_fields_never_lead_outside_the_tensors(
    cu_seqlens, kv_lengths, table, device
):
    surroundings = torch.full((4, 4, 1, 16), torch.nan, device=device)
    pages = surroundings[1:3].fill_(1)
    q = pages[0]
    inputs = hand_filled(device, 4, cu_seqlens, kv_lengths, table)
    output = Attention(1, 1, 16, backend="triton")(q, q, q, inputs, (pages, pages))
    assert not output.isnan().any()


@pytest.mark.parametrize(
    ("head_dim", "dtype", "message"),
    [(320, torch.float32, "head sizes up to 256, not 320"), (16, torch.float64, "torch.float64")],
)
def test_refuses_by_name(head_dim, dtype, message, device):
    with pytest.raises(UnsupportedError, match=message):
        check_case("triton", Case(steps=SHORT, head_dim=head_dim), device=device, dtype=dtype)
