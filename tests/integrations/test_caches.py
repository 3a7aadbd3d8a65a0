"""Shared keys, DeepSeek's latents, recurrent states and float8, with each option and mode."""

import copy
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from attn_inputs import CacheGroup, GraphRunner, InputsBuilder, StateGroup
from attn_inputs.backends import BASIC_FEATURES, UnsupportedError, load_backend
from attn_inputs.integrations.transformers import PackedModel
from tests.integrations.families import LATENT, tiny_model
from tests.integrations.serving import (
    LIMITS,
    assert_as_accurate_as_transformers,
    assert_close,
    backend_on,
    own_outputs,
    random_sequences,
    relative_error,
    served_logits,
)

FP8 = torch.float8_e4m3fn
DEEPSEEKS = [
    *("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "axk1", "minicpm3", "youtu"),
    *("longcat_flash", "kimi_linear"),
]


def deepseek(family="deepseek_v3"):
    """Every token goes to every expert, so that rounding can't send it another way."""
    changes = {"head_dim": 64, "moe_topk": 8} if family == "longcat_flash" else {}
    experts = {"num_experts_per_tok": 4, "num_experts_per_token": 4}
    return tiny_model(family, **LATENT, **experts, **changes, initializer_range=0.05)


MODELS = {
    "gpt_oss": lambda: tiny_model("gpt_oss", num_experts_per_tok=4, num_key_value_heads=2).half(),
    "gemma4_text": lambda: tiny_model("gemma4_text").half(),
    "deepseek_v3": lambda: deepseek().half(),
    "lfm2": lambda: tiny_model("lfm2").half(),
    "qwen3_5_text": lambda: tiny_model("qwen3_5_text").half(),
}


def shapes(packed):
    return [[tuple(tensor.shape) for tensor in cache] for cache in packed.caches]


def error_of(packed, model, **options):
    sequences = random_sequences(model.device)
    return relative_error(
        served_logits(packed, sequences, **options), own_outputs(model, sequences)
    )


@pytest.mark.parametrize(("family", "width"), [("gemma3n_text", 64), ("gemma4_text", 512)])
def test_only_the_owners_of_keys_have_a_cache(family, width):
    packed = PackedModel(tiny_model(family), **LIMITS, num_blocks=[9, 4])
    assert packed.config.layer_to_group == (1, 0, 1, 0)
    assert shapes(packed) == [[(4, 16, 1, 64)] * 2, [(9, 16, 1, width)] * 2]


@pytest.mark.parametrize("family", DEEPSEEKS)
def test_deepseeks_cache_is_compressed(device, family):
    graphs = family != "longcat_flash"  # which picks its experts on the host
    packed = assert_as_accurate_as_transformers(deepseek(family), device, graphs)
    assert shapes(packed)[-1] == [(10, 16, 576)]


class Basic(load_backend("sdpa")):
    features = BASIC_FEATURES


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.scale = base, 1.0
        self.delta = torch.nn.Parameter(torch.randn_like(base.weight) / 20)

    def enable_adapters(self, enabled):
        self.scale = float(enabled)

    def forward(self, x):
        return self.base(x) + self.scale * x @ self.delta.T


def adapt(model):
    attention = model.model.layers[1].self_attn
    attention.kv_b_proj = Adapted(attention.kv_b_proj)
    return attention.kv_b_proj


def squash(model):
    projection = model.model.layers[1].self_attn.kv_b_proj
    projection.register_forward_hook(lambda _, __, output: output.tanh())


@pytest.mark.parametrize(
    ("change", "backend", "tensors"),
    [
        (adapt, "auto", [1, 2]),
        (squash, "auto", [1, 2]),
        (torch.nn.Module.float, "auto", [2, 2]),
        (torch.nn.Module.eval, Basic, [2, 2]),
    ],
)
def test_latents_are_expanded_where_they_cannot_be_absorbed(change, backend, tensors):
    model = deepseek().half()
    change(model)
    packed = PackedModel(model, **LIMITS, backend=backend)
    assert [*map(len, packed.caches)] == tensors
    assert error_of(packed, model) < 0.005


def test_keys_are_copied_for_a_backend_that_cannot_share_them():
    model = tiny_model("gemma3n_text")
    packed = PackedModel(model, **LIMITS, backend=Basic)
    assert len(packed.caches) == 4
    assert error_of(packed, model) < 1e-4


def test_graphs_on_the_compressed_cache_follow_weights_and_adapters(graph_device):
    model, (ids,) = deepseek().to(graph_device, torch.half), random_sequences(graph_device, [9])
    model.set_experts_implementation("batched_mm")
    packed = PackedModel(model, **LIMITS)
    builder = InputsBuilder(packed.config)
    runner = GraphRunner(builder, packed, [], [(1, 16)])

    def changes():
        yield
        yield model.model.layers[0].self_attn.kv_b_proj.weight.data.neg_()
        yield model.load_state_dict({n: -x for n, x in model.state_dict().items()}, assign=True)
        yield (layer := adapt(model))
        yield layer.enable_adapters(False)

    for _ in changes():
        logits = runner.run(builder.prefill([9], block_ids=[[1]]), input_ids=ids)
        assert relative_error(logits, own_outputs(model, [ids])) < 0.005


def test_a_projection_that_stops_being_linear_is_named():
    model = deepseek().half()
    packed = PackedModel(model, **LIMITS)
    squash(model)
    with pytest.raises(ValueError, match=r"1\.self_attn\.kv_b_proj is no longer linear"):
        error_of(packed, model)


def test_states_have_the_last_group_and_a_slot_for_each_row():
    packed = PackedModel(tiny_model("qwen3_5_text"), **LIMITS, num_blocks=7)
    assert packed.config.groups == (CacheGroup(16, 7), StateGroup(4))
    assert shapes(packed) == [[(4, 128, 4), (4, 4, 16, 16)], [(7, 16, 1, 64)] * 2]
    packed = PackedModel(tiny_model("lfm2"), **LIMITS, num_blocks=[7, 20])
    assert shapes(packed) == [[(20, 128, 3)], [(7, 16, 1, 64)] * 2]


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_two_requests_start_from_one_prefixs_state(device, family):
    model, (first, second) = tiny_model(family).to(device), random_sequences(device, [7, 6])
    second[:4] = first[:4]
    packed = PackedModel(model, **LIMITS, groups=[StateGroup(4, every=4)], block_size=4)
    builder = InputsBuilder(packed.config)
    prefix = packed(builder.prefill([4], block_ids_by_group=[[[3]], [[5]]]), first[:4])
    tables = [[[3, 1], [3, 2]], [[5, 6], [5, 7]]]
    inputs = builder.prefill([3, 2], [4, 4], block_ids_by_group=tables)
    rest = packed(inputs, torch.cat([first[4:], second[4:]]))
    logits = torch.cat([prefix, rest[:3], prefix, rest[3:]])
    assert_close(logits, own_outputs(model, [first, second]))


def test_steps_with_other_state_slots_are_refused():
    packed, ids = PackedModel(tiny_model("lfm2"), **LIMITS), torch.arange(3)
    grown = InputsBuilder(packed.config)
    grown.set_num_blocks(9, group=1)
    with pytest.raises(ValueError, match="has 4 state slots, but group 1 addresses 9"):
        packed(grown.prefill([3], block_ids_by_group=[[[1]], [[8]]]), ids)
    other = InputsBuilder(PackedModel(tiny_model("gemma2"), **LIMITS).config)
    with pytest.raises(ValueError, match="group 1, which is not a StateGroup"):
        packed(other.prefill([3], block_ids_by_group=[[[1]], [[1]]]), ids)


def test_a_recurrent_prefill_is_not_captured(graph_device):
    packed = PackedModel(tiny_model("lfm2").to(graph_device), **LIMITS)
    builder, ids = InputsBuilder(packed.config), torch.arange(3, device=graph_device)
    runner = GraphRunner(builder, packed, [3], [32])
    with pytest.raises(UnsupportedError, match=r"Lfm2ShortConv is recurrent, .* no token_counts"):
        runner.run(builder.prefill([3], block_ids_by_group=[[[1]], [[1]]]), input_ids=ids)


@pytest.mark.parametrize("cache_dtype", [None, FP8])
@pytest.mark.parametrize("family", MODELS)
def test_a_cache_sized_in_bytes_fills_its_budget(family, cache_dtype):
    model, options = MODELS[family](), {"cache_dtype": cache_dtype, "allow_untested": True}
    packed = PackedModel(model, **LIMITS, cache_bytes=1_000_000, **options)
    blocks = packed.config.groups[0].num_blocks
    larger = PackedModel(model, **LIMITS, num_blocks=blocks + 1, **options)
    used, more = (sum(x.nbytes for cache in p.caches for x in cache) for p in (packed, larger))
    assert used <= 1_000_000 < more


@pytest.mark.parametrize("family", MODELS)
def test_a_float8_cache(graph_device, family):
    model = MODELS[family]().to(graph_device)
    model.set_experts_implementation("batched_mm")
    packed = PackedModel(model, **LIMITS, cache_dtype=FP8, backend=backend_on(graph_device))
    assert {tensor.dtype for tensor in packed.caches[-1]} == {FP8}
    assert (shapes(packed)[-1] == [(10, 16, 656)]) == (family == "deepseek_v3")
    # Gemma 4 doesn't scale its scores, so with random weights they are huge.
    assert error_of(packed, model, graphs=True) < (0.3 if family == "gemma4_text" else 0.08)


@pytest.mark.parametrize("factor", [2.0**-14, 1.0, 2.0**14])
def test_float8_scales_suit_keys_and_values_of_any_size(factor):
    model = tiny_model("llama", initializer_range=0.05)
    for layer in model.model.layers:
        attention = layer.self_attn
        for projection in attention.k_proj, attention.o_proj:
            projection.weight.data *= factor
        for projection in attention.q_proj, attention.v_proj:
            projection.weight.data /= factor
    packed = PackedModel(model, **LIMITS, cache_dtype=FP8)
    assert error_of(packed, model) < 0.04
    for scales in packed.kv_scales:
        scales.fill_(1)
    assert (error_of(packed, model) < 0.04) == (factor == 1)


def test_a_float32_deepseek_can_have_a_compressed_cache():
    model = deepseek()
    packed = PackedModel(model, **LIMITS, cache_dtype=torch.float16)
    assert shapes(packed) == [[(10, 16, 576)]] * 2
    assert error_of(packed, model) < 0.005


@pytest.mark.parametrize("family", MODELS)
def test_a_copy_in_other_modes(device, family):
    model = MODELS[family]().to(device)
    with torch.inference_mode():
        one = PackedModel(model, **LIMITS, allow_untested=True)
    two = copy.deepcopy(one)
    for cache in one.caches:
        for tensor in cache:
            tensor.zero_()
    with torch.inference_mode():
        assert error_of(two, model) < 0.02
    assert not any(tensor.any() for cache in one.caches for tensor in cache)
    with torch.autocast(device, torch.float16):
        assert error_of(one, model.float()) < 0.02
    assert error_of(one, model) < 0.02


@pytest.mark.parametrize("family", MODELS)
def test_compiled_blocks(monkeypatch, device, family):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    model = MODELS[family]().to(device)
    model.set_experts_implementation("batched_mm")
    packed = PackedModel(model, **LIMITS, compile=True)
    assert error_of(packed, model, graphs=True) < 0.02
    assert counter.frame_count
