"""A scheduler's decisions for a run of decode steps, made ahead so that they aren't timed."""

from typing import NamedTuple

import numpy as np

BLOCK_SIZE = 16
MAX_TOKENS = 8192
LIFETIME = 512  # a request decodes up to this many tokens, and then another takes its place


class Join(NamedTuple):
    request: int
    length: int
    block_ids: np.ndarray


class Step(NamedTuple):
    joins: list[Join]  # each replaces a request that leaves
    growing: np.ndarray  # requests that gain a block
    new_blocks: np.ndarray
    requests: np.ndarray
    prefix_lengths: np.ndarray


class Workload:
    def __init__(self, rows: int, context: int, steps: int, churn: bool = True) -> None:
        """Without `churn`, no request joins or leaves after the first step."""
        self.rows, self.context, self.width = rows, context, context // BLOCK_SIZE
        self.num_blocks = rows * self.width + 1
        rng = np.random.default_rng(rows + context)
        self.blocks = (rng.permutation(rows * self.width) + 1).astype(np.int32).reshape(rows, -1)
        requests = rng.permutation(rows).astype(np.int32)
        lengths = np.full(rows, context, np.int32)
        self.steps = []
        for _ in range(steps):
            joining = np.flatnonzero(lengths == context)
            lengths[joining] = context - rng.integers(LIFETIME // 2, LIFETIME, len(joining))
            if not self.steps:  # stagger the first generation
                lengths[:] = context - rng.integers(1, LIFETIME, rows) - (0 if churn else steps)
            joins = [
                Join(int(r), int(lengths[r]), self.blocks[r, : -(-lengths[r] // BLOCK_SIZE)])
                for r in joining
            ]
            growing = np.flatnonzero(lengths % BLOCK_SIZE == 0).astype(np.int32)
            new_blocks = self.blocks[growing, lengths[growing] // BLOCK_SIZE]
            self.steps.append(Step(joins, growing, new_blocks, requests, lengths[requests]))
            lengths += 1

    def slots(self, step: Step) -> np.ndarray:
        block, offset = np.divmod(step.prefix_lengths, BLOCK_SIZE)
        return self.blocks[step.requests, block].astype(np.int64) * BLOCK_SIZE + offset
