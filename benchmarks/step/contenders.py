"""Ways to put a decode step on the device. Each `step` returns the slots first."""

import numpy as np
import torch

from attn_inputs import BatchConfig, CacheGroup, InputsBuilder
from benchmarks.step.workload import BLOCK_SIZE, MAX_TOKENS, Step, Workload


def builder_for(work: Workload, device: str) -> InputsBuilder:
    groups = [CacheGroup(BLOCK_SIZE, work.num_blocks)]
    return InputsBuilder(BatchConfig(work.rows, MAX_TOKENS, work.context, groups, device))


class Ours:
    def __init__(self, work: Workload, device: str) -> None:
        self.builder = builder_for(work, device)

    def step(self, step: Step) -> tuple[torch.Tensor, ...]:
        builder = self.builder
        for request, _, block_ids in step.joins:
            builder.blocks.release(request)
            builder.blocks.assign(request, block_ids)
        if len(step.growing):
            builder.blocks.append(step.growing, step.new_blocks)
        inputs = builder.decode(step.prefix_lengths, step.requests)
        return (
            inputs.slot_mapping_device,
            inputs.position_ids_device,
            inputs.cu_seqlens_device,
            inputs.kv_lengths_device,
            inputs.kv_cache_kernel_block_id_device,
        )


class PinnedPerField:
    """The careful baseline: numpy into one pinned buffer a field, and one copy each.

    It makes only the five fields that attention reads, and checks nothing.
    """

    def __init__(self, work: Workload, device: str) -> None:
        shapes = [(work.rows,), (work.rows,), (work.rows + 1,), (work.rows,), work.blocks.shape]
        dtypes = [torch.int64] * 2 + [torch.int32] * 3
        self.on_device = [
            torch.zeros(shape, dtype=dtype, device=device)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        # Two sets, since two steps may be in flight.
        self.sets = [[self._host_twin(tensor) for tensor in self.on_device] for _ in range(2)]
        self.table = np.zeros_like(work.blocks)
        self.counts = np.zeros(work.rows, np.int32)
        self.ones = np.ones(work.rows, np.int32)

    @staticmethod
    def _host_twin(tensor: torch.Tensor) -> tuple[torch.Tensor, np.ndarray]:
        host = torch.zeros_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        return host, host.numpy()

    def step(self, step: Step) -> tuple[torch.Tensor, ...]:
        for request, _, block_ids in step.joins:
            self.table[request, : len(block_ids)] = block_ids
            self.table[request, len(block_ids) :] = 0
            self.counts[request] = len(block_ids)
        if len(step.growing):
            self.table[step.growing, self.counts[step.growing]] = step.new_blocks
            self.counts[step.growing] += 1
        self.sets.reverse()
        slots, positions, cu_seqlens, kv_lengths, table = (array for _, array in self.sets[0])
        block, offset = np.divmod(step.prefix_lengths, BLOCK_SIZE)
        np.add(self.table[step.requests, block] * np.int64(BLOCK_SIZE), offset, out=slots)
        positions[:] = step.prefix_lengths
        np.cumsum(self.ones, out=cu_seqlens[1:])
        np.add(step.prefix_lengths, 1, out=kv_lengths)
        np.take(self.table, step.requests, axis=0, out=table, mode="clip")
        for target, (host, _) in zip(self.on_device, self.sets[0], strict=True):
            target.copy_(host, non_blocking=True)
        return tuple(self.on_device)


def padded_in_python(rows: list[list[int]], prefixes: list[int], device: str) -> list[torch.Tensor]:
    """What small engines do with ragged block lists."""
    width = max(map(len, rows))
    slots = [
        r[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE
        for r, p in zip(rows, prefixes, strict=True)
    ]
    fields = [
        (slots, torch.int64),
        (prefixes, torch.int64),
        (list(range(len(rows) + 1)), torch.int32),
        ([prefix + 1 for prefix in prefixes], torch.int32),
        ([row + [0] * (width - len(row)) for row in rows], torch.int32),
    ]
    return [
        torch.tensor(values, dtype=dtype, pin_memory=device == "cuda").to(device, non_blocking=True)
        for values, dtype in fields
    ]
