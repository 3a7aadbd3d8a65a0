"""A backend of your own: one `scaled_dot_product_attention` call a row.

python examples/custom_backend.py
"""

from itertools import pairwise

import torch

from attn_inputs import PyAttentionInputs
from attn_inputs.backends import AttentionSpec, KVCache, UnsupportedError
from attn_inputs.testing import check_backend


class RowByRow:
    """Use it as `Attention(..., backend=RowByRow)`."""

    def __init__(self, spec: AttentionSpec) -> None:
        if spec.page_size is None:
            raise UnsupportedError("RowByRow needs a cache")
        if spec.window is not None or spec.softcap is not None:
            raise UnsupportedError("RowByRow has neither a window nor a soft cap")
        self.spec, self.page_size = spec, spec.page_size

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        inputs: PyAttentionInputs,
        cache: KVCache | None,
    ) -> torch.Tensor:
        if inputs.is_cuda_graph:
            raise UnsupportedError("RowByRow loops over the rows, which a graph would freeze")
        output = q.new_zeros(len(q), self.spec.num_heads, self.spec.v_head_dim)
        # `planned` does the host's work once a step, for all layers.
        for row, (start, end, kv_len) in enumerate(inputs.planned(RowByRow, row_spans)):
            if start == end:
                continue
            pages = inputs.kv_cache_kernel_block_id_device[row, : -(-kv_len // self.page_size)]
            # `Attention` has written the new tokens, so the cache holds the whole row.
            keys, values = (x[pages].flatten(0, 1)[:kv_len].transpose(0, 1) for x in cache)
            mask = torch.ones(end - start, kv_len, dtype=torch.bool, device=q.device)
            output[start:end] = torch.nn.functional.scaled_dot_product_attention(
                *(q[start:end].transpose(0, 1), keys, values),
                attn_mask=mask.tril(kv_len - (end - start)) if self.spec.causal else None,
                scale=self.spec.scale,
                enable_gqa=True,
            ).transpose(0, 1)
        return output


def row_spans(inputs: PyAttentionInputs) -> list[tuple[int, int, int]]:
    """Bare names are host tensors, so reading them waits for nothing."""
    rows = zip(pairwise(inputs.cu_seqlens.tolist()), inputs.kv_lengths.tolist(), strict=True)
    return [(start, end, kv_len) for (start, end), kv_len in rows]


if __name__ == "__main__":
    report = check_backend(RowByRow)
    print(f"passed {len(report.passed)} cases, and refused {len(report.refused)}:")
    for reason in sorted(set(report.refused.values())):
        print(f"  {reason}")
