"""The sizes that graphs are captured at, and the smallest that fits a step."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from operator import index, itemgetter
from typing import Any, Self, SupportsIndex, cast

from attn_inputs.schema.config import BatchConfig
from attn_inputs.schema.fields import PhaseName

TokenCount = SupportsIndex | Sequence[SupportsIndex]  # tokens, or rows and tokens


class Bucket(tuple[Any, ...]):
    """One graph: the phase that it serves, and the rows and tokens that it is padded to.

    It is a tuple of those three. A verify bucket whose rows all have one length has that as a
    fourth item, `verify_length`.
    """

    __slots__ = ()

    def __new__(
        cls, phase: PhaseName, batch_size: int, total_tokens: int, verify_length: int | None = None
    ) -> Self:
        items = phase, batch_size, total_tokens
        return super().__new__(cls, items if verify_length is None else (*items, verify_length))

    @property
    def phase(self) -> PhaseName:
        """One of `"decode"`, `"prefill"` or `"target_verify"`."""
        return cast(PhaseName, self[0])

    @property
    def batch_size(self) -> int:
        """The rows that a step is padded to."""
        return cast(int, self[1])

    @property
    def total_tokens(self) -> int:
        """The tokens that a step is padded to."""
        return cast(int, self[2])

    @property
    def verify_length(self) -> int | None:
        """The tokens in every real row, or None if rows may differ."""
        return self[3] if len(self) > 3 else None

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        names = "phase", "batch_size", "total_tokens", "verify_length"
        return f"Bucket({', '.join(f'{n}={v!r}' for n, v in zip(names, self, strict=False))})"


class Buckets:
    """Each list of buckets is sorted by tokens, then by rows."""

    def __init__(
        self,
        config: BatchConfig,
        batch_sizes: Iterable[SupportsIndex],
        token_counts: Iterable[TokenCount],
        verify_length: SupportsIndex | None,
    ) -> None:
        sizes = {_within("batch_sizes has", n, config, "max_batch_size") for n in batch_sizes}
        self._rows = rows = sorted(sizes)
        # A decode step has a token for each row, so none can fill more rows than `max_tokens`.
        self._decode = [Bucket("decode", size, min(size, config.max_tokens)) for size in rows]
        self.decode_by_rows = [
            self.smallest("decode", size, size) for size in range(config.max_batch_size + 1)
        ]
        pairs = sorted({_pair(entry, rows, config) for entry in token_counts}, key=itemgetter(1, 0))
        self._ragged = {
            phase: [Bucket(phase, *pair) for pair in pairs]
            for phase in cast(list[PhaseName], ["prefill", "target_verify"])
        }
        self.verify_length: int | None = None
        self._uniform: list[Bucket] = []
        if verify_length is not None:
            _within("verify_length is", verify_length, config, "max_seq_len")
            length = _within("verify_length is", verify_length, config, "max_tokens")
            self.verify_length = length
            fitting = sorted({min(size, config.max_tokens // length) for size in rows})
            self._uniform = [Bucket("target_verify", n, n * length, length) for n in fitting]
        ahead = [*self._decode, *self._ragged["prefill"], *self._uniform]
        # Largest first, so that later captures fit in the memory that earlier ones freed.
        self.to_capture_ahead = sorted(ahead, key=itemgetter(2, 1), reverse=True)
        self._all = {*ahead, *self._ragged["target_verify"]}

    def __contains__(self, bucket: Bucket) -> bool:
        return bucket in self._all

    def smallest(
        self, phase: PhaseName, rows: int, tokens: int, verify_length: int | None = None
    ) -> Bucket | None:
        if phase != "decode":
            if phase == "target_verify" and (verify_length == self.verify_length or not rows):
                for bucket in self._uniform:
                    if rows <= bucket[1] and tokens <= bucket[2]:
                        return bucket
            for bucket in self._ragged[phase]:
                if rows <= bucket[1] and tokens <= bucket[2]:
                    return bucket
            if rows:
                return None
        place = bisect_left(self._rows, rows)
        return self._decode[place] if place < len(self._decode) else None

    def largest_like(self, bucket: Bucket) -> Bucket:
        if bucket.phase == "decode":
            return self._decode[-1]
        return (self._uniform if bucket.verify_length else self._ragged[bucket.phase])[-1]

    def most_tokens(self, phase: PhaseName) -> int:
        return max(bucket.total_tokens for bucket in self._all if bucket.phase == phase)

    def settings(self) -> dict[str, object]:
        """What ranks compare, by the runner's arguments."""
        return {
            "batch_sizes": [bucket[1:] for bucket in self._decode],
            "token_counts": [bucket[1:] for bucket in self._ragged["prefill"]],
            "verify_length": [bucket[1:] for bucket in self._uniform],
        }


def _pair(entry: Any, batch_sizes: list[int], config: BatchConfig) -> tuple[int, int]:
    if isinstance(entry, Sequence) or getattr(entry, "ndim", None):
        if len(entry) != 2:
            raise ValueError(f"token_counts has {entry!r}, but a pair is (rows, tokens)")
        rows, tokens = entry
    elif batch_sizes:
        rows, tokens = batch_sizes[-1], entry
    else:
        raise ValueError(f"with no batch_sizes, token_counts takes (rows, tokens), not {entry!r}")
    return (
        _within("token_counts has a row count of", rows, config, "max_batch_size"),
        _within("token_counts has", tokens, config, "max_tokens"),
    )


def _within(subject: str, size: SupportsIndex, config: BatchConfig, limit_name: str) -> int:
    limit = getattr(config, limit_name)
    if not 1 <= index(size) <= limit:
        raise ValueError(f"{subject} {size}, outside 1 to {limit_name}={limit}")
    return index(size)
