"""`reject` and `next_decode`: a step moves on by counts that only the device knows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attn_inputs import _native
from attn_inputs.container.memory import uploaded
from attn_inputs.container.plans import watch_lengths
from attn_inputs.kernels.graphs import HostLaunch
from attn_inputs.schema.fields import SCALARS, TENSOR_FIELDS, Shape
from attn_inputs.schema.model import MAX_INT32

if TYPE_CHECKING:
    from attn_inputs.container.inputs import PyAttentionInputs

# The fields that a next decode holds itself.
OWN_FIELDS = tuple(
    field
    for field in TENSOR_FIELDS
    if field.shape in (Shape.ROWS, Shape.BOUNDS, Shape.TOKENS)
    and field.name != "request_indices"
    and field.only_in != "state"
)
_NARROW = [f.name for f in OWN_FIELDS if f.dtype == "int32" and f.shape is not Shape.BOUNDS]
_BOUNDS = [field.name for field in OWN_FIELDS if field.shape is Shape.BOUNDS]
_WIDE = [field.name for field in OWN_FIELDS if field.dtype == "int64" and not field.by_group]
_ALIGNMENT = 32  # items, so that every field starts on 128 bytes
_COUNT_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class _OnCpu:
    """The calls of `device_formulas`, through the host's formulas."""

    @staticmethod
    def reject(*tensors: Tensor) -> None:
        HostLaunch(_native.reject)(*tensors[:-1], tensors[-1].long().contiguous())

    @staticmethod
    def next_decode(
        step: Sequence[Tensor], counts: Tensor | None, outputs: dict[str, Tensor], *scalars: Any
    ) -> None:
        counts = None if counts is None else counts.long().contiguous()
        HostLaunch(_native.next_decode)(*step, counts, *scalars, **outputs)


def formulas_for(device: torch.device) -> Any:
    if device.type == "cpu":
        return _OnCpu
    from attn_inputs.container import device_formulas

    return device_formulas


def reject(inputs: "PyAttentionInputs", counts: Tensor, recorded: Tensor | None = None) -> None:
    """`recorded` is the compiler's tensor for the records' lengths, here and in `next_decode`."""
    _check_step(inputs, "reject")
    if inputs._is_derived:
        raise ValueError("a next_decode records nothing; call reject on the step that it follows")
    rows = _check_counts(inputs, "counts", counts)
    if rows and inputs.request_indices_device is None:
        raise ValueError("reject needs a step with request_indices, under which lengths are kept")
    step = _rows(inputs, recorded)
    if rows:
        formulas_for(inputs.device).reject(*step, counts)


def next_decode(
    inputs: "PyAttentionInputs", rejected: Tensor | None, recorded: Tensor | None = None
) -> "PyAttentionInputs":
    _check_step(inputs, "next_decode")
    if rejected is not None:
        _check_counts(inputs, "rejected", rejected)
    groups = len(inputs.kv_cache_kernel_block_id_device_by_group)  # a graph now needs them
    longest = inputs.config.max_seq_len if inputs.config else 0
    step = _rows(inputs, recorded)
    fields, slots = _derive(step, rejected, inputs._buffers.table_places, groups, longest)

    result = inputs._follower(fields, slots)
    for name in SCALARS:
        setattr(result, name, scalar_after(inputs, name, 1))
    watch_lengths(result, fields["kv_lengths"])
    return result


def scalar_after(inputs: "PyAttentionInputs", name: str, decodes: int) -> int:
    """A scalar after that many `next_decode`s. It reads no other, on which a trace would depend."""
    rows = inputs.kv_lengths_device.shape[0]
    if name == "max_kv_seqlen":
        longest = inputs.config.max_seq_len if inputs.config is not None else 0
        return min(inputs.max_kv_seqlen + decodes, longest)
    if name == "context_total_kv_length":
        return min(inputs.context_total_kv_length + decodes * rows, MAX_INT32)
    return min(rows, 1) if name == "max_seqlen" else rows


def decode_after(
    prefixes: Tensor, tables: Sequence[tuple[Tensor, int]]
) -> tuple[dict[str, Tensor], Sequence[Tensor]]:
    """A decode step's fields and slots, from hand-filled device tensors and tables' page sizes.

    A row with no block for its token is taken for padding.
    """
    device, rows = prefixes.device, len(prefixes)
    kept = [(table.contiguous(), size) for table, size in tables]
    ones = torch.ones(rows, dtype=torch.int32, device=device)
    # With room for no request, nothing is recorded, and no one reads the requests or the reports.
    unread = torch.empty(1 + rows, dtype=torch.int64, device=device)
    step = (ones[:1], unread, unread, ones, prefixes + ones)
    return _derive(step, ones, places_of(kept, device), len(kept), MAX_INT32 - 1)


def places_of(tables: Sequence[tuple[Tensor, int]], device: torch.device) -> Tensor:
    """A `TablePlace` on the device for each table and page size. The caller keeps the tables."""
    places = [
        {"ids": t.data_ptr(), "row_stride": t.stride(0), "width": t.shape[1], "block_size": size}
        for t, size in tables
    ]
    words = [place[word] for place in places for word in _native.WORDS["TablePlace"]]
    return uploaded(torch.tensor([*words, 0], dtype=torch.int64, device="cpu"), device)


def _rows(inputs: "PyAttentionInputs", recorded: Tensor | None) -> tuple[Tensor, ...]:
    source = inputs._buffers
    records = source.records()
    lengths = inputs.input_lengths_device, inputs.kv_lengths_device
    recorded = records.lengths if recorded is None else recorded
    return recorded, records.reports, source.requests, *lengths


def _derive(
    step: Sequence[Tensor], counts: Tensor | None, places: Tensor, groups: int, max_seq_len: int
) -> tuple[dict[str, Tensor], Sequence[Tensor]]:
    """Each plain field, and each group's slots. Those of one dtype share a version counter."""
    if torch.is_inference_mode_enabled():  # whose tensors have none
        with torch.inference_mode(False):
            return _derive(step, counts, places, groups, max_seq_len)
    rows, device = step[-1].shape[0], step[-1].device
    stride = (rows // _ALIGNMENT + 1) * _ALIGNMENT

    def cut(memory: Tensor, first: int, count: int, size: int) -> Sequence[Tensor]:
        return memory.as_strided((count, size), (stride, 1), first * stride).unbind()

    narrow_count, wide_count = len(_NARROW) + len(_BOUNDS), len(_WIDE) + max(groups, 1)
    narrow = torch.empty(narrow_count * stride, dtype=torch.int32, device=device)
    wide = torch.empty(wide_count * stride, dtype=torch.int64, device=device)
    parts = (
        *cut(narrow, 0, len(_NARROW), rows),
        *cut(narrow, len(_NARROW), len(_BOUNDS), rows + 1),
        *cut(wide, 0, wide_count, rows),
    )
    fields = dict(zip((*_NARROW, *_BOUNDS, *_WIDE), parts, strict=False))
    slots = parts[len(fields) :]
    outputs = fields | {"slot_mapping": slots[0]}
    formulas_for(device).next_decode(step, counts, outputs, places, groups, max_seq_len, stride)
    return fields, slots[:groups]


def _check_step(inputs: "PyAttentionInputs", call: str) -> None:
    if inputs._buffers is None:
        raise ValueError(
            f"{call} needs a builder's step or a graph's, and these inputs are hand-filled"
        )
    for number, group in enumerate(inputs.config.groups if inputs.config else ()):
        if group.kind == "state":
            raise ValueError(
                f"{call} can't be used, since group {number} is a StateGroup: a recurrent state"
                " can't be rolled back by a length"
            )


def _check_counts(inputs: "PyAttentionInputs", name: str, counts: object) -> int:
    """Returns the step's rows."""
    if not isinstance(counts, Tensor) or counts.dtype not in _COUNT_TYPES:
        found = counts.dtype if isinstance(counts, Tensor) else type(counts).__name__
        raise TypeError(f"{name} must be a device tensor of integers, not {found}")
    if counts.device != inputs.device:
        raise _native.PlacementError(
            f"{name} is on {counts.device}, but the step is on {inputs.device}"
        )
    if counts.shape != (rows := inputs.kv_lengths_device.numel(),):
        raise ValueError(f"{name} has shape {list(counts.shape)}, but the step has {rows} rows")
    return rows
