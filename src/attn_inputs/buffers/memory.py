"""Allocates a ring, and the memory that must outlive the work in flight on it."""

import os

import torch

from attn_inputs import _core
from attn_inputs.buffers.link import CudaLink
from attn_inputs.buffers.shapes import ALIGNMENT, RingShape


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


class Transport:
    """A staging ring, and an allocator for memory that its uploads touch."""

    def __init__(self, device: torch.device, shape: RingShape) -> None:
        self.device = device
        self._link: CudaLink | None = None
        slots = self.host_zeros(shape.depth * shape.slot_bytes).view(shape.depth, -1)
        staging = self.device_zeros(shape.slot_bytes)
        acknowledged = self.host_zeros(1, item_bytes=8)
        self._link = link = self._connect(slots, staging, acknowledged, shape)
        self.ring = _core._Ring(
            slots,
            staging,
            acknowledged,
            shape.max_copies,
            shape.max_gathers,
            link,
            link.driver if link else None,
        )

    def _connect(
        self,
        slots: torch.Tensor,
        staging: torch.Tensor,
        acknowledged: torch.Tensor,
        shape: RingShape,
    ) -> CudaLink | None:
        return CudaLink(slots, staging, acknowledged, shape) if staging.is_cuda else None

    def device_zeros(self, size: int) -> torch.Tensor:
        return self._zeros(size, self.device, pinned=False)

    def host_zeros(self, items: int, item_bytes: int = 1) -> torch.Tensor:
        memory = self._zeros(items * item_bytes, torch.device("cpu"), self.device.type == "cuda")
        return memory.view({1: torch.uint8, 4: torch.int32, 8: torch.int64}[item_bytes])

    def _zeros(self, size: int, device: torch.device, pinned: bool) -> torch.Tensor:
        with torch.inference_mode(False):
            memory = torch.zeros(
                size + ALIGNMENT, dtype=torch.uint8, device=device, pin_memory=pinned
            )
            if self._link:
                self._link.guard(memory)
            start = -memory.data_ptr() % ALIGNMENT
            return memory[start : start + size]
