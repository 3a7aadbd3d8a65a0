"""Valid steps for any `BatchConfig`, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import TYPE_CHECKING

from attn_inputs.schema.fields import PHASES, PhaseName, check_phase

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

    from attn_inputs.container.inputs import PyAttentionInputs
    from attn_inputs.schema.config import BatchConfig, Group
    from attn_inputs.step.builder import InputsBuilder

_MAX_DRAFT = 8


@dataclass(frozen=True)
class Batch:
    """One step's arguments. `block_ids_by_group[g][row]` lists a row's blocks, 0 for none."""

    phase: PhaseName
    input_lengths: Sequence[int]
    prefix_lengths: Sequence[int]
    block_ids_by_group: Sequence[Sequence[Sequence[int]]] = ()

    def build(self, builder: InputsBuilder) -> PyAttentionInputs:
        """Make this the builder's next step."""
        tables = self.block_ids_by_group or None
        if self.phase == "decode":
            return builder.decode(self.prefix_lengths, block_ids_by_group=tables)
        call = builder.prefill if self.phase == "prefill" else builder.target_verify
        return call(self.input_lengths, self.prefix_lengths, block_ids_by_group=tables)


def random_batch(
    config: BatchConfig, seed: int | Random = 0, phase: PhaseName | None = None
) -> Batch:
    """A step that fits `config`. It favours the hard cases: empty rows and batches, lengths at
    block edges and limits, scattered blocks, and blocks that have left a group's window.
    """
    if phase is not None:
        check_phase(phase)
    rng = seed if isinstance(seed, Random) else Random(seed)
    phase = phase or rng.choice(PHASES)
    free_blocks = [group.num_blocks - 1 for group in config.groups]
    free_tokens = config.max_tokens
    input_lengths, prefix_lengths = [], []
    for _ in range(rng.randint(0, config.max_batch_size)):
        room = (free * g.block_size for free, g in zip(free_blocks, config.groups, strict=True))
        longest = min([config.max_seq_len, *room])
        most = min(longest, free_tokens, _MAX_DRAFT if phase == "target_verify" else longest)
        if most == 0:
            break
        new = 1 if phase == "decode" else _length(rng, 0, most, config)
        # With no cache there is nowhere to keep a prefix.
        total = _length(rng, new, longest, config) if config.groups else new
        input_lengths.append(new)
        prefix_lengths.append(total - new)
        free_tokens -= new
        for index, group in enumerate(config.groups):
            free_blocks[index] -= group.blocks_for(total)
    return place_blocks(Batch(phase, input_lengths, prefix_lengths), config, rng)


def batches(config: BatchConfig, phase: PhaseName | None = None) -> SearchStrategy[Batch]:
    """A hypothesis strategy for `random_batch`. Failures shrink towards few, short rows."""
    from hypothesis.strategies import randoms

    return randoms().map(lambda rng: random_batch(config, rng, phase))


def place_blocks(batch: Batch, config: BatchConfig, seed: int | Random = 0) -> Batch:
    """`batch`, with randomly chosen blocks for just the tokens that its rows can see."""
    # One draw, so that hypothesis doesn't spend its examples on block ids.
    rng = Random(seed.getrandbits(32) if isinstance(seed, Random) else seed)
    return replace(batch, block_ids_by_group=[_table(batch, g, rng) for g in config.groups])


def first_visible(prefix: int, window: int | None) -> int:
    """The earliest position that a row's new tokens can see."""
    return 0 if window is None else max(prefix - window + 1, 0)


def _table(batch: Batch, group: Group, rng: Random) -> list[list[int]]:
    spans = [
        (first_visible(prefix, group.window) // group.block_size, group.blocks_for(prefix + new))
        for new, prefix in zip(batch.input_lengths, batch.prefix_lengths, strict=True)
    ]
    needed = sum(end - first for first, end in spans)
    if needed >= group.num_blocks:
        raise ValueError(f"the batch needs {needed} blocks, but only {group.num_blocks - 1} exist")
    free = rng.sample(range(1, group.num_blocks), needed)
    return [[0] * first + [free.pop() for _ in range(first, end)] for first, end in spans]


def _length(rng: Random, low: int, high: int, config: BatchConfig) -> int:
    """A length in [low, high]: anywhere, near the low end, or within 1 of a block's edge."""
    length = rng.randint(low, high)
    kind = rng.randrange(4)
    if kind == 1:
        length = low + length % 3
    elif kind == 2 and config.groups:
        length -= length % rng.choice(config.groups).block_size + rng.randint(-1, 1)
    return min(max(length, low), high)
