"""Copies one tensor between the host and a device, without waiting for either."""

from collections import defaultdict

import torch

from attn_inputs import _native
from attn_inputs.kernels import compat
from attn_inputs.kernels.graphs import is_capturing

_MAILBOX_BYTES = 1 << 15
_MAILBOXES_A_STREAM = 32
_PLAIN_TYPES = {torch.int64, torch.int32, torch.bool, torch.float32, torch.bfloat16, torch.float16}


def check_can_upload(device: torch.device) -> None:
    if device.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"can't upload to {device}: there is no CUDA device; use device='cpu'")
    if is_capturing(device):
        raise RuntimeError("can't upload during a graph capture: it would freeze the host values")


def _can_hold(twin: torch.Tensor, host: torch.Tensor, device: torch.device) -> bool:
    place = twin.device
    return (
        (twin.shape, twin.dtype, place.type) == (host.shape, host.dtype, device.type)
        and device.index in (None, place.index)
        and (twin.is_contiguous() or all(map(_is_distinct, twin.stride(), twin.shape)))
        and (twin.data_ptr() != host.data_ptr() or not host.numel())
    )


def _is_distinct(stride: int, size: int) -> bool:
    """Whether each index of a dimension has memory of its own."""
    return stride != 0 or size <= 1


def uploaded(
    host: torch.Tensor, device: torch.device, twin: torch.Tensor | None = None
) -> torch.Tensor:
    """Overwrites `twin` if it fits, so that a graph that captured its address stays right."""
    if twin is not None and not _can_hold(twin, host, device):
        twin = None
    host = host.detach()
    if device.type == "cuda":
        # Only a contiguous pinned copy is surely asynchronous, and torch keeps this one alive
        # until it has run. The caller's tensor is then free to change.
        host = torch.empty(host.shape, dtype=host.dtype, device="cpu", pin_memory=True).copy_(host)
    with torch.inference_mode(twin is not None and twin.is_inference()):
        if twin is None:
            twin = torch.empty(host.shape, dtype=host.dtype, device=device)
        (twin.detach() if twin.requires_grad else twin).copy_(host, non_blocking=True)
    return twin


class _Mailbox:
    """Pinned memory and an event, kept for one stream: making them costs more than a small copy.

    It is never freed and its copies run in order, so it can be reused before the last has run.
    """

    __slots__ = ("event", "idle", "post", "read")

    def __init__(self, idle: list["_Mailbox"], stream: int) -> None:
        self.idle, self.event = idle, torch.cuda.Event()
        self.event.record()  # which makes the driver's event, and this thread's context current
        memory = torch.empty(_MAILBOX_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        driver = compat.driver_addresses() or {}
        core = _native.Mailbox(memory, self.event.cuda_event, stream, driver)
        self.post, self.read = core.post, core.read


# By device and stream: all the mailboxes, and the idle ones.
_mailboxes: defaultdict[tuple[int, int], tuple[list[_Mailbox], list[_Mailbox]]] = defaultdict(
    lambda: ([], [])
)


def _post(source: torch.Tensor) -> _Mailbox | None:
    """Start the copy of a small, plain CUDA tensor. Any other is left to torch."""
    is_plain = type(source) is torch.Tensor and source.dtype in _PLAIN_TYPES and not source.is_neg()
    if not is_plain or compat.dispatch_modes():
        return None
    device = source.get_device()
    stream = compat.raw_stream(device)
    made, idle = _mailboxes[device, stream]
    try:
        mailbox = idle.pop()
    except IndexError:
        is_usable = device == compat.current_device() and not torch.version.hip
        if not is_usable or len(made) >= _MAILBOXES_A_STREAM or is_capturing(source.device):
            return None
        made.append(mailbox := _Mailbox(idle, stream))
    if mailbox.post(source):
        return mailbox
    idle.append(mailbox)
    return None


class Download:
    """A copy of a device tensor as it is at this point of the current stream."""

    __slots__ = ("_dtype", "_event", "_host", "_mailbox", "_shape")

    def __init__(self, source: torch.Tensor) -> None:
        self._mailbox = self._event = None
        if source.is_cuda and (mailbox := _post(source)):
            self._mailbox, self._shape, self._dtype = mailbox, source.shape, source.dtype
            return
        if is_capturing(source.device):
            raise RuntimeError("can't download during a graph capture; do it after the replay")
        # torch makes this one pinned, and doesn't reuse its memory before the copy has run.
        self._host = source.detach().to("cpu", non_blocking=True, copy=True)
        if source.is_cuda:
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(source.device))

    def wait(self) -> torch.Tensor:
        if self._mailbox is not None:
            self._mailbox.event.synchronize()
            self._host = torch.empty(self._shape, dtype=self._dtype, device="cpu")
            self._mailbox.read(self._host)
        elif self._event is not None:
            self._event.synchronize()
        if self._host.is_inference():
            with torch.inference_mode(False):
                self._host = self._host.clone()
        return self._host

    def __del__(self) -> None:
        if self._mailbox is not None:
            self._mailbox.idle.append(self._mailbox)
