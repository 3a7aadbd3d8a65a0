"""The situations that every backend is checked in."""

from dataclasses import dataclass, replace

from attn_inputs.backends.protocol import CacheFormat
from attn_inputs.testing.random_batches import Batch


@dataclass(frozen=True, kw_only=True)
class Case:
    """A layer, and the steps that it is run through, in order."""

    steps: tuple[Batch, ...]
    num_heads: int = 4
    num_kv_heads: int = 2
    head_dim: int = 64
    v_head_dim: int | None = None
    scale: float | None = None
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    lse: bool = False
    cached: bool = True
    #: Either of MLA's formats makes the layer an `MLAAttention`, whose sizes are fixed.
    cache_format: CacheFormat = "plain"
    #: The cache holds the new tokens already, and k and v are None.
    read_only: bool = False
    pages_per_block: int = 1
    #: Heads come before tokens in the cache, and q, k and v are slices of wider projections.
    strided: bool = False
    #: The steps go through a `GraphRunner`.
    replayed: bool = False
    #: On a GPU the steps are run again while it is held back, and the first may not sync.
    queued: bool = False

    @property
    def is_mla(self) -> bool:
        """Whether the layer is an `MLAAttention`."""
        return self.cache_format in ("mla", "mla_fp8")


def _decode(*prefixes: int) -> Batch:
    return Batch("decode", [1] * len(prefixes), prefixes)


_PROMPTS = Batch("prefill", [17, 1, 0, 70, 16], [0] * 5)
_ONE_TOKEN_PROMPTS = Batch("prefill", [1, 1], [0, 0])
_CHUNKS = Batch("prefill", [33, 5, 16], [16, 47, 64])
_MIXED = Batch("prefill", [1, 20, 1, 0, 9], [40, 0, 15, 7, 33])
_EMPTY_ROWS = Batch("prefill", [0, 3, 0, 0, 2, 0], [0, 5, 20, 0, 0, 16])
_VERIFY = Batch("target_verify", [4, 4, 2], [14, 31, 70])
_DECODE = _decode(0, 15, 16, 17, 47, 100)
_EMPTY = _decode()
_PHASES = (_DECODE, _MIXED)
# The long row is one whose keys a kernel may split.
_ALL_PHASES = (_DECODE, _MIXED, _VERIFY, _decode(700, 2), _EMPTY_ROWS)
_ABSORBED = Case(steps=_ALL_PHASES, num_heads=16, scale=192**-0.5, cache_format="mla", queued=True)

_EAGER = {
    "prefill": Case(steps=(_PROMPTS, _ONE_TOKEN_PROMPTS)),
    "chunks": Case(steps=(_CHUNKS,)),
    # A graph is captured on short rows, then the batch grows, shrinks and empties.
    "decode": Case(
        steps=(_decode(2, 1), _DECODE, _decode(130, 31, 32), _EMPTY, _decode(5)), queued=True
    ),
    "verify": Case(steps=(_VERIFY, Batch("target_verify", [3], [30]))),
    "mixed": Case(steps=(_MIXED, _CHUNKS, _ONE_TOKEN_PROMPTS), queued=True),
    "empty rows": Case(steps=(_EMPTY_ROWS, Batch("prefill", [0, 0], [3, 0]), _EMPTY)),
    "long rows": Case(steps=(_decode(3), _decode(1100, 2, 520), Batch("prefill", [140], [600]))),
    "window 17": Case(steps=(_DECODE, _CHUNKS, _VERIFY), window=17),
    "cacheless": Case(steps=(_PROMPTS, _ONE_TOKEN_PROMPTS), cached=False, queued=True),
    "encoder": Case(steps=(_PROMPTS, _ONE_TOKEN_PROMPTS), cached=False, causal=False),
    "sinks": Case(steps=_ALL_PHASES, sinks=True, queued=True),
    "LSE": Case(steps=(*_ALL_PHASES, _EMPTY), lse=True),
    "read-only": Case(steps=_ALL_PHASES, read_only=True),
    "fp8 cache": Case(steps=_ALL_PHASES, cache_format="fp8_cache", queued=True),
    "absorbed MLA": _ABSORBED,
    "absorbed MLA, 656 bytes": replace(_ABSORBED, cache_format="mla_fp8"),
}
_EAGER_ONLY = {
    **{f"window {w}": Case(steps=(_DECODE, _CHUNKS), window=w) for w in (1, 15, 16, 32)},
    "window wider than the rows": Case(steps=_PHASES, window=4096),
    "non-causal": Case(steps=(_MIXED, _VERIFY), causal=False),
    "cacheless window": Case(steps=(_PROMPTS,), cached=False, window=16),
    "encoder window": Case(steps=(_PROMPTS,), cached=False, causal=False, window=9),
    "cacheless prefixes": Case(steps=(_MIXED, _DECODE), cached=False),
    "soft cap": Case(steps=_PHASES, softcap=1.5),
    "scale": Case(steps=_PHASES, scale=0.2),
    "a key head for each head": Case(steps=_PHASES, num_heads=2, num_kv_heads=2),
    "one key head": Case(steps=_PHASES, num_heads=8, num_kv_heads=1),
    "three heads to a key head": Case(steps=_PHASES, num_heads=6, num_kv_heads=2),
    **{f"head size {d}": Case(steps=_PHASES, head_dim=d) for d in (80, 128, 256, 320, 512)},
    "MLA": Case(steps=(_MIXED, _CHUNKS), head_dim=192, v_head_dim=128),
    "MLA window": Case(steps=(_MIXED, _CHUNKS), head_dim=192, v_head_dim=128, window=16),
    "MLA cacheless": Case(
        steps=(_MIXED, _CHUNKS), head_dim=192, v_head_dim=128, window=16, cached=False
    ),
    "kernel blocks": Case(steps=_PHASES, pages_per_block=2, window=20),
    "strided": Case(steps=_PHASES, strided=True),
    "sinks and LSE": Case(steps=_ALL_PHASES, sinks=True, lse=True, window=17, softcap=1.5),
    "cacheless sinks and LSE": Case(steps=(_PROMPTS, _MIXED), sinks=True, lse=True, cached=False),
    "non-causal LSE": Case(steps=(_MIXED, _VERIFY), lse=True, causal=False),
    "fp8 cache, soft cap": Case(steps=_PHASES, cache_format="fp8_cache", softcap=1.5, window=17),
    "fp8 cache, strided": Case(steps=_PHASES, cache_format="fp8_cache", strided=True),
    "fp8 cache, read-only, sinks and LSE": Case(
        steps=_PHASES, cache_format="fp8_cache", read_only=True, sinks=True, lse=True
    ),
    "absorbed MLA, window and LSE": replace(_ABSORBED, steps=_PHASES, window=17, lse=True),
    "absorbed MLA, 128 heads": replace(_ABSORBED, steps=(_DECODE, _VERIFY), num_heads=128),
    "absorbed MLA, 656 bytes, window and LSE": replace(
        _ABSORBED, steps=_PHASES, cache_format="mla_fp8", window=17, lse=True, strided=True
    ),
}

#: Every `Case` that `check_backend` runs by default, by name.
CASES = {
    **_EAGER,
    **_EAGER_ONLY,
    **{f"{name}, replayed": replace(case, replayed=True) for name, case in _EAGER.items()},
}
