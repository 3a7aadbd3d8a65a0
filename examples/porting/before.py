"""The engine before the port: it makes its own metadata, graphs and attention calls."""

import gc
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from examples.porting.model import BLOCK_SIZE, MAX_BATCH_SIZE, MAX_SEQ_LEN, MAX_TOKENS, Cache, Model
from examples.porting.scheduler import BlockPool, Request, Scheduler, Step

TABLE_WIDTH = MAX_SEQ_LEN // BLOCK_SIZE


class Batch(NamedTuple):
    input_ids: Tensor
    positions: Tensor
    slots: Tensor
    ends: Tensor  # of each row's tokens in the step
    lengths: Tensor  # of each row's keys
    table: Tensor


PADDING = Batch(input_ids=0, positions=0, slots=-1, ends=1, lengths=1, table=0)


class Engine:
    def __init__(self, model: Model, budget: int, eager: bool = False) -> None:
        self.model, self.graphs = model, {}
        model.allocate_cache(1)
        nowhere = Request([0] * MAX_TOKENS, blocks=[-1] * TABLE_WIDTH)
        largest = Step(True, [nowhere], [0], [MAX_TOKENS])
        num_blocks = model.blocks_within(budget, lambda: self.run(largest))
        model.allocate_cache(num_blocks)
        self.pool = BlockPool(range(num_blocks - 1))  # padding writes to slot −1, in the last block
        if not eager:
            self.capture()

    def prepare(self, step: Step) -> Batch:
        batch = Batch([], [], [], list(accumulate(step.input_lengths)), [], [])
        for request, start, count in zip(*step[1:], strict=True):
            positions = range(start, start + count)
            batch.input_ids.extend(request.tokens[start : start + count])
            batch.positions.extend(positions)
            for block, offset in (divmod(position, BLOCK_SIZE) for position in positions):
                batch.slots.append(request.blocks[block] * BLOCK_SIZE + offset)
            batch.lengths.append(start + count)
            batch.table.append(request.blocks + [0] * (TABLE_WIDTH - len(request.blocks)))
        device = self.model.device
        tensors = (torch.tensor(values, pin_memory=device.type == "cuda") for values in batch)
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in tensors))

    def forward(self, batch: Batch, is_prefill: bool) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor, cache: Cache) -> Tensor:
            for pages, new in zip(cache, (k, v), strict=True):
                pages.flatten(0, 1)[batch.slots] = new
            if is_prefill:
                row = torch.searchsorted(batch.ends, torch.arange(len(q), device=q.device) + 1)
                mask = (row[:, None] == row).tril()
                q, k, v = q[None], k[None], v[None]
            else:
                seen = torch.arange(MAX_SEQ_LEN, device=q.device) < batch.lengths[:, None]
                q, mask = q[:, None], seen[:, None, None]
                k, v = (pages[batch.table].flatten(1, 2) for pages in cache)
            output = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask)
            return output.transpose(1, 2).flatten(0, 1)

        logits = self.model(batch.input_ids, batch.positions, attend)
        return logits[batch.ends - 1].argmax(-1)

    def capture(self) -> None:
        gc.collect()  # collecting some dead graph during a capture would abort it
        pool = torch.cuda.graph_pool_handle()
        for rows in (MAX_BATCH_SIZE, 2, 1):
            fixed = Batch(*(torch.full([rows], x, device=self.model.device) for x in PADDING))
            fixed = fixed._replace(table=fixed.table[:, None].repeat(1, TABLE_WIDTH))
            self.forward(fixed, is_prefill=False)  # a warm-up
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool):
                tokens = self.forward(fixed, is_prefill=False)
            self.graphs[rows] = graph, fixed, tokens

    def run(self, step: Step) -> Tensor:
        batch, rows = self.prepare(step), len(step.requests)
        if step.is_prefill or not self.graphs:
            return self.forward(batch, step.is_prefill)
        graph, fixed, tokens = self.graphs[min(size for size in self.graphs if size >= rows)]
        for target, values, padding in zip(fixed, batch, PADDING, strict=True):
            target[:rows].copy_(values)
            target[rows:].fill_(padding)
        graph.replay()
        return tokens[:rows]

    def generate(self, prompts: Iterable[Iterable[int]]) -> list[list[int]]:
        scheduler = Scheduler(self.pool, prompts)
        while step := scheduler.schedule():
            scheduler.record(step, self.run(step).tolist())
        return [request.tokens for request in scheduler.requests]
