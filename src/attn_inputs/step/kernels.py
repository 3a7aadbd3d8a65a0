"""The kernels of an upload. `cpp/core` has their jobs in `jobs.h`, and their twins for the CPU."""

from typing import TYPE_CHECKING

import torch
import triton.language as tl

from attn_inputs.container.device_formulas import (
    LOST,
    REPORT,
    ROWS,
    pointer,
    report,
    state_positions,
    words_of,
    write_lengths,
    write_state,
    write_tokens,
)
from attn_inputs.kernels.launch import Kernel, jit
from attn_inputs.schema.fields import FIELD_INDEX
from attn_inputs.step.shapes import COPY_TILE, STAGE_ROUND_BYTES, RingShape

if TYPE_CHECKING:
    from attn_inputs.step.transport import Resolution

_STAGE_PROGRAMS = 8
_HEADER, _ROWS, _COPY, _GATHER, _CHANGE = map(
    words_of, ("SlotHeader", "RowsJob", "CopyJob", "GatherJob", "RowChange")
)


@jit()
def stage(
    slot: tl.tensor,
    staging: tl.tensor,
    PROGRAMS: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Few programs read the pinned slot, since each read of it crosses the bus."""
    words = tl.program_id(0) * TILE + tl.arange(0, TILE)
    # The first round doesn't wait for the size: most steps fit in it, and so take one trip.
    first = tl.load(slot + words)
    used = (tl.load(slot + _HEADER.value.staged_bytes) + 15) // 16 * 2
    tl.store(staging + words, first)
    start = PROGRAMS * TILE + tl.program_id(0) * (TILE * UNROLL)
    while start < used:
        rest = tl.multiple_of(start, TILE) + tl.arange(0, TILE * UNROLL)
        tl.store(staging + rest, tl.load(slot + rest, mask=rest < used), mask=rest < used)
        start += PROGRAMS * TILE * UNROLL


@jit()
def _copy(
    job: tl.tensor, lane: tl.tensor, lanes: tl.tensor, dtype: tl.constexpr, TILE: tl.constexpr
) -> None:
    source = pointer(job + _COPY.value.source, dtype)
    target = pointer(job + _COPY.value.target, dtype)
    rows, columns = tl.load(job + _COPY.value.rows), tl.load(job + _COPY.value.columns)
    source_row_stride = tl.load(job + _COPY.value.source_row_stride)
    source_column_stride = tl.load(job + _COPY.value.source_column_stride)
    target_row_stride = tl.load(job + _COPY.value.target_row_stride)
    padded_rows = tl.load(job + _COPY.value.padded_rows)
    padded_columns = tl.load(job + _COPY.value.padded_columns)
    padding = tl.load(job + _COPY.value.padding).to(dtype)
    repeat_last = tl.load(job + _COPY.value.repeat_last) != 0

    total = padded_rows * padded_columns
    start = lane.to(tl.int64) * TILE
    while start < total:
        index = start + tl.arange(0, TILE)
        row = tl.zeros([TILE], tl.int64)
        if padded_rows > 1:  # a table, which has fewer than 2^31 cells
            row = (index.to(tl.uint32) // padded_columns.to(tl.uint32)).to(tl.int64)
        column = index - row * padded_columns
        read = tl.where(repeat_last & (columns > 0), tl.minimum(column, columns - 1), column)
        values = tl.load(
            source + row * source_row_stride + read * source_column_stride,
            mask=(index < total) & (row < rows) & (read < columns),
            other=padding,
        )
        tl.store(target + row * target_row_stride + column, values, mask=index < total)
        start += lanes * TILE


@jit()
def _show(
    job: tl.tensor, row: tl.tensor, column: tl.tensor, ids: tl.tensor, mask: tl.tensor
) -> None:
    """Write some of a row's blocks to the step's two tables."""
    cell = row * tl.load(job + _GATHER.value.width) + column
    split = tl.load(job + _GATHER.value.split).to(tl.int32)
    kernel_table = pointer(job + _GATHER.value.kernel_table, tl.int32)
    tl.store(pointer(job + _GATHER.value.table, tl.int32) + cell, ids, mask)
    part = 0
    while part < split:
        kernel_ids = tl.where(ids == 0, 0, ids * split + part)
        tl.store(kernel_table + cell * split + part, kernel_ids, mask)
        part += 1


@jit()
def _gather(job: tl.tensor, row: tl.tensor, staging: tl.tensor, TILE: tl.constexpr) -> None:
    """From our copy of the request's row, which the slot brings up to date."""
    first_row, rows = tl.load(job + _GATHER.value.first_row), tl.load(job + _GATHER.value.rows)
    entries = pointer(job + _GATHER.value.entries, tl.int32)
    requests = pointer(job + _GATHER.value.requests, tl.int32)
    shown = pointer(job + _GATHER.value.shown, tl.int32) + row
    width = tl.load(job + _GATHER.value.width)
    request_stride = tl.load(job + _GATHER.value.request_stride)
    if (row >= first_row) & (row < tl.load(job + _GATHER.value.end_row)):
        words = staging.to(tl.pointer_type(tl.int32))
        entry = tl.load(entries + (row - first_row), mask=row < rows, other=0)
        changed, change = entry < 0, words - entry
        request = tl.load(change + _CHANGE.value.request, mask=changed, other=entry)
        kept = requests + request * request_stride
        kept_count = tl.load(kept + width, mask=(row < rows) & (entry >= 0), other=0)
        synced = tl.load(change + _CHANGE.value.synced, mask=changed, other=0) + kept_count
        count = tl.load(change + _CHANGE.value.count, mask=changed, other=0) + kept_count
        unsynced = words + tl.load(change + _CHANGE.value.first_unsynced, mask=changed, other=0)
        tl.store(kept + width, count, mask=changed & (request >= 0))
        end = tl.maximum(count, tl.load(shown))

        start = 0
        while start < end:
            column = start + tl.arange(0, TILE)
            new = (column >= synced) & (column < count)
            ids = tl.load(kept + column, mask=column < synced, other=0)
            ids += tl.load(unsynced + (column - synced), mask=new, other=0)
            tl.store(kept + column, ids, mask=new & (request >= 0))
            _show(job, row, column, ids, column < end)
            start += TILE
        tl.debug_barrier()  # every warp has read `shown`
        tl.store(shown, count)


@jit()
def _find_prefix(job: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Rows' requests, new tokens, prefixes and faults. A refused row's prefix is `LOST`."""
    request = tl.load(pointer(job + _ROWS.value.requests, tl.int64) + row, mask, 0)
    new = tl.load(pointer(job + _ROWS.value.input, tl.int32) + row, mask, 0)
    bound = tl.load(pointer(job + _ROWS.value.prefix, tl.int32) + row, mask, 0)
    unconfirmed = tl.load(pointer(job + _ROWS.value.unconfirmed, tl.int32) + row, mask, 0)
    prefix = tl.load(pointer(job + _ROWS.value.records, tl.int32) + request, unconfirmed > 0, bound)
    is_outside = (prefix != LOST) & ((prefix > bound) | (prefix < bound - unconfirmed))
    fault = tl.where(is_outside, REPORT.value.prefix, 0)
    return request, new, tl.where(is_outside, LOST, prefix), fault


@jit()
def _gather_checked(
    job: tl.tensor, row: tl.tensor, rows_job: tl.tensor, TILE: tl.constexpr
) -> None:
    """From the part of an engine's row that the step can reach. The rest shows as 0."""
    is_real = row < tl.load(job + _GATHER.value.rows)
    request, new, prefix, _ = _find_prefix(rows_job, row, is_real)
    size, window = tl.load(job + _GATHER.value.block_size), tl.load(job + _GATHER.value.window)
    reach = tl.load(rows_job + _ROWS.value.lookahead) + prefix + new
    reach = tl.minimum(reach, tl.load(rows_job + _ROWS.value.max_seq_len))
    count = tl.where((prefix != LOST) & (new > 0), (reach + size - 1) // size, 0).to(tl.int32)
    oldest = tl.maximum(prefix - window + 1, 0) // size
    is_state = tl.load(job + _GATHER.value.is_state) != 0
    source, target = state_positions(prefix, new)
    source = tl.where(source < 0, -1, source // size)
    target = tl.where(target < 0, -1, target // size)
    count = tl.where(is_state, tl.maximum(source, target) + 1, count).to(tl.int32)
    theirs = pointer(job + _GATHER.value.requests, tl.int32)
    theirs += request * tl.load(job + _GATHER.value.request_stride)
    their_width = tl.load(job + _GATHER.value.request_width)
    num_blocks = tl.load(job + _GATHER.value.num_blocks)
    shown = pointer(job + _GATHER.value.shown, tl.int32) + row
    end = tl.maximum(count, tl.load(shown))

    faults = tl.zeros([TILE], tl.int32)
    start = 0
    while start < end:
        column = start + tl.arange(0, TILE)
        is_needed = tl.where(is_state, (column == source) | (column == target), column >= oldest)
        is_needed &= column < count
        ids = tl.load(theirs + column, is_needed & (column < their_width), 0)
        is_good = (ids > 0) & (ids < num_blocks)
        fault = tl.where(
            (ids == 0) | (ids == -1), REPORT.value.missing_block, REPORT.value.bad_block
        )
        faults = tl.maximum(faults, tl.where(is_needed & ~is_good & (new > 0), fault, 0))
        _show(job, row, column, tl.where(is_good, ids, 0), column < end)
        start += TILE
    tl.store(pointer(job + _GATHER.value.faults, tl.int32) + row, tl.max(faults, 0))
    tl.debug_barrier()  # every warp has read `shown`
    tl.store(shown, count)


@jit()
def _record(job: tl.tensor, TILE: tl.constexpr) -> None:
    records = pointer(job + _ROWS.value.records, tl.int32)
    step = tl.load(job + _ROWS.value.step)
    is_step = tl.load(job + _ROWS.value.records) != 0
    number = (step & REPORT.value.step_mask).to(tl.int32)
    tl.store(records + tl.load(job + _ROWS.value.max_requests), number, is_step)
    rows = tl.where(tl.load(job + _ROWS.value.resolves) == 0, tl.load(job + _ROWS.value.rows), 0)
    start = 0
    while start < rows:
        row = start + tl.arange(0, TILE)
        request = tl.load(pointer(job + _ROWS.value.requests, tl.int64) + row, row < rows)
        kv = tl.load(pointer(job + _ROWS.value.prefix, tl.int32) + row, row < rows)
        kv += tl.load(pointer(job + _ROWS.value.input, tl.int32) + row, row < rows)
        tl.store(records + request, kv, row < rows)
        start += TILE


@jit(sizes=("max_copies", "lanes", "rows"))
def run_jobs(
    staging: tl.tensor,
    acknowledged: tl.tensor,
    max_copies: tl.tensor,
    lanes: tl.tensor,
    rows: tl.tensor,
    ENGINE_TABLES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program records, `lanes` share each copy, and one has each row of each gather."""
    program = tl.program_id(0) - 1
    rows_job = staging + _HEADER.value.size
    copies = rows_job + _ROWS.value.size
    if program < 0:
        tl.store(acknowledged, tl.load(staging + _HEADER.value.sequence))
        _record(rows_job, TILE)
    elif program < max_copies * lanes:
        copy = copies + program // lanes * _COPY.value.size
        is_used = program // lanes < tl.load(staging + _HEADER.value.copies)
        item_bytes = tl.where(is_used, tl.load(copy + _COPY.value.item_bytes), 0)
        if item_bytes == 8:
            _copy(copy, program % lanes, lanes, tl.int64, TILE)
        elif item_bytes == 4:
            _copy(copy, program % lanes, lanes, tl.int32, TILE)
        elif item_bytes == 2:
            _copy(copy, program % lanes, lanes, tl.int16, TILE)
        elif item_bytes == 1:
            _copy(copy, program % lanes, lanes, tl.int8, TILE)
    else:
        index = program - max_copies * lanes
        if index // rows < tl.load(staging + _HEADER.value.gathers):
            gather = copies + max_copies * _COPY.value.size + index // rows * _GATHER.value.size
            if ENGINE_TABLES:
                _gather_checked(gather, index % rows, rows_job, TILE)
            else:
                _gather(gather, index % rows, staging, TILE)


@jit(sizes=("max_rows", "checked_groups", "groups", "slot_stride", "state_groups", "state_stride"))
def resolve(
    staging: tl.tensor,
    reports: tl.tensor,
    faults: tl.tensor,  # checked_groups × max_rows
    places: tl.tensor,
    prefix_lengths: tl.tensor,
    kv_lengths: tl.tensor,
    sequence_lengths: tl.tensor,
    sequence_lengths_plus_1: tl.tensor,
    request_indices: tl.tensor,
    cu_seqlens: tl.tensor,
    cu_kv_seqlens: tl.tensor,
    position_ids: tl.tensor,
    batch_id_per_token: tl.tensor,
    slot_mapping: tl.tensor,
    state_source: tl.tensor,
    state_target: tl.tensor,
    max_rows: int,
    checked_groups: int,
    groups: int,  # cache groups
    slot_stride: int,
    state_groups: int,
    state_stride: int,
) -> None:
    """After `run_jobs`: find each row's prefix, record its length, and derive what follows."""
    job = staging + _HEADER.value.size
    rows, tokens = tl.load(job + _ROWS.value.rows), tl.load(job + _ROWS.value.tokens).to(tl.int32)
    lengths = pointer(job + _ROWS.value.records, tl.int32)
    max_requests = tl.load(job + _ROWS.value.max_requests)
    by_row = (prefix_lengths, kv_lengths, sequence_lengths, sequence_lengths_plus_1, cu_kv_seqlens)
    state = (state_source, state_target, state_stride, places, groups, state_groups)
    if rows > 0:
        total = tl.zeros([], tl.int32)
        tl.store(cu_kv_seqlens, 0)
        for start in range(0, max_rows, ROWS):
            row = start + tl.arange(0, ROWS)
            is_real = row < rows
            request, new, prefix, fault = _find_prefix(job, row, is_real)
            for group in range(checked_groups):
                found = tl.load(faults + group * max_rows + row, is_real, 0)
                is_first = (fault == 0) & (found != 0)
                fault = tl.where(is_first, found | (group << REPORT.value.group_shift), fault)
            report((lengths, reports, max_requests), request, row, fault)
            lives = is_real & (prefix != LOST) & (fault == 0)
            tl.debug_barrier()  # a row may be held by several threads, and all have read
            tl.store(lengths + request, tl.where(lives, prefix + new, LOST), is_real)
            tl.store(request_indices + row, max_requests, is_real & ~lives)
            prefix = tl.where(lives, prefix, tl.where(is_real & (new == 0), 0, LOST))
            total = write_lengths(by_row, row, row < max_rows, new, prefix, total)
            write_state(state, row, is_real, new, prefix)

        tl.debug_barrier()
        by_token = (position_ids, slot_mapping, slot_stride, places, groups)
        first = 0
        while first < tokens:
            token = first + tl.arange(0, 2 * ROWS)
            mask = token < tokens
            owner = tl.load(batch_id_per_token + token, mask, 0)
            position = tl.load(prefix_lengths + owner) + token - tl.load(cu_seqlens + owner)
            position = tl.where(tl.load(kv_lengths + owner) > 0, position, LOST)
            write_tokens(by_token, token, mask, owner, position)
            first += 2 * ROWS


class Upload:
    """Stages a slot into device memory, and runs its jobs from there. All memory is int64."""

    def __init__(
        self,
        staging: torch.Tensor,
        acknowledged: torch.Tensor,
        shape: RingShape,
        resolution: "Resolution | None",
    ) -> None:
        device, tile = staging.device, STAGE_ROUND_BYTES // 8 // _STAGE_PROGRAMS
        self._staging, self._acknowledged = staging, acknowledged
        staging_kernel = Kernel(stage, device, PROGRAMS=_STAGE_PROGRAMS, TILE=tile, UNROLL=16)
        self._stage = staging_kernel.bind(_STAGE_PROGRAMS)
        checks = resolution is not None and resolution.faults is not None
        programs = 1 + shape.max_copies * shape.lanes + shape.max_gathers * shape.rows
        jobs_kernel = Kernel(run_jobs, device, ENGINE_TABLES=checks, TILE=COPY_TILE)
        self._run_jobs = jobs_kernel.bind(programs, shape.max_copies, shape.lanes, shape.rows)
        if resolution is not None:
            fields, reports, faults, places, *groups = resolution
            names = [name for name in resolve.arg_names if name in FIELD_INDEX]  # type: ignore[attr-defined]
            checked_groups = 0 if faults is None else len(faults)
            faults = fields["kv_lengths"] if faults is None else faults  # then never read
            self._resolved = (staging, reports, faults, places, *[fields[name] for name in names])
            scalars = (shape.rows, checked_groups, *groups)
            self._resolve = Kernel(resolve, device, num_warps=16).bind(1, *scalars)

    def __call__(self, slot: torch.Tensor, resolves: bool) -> None:
        self._stage(slot, self._staging)
        self._run_jobs(self._staging, self._acknowledged)
        if resolves:
            self._resolve(*self._resolved)
