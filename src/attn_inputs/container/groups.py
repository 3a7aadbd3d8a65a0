"""A container's cache groups."""

from typing import TYPE_CHECKING

from attn_inputs.schema.fields import TENSOR_FIELDS

if TYPE_CHECKING:
    from attn_inputs.container.inputs import PyAttentionInputs

# Each grouped field's plain name and its list's, side by side.
GROUPED_NAMES = [
    names for field in TENSOR_FIELDS for names in zip(field.names, field.list_names, strict=False)
]


def for_group(inputs: "PyAttentionInputs", group: int) -> "PyAttentionInputs":
    other = inputs._switched(group)
    return other.__copy__() if inputs._buffers is None else other  # with `extras` of its own
