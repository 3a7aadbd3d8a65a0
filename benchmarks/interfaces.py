"""Every call of the builder and the container, in each form, at sizes that nothing is tuned to."""

import copy
import pickle
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial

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
from attn_inputs.container.door import Pages, for_attention
from attn_inputs.schema.fields import TENSOR_NAMES
from benchmarks.timing import DEVICE, host_us, print_table, verdict

FORMS = {"array": np.asarray, "tensor": torch.from_numpy, "list": np.ndarray.tolist}


class Setting:
    """A builder whose requests all hold `context` tokens."""

    def __init__(self, rows: int, context: int, groups: int = 1, device: str = DEVICE) -> None:
        width = -(-context // 16)
        rng = np.random.default_rng(rows)
        self.table = (rng.permutation(rows * width) + 1).astype(np.int32).reshape(rows, width)
        cache = [CacheGroup(16, rows * width + 1)] * groups
        self.builder = InputsBuilder(BatchConfig(rows, max(8192, 4 * rows), context, cache, device))
        self.requests = rng.permutation(rows)
        self.prefixes = context - rng.integers(4, 100, rows)
        for group in range(groups):
            for request, row in enumerate(self.table):
                self.builder.blocks.assign(request, row, group)


def step_rows() -> Iterator[list[object]]:
    for rows, context, groups in (
        *((rows, 3000, 1) for rows in (1, 37, 410, 4096)),
        *((410, 3000, groups) for groups in (3, 8)),
        *((37, context, 1) for context in (100_000, 1_000_000)),
    ):
        setting = Setting(rows, context, groups)
        arrays = (np.full(rows, 4), setting.prefixes, setting.requests)
        tables = [setting.table[setting.requests]] * groups
        yield [rows, context, groups, *step_times(setting.builder, arrays, tables)]


def step_times(builder: InputsBuilder, arrays: tuple, tables: list[np.ndarray]) -> list[object]:
    def timed(call: Callable, *arguments: object, **keywords: object) -> float:
        return host_us(lambda: call(*arguments, **keywords), 10 if keywords else 100, burst=2)

    decode = [timed(builder.decode, *map(form, arrays[1:])) for form in FORMS.values()]
    stateless = [
        timed(builder.decode, arrays[1], block_ids_by_group=[*map(FORMS[name], tables)])
        for name in ("array", "list")
    ]
    others = [timed(call, *arrays) for call in (builder.prefill, builder.target_verify)]
    within_twice = [verdict(times[-1] <= 2 * times[0]) for times in (decode, stateless)]
    return [*decode, *others, *stateless, ", ".join(within_twice)]


def block_rows() -> Iterator[list[object]]:
    for count in (7, 700, 70_000):
        setting = Setting(2, 16 * count)
        for name, form in FORMS.items():
            yield [count, name, *block_times(setting.builder, form(setting.table[0]))]


def block_times(builder: InputsBuilder, ids: object) -> list[float]:
    blocks = builder.blocks
    return [
        host_us(lambda: (blocks.release(0), blocks.assign(0, ids))),
        host_us(lambda: (blocks.release(0), blocks.append(0, ids))),
    ]


def load_rows(rows: int) -> Iterator[list[object]]:
    """With a graph on the view, as in serving: one of an engine's own kernels, or `Attention`."""
    setting = Setting(rows, 4096)
    step = setting.builder.decode(setting.prefixes, setting.requests).clone()
    fields = {name: getattr(step, name) for name in TENSOR_NAMES if "by_group" not in name}
    sides = [
        {n: x for n, x in fields.items() if ("_device" in n) == twin} for twin in (True, False)
    ]
    rtp = PyAttentionInputs(DEVICE, cu_seqlens=step.cu_seqlens * 0)
    for name in "input_lengths", "sequence_lengths", "kv_cache_kernel_block_id":
        setattr(rtp, name, getattr(step, name))
    rtp.upload()
    sources = {
        "built": setting.builder.decode(setting.prefixes, setting.requests),
        "device sides": PyAttentionInputs(DEVICE, **sides[0]),
        "host sides": PyAttentionInputs(DEVICE, **sides[1]),
        "both sides": step,
        "RTP-LLM's decode form": rtp,
    }
    x = torch.zeros(rows, 1, 16, dtype=torch.half, device=DEVICE)
    cache = tuple(x.new_empty(2, setting.table.size + 1, 16, 1, 16))
    forwards = (
        lambda view: view.kv_cache_kernel_block_id_device + 0,
        lambda view: Attention(1, 1, 16)(x, x, x, view, cache),
    )
    loads = []
    for forward in forwards:
        static = StaticInputs(step.config)
        forward(view := static.view(rows, rows))
        if DEVICE == "cuda":
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                forward(view)
        loads.append(partial(static.copy_from, view=view))
    pages = Pages(*cache[0].shape[:2])
    for name, source in sources.items():
        times = [host_us(partial(load, source), 50) for load in loads]
        yield [rows, name, *times, host_us(partial(for_attention, source, pages), 20)]


def with_numpy(setting: Setting, out: dict[str, np.ndarray]) -> None:
    """The same fields as a decode step's, on one side only, with no checks."""
    prefix, rows = setting.prefixes, len(setting.prefixes)
    for name in ("prefix_lengths", "sequence_lengths", "position_ids"):
        out[name][:] = prefix
    for name in ("kv_lengths", "sequence_lengths_plus_1"):
        np.add(prefix, 1, out=out[name])
    count = np.arange(rows + 1)
    out["cu_seqlens"][:] = out["decode_cu_seqlens"][:] = count
    out["last_token_index"][:] = out["batch_id_per_token"][:] = count[:-1]
    out["request_indices"][:] = setting.requests
    out["input_lengths"][:], out["padding_offset"][:] = 1, 0
    np.cumsum(out["kv_lengths"], out=out["cu_kv_seqlens"][1:])
    np.take(setting.table, setting.requests, 0, out["kv_cache_block_id"], "clip")
    out["kv_cache_kernel_block_id"][:] = out["kv_cache_block_id"]
    block, offset = np.divmod(prefix, 16)
    np.add(setting.table[setting.requests, block] * 16, offset, out=out["slot_mapping"])


def cpu_row(rows: int) -> list[object]:
    setting = Setting(rows, 3000, device="cpu")
    built = setting.builder.decode(setting.prefixes, setting.requests).clone()
    names = [n for n in dir(built) if n.endswith("_device") and getattr(built, n) is not None]
    out = {n.removesuffix("_device"): np.zeros_like(getattr(built, n).numpy()) for n in names}
    theirs = host_us(lambda: with_numpy(setting, out))
    for name, values in out.items():
        np.testing.assert_array_equal(values, getattr(built, name).numpy())
    ours = host_us(lambda: setting.builder.decode(setting.prefixes, setting.requests))
    return [rows, ours, theirs, theirs / ours, verdict(theirs >= 2 * ours)]


def attribute_rows() -> Iterator[list[object]]:
    setting = Setting(37, 3000)
    built = setting.builder.decode(setting.prefixes, setting.requests)
    names = {"built": built, "own": built.clone(), "core": built._buffers.core, "fn": id}
    names |= {"copy": copy, "pickle": pickle, "PyAttentionInputs": PyAttentionInputs}
    names["tensor"] = names["own"].kv_lengths
    fast = [
        *("core.blank  # a plain pybind11 property", "built.kv_lengths_device"),
        *("built.kv_lengths", "built.batch_size", "own.kv_lengths", "own.kv_lengths = tensor"),
        *("built.slot_mapping_device_by_group", "built.for_group(0)", "built.planned(1, fn)"),
        *("built.pair('kv_lengths')", "copy.copy(own)"),
    ]
    slow = ["PyAttentionInputs()", "own.upload()", "built.clone()", "pickle.dumps(built)"]
    times = []
    for statement in (*fast, *slow, "built.validate()", "repr(built)"):
        calls = 20_000 if statement in fast else 5
        best = min(timeit.repeat(statement, number=calls, repeat=7, globals=names))
        times.append(round(best / calls * 1e9))
        is_field_read = statement in fast[1:5]
        yield [f"`{statement}`", times[-1], verdict(times[-1] <= times[0]) * is_field_read]


def start_up_row(arguments: list[str]) -> list[object]:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return (time.perf_counter() - start) * 1000

    return [f"`python {' '.join(arguments)}`", round(min(once() for _ in range(2)))]


def main() -> None:
    header = ["rows", "context", "groups", *(f"decode, {form}" for form in FORMS), "prefill"]
    header += ["verify", "table given", "lists given", "lists ≤ 2× arrays"]
    print_table("Host µs a step, by form of input", header, step_rows())
    print_table("Host µs to give blocks", ["blocks", "form", "assign", "append"], block_rows())
    sizes = (8, 256, 2560) if DEVICE == "cuda" else (8,)  # there, each load also plans for sdpa
    header = ["rows", "source", "own kernels", "`Attention`", "with no view, each eager layer"]
    print_table("Host µs for `copy_from`", header, (r for n in sizes for r in load_rows(n)))
    header = ["rows", "ours", "numpy", "ratio", "≥ 2×"]
    print_table("µs a decode step on the CPU", header, map(cpu_row, (1, 37, 410, 4096)))
    header = ["statement", "ns", "a read ≤ a plain property"]
    print_table("The container, 37 rows", header, attribute_rows())
    commands = ["pass", "import attn_inputs", "import torch", "import attn_inputs.step.builder"]
    rows = map(start_up_row, [["-c", command] for command in commands])
    print_table("Start-up", ["command", "ms"], rows)


if __name__ == "__main__":
    main()
