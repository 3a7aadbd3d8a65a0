"""The ported engine with its heads split over ranks. Each rank calls `generate`."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from attn_inputs import PyAttentionInputs
from attn_inputs.distributed import MirroredBuilder
from examples.porting import ahead
from examples.porting.after import make_config
from examples.porting.model import Model


class Engine(ahead.Engine):
    def largest_step(self) -> PyAttentionInputs:
        return super().largest_step() if self.builder.is_leader else self.builder.receive()

    def blocks_within(self, budget: int) -> int:
        count = torch.tensor(super().blocks_within(budget), device=self.model.device)
        dist.all_reduce(count, dist.ReduceOp.MIN)
        return int(count)


def generate(
    prompts: Iterable[Iterable[int]], device: str, budget: int, eager: bool = False
) -> list[list[int]] | None:
    """The answers on rank 0, and None on the others."""
    model = Model(device, dist.get_rank(), dist.get_world_size())
    with MirroredBuilder(make_config(model.device)) as builder:
        engine, answers = Engine(model, builder, budget, eager), None
        if builder.is_leader:
            answers = engine.generate(prompts)
        else:
            for inputs in builder:  # until the leader leaves the `with`
                engine.runner.run(inputs)
    engine.runner.reset()  # NCCL can't shut down while a graph holds its collectives
    return answers
