"""`InputsBuilder`: lengths and block ids in, a step's metadata on the device out."""

from collections.abc import Mapping, Sequence
from operator import index
from typing import Any, SupportsIndex, TypeAlias, cast

import numpy as np
import numpy.typing as npt
import torch

from attn_inputs import _native
from attn_inputs._sides import DeviceTensor
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.schema.config import BatchConfig, checked_config
from attn_inputs.schema.fields import PHASES
from attn_inputs.step.step_buffers import StepBuffers

_Array: TypeAlias = npt.NDArray[np.integer[Any]] | torch.Tensor
Integers: TypeAlias = Sequence[SupportsIndex] | _Array
Table: TypeAlias = Sequence[Integers] | _Array
Tables: TypeAlias = Sequence[Table] | _Array
ExtraValues: TypeAlias = Mapping[str, Sequence[Any] | npt.NDArray[Any] | torch.Tensor]

_DECODE, _PREFILL, _TARGET_VERIFY = map(PHASES.index, ("decode", "prefill", "target_verify"))


class Blocks:
    """The blocks that each request owns. Changes reach the device with the request's next step.

    Block 0 is reserved: 0 and −1 both mean "no block".
    """

    def __init__(self, core: _native.StepBuffers) -> None:
        self._core = core

    def assign(self, request_index: SupportsIndex, block_ids: Integers, group: int = 0) -> None:
        """Replace a request's blocks."""
        self._core.assign(request_index, block_ids, group)

    def append(
        self,
        request_indices: Integers | SupportsIndex,
        block_ids: Integers | SupportsIndex,
        group: int = 0,
    ) -> None:
        """Give each request one more block, pairwise. A single request index gets them all."""
        self._core.append(request_indices, block_ids, group)

    def release(self, request_index: SupportsIndex) -> None:
        """Forget a request's blocks in every group, and the length that the device has for it."""
        self._core.release(request_index)


class InputsBuilder:
    """Builds each step's `PyAttentionInputs` and uploads it, with no sync and no allocation.

    A step's blocks come from exactly one of `request_indices` (what `blocks` holds for them),
    `block_ids` (ragged rows or a 2-D table) and `block_ids_by_group`. Built inputs are good until
    the next step. A step that breaks a rule raises `ValueError` and changes nothing.

    >>> builder = InputsBuilder(BatchConfig(8, 64, 64, [CacheGroup(16, 10)], "cpu"))
    >>> builder.prefill([3, 2], [0, 16], block_ids=[[7], [2, 9]]).slot_mapping
    tensor([112, 113, 114, 144, 145])

    Args:
        block_tables: For an engine that keeps its tables on the device: an int32 tensor for each
            group, with a row for each request. Steps read them in place of `blocks`.

    Attributes:
        blocks: The `Blocks` that each request owns.
    """

    def __init__(
        self, config: BatchConfig, block_tables: Sequence[torch.Tensor] | None = None
    ) -> None:
        with torch.inference_mode(False):
            self._buffers = StepBuffers(checked_config(config), block_tables)
        self._build = self._buffers.core.build
        self.blocks = Blocks(self._buffers.core)

    @property
    def config(self) -> BatchConfig:
        """The config that it was made with, or the one that `set_num_blocks` has made of it."""
        return self._buffers.config

    @property
    def device(self) -> torch.device:
        """Where the device sides are."""
        return self._buffers.device

    def set_num_blocks(self, num_blocks: SupportsIndex, group: SupportsIndex = 0) -> None:
        """Raise a group's `num_blocks`, for an engine that sizes its cache by a profiling step.

        `config` is replaced, and requests keep their blocks. This builder's runners drop their
        graphs, so give the model its larger cache before the next `run` or `capture`.
        """
        self._buffers.set_num_blocks(index(num_blocks), index(group))

    def request_state(
        self, dtype: torch.dtype, shape: Sequence[int] = (), fill: float = 0
    ) -> DeviceTensor:
        """A device tensor to index by `request_indices_device`, with a spare row for its padding.

        It is never reset, and the spare row may hold anything.
        """
        with torch.inference_mode(False):
            size = (self.config.max_requests + 1, *shape)
            return cast(DeviceTensor, torch.full(size, fill, dtype=dtype, device=self.device))

    def prefill(
        self,
        input_lengths: Integers,
        prefix_lengths: Integers | None = None,
        request_indices: Integers | None = None,
        *,
        block_ids: Table | None = None,
        block_ids_by_group: Tables | None = None,
        extras: ExtraValues | None = None,
        unconfirmed: Integers | SupportsIndex = 0,
        lookahead: SupportsIndex = 0,
    ) -> PyAttentionInputs:
        """Prompts, chunks, and batches that mix them with decoding or verifying rows.

        Integers may come as lists, ranges, numpy arrays or host tensors.

        Args:
            input_lengths: Each row's new tokens.
            prefix_lengths: Each row's tokens that are cached already. By default, none.
            request_indices: Each row's request, whose blocks come from `blocks`.
            block_ids: Or each row's blocks, if the config has one group.
            block_ids_by_group: Or such a table for each group.
            extras: Values for the config's extras, by name. One that is left out is all padding.
            unconfirmed: How many tokens of each prefix may have been rejected on the device; one
                integer, or one a row.
            lookahead: How many more tokens each row must have blocks for, as `next_decode` needs.
        """
        return self._build(
            self._buffers, _PREFILL, input_lengths, prefix_lengths, request_indices,
            block_ids, block_ids_by_group, extras, unconfirmed, lookahead,
        )  # fmt: skip

    def decode(
        self,
        prefix_lengths: Integers,
        request_indices: Integers | None = None,
        *,
        block_ids: Table | None = None,
        block_ids_by_group: Tables | None = None,
        extras: ExtraValues | None = None,
        unconfirmed: Integers | SupportsIndex = 0,
        lookahead: SupportsIndex = 0,
    ) -> PyAttentionInputs:
        """One new token a row, after its `prefix_lengths` cached ones. Else as `prefill`."""
        return self._build(
            self._buffers, _DECODE, None, prefix_lengths, request_indices,
            block_ids, block_ids_by_group, extras, unconfirmed, lookahead,
        )  # fmt: skip

    def target_verify(
        self,
        input_lengths: Integers,
        prefix_lengths: Integers,
        request_indices: Integers | None = None,
        *,
        block_ids: Table | None = None,
        block_ids_by_group: Tables | None = None,
        extras: ExtraValues | None = None,
        unconfirmed: Integers | SupportsIndex = 0,
        lookahead: SupportsIndex = 0,
    ) -> PyAttentionInputs:
        """A step that checks speculated tokens. It is a `prefill` with `is_target_verify` set."""
        return self._build(
            self._buffers, _TARGET_VERIFY, input_lengths, prefix_lengths, request_indices,
            block_ids, block_ids_by_group, extras, unconfirmed, lookahead,
        )  # fmt: skip
