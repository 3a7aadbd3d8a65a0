"""The engine after the port. docs/porting.md goes through it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from attn_inputs import (
    Attention,
    BatchConfig,
    CacheGroup,
    Extra,
    GraphRunner,
    InputsBuilder,
    PyAttentionInputs,
)
from examples.porting.model import (
    BLOCK_SIZE,
    HEAD_DIM,
    MAX_BATCH_SIZE,
    MAX_SEQ_LEN,
    MAX_TOKENS,
    Cache,
    Model,
)
from examples.porting.scheduler import BlockPool, Request, Scheduler, Step

FIRST_BLOCKS = 1 + MAX_TOKENS // BLOCK_SIZE  # block 0, and those of the largest step


def make_config(device: torch.device) -> BatchConfig:
    return BatchConfig(
        max_batch_size=MAX_BATCH_SIZE,
        max_tokens=MAX_TOKENS,
        max_seq_len=MAX_SEQ_LEN,
        groups=[CacheGroup(block_size=BLOCK_SIZE, num_blocks=FIRST_BLOCKS)],
        device=device,
        extras={"input_ids": Extra("tokens", torch.int64)},
    )


class ReportingPool(BlockPool):
    """Tells the builder of each change, and lends a request an index while it has blocks."""

    def __init__(self, builder: InputsBuilder) -> None:
        super().__init__(range(1, builder.config.groups[0].num_blocks))
        self.builder, self.index_of = builder, {}
        self.free_indices = list(range(builder.config.max_requests))

    def extend(self, request: Request, count: int) -> list[int]:
        if request not in self.index_of:
            self.index_of[request] = self.free_indices.pop()
        new = super().extend(request, count)
        self.builder.blocks.append(self.index_of[request], new)
        return new

    def free(self, request: Request) -> None:
        super().free(request)
        index = self.index_of.pop(request)
        self.builder.blocks.release(index)
        self.free_indices.append(index)


class Engine:
    def __init__(self, model: Model, builder: InputsBuilder, budget: int, eager: bool = False):
        self.model, self.builder = model, builder
        self.attention = Attention(model.heads, model.heads, HEAD_DIM)
        batch_sizes = [] if eager else [1, 2, MAX_BATCH_SIZE]
        self.runner = GraphRunner(builder, self.forward, batch_sizes, outputs="rows")

        model.allocate_cache(FIRST_BLOCKS)
        num_blocks = self.blocks_within(budget)
        builder.set_num_blocks(num_blocks)
        model.allocate_cache(num_blocks)
        self.runner.capture()
        self.pool = ReportingPool(builder)

    def blocks_within(self, budget: int) -> int:
        return self.model.blocks_within(budget, lambda: self.runner.run(self.largest_step()))

    def largest_step(self) -> PyAttentionInputs:
        self.builder.blocks.assign(0, range(1, FIRST_BLOCKS))
        inputs = self.builder.prefill([MAX_TOKENS], request_indices=[0])
        self.builder.blocks.release(0)
        return inputs

    def prepare(self, step: Step) -> PyAttentionInputs:
        indices = [self.pool.index_of[request] for request in step.requests]
        if step.is_prefill:
            extras = {"input_ids": [token for request in step.requests for token in request.tokens]}
            return self.builder.prefill(step.input_lengths, request_indices=indices, extras=extras)
        extras = {"input_ids": [request.tokens[-1] for request in step.requests]}
        return self.builder.decode(step.prefix_lengths, request_indices=indices, extras=extras)

    def forward(self, inputs: PyAttentionInputs) -> Tensor:
        return self.next_tokens(inputs, inputs.extras.input_ids_device)

    def next_tokens(self, inputs: PyAttentionInputs, input_ids: Tensor) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor, cache: Cache) -> Tensor:
            return self.attention(q, k, v, inputs, cache)

        logits = self.model(input_ids, inputs.position_ids_device, attend)
        return logits[inputs.last_token_index_device].argmax(-1)

    def generate(self, prompts: Iterable[Iterable[int]]) -> list[list[int]]:
        scheduler = Scheduler(self.pool, prompts)
        while step := scheduler.schedule():
            scheduler.record(step, self.runner.run(self.prepare(step)).tolist())
        return [request.tokens for request in scheduler.requests]
