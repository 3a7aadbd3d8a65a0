"""The attention backends. Each is imported on first use, with the library that it wraps."""

from attn_inputs.backends.choice import BACKENDS, load_backend
from attn_inputs.backends.protocol import (
    BASIC_FEATURES,
    FEATURES,
    AttentionSpec,
    Backend,
    KVCache,
    UnsupportedError,
)

__all__ = [
    "BACKENDS",
    "BASIC_FEATURES",
    "FEATURES",
    "AttentionSpec",
    "Backend",
    "KVCache",
    "UnsupportedError",
    "load_backend",
]
