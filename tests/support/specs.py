import torch

from attn_inputs.backends import AttentionSpec


def spec_of(heads, kv_heads, dim, dtype=torch.float16, page_size=16, **changes):
    """A causal layer's, on the CPU."""
    sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": dim, "v_head_dim": dim}
    mask = {"scale": dim**-0.5, "causal": True, "window": None, "softcap": None}
    fields = {"dtype": dtype, "device": torch.device("cpu"), "page_size": page_size}
    return AttentionSpec(**sizes | mask | fields | changes)
