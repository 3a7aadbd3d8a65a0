"""Clocks and tables that every benchmark shares. Times are medians, in microseconds."""

import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def host_us(call: Callable[[], object], repeats: int = 200, burst: int = 4) -> float:
    """Host time of one call. The device drains between bursts, so the host never waits for it."""
    samples = []
    for _ in range(repeats + repeats // 10 + 1):
        synchronize()
        start = time.perf_counter_ns()
        for _ in range(burst):
            call()
        samples.append((time.perf_counter_ns() - start) / burst / 1000)
    return statistics.median(samples[-repeats:])


def replay_us(call: Callable[[], object], calls: int = 20, repeats: int = 15) -> float:
    """GPU time of one call, from replays of a graph that holds `calls` of them."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    for _ in range(repeats):
        graph.replay()  # keeps the GPU busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1000 / calls)
    return statistics.median(samples)


def memory_bandwidth() -> float:
    """Bytes read plus bytes written per microsecond by a kernel that streams 1 GiB.

    Not `copy_`: in a graph that becomes a memcpy node, which is slower than the memory.
    """
    source = torch.randint(255, (1 << 28,), dtype=torch.int32, device="cuda")
    target = torch.empty_like(source)
    spent = replay_us(lambda: torch.bitwise_not(source, out=target), calls=3, repeats=5)
    return 2 * source.nbytes / spent


def hardware() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine()
    peer = sys.modules.get("flashinfer")
    return f"{device}, torch {torch.__version__}" + (
        f", FlashInfer {peer.__version__}" if peer else ""
    )


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def _cell(value: object) -> str:
    """Floats get three digits, or all those before the point."""
    if isinstance(value, float):
        return f"{value:,.{(abs(value) < 99.95) + (abs(value) < 9.995)}f}"
    return f"{value:,}" if type(value) is int else str(value)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row as soon as it is measured. `tools.figures` reads it."""
    start = time.perf_counter()
    print(f"\n### {title} ({hardware()})\n")
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(_cell, row)) + " |", flush=True)
    print(f"\nMeasured in {time.perf_counter() - start:.0f} s.", flush=True)
