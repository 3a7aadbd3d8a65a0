from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModelForSequenceClassification

from attn_inputs import BatchConfig, CacheGroup, Extra, GraphRunner, InputsBuilder
from attn_inputs.backends import UnsupportedError
from attn_inputs.integrations.transformers import PackedModel
from tests.integrations.families import tiny_config, tiny_model

LIMITS = {"max_batch_size": 2, "max_tokens": 32, "max_seq_len": 40}
IDS = torch.arange(10, 19)
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


def prefill(packed, lengths=(6, 3)):
    blocks = [[1], [2]] if packed.caches else None
    return InputsBuilder(packed.config).prefill(lengths, block_ids=blocks)


def own_last_logits(model, lengths=(6, 3)):
    with torch.no_grad():
        rows = IDS[: sum(lengths)].split(lengths)
        return torch.stack([model(ids[None]).logits[0, -1] for ids in rows])


def test_the_model_is_left_as_it_was_and_its_weights_are_shared():
    model = tiny_model("llama", attention_dropout=0.5).train()
    packed = PackedModel(model, **LIMITS)
    assert model.training
    assert model.config._attn_implementation == "eager"
    model.eval().lm_head.weight.data.neg_()
    torch.testing.assert_close(packed.last_logits(prefill(packed), IDS), own_last_logits(model))


def test_sliding_and_full_layers_get_their_own_groups_and_sizes():
    packed = PackedModel(tiny_model("gemma3_text"), **LIMITS, num_blocks=[9, 4])
    assert [(g.window, g.num_blocks) for g in packed.config.groups] == [(None, 9), (8, 4)]
    assert list(packed.config.layer_to_group) == [1, 0]
    assert [k_cache.shape for k_cache, _ in packed.caches] == [(4, 16, 1, 64), (9, 16, 1, 64)]


def test_two_models_run_on_one_builders_steps():
    first, second = tiny_model("mistral"), tiny_model("gemma3_text")
    split = CacheGroup(16, 3, kernel_block_size=4, window=8)
    one = PackedModel(first, **LIMITS, groups=[split])
    extras = {"ids": Extra("tokens", torch.int64)}
    other = PackedModel(second, **LIMITS, groups=one.config.groups, extras=extras)
    assert [group.window for group in other.config.groups] == [8, None]
    inputs = InputsBuilder(other.config).prefill(
        [6, 3], block_ids_by_group=[[[1], [2]], [[4], [3]]], extras={"ids": IDS}
    )
    for packed, model in (one, first), (other, second):
        logits = packed.last_logits(inputs, inputs.extras.ids_device)
        torch.testing.assert_close(logits, own_last_logits(model))


def test_logits_at_chosen_tokens():
    model, index = tiny_model("llama"), torch.tensor([4, 0, 4])
    packed = PackedModel(model, **LIMITS)
    inputs = prefill(packed)
    expected = model(IDS[None, :6]).logits[0, index]
    torch.testing.assert_close(packed.logits_at(inputs, IDS, index), expected)
    with pytest.raises(ValueError, match=r"index must be .* one dimension"):
        packed.logits_at(inputs, IDS, index[None])


def test_a_step_with_no_tokens_gives_no_logits():
    packed = PackedModel(tiny_model("llama"), **LIMITS)
    assert packed(prefill(packed, [0, 0]), IDS[:0]).shape == (0, 100)
    assert packed.last_logits(prefill(packed, [0, 0]), IDS[:0]).shape == (2, 100)


def test_two_threads_run_their_own_steps_at_once():
    model, cuts = tiny_model("bert"), [(6, 3), (2, 7)]
    packed, both_started = PackedModel(model, **LIMITS), Barrier(2, timeout=60)
    expected = [torch.cat([model(ids[None])[0][0] for ids in IDS.split(cut)]) for cut in cuts]

    def wait(*_):
        both_started.wait()

    model.embeddings.register_forward_hook(wait)
    with ThreadPoolExecutor(2) as pool:
        states = [*pool.map(lambda cut: packed(prefill(packed, cut), IDS), cuts)]
    torch.testing.assert_close(states, expected, atol=1e-4, rtol=1e-4)


def test_per_token_arguments_reach_the_model():
    model, types = tiny_model("bert"), torch.tensor([0, 0, 0, 1, 1, 1, 1, 1, 1])
    packed = PackedModel(model, **LIMITS)
    expected = model(IDS[None], token_type_ids=types[None]).last_hidden_state[0]
    torch.testing.assert_close(packed(prefill(packed, [9]), IDS, token_type_ids=types), expected)


@pytest.mark.parametrize("whole", [False, True])
def test_compiling_takes_one_graph_for_all_blocks_and_sizes(monkeypatch, whole):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    model = tiny_model("llama")
    packed = PackedModel(model, **LIMITS, compile=not whole)
    run = packed.last_logits
    if whole:
        run = torch.compile(run, fullgraph=True, dynamic=True)
    for lengths in (6, 3), (2, 5), (4, 1):
        logits = run(prefill(packed, lengths), IDS[: sum(lengths)].clone())
        torch.testing.assert_close(logits, own_last_logits(model, lengths))
    assert counter.frame_count == 1


def test_a_draft_and_its_target_compile_past_the_limit_on_variants(monkeypatch):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        for heads in 2, 4:
            model = tiny_model("llama", num_attention_heads=heads)
            packed = PackedModel(model, **LIMITS, compile=True)
            logits = packed.last_logits(prefill(packed), IDS)
            torch.testing.assert_close(logits, own_last_logits(model))
        assert (counter.frame_count, torch._dynamo.config.recompile_limit) == (2, 1)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("jamba", {}, "has linear_attention layers"),
        ("zamba", {}, "has hybrid, linear_attention layers"),
        ("deepseek_v32", {}, r"has \w+_attention layers"),
        ("llama4_text", {"attention_chunk_size": None}, "temperature tuning"),
        ("doge", {}, "a mask or bias of its own"),
        ("diffllama", {}, "runs an attention module more than once"),
        ("llama4_text", {}, "chunked attention"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("gemma", {"use_bidirectional_attention": True}, "its mask is not a bidirectional one"),
        ("bloom", {}, "does not call transformers' attention interface"),
        (
            "llama",
            {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 32},
            "dynamic RoPE .* at most that, not 40",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(family, changes, message):
    model = tiny_model(family, **changes)
    with pytest.raises(UnsupportedError, match=message):
        PackedModel(model, **LIMITS)


def test_dynamic_rope_runs_eagerly_but_not_under_a_graph():
    model = tiny_model("llama", rope_parameters=DYNAMIC_ROPE)
    packed = PackedModel(model, **LIMITS)
    torch.testing.assert_close(packed.last_logits(prefill(packed), IDS), own_last_logits(model))
    builder = InputsBuilder(packed.config)
    with pytest.raises(UnsupportedError, match=r"dynamic RoPE .* under a graph"):
        GraphRunner(builder, packed, [2]).run(
            builder.decode([0], block_ids=[[1]]), input_ids=IDS[:1]
        )


def test_a_pooling_head_is_refused():
    model = AutoModelForSequenceClassification.from_config(tiny_config("bert"))
    with pytest.raises(UnsupportedError, match="pooling head"):
        PackedModel(model, **LIMITS)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"num_blocks": 4, "cache_bytes": 10**6}, "not both"),
        ("llama", {"num_blocks": [4, 4]}, "num_blocks has 2 entries"),
        ("llama", {"groups": [CacheGroup(16, 4)], "cache_bytes": 10**6}, "groups fix the size"),
        ("llama", {"cache_bytes": 100}, "cache_bytes is 100"),
        ("lfm2", {"num_blocks": [4]}, r"windows \[None\], and a state group"),
        ("lfm2", {"cache_bytes": 17_000}, "3 slots of recurrent state, the reserved block"),
        ("llama", {"cache_dtype": torch.int8}, "cache_dtype must be one of .* not torch.int8"),
        ("bert", {"cache_dtype": torch.float8_e4m3fn}, "an encoder has no cache"),
        ("llama", {"backend": "flash"}, "backend must be auto"),
        ("llama", {"block_size": 0}, "block_size"),
        ("llama", {"max_batch_size": 0}, "max_batch_size"),
        ("llama", {"num_blocks": 10**8}, "needs [0-9,.]+ GiB"),
        ("roberta", {"max_seq_len": 63}, "the model has 62 positions"),
    ],
)
def test_bad_sizes_are_refused(family, options, message):
    with pytest.raises(ValueError, match=message):
        PackedModel(tiny_model(family), **LIMITS | options)


def test_bad_calls_are_refused():
    packed = PackedModel(tiny_model("bert"), **LIMITS)
    with pytest.raises(ValueError, match=r"input_ids must be the step's 9 tokens.*\(1, 9\)"):
        packed(prefill(packed), IDS[None])
    with pytest.raises(ValueError, match="no attention_mask"):
        packed(prefill(packed), IDS, attention_mask=torch.ones(9))
    with pytest.raises(TypeError, match="input_ids must be a tensor, not list"):
        packed(prefill(packed), IDS.tolist())
    longer = InputsBuilder(
        BatchConfig(max_batch_size=1, max_tokens=50, max_seq_len=50, device="cpu")
    )
    with pytest.raises(
        ValueError, match="50 tokens, but the model was wrapped with max_seq_len=40"
    ):
        packed(longer.prefill([50]), torch.arange(50))
    with pytest.raises(TypeError, match="BertModel has no language-model head"):
        packed.last_logits(prefill(packed), IDS)
