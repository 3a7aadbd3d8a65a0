"""One step's plan for absorbed MLA.

The kernel is given pieces of rows, each no more than one tile of queries. Given whole rows it picks
its grid from their mean length, which a graph would freeze, and drops a key where a tile ends
within a token's heads.
"""

from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attn_inputs.backends.flashinfer.kernels import MAX_TABLE_TOKENS, MLA_TILE, MlaModule
from attn_inputs.backends.packing import has_aligned_vectors, with_aligned_vectors
from attn_inputs.backends.planning import host_lengths
from attn_inputs.backends.protocol import UnsupportedError
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.ops.mla_layout import LATENT, ROPE

Lengths = NDArray[np.int32]


def cut_rows(
    cu_seqlens: Lengths, kv_lengths: Lengths, tokens: int, most: int
) -> tuple[Lengths, Lengths, Lengths]:
    """Pieces of up to `most` tokens: their running sums, and each one's row and keys.

    Tokens past the last row's are a graph's padding. They become one more row, with no keys.
    """
    starts, ends = cu_seqlens, np.append(cu_seqlens[1:], tokens)
    counts = -((starts - ends) // most)
    rows = np.repeat(np.arange(len(counts)), counts)
    tokens_before = (np.arange(len(rows)) - (counts.cumsum() - counts)[rows]) * most
    sums = np.append(starts[rows] + tokens_before, tokens)
    keys = (np.append(kv_lengths, 0) - ends)[rows] + sums[1:]
    return sums.astype(np.int32), rows.astype(np.int32), keys.clip(min=0).astype(np.int32)


class MlaPlan:
    """A graph keeps its plan, whose device memory is rewritten before each replay."""

    def __init__(self, module: MlaModule, tokens: int, rows: int, width: int) -> None:
        self._module, self._tokens, self._rows, self._width = module, tokens, rows, width
        self._piece_tokens = max(MLA_TILE // module.spec.num_heads, 1)
        self._causal = self._piece_tokens > 1  # a lone token sees all its piece's keys
        self._layout: object = None

    def __call__(self, inputs: PyAttentionInputs) -> Self:
        module = self._module
        key_limit = self._width * (module.spec.page_size or 1)
        if self._layout is None:
            self._check_size(key_limit)
            with torch.inference_mode(False):  # a later replay may be outside it
                words = module.workspace.schedule_words
                self._schedule = torch.empty(words, dtype=torch.int32, device=module.spec.device)
        lengths = host_lengths(inputs, key_limit)
        sums, rows, keys = cut_rows(lengths[0], lengths[1], self._tokens, self._piece_tokens)
        columns = [torch.from_numpy(column) for column in (sums, rows * self._width, keys)]
        self._layout = module.plan(self._schedule, columns, self._causal)
        return self

    def _check_size(self, key_limit: int) -> None:
        """For any step of this shape, so that a graph which was captured is never refused."""
        heads, limit = self._module.spec.num_heads, self._module.max_tiles
        pieces = min(self._tokens // self._piece_tokens + self._rows + 1, self._tokens)
        tiles = pieces * -(-heads // (2 * MLA_TILE))  # with more than a tile, programs pair up
        if tiles > limit:
            raise UnsupportedError(
                f"the flashinfer backend's MLA kernel takes {limit:,} tiles of queries a step, and "
                f"{self._tokens:,} tokens of {heads} heads may need {tiles:,}"
            )
        if (self._rows + 1) * key_limit > MAX_TABLE_TOKENS:
            raise UnsupportedError(
                f"the flashinfer backend's MLA kernel counts a block table's slots in 32 bits, and "
                f"this one has {self._rows:,} rows of {key_limit:,}"
            )

    def run(self, q: Tensor, cache: Tensor, pages: Tensor) -> tuple[Tensor, Tensor | None]:
        module, entries = self._module, cache.squeeze(2)
        if not has_aligned_vectors(entries):
            raise UnsupportedError(
                "the flashinfer backend needs each entry of an MLA cache contiguous and on a "
                f"16-byte boundary; this cache's strides are {entries.stride()}"
            )
        out = q.new_empty((*q.shape[:2], LATENT))
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if module.spec.lse else None
        scratch = q.new_empty(module.workspace.scratch_bytes, dtype=torch.uint8)
        queries = with_aligned_vectors(q).split_with_sizes([LATENT, ROPE], 2)
        keys = entries.split_with_sizes([LATENT, ROPE], 2)
        planned = (scratch, self._schedule, self._layout)
        module.run(planned, (*queries, *keys, pages), out, lse, self._causal)
        return out, lse
