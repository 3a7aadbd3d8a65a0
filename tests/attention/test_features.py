"""Sinks, the LSE, fp8 caches, read-only calls and MLA, where they meet the rest of the library."""

import copy
import pickle
import warnings
from dataclasses import replace

import pytest
import torch

from attn_inputs import (
    Attention,
    BatchConfig,
    CacheGroup,
    GraphRunner,
    InputsBuilder,
    MLAAttention,
    PyAttentionInputs,
    ops,
)
from attn_inputs.backends import UnsupportedError, choice
from attn_inputs.backends.sdpa import SdpaBackend
from attn_inputs.testing import dense_attention
from attn_inputs.testing.reference import mla_entries, quantised
from tests.support.caller_modes import MODES
from tests.support.specs import spec_of

FP8 = torch.float8_e4m3fn
backends = pytest.mark.parametrize("backend", ["sdpa", "triton"])


def make_builder(device="cpu"):
    return InputsBuilder(BatchConfig(4, 16, 16, [CacheGroup(4, 8)], device=device))


def make_call(device="cpu", cache_dtype=torch.float32):
    """Five tokens in two rows, for `Attention(4, 2, 16)`."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(5, heads, 16, device=device) for heads in (4, 2, 2))
    cache = torch.zeros(2, 8, 4, 2, 16, device=device).to(cache_dtype).unbind()
    inputs = make_builder(device).prefill([3, 2], block_ids=[[7], [2]])
    return {"q": q, "k": k, "v": v, "inputs": inputs, "cache": cache}


def make_mla_call(device="cpu", entry=576):
    torch.manual_seed(0)
    like = {"device": device, "dtype": torch.float16}
    return {
        "q": torch.randn(5, 2, 576, **like),
        "kv_nope": torch.randn(5, 512, **like),
        "kv_pe": torch.randn(5, 64, **like),
        "inputs": make_builder(device).prefill([3, 2], block_ids=[[7], [2]]),
        "kv_cache": torch.zeros(8, 4, entry, **like).to(torch.float16 if entry == 576 else FP8),
    }


def expected_of_mla(call, lengths=(3, 2)):
    keys = torch.cat([call["kv_nope"], call["kv_pe"]], 1)[:, None].cpu()
    keys = keys if call["kv_cache"].shape[-1] == 576 else mla_entries(keys)[1]
    return dense_attention(call["q"], keys, keys[..., :512], lengths, scale=0.07, return_lse=True)


def assert_near(actual, expected, tolerance=3e-3):
    options = {"check_device": False, "check_dtype": False}
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, **options)


class Undeclared:
    """Written before there were features to declare."""

    def __init__(self, spec):
        self.attend = SdpaBackend(spec).attend

    attend = None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"sinks": torch.zeros(4)}, "sinks"),
        ({"return_lse": True}, "LSE"),
        ({"k": None, "v": None}, "read-only call"),
        ({"cache": make_call(cache_dtype=FP8)["cache"], "kv_scales": torch.ones(2)}, "float8"),
    ],
)
def test_a_backend_that_declares_nothing_has_just_the_basic_features(change, words):
    attention, call = Attention(4, 2, 16, window=2, softcap=9.0, backend=Undeclared), make_call()
    with pytest.raises(UnsupportedError, match=f"the Undeclared backend declares no {words}"):
        attention(**call | change)
    assert not any(x.float().any() for x in (call | change)["cache"])
    expected = dense_attention(call["q"], call["k"], call["v"], [3, 2], window=2, softcap=9.0)
    assert_near(attention(**call), expected, 1e-5)
    with pytest.raises(UnsupportedError, match="declares no absorbed MLA"):
        MLAAttention(2, scale=0.1, backend=Undeclared)(**make_mla_call())


def test_a_declaration_is_the_whole_list():
    class OnlyLse(SdpaBackend):
        features = frozenset({"lse"})

    with pytest.raises(UnsupportedError, match=r"no soft cap \('softcap'\) and no window"):
        Attention(4, 2, 16, window=2, softcap=9.0, backend=OnlyLse)(**make_call())


def test_auto_says_once_why_it_falls_back_on_a_gpu(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("attn_inputs.backends.triton.backend.check_gpu", lambda *_: None)
    choice._warn_once.cache_clear()
    on_cpu = spec_of(2, 1, 600)
    on_gpu = replace(on_cpu, device=torch.device("cuda"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for spec in on_cpu, on_gpu, replace(on_gpu, window=5):
            assert isinstance(choice.make_backend("auto", spec), SdpaBackend)
    (warning,) = caught
    assert "head sizes up to 512, not 600" in str(warning.message)


@pytest.mark.parametrize(
    ("cache_dtype", "change", "error", "message"),
    [
        (FP8, {}, ValueError, "a float8_e4m3fn cache needs kv_scales"),
        (FP8, {"kv_scales": torch.ones(1)}, ValueError, r"kv_scales must have shape \[2\]"),
        (FP8, {"kv_scales": torch.ones(2).half()}, TypeError, "kv_scales must be torch.float32"),
        (FP8, {"kv_scales": (1.0, 1.0)}, TypeError, "kv_scales must be a tensor, not tuple"),
        (FP8, {"kv_scales": torch.ones(2, device="meta")}, ValueError, "kv_scales is on meta"),
        (torch.float8_e5m2, {"kv_scales": torch.ones(2)}, TypeError, "not torch.float8_e5m2"),
        (torch.float32, {"kv_scales": torch.ones(2)}, TypeError, "with kv_scales, k_cache must"),
        (torch.float32, {"kv_scales": torch.ones(2), "cache": None}, ValueError, "no cache"),
        (torch.float32, {"sinks": torch.ones(2)}, ValueError, r"sinks must have shape \[4\]"),
        (torch.float32, {"sinks": torch.ones(4).half()}, TypeError, "sinks must be torch.float32"),
        (torch.float32, {"sinks": [0.0] * 4}, TypeError, "sinks must be a tensor, not list"),
        (torch.float32, {"v": None}, ValueError, "or None for both"),
        (torch.float32, {"k": None, "v": None, "cache": None}, ValueError, "no cache to attend"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_written(cache_dtype, change, error, message):
    call = make_call(cache_dtype=cache_dtype)
    with pytest.raises(error, match=message):
        Attention(4, 2, 16)(**call | change)
    assert not any(x.float().any() for x in call["cache"])


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("q", lambda x: x[..., :192], ValueError, r"q must have shape \[tokens, 2, 576\]"),
        ("q", lambda x: x.float(), TypeError, "q must be torch.float16, not torch.float32"),
        ("kv_pe", lambda x: x[:4], ValueError, r"kv_pe must have shape \[5, 64\]"),
        ("kv_nope", lambda x: x.bfloat16(), TypeError, "kv_nope must be torch.float16"),
        ("kv_nope", lambda x: None, ValueError, "or None for both"),
        ("kv_cache", lambda x: x[..., :512], ValueError, r"\[blocks, block_size, 576\]"),
        ("kv_cache", lambda x: x[0], ValueError, r"not \[4, 576\]"),
        ("kv_cache", lambda x: x[:7], ValueError, "7 kernel blocks, but group 0 addresses 8"),
        ("kv_cache", lambda x: (x, x), TypeError, "kv_cache must be a tensor, not tuple"),
    ],
)
def test_bad_mla_arguments_are_refused_and_nothing_is_written(name, spoil, error, message):
    call = make_mla_call()
    with pytest.raises(error, match=message):
        MLAAttention(2, scale=0.07)(**call | {name: spoil(call[name])})
    assert not call["kv_cache"].any()


@backends
@pytest.mark.parametrize("head_axis", [None, 1, 2])
@pytest.mark.parametrize("entry", [576, 656])
def test_mla_shares_its_cache_with_the_operations(device, backend, head_axis, entry):
    call = make_mla_call(device, entry)
    if head_axis:
        call["kv_cache"] = call["kv_cache"].unsqueeze(head_axis)
    quant = "none" if entry == 576 else "fp8_ds_mla"
    slots = call["inputs"].slot_mapping_device
    ops.write_mla_cache(call["kv_nope"], call["kv_pe"], call["kv_cache"], slots, quant=quant)
    attention = MLAAttention(2, scale=0.07, backend=backend)
    result = attention(**call | {"kv_nope": None, "kv_pe": None}, return_lse=True)
    assert_near(result, expected_of_mla(call))


@pytest.mark.parametrize(("offset", "is_refused"), [(4, False), (2, True)])
def test_a_656_byte_entry_needs_only_its_scales_aligned(device, offset, is_refused):
    call, attention = make_mla_call(device, 656), MLAAttention(2, scale=0.07, backend="triton")
    padded = torch.zeros(8, 4, 660, dtype=torch.uint8, device=device)
    call["kv_cache"] = padded[..., offset : offset + 656]
    if is_refused:
        with pytest.raises(ValueError, match="4-byte boundary"):
            attention(**call | {"kv_nope": None, "kv_pe": None})
    else:
        assert_near(attention(**call), expected_of_mla(call)[0])


def on_device(device, **fields):
    tensors = {f"{n}_device": torch.tensor(x, device=device).int() for n, x in fields.items()}
    return PyAttentionInputs(device, **tensors)


@backends
def test_a_shared_prefix_is_attended_once_for_all_rows_and_merged(device, backend):
    """One row of every query reads the prefix. It has no slots, and fewer keys than queries."""
    call, sinks = make_call(device), torch.randn(4, device=device)
    q, k, v, cache = (call[name] for name in ("q", "k", "v", "cache"))
    prefix = [x[5].normal_() for x in cache]
    shared = on_device(device, cu_seqlens=[0, 5], kv_lengths=[4], kv_cache_kernel_block_id=[[5]])
    shared.total_tokens = 5
    whole_row = Attention(4, 2, 16, causal=False, backend=backend)
    first = whole_row(q, None, None, shared, cache, return_lse=True)
    second = Attention(4, 2, 16, backend=backend)(**call, sinks=sinks, return_lse=True)
    keys = (
        torch.cat([old, new[:3], old, new[3:]]) for old, new in zip(prefix, (k, v), strict=True)
    )
    expected = dense_attention(q, *keys, [3, 2], [4, 4], sinks=sinks, return_lse=True)
    assert_near(ops.merge_attention(*zip(first, second, strict=True)), expected, 1e-5)


@backends
@pytest.mark.parametrize("cached", [False, True])
def test_a_row_with_no_keys_gives_zeros_and_an_lse_of_minus_infinity(device, backend, cached):
    call = make_call(device)
    lengths = {"cu_seqlens": [0, 3, 5], "kv_lengths": [0, 2], "cu_kv_seqlens": [0, 0, 2]}
    inputs = on_device(device, **lengths, kv_cache_kernel_block_id=[[0], [2]])
    inputs.total_tokens, inputs.context_total_kv_length = 5, 2
    k, v = call["k"][:2], call["v"][:2]
    for pages, x in zip(call["cache"], (k, v), strict=True):
        pages.fill_(torch.nan)[2, :2] = x
    source = (None, None, inputs, call["cache"]) if cached else (k, v, inputs)
    attention = Attention(4, 2, 16, causal=False, backend=backend)
    output, lse = attention(call["q"], *source, return_lse=True)
    assert not output[:3].any()
    assert lse[:3].isneginf().all()
    expected = dense_attention(call["q"][3:], k, v, [2], causal=False, return_lse=True)
    assert_near((output[3:], lse[3:]), expected, 1e-5)


@backends
def test_infinite_sinks_take_nothing_or_everything(device, backend):
    call = make_call(device)
    sinks = torch.tensor([-torch.inf, -torch.inf, 1e30, 1e30], device=device)
    output = Attention(4, 2, 16, backend=backend)(**call, sinks=sinks)
    assert_near(output[:, :2], dense_attention(call["q"], call["k"], call["v"], [3, 2])[:, :2])
    assert not output[:, 2:].any()


class Model:
    """An fp8 layer with sinks, a layer that shares its keys, and an MLA layer."""

    def __init__(self, device, backend="auto"):
        torch.manual_seed(0)
        self.attention = Attention(2, 1, 64, backend=backend)
        self.mla = MLAAttention(2, scale=0.07, backend=backend)
        self.cache = torch.full((2, 8, 4, 1, 64), torch.nan, device=device).to(FP8)
        self.latents = torch.full((8, 4, 656), 255, dtype=torch.uint8, device=device)
        self.sinks = torch.nn.Parameter(torch.tensor([0.5, 2.0], device=device))
        self.scales = torch.tensor([[1.0, 1.0], [0.02, 0.03]], device=device)[1]
        self.tokens = torch.randn(16, 2, 576, device=device).half()

    def forward(self, inputs):
        x, cache = self.tokens[inputs.position_ids_device], (self.cache[0], self.cache[1])
        q, k, v = x[..., :64], x[:, :1, 64:128], x[:, 1:, 64:128]
        own = self.attention(q, k, v, inputs, cache, sinks=self.sinks, kv_scales=self.scales)
        shared = self.attention(
            -q, None, None, inputs, cache, kv_scales=self.scales, return_lse=True
        )
        return own, *shared, self.mla(x, x[:, 0, :512], x[:, 1, :64], inputs, self.latents)

    def expected(self, positions):
        x, scales = self.tokens.cpu(), self.scales.cpu()
        k, v = (quantised(x[:, i, None, 64:128], scales[i]).double() * scales[i] for i in (0, 1))
        own = dense_attention(x[..., :64], k, v, [16], sinks=self.sinks.detach())
        shared = dense_attention(-x[..., :64], k, v, [16], return_lse=True)
        keys = mla_entries(torch.cat([x[:, :1, :512], x[:, 1:, :64]], 2))[1]
        mla = dense_attention(x, keys, keys[..., :512], [16], scale=0.07)
        return tuple(result[positions] for result in (own, *shared, mla))


def run_a_request(model, builder, run):
    builder.blocks.assign(0, [3, 1, 6, 2])
    assert_near(run(builder.prefill([5], [0], [0])), model.expected(slice(0, 5)))
    inputs = builder.target_verify([3], [5], [0])
    assert_near(run(inputs), model.expected(slice(5, 8)))
    inputs.reject(torch.tensor([2], device=builder.device))
    assert_near(run(builder.decode([8], [0], unconfirmed=2)), model.expected(slice(6, 7)))
    model.scales *= 2  # as when they are calibrated after the capture
    assert_near(run(builder.prefill([7], [0], [0])), model.expected(slice(0, 7)))


@backends
@torch.no_grad()
def test_all_of_them_in_graphs_with_lengths_that_only_the_device_knows(graph_device, backend):
    model, builder = Model(graph_device, backend), make_builder(graph_device)
    runner = GraphRunner(builder, model.forward, [2], [8], verify_length=3, outputs="tokens")
    run_a_request(model, builder, runner.run)


@torch.no_grad()
def test_all_of_them_compiled(device):
    torch.compiler.reset()
    model = Model(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model.forward, fullgraph=True, dynamic=True, backend=backend)
    run_a_request(model, make_builder(device), compiled)


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_modes_change_nothing(device, mode):
    model, builder = Model(device), make_builder(device)
    with MODES[mode](device), torch.no_grad():
        results = model.forward(builder.prefill([5], block_ids=[[3, 1]]))
    assert [x.dtype for x in results] == [
        torch.float16,
        torch.float16,
        torch.float32,
        torch.float16,
    ]
    assert_near(results, model.expected(slice(0, 5)))


def test_no_gradient_is_dropped_in_silence():
    sinks = torch.nn.Parameter(torch.zeros(4))
    mla_call = make_mla_call()
    mla_call["kv_pe"].requires_grad_()
    for result in (
        *Attention(4, 2, 16)(**make_call(), sinks=sinks, return_lse=True),
        MLAAttention(2, scale=0.07)(**mla_call),
    ):
        with pytest.raises(RuntimeError, match="no autograd formula"):
            result.sum().backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_mla_layer_can_be_copied_and_is_no_plain_layer_of_its_sizes(duplicate):
    plain = Attention(2, 1, 576, v_head_dim=512, scale=0.07)
    twin, call = duplicate(MLAAttention(2, scale=0.07)), make_mla_call()
    assert twin._dispatcher is not plain._dispatcher
    assert repr(twin).startswith("MLAAttention(num_heads=2, scale=0.07, window=None")
    assert_near(twin(**call), expected_of_mla(call)[0])
