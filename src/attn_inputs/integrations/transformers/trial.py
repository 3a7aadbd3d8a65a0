"""Two short rows, run packed on a scratch twin and a small cache of their own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor
from transformers import PreTrainedModel

from attn_inputs.backends import Backend
from attn_inputs.integrations.transformers import support
from attn_inputs.integrations.transformers.cache import Cache
from attn_inputs.integrations.transformers.layers import attach
from attn_inputs.integrations.transformers.probe import Call
from attn_inputs.integrations.transformers.step import run_packed
from attn_inputs.integrations.transformers.stores import Store, choose_stores
from attn_inputs.integrations.transformers.twin import scratch
from attn_inputs.schema.config import BatchConfig, CacheGroup, StateGroup
from attn_inputs.step.builder import InputsBuilder

_LONGEST = 7

# A step's rows: for each, which of the two it is, and its first token and the one after its last.
Step = list[tuple[int, int, int]]


class Trial:
    """Its cache is neither quantised nor compressed, since those round as the model never does.

    Attributes:
        rows: The token ids of each row. The first is the longer.
        steps: For a decoder a prefill, a further chunk and a decode.
    """

    def __init__(
        self,
        source: PreTrainedModel,
        calls: Sequence[Call],
        config: BatchConfig,
        stores: Sequence[Store],
        backend: str | type[Backend],
    ) -> None:
        self.source, self._calls = source, calls
        self._stores = choose_stores(source, calls, None, features=())
        is_alike = [(s.form, s.dtype) for s in stores] == [(s.form, s.dtype) for s in self._stores]
        self._backend = backend if is_alike else "sdpa"  # which serves any sizes and dtype
        self._padding_id = support.position_padding_id(source)
        self._is_decoder = any(store.entries for store in stores)
        longest = max(2, min(_LONGEST, config.max_seq_len))
        self.rows = [*self._random_ids(longest + (longest + 1) // 2).split(longest)]
        self.steps = self._cut([len(row) for row in self.rows])
        groups = [_shrunk(group, longest) for group in config.groups if self._is_decoder]
        self._config = BatchConfig(
            2, 2 * longest, longest, groups, config.device, layer_to_group=config.layer_to_group
        )

    @contextmanager
    def packed(self) -> Iterator[PreTrainedModel]:
        """A twin to `run` the steps on, in order."""
        self._cache, self._builder = Cache(self._config, self._stores), InputsBuilder(self._config)
        for tensors in self._cache.tensors:
            for tensor in tensors:
                tensor.zero_()
        for number, group in enumerate(self._config.groups):
            for row in 0, 1:
                self._builder.blocks.assign(row, range(1 + row, group.num_blocks, 2), number)
        with scratch(self.source) as model:
            attach(model, self._calls, self._cache, self._backend)
            yield model

    def run(self, model: PreTrainedModel, step: Step) -> Tensor:
        rows, starts, ends = zip(*step, strict=True)
        if self._is_decoder and step is self.steps[-1]:
            inputs = self._builder.decode(starts, rows)
        else:
            lengths = [end - start for start, end in zip(starts, ends, strict=True)]
            inputs = self._builder.prefill(lengths, starts, rows)
        ids = {"input_ids": torch.cat([self.rows[row][start:end] for row, start, end in step])}
        return run_packed(model, inputs, inputs.position_ids_device, ids, self._padding_id)

    def peaks(self) -> list[list[float]]:
        """The largest magnitude in each tensor of each layer's cache, after the steps."""
        with self.packed() as model:
            for step in self.steps:
                self.run(model, step)
        return [[float(x.abs().max()) for x in tensors] for tensors in self._cache.tensors]

    def _random_ids(self, count: int) -> Tensor:
        config = self.source.config.get_text_config()
        size, padding = config.vocab_size, getattr(config, "pad_token_id", None)
        ids = torch.randint(size, [count], generator=torch.Generator().manual_seed(0), device="cpu")
        if padding is not None:  # its embedding is zeros, and RoBERTa's positions skip it
            ids[ids == padding] = (padding + 1) % size
        return ids.to(self.source.device)

    def _cut(self, lengths: list[int]) -> list[Step]:
        if not self._is_decoder:
            whole = [(row, 0, length) for row, length in enumerate(lengths)]
            return [whole, whole[::-1]]
        by_row = (
            [(row, *ends) for ends in pairwise([0, length // 2, length - 1, length])]
            for row, length in enumerate(lengths)
        )
        steps = ([*step] for step in zip(*by_row, strict=True))
        return [step for step in steps if any(start < end for _, start, end in step)]


def _shrunk(group: CacheGroup | StateGroup, tokens: int) -> CacheGroup | StateGroup:
    """With room for two rows. A backend may serve only the group's size of block."""
    if isinstance(group, StateGroup):
        return StateGroup(3)
    return group.model_copy(update={"num_blocks": 1 + 2 * group.blocks_for(tokens)})
