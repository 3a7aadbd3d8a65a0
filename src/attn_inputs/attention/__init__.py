"""`Attention` and `MLAAttention`: one layer's cache write and attention, through any backend."""

from attn_inputs.attention.layer import Attention
from attn_inputs.attention.mla import MLAAttention

__all__ = ["Attention", "MLAAttention"]
