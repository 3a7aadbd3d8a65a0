"""A builder's buffers: its columns, and what the device keeps for each request."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np
import torch

from attn_inputs import _native
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.container.names import suggestion
from attn_inputs.container.source import Records
from attn_inputs.schema.columns import columns_of
from attn_inputs.schema.config import BatchConfig, with_num_blocks
from attn_inputs.schema.extras import as_tensor
from attn_inputs.schema.fields import TENSOR_FIELDS, Shape
from attn_inputs.step.arena import Arena
from attn_inputs.step.shapes import (
    RingShape,
    aligned,
    bytes_of,
    flat_bytes,
    ids_per_slot,
    lanes_for,
    steps_ahead,
)
from attn_inputs.step.transport import Resolution


class HoldsGraphs(Protocol):
    def reset(self) -> None: ...


class StepBuffers(Arena[_native.StepBuffers]):
    def __init__(self, config: BatchConfig, block_tables: Sequence[torch.Tensor] | None) -> None:
        columns = columns_of(config)
        flat = [column for column in columns if not column.is_table]
        groups, rows, requests = len(config.groups), config.max_batch_size, config.max_requests
        own_tables = [c for c in columns if c.extent is Shape.BLOCKS and block_tables is None]
        ids = ids_per_slot(own_tables)
        # A row's request (two words), prefix and unconfirmed, and in each group entry and change.
        words_a_row = 4 + groups * (1 + len(_native.WORDS["RowChange"]))
        ring = RingShape(
            depth=steps_ahead(config.device),
            max_copies=len(flat),
            lanes=lanes_for(max(column.items for column in flat)),
            data_bytes=flat_bytes(columns) + 4 * (rows * words_a_row + ids),
            max_gathers=groups,
            rows=rows,
        )
        kept = sum(4 * requests * (table.shape[1] + 1) for table in own_tables) + 20 * requests
        constants = (len(TENSOR_FIELDS), aligned(8 * (rows + 1)))
        on_device = kept + constants[0] * constants[1]
        super().__init__(
            config, columns, ring, on_device, on_device + groups * requests * _native.REQUEST_BYTES
        )

        zeros = self.transport.zeros
        if block_tables is None:
            tables = [zeros([requests, table.shape[1] + 1], torch.int32) for table in own_tables]
        else:
            tables = list(
                map(self.transport.guard, _checked_tables(block_tables, config, self.device))
            )
        faults = zeros([groups, rows], torch.int32) if block_tables is not None and groups else None
        lengths = zeros([requests + 1], torch.int32)
        reports = zeros([1 + requests + rows], torch.int64, on_host=True)
        one_token = zeros(constants, torch.uint8, on_host=True), zeros(constants, torch.uint8)
        self.transport.connect(self._resolution(reports, faults))
        longest = config.max_seq_len
        self.core = _native.StepBuffers(
            self._setup(),
            limits=(rows, config.max_tokens, longest),
            groups=[
                (
                    g.block_size,
                    g.num_blocks,
                    g.split,
                    min(g.window or longest, longest),
                    g.blocks_for(longest),
                    g.kind == "state",
                )
                for g in config.groups
            ],
            request_tables=tables,
            shown=zeros([max(groups, 1), rows], torch.int32),
            faults=faults,
            records=lengths,
            reports=reports,
            tables=self.table_places,
            one_token=one_token,
            ids_per_slot=ids,
            convert_extra=partial(_converted_extra, config),
        )
        one_token[1].copy_(one_token[0])
        self._records = Records(lengths, reports, self.core.raise_reports)
        self.runners: WeakSet[HoldsGraphs] = WeakSet()

    def set_num_blocks(self, num_blocks: int, group: int) -> None:
        config = with_num_blocks(self.config, group, num_blocks)
        self.core.set_num_blocks(group, config.groups[group].num_blocks, config)
        self.config = config
        for runner in list(self.runners):
            runner.reset()  # a replay would use the new ids in the old cache

    def _resolution(self, reports: torch.Tensor, faults: torch.Tensor | None) -> Resolution:
        config = self.config
        # With no group of their kind these are never written, and any tensor of their type serves.
        fields = dict.fromkeys(("state_source", "state_target"), self.whole("kv_lengths"))
        fields["slot_mapping"] = self.whole("position_ids")
        strides = dict.fromkeys(fields, 0)
        for column in reversed(self.columns):
            if column.field:
                fields[column.name] = self.whole(column.name, column.group)
                strides[column.name] = bytes_of(column) // column.dtype.itemsize
        return Resolution(
            fields,
            reports,
            faults,
            self.table_places,
            cache_groups=len(config.groups_of("cache")),
            slot_stride=strides["slot_mapping"],
            state_groups=len(config.groups_of("state")),
            state_stride=strides["state_source"],
        )

    def records(self) -> Records:
        return self._records

    def raise_refusals(self) -> None:
        if self.core.in_capture():
            raise RuntimeError("validate() waits for the device, so a graph can't hold it")
        self.transport.ring.drain()
        self.core.raise_reports()

    def for_attention(self, inputs: PyAttentionInputs, cached: bool) -> PyAttentionInputs:
        return inputs  # an edited step was checked as it was uploaded

    def note_host_plan(self, inputs: PyAttentionInputs) -> None:
        """A runner asks its containers for their plans."""

    def note_upload(self) -> None:
        """Every container of a step reads the same columns."""


def _checked_tables(
    tables: Sequence[torch.Tensor], config: BatchConfig, device: torch.device
) -> Sequence[torch.Tensor]:
    if not isinstance(tables, list | tuple):
        raise TypeError(f"block_tables must be a list of tensors, not {type(tables).__name__}")
    if len(tables) != len(config.groups):
        raise ValueError(
            f"block_tables has {len(tables)} tables, but the config has {len(config.groups)} groups"
        )
    for number, table in enumerate(tables):
        name = f"block_tables[{number}]"
        if not isinstance(table, torch.Tensor) or table.dtype != torch.int32:
            found = table.dtype if isinstance(table, torch.Tensor) else type(table).__name__
            raise TypeError(f"{name} must be a tensor of torch.int32, not {found}")
        if table.device != device:
            raise _native.PlacementError(
                f"{name} is on {table.device}, but the builder is on {device}"
            )
        if table.ndim != 2 or len(table) < config.max_requests or not table.shape[1]:
            raise ValueError(
                f"{name} has shape {list(table.shape)}, but needs a row for each of"
                f" max_requests={config.max_requests}"
            )
        if table.shape[1] > 1 and table.stride(1) != 1:
            raise ValueError(f"{name} must have each row's ids side by side")
    return [table.detach() for table in tables]  # which keep the memory, whatever is rebound


def _converted_extra(
    config: BatchConfig, name: Any, values: Any, rows: int, tokens: int
) -> torch.Tensor:
    """For what the extension doesn't read itself: narrow floats, rare forms and every mistake."""
    if not isinstance(name, str) or name not in config.extras:
        hint = suggestion(str(name), list(config.extras))
        raise ValueError(f"the config has no extra {name!r}{hint}")
    extra, label = config.extras[name], f"extras[{name!r}]"
    if not isinstance(values, list | tuple | range | np.ndarray | torch.Tensor):
        raise TypeError(
            f"{label} must be a list, an array or a host tensor, not {type(values).__name__}"
        )
    if isinstance(values, torch.Tensor) and not values.is_cpu:
        raise _native.PlacementError(
            f"{label} must be on the host: reading it from {values.device} would sync"
        )
    shape = (rows if extra.per == "rows" else tokens, *extra.shape)
    found: tuple[int, ...] = (len(values),) if getattr(values, "ndim", 1) else ()
    if found == shape[:1]:  # else refused before its values are read
        tensor = as_tensor(values, extra.dtype, label)
        found = tuple(tensor.shape)
        if found == shape or not shape[0]:
            return tensor.reshape(shape)
    raise ValueError(
        f"{label} has shape {list(found)}, but the step's {shape[0]} {extra.per} need {list(shape)}"
    )
