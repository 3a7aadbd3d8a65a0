"""A tiny transformer with random weights. The port leaves it as it is."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import layer_norm

LAYERS, HEADS, HEAD_DIM, VOCABULARY = 2, 4, 16, 50
MAX_BATCH_SIZE, MAX_TOKENS, MAX_SEQ_LEN, BLOCK_SIZE = 4, 32, 32, 4
WIDTH = HEADS * HEAD_DIM

Cache = tuple[Tensor, Tensor]  # keys and values, each blocks × BLOCK_SIZE × heads × HEAD_DIM
Attend = Callable[[Tensor, Tensor, Tensor, Cache], Tensor]


class Model:
    """With several `ranks`, each holds its share of the heads."""

    def __init__(self, device: torch.device | str, rank: int = 0, ranks: int = 1) -> None:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(device) / WIDTH**0.5

        self.device, self.ranks, self.heads = torch.device(device), ranks, HEADS // ranks
        self.embedding, self.positions = random(VOCABULARY, WIDTH), random(MAX_SEQ_LEN, WIDTH)
        self.qkv = random(LAYERS, 3, WIDTH, HEADS, HEAD_DIM).chunk(ranks, dim=3)[rank] * 2
        self.out = random(LAYERS, HEADS, HEAD_DIM, WIDTH).chunk(ranks, dim=1)[rank]
        self.head = random(WIDTH, VOCABULARY)
        self.block_bytes = LAYERS * 2 * BLOCK_SIZE * self.heads * HEAD_DIM * self.head.itemsize
        self.allocate_cache(0)

    def allocate_cache(self, num_blocks: int) -> None:
        self.caches: list[Cache] = []  # frees the old one first
        shape = (LAYERS, 2, num_blocks, BLOCK_SIZE, self.heads, HEAD_DIM)
        self.caches = [(k, v) for k, v in torch.zeros(shape, device=self.device)]

    def __call__(self, input_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The logits of a step's tokens, which lie end to end: tokens × VOCABULARY."""
        hidden = self.embedding[input_ids] + self.positions[positions]
        for qkv, out, cache in zip(self.qkv, self.out, self.caches, strict=True):
            q, k, v = torch.einsum("tw,nwhd->nthd", layer_norm(hidden, [WIDTH]), qkv)
            update = torch.einsum("thd,hdw->tw", attend(q, k, v, cache), out)
            if self.ranks > 1:
                dist.all_reduce(update)
            hidden = hidden + update
        return hidden @ self.head

    def blocks_within(self, budget: int, largest_step: Callable[[], object]) -> int:
        """How many blocks fit in `budget` bytes beside that step's activations."""
        return (budget - peak_bytes(self.device, largest_step)) // self.block_bytes


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """The most GPU memory that `work` takes. torch keeps no such count for the CPU."""
    if device.type != "cuda":
        work()
        return 0
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before
