import pytest
import torch

from attn_inputs.ops import merge_attention


def attend(scores, values):
    """T × heads × keys scores, and keys × dim values."""
    return scores.softmax(-1) @ values, scores.logsumexp(-1)


@pytest.mark.parametrize("sizes", [[12], [5, 7], [1, 0, 8, 3], [0, 12], [0, 0, 12]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_parts_join_to_attention_over_all_their_keys(any_form, sizes, dtype):
    scores, values = 4 * torch.randn(70, 3, 12).double(), torch.randn(12, 24).double()
    parts = [
        attend(*pair) for pair in zip(scores.split(sizes, 2), values.split(sizes), strict=True)
    ]
    # Other libraries leave a part with no keys unwritten, and store the LSE heads first.
    outputs = [
        x.masked_fill(lse.isinf()[..., None], torch.nan).to(any_form, dtype) for x, lse in parts
    ]
    lses = [lse.T.contiguous().to(any_form, torch.float32).T for _, lse in parts]
    expected, expected_lse = attend(scores, values)
    for arguments in (outputs, lses), (torch.stack(outputs), torch.stack(lses)):
        output, lse = merge_attention(*arguments)
        torch.testing.assert_close(output.cpu(), expected.to(dtype), atol=2e-3, rtol=2e-3)
        torch.testing.assert_close(lse.cpu(), expected_lse.float())
        assert output.is_contiguous()


def test_no_keys_at_all_give_zeros_and_huge_equal_parts_their_mean(any_form):
    outputs = torch.tensor([[torch.nan, 1.0], [torch.nan, 3.0]], device=any_form).view(2, 2, 1, 1)
    lses = torch.tensor([[-torch.inf, 1e30]] * 2, device=any_form).view(2, 2, 1)
    output, lse = merge_attention(outputs, lses)
    assert output.flatten().tolist() == [0, 2]
    assert torch.equal(lse, lses[0])


def test_compiles_and_takes_no_tokens(device):
    compiled = torch.compile(merge_attention, fullgraph=True, backend="aot_eager")
    for tokens in 5, 0:
        outputs, lses = (
            torch.randn(3, tokens, 2, 8).to(device),
            torch.randn(3, tokens, 2).to(device),
        )
        expected = (outputs * lses.softmax(0)[..., None]).sum(0), lses.logsumexp(0)
        torch.testing.assert_close(compiled(list(outputs), list(lses)), expected)


OUTPUT, LSE = torch.zeros(5, 2, 8), torch.zeros(5, 2)


@pytest.mark.parametrize(
    ("outputs", "lses", "error", "message"),
    [
        ([], [], ValueError, "0 outputs and 0 LSEs"),
        ([OUTPUT] * 2, [LSE], ValueError, "2 outputs and 1 LSEs"),
        ([OUTPUT] * 2, [LSE.T] * 2, ValueError, r"each LSE must have shape \[5, 2\], not \[2, 5\]"),
        ([OUTPUT, OUTPUT[:4]], [LSE] * 2, ValueError, r"each output must have shape \[5, 2, 8\]"),
        ([OUTPUT] * 2, [LSE, LSE.half()], TypeError, "each LSE must be torch.float32"),
        ([OUTPUT, OUTPUT.to("meta")], [LSE] * 2, ValueError, "an output is on meta"),
        (OUTPUT, LSE, ValueError, r"outputs\[0\] must have shape \[tokens, heads, dim\]"),
    ],
)
def test_bad_parts_are_named(outputs, lses, error, message):
    with pytest.raises(error, match=message):
        merge_attention(outputs, lses)
