"""The `sdpa` backend on 64 ragged prompts, beside one mask over the whole batch.

Both sides build their masks anew, then run one layer. Ours also builds the step.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from itertools import accumulate
from random import Random

import torch

from attn_inputs import Attention, BatchConfig, InputsBuilder
from benchmarks.timing import print_table, synchronize, verdict

PROMPTS, HEADS, HEAD_DIM = 64, 12, 64
TARGET = 2
LENGTHS = {"cpu": [(2, 12), (8, 64), (16, 256)], "cuda": [(2, 12), (8, 64), (16, 256), (64, 1024)]}


def one_mask(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    mask = torch.zeros(len(q), len(q), dtype=torch.bool, device=q.device)
    for end, length in zip(accumulate(lengths), lengths, strict=True):
        block = torch.ones(length, length, dtype=torch.bool, device=q.device).tril_()
        mask[end - length : end, end - length : end] = block
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1)


def milliseconds(call: Callable[[], object], repeats: int) -> float:
    """From the call until the device has finished."""
    samples = []
    for _ in range(repeats):
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        samples.append((time.perf_counter() - start) * 1000)
    return statistics.median(samples)


def measure(device: str, shortest: int, longest: int) -> list[object]:
    rng = Random(longest)
    lengths = [rng.randint(shortest, longest) for _ in range(PROMPTS)]
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    q, k, v = torch.randn(3, sum(lengths), HEADS, HEAD_DIM, dtype=dtype, device=device)
    builder = InputsBuilder(
        BatchConfig(max_batch_size=PROMPTS, max_tokens=len(q), max_seq_len=longest, device=device)
    )
    attention = Attention(HEADS, HEADS, HEAD_DIM, backend="sdpa")
    calls = (
        lambda: one_mask(q, k, v, lengths),
        lambda: attention(q, k, v, builder.prefill(lengths)),
    )
    torch.testing.assert_close(*(call() for call in calls), atol=0.03, rtol=0.03)
    theirs, ours = (milliseconds(call, 30 if device == "cuda" else 5) for call in calls)
    speedup = theirs / ours
    met = verdict(speedup >= TARGET)
    return [device, f"{shortest}–{longest}", len(q), theirs, ours, speedup, met]


def rows() -> Iterator[list[object]]:
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        for shortest, longest in LENGTHS[device]:
            yield measure(device, shortest, longest)


if __name__ == "__main__":
    header = ["Device", "Lengths", "Tokens", "One mask", "Ours", "Speed-up", f"≥ {TARGET}×"]
    print_table("sdpa on 64 ragged prompts, ms", header, rows())
