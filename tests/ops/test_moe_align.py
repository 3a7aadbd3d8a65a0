import pytest
import torch

from attn_inputs.ops import moe_align_block_size
from tests.ops import reference

GUARD = 64


def assert_aligns(ids, num_experts, block_size, spare=(0, 0)):
    count = ids.numel()
    length = count + min(count, num_experts) * (block_size - 1)
    sizes = length + spare[0], -(-length // block_size) + spare[1], 1
    guarded = [ids.new_full((size + 2 * GUARD,), -7, dtype=torch.int32) for size in sizes]
    moe_align_block_size(ids, num_experts, block_size, *(out[GUARD:-GUARD] for out in guarded))

    tokens, owners = reference.align(ids.flatten().tolist(), num_experts, block_size)
    expected = (tokens, count), (owners, -1), ([len(tokens)], None)
    for output, size, (values, padding) in zip(guarded, sizes, expected, strict=True):
        written = values + [padding] * (size - len(values))
        assert output.tolist() == [-7] * GUARD + written + [-7] * GUARD


def random_ids(tokens, k, experts, device):
    return torch.randint(experts, (tokens, k), dtype=torch.int32).to(device)


@pytest.mark.parametrize(
    ("experts", "k", "block_size"), [(8, 2, 16), (64, 8, 64), (160, 6, 32), (256, 8, 128)]
)
@pytest.mark.parametrize("tokens", [1, 16, 33, 256, 1000, 16_384])
def test_equals_the_reference(device, tokens, experts, k, block_size):
    assert_aligns(random_ids(tokens, k, experts, device), experts, block_size)


@pytest.mark.parametrize("tokens", [1, 300, 16_384])
@pytest.mark.parametrize("expert", [0, 100, 255])
def test_every_token_sent_to_one_expert(device, tokens, expert):
    assert_aligns(torch.full((tokens, 8), expert, dtype=torch.int32, device=device), 256, 128)


@pytest.mark.parametrize(
    ("count", "experts", "block_size"),
    [(0, 4, 4), (5, 1, 1), (128, 32, 7), (129, 40, 200), (700, 1024, 2), (2049, 33, 48)],
)
def test_odd_sizes(any_form, count, experts, block_size):
    assert_aligns(random_ids(count, 1, experts, any_form)[:, 0], experts, block_size)


@pytest.mark.parametrize("spare", [(300, 0), (0, 40)])
def test_outputs_longer_than_needed_are_padded_to_their_ends(any_form, spare):
    assert_aligns(random_ids(9, 2, 8, any_form), 8, 4, spare)


@pytest.mark.parametrize("tokens", [4, 1100])
def test_ids_out_of_range_are_skipped(any_form, tokens):
    choices = torch.tensor([0, 3, 4, 5, 31, 32, -1, 2**32 + 1, -(2**32) + 2, 2**63 - 1])
    assert_aligns(choices[torch.randint(len(choices), (tokens, 3))].to(any_form), 5, 16)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.uint32])
def test_other_id_types(any_form, dtype):
    assert_aligns(random_ids(20, 2, 256, "cpu").to(dtype).to(any_form), 256, 4)


@pytest.mark.parametrize(
    "view", [lambda x: x[:, :3], lambda x: x.T, lambda x: x[:, 2]], ids=["first-k", "T", "column"]
)
def test_strided_ids(any_form, view):
    assert_aligns(view(random_ids(11, 8, 8, any_form)), 8, 4)
