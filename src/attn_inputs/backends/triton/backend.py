"""What the Triton backend takes, and which variant of its kernels serves a call."""

import math
from functools import cache

import torch
import triton
from torch import Tensor

from attn_inputs._core import PyAttentionInputs
from attn_inputs.backends.protocol import AttentionSpec, KVCache, UnsupportedError
from attn_inputs.backends.triton.hardware import check_gpu
from attn_inputs.backends.triton.tiling import choose_tiling
from attn_inputs.backends.triton.variant import Strides, Variant

_MAX_HEAD_DIM = 256


class TritonBackend:
    """Serves every phase, with or without a cache. It reads no host tensor."""

    def __init__(self, spec: AttentionSpec) -> None:
        _check(spec)
        self._spec = spec
        self._group = spec.num_heads // spec.num_kv_heads
        self._variants: dict[object, Variant] = {}  # hashing the spec on every call is slow

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, inputs: PyAttentionInputs, cache: KVCache | None
    ) -> Tensor:
        k, v = cache or (_tokens_first(k), _tokens_first(v))
        misalignment = (k.data_ptr() | v.data_ptr()) % 16
        key = (self._tile_size(q.shape[0], inputs), k.stride(), v.stride(), misalignment)
        variant = self._variants.get(key)
        if variant is None:
            variant = self._variants[key] = _shared_variant(self._spec, *key)
        return variant.run(q, k, v, inputs)

    def _tile_size(self, tokens: int, inputs: PyAttentionInputs) -> int:
        """Any size is correct; this picks the fastest."""
        mean = tokens * self._group / inputs.batch_size
        if mean > 64:
            return 256 if mean > 4096 else 128
        has_prompts = not inputs.is_target_verify and inputs.max_seqlen * self._group > 16
        return 64 if mean > 16 or has_prompts else 16


def _tokens_first(packed: Tensor) -> Tensor:
    """Kernels are compiled for their keys' strides, which must not change with the token count."""
    token, head, dim = packed.stride()
    if token >= max(head, dim):
        return packed
    return packed.clone(memory_format=torch.contiguous_format)


@cache
def _shared_variant(
    spec: AttentionSpec, tile_size: int, k_strides: Strides, v_strides: Strides, misalignment: int
) -> Variant:
    """Layers with equal specs get the same object, and so share each step's schedule."""
    steps = (spec.head_dim, spec.v_head_dim, *k_strides[:-1], *v_strides[:-1])
    aligned = k_strides[-1] == v_strides[-1] == 1 and not (misalignment or math.gcd(*steps) % 8)
    return Variant(spec, choose_tiling(spec, tile_size, aligned), k_strides, v_strides)


def _check(spec: AttentionSpec) -> None:
    interpreted = triton.knobs.runtime.interpret
    if not interpreted:
        check_gpu("triton", spec.device)
    if spec.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise UnsupportedError(f"the triton backend doesn't take {spec.dtype}")
    if interpreted and spec.dtype == torch.bfloat16:
        raise UnsupportedError("Triton's interpreter multiplies torch.bfloat16 matrices wrongly")
    if (size := max(spec.head_dim, spec.v_head_dim)) > _MAX_HEAD_DIM:
        raise UnsupportedError(
            f"the triton backend takes head sizes up to {_MAX_HEAD_DIM}, not {size}"
        )
