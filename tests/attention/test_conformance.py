"""One suite for every backend. A backend refuses just the cases listed here."""

from contextlib import nullcontext

import pytest
import torch

from attn_inputs import Attention, BatchConfig, InputsBuilder
from attn_inputs.backends import BACKENDS, UnsupportedError
from attn_inputs.testing import CASES, check_case

gpu = pytest.mark.gpu
TARGETS = [("sdpa", "cpu"), *(pytest.param(backend, "cuda", marks=gpu) for backend in BACKENDS)]
REFUSALS = {
    "flashinfer": {
        *("head size 80", "head size 320", "encoder window", "absorbed MLA, window and LSE"),
        *(name for name, case in CASES.items() if case.cache_format == "mla_fp8"),
    },
    "varlen": {
        *("head size 320", "head size 512"),
        *(name for name, case in CASES.items() if case.softcap or case.is_mla),
    },
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("backend", "device"), TARGETS)
def test_backend_matches_the_dense_reference(backend, device, name):
    if backend == "flashinfer":
        pytest.importorskip("flashinfer")
    with pytest.raises(UnsupportedError) if name in REFUSALS.get(backend, ()) else nullcontext():
        check_case(backend, CASES[name], device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["mixed, replayed", "cacheless", "soft cap", "head size 320", "sinks and LSE"]
)
def test_auto_serves_any_dtype_and_head_size(device, dtype, name):
    check_case("auto", CASES[name], device=device, dtype=dtype)


@pytest.mark.parametrize(("backend", "device"), TARGETS)
def test_a_later_token_never_changes_an_earlier_output(backend, device):
    if backend == "flashinfer":
        pytest.importorskip("flashinfer")
    config = BatchConfig(max_batch_size=2, max_tokens=12, max_seq_len=8, device=device)
    inputs = InputsBuilder(config).prefill([7, 5])
    attention = Attention(4, 2, 64, backend=backend)
    q, k, v = (torch.randn(12, heads, 64, device=device).half() for heads in (4, 2, 2))
    before = attention(q, k, v, inputs)
    k[4], v[4] = -k[4], v[4] + 8
    changed = (attention(q, k, v, inputs) != before).flatten(1).any(1)
    assert changed.nonzero().flatten().tolist() == [4, 5, 6]
