"""The attention backends. Each is imported on first use, with the library that it wraps."""

from importlib import import_module

from attn_inputs.backends.protocol import AttentionSpec, Backend, KVCache, UnsupportedError

__all__ = ["BACKENDS", "AttentionSpec", "Backend", "KVCache", "UnsupportedError", "load_backend"]

# A backend's name, which is also its module's, and its class.
BACKENDS = {
    "sdpa": "SdpaBackend",
    "triton": "TritonBackend",
    "flashinfer": "FlashInferBackend",
    "varlen": "VarlenBackend",
}


def load_backend(name: str) -> type[Backend]:
    """The class of one of `BACKENDS`. Raises `UnsupportedError` if its library is missing."""
    try:
        module = import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        message = f"the {name} backend needs {error.name}, which is not installed"
        raise UnsupportedError(message) from error
    backend: type[Backend] = getattr(module, BACKENDS[name])
    return backend
