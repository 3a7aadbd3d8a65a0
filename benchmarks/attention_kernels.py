"""The Triton attention kernels alone, beside FlashInfer's. Needs a GPU and FlashInfer.

Ours run as in a graph, knowing only that no row is longer than 65,536 tokens.
"""

from collections.abc import Callable, Iterator

import flashinfer
import torch

from attn_inputs import StaticInputs
from attn_inputs.backends import KVCache
from benchmarks import attention_workload as workload
from benchmarks.attention_workload import GEMMA, LLAMA_1B, LLAMA_8B, MLA, SMOLLM, Workload, ragged
from benchmarks.timing import memory_bandwidth, print_table, replay_us, verdict

Kernel = Callable[[KVCache], torch.Tensor]

LARGE_DECODE_BYTES = 1 << 28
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


def triton_kernel(work: Workload, phase: str) -> Kernel:
    builder, static = work.builder, StaticInputs(work.config)
    lengths = (
        [work.prefix_lengths] if phase == "decode" else [work.input_lengths, work.prefix_lengths]
    )
    static.copy_from(getattr(builder, phase)(*lengths, request_indices=work.requests))
    view = static.view(work.rows, work.tokens, phase, int(work.input_lengths.max()))
    attention = work.heads.attention("triton")
    attention(work.q, work.k, work.v, view, work.caches[0])
    backend = attention.layer.make_backend(work.q.dtype, work.q.device, workload.PAGE)
    return lambda cache: backend.attend(work.q, work.k, work.v, view, cache)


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
    """Its fast kernel for these head sizes has no pages, so it is handed the keys packed."""
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workload.workspace())
    sums = workload.running_sum(work.input_lengths)
    sizes = {"head_dim_qk": work.heads.dim, "head_dim_vo": work.heads.v_dim}
    wrapper.plan(sums, sums, causal=True, **sizes, **work.head_arguments())
    return lambda _: wrapper.run(work.q, work.k, work.v)


def race(work: Workload, ours: Kernel, theirs: list[Kernel]) -> tuple[float, float]:
    """Our time, and the best of FlashInfer's."""
    for kernel in theirs:
        workload.assert_same(ours(work.caches[0]), kernel(work.caches[0]))
    calls = max(len(work.caches), 4)
    times = [replay_us(lambda k=k: k(work.next_cache()), calls, 5) for k in (ours, *theirs)]
    return times[0], min(times[1:])


def decode_rows(bandwidth: float) -> Iterator[list[object]]:
    for heads, rows, longest in DECODES:
        work = Workload(heads, [1] * rows, ragged(rows, longest))
        wrappers = [workload.FlashInferDecode(work, cores).wrapper for cores in (True, False)]
        kernels = [lambda cache, w=w, q=work.q: w.run(q, cache) for w in wrappers]
        ours, theirs = race(work, triton_kernel(work, "decode"), kernels)
        share = work.kv_bytes / ours / bandwidth
        target = verdict(share >= 0.8) if work.kv_bytes >= LARGE_DECODE_BYTES else ""
        yield [heads.name, rows, f"{longest:,}", ours, theirs, f"{share:.0%}", target]


def prefill_rows() -> Iterator[list[object]]:
    for heads, name, new, cached in PREFILLS:
        work = Workload(heads, new, [a + b for a, b in zip(new, cached, strict=True)])
        if heads is MLA:
            kernels = [flashinfer_mla(work)]
        else:
            kernels = [flashinfer_prefill(work, backend) for backend in ("auto", "fa2")]
        phase = "target_verify" if name.startswith("verify") else "prefill"
        ours, theirs = race(work, triton_kernel(work, phase), kernels)
        yield [heads.name, name, ours, theirs, ours / theirs, verdict(ours <= 1.5 * theirs)]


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


if __name__ == "__main__":
    main()
