"""The Triton attention kernels alone, beside FlashInfer's. Needs a GPU and FlashInfer.

Ours run as in a graph, knowing only that no row is longer than 65,536 tokens.
"""

import statistics
from collections.abc import Iterator

import flashinfer
import torch

from benchmarks import attention_workload as workload
from benchmarks.attention_workload import (
    GEMMA,
    LLAMA_1B,
    LLAMA_8B,
    MLA,
    SMOLLM,
    Kernel,
    Workload,
    ragged,
)
from benchmarks.timing import memory_bandwidth, print_table, verdict

DECODES = [
    (LLAMA_8B, 1, 1024),
    (LLAMA_8B, 1, 32768),
    (LLAMA_8B, 12, 3000),
    (LLAMA_8B, 48, 8192),
    (LLAMA_8B, 256, 1024),
    (LLAMA_8B, 256, 8192),
    (LLAMA_1B, 256, 4096),
    (SMOLLM, 32, 192),
    (SMOLLM, 256, 192),
    (GEMMA, 100, 4096),
]
EXTRAS = [(3, 5000), (90, 3000)]
# Each row's new tokens, then its cached ones.
PREFILLS = [
    (LLAMA_8B, "1 × 8,192", [8192], [0]),
    (LLAMA_8B, "8 × up to 2,048", ragged(8, 2048), [0] * 8),
    (LLAMA_8B, "64 × up to 256", ragged(64, 256), [0] * 64),
    (LLAMA_8B, "2,048 after 14,000", [2048], [14000]),
    (LLAMA_8B, "64 after 30,000", [64], [30000]),
    (LLAMA_8B, "1,024 and 100 decoding", [1024] + [1] * 100, [0, *ragged(100, 4096)]),
    (LLAMA_8B, "verify 64 × 4 after 4,096", [4] * 64, ragged(64, 4096)),
    (LLAMA_1B, "4 × up to 4,096", ragged(4, 4096), [0] * 4),
    (SMOLLM, "256 × 128", [128] * 256, [0] * 256),
    (GEMMA, "4 × up to 4,096", ragged(4, 4096), [0] * 4),
    (MLA, "4 × up to 4,096", ragged(4, 4096), [0] * 4),
]


def flashinfer_prefill(work: Workload, backend: str) -> Kernel:
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workload.workspace(), backend=backend)
    wrapper.plan(
        workload.running_sum(work.input_lengths),
        *work.page_arguments(),
        head_dim_qk=work.heads.dim,
        page_size=workload.PAGE,
        causal=True,
        **work.head_arguments(),
    )
    out = torch.empty_like(work.q)
    return lambda cache: wrapper.run(work.q, cache, out=out)


def flashinfer_mla(work: Workload) -> Kernel:
    """Its fast kernel for these head sizes has no pages, so it is handed the keys packed.

    Ours must find the same ones in the cache that the two are compared on.
    """
    work.heads.attention("triton")(
        work.q, work.k, work.v, work.graph_view("prefill"), work.caches[0]
    )
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workload.workspace())
    sums = workload.running_sum(work.input_lengths)
    sizes = {"head_dim_qk": work.heads.dim, "head_dim_vo": work.heads.v_dim}
    wrapper.plan(sums, sums, causal=True, **sizes, **work.head_arguments())
    return lambda _: wrapper.run(work.q, work.k, work.v)


def race(work: Workload, ours: Kernel, theirs: list[Kernel]) -> tuple[float, float]:
    """Our time, and the best of FlashInfer's."""
    for kernel in theirs:
        workload.assert_same(ours(work.caches[0]), kernel(work.caches[0]))
    times = [workload.kernel_us(kernel, work.caches) for kernel in (ours, *theirs)]
    return times[0], min(times[1:])


def decode_rows(bandwidth: float) -> Iterator[list[object]]:
    for heads, rows, longest in DECODES:
        work = Workload(heads, [1] * rows, ragged(rows, longest))
        wrappers = [workload.FlashInferDecode(work, cores).wrapper for cores in (True, False)]
        kernels = [lambda cache, w=w, q=work.q: w.run(q, cache) for w in wrappers]
        ours, theirs = race(work, work.triton_kernel("decode"), kernels)
        share = work.kv_bytes / ours / bandwidth
        target = verdict(share >= 0.8) if work.kv_bytes >= workload.LARGE_DECODE_BYTES else ""
        yield [heads.name, rows, f"{longest:,}", ours, theirs, f"{share:.0%}", target]


def prefill_rows() -> Iterator[list[object]]:
    for heads, name, new, cached in PREFILLS:
        work = Workload(heads, new, [a + b for a, b in zip(new, cached, strict=True)])
        if heads is MLA:
            kernels = [flashinfer_mla(work)]
        else:
            kernels = [flashinfer_prefill(work, backend) for backend in ("auto", "fa2")]
        phase = "target_verify" if name.startswith("verify") else "prefill"
        ours, theirs = race(work, work.triton_kernel(phase), kernels)
        yield [heads.name, name, ours, theirs, ours / theirs, verdict(ours <= 1.5 * theirs)]


def extras_rows() -> Iterator[list[object]]:
    steps = [("decode", f"{rows} decoding", [1] * rows, ragged(rows, n)) for rows, n in EXTRAS]
    steps.append(("prefill", "4 prompts", ragged(4, 3000), ragged(4, 3000)))
    for phase, name, new, keys in steps:
        work = Workload(LLAMA_8B, new, keys)
        sinks = torch.randn(LLAMA_8B.queries, device="cuda")
        options = {}, {"sinks": sinks}, {"return_lse": True}
        kernels = [work.triton_kernel(phase, **chosen) for chosen in options]
        # They take turns, since a GPU's clock drifts by more than they differ.
        rounds = [[workload.kernel_us(k, work.caches) for k in kernels] for _ in range(3)]
        plain, *others = map(statistics.median, zip(*rounds, strict=True))
        fp8 = work.triton_kernel(phase, kv_scales=torch.ones(2, device="cuda"))
        times = plain, *others, workload.kernel_us(fp8, work.fp8_caches())
        yield [name, f"{max(keys):,}", *times, verdict(max(others) <= 1.03 * plain)]


def main() -> None:
    bandwidth = memory_bandwidth()
    print_table(
        f"Decode kernel, µs; a copy moves {bandwidth / 1e6:.2f} TB/s",
        ["Heads", "Rows", "Longest", "Triton", "FlashInfer", "Of bandwidth", "≥ 80 %"],
        decode_rows(bandwidth),
    )
    print_table(
        "Prefill kernel, µs",
        ["Heads", "Tokens", "Triton", "FlashInfer", "Ratio", "≤ 1.5"],
        prefill_rows(),
    )
    print_table(
        f"Sinks and the LSE, µs, with heads of {LLAMA_8B.name}",
        ["Rows", "Longest", "Neither", "Sinks", "LSE", "fp8 cache", "Sinks and LSE ≤ 3 %"],
        extras_rows(),
    )


if __name__ == "__main__":
    main()
