"""Runs an unmodified transformers model on packed tokens and a paged cache."""

from attn_inputs.integrations.transformers.model import PackedModel
from attn_inputs.integrations.transformers.tested import TESTED_MODEL_TYPES

__all__ = ["TESTED_MODEL_TYPES", "PackedModel"]
