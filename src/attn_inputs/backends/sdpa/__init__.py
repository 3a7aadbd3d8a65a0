"""The `sdpa` backend: any device, dtype and head size, through `scaled_dot_product_attention`."""

from attn_inputs.backends.sdpa.backend import SdpaBackend

__all__ = ["SdpaBackend"]
