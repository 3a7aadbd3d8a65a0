"""What a `PackedModel` demands of a call's step and tensors."""

import torch
from transformers import PreTrainedConfig

from attn_inputs.backends import UnsupportedError
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.integrations.transformers.support import dynamic_ropes
from attn_inputs.schema.config import BatchConfig


class CallRules:
    def __init__(self, config: PreTrainedConfig, limits: BatchConfig) -> None:
        text_config = config.get_text_config()
        self._dynamic_ropes = ", ".join(dynamic_ropes(text_config))
        self._has_images = text_config is not config
        self._is_gemma = config.model_type.startswith("gemma")
        self._max_seq_len = limits.max_seq_len
        used = sorted({*limits.groups_of("state")}.intersection(limits.layer_to_group or ()))
        self._state_slots = [(number, limits.groups[number].num_blocks) for number in used]

    def check(
        self, inputs: PyAttentionInputs, per_token: dict[str, torch.Tensor], tokens: int
    ) -> None:
        if self._dynamic_ropes and inputs.is_cuda_graph:
            raise UnsupportedError(
                f"dynamic RoPE ({self._dynamic_ropes}) reads positions on the host, so it can't "
                "run under a graph"
            )
        if inputs.max_kv_seqlen > self._max_seq_len:
            raise ValueError(
                f"a row may have {inputs.max_kv_seqlen} tokens, but the model was wrapped with "
                f"max_seq_len={self._max_seq_len}"
            )
        if self._state_slots and not torch.compiler.is_compiling() and inputs.config is not None:
            self._check_states(inputs.config)
        if "attention_mask" in per_token:
            raise ValueError("packed tokens take no attention_mask: leave the padding out")
        for name, tensor in per_token.items():
            if tensor.ndim != 1 or len(tensor) != tokens:
                raise ValueError(
                    f"{name} must be the step's {tokens} tokens in one dimension, but its shape is "
                    f"{tuple(tensor.shape)}"
                )
            if self._has_images and name.endswith("token_type_ids"):
                self._check_all_text(inputs, name, tensor)

    def _check_states(self, config: BatchConfig) -> None:
        """As `Attention` checks its cache: a slot past the end would be a fault on the device."""
        for number, slots in self._state_slots:
            if number not in config.groups_of("state"):
                raise ValueError(
                    f"the model keeps its states in group {number}, which is not a StateGroup in "
                    "the step's config; build steps from the model's config"
                )
            if (addressed := config.groups[number].num_blocks) > slots:
                raise ValueError(
                    f"the model has {slots} state slots, but group {number} addresses {addressed}"
                )

    def _check_all_text(self, inputs: PyAttentionInputs, name: str, types: torch.Tensor) -> None:
        """Gemma's processor gives zeros for plain text. A graph can't look at them."""
        can_look = not inputs.is_cuda_graph and not torch.compiler.is_compiling()
        if not (can_look and self._is_gemma) or types.any():
            raise UnsupportedError(
                f"{name} lets an image's tokens see each other both ways, which is not supported; "
                "leave it out for plain text"
            )
