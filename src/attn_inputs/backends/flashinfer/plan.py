"""One step's plan: FlashInfer's schedule, and where its kernels find each row's keys."""

from enum import Enum, auto
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attn_inputs._core import PyAttentionInputs
from attn_inputs.backends.flashinfer.kernels import Module, Shape
from attn_inputs.backends.packing import host_lengths, visible_lengths


class Keys(Enum):
    """Where the keys are. Outside a cache, each key counts as a page."""

    PAGED = auto()
    GIVEN = auto()  # packed by the caller
    COPIED = auto()  # packed by a `Packer`, so only the visible ones


def last_page_lengths(
    first_pages: NDArray[np.int32], kv_lengths: NDArray[np.int32], page_size: int
) -> NDArray[np.int32]:
    """The kernels take a row's length to be (its pages − 1) × page_size + this.

    Letting it go negative makes each row of the block table, at full width, that row's page list.
    """
    lengths: NDArray[np.int32] = kv_lengths - (first_pages[1:] - first_pages[:-1] - 1) * page_size
    return lengths


class Plan:
    """A graph keeps its plan, whose device memory is rewritten before each replay."""

    def __init__(self, module: Module, shape: Shape, keys: Keys, key_limit: int) -> None:
        self._module, self._shape, self._keys, self._key_limit = module, shape, keys, key_limit
        self._indices: list[Tensor] = []

    def __call__(self, inputs: PyAttentionInputs) -> Self:
        shape, module = self._shape, self._module
        if not self._indices:
            self._allocate()
        queries, lengths = host_lengths(inputs, self._key_limit)
        if self._keys is Keys.COPIED:
            lengths = visible_lengths(queries, lengths, module.spec.window)

        # Torch reuses pinned memory only after its own copy from it, below, has run. That copy
        # follows FlashInfer's on the stream, so it guards both.
        staging = torch.empty(self._memory.shape, dtype=torch.int32, pin_memory=True)
        columns = staging.numpy()[: self._head.shape[0]].reshape(3, -1)[:, : shape.rows + 1]
        cu_seqlens, first_pages, last_lengths = columns
        cu_seqlens[:] = self._counting if shape.decoding else queries
        cu_pages = np.zeros_like(first_pages)
        np.cumsum((lengths + (shape.page_size - 1)) // shape.page_size, out=cu_pages[1:])
        width = self._key_limit // shape.page_size
        first_pages[:] = self._counting * width if self._keys is Keys.PAGED else cu_pages
        last_lengths[:-1] = last_page_lengths(first_pages, lengths, shape.page_size)

        # fa2 plans from the pages that rows really have; fa3 hands the numbers to its kernel.
        arrays = (cu_seqlens, first_pages if module.hopper else cu_pages, lengths)
        head, schedule = staging.split_with_sizes(self._sizes)
        self._layout, self._scratch_bytes = module.plan(
            shape,
            (self._schedule, schedule),
            [torch.from_numpy(a) for a in arrays],
            inputs.is_cuda_graph,
        )
        self._head.copy_(head, non_blocking=True)
        return self

    @torch.inference_mode(False)  # a later replay may be outside the capture's inference mode
    def _allocate(self) -> None:
        rows, device = self._shape.rows, self._module.spec.device
        column = rows // 4 * 4 + 4  # rows + 1 cells, rounded up to 16 bytes
        self._sizes = [3 * column, self._module.schedule_size(self._shape)]
        self._memory = torch.empty(sum(self._sizes), dtype=torch.int32, device=device)
        self._head, self._schedule = self._memory.split_with_sizes(self._sizes)
        self._indices = [self._head[i * column : i * column + rows + 1] for i in range(3)]
        self._counting = np.arange(rows + 1, dtype=np.int32)

    def run(self, q: Tensor, k: Tensor, v: Tensor, pages: Tensor) -> Tensor:
        spec, decoding = self._module.spec, self._shape.decoding
        # When decoding, padding is rows without keys, for which the kernel writes zeros itself.
        out = (q.new_empty if decoding else q.new_zeros)((*q.shape[:2], spec.v_head_dim))
        scratch = q.new_empty(self._scratch_bytes, dtype=torch.uint8)
        cu_seqlens, first_pages, last_lengths = self._indices
        self._module.run(
            (scratch, self._schedule, self._layout),
            (q, k, v, cu_seqlens, first_pages, pages, last_lengths, out),
            causal=spec.causal and not decoding,
        )
        return out
