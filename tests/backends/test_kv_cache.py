import pytest
import torch

from attn_inputs.ops.kv_cache import write_kv_cache
from attn_inputs.ops.kv_cache_kernel import plan_write

PAGES, PAGE_SIZE = 5, 3


def write_with_triton(*tensors):
    plan_write(*tensors)(*tensors)


writers = pytest.mark.parametrize("write", [write_kv_cache, write_with_triton])


def random_arguments(device, tokens, heads=3, k_dim=24, v_dim=10):
    """New keys stored heads first, values with a gap after each element, and an HND key cache."""
    torch.manual_seed(tokens)
    return (
        torch.randn(heads, tokens, k_dim, device=device).transpose(0, 1),
        torch.randn(tokens, heads, 2 * v_dim, device=device)[..., ::2],
        torch.randn(PAGES, heads, PAGE_SIZE, k_dim, device=device).transpose(1, 2),
        torch.randn(PAGES, PAGE_SIZE, heads, v_dim, device=device),
    )


@writers
@pytest.mark.parametrize(
    "slots",
    [[14, 0, 7, 3], [-1, 4, -1, 9], [-1, -1], [-2, 15, 2**40, -(2**40), 1], [15]],
    ids=["kept", "padded", "all padding", "out of range", "one past the end"],
)
@pytest.mark.parametrize("shape", [{}, {"heads": 9, "k_dim": 192, "v_dim": 128}])
def test_writes_the_named_slots_and_nothing_else(write, slots, shape, device):
    k, v, k_cache, v_cache = random_arguments(device, len(slots), **shape)
    expected_k, expected_v = k_cache.clone(), v_cache.clone()
    for token, slot in enumerate(slots):
        if 0 <= slot < PAGES * PAGE_SIZE:
            expected_k[divmod(slot, PAGE_SIZE)] = k[token]
            expected_v[divmod(slot, PAGE_SIZE)] = v[token]
        else:
            k[token] = v[token] = torch.nan

    write(k, v, k_cache, v_cache, torch.tensor(slots, device=device))

    assert torch.equal(k_cache, expected_k)
    assert torch.equal(v_cache, expected_v)


@writers
def test_takes_strided_int32_slots(write, device):
    k, v, k_cache, v_cache = random_arguments(device, 2)
    slots = torch.tensor([4, 0, 8, 0], dtype=torch.int32, device=device)[::2]
    write(k, v, k_cache, v_cache, slots)
    assert torch.equal(k_cache[[1, 2], [1, 2]], k)


@writers
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_scaled_clamped_and_rounded(write, dtype, device):
    k = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(8, 8, 1024).to(device)
    caches = torch.zeros(2, 2, 4, 8, 1024, device=device).to(torch.float8_e4m3fn)
    scales = torch.tensor([0.37, 3.0], device=device)
    write(k, -k, *caches, torch.arange(8, device=device), scales)
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()  # 0 to 448
    for cache, x, scale in zip(caches.cpu().float(), (k, -k), scales.cpu(), strict=True):
        wanted = (x.cpu().float() / scale).flatten().double()
        distances = (wanted.abs().clamp(max=448)[:, None] - codes).abs()
        nearest = (distances + 1e-12 * (torch.arange(127) % 2)).argmin(1)  # ties go to even codes
        expected = torch.where(wanted.isnan(), wanted, codes[nearest] * wanted.sign())
        torch.testing.assert_close(
            cache.flatten().double(), expected, atol=0, rtol=0, equal_nan=True
        )


def test_no_tokens_write_nothing(device):
    k, v, k_cache, v_cache = random_arguments(device, 0)
    before = k_cache.clone()
    write_kv_cache(k, v, k_cache, v_cache, torch.zeros(0, dtype=torch.int64, device=device))
    assert torch.equal(k_cache, before)


@pytest.mark.parametrize(
    ("position", "spoil", "error", "message"),
    [
        (1, lambda v: v[:1], ValueError, r"v must have shape \[2, 3, 10\], not \[1, 3, 10\]"),
        (3, lambda v_cache: v_cache[:2], ValueError, r"v_cache must have shape \[5, 3, 3, dim\]"),
        (2, lambda k_cache: k_cache[..., :8], ValueError, r"k must have shape \[2, 3, 8\]"),
        (4, lambda slots: slots[:1], ValueError, r"k must have shape \[1, 3, 24\]"),
        (1, torch.Tensor.half, TypeError, "v must be torch.float32, not torch.float16"),
        (4, torch.Tensor.float, TypeError, "slot_mapping must be torch.int64 or torch.int32"),
        (4, lambda slots: slots.to("meta"), ValueError, "slot_mapping is on meta"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(position, spoil, error, message):
    arguments = [*random_arguments("cpu", 2), torch.tensor([1, 2])]
    k_cache, before = arguments[2], arguments[2].clone()
    arguments[position] = spoil(arguments[position])
    with pytest.raises(error, match=message):
        write_kv_cache(*arguments)
    assert torch.equal(k_cache, before)
