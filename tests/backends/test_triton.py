import weakref
from dataclasses import replace

import pytest
import torch

from attn_inputs import Attention, BatchConfig, GraphRunner, InputsBuilder, PyAttentionInputs
from attn_inputs.backends import UnsupportedError
from attn_inputs.backends.triton.backend import TritonBackend, _shared_variant
from attn_inputs.testing import CASES, Batch, Case, check_case, dense_attention


def decode(*prefixes):
    return Batch("decode", [1] * len(prefixes), prefixes)


SHORT = (decode(0, 7, 40), Batch("prefill", [1, 37, 0, 3], [20, 0, 4, 9]))
# One long row among short ones has its keys split, whichever tile size the step takes.
SPLIT = (
    decode(2, 1030, 0, 30),
    Batch("target_verify", [5, 2], [700, 3]),
    Batch("prefill", [20, 1], [700, 5]),
    Batch("prefill", [40], [1100]),
)
# The first row makes two leaders and a tail, the second one and a tail, on a GPU too.
TAILED = (decode(720, 430, 3), Batch("target_verify", [2, 1], [430, 3]))
FP8 = {"cache_format": "fp8_cache"}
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
    "split sinks and LSE": Case(steps=SPLIT[:3], sinks=True, lse=True, **ONE_KV_HEAD),
    "sinks and LSE, replayed": Case(steps=SHORT, sinks=True, lse=True, replayed=True),
    "heads of 512": Case(steps=(*TAILED[:1], *SHORT[1:]), head_dim=512, **ONE_KV_HEAD),
    "fp8": Case(steps=SHORT, read_only=True, softcap=2.0, head_dim=192, v_head_dim=128, **FP8),
    "fp8, odd heads": Case(steps=SHORT[:1], head_dim=25, v_head_dim=7, **FP8),
    "fp8, tiny heads": Case(steps=SHORT[:1], head_dim=16, **FP8),
    "fp8, tails": Case(steps=TAILED, sinks=True, lse=True, replayed=True, **ONE_KV_HEAD, **FP8),
    **{
        f"{name}, {heads} heads": Case(
            steps=steps, num_heads=heads, scale=0.07, cache_format=name, lse=True, window=window
        )
        for name in ("mla", "mla_fp8")
        for heads, steps, window in [(5, TAILED[:1], None), (40, (decode(430, 3), SPLIT[1]), 420)]
    },
}


@pytest.mark.parametrize("name", SHAPES)
def test_equals_the_dense_reference(name, device):
    check_case("triton", SHAPES[name], device=device, dtype=torch.float16)


INTERPRETED = [
    *("mixed", "empty rows, replayed", "verify"),
    *("window 1", "window 17", "encoder window", "head size 80", "MLA cacheless", "kernel blocks"),
]


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/attention runs every case compiled")
@pytest.mark.parametrize("name", INTERPRETED)
def test_conformance_in_the_interpreter(name):
    check_case("triton", CASES[name], device="cpu")


@pytest.mark.parametrize("page_size", [1, 5, 256])
def test_takes_any_page_size(page_size, device):
    case = Case(steps=SHORT, window=18, strided=True)
    check_case("triton", case, device=device, page_size=page_size)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("head_dim", "v_head_dim", "dtype"),
    [
        *((size, size, torch.bfloat16) for size in (8, 24, 64, 72, 96, 100, 128, 192, 256)),
        *((*sizes, torch.float16) for sizes in [(32, 16), (16, 64), (25, 7), (192, 128)]),
        *((size, size, torch.float32) for size in (20, 128, 256)),
    ],
    ids=str,
)
def test_every_tiling_compiles_to_the_right_thing(head_dim, v_head_dim, dtype):
    steps = (*SPLIT, Batch("prefill", [2100], [30]))
    case = Case(steps=steps, head_dim=head_dim, v_head_dim=v_head_dim, **ONE_KV_HEAD)
    check_case("triton", case, device="cuda", dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "layer",
    [
        *({"head_dim": size, **ONE_KV_HEAD, **FP8} for size in (40, 64, 96, 128, 256, 512)),
        *({"head_dim": size, **ONE_KV_HEAD} for size in (320, 512)),
        *({"num_heads": 16, "scale": 0.07, "cache_format": name} for name in ("mla", "mla_fp8")),
    ],
    ids=lambda layer: "-".join(map(str, layer.values())),
)
def test_every_tiling_of_wide_heads_and_other_caches_is_right(layer, dtype):
    steps = (*SPLIT, *TAILED, Batch("prefill", [300 if "scale" in layer else 2100], [30]))
    check_case("triton", Case(steps=steps, lse=True, **layer), device="cuda", dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8 cache, replayed", "absorbed MLA, 656 bytes, replayed"])
@pytest.mark.parametrize("page_size", [1, 24, 64])
def test_a_full_device_gets_every_key_once(name, page_size):
    """Enough work that shares, not their least size, decide the cut."""
    steps = [decode(*(300 + row * 611 % 2900 for row in range(rows))) for rows in (9, 70)]
    case = replace(CASES[name], steps=tuple(steps), num_heads=8, num_kv_heads=8, head_dim=32)
    check_case("triton", case, device="cuda", page_size=page_size)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_an_fp8_cache_serves_bfloat16_queries_that_float16_could_not_hold(size):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 20, 2, 64, device="cuda").to(torch.float8_e4m3fn).bfloat16()
    q[::2] *= 2.0**-20  # each query has a range of its own
    cache = tuple(x[None].to(torch.float8_e4m3fn) for x in (k, v))
    inputs = hand_filled("cuda", 20, [0, 20], [20], [[0]])
    scales = torch.tensor([1 / size, size], device="cuda")
    output = Attention(2, 2, 64)(q * size, None, None, inputs, cache, kv_scales=scales)
    expected = dense_attention(q, k, v, [20])
    torch.testing.assert_close(output.cpu().double() / size, expected, atol=2e-2, rtol=2e-2)


def test_keys_stored_heads_first_share_one_kernel_whatever_their_count(device):
    config = BatchConfig(max_batch_size=1, max_tokens=16, max_seq_len=16, device=device)
    builder, attention = InputsBuilder(config), Attention(3, 3, 16, backend="triton")
    variants = _shared_variant.cache_info().misses
    for tokens in (5, 9, 12):
        x = torch.randn(3, tokens, 16, device=device).transpose(0, 1)
        output = attention(x, x, x, builder.prefill([tokens]))
        torch.testing.assert_close(output.cpu(), dense_attention(x, x, x, [tokens]).float())
    assert _shared_variant.cache_info().misses == variants + 1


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
        max_seqlen=tokens,
        max_kv_seqlen=max(kv_lengths),
    )
    inputs.upload()
    return inputs


def test_float32_is_exact_and_an_unset_phase_changes_nothing(device):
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
def test_wrong_device_fields_never_lead_outside_the_tensors(cu_seqlens, kv_lengths, table, device):
    surroundings = torch.full((4, 4, 1, 16), torch.nan, device=device)
    pages = surroundings[1:3].fill_(1)
    q = pages[0]
    inputs = hand_filled(device, 4, [0, 2, 4], [4, 4], [[0], [1]])
    inputs.kv_cache_kernel_block_id_device.copy_(torch.tensor(table))
    inputs.cu_seqlens_device.copy_(torch.tensor(cu_seqlens))
    inputs.kv_lengths_device.copy_(torch.tensor(kv_lengths))
    output = Attention(1, 1, 16, backend="triton")(q, q, q, inputs, (pages, pages))
    assert not output.isnan().any()


@pytest.mark.parametrize(
    ("head_dim", "dtype", "message"),
    [(520, torch.float32, "head sizes up to 512, not 520"), (16, torch.float64, "torch.float64")],
)
def test_refuses_by_name(head_dim, dtype, message, device):
    with pytest.raises(UnsupportedError, match=message):
        check_case("triton", Case(steps=SHORT, head_dim=head_dim), device=device, dtype=dtype)


@pytest.mark.parametrize("backend", ["triton", "sdpa"])
@pytest.mark.parametrize("keys", [1, 1100], ids=["one key", "split"])
def test_huge_equal_scores_average_the_values(backend, keys, device):
    q, k = (torch.full((n, 1, 64), 49_152.0, dtype=torch.float16, device=device) for n in (1, keys))
    v = torch.linspace(0, 8, keys).to(k)[:, None, None].repeat(1, 1, 64)
    inputs = InputsBuilder(BatchConfig(1, 1, keys, device=device)).decode([keys - 1])
    attention = Attention(1, 1, 64, backend=backend)
    output, lse = attention(q, k, v, inputs, return_lse=True)
    for result in output, attention(q, k, v, inputs):
        torch.testing.assert_close(result, v.mean(0, keepdim=True), atol=5e-3, rtol=0)
    assert lse.item() == pytest.approx(8 * 49_152.0**2)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_top_score_wins_at_every_size(sign, device):
    """A key for each power of two, in rising and in falling order, with a query for each count."""
    sizes = sign * 3 * 2.0 ** torch.arange(6, 106, device=device)
    k = torch.nn.functional.pad(torch.cat([sizes, sizes.flip(0)])[:, None, None], (0, 15))
    q, v = torch.ones_like(k), torch.randn_like(k)
    inputs = InputsBuilder(BatchConfig(1, 200, 200, device=device)).prefill([200])
    output = Attention(1, 1, 16, window=70, backend="triton")(q, k, v, inputs)
    torch.testing.assert_close(output.cpu(), dense_attention(q, k, v, [200], window=70).float())


@pytest.mark.parametrize("name", ["decode, replayed", "window 17, replayed", "cacheless, replayed"])
def test_a_recorded_graph_follows_each_step(name, graph_device):
    check_case("triton", CASES[name], device=graph_device)


def test_a_graph_keeps_no_tensor_of_its_warm_up(graph_device):
    builder = InputsBuilder(BatchConfig(2, 2, 8, device=graph_device))
    attention, seen = Attention(1, 1, 16, backend="triton"), []

    def forward(inputs, x):
        x = x + 1
        seen.append(weakref.ref(x))
        return attention(x, x, x, inputs)

    runner = GraphRunner(builder, forward, [2])
    runner.capture(x=torch.zeros(1, 1, 16, device=graph_device))
    assert seen[0]() is None


def test_a_subclass_has_its_own_attend_called(device):
    class Doubled(TritonBackend):
        def attend(self, *arguments):
            return 2 * super().attend(*arguments)

    x = torch.ones(1, 1, 16, device=device)
    inputs = hand_filled(device, 1, [0, 1], [1], [[0]])
    output = Attention(1, 1, 16, backend=Doubled)(x, x, x, inputs, (x[None], x[None]))
    assert torch.equal(output, 2 * x)
