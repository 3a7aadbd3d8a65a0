"""What a device and a step must provide before a backend may use them."""

from functools import partial
from typing import Any

import torch

from attn_inputs.backends.protocol import UnsupportedError
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.kernels import hardware
from attn_inputs.ops.checks import check_tensors


def check_types(inputs: object, **tensors: object) -> None:
    if not isinstance(inputs, PyAttentionInputs):
        raise TypeError(f"inputs must be a PyAttentionInputs, not {type(inputs).__name__}")
    check_tensors(**tensors)


def given(**optional: Any) -> dict[str, Any]:
    return {name: value for name, value in optional.items() if value is not None}


def check_gpu(backend: str, device: torch.device) -> None:
    found = hardware.describe(device)
    if not found.is_gpu:
        raise UnsupportedError(f"the {backend} backend needs a CUDA device, not {device}")
    if (0, 0) < found.capability < (8, 0):
        name = torch.cuda.get_device_name(device)
        raise UnsupportedError(f"the {backend} backend needs an Ampere GPU or later, not {name}")


def check_step(
    inputs: PyAttentionInputs, queries: int, keys: int, values: int, *, cached: bool
) -> None:
    """Check the token counts of q, k and v against the step."""
    if queries != inputs.total_tokens:
        raise ValueError(f"q has {queries} tokens, but total_tokens is {inputs.total_tokens}")
    if keys != values:
        raise ValueError(f"k has {keys} tokens, but v has {values}")
    if cached:
        if keys != queries:
            raise ValueError(f"k and v must hold the step's {queries} new tokens, not {keys}")
    elif inputs.is_cuda_graph and not inputs.lengths_are_bounds:
        inputs.planned((_check_keys_fit, keys), partial(_check_keys_fit, keys=keys))
    elif keys != inputs.context_total_kv_length:
        raise _missing_keys(keys, inputs.context_total_kv_length)


def _check_keys_fit(inputs: PyAttentionInputs, keys: int) -> None:
    needed = int(inputs.cu_kv_seqlens[-1])
    if needed > keys:
        raise _missing_keys(keys, needed)


def _missing_keys(keys: int, needed: int) -> ValueError:
    return ValueError(
        f"with no cache, k and v must hold all {needed} keys of the step, prefixes included, "
        f"but they hold {keys}"
    )
