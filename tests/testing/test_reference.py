import math

import pytest
import torch

from attn_inputs.testing import dense_attention


@pytest.mark.parametrize(
    ("settings", "means"),
    [
        ({}, [1, 1.5, 4, 4.5]),
        ({"window": 2}, [1.5, 2.5, 4, 4.5]),
        ({"causal": False}, [1.5, 1.5, 4.5, 4.5]),
        ({"causal": False, "window": 2}, [2, 2.5, 4.5, 4.5]),
    ],
)
def test_equal_scores_average_the_values_in_view(settings, means):
    values = torch.arange(6.0).view(6, 1, 1)
    output = dense_attention(torch.zeros(4, 1, 1), values, values, [2, 0, 2], [2, 0, 0], **settings)
    assert output.flatten().tolist() == pytest.approx(means)


def test_scores_are_scaled_and_then_capped():
    keys = torch.tensor([0.0, 1.0]).view(2, 1, 1)
    output = dense_attention(torch.full((1, 1, 1), 3.0), keys, keys, [1], [1], scale=2, softcap=4)
    assert output.item() == pytest.approx(1 / (1 + math.exp(-4 * math.tanh(6 / 4))))


def test_grouped_heads_agree_with_torch():
    q, k, v = (torch.randn(7, heads, 8, dtype=torch.float64) for heads in (6, 2, 2))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(dense_attention(q, k, v, [7]), expected.transpose(0, 1))
