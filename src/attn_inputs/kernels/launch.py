"""Launching Triton kernels at a fraction of the usual cost on the host.

    kernel = Kernel(function, device, BLOCK=64, num_warps=2)  # once
    launch = kernel.bind(programs, x.stride(), rows)          # for each shape
    launch(x, out)                                            # for each call

Triton inspects every argument of every launch to pick a binary. Here it picks once, and later
launches pass that binary the tensors' addresses.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from math import gcd
from typing import Any, TypeVar, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attn_inputs.kernels import compat, hardware
from attn_inputs.kernels.dtypes import float8_as_bytes

Function = TypeVar("Function", bound=Callable[..., object])


def jit(sizes: Iterable[str] = ()) -> Callable[[Function], Function]:
    """`triton.jit`, typed. The arguments named in `sizes` never cause another compilation."""
    names = list(sizes)

    def decorate(function: Function) -> Function:
        kernel = triton.jit(function, do_not_specialize=names)
        kernel.sizes = names
        return cast(Function, kernel)

    return decorate


@jit()
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Call before touching memory. With `OVERLAP`, the kernel was launched ahead of its turn."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


class Kernel:
    """A `jit` function with its device, its last parameters and Triton's options.

    Its parameters are tensors, then scalars, then those named in `keywords`. `OVERLAP` and
    `HAS_FLOAT8` are filled in. A tensor's dtype must be the same in every launch, and float8
    arrives as uint8.
    """

    def __init__(self, function: Any, device: torch.device, **keywords: object) -> None:
        names = function.arg_names
        if "OVERLAP" in names:
            keywords["OVERLAP"] = hardware.describe(device).overlaps_launches
            if keywords["OVERLAP"]:
                keywords["launch_pdl"] = True
        if "HAS_FLOAT8" in names:
            keywords["HAS_FLOAT8"] = hardware.describe(device).has_float8
        given = [name for name in names if name not in keywords]
        if given != names[: len(given)]:
            raise TypeError(f"{function.__name__}'s constants must be its last parameters")
        self.function = function
        self.device_index = -1 if device.index is None else device.index
        self.keywords = {"enable_fp_fusion": True, **keywords}  # Triton 3.10 turns that off
        self.constants = tuple(keywords[name] for name in names[len(given) :])
        self._is_size = [name in function.sizes for name in given]
        self._binaries: dict[Hashable, dict[Hashable, compat.Binary]] = {}

    def bind(self, programs: int, *scalars: Any) -> "Launch":
        is_size = self._is_size[len(self._is_size) - len(scalars) :]
        # Of a size, Triton only asks whether it needs 64 bits.
        key = tuple(
            [x >> 31 if size and x else x for x, size in zip(scalars, is_size, strict=True)]
        )
        return Launch(self, programs, scalars, self._binaries.setdefault(key, {}))


class Launch:
    """A kernel with its grid and scalars, called with its tensors."""

    def __init__(
        self,
        kernel: Kernel,
        programs: int,
        scalars: tuple[object, ...],
        binaries: dict[Hashable, compat.Binary],  # by alignment
    ) -> None:
        self._kernel, self._programs, self._scalars = kernel, programs, scalars
        self._binaries = binaries
        self._trailing = (*scalars, *kernel.constants)
        self._index = kernel.device_index
        self._aligned: dict[int, tuple[Callable[..., None], bool]] = {}  # by stream

    def __call__(self, *tensors: Tensor) -> None:
        # Looked up at each call: a runner's capture hooks it, to see what its graph will use.
        addresses: list[Any] = [*map(Tensor.data_ptr, tensors)]
        if self._binaries and self._index == compat.current_device():
            stream = compat.raw_stream(self._index)
            direct = self._aligned.get(stream) if gcd(16, *addresses) == 16 else None
            if direct := direct or self._direct(stream, _alignment(addresses)):
                run, takes_tuple = direct
                addresses += self._trailing
                return run(tuple(addresses)) if takes_tuple else run(*addresses)
        self._through_triton(tensors, warmup=False)

    def _direct(self, stream: int, alignment: Hashable) -> tuple[Callable[..., None], bool] | None:
        binary = self._binaries.get(alignment)
        if binary is None:
            return None
        direct = (
            partial(binary.run, self._programs, 1, 1, stream, *binary.handles),
            binary.takes_tuple,
        )
        if alignment is None:
            self._aligned[stream] = direct
        return direct

    def compile(self, *tensors: Tensor) -> None:
        """Compile and load what a call with tensors like these will need, and launch nothing."""
        self._through_triton(tensors, warmup=True)

    def _through_triton(self, tensors: tuple[Tensor, ...], warmup: bool) -> None:
        kernel, grid = self._kernel, (self._programs,)
        arguments = (*map(float8_as_bytes, tensors), *self._scalars)
        with torch.cuda.device(self._index):
            compiled = kernel.function.run(*arguments, grid=grid, warmup=warmup, **kernel.keywords)
            if compiled is not None:  # the interpreter has no binary
                alignment = _alignment([*map(Tensor.data_ptr, tensors)])
                self._binaries.setdefault(alignment, compat.load_binary(compiled))


def _alignment(addresses: list[int]) -> Hashable:
    """Triton compiles for whether each tensor starts on 16 bytes. None says that all do."""
    return None if gcd(16, *addresses) == 16 else tuple(x % 16 == 0 for x in addresses)
