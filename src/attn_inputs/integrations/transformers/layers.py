"""Makes a twin's layers attend, or mix, through our backends and a cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from attn_inputs.attention import Attention, MLAAttention
from attn_inputs.backends import Backend
from attn_inputs.integrations.transformers.cache import Cache
from attn_inputs.integrations.transformers.latent import LatentLayer
from attn_inputs.integrations.transformers.mends import mend
from attn_inputs.integrations.transformers.probe import Call, MixerCall
from attn_inputs.integrations.transformers.recurrent import RecurrentLayer, is_decode, is_mixer
from attn_inputs.integrations.transformers.step import running

_IMPLEMENTATION = "attn_inputs"


def attach(
    model: PreTrainedModel, calls: Sequence[Call], cache: Cache, backend: str | type[Backend]
) -> None:
    layers = zip(calls, cache.stores, cache.groups, cache.tensors, cache.scales, strict=True)
    for call, store, group, tensors, scales in layers:
        module: Any = model.get_submodule(call.path)
        if isinstance(call, MixerCall):
            module.forward = RecurrentLayer(module, group, tensors)
        elif store.form == "latent":
            heads, width, scale = (call.settings[n] for n in ("num_heads", "head_dim", "scale"))
            absorbed = MLAAttention(
                heads, scale=scale or width**-0.5, window=store.window, group=group, backend=backend
            )
            module.attn_inputs_layer = LatentLayer(module, absorbed, tensors[0], store.dtype)
        else:
            attention = Attention(**call.settings, group=group, backend=backend)
            writes = store.owner is None
            module.attn_inputs_layer = _KeysLayer(attention, tensors, scales, store.dtype, writes)
    mend(model)
    model.set_attn_implementation(_IMPLEMENTATION)


def compile_blocks(model: PreTrainedModel) -> None:
    for block in model.modules():
        if isinstance(block, GradientCheckpointingLayer):
            compiled = torch.compile(block.forward, fullgraph=True, dynamic=True)
            is_recurrent = any(map(is_mixer, block.modules()))
            block.forward = _to_decode(compiled, block.forward) if is_recurrent else compiled


def _to_decode(compiled: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """In other steps, a recurrent layer's work depends on the rows' lengths."""
    return lambda *a, **k: (compiled if is_decode(running.inputs) else plain)(*a, **k)


class _KeysLayer:
    def __init__(
        self,
        attention: Attention,
        cache: Any,
        scales: Tensor | None,
        dtype: torch.dtype,
        writes: bool,
    ) -> None:
        self._attention, self._cache, self._scales = attention, cache or None, scales
        self._dtype, self._writes = dtype, writes

    def __call__(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        dtype = self._dtype
        if not q.dtype == k.dtype == v.dtype == dtype:  # under autocast, or after a cast
            return self(module, q.to(dtype), k.to(dtype), v.to(dtype), sinks).to(v.dtype)
        return self._attention(
            q,
            k if self._writes else None,
            v if self._writes else None,
            running.inputs,
            self._cache,
            sinks=None if sinks is None else sinks.float(),
            kv_scales=self._scales,
        )


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None = None,
    *,
    s_aux: Tensor | None = None,
    **_probed: object,
) -> tuple[Tensor, None]:
    """transformers passes 1 × heads × T × dim, and takes back 1 × T × heads × dim."""
    q, k, v = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    return module.attn_inputs_layer(module, q, k, v, s_aux)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)
