import math

import numpy as np
import pytest
import torch

from attn_inputs.ops import mla_cache, read_mla_cache, write_mla_cache
from tests.ops import reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # numpy, on NaN
QUANTS = ["fp8_ds_mla", "none"]
DTYPES = [torch.bfloat16, torch.float16]
BLOCKS, BLOCK_SIZE = 40, 64


def random_values(tokens, dtype, device):
    """Tiles of very different sizes, with a zero tile and an outlier."""
    kv_nope = torch.randn(tokens, 4, 128) * 10 ** torch.empty(tokens, 4, 1).uniform_(-6, 3)
    kv_nope[::3, 1] = 0
    kv_nope[::5, 2, 7] = -60_000
    return kv_nope.flatten(1).to(device, dtype), torch.randn(tokens, 1, 64).to(device, dtype)


def exact_values(tokens, device):
    """Values that need no rounding to bfloat16, which the interpreter gets wrong."""
    kv_nope = torch.randint(-14, 15, (tokens, 4, 128)) * 2.0 ** torch.randint(-8, 8, (tokens, 4, 1))
    kv_pe = torch.randint(-99, 99, (tokens, 64))
    return kv_nope.flatten(1).to(device, torch.float16), kv_pe.to(device, torch.float16)


def random_cache(quant, device, dtype=torch.float16, shape=(BLOCKS, BLOCK_SIZE)):
    if quant == "none":
        return torch.randn(*shape, 576).to(device, dtype)
    return torch.randint(256, (*shape, 656), dtype=torch.uint8).to(device)


def entries_of(cache):
    return cache.view(torch.uint8).cpu().flatten(0, -2).numpy().copy()


def expected_entries(kv_nope, kv_pe, quant):
    if quant == "none":
        return np.hstack([entries_of(values.contiguous()) for values in (kv_nope, kv_pe)])
    return reference.fp8_entries(kv_nope, kv_pe)


def assert_writes(kv_nope, kv_pe, cache, slots, quant, scale=None):
    """The slots get the reference's bytes, and every other byte stays."""
    expected = entries_of(cache)
    for slot, entry in zip(slots.tolist(), expected_entries(kv_nope, kv_pe, quant), strict=True):
        if 0 <= slot < len(expected):
            expected[slot] = entry
    write_mla_cache(kv_nope, kv_pe, cache, slots, scale, quant)
    np.testing.assert_array_equal(entries_of(cache), expected)


def random_slots(tokens, device):
    return torch.randperm(BLOCKS * BLOCK_SIZE)[:tokens].to(device)


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("with_scale", [False, True])
@pytest.mark.parametrize(
    ("rows", "prefix", "length"),
    [(2, 0, 150), (32, 63, 1), (1, 0, 1), (1, 55, 17), (32, 0, 16), (3, 0, 701)],
    ids=["prefill", "decode", "one", "seventeen", "512-in-32-rows", "long"],
)
def test_bytes_equal_the_reference(device, quant, dtype, with_scale, rows, prefix, length):
    tables = torch.randperm(BLOCKS)[: BLOCKS // rows * rows].view(rows, -1)
    positions = torch.arange(prefix, prefix + length)
    slots = (tables[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE).flatten()
    scale = torch.rand(len(slots), 1, device=device) if with_scale else None
    values = random_values(len(slots), dtype, device)
    assert_writes(*values, random_cache(quant, device, dtype), slots.to(device), quant, scale)


@pytest.fixture(params=[False, True], ids=["", "as on Ampere"])
def _float8_as_integers(request, any_form, monkeypatch):
    """The interpreter always converts that way."""
    if request.param:
        if any_form != "cuda":
            pytest.skip("there is one way here")
        monkeypatch.setattr("attn_inputs.kernels.hardware.Hardware.has_float8", False)
        for plans in mla_cache.WRITES, mla_cache._READS:
            monkeypatch.setattr(plans, "_plans", {})
            monkeypatch.setattr(plans, "_latest", None)


@pytest.mark.usefixtures("_float8_as_integers")
def test_every_float8_byte_reads_as_torch_reads_it(any_form):
    codes = torch.arange(512).to(torch.uint8)
    entry = torch.cat([codes, torch.ones(4).view(torch.uint8), codes[:128] * 0]).to(any_form)
    actual, _ = read_mla_cache(entry[None, None], torch.zeros(1, dtype=torch.long, device=any_form))
    expected = codes.view(torch.float8_e4m3fn).bfloat16()
    torch.testing.assert_close(actual[0].cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("_float8_as_integers")
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_16_bit_value_quantizes_as_the_reference(any_form, dtype):
    device = any_form
    every = torch.arange(-(2**15), 2**15).short().view(dtype).to(device)
    # Shifting and shuffling vary which value is a tile's largest, and how far the rest lie below.
    orders = [every.roll(shift) for shift in (0, 31, 32, 63, 64)] + [every[torch.randperm(2**16)]]
    kv_nope = torch.cat(orders).view(-1, 512)
    kv_pe = torch.zeros(len(kv_nope), 64, dtype=dtype, device=device)
    slots = random_slots(len(kv_nope), device)
    assert_writes(kv_nope, kv_pe, random_cache("fp8_ds_mla", device), slots, "fp8_ds_mla")


@pytest.mark.parametrize(
    ("largest", "scale"), [(0, 2**-13), (448, 1), (448.25, 2), (224, 0.5), (65_504, 256)]
)
def test_scale_is_the_least_power_of_two_that_fits(any_form, largest, scale):
    kv_nope, kv_pe = (values.zero_() for values in exact_values(1, any_form))
    kv_nope[0, 130] = -largest
    cache = random_cache("fp8_ds_mla", any_form, shape=(1, 1))
    write_mla_cache(kv_nope, kv_pe, cache, torch.zeros(1, dtype=torch.long, device=any_form))
    assert cache[0, 0, 512:528].view(torch.float32).tolist() == [2**-13, scale, 2**-13, 2**-13]


def test_a_value_that_is_not_finite_reads_as_nan_and_spares_its_tile(any_form):
    device = any_form
    kv_nope, kv_pe = exact_values(1, device)
    kv_nope[0, [3, 200, 300]] = torch.tensor([math.nan, math.inf, -math.inf]).to(kv_nope)
    cache, slots = random_cache("fp8_ds_mla", device), random_slots(1, device)
    write_mla_cache(kv_nope, kv_pe, cache, slots)
    expected = kv_nope.where(kv_nope.isfinite(), math.nan).bfloat16()
    actual, _ = read_mla_cache(cache, slots)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("shape", [(5, 6), (5, 1, 6), (5, 6, 1), (30, 1, 1)], ids=str)
def test_each_cache_shape_round_trips(any_form, quant, shape):
    values = exact_values(7, any_form)
    cache = random_cache(quant, any_form, shape=shape)
    slots = torch.tensor([29, 0, 5, 6, 17, 12, 1], device=any_form)
    assert_writes(*values, cache, slots, quant)
    for actual, written in zip(read_mla_cache(cache, slots, quant), values, strict=True):
        assert actual.dtype == (torch.float16 if quant == "none" else torch.bfloat16)
        assert torch.equal(actual.float(), written.float())


@pytest.mark.parametrize("quant", QUANTS)
def test_slots_outside_the_cache_write_nothing_and_read_zeros(any_form, quant):
    pool = random_cache(quant, any_form, shape=(4, 8))
    before, cache = pool.clone(), pool[1:3]
    slots = torch.tensor([-1, 3, 16, -2, 2**32 + 1, 2**63 - 1, -(2**63)], device=any_form)
    assert_writes(*exact_values(7, any_form), cache, slots, quant)
    assert torch.equal(pool[::3], before[::3])
    for values in read_mla_cache(cache, slots, quant):
        assert values.any(dim=1).tolist() == [False, True] + [False] * 5


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("layout", ["fused", "transposed", "misaligned"])
def test_strided_arguments(any_form, quant, layout):
    fused = torch.cat(exact_values(9, any_form), dim=1)
    if layout == "transposed":
        fused = fused.T.contiguous().T
    elif layout == "misaligned":
        fused = torch.nn.functional.pad(fused, (1, 0))[:, 1:]
    layers = random_cache(quant, any_form, shape=(BLOCKS, 2, BLOCK_SIZE))
    other_layer = layers[:, 0].clone()
    slots = random_slots(18, any_form).int()[::2]
    assert_writes(fused[:, :512], fused[:, 512:], layers[:, 1], slots, quant)
    assert torch.equal(layers[:, 0], other_layer)
    assert torch.equal(torch.cat(read_mla_cache(layers[:, 1], slots, quant), 1).half(), fused)


def test_repeated_calls_follow_their_own_tensors_and_alignment(device):
    for offset in 0, 0, 1, 1, 0:
        kv_nope, kv_pe = exact_values(5, device)
        shifted = kv_nope.new_empty(offset + 5 * 512)[offset:].view(5, 512).copy_(kv_nope)
        cache = random_cache("fp8_ds_mla", device)
        assert_writes(shifted, kv_pe, cache, random_slots(5, device), "fp8_ds_mla")


def test_a_float8_cache_holds_the_same_bytes(any_form):
    values, slots = exact_values(3, any_form), random_slots(3, any_form)
    cache = random_cache("fp8_ds_mla", any_form).view(torch.float8_e4m3fn)
    assert_writes(*values, cache, slots, "fp8_ds_mla")
    assert torch.equal(read_mla_cache(cache, slots)[0].half(), values[0])


@pytest.mark.parametrize("quant", QUANTS)
def test_no_tokens(any_form, quant):
    cache, slots = random_cache(quant, any_form), random_slots(0, any_form)
    assert_writes(*exact_values(0, any_form), cache, slots, quant)
    assert [values.shape for values in read_mla_cache(cache, slots, quant)] == [(0, 512), (0, 64)]


def test_read_decodes_any_scale(device):
    entries = reference.fp8_entries(*random_values(64, torch.bfloat16, "cpu"))
    entries[:, 512:528] = torch.rand(64, 4).numpy().view("u1")  # as FastDeploy writes them
    slots = torch.randperm(64)
    actual = read_mla_cache(torch.from_numpy(entries).to(device)[None], slots.to(device))
    for values, expected in zip(actual, reference.fp8_values(entries[slots]), strict=True):
        np.testing.assert_allclose(reference.to_numpy(values), expected, rtol=2**-8)


@pytest.mark.parametrize("quant", QUANTS)
def test_cache_larger_than_2_gib(any_form, quant):
    small = random_cache(quant, any_form, shape=(1, 1))
    # On the CPU, pages that are never touched take no memory.
    cache = small.new_empty(2**31 // (64 * 576) + 2, 64, small.shape[-1])
    last = len(cache) * 64 - 1
    slots = torch.tensor([last, 1, last - 70], dtype=torch.int32, device=any_form)
    values = exact_values(3, any_form)
    write_mla_cache(*values, cache, slots, quant=quant)
    written = cache.flatten(0, 1)[slots]
    np.testing.assert_array_equal(entries_of(written), expected_entries(*values, quant))
    assert torch.equal(read_mla_cache(cache, slots, quant)[0].half(), values[0])


def test_values_with_gradients_leave_the_cache_without(device):
    kv_nope, kv_pe = exact_values(2, device)
    cache = random_cache("none", device)
    slots = random_slots(2, device)
    write_mla_cache(kv_nope.requires_grad_(), torch.nn.Parameter(kv_pe), cache, slots, None, "none")
    assert not cache.requires_grad
    assert torch.equal(read_mla_cache(cache, slots, "none")[1], kv_pe)
