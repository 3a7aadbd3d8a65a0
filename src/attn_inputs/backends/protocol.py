"""What an attention backend is given, and what it owes in return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

import torch

from attn_inputs._native import UnsupportedError as UnsupportedError
from attn_inputs.backends.window import Reach

if TYPE_CHECKING:
    from attn_inputs.container.inputs import PyAttentionInputs

#: Keys and values, each pages × page_size × kv_heads × dim, at any strides.
KVCache: TypeAlias = tuple[torch.Tensor, torch.Tensor]
CacheFormat: TypeAlias = Literal["plain", "fp8_cache", "mla", "mla_fp8"]

#: What a backend can declare, and the words that refuse it.
FEATURES = {
    "window": "window",
    "softcap": "soft cap",
    "non_causal": "non-causal attention",
    "sinks": "sinks",
    "lse": "LSE to return",
    "read_only": "read-only call",
    "fp8_cache": "float8 cache",
    "mla": "absorbed MLA",
    "mla_fp8": "absorbed MLA over the 656-byte format",
}
#: Those of a backend that declares none.
BASIC_FEATURES = frozenset({"window", "softcap", "non_causal"})


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """All that stays fixed between a backend's calls. Hashable, so it can key `planned`.

    Query i of a row sits at p = kv_len − q_len + i. It sees key j if j ≤ p (when `causal`) and
    |p − j| < `window` (when there is one). With `softcap`, a scaled score s becomes
    softcap · tanh(s / softcap).
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    scale: float
    causal: bool
    window: int | None
    softcap: float | None
    dtype: torch.dtype  #: Of q, k, v, the output and a cache that isn't quantised
    device: torch.device
    page_size: int | None  #: The cache's kernel block size; None when there is no cache
    sinks: bool = False
    lse: bool = False
    cache_format: CacheFormat = "plain"

    @property
    def reach(self) -> Reach:
        """How far a query sees to its left and right, from `causal` and `window`."""
        return Reach.of(self.causal, self.window)

    @property
    def is_mla(self) -> bool:
        """Whether the layer is an `MLAAttention`."""
        return self.cache_format in ("mla", "mla_fp8")

    @property
    def features(self) -> frozenset[str]:
        """Those of `FEATURES` that it takes to honour this spec."""
        wanted = {
            "window": self.window is not None,
            "softcap": self.softcap is not None,
            "non_causal": not self.causal,
            "sinks": self.sinks,
            "lse": self.lse,
            self.cache_format: self.cache_format != "plain",
        }
        return frozenset(name for name, is_wanted in wanted.items() if is_wanted)


class Backend(Protocol):
    """Attention for one `AttentionSpec`.

    `Attention` makes a backend at a layer's first call, which may come during a graph's warm-up,
    and keeps it for every layer with the same settings. State that belongs to a step, or to a
    graph, goes in `inputs.planned`.

    A class attribute, `features`, is the set of `FEATURES` that the backend honours. A call that
    needs another never reaches it. With no such attribute, they are the `BASIC_FEATURES`.
    """

    def __init__(self, spec: AttentionSpec) -> None:
        """Raise `UnsupportedError` for a spec that this backend can't honour in full."""

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        inputs: PyAttentionInputs,
        cache: KVCache | None,
    ) -> Any:
        """Return a new, contiguous T × num_heads × v_head_dim tensor.

        `Attention` has checked the arguments against the spec and switched `inputs` to the layer's
        cache group. `q`, `k` and `v` are tokens × heads × dim, at any strides, and T > 0.

        - With a cache, `k` and `v` are the step's new tokens. `Attention` has already written them
          there, so a backend only reads. Its pages are `kv_cache_kernel_block_id`.
        - With none, `k` and `v` hold every key of every row, packed as `cu_kv_seqlens` says.
        - Tokens past `cu_seqlens[-1]` are a graph's padding and must give zeros. Whatever a row
          can't see may be NaN, and must not reach its output.
        - Host fields are read in `inputs.planned` only, and nothing may sync. A step whose
          `lengths_are_bounds` has no exact ones.
        - A graph's warm-up, which has `is_cuda_graph`, is the time to compile what any later step
          could need.

        A kind of step that the backend can't serve raises `UnsupportedError` here. The call differs
        only for a backend that declares more features, and only where they are used:

        - "sinks": a keyword `sinks` has a contiguous float32 logit for each head.
        - "lse": if `spec.lse`, return the output and the natural log of each softmax's denominator,
          contiguous T × num_heads float32. It includes the sink, and is −inf with no keys.
        - "read_only": `k` and `v` are None.
        - "fp8_cache": the cache is float8_e4m3fn. A keyword `kv_scales` has two contiguous float32
          on the device, which the stored keys and values are to be multiplied by.
        - "mla" and "mla_fp8": both items of `cache` are one tensor, pages × page_size × 1 × entry,
          as `ops.write_mla_cache` fills it. Values are the first 512 of each key's 576 elements.
        """
