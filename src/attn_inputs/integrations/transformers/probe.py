"""Learns a model's attention layers by watching one short forward pass."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel
from transformers.utils.generic import ModelOutput

from attn_inputs.backends import UnsupportedError

_IMPLEMENTATION = "attn_inputs_probe"
_TOKENS = 2
# Keywords that reach an attention function but ask nothing of it in evaluation mode.
_IGNORED = {
    *("dropout", "deterministic", "position_ids", "cache_position", "use_cache"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    "logits_to_keep",
}
_FEATURES = {"s_aux": "attention sinks", "attention_mask": "a mask or bias of its own"}


@dataclass(frozen=True)
class LayerCall:
    """How one layer calls attention. `settings` are arguments of `Attention`."""

    module: torch.nn.Module
    settings: dict[str, Any]
    dtype: torch.dtype
    device: torch.device


def probe(model: PreTrainedModel) -> tuple[list[LayerCall], torch.Tensor]:
    """The model's attention calls, in order, and an example of its output for one token."""
    calls: list[LayerCall] = []
    name = type(model).__name__
    model.set_attn_implementation(_IMPLEMENTATION)
    if model.config._attn_implementation == _IMPLEMENTATION:
        input_ids = torch.zeros(1, _TOKENS, dtype=torch.int64, device=model.device)
        with torch.no_grad():
            output = main_output(model(input_ids=input_ids, use_cache=False, attn_inputs=calls))
    if not calls:
        raise UnsupportedError(f"{name} does not call transformers' attention interface")
    if len({call.module for call in calls}) < len(calls):
        raise UnsupportedError(f"{name} shares attention modules between layers")
    if len(devices := {str(model.device), *(str(call.device) for call in calls)}) > 1:
        raise UnsupportedError(f"{name} is spread over several devices: {sorted(devices)}")
    if output is None or output.ndim != 3 or output.shape[1] != _TOKENS:
        raise UnsupportedError(
            f"{name} has a pooling head, which would treat all rows as one; pass its base_model"
        )
    return calls, output[0, 0]


def main_output(output: ModelOutput) -> Any:
    """The logits, or the last hidden state of a model with no head."""
    return output.get("logits", output.get("last_hidden_state"))


def _record(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *,
    attn_inputs: list[LayerCall] | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    name = type(module).__name__
    if attn_inputs is None:
        raise UnsupportedError(f"the model does not pass its keyword arguments on to {name}")
    for keyword, argument in {**others, "attention_mask": attention_mask}.items():
        if argument is not None and keyword not in _IGNORED:
            feature = _FEATURES.get(keyword, f"the attention argument {keyword!r}")
            raise UnsupportedError(f"{name} uses {feature}, which attn_inputs does not support")
    settings = {
        "num_heads": query.shape[1],
        "num_kv_heads": key.shape[1],
        "head_dim": query.shape[3],
        "v_head_dim": value.shape[3],
        "scale": scaling,
        "causal": getattr(module, "is_causal", True) if is_causal is None else is_causal,
        "window": sliding_window,
        "softcap": softcap,
    }
    attn_inputs.append(LayerCall(module, settings, query.dtype, query.device))
    return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(_IMPLEMENTATION, _record)
