"""`PackedModel` gives what the model itself would give now, or names the cause."""

import copy
from functools import partial

import pytest
import torch
from transformers import AutoModel, GPT2DoubleHeadsModel, RobertaForCausalLM

from attn_inputs import GraphRunner, InputsBuilder
from attn_inputs.backends import UnsupportedError
from attn_inputs.integrations.transformers import PackedModel
from tests.integrations.families import tiny_config, tiny_model

LIMITS = {"max_batch_size": 2, "max_tokens": 24, "max_seq_len": 16}
IDS = torch.arange(10, 25)
LENGTHS = [12, 3]
assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)


def prefill(builder):
    tables = [[[1], [2]]] * len(builder.config.groups) or None
    return builder.prefill(LENGTHS, block_ids_by_group=tables)


def run(packed, ids=IDS, **per_token):
    return packed(prefill(InputsBuilder(packed.config)), ids, **per_token)


@torch.no_grad()
def own(model, ids=IDS):
    return torch.cat([model(row[None], return_dict=True)[0][0] for row in ids.split(LENGTHS)])


def doubled(forward):
    return lambda *args, **kwargs: 2 * forward(*args, **kwargs)


def doubled_by_partial(forward):
    return partial(lambda inner, *args, **kwargs: 2 * inner(*args, **kwargs), forward)


class Doubled:
    def __init__(self, forward):
        self.forward = forward

    def __call__(self, *args, **kwargs):
        return 2 * self.forward(*args, **kwargs)


def wrap_forward(path, wrap):
    def change(model):
        module = model.get_submodule(path)
        module.forward = wrap(module.forward)

    return change


def compile_layer(model):
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")


CHANGES = {
    "compiled forward": wrap_forward("", partial(torch.compile, backend="eager")),
    "layer's compiled forward": wrap_forward(
        "model.layers.1", partial(torch.compile, backend="eager")
    ),
    "compiled layer": compile_layer,
    "layer compiled in place": lambda model: model.model.layers[1].compile(backend="eager"),
    "closure": wrap_forward("model.layers.1", doubled),
    "partial": wrap_forward("model.layers.1", doubled_by_partial),
    "object": wrap_forward("model.layers.1", Doubled),
    "hook": lambda model: model.lm_head.register_forward_hook(lambda _, __, logits: -logits),
    "submodule": lambda model: setattr(model, "lm_head", torch.nn.Linear(128, 100)),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.5),
}


@pytest.mark.parametrize("beforehand", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model(change, beforehand):
    model = tiny_model("llama")
    packed = None if beforehand else PackedModel(model, **LIMITS)
    CHANGES[change](model)
    logits = run(packed or PackedModel(model, **LIMITS))
    with torch.compiler.set_stance("force_eager"):
        assert_close(logits, own(model))


def test_a_changed_config():
    model = tiny_model("gemma2")
    packed = PackedModel(model, **LIMITS)
    model.config.final_logit_softcapping = 0.5
    assert_close(run(packed), own(model))


def test_a_wrapper_that_hides_its_layer_is_named():
    model = tiny_model("llama")
    layer = model.model.layers[1]
    hidden = {"forward": layer.forward}
    layer.forward = lambda *args, **kwargs: hidden["forward"](*args, **kwargs)
    with pytest.raises(UnsupportedError, match=r"a wrapper \(model.model.layers.1.forward\)"):
        PackedModel(model, **LIMITS)


def test_layers_that_no_longer_fit_the_cache_are_named():
    model = tiny_model("llama")
    packed = PackedModel(model, **LIMITS)
    del model.model.layers[1]
    with pytest.raises(ValueError, match="attention layers have changed"):
        run(packed)


def test_a_copy_of_a_compiled_one_has_its_own_cache(monkeypatch):
    def compiled(forward, **_):  # a closure, as the real one is
        return lambda *args, **kwargs: forward(*args, **kwargs)

    monkeypatch.setattr(torch, "compile", compiled)
    model = tiny_model("llama")
    one = PackedModel(model, **LIMITS, compile=True)
    two, builder = copy.deepcopy(one), InputsBuilder(one.config)
    for packed, ids in (one, IDS), (two, IDS + 30):
        packed(builder.prefill([11], block_ids=[[1]]), ids[:11])
    for packed, ids in (one, IDS), (two, IDS + 30):
        assert_close(
            packed(builder.decode([11], block_ids=[[1]]), ids[11:12])[0], own(model, ids)[11]
        )


def test_flags_that_shape_the_output_are_ignored(monkeypatch):
    expected = own(tiny_model("mixtral"))
    flags = {"output_router_logits": True, "output_hidden_states": True, "output_attentions": True}
    model = tiny_model("mixtral", return_dict=False, **flags)
    # It waits for the device, so no graph could hold it.
    monkeypatch.delattr(f"{type(model).__module__}.load_balancing_loss_func")
    assert_close(run(PackedModel(model, **LIMITS)), expected)
    assert model.config.output_router_logits


@pytest.mark.parametrize("family", ["roberta", "camembert"])
def test_positions_skip_robertas_padding_token(device, family):
    config = tiny_config(family, is_decoder=False)
    model = AutoModel.from_config(config).to(device).eval()
    ids = IDS.index_fill(0, torch.tensor([0, 4, 5, 11, 13]), config.pad_token_id).to(device)
    packed = PackedModel(model, **LIMITS)
    builder = InputsBuilder(packed.config)
    for call in packed, GraphRunner(builder, packed, [2], [24]).run:
        assert_close(call(prefill(builder), input_ids=ids), own(model, ids))


@torch.no_grad()
def test_a_roberta_decoder_continues_as_it_does_on_its_own_cache():
    model = RobertaForCausalLM(tiny_config("roberta", is_decoder=True)).eval()
    packed = PackedModel(model, **LIMITS)
    builder, new = InputsBuilder(packed.config), torch.tensor([1, 7])
    run(packed)
    logits = packed(builder.decode(LENGTHS, block_ids=[[1], [2]]), new)
    for row, ids in enumerate(IDS.split(LENGTHS)):
        past = model(ids[None], use_cache=True).past_key_values
        assert_close(logits[row], model(new[None, row, None], past_key_values=past).logits[0, 0])


def test_last_logits_of_a_model_that_ignores_logits_to_keep():
    model = GPT2DoubleHeadsModel(tiny_config("gpt2")).eval()
    packed = PackedModel(model, **LIMITS)
    logits = packed.last_logits(prefill(InputsBuilder(packed.config)), IDS)
    assert_close(logits, own(model)[[11, 14]])


def test_gemma3_takes_token_types_only_for_plain_text():
    model, text = tiny_model("gemma3"), torch.zeros_like(IDS)
    packed = PackedModel(model, **LIMITS)
    assert_close(run(packed, token_type_ids=text), own(model))
    with pytest.raises(UnsupportedError, match="token_type_ids lets an image's tokens"):
        run(packed, token_type_ids=(IDS < 14).long())
    builder = InputsBuilder(packed.config)
    runner = GraphRunner(builder, packed, [2], [24])
    with pytest.raises(UnsupportedError, match="leave it out for plain text"):
        runner.run(prefill(builder), input_ids=IDS, token_type_ids=text)


def test_a_mask_that_looks_its_tokens_up(device):
    model = tiny_model("gemma4_unified").to(device)
    packed = PackedModel(model, **LIMITS)
    assert [group.window for group in packed.config.groups] == [None, 8]
    assert_close(run(packed, IDS.to(device)), own(model, IDS.to(device)))
