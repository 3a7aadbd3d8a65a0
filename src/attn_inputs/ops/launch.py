"""Launching Triton kernels at a fraction of the usual cost on the host."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

Function = TypeVar("Function", bound=Callable[..., object])


def jit(sizes: Iterable[str] = ()) -> Callable[[Function], Function]:
    """`triton.jit`, typed. The arguments named in `sizes` never cause another compilation."""
    decorator: Callable[[Function], Function] = triton.jit(do_not_specialize=list(sizes))
    return decorator


@jit()
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Call before touching memory. With `OVERLAP`, the kernel was launched ahead of its turn."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@cache
def can_overlap_launches(device: torch.device) -> bool:
    """Whether the device has programmatic dependent launch: NVIDIA's Hopper and later."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device) >= (9, 0)


class Kernel:
    """A kernel bound to a device and to its constants.

    Its parameters are, in order: tensors, strides, sizes and constants, the last being `OVERLAP`.
    Triton inspects every argument of every launch to pick a compiled variant. For aligned tensors,
    whose dtypes must not change between calls, the strides decide that, so it is remembered.
    """

    def __init__(self, function: Any, device: torch.device, **constants: object) -> None:
        overlap = can_overlap_launches(device)
        self._function = function
        self._device_index = device.index if device.type == "cuda" else None
        self._keywords = {**constants, "OVERLAP": overlap}
        self._constants = [self._keywords[n] for n in function.arg_names if n in self._keywords]
        if overlap:
            self._keywords["launch_pdl"] = True
        self._compiled: dict[object, Any] = {}

    def __call__(
        self,
        programs: int,
        tensors: tuple[torch.Tensor, ...],
        strides: tuple[tuple[int, ...], ...],
        *sizes: float,
    ) -> None:
        index = self._device_index
        addresses = [tensor.data_ptr() for tensor in tensors]
        aligned = not math.gcd(*addresses) % 16
        compiled = self._compiled.get(strides) if aligned else None
        if compiled is not None and index == torch._C._cuda_getDevice():
            stream = torch._C._cuda_getCurrentRawStream(index)
            # The three Nones are Triton's launch metadata and its profiling hooks.
            binary = (compiled.function, compiled.packed_metadata, None, None, None)
            arguments = (*addresses, *strides, *sizes, *self._constants)
            compiled.run(programs, 1, 1, stream, *binary, *arguments)
            return
        with torch.cuda.device(-1 if index is None else index):
            compiled = self._function[(programs,)](*tensors, *strides, *sizes, **self._keywords)
        if aligned:
            self._compiled[strides] = compiled
