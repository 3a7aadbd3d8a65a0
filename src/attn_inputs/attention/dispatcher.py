"""One call's way to its backend: checks, the layer's cache group, the cache write, attention."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from attn_inputs.attention.settings import Arguments, Settings
from attn_inputs.backends import AttentionSpec, Backend, KVCache
from attn_inputs.backends.checks import check_step, given
from attn_inputs.backends.choice import make_backend
from attn_inputs.container.door import Pages, for_attention
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.kernels import compat
from attn_inputs.ops import kv_cache, mla_cache
from attn_inputs.ops.dispatch import layouts_of
from attn_inputs.ops.mla_layout import with_head

Result: TypeAlias = Tensor | tuple[Tensor, Tensor]  # the output, and the LSE if it was asked for


class Dispatcher:
    """Checks calls and keeps their backends.

    Layers with equal settings share one, so that one compiled block serves them all.
    """

    by_name: ClassVar[WeakValueDictionary[str, Dispatcher]] = WeakValueDictionary()

    def __init__(self, settings: Settings, name: str) -> None:
        self.name, self.v_head_dim = name, settings.v_head_dim
        self._settings = settings
        self._group = settings.group
        self._backends: dict[Hashable, Backend] = {}
        self._latest: dict[Hashable, _CheckedCall] = {}  # for each set of arguments given

    @classmethod
    def shared(cls, settings: Settings) -> Dispatcher:
        backend = settings.backend
        name = repr(settings) if isinstance(backend, str) else f"{settings!r} at {id(backend)}"
        return cls.by_name.setdefault(name, cls(settings, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dispatcher.shared, (self._settings,)

    def run(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        inputs: PyAttentionInputs,
        cache: KVCache | None,
        sinks: Tensor | None,
        kv_scales: Tensor | None,
        return_lse: bool,
    ) -> Result:
        tensors: tuple[Any, ...] = (q, k, v)
        if cache is not None:
            if len(cache) != 2:
                raise ValueError(f"cache must be (k_cache, v_cache), but it has {len(cache)} items")
            cache = cache[0], cache[1]  # it may have come as one tensor
            tensors += cache
        kind: Hashable = cache is None
        if k is None or v is None or sinks is not None or kv_scales is not None or return_lse:
            kind = (kind, k is None, v is None, sinks is None, kv_scales is None, return_lse)
            tensors = tuple([x for x in (*tensors, sinks, kv_scales) if x is not None])
        # A step's layers call alike, so only a call that differs from the last is checked.
        config, call, given_group = inputs.config, self._latest.get(kind), inputs.group
        group = given_group if self._group is None else self._group
        if (
            call is None
            or config is None
            or config is not call.config
            or group != call.group
            or not (call.guard(*tensors) or layouts_of(tensors) == call.layouts)
        ):
            arguments = Arguments(q, k, v, cache, sinks, kv_scales, return_lse)
            spec, backend = self._checked_backend(arguments, inputs, group)
            call = _CheckedCall(config, group, tensors, arguments, spec, backend)
            self._latest[kind] = call
        if given_group != group:
            inputs = inputs.for_group(group)
        if not inputs._is_whole and call.queries:
            inputs = for_attention(inputs, call.pages)
        check_step(inputs, call.queries, call.keys, call.values, cached=cache is not None)
        if not call.queries:
            output = q.new_empty(0, self._settings.num_heads, self.v_head_dim)
            lse = q.new_empty(output.shape[:2], dtype=torch.float32)
            return (output, lse) if return_lse else output
        if k is not None and cache is not None:
            call.write(k, v, *cache, inputs.slot_mapping_device, kv_scales)
        if sinks is None and kv_scales is None:
            return call.attend(q, k, v, inputs, cache)
        return call.attend(q, k, v, inputs, cache, **given(sinks=sinks, kv_scales=kv_scales))

    def _checked_backend(
        self, call: Arguments, inputs: PyAttentionInputs, group: int
    ) -> tuple[AttentionSpec, Backend]:
        is_read_only = call.k is None
        if is_read_only != (call.v is None):
            raise ValueError("give both the new keys and their values, or None for both")
        if is_read_only and call.cache is None:
            raise ValueError("k and v are None, and there is no cache to attend to")
        spec = self._settings.spec_for(call)
        self._settings.check_config(inputs, group, spec.device, call.cache)
        kind = (spec, is_read_only)
        if kind not in self._backends:
            self._backends[kind] = make_backend(self._settings.backend, *kind)
        return spec, self._backends[kind]


def mla_pages(kv_cache: Tensor) -> KVCache:
    """An MLA cache as backends take it."""
    pages = with_head(kv_cache)
    return pages, pages


class _CheckedCall:
    """What serves every call with this config and these layouts of its tensors."""

    def __init__(
        self,
        config: object,
        group: int,
        tensors: tuple[Tensor, ...],
        call: Arguments,
        spec: AttentionSpec,
        backend: Backend,
    ) -> None:
        q, k, v, cache = call[:4]
        self.config, self.group, self.layouts = config, group, layouts_of(tensors)
        self.guard = compat.layout_guard(*tensors)
        self.queries, self.keys, self.values = (len(q if x is None else x) for x in (q, k, v))
        self.pages = cache and Pages(len(cache[0]), cache[0].shape[1], k is not None)
        # Not if inherited, since a subclass's own `attend` must still be called.
        attend_like = cache and vars(type(backend)).get("attend_like")
        self.attend: Callable[..., Result] = (
            attend_like(backend, q, cache) if attend_like else backend.attend
        )
        self.write: Callable[..., None] = _write_mla if spec.is_mla else partial(_write_kv, {})


def _write_kv(
    plans: dict[Hashable, Callable[..., None]],  # by the slots' layout, as the others are fixed
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    kv_scales: Tensor | None,
) -> None:
    """`write_kv_cache`, without reading the layouts a second time."""
    if k_cache.data_ptr() == v_cache.data_ptr() and k.data_ptr() != v.data_ptr():
        raise ValueError("k_cache and v_cache are one tensor, so v would overwrite k")
    tensors: tuple[Tensor, ...] = (k, v, k_cache, v_cache, slots)
    if kv_scales is not None:
        tensors += (kv_scales,)
    if slots is None or compat.dispatch_modes():
        kv_cache.write_kv_cache(*tensors)
        return
    layout = slots.shape, slots.stride()  # the container fixes the dtype and device
    write = plans.get(layout)
    if write is None:
        write = plans[layout] = kv_cache.WRITES.find(tensors)
    write(*tensors)


def _write_mla(
    kv_nope: Tensor, kv_pe: Tensor, pages: Tensor, _: Tensor, slots: Tensor, kv_scales: None
) -> None:
    mla_cache.write_mla_cache(kv_nope, kv_pe, pages, slots, None, mla_cache.quant_of(pages))
