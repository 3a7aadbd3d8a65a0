"""One step's plan: FlashInfer's schedule, and where its kernels find each row's keys."""

import math
from enum import Enum, auto
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attn_inputs.backends.flashinfer.kernels import Module, Shape
from attn_inputs.backends.packing import visible_lengths
from attn_inputs.backends.planning import host_lengths
from attn_inputs.container.inputs import PyAttentionInputs


class Keys(Enum):
    """Where the keys are. Outside a cache, each key counts as a page."""

    PAGED = auto()
    GIVEN = auto()  # packed by the caller
    COPIED = auto()  # packed by a `Packer`, so only the visible ones


class Plan:
    """A graph keeps its plan, whose device memory is rewritten before each replay."""

    def __init__(self, module: Module, shape: Shape, keys: Keys, key_limit: int) -> None:
        self._module, self._shape, self._keys, self._key_limit = module, shape, keys, key_limit
        self._layout: object = None

    def __call__(self, inputs: PyAttentionInputs) -> Self:
        is_first = self._layout is None
        if is_first:
            self._make_columns()
        self._fill_columns(*host_lengths(inputs, self._key_limit))
        if is_first:
            self._allocate(inputs.is_cuda_graph)
        # Torch reuses pinned memory only after its own copy from it, below, has run. That copy
        # follows FlashInfer's on the stream, so it guards both.
        staging = torch.empty(sum(self._sizes), dtype=torch.int32, device="cpu", pin_memory=True)
        head, schedule = staging.split_with_sizes(self._sizes)
        head.numpy()[:] = self._uploaded
        self._layout = self._module.plan(
            self._schedule, schedule, self._planned_from, self._settings
        )
        self._head.copy_(head, non_blocking=True)
        return self

    def _fill_columns(self, queries: NDArray[np.int32], lengths: NDArray[np.int32]) -> None:
        cu_seqlens, first_pages, last_lengths, cu_pages, kv_lengths = self._columns
        page_size = self._shape.page_size
        if self._keys is Keys.COPIED:
            lengths = visible_lengths(queries, lengths, self._module.spec.reach)
        if not self._shape.decoding:
            cu_seqlens[:] = queries
        kv_lengths[:-1] = lengths
        np.add.accumulate((lengths + (page_size - 1)) // page_size, out=cu_pages[1:])
        # The kernels take a row's length to be (its pages − 1) × page_size + its last length.
        if self._keys is Keys.PAGED:
            # Letting that go negative makes each full-width row of the table a list of pages.
            last_lengths[:-1] = lengths - (self._key_limit - page_size)
        else:
            first_pages[:], last_lengths[:] = cu_pages, 1

    def _make_columns(self) -> None:
        module, cells = self._module, self._shape.rows + 1
        padded_cells = -(-cells // 4) * 4  # so that each column starts on 16 bytes
        columns = np.zeros((5, padded_cells), np.int32)
        self._columns = tuple(columns[:, :cells])
        self._uploaded = columns[:3].reshape(-1)
        cu_seqlens, first_pages, _, cu_pages, kv_lengths = self._columns
        cu_seqlens[:] = np.arange(cells)
        first_pages[:] = cu_seqlens * (self._key_limit // self._shape.page_size)
        # fa2 plans from the pages that rows really have; fa3 hands the numbers to its kernel.
        planned_from = (cu_seqlens, first_pages if module.hopper else cu_pages, kv_lengths)
        self._planned_from = [torch.from_numpy(column) for column in planned_from]

    @torch.inference_mode(False)  # a later replay may be outside the capture's inference mode
    def _allocate(self, replayed: bool) -> None:
        module, shape = self._module, self._shape
        self._settings = module.settings(shape, replayed)
        self._scratch_bytes, words = module.workspace(shape, self._planned_from, self._settings)
        self._sizes = [self._uploaded.size, words]
        memory = torch.empty(sum(self._sizes), dtype=torch.int32, device=module.spec.device)
        self._head, self._schedule = memory.split_with_sizes(self._sizes)
        self._columns_device = self._head.view(3, -1)[:, : shape.rows + 1].unbind()

    def run(self, q: Tensor, k: Tensor, v: Tensor, pages: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the LSE if the spec has a use for it."""
        spec, decoding = self._module.spec, self._shape.decoding
        # When decoding, padding is rows without keys, for which the kernel writes zeros itself.
        out = (q.new_empty if decoding else q.new_zeros)((*q.shape[:2], spec.v_head_dim))
        lse = None
        if spec.lse or spec.sinks:
            lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
        scratch = q.new_empty(self._scratch_bytes, dtype=torch.uint8)
        cu_seqlens, first_pages, last_lengths = self._columns_device
        self._module.run(
            (scratch, self._schedule, self._layout),
            (q, k, v, cu_seqlens, first_pages, pages, last_lengths),
            *(out, lse),
            causal=spec.causal and not decoding,
        )
        return out, None if lse is None else lse.mul_(math.log(2))
