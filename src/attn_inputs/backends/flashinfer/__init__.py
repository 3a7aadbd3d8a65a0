"""Attention through FlashInfer's kernels, planned once a step from the host sides."""

from attn_inputs.backends.flashinfer.backend import FlashInferBackend

__all__ = ["FlashInferBackend"]
