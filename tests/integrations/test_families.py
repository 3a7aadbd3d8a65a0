"""Each type gives what transformers gives for one sequence at a time."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from attn_inputs import GraphRunner, InputsBuilder
from attn_inputs.integrations.transformers import TESTED_MODEL_TYPES, PackedModel
from tests.integrations.families import ENCODERS, tiny_model
from tests.integrations.serving import (
    LIMITS,
    assert_as_accurate_as_transformers,
    assert_close,
    own_outputs,
    random_sequences,
    served_logits,
)

CAUSAL = sorted(TESTED_MODEL_TYPES.intersection(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
# One for each way of attending, mixing or numbering tokens.
UNLIKE = [
    *("llama", "mistral", "gemma2", "gemma3", "gpt2", "gpt_neox", "deepseek_v3", "bart"),
    *("gpt_oss", "gemma4_text", "gemma3n_text", "lfm2", "qwen3_5_text", "kimi_linear", "bamba"),
]


def test_every_listed_type_is_tested():
    assert {*CAUSAL, *ENCODERS} == TESTED_MODEL_TYPES


@pytest.mark.parametrize("family", CAUSAL)
def test_logits_match_past_the_window_and_bfloat16_is_accepted(family):
    model = tiny_model(family, **{"is_decoder": True} if family in ENCODERS else {})
    sequences = random_sequences("cpu")
    logits = served_logits(PackedModel(model, **LIMITS), sequences)
    assert_close(logits, own_outputs(model, sequences))
    assert PackedModel(model.bfloat16(), **LIMITS).caches


@pytest.mark.parametrize("family", UNLIKE)
def test_logits_match_under_graphs(graph_device, family):
    model, sequences = tiny_model(family).to(graph_device), random_sequences(graph_device)
    model.set_experts_implementation("batched_mm")  # in float32 the default asks the host
    logits = served_logits(PackedModel(model, **LIMITS), sequences, graphs=True)
    assert_close(logits, own_outputs(model, sequences))


@pytest.mark.parametrize("family", ENCODERS)
def test_encoder_states_match(device, family):
    lengths = [20, 1, 33]
    model, sequences = tiny_model(family).to(device), random_sequences(device, lengths)
    packed = PackedModel(model, **LIMITS)
    assert packed.caches == []
    builder = InputsBuilder(packed.config)
    for run in packed, GraphRunner(builder, packed, [3], [64]).run:
        states = run(builder.prefill(lengths), input_ids=torch.cat(sequences))
        assert_close(states, own_outputs(model, sequences))
    assert PackedModel(model.bfloat16(), **LIMITS).caches == []


@pytest.mark.parametrize(
    ("family", "changes"),
    [("smollm3", {"use_sliding_window": False}), ("mistral", {"is_causal": False})],
)
def test_the_mask_decides_the_window_where_the_layers_argument_differs(family, changes):
    model, sequences = tiny_model(family, **changes), random_sequences("cpu", [30])
    packed = PackedModel(model, **LIMITS)
    tables = [[[1, 2]]] * len(packed.config.groups) or None
    logits = packed(
        InputsBuilder(packed.config).prefill([30], block_ids_by_group=tables), *sequences
    )
    assert_close(logits, own_outputs(model, sequences))


@pytest.mark.parametrize(
    "family",
    ["gemma2", "deepseek_v3", "gpt_oss", "gemma4_text", "gemma3n_text", "lfm2", "qwen3_5_text"],
)
def test_bfloat16_is_as_accurate_as_transformers(device, family):
    # With every expert chosen, no tie can send a token another way.
    changes = {"num_experts_per_tok": 4} if family in ("deepseek_v3", "gpt_oss") else {}
    assert_as_accurate_as_transformers(tiny_model(family, **changes), device)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_the_demo_models_shape_is_as_accurate_as_transformers(compile):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    config = LlamaConfig(vocab_size=49152, num_attention_heads=9, num_key_value_heads=3, **sizes)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config).eval()
    assert_as_accurate_as_transformers(model, "cuda", compile=compile)
