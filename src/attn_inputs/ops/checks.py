"""Argument checks for the operations and `Attention`. They read metadata only, and never sync."""

import torch
from torch import Tensor


def check_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")


def check_same_device(**tensors: Tensor) -> None:
    check_tensors(**tensors)
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor.device != first.device:
            raise ValueError(
                f"{name} is on {tensor.device}, but {first_name} is on {first.device}; "
                "all tensors must be on one device"
            )


def check_dtype(name: str, tensor: Tensor, *allowed: torch.dtype) -> None:
    if tensor.dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, *allowed: tuple[int | str, ...]) -> None:
    """A string in a shape names a dimension of any size."""
    if not any(_has_shape(tensor, shape) for shape in allowed):
        shapes = " or ".join(map(_spell, allowed))
        raise ValueError(f"{name} must have shape {shapes}, not {_spell(tensor.shape)}")


def check_output(
    name: str, tensor: Tensor, shape: tuple[int | str, ...], *dtypes: torch.dtype
) -> None:
    check_dtype(name, tensor, *dtypes)
    check_shape(name, tensor, shape)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, but has strides {tensor.stride()}")


def check_kv_scales(kv_scales: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    check_same_device(k_cache=k_cache, kv_scales=kv_scales)
    check_output("kv_scales", kv_scales, (2,), torch.float32)
    for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
        check_dtype(f"with kv_scales, {name}", cache, torch.float8_e4m3fn)


def _has_shape(tensor: Tensor, shape: tuple[int | str, ...]) -> bool:
    return tensor.ndim == len(shape) and all(
        isinstance(wanted, str) or wanted == size
        for wanted, size in zip(shape, tensor.shape, strict=True)
    )


def _spell(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"
