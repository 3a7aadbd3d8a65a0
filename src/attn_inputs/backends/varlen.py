"""Attention through PyTorch's own flash kernel, `torch.nn.attention.varlen.varlen_attn`."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad

from attn_inputs.backends.packing import (
    check_flash_tensors,
    has_aligned_vectors,
    has_one_query_a_row,
    shared_packer,
    with_aligned_vectors,
)
from attn_inputs.backends.protocol import AttentionSpec, KVCache, UnsupportedError
from attn_inputs.container.inputs import PyAttentionInputs

_MAX_HEAD_DIM = 256
_PAGE_MULTIPLE = 256
_MAX_ROWS = 65_535  # in one call: the kernel's grid has them on its second axis
_PARAMETERS = inspect.signature(varlen_attn).parameters


class VarlenBackend:
    """Reads the caller's keys where the kernel can, and a packed copy of them otherwise."""

    features = frozenset({"window", "non_causal"})

    def __init__(self, spec: AttentionSpec) -> None:
        _check(spec)
        self._spec, self._reach = spec, spec.reach
        self._window = spec.reach.as_flash_window()
        # The kernel has one head size, a multiple of 8, for queries, keys and values.
        self._width = -(-max(spec.head_dim, spec.v_head_dim) // 8) * 8
        self._pack = shared_packer(spec, self._width, self._width)
        self._options: dict[str, Any] = {"scale": spec.scale}
        if "enable_gqa" in _PARAMETERS:  # before this switch, grouped heads were always on
            self._options["enable_gqa"] = True
        if "num_splits" in _PARAMETERS:
            # The flash kernel's own default. Naming it rules out cuDNN, which newer releases prefer
            # and which lets NaN in a page's unwritten slots reach the output.
            self._options["num_splits"] = 0
        reads_pages = "block_table" in _PARAMETERS and not (spec.page_size or 0) % _PAGE_MULTIPLE
        # With a window the kernel also reads keys just outside it, whose values may be NaN.
        self._may_read_in_place = (
            spec.window is None
            and spec.head_dim == spec.v_head_dim == self._width
            and (spec.page_size is None or reads_pages)
        )

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, inputs: PyAttentionInputs, cache: KVCache | None
    ) -> Tensor:
        spec, cu_seqlens = self._spec, inputs.cu_seqlens_device.contiguous()
        k, v, cu_keys, paging = self._keys(*(cache or (k, v)), inputs)
        q = pad(q, (0, self._width - spec.head_dim)) if spec.head_dim < self._width else q
        q = with_aligned_vectors(q)
        # Told that no row has more than one query, the kernel assumes that each has exactly one.
        decoding = has_one_query_a_row(inputs) and inputs.batch_size <= _MAX_ROWS
        most_queries = 1 if decoding else max(inputs.max_seqlen, 2)
        most_keys = min(inputs.max_kv_seqlen, self._reach.span(inputs.max_seqlen))
        options = {**self._options, "window_size": (-1, -1) if decoding else self._window}

        def attend_rows(cu_queries: Tensor, cu_keys: Tensor, paging: dict[str, Any]) -> Any:
            return varlen_attn(
                q, k, v, cu_queries, cu_keys, most_queries, most_keys, **options, **paging
            )

        if inputs.batch_size <= _MAX_ROWS:
            out = attend_rows(cu_seqlens, cu_keys, paging)
        else:
            out, tokens = q, torch.arange(len(q), device=q.device)[:, None, None]
            for first in range(0, inputs.batch_size, _MAX_ROWS):
                rows, bounds = slice(first, first + _MAX_ROWS), slice(first, first + _MAX_ROWS + 1)
                their_pages = {name: tensor[rows] for name, tensor in paging.items()}
                part = attend_rows(cu_seqlens[bounds], cu_keys[bounds], their_pages)
                out = torch.where(tokens >= cu_seqlens[first], part, out)
        output: Tensor = out[..., : spec.v_head_dim].contiguous()
        if (
            inputs.is_s_padded or inputs.kind == "hand_filled"
        ):  # the kernel leaves padding unwritten
            is_padding = torch.arange(len(q), device=q.device) >= cu_seqlens[-1]
            output.masked_fill_(is_padding[:, None, None], 0)
        return output

    def _keys(
        self, k: Tensor, v: Tensor, inputs: PyAttentionInputs
    ) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
        if not (self._may_read_in_place and has_aligned_vectors(k) and has_aligned_vectors(v)):
            return *self._pack(k, v, inputs), {}
        if self._spec.page_size is None:
            return k, v, inputs.cu_kv_seqlens_device.contiguous(), {}
        paging = {
            "seqused_k": inputs.kv_lengths_device.contiguous(),
            "block_table": inputs.kv_cache_kernel_block_id_device.contiguous(),
        }
        # The kernel demands running sums of the keys, but `seqused_k` overrides their values.
        return k, v, inputs.cu_seqlens_device.contiguous(), paging


def _check(spec: AttentionSpec) -> None:
    if (size := max(spec.head_dim, spec.v_head_dim)) > _MAX_HEAD_DIM:
        raise UnsupportedError(
            f"the varlen backend takes head sizes up to {_MAX_HEAD_DIM}, not {size}"
        )
    check_flash_tensors("varlen", spec)
