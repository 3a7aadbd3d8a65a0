"""What the attention benchmarks run on: a ragged batch in a scattered cache, and FlashInfer's
wrappers set up for it as its documentation shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle

import flashinfer
import numpy as np
import torch

from attn_inputs import (
    Attention,
    BatchConfig,
    CacheGroup,
    InputsBuilder,
    PyAttentionInputs,
    StaticInputs,
)
from attn_inputs.backends import KVCache
from benchmarks.timing import replay_us

PAGE = 16
MAX_SEQ_LEN = 65536  # what a graph must allow for, whatever the rows really hold
COLD_BYTES = 1 << 29  # layers cycle through at least this much cache, so that L2 is no help
LARGE_DECODE_BYTES = 1 << 28

Kernel = Callable[[KVCache], torch.Tensor]


@dataclass(frozen=True)
class Heads:
    name: str
    queries: int
    keys: int
    dim: int
    v_dim: int
    dtype: torch.dtype

    def attention(self, backend: str) -> Attention:
        return Attention(self.queries, self.keys, self.dim, v_head_dim=self.v_dim, backend=backend)


LLAMA_8B = Heads("32/8 × 128", 32, 8, 128, 128, torch.bfloat16)
LLAMA_1B = Heads("32/8 × 64", 32, 8, 64, 64, torch.float16)
SMOLLM = Heads("9/3 × 64", 9, 3, 64, 64, torch.float16)
GEMMA = Heads("16/8 × 256", 16, 8, 256, 256, torch.float16)
MLA = Heads("16/16 × 192/128", 16, 16, 192, 128, torch.bfloat16)


def ragged(rows: int, longest: int) -> list[int]:
    """The first row is the longest, and the others are between half and all of it."""
    return [longest, *np.random.default_rng(rows).integers(longest // 2, longest, rows - 1)]


class Workload:
    def __init__(
        self, heads: Heads, input_lengths: Sequence[int], kv_lengths: Sequence[int]
    ) -> None:
        self.heads, self.rows, self.tokens = heads, len(kv_lengths), int(sum(input_lengths))
        self.input_lengths = np.array(input_lengths, np.int32)
        self.kv_lengths = np.array(kv_lengths, np.int32)
        self.prefix_lengths = self.kv_lengths - self.input_lengths
        self.requests = np.arange(self.rows)
        page_ends = np.cumsum(-(-self.kv_lengths // PAGE))
        pages = np.random.default_rng(0).permutation(page_ends[-1]) + 1
        self.pages_device = torch.tensor(pages, dtype=torch.int32, device="cuda")
        self.config = BatchConfig(
            max_batch_size=self.rows,
            max_tokens=self.tokens,
            max_seq_len=MAX_SEQ_LEN,
            groups=[CacheGroup(block_size=PAGE, num_blocks=len(pages) + 1)],
        )
        self.builder = InputsBuilder(self.config)
        for row, blocks in enumerate(np.split(pages, page_ends[:-1])):
            self.builder.blocks.assign(row, blocks)

        self.q = self._random(self.tokens, heads.queries, heads.dim)
        self.k, self.v = self._keys_and_values(self.tokens)
        token_bytes = heads.keys * (heads.dim + heads.v_dim) * heads.dtype.itemsize
        self.kv_bytes = int(self.kv_lengths.sum()) * token_bytes
        layers = min(32, -(-COLD_BYTES // self.kv_bytes))
        self.caches = [self._keys_and_values(len(pages) + 1, PAGE) for _ in range(layers)]
        self.next_cache = cycle(self.caches).__next__

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.heads.dtype, device="cuda")

    def _keys_and_values(self, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
        heads = self.heads
        return tuple(self._random(*shape, heads.keys, dim) for dim in (heads.dim, heads.v_dim))

    def fp8_caches(self) -> list[KVCache]:
        """Twice as many, so that L2 is no more help. The scales are 1."""
        return [tuple(x.to(torch.float8_e4m3fn) for x in cache) for cache in self.caches * 2]

    def graph_view(self, phase: str) -> PyAttentionInputs:
        """The step as a graph has it, knowing only that no row is longer than `MAX_SEQ_LEN`."""
        static = StaticInputs(self.config)
        lengths = [self.input_lengths, self.prefix_lengths][phase == "decode" :]
        static.copy_from(getattr(self.builder, phase)(*lengths, request_indices=self.requests))
        return static.view(self.rows, self.tokens, phase, int(self.input_lengths.max()))

    def triton_kernel(self, phase: str, **options: object) -> Kernel:
        """A read-only call, so the cache write is not timed."""
        attention, view = self.heads.attention("triton"), self.graph_view(phase)
        return lambda cache: attention(self.q, None, None, view, cache, **options)

    def page_arguments(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """FlashInfer's three arrays, each on its sync-free side. Packing the pages is not timed."""
        last_page_len = torch.from_numpy((self.kv_lengths - 1) % PAGE + 1).pin_memory()
        return running_sum(-(-self.kv_lengths // PAGE)), self.pages_device, last_page_len

    def head_arguments(self) -> dict[str, object]:
        heads = self.heads
        return {
            "num_qo_heads": heads.queries,
            "num_kv_heads": heads.keys,
            "q_data_type": heads.dtype,
        }


def running_sum(lengths: np.ndarray) -> torch.Tensor:
    sums = torch.zeros(len(lengths) + 1, dtype=torch.int32, pin_memory=True)
    np.cumsum(lengths, out=sums.numpy()[1:])
    return sums


@cache
def workspace() -> torch.Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


class FlashInferDecode:
    """A decode wrapper in graph mode, with the buffers that it is captured on."""

    def __init__(
        self, work: Workload, tensor_cores: bool, cache_dtype: torch.dtype | None = None
    ) -> None:
        self._work, self._cache_dtype = work, cache_dtype or work.heads.dtype
        self.indptr, self.indices, self.last_page_len = (t.cuda() for t in work.page_arguments())
        self.wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(
            workspace(),
            *(self.indptr, self.indices, self.last_page_len),
            use_tensor_cores=tensor_cores,
        )
        self.plan()

    def plan(self) -> None:
        work = self._work
        self.wrapper.plan(
            *work.page_arguments(),
            head_dim=work.heads.dim,
            page_size=PAGE,
            kv_data_type=self._cache_dtype,
            **work.head_arguments(),
        )


def kernel_us(kernel: Callable[..., object], caches: Sequence[object]) -> float:
    next_cache = cycle(caches).__next__
    return replay_us(lambda: kernel(next_cache()), max(len(caches), 4), 5)


def assert_same(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float = 0.01) -> None:
    error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
    if not error < tolerance:
        raise AssertionError(f"the contenders' outputs differ by {error:.1%}")
