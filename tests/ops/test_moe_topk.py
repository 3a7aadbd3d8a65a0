import math

import pytest
import torch

from attn_inputs.ops import topk_softmax
from tests.ops import reference

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning", "ignore:All-NaN")


def route(logits, k, id_dtype=torch.int32):
    dtypes = torch.float32, id_dtype, torch.int32
    # A row before and after the outputs shows a write outside them.
    padded = [logits.new_full((len(logits) + 2, k), -7, dtype=dtype) for dtype in dtypes]
    outputs = [output[1:-1] for output in padded]
    topk_softmax(*outputs, logits)
    assert all((output[[0, -1]] == -7).all() for output in padded)
    return outputs


def assert_routes(logits, k, id_dtype=torch.int32):
    weights, experts, sources = route(logits, k, id_dtype)
    expected_weights, expected_experts = reference.topk_softmax(logits.tolist(), k)
    assert experts.tolist() == expected_experts
    expected = torch.tensor(expected_weights).view(-1, k)
    torch.testing.assert_close(weights.cpu(), expected, rtol=1e-5, atol=1e-30)
    tokens = len(logits)
    assert sources.tolist() == [[j * tokens + t for j in range(k)] for t in range(tokens)]


@pytest.mark.parametrize(("experts", "k"), [(8, 2), (64, 8), (160, 6), (256, 8)])
@pytest.mark.parametrize("tokens", [1, 33, 1000, 16_384])
def test_equals_the_reference(device, tokens, experts, k):
    assert_routes(3 * torch.randn(tokens, experts, device=device), k)


@pytest.mark.parametrize(("experts", "k"), [(1, 1), (5, 5), (160, 6), (1024, 10)])
@pytest.mark.parametrize("tokens", [0, 5])
def test_ties_go_to_the_lower_expert(any_form, tokens, experts, k):
    logits = torch.randint(-3, 1, (tokens, experts)).float()
    logits[:, ::2] = torch.where(logits[:, ::2] == 0, -0.0, logits[:, ::2])
    assert_routes(logits.to(any_form), k)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_strided_16_bit_logits_and_int64_ids(any_form, dtype):
    assert_routes(torch.randn(64, 14).to(any_form, dtype).T[::2], 4, torch.int64)


def test_experts_whose_weight_is_zero_are_still_ranked_and_distinct(any_form):
    rows = [[-math.inf, 0, -math.inf, -math.inf, -math.inf], [-900, -800, 1e4, -3e38, -700]]
    assert_routes(torch.tensor(rows, device=any_form), 4)


@pytest.mark.parametrize("experts", [8, 160])
def test_a_token_without_a_softmax_gets_the_first_experts_and_no_weight(any_form, experts):
    logits = torch.randn(5, experts, device=any_form)
    logits[0], logits[1, 5], logits[2, -1], logits[3] = math.nan, math.nan, math.inf, -math.inf
    weights, chosen, _ = route(logits, 3)
    assert chosen.tolist() == [[0, 1, 2]] * 4 + reference.topk_softmax(logits[4:].tolist(), 3)[1]
    assert weights.ne(0).tolist() == [[False] * 3] * 4 + [[True] * 3]
