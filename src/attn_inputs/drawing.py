"""`show`: a step's rows, blocks and attention mask, drawn in the terminal."""

from itertools import groupby
from typing import IO

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from attn_inputs._native import host_lengths
from attn_inputs.backends.checks import check_types
from attn_inputs.backends.mask import check_window, key_ranges
from attn_inputs.container.describe import phase_of
from attn_inputs.container.door import lacking_lengths
from attn_inputs.container.inputs import PyAttentionInputs

_MAX_ROWS = 32
_MAX_RUNS = 12  # of block ids, in one row
_MAX_LINES = 40  # of the mask


def show(
    inputs: PyAttentionInputs,
    causal: bool = True,
    window: int | None = None,
    *,
    file: IO[str] | None = None,
) -> None:
    """Print the step's rows, their blocks, and the mask of a layer with these settings.

    It reads the host sides only, so it never syncs. Large steps are scaled to fit the terminal.
    """
    check_types(inputs)
    check_window(window)
    new, kv_lengths = _lengths(inputs)
    console = Console(file=file, markup=False, highlight=False)
    phase = phase_of(inputs).removeprefix("target_")
    console.print(f"{phase}: {len(new)} rows, {new.sum()} new tokens, {kv_lengths.sum()} keys")
    if len(new):
        console.print(_rows(inputs, new.tolist(), kv_lengths.tolist()))
    if new.sum():
        lines = _mask(new, kv_lengths, causal, window, max(console.width - 16, 8))
        console.print("\n".join(lines))


def _lengths(inputs: PyAttentionInputs) -> list[torch.Tensor]:
    if inputs.lengths_are_bounds:
        raise ValueError("only the device knows this step's lengths, and show never syncs")
    if inputs.input_lengths is not None and not len(inputs.input_lengths):
        return [torch.zeros(0, dtype=torch.int64, device="cpu")] * 2
    if (lengths := host_lengths(inputs)) is None:
        raise lacking_lengths(inputs)
    derived = lengths.derive()
    return [torch.from_numpy(derived[name]).long() for name in ("input_lengths", "kv_lengths")]


def _rows(inputs: PyAttentionInputs, new: list[int], kv_lengths: list[int]) -> Table:
    tables = inputs.kv_cache_block_id_by_group or _hand_filled_tables(inputs)
    slots = zip(inputs.state_source_by_group, inputs.state_target_by_group, strict=False)
    state = {group: pair for group, pair in enumerate(slots) if all(x is not None for x in pair)}
    hidden = len(new) - _MAX_ROWS
    drawing = Table(box=box.SIMPLE_HEAD, caption=f"and {hidden} more rows" if hidden > 0 else None)
    for title in ("row", "cached", "new"):
        drawing.add_column(title, justify="right")
    for group in range(len(tables)):
        title = "blocks" if group not in state else "state"
        drawing.add_column(title if len(tables) == 1 else f"{title} of group {group}")
    for row in range(min(len(new), _MAX_ROWS)):
        counts = map(str, (row, kv_lengths[row] - new[row], new[row]))
        cells = [
            " -> ".join(str(int(slots[row])) for slots in state[group])
            if group in state
            else _blocks(table[row].tolist())
            for group, table in enumerate(tables)
        ]
        drawing.add_row(*counts, *cells)
    return drawing


def _hand_filled_tables(inputs: PyAttentionInputs) -> tuple[torch.Tensor, ...]:
    table = inputs.kv_cache_block_id
    return () if table is None else table.unbind() if table.ndim == 3 else (table,)


def _blocks(ids: list[int]) -> str:
    """Runs of ids as 4-7, and blocks that have left the window as (3 gone)."""
    while ids and ids[-1] <= 0:
        ids.pop()
    runs = []
    for _, cells in groupby(enumerate(ids), lambda cell: cell[1] > 0 and (cell[1] - cell[0],)):
        run = [block for _, block in cells]
        if run[0] <= 0:
            runs.append(f"({len(run)} gone)")
        else:
            runs.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    if len(runs) > _MAX_RUNS:
        runs[_MAX_RUNS - 3 : -2] = ["..."]
    return " ".join(runs)


def _mask(
    new: torch.Tensor, kv_lengths: torch.Tensor, causal: bool, window: int | None, width: int
) -> list[str]:
    """Works from each query's range of keys, since the full mask may not fit in memory."""
    rows = torch.repeat_interleave(new)
    q_bounds, kv_bounds = (torch.nn.functional.pad(x.cumsum(0), (1, 0)) for x in (new, kv_lengths))
    first, end = key_ranges(q_bounds, kv_bounds, len(rows), causal, window)

    keys = int(kv_lengths.sum())
    tall, wide = -(-len(rows) // _MAX_LINES), -(-keys // width)
    left = torch.arange(0, keys, wide, device="cpu")
    right = (left + wide).clamp(max=keys)
    lines = ["queries down, keys across: # seen, . unseen"]
    if tall * wide > 1:
        lines[0] += f", + both; a cell is {tall} x {wide}"
    for top in range(0, len(rows), tall):
        firsts, ends = first[top : top + tall, None], end[top : top + tall, None]
        some = ((firsts < right) & (ends > left)).any(0)
        every = ((firsts <= left) & (ends >= right)).all(0)
        cells = "".join(".+#"[level] for level in (some.long() + every).tolist())
        is_new_row = top == 0 or rows[top] != rows[top - tall]
        lines.append(f"{f'row {rows[top]}' if is_new_row else '':>10}  {cells}")
    return lines
