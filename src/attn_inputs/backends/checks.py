"""What a step must provide before a backend may read it."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from attn_inputs._core import PyAttentionInputs
from attn_inputs.backends.protocol import UnsupportedError


def check_types(inputs: object, **tensors: object) -> None:
    if not isinstance(inputs, PyAttentionInputs):
        raise TypeError(f"inputs must be a PyAttentionInputs, not {type(inputs).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")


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
    elif inputs.is_cuda_graph:
        inputs.planned((_check_keys_fit, keys), partial(_check_keys_fit, keys=keys))
    elif keys != inputs.context_total_kv_length:
        raise _missing_keys(keys, inputs.context_total_kv_length)


def host_lengths(inputs: PyAttentionInputs, key_limit: int) -> tuple[NDArray[np.int32], ...]:
    """`cu_seqlens` and `kv_lengths`, for a plan that other code will index memory with."""
    cu_seqlens, kv_lengths = inputs.cu_seqlens.numpy(), inputs.kv_lengths.numpy()
    if inputs.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "this backend plans on the host, so a graph can't capture it with hand-filled inputs; "
            "capture with a StaticInputs view"
        )
    queries = cu_seqlens[1:] - cu_seqlens[:-1]
    if cu_seqlens[0] or cu_seqlens[-1] > inputs.total_tokens or (queries < 0).any():
        raise ValueError(f"cu_seqlens must rise from 0 to at most total_tokens, not {cu_seqlens}")
    if len(queries) != len(kv_lengths) or ((kv_lengths < queries) | (kv_lengths > key_limit)).any():
        raise ValueError(
            f"kv_lengths must be between each row's query tokens, {queries}, and the {key_limit} "
            f"keys that it has room for, not {kv_lengths}"
        )
    return np.ascontiguousarray(cu_seqlens), np.ascontiguousarray(kv_lengths)


def _check_keys_fit(inputs: PyAttentionInputs, keys: int) -> None:
    needed = int(inputs.cu_kv_seqlens[-1])
    if needed > keys:
        raise _missing_keys(keys, needed)


def _missing_keys(keys: int, needed: int) -> ValueError:
    return ValueError(
        f"with no cache, k and v must hold all {needed} keys of the step, prefixes included, "
        f"but they hold {keys}"
    )
