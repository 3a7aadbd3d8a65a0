"""Real weights, which are downloaded on the first run."""

import copy
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from torch.nn.functional import cross_entropy
from transformers import AutoModel, AutoTokenizer

from attn_inputs import InputsBuilder
from attn_inputs.cli.demo import DEFAULT_MODEL
from attn_inputs.demo import models
from attn_inputs.demo.engine import Engine
from attn_inputs.demo.prompts import PROMPTS
from attn_inputs.integrations.transformers import PackedModel


def available(name):
    try:
        hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"can't download {name}: {error}")
    return name


@pytest.fixture(scope="module")
def smollm2():
    """In float32, with two prompts and the tokens that `generate` gives for them."""
    chat = models.pretrained(available(DEFAULT_MODEL), torch.device("cpu"))
    prompts, answers = [chat.encode(PROMPTS[number]) for number in (0, 1)], []
    for prompt in prompts:
        own = chat.model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
        answers.append(own[0, len(prompt) :].tolist())
    assert "Paris" in chat.decode(answers[0])
    return chat, prompts, answers


def first_layers(model, count):
    draft = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    draft.model.layers = draft.model.layers[:count]
    return draft


def never_right(model):
    draft = first_layers(model, 1)
    draft.lm_head.register_forward_hook(lambda module, arguments, logits: logits * 0)
    return draft


@pytest.mark.parametrize(
    ("make_draft", "least", "most"),
    [
        pytest.param(lambda model: None, 0, 0, id="no draft"),
        pytest.param(lambda model: model, 1, 1, id="always right"),
        pytest.param(never_right, 0, 0, id="never right"),
        pytest.param(lambda model: first_layers(model, 27), 0.1, 0.9, id="in between"),
    ],
)
def test_smollm2_gives_the_tokens_that_generate_gives(smollm2, make_draft, least, most):
    chat, prompts, answers = smollm2
    limits = {"max_batch_size": 2, "max_tokens": 40, "max_seq_len": 48}
    draft = make_draft(chat.model)
    options = {"stop_tokens": chat.stop_tokens, "allow_untested": draft is not None}
    engine = Engine(chat.model, draft, drafts=2, **options, **limits)
    assert engine.scheduler.generate(prompts, 8) == answers
    totals = engine.scheduler.totals
    assert least <= totals.accepted / max(totals.drafted, 1) <= most


def test_smollm2_is_accepted_in_bfloat16(smollm2):
    model = copy.deepcopy(smollm2[0].model).bfloat16()
    assert len(PackedModel(model, max_batch_size=1, max_tokens=8, max_seq_len=8).caches) == 30


def test_a_float8_cache_changes_smollm2s_perplexity_by_under_two_percent(smollm2):
    model, tokenizer = smollm2[0].model, AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    text = Path(__file__).with_name("pages.txt").read_text()
    pages = [torch.tensor(tokenizer.encode(page.strip())) for page in text.split("* * *")]
    limits = {"max_batch_size": 1, "max_tokens": 512, "max_seq_len": 512, "block_size": 512}
    packed = PackedModel(model, **limits, cache_dtype=torch.float8_e4m3fn, allow_untested=True)
    builder = InputsBuilder(packed.config)

    @torch.no_grad()
    def perplexity(logits_of):
        losses = [cross_entropy(logits_of(ids[:-1]), ids[1:], reduction="none") for ids in pages]
        return float(torch.cat(losses).mean().exp())

    own = perplexity(lambda ids: model(ids[None], use_cache=False).logits[0])
    float8 = perplexity(lambda ids: packed(builder.prefill([len(ids)], block_ids=[[1]]), ids))
    print(f"{sum(map(len, pages))} tokens: {own:.3f} on its own, {float8:.3f} with a float8 cache")
    assert 1e-5 < abs(float8 / own - 1) < 0.02


def test_minilm_gives_the_same_embeddings():
    name = available("sentence-transformers/all-MiniLM-L6-v2")
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    padded = tokenizer(list(PROMPTS), padding=True, return_tensors="pt")
    is_real = padded.attention_mask.bool()
    with torch.no_grad():
        expected = (model(**padded).last_hidden_state * is_real[..., None]).sum(1)

    packed = PackedModel(model, max_batch_size=12, max_tokens=512, max_seq_len=512)
    lengths = is_real.sum(1)
    inputs = InputsBuilder(packed.config).prefill(lengths)
    states = packed(inputs, padded.input_ids[is_real])
    sums = torch.zeros_like(expected).index_add_(0, inputs.batch_id_per_token_device, states)
    torch.testing.assert_close(sums / lengths[:, None], expected / lengths[:, None])
