"""A tiny model of each family, with random weights. Every window is 8 tokens."""

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

VOCABULARY = 100
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,  # large enough that attention is far from uniform
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 64}
_SLIDING = {**_GROUPED, "sliding_window": 8}
_HYBRID = {**_SLIDING, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}

DECODERS = {
    "llama": _GROUPED,
    "mistral": _SLIDING,
    "mixtral": {**_SLIDING, "num_local_experts": 4},
    "qwen2": {**_HYBRID, "use_sliding_window": True},
    "qwen3": {**_HYBRID, "use_sliding_window": True},
    "qwen3_moe": {**_SLIDING, **_EXPERTS, "use_sliding_window": True, "num_experts": 4},
    "gemma": _GROUPED,
    "gemma2": {**_HYBRID, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gemma3_text": _HYBRID,
    "gemma3": {
        "text_config": {**_COMMON, **_HYBRID},
        "vision_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1},
    },
    "deepseek_v3": {"num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "granite": {**_GROUPED, "attention_multiplier": 0.2},
    "olmo2": _GROUPED,
    "phi3": _SLIDING,
    "smollm3": {**_HYBRID, "use_sliding_window": True},
    "starcoder2": _SLIDING,
}
ENCODERS = {
    "bert": {},
    "distilbert": {"hidden_dim": 64},
    "modernbert": {"local_attention": 14, "cls_token_id": 2, "sep_token_id": 3},
    "roberta": {},
    "xlm-roberta": {},
}


def tiny_config(family, **changes):
    return AutoConfig.for_model(
        family, **{**_COMMON, **(DECODERS | ENCODERS).get(family, {}), **changes}
    )


def tiny_model(family, **changes):
    torch.manual_seed(0)
    auto = AutoModel if family in ENCODERS else AutoModelForCausalLM
    return auto.from_config(tiny_config(family, **changes), attn_implementation="eager").eval()
