"""From a layer's `backend` argument to a backend that honours all that a call needs."""

import warnings
from functools import cache
from importlib import import_module

from attn_inputs.backends.protocol import (
    BASIC_FEATURES,
    FEATURES,
    AttentionSpec,
    Backend,
    UnsupportedError,
)

#: A backend's name, which is also its module's, and its class.
BACKENDS = {
    "sdpa": "SdpaBackend",
    "triton": "TritonBackend",
    "flashinfer": "FlashInferBackend",
    "varlen": "VarlenBackend",
}


def load_backend(name: str) -> type[Backend]:
    """The class of one of `BACKENDS`. Raises `UnsupportedError` if its library is missing."""
    try:
        module = import_module(f"{__package__}.{name}")
    except ModuleNotFoundError as error:
        message = f"the {name} backend needs {error.name}, which is not installed"
        raise UnsupportedError(message) from error
    backend: type[Backend] = getattr(module, BACKENDS[name])
    return backend


def make_backend(
    choice: str | type[Backend], spec: AttentionSpec, is_read_only: bool = False
) -> Backend:
    """Raises `UnsupportedError` for a feature that the backend doesn't declare."""
    if choice == "auto":
        if spec.device.type == "cuda":
            try:
                return make_backend("triton", spec, is_read_only)
            except UnsupportedError as refusal:
                _warn_once(f"attention falls back to the slower sdpa backend, since {refusal}")
        choice = "sdpa"
    backend = load_backend(choice) if isinstance(choice, str) else choice
    needed = {*spec.features, *["read_only"] * is_read_only}
    if lacking := needed.difference(getattr(backend, "features", BASIC_FEATURES)):
        name = choice if isinstance(choice, str) else choice.__name__
        words = (f"no {FEATURES[feature]} ({feature!r})" for feature in sorted(lacking))
        raise UnsupportedError(f"the {name} backend declares {' and '.join(words)}")
    return backend(spec)


@cache
def _warn_once(message: str) -> None:
    """Python's own "once" is forgotten whenever a library changes the filters."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)
