"""Keys and values in the form that other libraries' kernels need.

Those kernels want aligned vectors of certain sizes, and some multiply masked values by zero, which
lets a NaN through. Where the caller's tensors won't do, what each row can see is copied out first.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attn_inputs.backends.checks import check_gpu
from attn_inputs.backends.planning import host_lengths
from attn_inputs.backends.protocol import AttentionSpec, UnsupportedError
from attn_inputs.backends.triton.gather import gather
from attn_inputs.backends.triton.kernel import key_source
from attn_inputs.backends.window import Reach
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.kernels.launch import Kernel

_KEYS_PER_COPY = 32
_PROGRAMS = 4096  # enough to fill a device


def check_flash_tensors(backend: str, spec: AttentionSpec) -> None:
    if spec.dtype not in (torch.float16, torch.bfloat16):
        raise UnsupportedError(f"the {backend} backend takes 16-bit floats, not {spec.dtype}")
    check_gpu(backend, spec.device)


def has_one_query_a_row(inputs: PyAttentionInputs) -> bool:
    """Whether token i belongs to row i, counting a graph's padding as rows."""
    sizes_agree = inputs.max_seqlen == 1 and inputs.total_tokens == inputs.batch_size
    return sizes_agree and not inputs.is_prefill


def has_aligned_vectors(tensor: Tensor) -> bool:
    """Whether each head is contiguous and starts on a 16-byte boundary."""
    *outer, inner = tensor.stride()
    return inner == 1 and not math.gcd(tensor.data_ptr(), math.gcd(*outer) * tensor.itemsize) % 16


def with_aligned_vectors(tensor: Tensor) -> Tensor:
    if has_aligned_vectors(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def visible_lengths(
    cu_seqlens: NDArray[np.int32], kv_lengths: NDArray[np.int32], reach: Reach
) -> NDArray[np.int32]:
    """How many keys, counted back from each row's last, at least one of its queries sees."""
    queries = np.diff(cu_seqlens)
    first, _ = reach.key_range(kv_lengths - queries, np.zeros_like(kv_lengths), kv_lengths)
    return np.where(queries > 0, kv_lengths - first, 0)


class Packed(NamedTuple):
    k: Tensor  # keys × kv_heads × width, in the queries' dtype; both have the same strides
    v: Tensor
    cu_kv_seqlens_device: Tensor


class Packer:
    """Packs the visible keys, which leaves attention unchanged since masks count from the end."""

    def __init__(self, spec: AttentionSpec, k_width: int, v_width: int) -> None:
        self._spec, self._widths = spec, [k_width, v_width]
        self._gather = Kernel(
            gather,
            spec.device,
            HEADS=spec.num_kv_heads,
            K_DIM=spec.head_dim,
            V_DIM=spec.v_head_dim,
            K_WIDTH=k_width,
            V_WIDTH=v_width,
            KEYS=_KEYS_PER_COPY,
            PAGE=spec.page_size or 0,
        )

    def __call__(
        self, k: Tensor, v: Tensor, inputs: PyAttentionInputs, kv_scales: Tensor | None = None
    ) -> Packed:
        heads = self._spec.num_kv_heads
        table, table_strides, limit = key_source(k, inputs)
        held = k.shape[0] * (self._spec.page_size or 1)
        spans, capacity = inputs.planned((self, limit, held), lambda x: self._plan(x, limit, held))
        rows = spans.shape[1] - 1
        packed = k.new_empty((capacity, heads, sum(self._widths)), dtype=self._spec.dtype)
        # Rows may be very unequal, so even a large batch gives each several lanes.
        lanes = min(max(_PROGRAMS // (rows * heads), 8), inputs.max_kv_seqlen // _KEYS_PER_COPY + 1)
        strides = ((0, *k.stride())[-4:], (0, *v.stride())[-4:], table_strides)
        launch = self._gather.bind(rows * heads * lanes, *strides, k.shape[0] - 1, lanes)
        launch(k, v, table, spans, spans if kv_scales is None else kv_scales, packed)
        keys, values = packed.split_with_sizes(self._widths, 2)
        return Packed(keys, values, spans[0])

    def _plan(self, inputs: PyAttentionInputs, limit: int, held: int) -> tuple[Tensor, int]:
        cu_seqlens, kv_lengths = host_lengths(inputs, limit)
        visible = visible_lengths(cu_seqlens, kv_lengths, self._spec.reach)
        needed = int(visible.sum())
        capacity = self._graph_capacity(inputs, held) if inputs.is_cuda_graph else max(needed, 1)
        if needed > capacity:
            raise UnsupportedError(
                f"this backend copies the keys in view, and under a graph has room for {capacity}; "
                f"these rows share blocks and see {needed}"
            )
        device = self._spec.device
        shape = (2, len(visible) + 1)
        spans = torch.zeros(
            shape, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
        )
        targets, sources = spans.numpy()
        targets[1:] = visible.cumsum()
        sources[:-1] = (kv_lengths if self._spec.page_size else kv_lengths.cumsum()) - visible
        return spans.to(device, non_blocking=True), capacity

    def _graph_capacity(self, inputs: PyAttentionInputs, held: int) -> int:
        rows, behind = inputs.batch_size, self._spec.reach.behind
        return min(held, rows * inputs.max_kv_seqlen, inputs.total_tokens + rows * behind)


@cache
def shared_packer(spec: AttentionSpec, k_width: int, v_width: int) -> Packer:
    """Layers with equal specs get the same object, and so share each step's plan."""
    return Packer(spec, k_width, v_width)
