"""Wrapping compares packed rows with the model's own forward."""

import pytest
import torch

from attn_inputs.backends import UnsupportedError, load_backend
from attn_inputs.integrations.transformers import PackedModel
from tests.integrations.families import tiny_model
from tests.integrations.serving import (
    LIMITS,
    assert_close,
    own_outputs,
    random_sequences,
    relative_error,
    served_logits,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def leaks(module, arguments, output):
    """Mixes each token with the one before it, which may be another row's."""
    return output + 0.03 * torch.nn.functional.pad(output, (0, 0, 1, -1))


def counts_tokens(module, arguments, output):
    """Takes a token's place in the batch for its position."""
    return output * (1 + 0.003 * torch.arange(output.shape[1]).to(output))[:, None]


def centres(module, arguments, output):
    return output - 0.03 * output.mean(1, keepdim=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_recurrent_gemma_is_refused_by_name(device, dtype):
    model = tiny_model("recurrent_gemma").to(device, dtype)
    with pytest.raises(UnsupportedError, match=r"recurrent_gemma (differs|has linear_attention)"):
        PackedModel(model, **LIMITS)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("path", ["model.embed_tokens", "model.layers.1.mlp", "lm_head"])
def test_a_fault_that_costs_less_than_six_percent_is_refused(device, path, dtype):
    model, sequences = tiny_model("llama").to(device), random_sequences(device)
    model.get_submodule(path).register_forward_hook(leaks)
    unchecked = served_logits(PackedModel(model, **LIMITS, allow_untested=True), sequences)
    assert 0 < relative_error(unchecked, own_outputs(model, sequences)) < 0.06
    with pytest.raises(UnsupportedError, match=rf"llama differs .* output of {path} is off by"):
        PackedModel(model.to(dtype), **LIMITS)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
@pytest.mark.parametrize("fault", [leaks, counts_tokens, centres])
def test_each_way_to_mix_rows_is_found_in_decoders_and_encoders(family, fault):
    model = tiny_model(family)
    model.get_input_embeddings().register_forward_hook(fault)
    with pytest.raises(UnsupportedError, match=f"{family} differs"):
        PackedModel(model, **LIMITS)


def test_a_backend_that_is_six_percent_off_is_refused():
    class Off(load_backend("sdpa")):
        def attend(self, *args):
            return 1.06 * super().attend(*args)

    with pytest.raises(UnsupportedError, match=r"0\.self_attn\.o_proj is off by [56]\.\d%"):
        PackedModel(tiny_model("llama").bfloat16(), **LIMITS, backend=Off)


def rounds_by_batch(model):
    """As a GPU's products do: the last bit depends on how many tokens there are."""

    def jitter(module, arguments, output):
        generator = torch.Generator().manual_seed(output.numel())
        steps = torch.randint(-1, 2, output.shape, generator=generator).to(output)
        return output * (1 + steps * torch.finfo(output.dtype).eps / 2)

    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.register_forward_hook(jitter)
    return model


def test_rounding_that_adds_up_over_many_layers_is_no_fault():
    model = tiny_model("llama", num_hidden_layers=12, initializer_range=0.3).bfloat16()
    packed, sequences = PackedModel(rounds_by_batch(model), **LIMITS), random_sequences("cpu")
    assert relative_error(served_logits(packed, sequences), own_outputs(model, sequences)) > 0.06


class BreaksTiesByBatch(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        if func is torch.nn.functional.linear and output.shape[-1] == 4:  # a router's scores
            output[..., (output.numel() // 4 + 1) % 4] *= 1 + torch.finfo(torch.bfloat16).eps
        return output


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "phimoe"])
def test_ties_in_routing_are_no_fault(family):
    model, sequences = tiny_model(family).bfloat16(), random_sequences("cpu")
    for name, weight in model.named_parameters():
        if name.split(".")[-2] in ("gate", "router"):
            weight.data[:] = weight.data[0].clone()
    with BreaksTiesByBatch():
        logits = served_logits(PackedModel(model, **LIMITS), sequences)
        assert relative_error(logits, own_outputs(model, sequences)) > 0.02


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_large_scores_and_soft_caps_are_no_fault(device, implementation, dtype):
    """Eager attention rounds the first away, and sdpa's drops the second."""
    for family in "qwen2", "gemma2":
        model = tiny_model(family, initializer_range=1.0).to(device, dtype)
        model.config._attn_implementation = implementation
        assert PackedModel(model, **LIMITS).caches


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text"])
def test_wrapping_in_any_mode_leaves_no_trace(device, family):
    model = tiny_model(family, attention_dropout=0.5).to(device).train()
    model.lm_head.register_forward_hook(lambda _, __, x: x + 0 * torch.rand_like(x))

    def state():
        generators = torch.get_rng_state(), *torch.cuda.get_rng_state_all()
        tables = [{n: id(x) for n, x in vars(module).items()} for module in model.modules()]
        tensors = [x.tolist() for x in (*generators, *model.buffers())]
        return tensors, tables, model.config.to_dict(), model.config._attn_implementation

    before = state()
    with torch.autocast(device, torch.bfloat16):
        PackedModel(model, **LIMITS, cache_dtype=torch.float8_e4m3fn)
    assert state() == before


def test_a_rope_that_has_grown_stays_so():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model, long = tiny_model("llama", rope_parameters=rope), random_sequences("cpu", [100])
    before = own_outputs(model, long)
    PackedModel(model, **LIMITS)
    assert_close(own_outputs(model, long), before)


@pytest.mark.parametrize("max_seq_len", [1, 2, 3])
def test_the_smallest_limits_leave_room_for_it(max_seq_len):
    limits = {"max_batch_size": 1, "max_tokens": 1, "max_seq_len": max_seq_len, "block_size": 1}
    assert PackedModel(tiny_model("lfm2"), **limits, num_blocks=2).caches
    model = tiny_model("llama")
    model.lm_head.register_forward_hook(leaks)
    with pytest.raises(UnsupportedError, match="llama differs"):
        PackedModel(model, **limits)


def test_a_model_that_gives_nan_proves_nothing():
    model = tiny_model("llama")
    model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(UnsupportedError, match=r"llama itself gives NaN in torch\.float32"):
        PackedModel(model, **LIMITS)
