"""What a runner has done so far."""

from dataclasses import dataclass


@dataclass(slots=True)
class RunnerStats:
    """A `GraphRunner`'s `stats`."""

    hits: int = 0  #: Steps that were replayed.
    eager: int = 0  #: Steps that fitted no bucket.
    captures: int = 0  #: Graphs that were captured.
    real_tokens: int = 0  #: The tokens of the replayed steps.
    bucket_tokens: int = 0  #: The same, with their padding.

    @property
    def padding_waste(self) -> float:
        """The share of replayed tokens that were padding."""
        return 1 - self.real_tokens / self.bucket_tokens if self.bucket_tokens else 0.0

    def __str__(self) -> str:
        return (
            f"{self.hits} replays of {self.captures} graphs, {self.eager} eager steps,"
            f" {self.padding_waste:.1%} padding"
        )
