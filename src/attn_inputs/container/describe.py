"""`repr` of a container. Only host values are read, so it never syncs."""

from typing import TYPE_CHECKING

import torch

from attn_inputs.container.extras import names_of_extras
from attn_inputs.container.sides import held
from attn_inputs.schema.fields import SCALARS, TENSOR_FIELDS, PhaseName

if TYPE_CHECKING:
    from attn_inputs.container.inputs import PyAttentionInputs

_MAX_ROWS = 16
_MAX_BLOCKS = 6
_COLUMNS = (
    "request_indices",
    "input_lengths",
    "prefix_lengths",
    "kv_lengths",
    "sequence_lengths",
    "cu_seqlens",
    "state_source",
    "state_target",
)


def phase_of(inputs: "PyAttentionInputs") -> PhaseName:
    if inputs.is_target_verify:
        return "target_verify"
    return "prefill" if inputs.is_prefill else "decode"


def _blocks(row: torch.Tensor) -> str:
    real = (row > 0).nonzero()
    count = int(real[-1]) + 1 if len(real) else 0
    shown = " ".join(map(str, row[: min(count, _MAX_BLOCKS)].tolist()))
    return shown if count <= _MAX_BLOCKS else f"{shown} … ({count})"


def _table(inputs: "PyAttentionInputs") -> list[str]:
    tensors = {name: held(inputs, name) for name in _COLUMNS}
    tensors = {name: t for name, t in tensors.items() if t is not None and t.dim() == 1 and len(t)}
    if "prefix_lengths" in tensors:
        tensors.pop("sequence_lengths", None)
    rows = max((len(t) - (name == "cu_seqlens") for name, t in tensors.items()), default=0)
    shown = min(rows, _MAX_ROWS)
    if not shown:
        return []
    columns = {"row": list(map(str, range(shown)))}
    columns |= {name: list(map(str, t[:shown].tolist())) for name, t in tensors.items()}
    blocks = inputs.kv_cache_block_id
    if blocks is not None and blocks.dim() == 2:
        columns["blocks"] = [_blocks(row) for row in blocks[:shown]]

    lines = [""] * (shown + 1)
    for name, cells in columns.items():
        width = max(map(len, (name, *cells)))
        align = str.ljust if name == "blocks" else str.rjust
        for line, cell in enumerate((name, *cells, *[""] * (shown - len(cells)))):
            lines[line] += "  " + align(cell, width)
    return [line.rstrip() for line in lines] + [f"  … {rows - shown} more rows"] * (rows > shown)


def _sides(inputs: "PyAttentionInputs") -> list[str]:
    """What a hand-filled container holds, by side."""
    sides: dict[tuple[bool, ...], list[str]] = {}
    for field in TENSOR_FIELDS:
        has = tuple(getattr(inputs, name) is not None for name in field.names[:2])
        sides.setdefault(has, []).append(field.name)
    labels = {(True, True): "both sides", (True, False): "host only", (False, True): "device only"}
    return [f"  {label}: {', '.join(sides[has])}" for has, label in labels.items() if has in sides]


def describe_inputs(inputs: "PyAttentionInputs") -> str:
    try:
        scalars = ", ".join(f"{name}={getattr(inputs, name)}" for name in SCALARS)
    except RuntimeError:
        return "PyAttentionInputs(expired)"
    kind = phase_of(inputs) + (", padded for a graph" if inputs.is_cuda_graph else "")
    kind += ", lengths are bounds" * inputs.lengths_are_bounds
    group = f", group {inputs.group}" if inputs.group else ""
    lines = [f"PyAttentionInputs({kind}, on {inputs.device}{group}, {scalars})"]
    try:
        lines += _table(inputs)
    except RuntimeError:  # host values can't be read during a capture
        return lines[0]
    if extras := names_of_extras(inputs):
        lines.append(f"  extras: {', '.join(extras)}")
    return "\n".join(lines if inputs._buffers is not None else lines + _sides(inputs))
