"""What a container holds on each side, and whether a device side still matches its host's."""

from typing import TYPE_CHECKING, Any, NamedTuple

from attn_inputs._native import Sent
from attn_inputs.container.extras import names_of_extras
from attn_inputs.kernels import compat
from attn_inputs.schema.fields import TENSOR_FIELDS, TensorField

if TYPE_CHECKING:
    from attn_inputs.container.inputs import PyAttentionInputs

_NEED_PREFIX = {
    name
    for field in TENSOR_FIELDS
    for name in (field.name, *field.list_names[:1])
    if field.needs_prefix
}


def held(inputs: "PyAttentionInputs", name: str) -> Any:
    """A field, with a host side that only the device could give as unset."""
    if name in _NEED_PREFIX and inputs.lengths_are_bounds:
        return () if name.endswith("_by_group") else None
    return getattr(inputs, name)


class Place(NamedTuple):
    """Where a container keeps a host side and its twin: a tensor each, or a tuple of them."""

    owner: Any  # the container, or its extras
    host_name: str
    device_name: str
    field: TensorField | None

    @property
    def host(self) -> Any:
        return (held if self.field else getattr)(self.owner, self.host_name)

    @property
    def device(self) -> Any:
        return getattr(self.owner, self.device_name)

    @property
    def is_list(self) -> bool:
        return self.field is not None and self.host_name != self.field.name

    @property
    def key(self) -> str:
        return self.host_name if self.field else f"extras.{self.host_name}"

    def of(self, inputs: "PyAttentionInputs") -> "Place":
        return self._replace(owner=inputs if self.field else inputs.extras)


# A field's lists come before its plain tensors, which may only show an entry of theirs.
_NAMES = [
    (names[0], names[1], field)
    for field in TENSOR_FIELDS
    for names in (field.list_names, field.names[:2])
    if names
]


def places(inputs: "PyAttentionInputs") -> list[Place]:
    """Those of the extras, and of the fields that are set on either side."""
    read = held if inputs.lengths_are_bounds else getattr
    found = [
        Place(inputs, host, device, field)
        for host, device, field in _NAMES
        if _is_set(read(inputs, host)) or _is_set(getattr(inputs, device))
    ]
    extras = names_of_extras(inputs)
    return found + [Place(inputs.extras, name, f"{name}_device", None) for name in extras]


def note_equal(inputs: "PyAttentionInputs", equal: list[Place]) -> None:
    """Note that we have made a hand-filled container's sides equal, where it has both."""
    sent = dict(inputs._sent or {})  # a shallow copy shares the old one
    for place in equal:
        host, device = place.host, place.device
        if not (_is_set(host) and _is_set(device)):
            continue
        _, host_name, device_name, field = place
        is_lengths = field is not None and field.is_length and not field.is_table
        version_of = compat.version_of if is_lengths and not device.is_inference() else None
        unowned, names = Place(None, host_name, device_name, field), (host_name, device_name)
        sent[place.key] = Sent(unowned, names, (host, device), not field, is_lengths, version_of)
    inputs._sent = sent


def without_stale_sides(inputs: "PyAttentionInputs") -> "PyAttentionInputs":
    """`inputs`, or a copy without the device sides made for host tensors since rebound."""
    if stale := inputs._rebound_places():
        inputs = inputs.__copy__()
        for place in stale:
            setattr(place.of(inputs).owner, place.device_name, None)
    return inputs


def with_edited_lengths(inputs: "PyAttentionInputs", *, host_wins: bool) -> "PyAttentionInputs":
    """`inputs`, or a copy without the side of a length that an edit in place has left behind.

    Unless `host_wins`, the device side counts even where only the host's was edited.
    """
    edited = inputs
    for place, on_host in inputs._edited_places():
        edited = inputs.__copy__() if edited is inputs else edited
        if on_host and host_wins:
            setattr(edited, place.device_name, None)
            continue
        edited.lengths_are_bounds = True
        edited.max_seqlen = edited.max_kv_seqlen = 0
        if place.field and not place.field.needs_prefix:
            edited.cu_seqlens = edited.input_lengths = None
    return edited


def _is_set(side: Any) -> bool:
    return side is not None and (type(side) is not tuple or bool(side))
