"""A layer's settings, and what they demand of a call's tensors and of its step's config."""

from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from attn_inputs.backends import BACKENDS
from attn_inputs.backends.protocol import AttentionSpec, CacheFormat, KVCache
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.ops.checks import check_kv_scales, check_output, check_same_device, check_shape

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Arguments(NamedTuple):
    q: Tensor
    k: Tensor | None
    v: Tensor | None
    cache: KVCache | None
    sinks: Tensor | None
    kv_scales: Tensor | None
    return_lse: bool


class Settings(BaseModel):
    """The arguments of `Attention`."""

    model_config = ConfigDict(frozen=True, title="Attention")

    num_heads: PositiveInt
    num_kv_heads: PositiveInt
    head_dim: PositiveInt
    v_head_dim: PositiveInt
    scale: _Positive | None
    causal: bool
    window: PositiveInt | None
    softcap: _Positive | None
    group: NonNegativeInt | None
    backend: str | type[Any]

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_heads ({self.num_heads}) must be a multiple of num_kv_heads "
                f"({self.num_kv_heads})"
            )
        if self.backend not in ("auto", *BACKENDS) and not hasattr(self.backend, "attend"):
            raise ValueError(
                f"backend must be auto, {', '.join(BACKENDS)} or a class with an `attend` method, "
                f"not {self.backend!r}"
            )
        return self

    def spec_for(self, call: Arguments) -> AttentionSpec:
        """Raises if the tensors don't fit the layer or each other."""
        cache_format = self._check_tensors(call)
        return AttentionSpec(
            **self.model_dump(exclude={"scale", "group", "backend"}),
            scale=self.scale or self.head_dim**-0.5,
            dtype=call.q.dtype,
            device=call.q.device,
            page_size=None if call.cache is None else call.cache[0].shape[1],
            sinks=call.sinks is not None,
            lse=bool(call.return_lse),
            cache_format=cache_format,
        )

    def _check_tensors(self, call: Arguments) -> CacheFormat:
        q, k, v, cache, sinks, kv_scales, _ = call
        key, value = (self.num_kv_heads, self.head_dim), (self.num_kv_heads, self.v_head_dim)
        new = {} if k is None or v is None else {"k": k, "v": v}
        stored = {} if cache is None else {"k_cache": cache[0], "v_cache": cache[1]}
        check_same_device(q=q, **new, **stored)
        if not q.is_floating_point() or q.dtype.itemsize == 1:
            raise ValueError(
                f"q must hold floating-point numbers of 16 bits or more, not {q.dtype}"
            )
        if kv_scales is not None:
            if cache is None:
                raise ValueError("kv_scales are for a float8_e4m3fn cache, but there is no cache")
            check_kv_scales(kv_scales, *cache)
        elif cache is not None and cache[0].dtype == torch.float8_e4m3fn:
            raise ValueError(
                "a float8_e4m3fn cache needs kv_scales, such as torch.ones(2, device=q.device)"
            )
        for name, tensor in (new | stored if kv_scales is None else new).items():
            if tensor.dtype != q.dtype:
                raise ValueError(f"{name} is {tensor.dtype}, but q is {q.dtype}")
        check_shape("q", q, ("tokens", self.num_heads, self.head_dim))
        for (name, tensor), heads in zip(new.items(), (key, value), strict=False):
            check_shape(name, tensor, ("tokens", *heads))
        if cache is not None:
            check_shape("k_cache", cache[0], ("kernel blocks", "kernel_block_size", *key))
            check_shape("v_cache", cache[1], (*cache[0].shape[:2], *value))
        if sinks is not None:
            check_same_device(q=q, sinks=sinks)
            check_output("sinks", sinks, (self.num_heads,), torch.float32)
        return "plain" if kv_scales is None else "fp8_cache"

    def check_config(
        self, inputs: PyAttentionInputs, number: int, device: torch.device, cache: KVCache | None
    ) -> None:
        """Refuse a cache that the step's slots would overrun, or that drops keys still in view."""
        if inputs.device.type != device.type or inputs.device.index not in (None, device.index):
            raise ValueError(f"q is on {device}, but the inputs are for {inputs.device}")
        if cache is None or inputs.config is None:
            return
        groups = inputs.config.groups
        if number >= len(groups):
            raise ValueError(
                f"the layer's cache is in group {number}, but the config has {len(groups)} "
                "cache groups"
            )
        group = groups[number]
        if group.kind == "state":
            raise ValueError(
                f"the layer's cache is in group {number}, which is a StateGroup and holds no keys;"
                " pass group= with the number of a CacheGroup"
            )
        pages, page_size = cache[0].shape[:2]
        if page_size != group.kernel_block_size:
            raise ValueError(
                f"the cache's blocks hold {page_size} tokens, but group {number} has "
                f"kernel_block_size={group.kernel_block_size}"
            )
        needed = group.num_blocks * group.split
        if pages < needed:
            raise ValueError(
                f"the cache has {pages} kernel blocks, but group {number} addresses {needed}"
            )
        reach = inputs.config.max_seq_len
        if group.window is not None and min(self.window or reach, reach) > group.window:
            raise ValueError(
                f"the layer's window ({self.window}) is wider than that of cache group "
                f"{number}, which keeps {group.window} tokens"
            )
