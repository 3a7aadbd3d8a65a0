"""The demo's models, each with its way from text to tokens and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel


@dataclass(frozen=True)
class Chat:
    model: PreTrainedModel
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]
    stop_tokens: frozenset[int] = frozenset()


def pretrained(name: str, device: torch.device) -> Chat:
    """`name` is a Hugging Face model id, or a folder."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=_dtype(device))

    def encode(prompt: str) -> list[int]:
        if tokenizer.chat_template is None:
            return list(tokenizer.encode(prompt))
        messages = [{"role": "user", "content": prompt}]
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids)

    stop = model.generation_config.eos_token_id
    return Chat(
        model.to(device),
        encode,
        lambda tokens: tokenizer.decode(tokens, skip_special_tokens=True),
        frozenset([stop] if isinstance(stop, int) else stop or ()),
    )


def random_weights(device: torch.device) -> Chat:
    """A tiny Llama that reads bytes. Its answers mean nothing, so they are shown as token ids."""
    config = AutoConfig.for_model(
        "llama",
        vocab_size=256,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, dtype=_dtype(device)
        )
    return Chat(
        model.to(device),
        lambda prompt: list(prompt.encode()),
        lambda tokens: " ".join(map(str, tokens)),
    )


def _dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32
