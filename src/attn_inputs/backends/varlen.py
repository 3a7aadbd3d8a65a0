"""Attention through PyTorch's own flash kernel, `torch.nn.attention.varlen.varlen_attn`."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import pad

from attn_inputs.backends.packing import (
    check_flash_tensors,
    has_aligned_vectors,
    has_one_query_a_row,
    shared_packer,
    with_aligned_vectors,
)
from attn_inputs.backends.protocol import AttentionSpec, KVCache, UnsupportedError
from attn_inputs.backends.results import finish
from attn_inputs.container.inputs import PyAttentionInputs

_MAX_HEAD_DIM = 256
_PAGE_MULTIPLE = 256
_MAX_ROWS = 65_535  # in one call: the kernel's grid has them on its second axis
_PARAMETERS = inspect.signature(varlen_attn).parameters


class VarlenBackend:
    """Reads the caller's keys where the kernel can, and a packed copy of them otherwise."""

    features = frozenset({"window", "non_causal", "sinks", "lse", "read_only", "fp8_cache"})

    def __init__(self, spec: AttentionSpec) -> None:
        _check(spec)
        self._spec, self._reach = spec, spec.reach
        self._window = spec.reach.as_flash_window()
        # The kernel has one head size, a multiple of 8, for queries, keys and values.
        self._width = -(-max(spec.head_dim, spec.v_head_dim) // 8) * 8
        self._pack = shared_packer(spec, self._width, self._width)
        self._options: dict[str, Any] = {"scale": spec.scale}
        if spec.lse or spec.sinks:
            self._options["return_aux"] = AuxRequest(lse=True)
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
            and spec.cache_format == "plain"
            and spec.head_dim == spec.v_head_dim == self._width
            and (spec.page_size is None or reads_pages)
        )

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        inputs: PyAttentionInputs,
        cache: KVCache | None,
        sinks: Tensor | None = None,
        kv_scales: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        spec = self._spec
        q = pad(q, (0, self._width - spec.head_dim)) if spec.head_dim < self._width else q
        keys = self._keys(*(cache or (k, v)), inputs, kv_scales)
        wide_output, *lses = self._attend(with_aligned_vectors(q), *keys, inputs)
        output = wide_output[..., : spec.v_head_dim].contiguous()
        if inputs.is_s_padded or inputs.kind == "hand_filled":  # the kernel skips padding
            is_padding = torch.arange(len(q), device=q.device) >= inputs.cu_seqlens_device[-1]
            output.masked_fill_(is_padding[:, None, None], 0)
            lses = [lse.masked_fill(is_padding[:, None, None], -math.inf) for lse in lses]
        if not lses:
            return output
        # For a query with no keys, the kernel gives +inf.
        lse = lses[0][..., 0].nan_to_num(math.nan, -math.inf, -math.inf).contiguous()
        return finish(spec, output, lse, sinks)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_keys: Tensor,
        paging: dict[str, Any],
        inputs: PyAttentionInputs,
    ) -> list[Tensor]:
        """The output and, if the spec has a use for it, the LSE as T × heads × 1."""
        cu_seqlens = inputs.cu_seqlens_device.contiguous()
        # Told that no row has more than one query, the kernel assumes that each has exactly one.
        decoding = has_one_query_a_row(inputs) and inputs.batch_size <= _MAX_ROWS
        most_queries = 1 if decoding else max(inputs.max_seqlen, 2)
        most_keys = min(inputs.max_kv_seqlen, self._reach.span(inputs.max_seqlen))
        options = {**self._options, "window_size": (-1, -1) if decoding else self._window}

        def attend_rows(
            cu_queries: Tensor, cu_keys: Tensor, paging: dict[str, Any]
        ) -> list[Tensor]:
            result = varlen_attn(
                q, k, v, cu_queries, cu_keys, most_queries, most_keys, **options, **paging
            )
            return [result[0], result[1].T[..., None]] if isinstance(result, tuple) else [result]

        if inputs.batch_size <= _MAX_ROWS:
            return attend_rows(cu_seqlens, cu_keys, paging)
        results: list[Tensor] = []
        tokens = torch.arange(len(q), device=q.device)[:, None, None]
        for first in range(0, inputs.batch_size, _MAX_ROWS):
            rows, bounds = slice(first, first + _MAX_ROWS), slice(first, first + _MAX_ROWS + 1)
            their_pages = {name: tensor[rows] for name, tensor in paging.items()}
            parts = attend_rows(cu_seqlens[bounds], cu_keys[bounds], their_pages)
            pairs = zip(parts, results or parts, strict=True)
            results = [torch.where(tokens >= cu_seqlens[first], new, old) for new, old in pairs]
        return results

    def _keys(
        self, k: Tensor, v: Tensor, inputs: PyAttentionInputs, kv_scales: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
        if not (self._may_read_in_place and has_aligned_vectors(k) and has_aligned_vectors(v)):
            return *self._pack(k, v, inputs, kv_scales), {}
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
