"""Attention in Triton: the default on CUDA."""

from attn_inputs.backends.triton.backend import TritonBackend

__all__ = ["TritonBackend"]
