"""The Triton kernels on fp8 and MLA caches, beside FlashInfer's. Needs a GPU and FlashInfer."""

from collections.abc import Callable, Iterator

import flashinfer
import torch

from attn_inputs import MLAAttention, ops
from benchmarks import attention_workload as workload
from benchmarks.attention_workload import LLAMA_8B, Heads, Workload, kernel_us, ragged
from benchmarks.timing import memory_bandwidth, print_table, verdict

FP8 = torch.float8_e4m3fn
GPT_OSS = Heads("64/8 × 64", 64, 8, 64, 64, torch.bfloat16)
FP8_DECODES = [
    (LLAMA_8B, 1, 65000),
    (LLAMA_8B, 7, 2500),
    (LLAMA_8B, 37, 2600),
    (LLAMA_8B, 90, 7000),
    (LLAMA_8B, 230, 1500),
    (GPT_OSS, 110, 6000),
]
MLA_SCALE = 192**-0.5
MLA_DECODES = [(16, 5, 3000), (16, 50, 9000), (16, 200, 5000), (128, 50, 9000), (128, 120, 5000)]


def fp8_rows() -> Iterator[list[object]]:
    for heads, rows, longest in FP8_DECODES:
        work = Workload(heads, [1] * rows, ragged(rows, longest))
        caches = work.fp8_caches()
        ours = work.triton_kernel("decode", kv_scales=torch.ones(2, device="cuda"))
        wrappers = [workload.FlashInferDecode(work, cores, FP8).wrapper for cores in (True, False)]
        theirs = [lambda cache, w=w, q=work.q: w.run(q, cache) for w in wrappers]
        for kernel in theirs:
            workload.assert_same(ours(caches[0]), kernel(caches[0]))
        wide = kernel_us(work.triton_kernel("decode"), work.caches)
        narrow, peer = kernel_us(ours, caches), min(kernel_us(k, caches) for k in theirs)
        is_large = work.kv_bytes >= workload.LARGE_DECODE_BYTES
        verdicts = verdict(wide >= 1.6 * narrow) if is_large else "", verdict(narrow <= peer)
        yield [heads.name, rows, longest, wide, narrow, wide / narrow, peer, *verdicts]


class MLAWorkload(Workload):
    """Its `caches` have the 576 values of a token, and `quantised` the same in 656 bytes."""

    def __init__(self, heads: int, input_lengths: list[int], kv_lengths: list[int]) -> None:
        super().__init__(Heads("", heads, 1, 576, 0, torch.bfloat16), input_lengths, kv_lengths)
        self.caches = [keys.squeeze(2) for keys, _ in self.caches]
        self.quantised = [self._quantised(cache) for cache in self.caches * 2]

    def _quantised(self, cache: torch.Tensor) -> torch.Tensor:
        entries = cache.new_empty(*cache.shape[:2], 656, dtype=torch.uint8)
        nope, pe = cache.flatten(0, 1).split([512, 64], dim=1)
        ops.write_mla_cache(nope, pe, entries, torch.arange(len(pe), device="cuda"))
        return entries

    def triton_kernel(self, phase: str) -> Callable[..., torch.Tensor]:
        attention = MLAAttention(self.heads.queries, scale=MLA_SCALE, backend="triton")
        view = self.graph_view(phase)
        return lambda cache: attention(self.q, None, None, view, cache)

    def flashinfer_kernel(self, backend: str) -> Callable[..., torch.Tensor]:
        mla = flashinfer.mla
        wrapper = mla.BatchMLAPagedAttentionWrapper(workload.workspace(), backend=backend)
        wrapper.plan(
            metadata=mla.MLAPlanMetadata.csr(
                workload.running_sum(self.input_lengths).cuda(),
                *(tensor.cuda() for tensor in self.page_arguments()[:2]),
                torch.from_numpy(self.kv_lengths).cuda(),
            ),
            num_heads=self.heads.queries,
            head_dim_ckv=512,
            head_dim_kpe=64,
            page_size=workload.PAGE,
            causal=bool(self.input_lengths.max() > 1),
            sm_scale=MLA_SCALE,
            q_data_type=self.q.dtype,
            kv_data_type=self.q.dtype,
        )
        return lambda cache: wrapper.run(query=self.q, kv_cache=cache)


def mla_rows(bandwidth: float) -> Iterator[list[object]]:
    for heads, rows, longest in MLA_DECODES:
        work = MLAWorkload(heads, [1] * rows, ragged(rows, longest))
        ours, theirs = work.triton_kernel("decode"), [*map(work.flashinfer_kernel, ("fa3", "fa2"))]
        for kernel in theirs:
            workload.assert_same(ours(work.caches[0]), kernel(work.caches[0]))
        workload.assert_same(ours(work.quantised[0]), ours(work.caches[0]), tolerance=0.1)
        plain, quantised = kernel_us(ours, work.caches), kernel_us(ours, work.quantised)
        peer = min(kernel_us(kernel, work.caches) for kernel in theirs)
        share = work.kv_bytes / plain / bandwidth
        met = verdict(share >= 0.75 if heads == 16 else plain <= 1.25 * peer)
        is_large = work.kv_bytes >= workload.LARGE_DECODE_BYTES
        verdicts = met if is_large else "", verdict(quantised <= plain)
        yield [heads, rows, longest, plain, quantised, peer, f"{share:.0%}", *verdicts]


def main() -> None:
    bandwidth = memory_bandwidth()
    sizes = ["Heads", "Rows", "Longest"]
    print_table(
        "Decode from an fp8 cache, µs",
        [*sizes, "bfloat16", "fp8", "Gain", "FlashInfer's fp8", "≥ 1.6×", "≤ FlashInfer"],
        fp8_rows(),
    )
    targets = ["≥ 75 %, or with 128 heads ≤ 1.25 × FlashInfer", "656 ≤ plain"]
    print_table(
        f"Absorbed MLA decode, µs; a copy moves {bandwidth / 1e6:.2f} TB/s",
        [*sizes, "Plain", "656 bytes", "FlashInfer's plain", "Of bandwidth", *targets],
        mla_rows(bandwidth),
    )


if __name__ == "__main__":
    main()
