"""Decides what each layer keeps between steps, and in which format."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Literal, NamedTuple

import torch
from transformers import PreTrainedModel

from attn_inputs.backends import (
    BACKENDS,
    BASIC_FEATURES,
    FEATURES,
    Backend,
    UnsupportedError,
    load_backend,
)
from attn_inputs.integrations.transformers import latent
from attn_inputs.integrations.transformers.probe import AttentionCall, Call, Entry, MixerCall
from attn_inputs.ops.mla_layout import ENTRY_SIZES

FP8 = torch.float8_e4m3fn
_HALVES = (torch.float16, torch.bfloat16)
_CACHE_DTYPES = (FP8, *_HALVES, torch.float32, torch.float64)


class Store(NamedTuple):
    """Of one layer. An encoder's layers, and those with an `owner`, have no entries."""

    form: Literal["keys", "latent", "state"]
    entries: tuple[Entry, ...]
    dtype: torch.dtype  # in which the layer attends
    window: int | None = None
    owner: int | None = None  # the layer whose cache it reads

    @property
    def entry_bytes(self) -> int:
        return sum(prod(shape) * dtype.itemsize for shape, dtype in self.entries)

    @property
    def has_scales(self) -> bool:
        return self.form == "keys" and any(dtype == FP8 for _, dtype in self.entries)


def choose_stores(
    model: PreTrainedModel,
    calls: Sequence[Call],
    cache_dtype: torch.dtype | None,
    features: Collection[str],
) -> list[Store]:
    """The smallest that a backend with these `features` can read."""
    if cache_dtype is not None and cache_dtype not in _CACHE_DTYPES:
        raise ValueError(
            f"cache_dtype must be one of {', '.join(map(str, _CACHE_DTYPES))}, not {cache_dtype!r}"
        )
    attentions = [call for call in calls if isinstance(call, AttentionCall)]
    if not all(call.settings["causal"] for call in attentions):
        if len(attentions) < len(calls):
            raise UnsupportedError("an encoder with recurrent layers is not supported")
        if cache_dtype is not None:
            raise ValueError("an encoder has no cache, so it takes no cache_dtype")
        return [Store("keys", (), call.dtype) for call in attentions]
    stores: list[Store] = []
    for call in calls:
        if isinstance(call, MixerCall):
            stores.append(Store("state", call.states, model.dtype))
            continue
        window, stored = call.settings["window"], cache_dtype or call.dtype
        dtype = call.dtype if stored == FP8 else stored
        owner = None if call.owner is None else stores[call.owner]
        if owner and (owner.form, owner.window) == ("keys", window) and "read_only" in features:
            stores.append(Store("keys", (), owner.dtype, window, call.owner))
        elif (
            call.is_latent
            and dtype in _HALVES
            and ("mla_fp8" if stored == FP8 else "mla") in features
            and latent.is_plain(model.get_submodule(call.path).kv_b_proj)
        ):
            width = ENTRY_SIZES["fp8_ds_mla" if stored == FP8 else "none"]
            stores.append(Store("latent", (((width,), stored),), dtype, window))
        else:
            entries = tuple((shape, stored) for shape in _token_shapes(call))
            stores.append(Store("keys", entries, dtype, window))
    return stores


def features_of(backend: str | type[Backend]) -> Collection[str]:
    if backend == "auto":
        return FEATURES
    chosen = load_backend(backend) if isinstance(backend, str) and backend in BACKENDS else backend
    return getattr(chosen, "features", BASIC_FEATURES)


def check_unchanged(stores: Sequence[Store], before: Sequence[Call], now: Sequence[Call]) -> None:
    """Refuse a model whose layers no longer fit the cache that was made for them."""
    if [*map(_layout, before)] != [*map(_layout, now)]:
        raise ValueError(
            "the model's attention layers have changed in number, heads or window since its "
            "cache was made; wrap it again"
        )
    for store, call in zip(stores, now, strict=True):
        if store.form == "latent" and isinstance(call, AttentionCall) and not call.is_latent:
            raise ValueError(
                f"{call.path}.kv_b_proj is no longer linear, as the compressed cache needs it to "
                "be; wrap the model again"
            )


def _layout(call: Call) -> object:
    if isinstance(call, MixerCall):
        return [shape for shape, _ in call.states]
    return call.settings["causal"], call.settings["window"], call.owner, _token_shapes(call)


def _token_shapes(call: AttentionCall) -> list[tuple[int, int]]:
    """Of one token's key, and of its value."""
    return [(call.settings["num_kv_heads"], call.settings[d]) for d in ("head_dim", "v_head_dim")]
