"""Allocates a ring, and the memory that must outlive the work in flight on it."""

import os
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from attn_inputs import _native
from attn_inputs.step.link import CudaLink
from attn_inputs.step.shapes import ALIGNMENT, RingShape


def usable_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"the config asks for {device}, but there are {torch.cuda.device_count()} CUDA devices;"
            " use device='cpu'"
        )
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("buffers can't be allocated during a graph capture")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def check_memory(device: torch.device, on_device: int, on_host: int) -> None:
    """Refuse sizes that can't be met, before anything is allocated."""
    host_total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    needs = [("host", on_host + on_device * (device.type == "cpu"), host_total)]
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        needs.insert(0, (str(device), on_device, torch.cuda.mem_get_info(device)[0] + cached))
    for place, needed, there in needs:
        if needed > there:
            raise ValueError(
                f"this config needs {needed / 2**30:,.1f} GiB of {place} memory, but there are only"
                f" {there / 2**30:,.1f} GiB; lower max_batch_size, max_requests, max_tokens or"
                " max_seq_len"
            )


class Resolution(NamedTuple):
    """What the device needs to derive a step's fields from the lengths that it has recorded."""

    fields: dict[str, torch.Tensor]  # each one's column; of a field by group, the first
    reports: torch.Tensor
    faults: torch.Tensor | None  # groups × rows, if the tables are the engine's own
    table_places: torch.Tensor
    cache_groups: int
    slot_stride: int  # items from one group's `slot_mapping` to the next
    state_groups: int
    state_stride: int  # likewise, for each of the two state fields


class Transport:
    """An allocator for memory that uploads touch, and once `connect`ed, a staging ring."""

    ring: _native.Ring

    def __init__(self, device: torch.device, shape: RingShape) -> None:
        self.device, self._shape = device, shape
        self._link = link_to(device)

    def connect(self, resolution: Resolution | None = None) -> None:
        shape = self._shape
        slots = self.zeros([shape.depth, shape.slot_bytes], torch.uint8, on_host=True)
        staging = self.zeros([shape.slot_bytes], torch.uint8)
        acknowledged = self.zeros([1], torch.int64, on_host=True)
        calls = None
        if self._link is not None:
            from attn_inputs.step.kernels import Upload

            upload = Upload(staging.view(torch.int64), acknowledged, shape, resolution)
            calls = self._link.connect(slots.view(torch.int64), upload, resolution is not None)
        self.ring = _native.Ring(
            slots, staging, acknowledged, shape.max_copies, shape.max_gathers, calls
        )

    def guard(self, tensor: torch.Tensor) -> torch.Tensor:
        """Keep the tensor's memory from being reused while an upload may still touch it."""
        if self._link is not None:
            self._link.guard(tensor)
        return tensor

    def host_bytes(self, size: int) -> torch.Tensor:
        return self.zeros([size], torch.uint8, on_host=True)

    def zeros(
        self, shape: Sequence[int], dtype: torch.dtype, *, on_host: bool = False
    ) -> torch.Tensor:
        """On the device, or else pinned for it."""
        size, device = prod(shape) * dtype.itemsize, "cpu" if on_host else self.device
        pinned = on_host and self.device.type == "cuda"
        with torch.inference_mode(False):
            memory = torch.zeros(
                size + ALIGNMENT, dtype=torch.uint8, device=device, pin_memory=pinned
            )
            # Never 0: Triton's interpreter takes two storages with one address for the same.
            start = ALIGNMENT - self.guard(memory).data_ptr() % ALIGNMENT
            return memory[start : start + size].view(dtype).view(shape)


def link_to(device: torch.device) -> CudaLink | None:
    """None where jobs run at once."""
    return CudaLink(device) if device.type == "cuda" else None
