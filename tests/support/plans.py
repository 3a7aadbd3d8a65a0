"""What the operations remember of earlier calls, for tests that change how they run."""

from attn_inputs.ops import kv_cache, merge, mla_cache, moe_align, moe_topk

PLANS = (
    *(kv_cache.WRITES, mla_cache.WRITES, mla_cache._READS),
    *(merge.PLANS, moe_align._PLANS, moe_topk._PLANS),
)
