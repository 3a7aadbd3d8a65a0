"""One suite for every backend. A refusal passes only where it is expected."""

import pytest
import torch

from attn_inputs import Attention, BatchConfig, InputsBuilder
from attn_inputs.backends import BACKENDS, UnsupportedError
from attn_inputs.testing import CASES, check_case

gpu = pytest.mark.gpu
# Off the GPU, Triton's interpreter takes seconds a case, so it gets a sample of them.
INTERPRETED = ("mixed", "empty rows, replayed", "window 17", "encoder window")


def may_refuse(backend, case):
    return False


def params():
    for name in CASES:
        yield pytest.param("sdpa", "cpu", name)
        if name in INTERPRETED and not torch.cuda.is_available():
            yield pytest.param("triton", "cpu", name)
        for backend in BACKENDS:
            yield pytest.param(backend, "cuda", name, marks=gpu)


@pytest.mark.parametrize(("backend", "device", "name"), list(params()))
def test_backend_matches_the_dense_reference(backend, device, name):
    if backend == "flashinfer":
        pytest.importorskip("flashinfer")
    dtype = torch.float32 if (backend, device) == ("sdpa", "cpu") else torch.float16
    try:
        check_case(backend, CASES[name], device=device, dtype=dtype)
    except UnsupportedError:
        if not may_refuse(backend, CASES[name]):
            raise


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["mixed, replayed", "cacheless", "soft cap", "head size 320"])
def test_auto_serves_any_dtype_and_head_size(device, dtype, name):
    check_case("auto", CASES[name], device=device, dtype=dtype)


@pytest.mark.parametrize(
    ("backend", "device"),
    [("sdpa", "cpu"), *(pytest.param(backend, "cuda", marks=gpu) for backend in BACKENDS)],
)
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
