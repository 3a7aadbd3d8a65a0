"""What the Triton backend takes, and which variant of its kernels serves a call."""

import math
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from typing import Any

import torch
import triton
from torch import Tensor

from attn_inputs.backends.checks import check_gpu
from attn_inputs.backends.protocol import FEATURES, AttentionSpec, KVCache, UnsupportedError
from attn_inputs.backends.triton.kernel import key_source
from attn_inputs.backends.triton.tiling import TILE_SIZES, choose_tiling, is_quantised
from attn_inputs.backends.triton.variant import Step, Strides, Variant
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.ops.mla_layout import check_alignment

_MAX_HEAD_DIM = 512
_MAX_LAYOUTS = 4096  # with no cache, each count of keys is one


class TritonBackend:
    """Serves every phase, with or without a cache. It reads no host tensor."""

    features = frozenset(FEATURES)

    def __init__(self, spec: AttentionSpec) -> None:
        _check(spec)
        # Layers with equal layouts get the same object, and so share each step's schedule.
        self._with_layouts = lru_cache(_MAX_LAYOUTS)(partial(_WithLayouts, spec))

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        inputs: PyAttentionInputs,
        cache: KVCache | None,
        **options: Tensor,
    ) -> Any:
        if cache is None:
            k, v = _tokens_first(k), _tokens_first(v)
        return self.attend_like(q, cache or (k, v))(q, k, v, inputs, cache, **options)

    def attend_like(self, q: Tensor, cache: KVCache) -> Callable[..., Any]:
        """`attend` for tensors of these shapes and strides, which it then needn't read."""
        k, v = cache
        return self._with_layouts(q.stride(), k.shape, k.stride(), v.stride()).attend


class _WithLayouts:
    """A graph keeps this, as the maker of its plan, so it holds no tensor."""

    def __init__(
        self,
        spec: AttentionSpec,
        q_strides: Strides,
        k_shape: torch.Size,
        k_strides: Strides,
        v_strides: Strides,
    ) -> None:
        self._spec, self._group = spec, spec.num_heads // spec.num_kv_heads
        self._q_strides, self._k_shape, self._strides = q_strides, k_shape, (k_strides, v_strides)
        self._planners = [partial(self._plan, aligned) for aligned in (False, True)]
        self._has_scales = spec.cache_format == "mla_fp8"
        self._warmed: set[Hashable] = set()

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
        table = k  # with no cache, it is never read
        if cache is not None:
            (k, v), table = cache, inputs.kv_cache_kernel_block_id_device
        aligned = not (k.data_ptr() | v.data_ptr()) & 15
        if self._has_scales and (k.data_ptr() | self._strides[0][0] | self._strides[0][1]) % 4:
            check_alignment(k)
        if inputs.is_cuda_graph:
            self._warm_up(q, k, v, inputs, aligned)
        plan = self._planners[aligned]
        return inputs.planned(plan, plan, on_device=True).run(q, k, v, table, sinks, kv_scales)

    def _plan(self, aligned: bool, inputs: PyAttentionInputs) -> Step:
        has_prompts = not inputs.is_target_verify and inputs.max_seqlen * self._group > 16
        size = _tile_size(inputs.total_tokens * self._group / inputs.batch_size, has_prompts)
        variant = _shared_variant(self._spec, size, *self._strides, aligned)
        return variant.plan(inputs, self._q_strides, self._k_shape)

    def _warm_up(
        self, q: Tensor, k: Tensor, v: Tensor, inputs: PyAttentionInputs, aligned: bool
    ) -> None:
        """Compile for every step that the config allows, so that none stalls a server."""
        config = inputs.config
        longest = min(config.max_tokens, config.max_seq_len) if config else inputs.total_tokens
        largest = _tile_size(longest * self._group, has_prompts=False)
        key = (aligned, largest, key_source(k, inputs)[1])
        if key not in self._warmed:
            for size in TILE_SIZES[: TILE_SIZES.index(largest) + 1]:
                _shared_variant(self._spec, size, *self._strides, aligned).compile(inputs, q, k, v)
            self._warmed.add(key)


def _tile_size(mean_queries: float, has_prompts: bool) -> int:
    """Any size is correct; this picks the fastest."""
    if mean_queries > 64:
        return 256 if mean_queries > 4096 else 128
    return 64 if mean_queries > 16 or has_prompts else 16


def _tokens_first(packed: Tensor) -> Tensor:
    """Kernels are compiled for their keys' strides, which must not change with the token count."""
    token, head, dim = packed.stride()
    if token >= max(head, dim):
        return packed
    return packed.clone(memory_format=torch.contiguous_format)


@cache
def _shared_variant(
    spec: AttentionSpec,
    tile_size: int,
    k_strides: Strides,
    v_strides: Strides,
    starts_aligned: bool,
) -> Variant:
    """Layers with equal specs get the same object, and so share its binaries."""
    steps = (spec.head_dim, spec.v_head_dim, *k_strides[:-1], *v_strides[:-1])
    is_contiguous = k_strides[-1] == v_strides[-1] == 1
    in_16_bytes = 16 if is_quantised(spec) else 8
    aligned = is_contiguous and starts_aligned and not math.gcd(*steps) % in_16_bytes
    return Variant(spec, choose_tiling(spec, tile_size, aligned), k_strides, v_strides)


def _check(spec: AttentionSpec) -> None:
    interpreted = triton.knobs.runtime.interpret
    if not interpreted:
        check_gpu("triton", spec.device)
    if spec.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise UnsupportedError(f"the triton backend doesn't take {spec.dtype}")
    if interpreted and spec.dtype == torch.bfloat16:
        raise UnsupportedError("Triton's interpreter multiplies torch.bfloat16 matrices wrongly")
    if (size := max(spec.head_dim, spec.v_head_dim)) > _MAX_HEAD_DIM and not spec.is_mla:
        raise UnsupportedError(
            f"the triton backend takes head sizes up to {_MAX_HEAD_DIM}, not {size}"
        )
