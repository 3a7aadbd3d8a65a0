"""The ported engine, running ahead: it enqueues each step before it reads the last one's tokens."""

from collections.abc import Iterable

import torch
from torch import Tensor

from attn_inputs import HostDeviceTensor, InputsBuilder, PyAttentionInputs
from examples.porting import after
from examples.porting.model import Model
from examples.porting.scheduler import Scheduler, Step


class Engine(after.Engine):
    def __init__(self, model: Model, builder: InputsBuilder, budget: int, eager: bool = False):
        self.last_token = builder.request_state(torch.int64)
        super().__init__(model, builder, budget, eager)

    def prepare(self, step: Step) -> PyAttentionInputs:
        if step.is_prefill:
            return super().prepare(step)
        indices = [self.pool.index_of[request] for request in step.requests]
        return self.builder.decode(step.prefix_lengths, request_indices=indices)

    def forward(self, inputs: PyAttentionInputs) -> Tensor:
        indices = inputs.request_indices_device
        ids = inputs.extras.input_ids_device if inputs.is_prefill else self.last_token[indices]
        self.last_token[indices] = tokens = self.next_tokens(inputs, ids)
        return tokens

    def generate(self, prompts: Iterable[Iterable[int]]) -> list[list[int]]:
        scheduler, unread = Scheduler(self.pool, prompts), None
        while step := scheduler.schedule():
            tokens = HostDeviceTensor(device=self.runner.run(self.prepare(step)))
            tokens.download(wait=False)
            if unread:
                scheduler.record(unread[0], unread[1].host.tolist())
            unread = step, tokens
        return [request.tokens for request in scheduler.requests]
