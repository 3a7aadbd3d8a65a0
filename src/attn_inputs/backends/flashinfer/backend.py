"""What the FlashInfer backend takes, and which kernel serves a step."""

import torch
from torch import Tensor

from attn_inputs.backends.flashinfer import kernels
from attn_inputs.backends.flashinfer.mla import MlaPlan
from attn_inputs.backends.flashinfer.plan import Keys, Plan
from attn_inputs.backends.packing import (
    check_flash_tensors,
    has_aligned_vectors,
    has_one_query_a_row,
    shared_packer,
    with_aligned_vectors,
)
from attn_inputs.backends.protocol import BASIC_FEATURES, AttentionSpec, KVCache, UnsupportedError
from attn_inputs.backends.results import finish
from attn_inputs.backends.triton.kernel import key_source
from attn_inputs.container.inputs import PyAttentionInputs

_LONG_PROMPT = 64  # mean query tokens a row from which Hopper's kernel is the faster


class FlashInferBackend:
    """Reads keys and values in place if their strides are equal, and a packed copy otherwise."""

    features = BASIC_FEATURES | {"sinks", "lse", "read_only", "fp8_cache", "mla"}

    def __init__(self, spec: AttentionSpec) -> None:
        _check(spec)
        self._spec = spec
        self._has_hopper_kernel = (
            kernels.is_hopper(spec.device)
            and spec.window is None  # it reads whole tiles at the edge, where values may be NaN
            and spec.head_dim == spec.v_head_dim <= 256
            and spec.cache_format == "plain"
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
        k, v = cache or (k, v)
        if self._spec.is_mla:
            table = inputs.kv_cache_kernel_block_id_device
            settings = (kernels.shared_mla_module(self._spec), len(q), len(table), table.shape[1])
            out, lse = inputs.planned(settings, MlaPlan(*settings)).run(q, k, table.contiguous())
        else:
            out, lse = self._attend(q, k, v, inputs, kv_scales)
        return finish(self._spec, out, lse, sinks)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, inputs: PyAttentionInputs, kv_scales: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        spec, tokens, rows = self._spec, q.shape[0], inputs.batch_size
        table, _, key_limit = key_source(k, inputs)
        keys = Keys.GIVEN if spec.page_size is None else Keys.PAGED
        if (
            k.stride() != v.stride()
            or not has_aligned_vectors(k)
            or v.data_ptr() % 16
            or (kv_scales is not None and spec.head_dim != spec.v_head_dim)  # untried in place
            or (keys is Keys.PAGED and rows * key_limit > kernels.MAX_TABLE_TOKENS)
        ):
            pack = shared_packer(spec, spec.head_dim, spec.v_head_dim)
            keys, (k, v, _), kv_scales = Keys.COPIED, pack(k, v, inputs, kv_scales), None
        if keys is Keys.PAGED:
            pages = table.contiguous()
        else:
            pages = torch.arange(k.shape[0], dtype=torch.int32, device=k.device)
            k, v = k.as_strided(*_as_pages(k)), v.as_strided(*_as_pages(v))

        hopper = self._has_hopper_kernel and tokens >= _LONG_PROMPT * rows
        shape = kernels.Shape(rows, tokens, k.shape[1], has_one_query_a_row(inputs))
        settings = (kernels.shared_module(spec, k.dtype, hopper), shape, keys, key_limit)
        plan = inputs.planned(settings, Plan(*settings))
        if kv_scales is None:
            return plan.run(with_aligned_vectors(q), k, v, pages)
        # The kernel takes scales from the host, so the queries and the output are scaled instead.
        # As slices they keep float32; a tensor with no dimension would be rounded to q's type.
        scaled = torch.mul(q, kv_scales[:1], out=q.new_empty(q.shape))
        out, lse = plan.run(scaled, k, v, pages)
        return out.mul_(kv_scales[1:]), lse


def _as_pages(packed: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Sizes and strides with each key as a page. `unsqueeze` could give k and v unequal strides."""
    keys, heads, dim = packed.shape
    return (keys, 1, heads, dim), (packed.stride(0), *packed.stride())


def _check(spec: AttentionSpec) -> None:
    if spec.window is not None and not spec.causal:
        raise UnsupportedError("the flashinfer backend has no window on a non-causal layer")
    if spec.window is not None and spec.is_mla:
        raise UnsupportedError("the flashinfer backend has no window for absorbed MLA")
    if not spec.is_mla and (spec.head_dim, spec.v_head_dim) not in kernels.HEAD_SIZES:
        raise UnsupportedError(
            "the flashinfer backend takes head sizes 64, 128, 256 and 512, or keys of 192 with "
            f"values of 128; not keys of {spec.head_dim} with values of {spec.v_head_dim}"
        )
    check_flash_tensors("flashinfer", spec)
    kernels.check_installed()
