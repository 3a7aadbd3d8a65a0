"""Operations around attention: cache writes, joining partial results, and MoE routing metadata."""

from attn_inputs.ops.kv_cache import write_kv_cache
from attn_inputs.ops.merge import merge_attention
from attn_inputs.ops.mla_cache import read_mla_cache, write_mla_cache
from attn_inputs.ops.moe_align import moe_align_block_size
from attn_inputs.ops.moe_topk import topk_softmax

__all__ = [
    "merge_attention",
    "moe_align_block_size",
    "read_mla_cache",
    "topk_softmax",
    "write_kv_cache",
    "write_mla_cache",
]
