"""Real weights, which are downloaded on the first run."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoTokenizer

from attn_inputs import InputsBuilder
from attn_inputs.cli.demo import DEFAULT_MODEL
from attn_inputs.demo import models
from attn_inputs.demo.engine import greedy_scheduler
from attn_inputs.demo.prompts import PROMPTS
from attn_inputs.integrations.transformers import PackedModel


def available(name):
    try:
        hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"can't download {name}: {error}")
    return name


def test_smollm2_gives_the_tokens_that_generate_gives():
    chat = models.pretrained(available(DEFAULT_MODEL), torch.device("cpu"))
    prompts = [chat.encode(prompt) for prompt in PROMPTS[:5]]
    packed = PackedModel(chat.model, max_batch_size=3, max_tokens=64, max_seq_len=64)
    answers = greedy_scheduler(packed, chat.stop_tokens).generate(prompts, 10)
    for prompt, answer in zip(prompts, answers, strict=True):
        own = chat.model.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False)
        assert answer == own[0, len(prompt) :].tolist()
    assert "Paris" in chat.decode(answers[0])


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
