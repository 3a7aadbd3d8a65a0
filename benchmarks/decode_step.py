"""A decode step's whole preparation, beside vLLM V2 and a careful baseline.

Timed from numpy arrays: the block updates of requests that join, leave and grow, `decode`, and
reading the five device fields that attention uses. See `step/vllm_v2.py` for adding vLLM.
"""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.step import vllm_v2
from benchmarks.step.contenders import Ours, PinnedPerField, builder_for, padded_in_python
from benchmarks.step.workload import Step, Workload
from benchmarks.timing import DEVICE, host_us, print_table, synchronize, verdict

TARGETS = {1: 8, 32: 8, 256: 10, 1024: 18}  # host µs on an H100
WARM_UP, CHUNK = 64, 64


def contenders() -> dict[str, Any]:
    peers = {"vLLM V2": vllm_v2.VllmV2} if vllm_v2.available() else {}
    return {"ours": Ours, "pinned per field": PinnedPerField, **peers}


def warmed(make: Any, work: Workload) -> Any:
    """Also checks the contender's slots."""
    contender = make(work, DEVICE)
    for step in work.steps[:WARM_UP]:
        slots = contender.step(step)[0].flatten().cpu().numpy()
        np.testing.assert_array_equal(slots, work.slots(step))
        getattr(contender, "advance", int)()
    return contender


def host_time(contender: Any, steps: list[Step]) -> tuple[float, float]:
    """Mean µs a step, without and with `advance`. Two steps are in flight at most.

    Means count the steps in which requests join; the median of several drops the machine's hiccups.
    """
    advance, clock = getattr(contender, "advance", int), time.perf_counter_ns
    samples = []
    for number, step in enumerate(steps):
        if number % 2 == 0:
            synchronize()
        start = clock()
        contender.step(step)
        middle = clock()
        advance()
        samples.append((middle - start, clock() - start))
    means = np.array(samples).reshape(-1, CHUNK, 2).mean(1) / 1000
    return tuple(np.median(means, 0).tolist())


def host_rows() -> Iterator[list[object]]:
    for rows, target in TARGETS.items():
        for context in (4096, 32768, 131072):
            work = Workload(rows, context, WARM_UP + 16 * CHUNK)
            row: list[object] = [rows, context]
            for make in contenders().values():
                slow = make is PinnedPerField and work.blocks.size > 1 << 19
                steps = work.steps[WARM_UP : WARM_UP + CHUNK if slow else None]
                without, with_advance = host_time(warmed(make, work), steps)
                row += [without, with_advance] if make is vllm_v2.VllmV2 else [without]
            steady = Workload(rows, context, len(work.steps), churn=False)
            row.append(host_time(warmed(Ours, steady), steady.steps[WARM_UP:])[0])
            yield [*row, f"≤ {target}: {verdict(row[2] <= target)}" if DEVICE == "cuda" else ""]


def gpu_times(make: Any, work: Workload) -> tuple[float, float]:
    """GPU µs a step, and µs from the call to the end of an empty model graph."""
    contender, model = warmed(make, work), torch.cuda.CUDAGraph()
    advance = getattr(contender, "advance", int)
    marker = torch.zeros(1, device="cuda")
    with torch.cuda.graph(model):
        marker.zero_()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    on_gpu, latency = [], []
    stream = torch.cuda.current_stream()
    steps = iter(work.steps[WARM_UP:])
    for _ in range(100):
        torch.cuda._sleep(2_000_000)  # so that the host is done before the GPU starts
        start.record()
        for _ in range(2):
            contender.step(next(steps))
            advance()
        end.record()
        synchronize()
        on_gpu.append(start.elapsed_time(end) * 1000 / 2)
        step, called = next(steps), time.perf_counter_ns()
        contender.step(step)
        model.replay()
        stream.synchronize()
        latency.append((time.perf_counter_ns() - called) / 1000)
        advance()
    return statistics.median(on_gpu), statistics.median(latency)


class Nothing:
    """The floor: the clocks alone."""

    def __init__(self, work: Workload, device: str) -> None:
        self.slots = {id(s): (torch.from_numpy(work.slots(s)),) for s in work.steps}

    def step(self, step: Step) -> tuple[torch.Tensor, ...]:
        return self.slots[id(step)]


def gpu_rows() -> Iterator[list[object]]:
    for context in (4096, 131072):
        work = Workload(256, context, WARM_UP + 300)
        for name, make in (contenders() | {"nothing": Nothing}).items():
            on_gpu, latency = gpu_times(make, work)
            judged = name == "ours" and context == 4096
            yield [context, name, on_gpu, latency, verdict(on_gpu <= 10 and latency <= 30) * judged]


def ragged_row(rows: int) -> list[object]:
    work = Workload(rows, 4096, 1)
    prefixes = work.steps[0].prefix_lengths.tolist()
    lists = [row[: p // 16 + 1].tolist() for row, p in zip(work.blocks, prefixes, strict=True)]
    builder = builder_for(work, DEVICE)
    ours = host_us(lambda: builder.decode(prefixes, block_ids=lists).slot_mapping_device, burst=2)
    theirs = host_us(lambda: padded_in_python(lists, prefixes, DEVICE), repeats=20, burst=2)
    return [rows, ours, theirs, theirs / ours, verdict(theirs >= 10 * ours)]


def main() -> None:
    names = [*contenders(), *["with its length update"] * vllm_v2.available()]
    print_table(
        "Host µs a decode step",
        ["rows", "context", *names, "ours, none joining", "target"],
        host_rows(),
    )
    if DEVICE == "cuda":
        header = ["context", "256 rows", "GPU µs", "µs to the end of a graph", "≤ 10 and ≤ 30"]
        print_table("A decode step on the GPU", header, gpu_rows())
    header = ["rows", "ours", "padded in Python", "ratio", "≥ 10×"]
    print_table("Host µs from ragged lists, 4k tokens", header, map(ragged_row, TARGETS))


if __name__ == "__main__":
    main()
