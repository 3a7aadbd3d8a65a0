"""Adapters that run other libraries' models on `PyAttentionInputs`."""
