"""Each family gives what transformers gives for one sequence at a time."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from attn_inputs import GraphRunner, InputsBuilder
from attn_inputs.integrations.transformers import TESTED_MODEL_TYPES, PackedModel
from tests.integrations.families import DECODERS, ENCODERS, VOCABULARY, tiny_model

LIMITS = {"max_batch_size": 3, "max_tokens": 64, "max_seq_len": 48}
# Each step's new tokens for two requests: chunks, a mixed step, then decoding past a block's edge.
STEPS = [(13, 5), (17, 0), (1, 9), (1, 1), (1, 1), (1, 1)]
NO_GRAPHS = ("mixtral", "qwen3_moe")  # in float32 their experts are chosen on the host


def own_outputs(model, sequences):
    with torch.no_grad():
        return [model(sequence[None])[0][0] for sequence in sequences]


def random_sequences(lengths, device):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(4, VOCABULARY, (n,), generator=generator).to(device) for n in lengths]


def stepwise_logits(packed, sequences, graphs):
    """Blocks that leave a window are given up, and the cache starts out as NaN."""
    builder = InputsBuilder(packed.config)
    run = GraphRunner(builder, packed, [3], [32]).run if graphs else packed
    for cache in packed.caches:
        for tensor in cache:
            tensor.fill_(torch.nan)
    done, outputs = [0, 0], []
    for lengths in STEPS:
        for index, group in enumerate(packed.config.groups):
            for row, blocks in enumerate([[5, 1, 3], [2, 6, 4]]):
                gone = max(done[row] - (group.window or 99) + 1, 0) // 16
                builder.blocks.assign(row, [0] * gone + blocks[gone:], index)
        if lengths == (1, 1):
            inputs = builder.decode(done, request_indices=[0, 1])
        else:
            inputs = builder.prefill(lengths, done, request_indices=[0, 1])
        ids = [sequences[row][done[row] :][:new] for row, new in enumerate(lengths)]
        outputs.append(run(inputs, input_ids=torch.cat(ids)).split(lengths))
        done = [old + new for old, new in zip(done, lengths, strict=True)]
    return [torch.cat(parts) for parts in zip(*outputs, strict=True)]


def test_every_listed_family_is_tested():
    assert {*DECODERS, *ENCODERS} == TESTED_MODEL_TYPES


@pytest.mark.parametrize("family", DECODERS)
def test_decoder_logits_match_past_the_window(device, family):
    model, sequences = tiny_model(family).to(device), random_sequences([34, 17], device)
    packed = PackedModel(model, **LIMITS)
    expected = own_outputs(model, sequences)
    for graphs in [False] if family in NO_GRAPHS else [False, True]:
        logits = stepwise_logits(packed, sequences, graphs)
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("family", ENCODERS)
def test_encoder_states_match(device, family):
    lengths = [20, 1, 33]
    model, sequences = tiny_model(family).to(device), random_sequences(lengths, device)
    packed = PackedModel(model, **LIMITS)
    assert packed.caches == []
    builder = InputsBuilder(packed.config)
    for run in packed, GraphRunner(builder, packed, [3], [64]).run:
        states = run(builder.prefill(lengths), input_ids=torch.cat(sequences))
        expected = torch.cat(own_outputs(model, sequences))
        torch.testing.assert_close(states, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("smollm3", {"use_sliding_window": False}), ("mistral", {"is_causal": False})],
)
def test_the_mask_decides_the_window_where_the_layers_argument_differs(family, changes):
    model, sequences = tiny_model(family, **changes), random_sequences([30], "cpu")
    packed = PackedModel(model, **LIMITS)
    tables = [[[1, 2]]] * len(packed.config.groups) or None
    logits = packed(
        InputsBuilder(packed.config).prefill([30], block_ids_by_group=tables), *sequences
    )
    torch.testing.assert_close([logits], own_outputs(model, sequences), atol=2e-4, rtol=2e-4)


def assert_as_accurate_as_transformers(model, device, **options):
    """In bfloat16, the error against float32 is at most twice transformers' own."""
    sequences = random_sequences([34, 17], device)
    exact = torch.cat(own_outputs(model.to(device), sequences))
    allowed = (
        2 * (torch.cat(own_outputs(model.bfloat16(), sequences)) - exact).square().mean() ** 0.5
    )
    packed = PackedModel(model, **LIMITS, **options)
    for graphs in False, True:
        logits = torch.cat(stepwise_logits(packed, sequences, graphs))
        assert (logits - exact).square().mean() ** 0.5 < allowed


@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3"])
def test_bfloat16_is_as_accurate_as_transformers(device, family):
    assert_as_accurate_as_transformers(tiny_model(family), device)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_the_demo_models_shape_is_as_accurate_as_transformers(compile):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    config = LlamaConfig(vocab_size=49152, num_attention_heads=9, num_key_value_heads=3, **sizes)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config).eval()
    assert_as_accurate_as_transformers(model, "cuda", compile=compile)
