"""What a model's config says about running it on packed tokens, which short rows wouldn't show."""

from transformers import PreTrainedConfig, PreTrainedModel

from attn_inputs.backends import UnsupportedError
from attn_inputs.integrations.transformers.recurrent import is_mixer

# A config attribute, and the feature that it turns on.
_REFUSED_SETTINGS = {
    "is_encoder_decoder": "cross-attention",
    "add_cross_attention": "cross-attention",
    "alibi": "ALiBi",
    "attention_chunk_size": "chunked attention",
    "attn_temperature_tuning": "temperature tuning by a token's place in the batch",
}
_LAYER_TYPES = {"full_attention", "sliding_attention", "mlp", "moe"}
_RECURRENT_LAYER_TYPES = {"conv", "linear_attention", "hybrid"}


def check_config(model: PreTrainedModel, max_seq_len: int) -> None:
    config, padding_id = model.config.get_text_config(), position_padding_id(model)
    for setting, feature in _REFUSED_SETTINGS.items():
        if getattr(config, setting, None):
            raise UnsupportedError(f"{config.model_type} uses {feature}, which is not supported")
    known = _LAYER_TYPES | (
        _RECURRENT_LAYER_TYPES if any(map(is_mixer, model.modules())) else set()
    )
    if others := set(getattr(config, "layer_types", None) or ()) - known:
        raise UnsupportedError(
            f"{config.model_type} has {', '.join(sorted(others))} layers, which are not supported"
        )
    for rope_type, limit in dynamic_ropes(config).items():
        if max_seq_len > limit:
            raise UnsupportedError(
                f"dynamic RoPE ({rope_type}) rescales every row once any passes {limit} tokens, "
                f"so max_seq_len can be at most that, not {max_seq_len}"
            )
    learned = getattr(config, "max_position_embeddings", None) or 0
    if learned > 0 and not getattr(config, "rope_parameters", None):
        limit = learned if padding_id is None else learned - padding_id - 1
        if max_seq_len > limit:
            raise ValueError(f"max_seq_len is {max_seq_len}, but the model has {limit} positions")


def dynamic_ropes(config: PreTrainedConfig) -> dict[str, int]:
    """The RoPE types that branch on a step's largest position, and the length where they switch."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [parameters] if "rope_type" in parameters else parameters.values()
    limits = {}
    for rope in filter(None, by_layer_type):
        if "dynamic" in rope["rope_type"]:
            limits[rope["rope_type"]] = config.max_position_embeddings
        elif rope["rope_type"] == "longrope":
            limits["longrope"] = rope["original_max_position_embeddings"]
    return limits


def position_padding_id(model: PreTrainedModel) -> int | None:
    """The padding token's id, if the model numbers its positions from it, as RoBERTa does."""
    numbers_them = (hasattr(each, "create_position_ids_from_input_ids") for each in model.modules())
    return model.config.get_text_config().pad_token_id if any(numbers_them) else None
