"""Hand-filled containers: their lengths are checked, and what follows from them is filled in."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from attn_inputs._core import PyAttentionInputs
from attn_inputs.backends.protocol import KVCache

_LENGTHS = ("cu_seqlens", "cu_seqlens_device", "kv_lengths", "kv_lengths_device")
_SCALARS = ("batch_size", "total_tokens", "max_seqlen", "max_kv_seqlen")
_PACKED_KEYS = ("cu_kv_seqlens", "cu_kv_seqlens_device", "context_total_kv_length")
# Any of these may hold a prefix, which must then not be taken for 0.
_PREFIX_SIGNS = (
    *("kv_lengths_device", "cu_kv_seqlens_device", "prefix_lengths_device"),
    *("sequence_lengths", "sequence_lengths_device"),
    *("sequence_lengths_plus_1", "sequence_lengths_plus_1_device"),
)


def for_attention(inputs: PyAttentionInputs, cache: KVCache | None) -> PyAttentionInputs:
    """`inputs` with all that a backend reads. Values on the device are left to `validate()`."""
    if cache is None:
        return completed(inputs, *_LENGTHS, *_SCALARS, *_PACKED_KEYS)
    require(inputs, "slot_mapping_device", "kv_cache_kernel_block_id_device")
    inputs = completed(inputs, *_LENGTHS, *_SCALARS, cached=True)
    _check_length(inputs, "slot_mapping_device", "total_tokens")
    _check_length(inputs, "kv_cache_kernel_block_id_device", "batch_size")
    pages, page_size = cache[0].shape[:2]
    width, longest = inputs.kv_cache_kernel_block_id_device.shape[1], int(inputs.kv_lengths.max())
    if longest > width * page_size:
        raise ValueError(
            f"a row has {longest} keys, but kv_cache_kernel_block_id has room for {width} blocks "
            f"of {page_size}"
        )
    _check_below(inputs, "slot_mapping", pages * page_size, "slots")
    _check_below(inputs, "kv_cache_kernel_block_id", pages, "kernel blocks")
    return inputs


def _check_below(inputs: PyAttentionInputs, name: str, limit: int, unit: str) -> None:
    values = getattr(inputs, name)
    if values is not None and (largest := values.numpy().max(initial=0)) >= limit:
        raise ValueError(f"{name} holds {largest}, but the cache has {limit} {unit}")


def completed(inputs: PyAttentionInputs, *names: str, cached: bool = False) -> PyAttentionInputs:
    """`inputs`, or a copy that gains those of `names` that it lacks, from its host lengths."""
    derived = _derived(*row_lengths(inputs, cached=cached))
    if missing := _unset(inputs, names):
        if inputs.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            require(inputs, *missing)  # a graph would freeze what was derived
        inputs = copy.copy(inputs)
    for name in missing:
        bare = name.removesuffix("_device")
        if _unset(inputs, (bare,)):
            value = derived[bare]
            setattr(inputs, bare, value if isinstance(value, int) else torch.from_numpy(value))
        if name != bare:
            inputs.pair(bare).upload()
    for name in names:
        if name.endswith("_device"):
            _check_length(inputs, name, "batch_size")
    for name in names:
        if name in derived:
            _check_value(inputs, name, derived[name])
    return inputs


def row_lengths(
    inputs: PyAttentionInputs, *, cached: bool = False
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row's query tokens and keys, from whichever host fields give them."""
    new = _lengths(inputs, "cu_seqlens", "input_lengths")
    if new is None:
        raise ValueError("the inputs lack cu_seqlens or input_lengths")
    keys = _lengths(inputs, "kv_lengths", "cu_kv_seqlens")
    given = _lengths(inputs, "prefix_lengths") if keys is None else keys
    if given is None:
        if cached or len(_unset(inputs, _PREFIX_SIGNS)) < len(_PREFIX_SIGNS):
            raise ValueError("the inputs lack kv_lengths, cu_kv_seqlens or prefix_lengths")
        return new, new
    if len(given) != len(new):
        raise ValueError(f"the query lengths are for {len(new)} rows, the keys' for {len(given)}")
    keys = new + given if keys is None else keys
    if len(short := np.flatnonzero(keys < new)):
        row = short[0]
        raise ValueError(f"row {row} has {new[row]} query tokens, but only {keys[row]} keys")
    return new, keys


def require(inputs: PyAttentionInputs, *names: str) -> None:
    """Raise unless the container has these tensors, and these scalars above 0."""
    if unset := _unset(inputs, names):
        hint = " (inputs.upload() fills the device sides)" if "_device" in "".join(unset) else ""
        raise ValueError(f"the inputs lack {', '.join(unset)}{hint}")


def _unset(inputs: PyAttentionInputs, names: tuple[str, ...]) -> list[str]:
    values = {name: getattr(inputs, name) for name in names}
    return [name for name, x in values.items() if x is None or (isinstance(x, int) and x == 0)]


def _lengths(inputs: PyAttentionInputs, *names: str) -> NDArray[np.int64] | None:
    """A length for each row, from the first of `names` that is set."""
    for name in names:
        if (tensor := getattr(inputs, name)) is None:
            continue
        values: NDArray[np.int64] = tensor.numpy().astype(np.int64)
        if name.startswith("cu_"):
            lengths = np.diff(values)
            if not len(values) or values[0] or (lengths < 0).any():
                raise ValueError(f"{name} must start at 0 and never fall, not {values}")
            return lengths
        if (values < 0).any():
            raise ValueError(f"{name} must not be negative, but holds {values.min()}")
        return values
    return None


def _derived(new: NDArray[np.int64], keys: NDArray[np.int64]) -> dict[str, Any]:
    return {
        "cu_seqlens": np.append(0, new).cumsum(dtype=np.int32),
        "cu_kv_seqlens": np.append(0, keys).cumsum(dtype=np.int32),
        "kv_lengths": keys.astype(np.int32),
        "batch_size": len(new),
        "total_tokens": int(new.sum()),
        "context_total_kv_length": int(keys.sum()),
        "max_seqlen": int(new.max(initial=0)),
        "max_kv_seqlen": int(keys.max(initial=0)),
    }


def _check_value(inputs: PyAttentionInputs, name: str, expected: Any) -> None:
    found = getattr(inputs, name)
    if isinstance(found, int):
        may_exceed = name.startswith("max_") or inputs.is_s_padded or inputs.is_cuda_graph
        agrees = found == expected or (may_exceed and found > expected)
    else:
        found = found.numpy()
        agrees = np.array_equal(found, expected)
    if not agrees:
        raise ValueError(f"{name} is {found}, but the rows' lengths make it {expected}")


def _check_length(inputs: PyAttentionInputs, name: str, scalar: str) -> None:
    """Kernels index by the scalars."""
    size, length = getattr(inputs, scalar), len(getattr(inputs, name))
    if length != (needed := size + name.startswith("cu_")):
        raise ValueError(f"{name} has length {length}, but {scalar}={size} needs {needed}")
