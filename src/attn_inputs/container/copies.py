"""Clones and pickles. Both go through one plain description of a container."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from attn_inputs.container.extras import OwnExtras, names_of_extras
from attn_inputs.container.groups import GROUPED_NAMES
from attn_inputs.container.sides import held, note_equal, places, without_stale_sides
from attn_inputs.schema.config import BatchConfig
from attn_inputs.schema.fields import CARRIED, FIELD_NAMES

if TYPE_CHECKING:
    from attn_inputs.container.inputs import PyAttentionInputs

Inputs = TypeVar("Inputs", bound="PyAttentionInputs")

# Saved inputs must open in every later release: a change here needs a migration in `restore`.
FORMAT_VERSION = 3


def shallow_copy(inputs: Inputs) -> Inputs:
    result = inputs._sibling(False)
    if inputs._buffers is None:
        extras = OwnExtras(inputs.device)
        vars(extras).update(vars(inputs.extras))
        result._set_origin(inputs.device, inputs.config, inputs.group, extras)
    return result


def _contents(inputs: "PyAttentionInputs") -> dict[str, dict[str, Any]]:
    """Every field, less plain ones that only show their group's list entry, and the extras."""
    inputs = without_stale_sides(inputs)
    values = {name: held(inputs, name) for name in FIELD_NAMES}
    for name, list_name in GROUPED_NAMES:
        entries = values[list_name]
        if values[name] is (entries[inputs.group] if inputs.group < len(entries) else None):
            del values[name]
    sides = [side for name in names_of_extras(inputs) for side in (name, f"{name}_device")]
    return {"fields": values, "extras": {side: getattr(inputs.extras, side) for side in sides}}


def _owned(
    inputs: "PyAttentionInputs", copy_carried: Callable[[Any], Any]
) -> dict[str, dict[str, Any]]:
    copies: dict[int, torch.Tensor] = {}  # a tensor that stands in two fields stays one

    def own(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(own, value))
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in copies:
            copies[id(value)] = value.clone(memory_format=torch.contiguous_format)
        return copies[id(value)]

    contents = _contents(inputs)
    with torch.inference_mode(False):
        fields = {
            name: copy_carried(value) if name in CARRIED else own(value)
            for name, value in contents["fields"].items()
        }
        extras = {name: own(value) for name, value in contents["extras"].items()}
    _ = inputs.batch_size  # raises if another thread has built a step over what was being copied
    return {"fields": fields, "extras": extras}


def _assign(inputs: "PyAttentionInputs", contents: dict[str, Any]) -> None:
    for owner, values in (inputs, contents["fields"]), (inputs.extras, contents["extras"]):
        for name, value in values.items():
            setattr(owner, name, value)
    note_equal(inputs, places(inputs))


def clone(inputs: "PyAttentionInputs", memo: dict[int, Any] | None = None) -> "PyAttentionInputs":
    """With `deepcopy`'s `memo`, the carried objects are copied too."""
    result = type(inputs)(inputs.device)
    result._start(inputs.device, inputs.config, inputs.group)
    if memo is not None:
        memo[id(inputs)] = result
    _assign(result, _owned(inputs, lambda x: x if memo is None else copy.deepcopy(x, memo)))
    return result


def saved_state(inputs: "PyAttentionInputs") -> dict[str, Any]:
    # A multiprocessing queue pickles later and moves tensors to shared memory, so it must not be
    # given views of the builder's buffers.
    contents = _contents(inputs) if inputs._buffers is None else _owned(inputs, lambda x: x)
    return {
        "version": FORMAT_VERSION,
        "device": str(inputs.device),
        "config": inputs.config and inputs.config.model_dump(),
        "group": inputs.group,
        **contents,
    }


def restore(inputs: "PyAttentionInputs", state: dict[str, Any]) -> None:
    version = state.get("version") if isinstance(state, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"these inputs were saved in format {version!r}, and this release of attn_inputs"
            f" reads formats 1 to {FORMAT_VERSION}; upgrade it"
        )
    if version == 1:
        state = {**state, "extras": {}}
    config = state["config"] and BatchConfig(**state["config"])
    inputs._start(_device_after_loading(state), config, state["group"])
    _assign(inputs, state)


def _device_after_loading(state: dict[str, Any]) -> torch.device:
    """`torch.load(map_location=…)` may have moved the device sides."""
    saved = torch.device(state["device"])
    for name, value in (*state["fields"].items(), *state["extras"].items()):
        for tensor in value if isinstance(value, tuple) else (value,):
            if name.endswith(("_device", "_device_by_group")) and isinstance(tensor, torch.Tensor):
                moved = tensor.device.type != saved.type or saved.index is not None
                return tensor.device if moved else saved
    return saved
