"""Whether a container's values agree with each other. A field that is unset is passed over."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from attn_inputs._native import Lengths, Reading, readings
from attn_inputs.schema.fields import SCALARS, TENSOR_FIELDS, Shape

if TYPE_CHECKING:
    from attn_inputs.container.inputs import PyAttentionInputs

# By field name, and by group for a `by_group` entry. int64, on the host.
Values = dict[tuple[str, int | None], torch.Tensor]
_FIELDS = {field.name: field for field in TENSOR_FIELDS}


def _label(name: str, group: int | None) -> str:
    return name if group is None else f"{name}_by_group[{group}]"


def _plain(values: Values) -> dict[str, torch.Tensor]:
    return {name: tensor for (name, group), tensor in values.items() if group is None}


def _sizes(values: Values) -> Iterator[str]:
    first: dict[str, tuple[str, int]] = {}
    for (name, group), tensor in values.items():
        field = _FIELDS[name]
        if field.shape is Shape.LAYERS:
            continue
        unit = "tokens" if field.shape is Shape.TOKENS else "rows"
        size = tensor.shape[-2] if field.is_table else len(tensor) - (field.shape is Shape.BOUNDS)
        other, expected = first.setdefault(unit, (_label(name, group), size))
        if size != expected:
            yield f"{_label(name, group)} is for {size} {unit}, but {other} is for {expected}"


def _signs(values: Values) -> Iterator[str]:
    for (name, group), tensor in values.items():
        field = _FIELDS[name]
        lowest = -1 if field.is_table or name in ("slot_mapping", "batch_id_per_token") else 0
        if tensor.min() < lowest:
            yield f"{_label(name, group)} holds {tensor.min()}, below {lowest}"
        if field.shape is Shape.BOUNDS and (tensor[0] != 0 or (tensor.diff() < 0).any()):
            yield f"{name} must start at 0 and never fall"


def _mismatch(label: str, found: torch.Tensor, expected: torch.Tensor) -> Iterator[str]:
    wrong = (found[: len(expected)] != expected[: len(found)]).nonzero()
    if len(wrong):
        at = int(wrong[0])
        yield f"{label}[{at}] is {found[at]}, but the other fields make it {expected[at]}"


def _scalars(inputs: "PyAttentionInputs", lengths: Lengths, has_keys: bool) -> Iterator[str]:
    for name in SCALARS:
        found, value = getattr(inputs, name), getattr(lengths, name)
        is_bound = inputs.is_s_padded or ("kv" in name and not has_keys)
        if found and (found < value if is_bound else found != value):  # 0 is unset
            yield f"{name} is {found}, but the lengths make it {value}"


def _shared_state(values: Values) -> Iterator[str]:
    """No row may write a slot that another row reads or writes."""
    for (name, group), targets in values.items():
        if name != "state_target":
            continue
        sources = values.get(("state_source", group), targets).tolist()
        rows = [(row, target) for row, target in enumerate(targets.tolist()) if target]
        writers = {target: row for row, target in rows}
        for row, target in rows:
            for slot in dict.fromkeys((target, sources[row])):
                if (writer := writers.get(slot, row)) != row:
                    yield f"{_label(name, group)}[{writer}] is {slot}, which row {row} uses too"
                    return


def _from_table(
    inputs: "PyAttentionInputs", values: Values, name: str, group: int | None, lengths: Lengths
) -> torch.Tensor | None:
    """A field that follows from a group's table. Only a config gives the block size."""
    table = values.get(("kv_cache_block_id", group))
    groups = inputs.config.groups if inputs.config else ()
    index = inputs.group if group is None else group
    if table is None or table.dim() != 2 or index >= len(groups):
        return None
    given = table.int(), groups[index].block_size
    return torch.from_numpy(
        lengths.slots(*given) if name == "slot_mapping" else lengths.state(*given)[name]
    )


def _against(inputs: "PyAttentionInputs", values: Values, reading: Reading) -> Iterator[str]:
    """What disagrees with the lengths that `reading` gives."""
    try:
        lengths = reading.lengths(_plain(values))
    except ValueError as error:
        yield str(error)
        return
    yield from _scalars(inputs, lengths, reading.has_keys)
    by_token = [(key, x) for key, x in values.items() if _FIELDS[key[0]].shape is Shape.TOKENS]
    for (name, _), tensor in by_token[:1]:
        tokens = lengths.total_tokens
        if len(tensor) < tokens or (len(tensor) > tokens and not inputs.is_s_padded):
            yield f"{name} has {len(tensor)} tokens, but the rows have {tokens}"
            return

    expected = {k: torch.from_numpy(x) for k, x in lengths.derive(bool(by_token)).items()}
    if inputs.is_s_padded:  # a padding row looks like an empty one, but for these two
        del expected["sequence_lengths_plus_1"], expected["decode_cu_seqlens"]
    if not reading.has_queries:  # RTP-LLM's decode form
        del expected["input_lengths"]
    for (name, group), found in values.items():
        field = _FIELDS[name]
        is_zeros = not reading.has_queries and field.shape is Shape.BOUNDS and not found.any()
        if is_zeros or (field.needs_prefix and not reading.has_keys):
            continue
        slots = _from_table(inputs, values, name, group, lengths) if field.only_in else None
        if (derived := expected.get(name, slots)) is not None:
            yield from _mismatch(_label(name, group), found, derived)


def disagreements(inputs: "PyAttentionInputs", values: Values) -> Iterator[str]:
    if problems := [*_sizes(values), *_signs(values)]:
        yield from problems
        return
    yield from _shared_state(values)
    if inputs.is_target_verify and not inputs.is_prefill:
        yield "is_target_verify is set without is_prefill"
    if inputs.lengths_are_bounds:  # a row that the device has dropped keeps its tokens
        return
    # Whichever fields the most others agree with are taken to be the right ones.
    ways = readings(_plain(values), inputs.is_prefill)
    yield from min((list(_against(inputs, values, way)) for way in ways), key=len, default=[])
