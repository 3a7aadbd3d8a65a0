"""`validate()`: the fields against each other, the sides against each other, and shared memory."""

from collections.abc import Iterator
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from attn_inputs.container.consistency import disagreements
from attn_inputs.container.sides import places
from attn_inputs.schema.fields import TensorField

if TYPE_CHECKING:
    from attn_inputs.container.inputs import PyAttentionInputs

# These hold the same values by definition, or (the tables) where a block is one kernel block.
_SAME_MEANING = {
    "sequence_lengths": "prefix_lengths",
    "kv_cache_kernel_block_id": "kv_cache_block_id",
}


class _Entry(NamedTuple):
    field: TensorField | None  # None for an extra
    key: str  # the field's name, or the extra's
    name: str
    on_device: bool
    group: int | None  # within a `by_group` list
    tensor: torch.Tensor


def _entries(inputs: "PyAttentionInputs") -> Iterator[_Entry]:
    for place in sorted(places(inputs), key=lambda place: place.is_list):
        key = place.field.name if place.field else place.key
        for name, side in (place.host_name, place.host), (place.device_name, place.device):
            on_device = name == place.device_name
            if place.is_list:
                for group, tensor in enumerate(side):
                    if tensor is not None:
                        yield _Entry(place.field, key, f"{name}[{group}]", on_device, group, tensor)
            elif side is not None:
                yield _Entry(place.field, key, name, on_device, None, side)


def _unequal_sides(inputs: "PyAttentionInputs", entries: list[_Entry]) -> Iterator[str]:
    for place in places(inputs):
        if place.is_list and place.host and len(place.device) not in (0, len(place.host)):
            yield (
                f"{place.host_name} has {len(place.host)} groups, but {place.device_name} has"
                f" {len(place.device)}"
            )
    hosts = {(entry.key, entry.group): entry for entry in entries if not entry.on_device}
    for twin in entries:
        if not twin.on_device or (entry := hosts.get((twin.key, twin.group))) is None:
            continue
        here, there = entry.tensor, twin.tensor.cpu()
        if here.shape != there.shape:
            yield f"{entry.name} is {list(here.shape)}, but {twin.name} is {list(there.shape)}"
        elif (differs := (here != there) & ((here == here) | (there == there))).any():  # NaN is NaN
            at = tuple(differs.nonzero()[0].tolist())
            yield f"{entry.name}{list(at)} is {here[at]}, but {twin.name}{list(at)} is {there[at]}"


def _addresses(tensor: torch.Tensor) -> Any:
    """An array over the tensor's addresses, never read: numpy can tell if two overlap exactly."""

    class Addresses:
        __array_interface__ = {  # noqa: RUF012
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
            "typestr": f"|V{tensor.element_size()}",
        }

    return np.asarray(Addresses())


def _may_share(one: _Entry, other: _Entry) -> bool:
    meanings = {_SAME_MEANING.get(entry.key, entry.key) for entry in (one, other)}
    same_group = None in (one.group, other.group) or one.group == other.group
    return len(meanings) == 1 and same_group and one.on_device == other.on_device


def _shared_memory(entries: list[_Entry]) -> Iterator[str]:
    held = [(entry, _addresses(entry.tensor)) for entry in entries if entry.tensor.numel()]
    for (one, here), (other, there) in combinations(held, 2):
        if (
            one.tensor.device == other.tensor.device
            and not _may_share(one, other)
            and np.shares_memory(here, there)
        ):
            yield f"{one.name} and {other.name} share memory"


def validate(inputs: "PyAttentionInputs") -> None:
    if inputs._buffers is not None:
        inputs._buffers.raise_refusals()
    entries = list(_entries(inputs))
    # The host side wins where there are both. An empty tensor is RTP-LLM's way to leave one out.
    values = {
        (entry.key, entry.group): entry.tensor.cpu().long()
        for entry in sorted(entries, key=lambda entry: not entry.on_device)
        if entry.tensor.numel() and entry.field and not entry.field.is_loose
    }
    problems = [*_shared_memory(entries), *_unequal_sides(inputs, entries)]
    with torch.device("cpu"):
        problems += disagreements(inputs, values)
    if problems:
        raise ValueError("these inputs are inconsistent:\n" + "\n".join(f"- {p}" for p in problems))
