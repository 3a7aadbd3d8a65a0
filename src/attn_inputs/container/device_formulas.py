"""The formulas of the fields that depend on a prefix, for the device. `fill.h` has the host's.

Each kernel is one program: sums run over all rows, and a record is read before it is written.
`cpp/core/cpu_lengths.h` has their twins for the CPU.
"""

from collections import namedtuple
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from attn_inputs import _native
from attn_inputs.kernels.launch import Kernel, Launch, jit
from attn_inputs.schema.fields import FIELD_INDEX


def named(values: dict[str, int]) -> Any:
    """Numbers that a kernel reads as `CONSTANT.value.name`."""
    return tl.constexpr(namedtuple("Named", values)(**values))


def words_of(struct: str) -> Any:
    """The place of each word in a struct of `cpp/core/jobs.h`, and as `size` their count."""
    names = _native.WORDS[struct]
    return named({name: place for place, name in enumerate(names)} | {"size": len(names)})


REPORT = named(_native.REPORT)
LOST = tl.constexpr(_native.REPORT["lost"])  # as a prefix or a record
ROWS = tl.constexpr(512)  # in one round of a loop
_PLACE = words_of("TablePlace")


@jit()
def pointer(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(word).to(tl.pointer_type(dtype))


@jit()
def report(records: tl.tuple, request: tl.tensor, row: tl.tensor, fault: tl.tensor) -> None:
    """Tell the host of the rows whose `fault` is not 0."""
    lengths, reports, max_requests = records
    has_request = (request >= 0) & (request < max_requests)
    step = tl.load(lengths + max_requests).to(tl.int64)
    word = fault | (step << REPORT.value.step_shift) | (row.to(tl.int64) << REPORT.value.row_shift)
    tl.store(reports + 1 + tl.where(has_request, request, max_requests + row), word, fault != 0)
    tl.store(reports + tl.zeros_like(word), 1, fault != 0)


@jit()
def write_lengths(
    out: tl.tuple,
    row: tl.tensor,
    mask: tl.tensor,
    new: tl.tensor,
    prefix: tl.tensor,
    total: tl.tensor,
) -> tl.tensor:
    """Rows whose prefix is `LOST` have no keys. Returns `total` with these rows' keys added."""
    prefix_lengths, kv_lengths, sequence_lengths, sequence_lengths_plus_1, cu_kv_seqlens = out
    lives = mask & (prefix != LOST)
    cached, kv = tl.where(lives, prefix, 0), tl.where(lives, prefix + new, 0)
    tl.store(prefix_lengths + row, cached, mask)
    tl.store(kv_lengths + row, kv, mask)
    tl.store(sequence_lengths + row, cached, mask)
    tl.store(sequence_lengths_plus_1 + row, tl.where(lives, prefix + 1, 0), mask)
    tl.store(cu_kv_seqlens + row + 1, total + tl.cumsum(kv, 0), mask)
    return total + tl.sum(kv, 0)


@jit()
def _block(place: tl.tensor, row: tl.tensor, position: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The row's block for a position, or 0 if it has none or the position is negative."""
    ids = pointer(place + _PLACE.value.ids, tl.int32)
    size = tl.load(place + _PLACE.value.block_size).to(tl.int32)
    mask &= (position >= 0) & (position // size < tl.load(place + _PLACE.value.width))
    return tl.load(ids + row * tl.load(place + _PLACE.value.row_stride) + position // size, mask, 0)


@jit()
def _slot(place: tl.tensor, row: tl.tensor, position: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """−1 where the row has no block."""
    block = _block(place, row, position, mask)
    size = tl.load(place + _PLACE.value.block_size).to(tl.int32)
    return tl.where(block > 0, block.to(tl.int64) * size + position % size, -1)


@jit()
def state_positions(prefix: tl.tensor, new: tl.tensor) -> tl.tuple:
    """The positions whose slots are a row's source and its target; negative for none."""
    return prefix - 1, tl.where((prefix != LOST) & (new > 0), prefix + new - 1, -1)


@jit()
def write_state(
    out: tl.tuple, row: tl.tensor, mask: tl.tensor, new: tl.tensor, prefix: tl.tensor
) -> None:
    """A row whose prefix is `LOST` gets slot 0 for both."""
    state_source, state_target, stride, places, cache_groups, state_groups = out
    source, target = state_positions(prefix, new)
    for group in range(state_groups):
        place = places + (cache_groups + group) * _PLACE.value.size
        tl.store(state_source + group * stride + row, _block(place, row, source, mask), mask)
        tl.store(state_target + group * stride + row, _block(place, row, target, mask), mask)


@jit()
def write_tokens(
    out: tl.tuple, token: tl.tensor, mask: tl.tensor, row: tl.tensor, position: tl.tensor
) -> None:
    """A token whose position is `LOST` writes nothing."""
    position_ids, slot_mapping, slot_stride, places, groups = out
    tl.store(position_ids + token, tl.maximum(position, 0), mask)
    for group in range(groups):
        slot = _slot(places + group * _PLACE.value.size, row, position, mask)
        tl.store(slot_mapping + token, slot, mask)
        slot_mapping += slot_stride


@jit()
def _kept(step: tl.tuple, row: tl.tensor, mask: tl.tensor, count: tl.tensor) -> tl.tuple:
    """What each row has cached, or `LOST` if it is padding, empty or refused; and its fault."""
    input_lengths, kv_lengths = step
    new, kv = tl.load(input_lengths + row, mask, 0), tl.load(kv_lengths + row, mask, 0)
    is_real, fits = (new > 0) & (kv > 0), (count >= 0) & (count <= new)
    kept = tl.where(is_real & fits, kv - count.to(tl.int32), LOST)
    return kept, tl.where(is_real & ~fits, REPORT.value.count, 0)


@jit()
def _refuse(
    records: tl.tuple, request: tl.tensor, row: tl.tensor, mask: tl.tensor, fault: tl.tensor
) -> tl.tensor:
    """Drop the faulty rows' records. Returns which rows still have one."""
    lengths, _, max_requests = records
    has_request = mask & (request >= 0) & (request < max_requests)
    was_lost = tl.load(lengths + request, has_request, 0) == LOST  # and so has been reported
    report(records, request, row, tl.where(was_lost, 0, fault))
    tl.debug_barrier()  # a row may be held by several threads, and all have read
    tl.store(lengths + request, LOST, has_request & (fault != 0))
    return has_request & ~was_lost & (fault == 0)


@jit(sizes=["rows", "count_stride", "max_requests"])
def reject_kernel(
    lengths: tl.tensor,
    reports: tl.tensor,
    requests: tl.tensor,
    input_lengths: tl.tensor,
    kv_lengths: tl.tensor,
    counts: tl.tensor,
    rows: int,
    count_stride: int,
    max_requests: int,
) -> None:
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)
        mask = row < rows
        request = tl.load(requests + row, mask, 0)
        count = tl.load(counts + row.to(tl.int64) * count_stride, mask, 0).to(tl.int64)
        kept, fault = _kept((input_lengths, kv_lengths), row, mask, count)
        has_record = _refuse((lengths, reports, max_requests), request, row, mask, fault)
        tl.store(lengths + request, kept, has_record & (kept != LOST))


@jit(sizes=["rows", "count_stride", "max_requests", "groups", "max_seq_len", "slot_stride"])
def next_decode_kernel(
    lengths: tl.tensor,
    reports: tl.tensor,
    requests: tl.tensor,
    last_input_lengths: tl.tensor,
    last_kv_lengths: tl.tensor,
    counts: tl.tensor,
    places: tl.tensor,
    input_lengths: tl.tensor,
    prefix_lengths: tl.tensor,
    kv_lengths: tl.tensor,
    sequence_lengths: tl.tensor,
    sequence_lengths_plus_1: tl.tensor,
    last_token_index: tl.tensor,
    cu_seqlens: tl.tensor,
    cu_kv_seqlens: tl.tensor,
    decode_cu_seqlens: tl.tensor,
    position_ids: tl.tensor,
    batch_id_per_token: tl.tensor,
    padding_offset: tl.tensor,
    slot_mapping: tl.tensor,
    rows: int,
    count_stride: int,  # −1 if there are no counts
    max_requests: int,
    groups: int,
    max_seq_len: int,
    slot_stride: int,
) -> None:
    by_row = (prefix_lengths, kv_lengths, sequence_lengths, sequence_lengths_plus_1, cu_kv_seqlens)
    by_token = (position_ids, slot_mapping, slot_stride, places, groups)
    total = tl.zeros([], tl.int32)
    tl.store(cu_kv_seqlens, 0)
    for start in range(0, rows + 1, ROWS):
        row = start + tl.arange(0, ROWS)
        mask = row < rows
        request = tl.load(requests + row, mask, 0)
        count = tl.load(counts + row.to(tl.int64) * count_stride, mask & (count_stride >= 0), 0)
        prefix, fault = _kept((last_input_lengths, last_kv_lengths), row, mask, count.to(tl.int64))
        prefix = tl.where(prefix < max_seq_len, prefix, LOST)
        for group in range(groups):
            slot = _slot(places + group * _PLACE.value.size, row, prefix, mask)
            is_missing = (slot < 0) & (prefix != LOST)
            missing = REPORT.value.missing_block | (group << REPORT.value.group_shift)
            fault, prefix = tl.where(is_missing, missing, fault), tl.where(is_missing, LOST, prefix)
        _refuse((lengths, reports, max_requests), request, row, mask, fault)

        total = write_lengths(by_row, row, mask, 1, prefix, total)
        write_tokens(by_token, row, mask, row, prefix)
        tl.store(input_lengths + row, 1, mask)
        tl.store(last_token_index + row, row, mask)
        tl.store(cu_seqlens + row, row, row <= rows)
        tl.store(decode_cu_seqlens + row, row, row <= rows)
        tl.store(batch_id_per_token + row, tl.where(prefix != LOST, row, -1), mask)
        tl.store(padding_offset + row, 0, mask)


@cache
def _kernel(function: Any, device: torch.device, count_type: torch.dtype) -> Kernel:
    return Kernel(function, device, num_warps=8)


@lru_cache(maxsize=1024)  # binding costs as much as a launch
def _launch(function: Any, device: torch.device, count_type: torch.dtype, *scalars: int) -> Launch:
    return _kernel(function, device, count_type).bind(1, *scalars)


def reject(*tensors: Tensor) -> None:
    lengths, counts = tensors[0], tensors[-1]
    scalars = counts.numel(), counts.stride(0), lengths.numel() - 1
    _launch(reject_kernel, counts.device, counts.dtype, *scalars)(*tensors)


def next_decode(
    step: Sequence[Tensor],
    counts: Tensor | None,
    outputs: dict[str, Tensor],
    places: Tensor,
    *scalars: int,
) -> None:
    lengths, requests, rows = step[0], step[2], step[-1].numel()
    stride, counts = (-1, requests) if counts is None else (counts.stride(0), counts)
    scalars = (rows, stride, lengths.numel() - 1, *scalars)
    launch = _launch(next_decode_kernel, counts.device, counts.dtype, *scalars)
    launch(*step, counts, places, *[outputs[name] for name in _OUTPUTS])


_OUTPUTS = [name for name in next_decode_kernel.arg_names if name in FIELD_INDEX]  # type: ignore[attr-defined]
