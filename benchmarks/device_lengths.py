"""What extras, state groups, lengths on the device and an engine's own tables add to a step."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from attn_inputs import BatchConfig, CacheGroup, Extra, HostDeviceTensor, InputsBuilder, StateGroup
from benchmarks.timing import DEVICE, host_us, print_table, replay_us, synchronize, verdict

CONTEXT, DRAFTS = 4096, 3
EXTRAS = {
    "input_ids": Extra("tokens", torch.int64),
    "temperature": Extra("rows", torch.float32, padding=1.0),
    "top_k": Extra("rows", torch.int32),
}


class Setting:
    def __init__(
        self,
        rows: int,
        block_size: int = 16,
        own_table: bool = False,
        more_groups: Sequence[StateGroup] = (),
        **extras: Extra,
    ):
        width, rng = CONTEXT // block_size, np.random.default_rng(rows)
        table = (rng.permutation(rows * width) + 1).astype(np.int32).reshape(rows, width)
        groups = [CacheGroup(block_size, rows * width + 1), *more_groups]
        config = BatchConfig(rows, max(8192, 4 * rows), CONTEXT, groups, DEVICE, extras=extras)
        tables = [torch.from_numpy(table).to(DEVICE)] if own_table else None
        self.builder = InputsBuilder(config, block_tables=tables)
        for request, row in enumerate(() if own_table else table):
            self.builder.blocks.assign(request, row)
        for number, group in enumerate(more_groups, 1):
            for request, row in enumerate(np.arange(1, group.num_slots).reshape(rows, -1)):
                self.builder.blocks.assign(request, row, number)
        self.requests = rng.permutation(rows).astype(np.int32)
        self.prefixes = (CONTEXT - rng.integers(20, 500, rows)).astype(np.int32)
        self.drafts = np.full(rows, DRAFTS + 1, np.int32)

    def decode(self, **options: object) -> Callable[[], object]:
        return partial(self.builder.decode, self.prefixes, self.requests, **options)

    def verify(self, **options: object) -> Callable[[], object]:
        call = self.builder.target_verify
        return partial(call, self.drafts, self.prefixes, self.requests, **options)


def in_turn(calls: list[Callable[[], object]]) -> list[float]:
    """Host µs of each. They take turns, so that they share the machine's drift."""
    rounds = [[host_us(call, 60) for call in calls] for _ in range(9)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def upload_us(call: Callable[[], object]) -> float:
    """GPU time of a step's upload, with the host ahead."""
    if DEVICE != "cuda":
        return 0.0
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    for _ in range(60):
        torch.cuda._sleep(1_000_000)
        start.record()
        for _ in range(4):
            call()
        end.record()
        synchronize()
        samples.append(start.elapsed_time(end) * 1000 / 4)
    return statistics.median(samples)


def extras_row(rows: int) -> list[object]:
    arrays = {
        "input_ids": np.arange(rows),
        "temperature": np.ones(rows, np.float32),
        "top_k": np.ones(rows, np.int32),
    }
    setting = Setting(rows, **EXTRAS)
    forms = [np.asarray, torch.from_numpy, np.ndarray.tolist]
    calls = [setting.decode(extras={n: form(x) for n, x in arrays.items()}) for form in forms]
    plain, *given = in_turn([Setting(rows).decode(), *calls])
    each = [(time - plain) / len(EXTRAS) for time in given]
    return [rows, plain, *each, verdict(each[0] <= 1) * (rows == 256)]


def extra_form_rows(sizes: tuple[int, ...]) -> Iterator[list[object]]:
    """Each of these needs a conversion."""
    forms = {
        "64-bit integers in a list": (torch.int64, (), lambda x: (x + 2**50).tolist()),
        "numpy's floats in a list": (torch.float32, (), lambda x: list(x / 2)),
        "nested lists, 3 wide": (torch.int64, (3,), np.ndarray.tolist),
        "a transposed array, 3 wide": (torch.int64, (3,), np.asfortranarray),
        "an int64 array as int16": (torch.int16, (), np.asarray),
        "a float64 array as bfloat16": (torch.bfloat16, (), lambda x: x / 2),
    }
    for name, (dtype, shape, form) in forms.items():
        added = []
        for rows in sizes:
            config = BatchConfig(
                rows, rows, 8, (), DEVICE, extras={"x": Extra("rows", dtype, shape)}
            )
            decode = partial(InputsBuilder(config).decode, np.ones(rows, np.int32))
            given = partial(decode, extras={"x": form(np.ones((rows, *shape), np.int64))})
            added.append(host_us(given, 50) - host_us(decode, 50))
        yield [name, *added]


def state_row(rows: int) -> list[object]:
    groups = [], [StateGroup(rows + 1)], [StateGroup(rows * CONTEXT // 256 + 1, every=256)]
    calls = [Setting(rows, more_groups=more).decode() for more in groups]
    return [rows, *in_turn(calls)]


def download_row(items: int) -> list[object]:
    source = torch.zeros(items, dtype=torch.int64, device=DEVICE)
    calls = [
        lambda wait=wait: HostDeviceTensor(device=source).download(wait) for wait in (False, True)
    ]
    return [items, *(host_us(call, 100) for call in (*calls, lambda: source.to("cpu", copy=True)))]


def unconfirmed_rows(rows: int) -> Iterator[list[object]]:
    setting = Setting(rows)
    for name, make, new in ("decode", setting.decode, 1), ("verify", setting.verify, DRAFTS + 1):
        exact, bounded = make(), make(unconfirmed=DRAFTS, lookahead=DRAFTS)
        # A bounded step that is built again finds a record `new` too long, and the device refuses
        # it. That takes the same path, so the reports are only kept from raising.
        setting.builder._buffers.core.raises_reports = False
        exact()
        host = in_turn([exact, bounded])
        rejected = torch.full((rows,), new, device=DEVICE)

        def with_rejection(call: Callable, rejected: torch.Tensor = rejected) -> Callable:
            graph = torch.cuda.CUDAGraph()
            inputs = call()
            inputs.reject(rejected)
            with torch.cuda.graph(graph):
                inputs.reject(rejected)
            return lambda: (call(), graph.replay())

        gpu = [upload_us(with_rejection(x)) if DEVICE == "cuda" else 0.0 for x in (exact, bounded)]
        met = host[1] - host[0] <= 2 and gpu[1] - gpu[0] <= 5
        yield [rows, name, *host, *gpu, verdict(met) * (rows == 256)]


def advance_row(rows: int) -> list[object]:
    inputs = Setting(rows).verify(lookahead=DRAFTS)()
    rejected = torch.ones(rows, dtype=torch.int64, device=DEVICE)
    calls = partial(inputs.reject, rejected), partial(inputs.next_decode, rejected)
    gpu = [replay_us(call) if DEVICE == "cuda" else 0.0 for call in calls]
    return [rows, *gpu, *map(host_us, calls), verdict(gpu[1] <= 5) * (rows == 256)]


def own_table_row(rows: int, block_size: int) -> list[object]:
    calls = [Setting(rows, block_size, own_table).decode() for own_table in (False, True)]
    return [rows, block_size, *in_turn(calls), *map(upload_us, calls)]


def main() -> None:
    sizes = (1, 37, 256, 2560)
    header = ["rows", "decode", "each array", "each tensor", "each list", "an array ≤ 1"]
    print_table("Host µs that an extra adds", header, map(extras_row, sizes))
    header = ["form", *(f"{rows:,} rows" for rows in sizes[1:])]
    print_table("Host µs for an extra in other forms", header, extra_form_rows(sizes[1:]))
    header = ["rows", "no state group", "one slot a request", "a slot every 256"]
    print_table("Host µs a decode step with a state group", header, map(state_row, sizes))
    header = ["int64 items", "started", "waited for", "torch's, waited for"]
    print_table("Host µs a download", header, map(download_row, (1, 256, 2560, 25600)))
    header = ["rows", "step", "host, exact", "host, bounded", "GPU, exact", "GPU, bounded"]
    rows = (row for size in sizes for row in unconfirmed_rows(size))
    print_table("µs with `unconfirmed` and `lookahead`", [*header, "≤ 2 and ≤ 5 more"], rows)
    header = ["rows", "GPU, reject", "GPU, next_decode", "eager reject", "eager next_decode", "≤ 5"]
    print_table("µs to move on by the device's counts", header, map(advance_row, sizes))
    header = ["rows", "block size", "host, blocks", "host, own", "GPU, blocks", "GPU, own"]
    rows = (own_table_row(*size) for size in ((1, 16), (256, 16), (256, 1)))
    print_table("µs a decode step from an engine's own table", header, rows)


if __name__ == "__main__":
    main()
