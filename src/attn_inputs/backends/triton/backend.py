"""The host's side of the Triton backend: which kernels run, on how many programs."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import torch
import triton
from torch import Tensor

from attn_inputs.backends.protocol import AttentionSpec, KVCache, UnsupportedError
from attn_inputs.backends.triton.kernel import attend, paged_view
from attn_inputs.backends.triton.merge import PARTIAL_EXTRA, merge
from attn_inputs.backends.triton.schedule import ITEM_SIZE, schedule
from attn_inputs.backends.triton.tiling import (
    Tiling,
    choose_tiling,
    dim_blocks,
    padded,
    processors_and_shared_bytes,
)
from attn_inputs.ops.launch import Kernel

if TYPE_CHECKING:
    from attn_inputs._core import PyAttentionInputs

MAX_HEAD_DIM = 256
_UNLIMITED = (1 << 30) - 1  # keys; twice this and one more still fit an int32


class TritonBackend:
    """Serves every phase, with or without a cache. It reads no host tensor."""

    def __init__(self, spec: AttentionSpec) -> None:
        _check(spec)
        self._group = spec.num_heads // spec.num_kv_heads
        self._variants = {size: _variant(spec, size) for size in (16, 64, 128)}

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, inputs: PyAttentionInputs, cache: KVCache | None
    ) -> Tensor:
        variant = self._variants[self._tile_size(q.shape[0], inputs)]
        return variant.run(q, *(cache or (k, v)), inputs)

    def _tile_size(self, tokens: int, inputs: PyAttentionInputs) -> int:
        """Any size is correct; this picks the fastest."""
        mean = tokens * self._group / max(inputs.batch_size, 1)
        has_prompts = not inputs.is_target_verify and inputs.max_seqlen * self._group > 16
        return 128 if mean > 64 else 64 if mean > 16 or has_prompts else 16


def _check(spec: AttentionSpec) -> None:
    interpreted = triton.knobs.runtime.interpret
    if spec.device.type != "cuda" and not interpreted:
        raise UnsupportedError(f"the triton backend needs a CUDA device, not {spec.device}")
    if spec.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise UnsupportedError(f"the triton backend doesn't take {spec.dtype}")
    if interpreted and spec.dtype == torch.bfloat16:
        raise UnsupportedError("Triton's interpreter multiplies torch.bfloat16 matrices wrongly")
    if (size := max(spec.head_dim, spec.v_head_dim)) > MAX_HEAD_DIM:
        raise UnsupportedError(
            f"the triton backend takes head sizes up to {MAX_HEAD_DIM}, not {size}"
        )


@cache
def _variant(spec: AttentionSpec, tile_size: int) -> Variant:
    """Layers with equal specs get the same object, and so share each step's schedule."""
    return Variant(spec, choose_tiling(spec, tile_size))


class Variant:
    """The three kernels, bound to one spec and one tiling."""

    def __init__(self, spec: AttentionSpec, tiling: Tiling) -> None:
        self.spec, self.tiling = spec, tiling
        self.group = spec.num_heads // spec.num_kv_heads
        behind = min(spec.window or _UNLIMITED, _UNLIMITED) - 1
        self.reach = (behind, 0 if spec.causal else behind)
        programs = processors_and_shared_bytes(spec.device)[0] * tiling.programs_per_processor
        self.target = max(1, programs // spec.num_kv_heads)
        v_block = padded(spec.v_head_dim)
        self._partial_size = tiling.queries * (v_block + PARTIAL_EXTRA.value)

        tile = {"GROUP": self.group, "QUERIES": tiling.queries}
        output = {"KV_HEADS": spec.num_kv_heads, "V_DIM": spec.v_head_dim, "V_BLOCK": v_block}
        dim_main, dim_rest = dim_blocks(spec.head_dim)
        merged_queries = 2 if tiling.queries == 16 else 16
        self.schedule = Kernel(
            schedule,
            spec.device,
            **tile,
            KEYS=tiling.keys,
            MIN_SPLIT_KEYS=tiling.min_split_keys,
            PAGED=spec.page_size is not None,
        )
        self._attend = Kernel(
            attend,
            spec.device,
            **tile,
            **output,
            DIM=spec.head_dim,
            DIM_MAIN=dim_main,
            DIM_REST=dim_rest,
            KEYS=tiling.keys,
            PAGE=spec.page_size or 0,
            CAPPED=spec.softcap is not None,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        self._merge = Kernel(
            merge,
            spec.device,
            **tile,
            **output,
            BLOCK_QUERIES=merged_queries,
            BLOCK_SPLITS=64 // merged_queries,
        )

    def run(self, q: Tensor, k: Tensor, v: Tensor, inputs: PyAttentionInputs) -> Tensor:
        spec, tokens = self.spec, q.shape[0]
        table, strides = paged_view(k, v, inputs)
        key_limit = table.shape[1] * spec.page_size if spec.page_size else k.shape[0]
        plan = inputs.planned((self, tokens, key_limit), _Plan(self, tokens, key_limit))

        programs = plan.capacity * spec.num_kv_heads
        split_programs = min(programs, self.target * spec.num_kv_heads) if plan.may_split else 0
        out = q.new_empty((tokens, spec.num_heads, spec.v_head_dim))
        partials = q.new_empty(split_programs * self._partial_size, dtype=torch.float32)
        self._attend(
            programs,
            (q, k, v, table, plan.items, partials, out),
            (q.stride(), *strides),
            k.shape[0] - 1,
            *self.reach,
            spec.scale,
            spec.softcap or 0.0,
        )
        if split_programs:
            self._merge(split_programs, (plan.items, partials, out), ())
        return out


class _Plan:
    """A step's work items. A graph keeps its plan, whose items are rewritten before each replay."""

    items: Tensor
    capacity = 0
    may_split = False

    def __init__(self, variant: Variant, tokens: int, key_limit: int) -> None:
        self._variant, self._tokens, self._key_limit = variant, tokens, key_limit

    def __call__(self, inputs: PyAttentionInputs) -> _Plan:
        variant = self._variant
        paged = variant.spec.page_size is not None
        cu_seqlens = inputs.cu_seqlens_device
        key_field = inputs.kv_lengths_device if paged else inputs.cu_kv_seqlens_device
        rows = cu_seqlens.shape[0] - 1
        if not self.capacity:
            self._allocate(rows, inputs.max_kv_seqlen or self._key_limit)
        variant.schedule(
            rows + 1,
            (self.items, cu_seqlens, key_field),
            ((*cu_seqlens.stride(), *key_field.stride()),),
            rows,
            self._tokens,
            min(self._key_limit, _UNLIMITED),
            self.capacity,
            variant.target if self.may_split else 0,
            *variant.reach,
        )
        return self

    def _allocate(self, rows: int, longest: int) -> None:
        variant, tiling = self._variant, self._variant.tiling
        # Each row, and the padding, may end in a part of a tile.
        tiles = self._tokens * variant.group // tiling.queries + rows + 1
        tiles = min(tiles, self._tokens * -(-variant.group // tiling.queries))
        most_splits = min(longest, sum(variant.reach) + 1) // tiling.min_split_keys
        self.may_split = min(most_splits, variant.target) > 1
        extra = min(variant.target, tiles * (most_splits - 1)) if self.may_split else 0
        self.capacity = tiles + extra
        shape = (self.capacity, ITEM_SIZE.value)
        self.items = torch.empty(shape, dtype=torch.int32, device=variant.spec.device)
