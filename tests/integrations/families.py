"""A tiny model of any type, with random weights. Every window is 8 tokens."""

from dataclasses import fields
from functools import cache

import torch
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForCausalLM

VOCABULARY = 100
ENCODERS = ("bert", "distilbert", "modernbert", "roberta", "xlm-roberta")

# A value, and the names that configs have for it. A config gets those that it knows.
_NAMES = (
    (VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size audio_vocab_size"),
    (VOCABULARY, "pronunciation_vocab_size shape_vocab_size"),
    (128, "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim lru_width"),
    (64, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    (64, "head_dim kv_channels v_head_dim"),
    (32, "intermediate_size moe_intermediate_size shared_expert_intermediate_size hidden_dim"),
    (32, "shared_intermediate_size ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp"),
    (32, "dense_intermediate_size moe_shared_expert_intermediate_size n_inner dff"),
    (32, "ffn_dim decoder_ffn_dim encoder_ffn_dim qk_nope_head_dim qk_rope_head_dim"),
    (16, "q_lora_rank kv_lora_rank laurel_rank hidden_size_per_layer_input"),
    (16, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (8, "sliding_window attention_window_size"),
    (8, "mamba_d_state ssm_state_size mamba_chunk_size chunk_size mamba_n_heads mamba_num_heads"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (4, "linear_num_value_heads"),
    (2, "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers"),
    (2, "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads"),
    (2, "linear_num_key_heads linear_num_heads num_experts_per_tok num_experts_per_token"),
    (2, "moe_k moe_topk bos_token_id cls_token_id decoder_start_token_id"),
    (1, "num_key_value_heads max_window_layers n_group n_groups topk_group first_k_dense_replace"),
    (1, "pad_token_id"),
    (3, "eos_token_id sep_token_id"),
    (0.1, "initializer_range init_std"),  # large enough that attention is far from uniform
    (True, "use_sliding_window is_decoder"),
)
_SIZES = {name: value for value, names in _NAMES for name in names.split()}

_HYBRID = {"layer_types": ["sliding_attention", "full_attention"]}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": _HYBRID["layer_types"] * 2,
}
_GEMMA4 = {**_SHARED_KEYS, "global_head_dim": 512}
_CONVOLVING = {"layer_types": ["conv", "full_attention"]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
# DeepSeek's real sizes, at which its cache is compressed.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}

_CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        **_HYBRID,
        "rope_parameters": dict.fromkeys(_HYBRID["layer_types"], _MROPE),
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 128, "ffn_hidden_size": 128, "moe_num_experts": 4},
    },
    "diffllama": {"num_key_value_heads": 2},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gemma3n_text": {**_SHARED_KEYS, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"attention_multiplier": 0.2},
    "granitemoehybrid": _LINEAR,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _CONVOLVING,
    "lfm2_moe": {**_CONVOLVING, "num_dense_layers": 1},
    "llama4_text": {"layer_types": None},
    "longcat_flash": {"head_dim": 32},
    "modernbert": {"local_attention": 14},
    "modernbert-decoder": {"local_attention": 16},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "moe", "mlp"]},
    "phi4_multimodal": {
        "audio_config": {"num_blocks": 0, "nemo_conv_channels": 8, "hidden_size": 16},
        "vision_config": {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 8},
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "smollm3": _HYBRID,
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
}


def tiny_config(family, **changes):
    return CONFIG_MAPPING[family](**_settings(family) | changes)


def tiny_model(family, **changes):
    """An encoder with no head, unless it is given `is_decoder`, or else a causal language model."""
    torch.manual_seed(0)
    is_encoder = family in ENCODERS and not changes.get("is_decoder")
    auto = AutoModel if is_encoder else AutoModelForCausalLM
    return auto.from_config(tiny_config(family, **changes), attn_implementation="eager").eval()


def _settings(family):
    default = _default(family)
    settings = _known_sizes(default)
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = 2
        settings.pop("head_dim", None)
    if family in ENCODERS:
        settings.pop("is_decoder", None)
    if len(kinds := set(vars(default).get("layer_types") or ())) == 2:
        settings["layer_types"] = sorted(kinds, reverse=True)  # full attention comes last
    for name in default.sub_configs:
        if (part := getattr(default, name)) is not None:
            is_text = name == "text_config"
            settings[name] = _settings(part.model_type) if is_text else _known_sizes(part)
    return settings | _CHANGES.get(family, {})


@cache
def _default(family):
    return CONFIG_MAPPING[family]()


def _known_sizes(config):
    return {field.name: _SIZES[field.name] for field in fields(config) if field.name in _SIZES}
