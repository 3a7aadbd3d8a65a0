"""`HostDeviceTensor`: a host tensor with its twin, on its own or as a container's field."""

from typing import TYPE_CHECKING, Any

import torch

from attn_inputs import _native
from attn_inputs.container import transfer
from attn_inputs.container.extras import names_of_extras
from attn_inputs.container.memory import Download, check_can_upload, uploaded
from attn_inputs.container.names import not_a_pair
from attn_inputs.container.sides import Place, note_equal
from attn_inputs.schema.devices import default_device, parse_device
from attn_inputs.schema.fields import TENSOR_FIELDS

if TYPE_CHECKING:
    from attn_inputs._sides import DeviceTensor, ForDevice, ForHost, HostTensor, SidedField
    from attn_inputs.container.inputs import PyAttentionInputs

_FIELDS = {name: field for field in TENSOR_FIELDS for name in (field.name, field.device_name)}


class HostDeviceTensor:
    """A host tensor and its twin on the device."""

    __slots__ = ("__weakref__", "_device", "_download", "_host")
    __module__ = "attn_inputs._core"  # as pickles name it

    def __init__(self, host: "ForHost | None" = None, device: "ForDevice | None" = None) -> None:
        self._download: Download | None = None
        self._host: Any = None
        self._device = None if device is None else _tensor("device", device)
        if host is not None:
            self._set_host(host)

    def _get_host(self) -> Any:
        if self._download is not None:
            self._host, self._download = self._download.wait(), None
        return self._host

    def _set_host(self, value: Any) -> None:
        if value is not None and not _tensor("host", value).is_cpu:
            raise _native.PlacementError(
                f"host takes a tensor on the host, but this one is on {value.device};"
                " it fits device"
            )
        self._host, self._download = value, None

    def _get_device(self) -> Any:
        return self._device

    def _set_device(self, value: Any) -> None:
        self._device = None if value is None else _tensor("device", value)

    if TYPE_CHECKING:
        host: SidedField[HostTensor]
        device: SidedField[DeviceTensor]
    else:
        host = property(_get_host, _set_host, doc="The host side or None. It waits for a download.")
        device = property(_get_device, _set_device, doc="The device side, or None.")

    def upload(self, to: torch.device | str | None = None) -> "DeviceTensor | Any":
        """Enqueue a copy of the host side to the device, and return the device side."""
        host, twin = self._host_to_upload(), self.device
        device = parse_device(
            (default_device() if twin is None else twin.device) if to is None else to
        )
        check_can_upload(device)
        self._device = uploaded(host, device, twin)
        return self._device

    def download(self, wait: bool = True) -> "HostTensor | Any":
        """Copy the device side to a new host side, and return that.

        With `wait=False` it returns None at once. Reading `host` then waits for this copy alone,
        and later work on the stream may overwrite the device side.
        """
        twin = self.device
        if twin is None:
            raise ValueError("there is no device tensor to download")
        self._download = Download(twin)
        return self.host if wait else None

    def _host_to_upload(self) -> Any:
        if (host := self.host) is None:
            raise ValueError("there is no host tensor to upload")
        return host

    def __reduce__(self) -> tuple[Any, ...]:
        return HostDeviceTensor, (self.host, self.device)

    def __repr__(self) -> str:
        try:
            host = "downloading" if self._download else _outline(self.host)
            return f"HostDeviceTensor(host={host}, device={_outline(self.device)})"
        except RuntimeError as error:
            return f"HostDeviceTensor(<{error}>)"


class FieldPair(HostDeviceTensor):
    """Reads and writes one field of a container."""

    __slots__ = ("_inputs", "_place")

    def __init__(self, inputs: "PyAttentionInputs", name: str) -> None:
        self._inputs, self._place = inputs, _place_of(inputs, name)
        self._download, self._host = None, None

    def _get_host(self) -> Any:
        if self._download is not None:
            download, self._download = self._download, None
            self._host = transfer.keep_download(self._inputs, self._place, download.wait())
        return (
            getattr(self._place.owner, self._place.host_name) if self._host is None else self._host
        )

    def _set_host(self, value: Any) -> None:
        setattr(self._place.owner, self._place.host_name, value)
        self._download = self._host = None

    def _get_device(self) -> Any:
        return self._place.device

    def _set_device(self, value: Any) -> None:
        setattr(self._place.owner, self._place.device_name, value)

    if not TYPE_CHECKING:
        host = property(_get_host, _set_host)
        device = property(_get_device, _set_device)

    def upload(self, to: torch.device | str | None = None) -> "DeviceTensor | Any":
        inputs, host, twin = self._inputs, self._host_to_upload(), self.device
        field = self._place.field
        if inputs._buffers is not None and field is not None and field.is_length:
            inputs.upload()  # a step's lengths and scalars change together
            return twin
        device = parse_device(
            (inputs.device if twin is None else twin.device) if to is None else to
        )
        check_can_upload(device)
        is_shared = inputs._buffers is None and transfer.is_shared(inputs, host, twin)
        result = uploaded(host, device, None if is_shared else twin)
        if result is not twin:
            self._set_device(result)
        if inputs._buffers is None:
            note_equal(inputs, [self._place])
        return result


def _place_of(inputs: "PyAttentionInputs", name: str) -> Place:
    if not isinstance(name, str):
        raise TypeError(f"pair takes a field's name, not {type(name).__name__}")
    if field := _FIELDS.get(name):
        return Place(inputs, field.name, field.device_name, field)
    if (bare := name.removesuffix("_device")) in names_of_extras(inputs):
        return Place(inputs.extras, bare, f"{bare}_device", None)
    raise AttributeError(not_a_pair(name))


def _tensor(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    return value


def _outline(tensor: torch.Tensor | None) -> str:
    if tensor is None:
        return "None"
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device}"
