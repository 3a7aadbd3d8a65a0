"""The per-step attention metadata of PyTorch LLM serving, as one typed object."""
