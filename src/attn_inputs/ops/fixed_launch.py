"""A Triton launch for one layout of arguments, in which only the addresses change."""

from typing import Any

import torch
import triton
from torch import Tensor

from attn_inputs.ops.launch import can_overlap_launches


class FixedLaunch:
    """A kernel whose parameters are the call's tensors, then `scalars`, then `OVERLAP`.

    Every call must pass tensors of the first call's dtypes, device and 16-byte alignment, since
    Triton specialises on those.
    """

    def __init__(self, kernel: Any, programs: int, *scalars: object, num_warps: int) -> None:
        self._kernel = kernel
        self._programs = programs
        self._scalars = scalars
        self._num_warps = num_warps
        self._device: int | None = None  # set once there is a binary to launch

    def __call__(self, *tensors: Tensor) -> None:
        if self._device is None or self._device != torch._C._cuda_getDevice():
            self._launch_through_triton(tensors)
            return
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        addresses = map(Tensor.data_ptr, tensors)
        self._run(self._programs, 1, 1, stream, *self._binary, *addresses, *self._trailing)

    def _launch_through_triton(self, tensors: tuple[Tensor, ...]) -> None:
        overlap = can_overlap_launches(tensors[0].device)
        options = {"num_warps": self._num_warps} | ({"launch_pdl": True} if overlap else {})
        self._trailing = (*self._scalars, overlap)
        with torch.cuda.device(tensors[0].get_device()):
            compiled = self._kernel[(self._programs,)](*tensors, *self._trailing, **options)
        if not triton.knobs.runtime.interpret:
            self._run = compiled.run
            # The last three are Triton's launch metadata and its two profiling hooks.
            self._binary = (compiled.function, compiled.packed_metadata, None, None, None)
            self._device = tensors[0].get_device()
