"""Runs a model on a step's packed tokens, and shows that step to the model's layers."""

import threading
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from attn_inputs.container.inputs import PyAttentionInputs

# Its `inputs` are this thread's step. Many models drop a keyword argument on the way to a layer.
running = threading.local()


def run_packed(
    model: PreTrainedModel,
    inputs: PyAttentionInputs,
    positions: Tensor,
    per_token: dict[str, Tensor],
    padding_id: int | None,
    **arguments: Any,
) -> Tensor:
    """The model takes the step as a batch of one. `padding_id` is `position_padding_id`'s."""
    if padding_id is not None:
        is_padding = per_token["input_ids"] == padding_id
        positions = _around_padding(inputs, positions, is_padding) + padding_id
    batch = {name: x[None] for name, x in {"position_ids": positions, **per_token}.items()}
    outer, running.inputs = getattr(running, "inputs", None), inputs
    try:
        result: Tensor = main_output(model(**batch, **arguments, use_cache=False))
    finally:
        running.inputs = outer
    return result


def main_output(output: ModelOutput) -> Any:
    """The logits, or the last hidden state of a model with no head."""
    return output.get("logits", output.get("last_hidden_state"))


def device_side(inputs: PyAttentionInputs, name: str) -> Tensor:
    tensor: Tensor | None = getattr(inputs, f"{name}_device")
    if tensor is None:
        raise ValueError(f"the inputs lack {name}_device (upload() fills the device sides)")
    return tensor


def _around_padding(inputs: PyAttentionInputs, positions: Tensor, is_padding: Tensor) -> Tensor:
    """RoBERTa's numbering: 0 for a padding token, and from 1 for the others in its row."""
    starts = device_side(inputs, "cu_seqlens")
    tokens = torch.arange(len(positions), dtype=starts.dtype, device=starts.device)
    row_start = starts[torch.searchsorted(starts, tokens, right=True) - 1]
    before = is_padding.cumsum(0) - is_padding.long()
    skipped = before - before[row_start]
    # The clamp is for a bucket's spare tokens, which all have position 0.
    return (positions + 1 - skipped).clamp(min=0).masked_fill(is_padding, 0)
