"""Host-to-host connections among a group's ranks, on which nothing waits for ever."""

from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from attn_inputs.distributed.rendezvous import meet
from attn_inputs.distributed.waiter import Waiter

DEFAULT_TIMEOUT = timedelta(minutes=10)

_PROTOCOL = 3
_HEADER_BYTES = 8  # the message's length
_FRAME_BYTES = 1 << 16  # a longer message sends the rest separately
_TAG, _UNUSED_TAG = 0, 1
_AT_ONCE = timedelta(milliseconds=1)


class RankError(RuntimeError):
    """Another rank is gone, silent or out of step. What raised it can't be used again."""


class _PeerError(Exception):
    """Its arguments are a rank, and what gloo said of it."""


class Channel:
    """A gloo backend of its own, whatever the group's.

    Steps are made and read on the host, so NCCL would cost a sync. And gloo closes every
    connection on a timeout, which must not take the model's collectives with it.

    Every rank of the group must make it at the same point, with equal `settings`.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, timeout: timedelta, settings: Mapping[str, object]
    ) -> None:
        if not isinstance(timeout, timedelta) or timeout < timedelta(milliseconds=1):
            raise ValueError(f"timeout must be a timedelta of at least 1 ms, not {timeout!r}")
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
        self.failure: str | None = None
        self._timeout = timeout
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._frame = bytearray(_FRAME_BYTES)
        self._frame_tensor = torch.frombuffer(self._frame, dtype=torch.uint8)
        self._gloo: Any = None
        self._waiter = Waiter()
        try:
            self._connect(group or dist.group.WORLD, {"protocol": _PROTOCOL, **settings})
            self.all_gather([0], "the start")  # to leave sooner would fail those still connecting
        except BaseException:
            self.close("the ranks could not start")
            raise

    def _connect(self, group: Any, settings: Mapping[str, object]) -> None:
        try:
            shared = group.get_group_store()
            store, everyones = meet(shared, self.rank, self.size, settings, self._timeout)
            _check_equal(everyones)
            self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)
        except (TimeoutError, RuntimeError) as error:
            raise RankError(f"not every rank joined within {self._timeout}: {error}") from None

    def close(self, reason: str) -> None:
        """Drop the connections, so that peers that wait on them fail at once."""
        self.failure = self.failure or reason
        self._gloo = None
        self._waiter.close()

    def check_open(self) -> None:
        if self.failure:
            raise RankError(f"rank {self.rank} is disconnected: {self.failure}")

    def send(self, parts: Sequence[bytes], what: str) -> None:
        """Send the joined parts to every other rank, and wait until each has asked for them."""
        length = _HEADER_BYTES + sum(map(len, parts))
        message = bytearray().join([length.to_bytes(_HEADER_BYTES, "little"), *parts])
        tensor = torch.frombuffer(message, dtype=torch.uint8)
        for frame in tensor.tensor_split([_FRAME_BYTES]) if length > _FRAME_BYTES else [tensor]:
            self._transfer([("send", frame, peer) for peer in self._peers], f"take {what}")

    def receive(self, sender: int, what: str) -> bytearray:
        # gloo lets a message be shorter than the buffer, so its length needs no message.
        self._transfer([("recv", self._frame_tensor, sender)], f"send {what}")
        length = int.from_bytes(self._frame[:_HEADER_BYTES], "little")
        message = self._frame[_HEADER_BYTES:length]
        if length > _FRAME_BYTES:
            rest = bytearray(length - _FRAME_BYTES)
            tensor = torch.frombuffer(rest, dtype=torch.uint8)
            self._transfer([("recv", tensor, sender)], f"send {what}")
            message += rest
        return message

    def all_gather(self, values: Sequence[int], what: str) -> list[list[int]]:
        """In one round between all pairs; gloo's own takes a round a rank, on another thread."""
        arrays = [array("q", values) for _ in range(self.size)]
        tensors = [torch.frombuffer(each, dtype=torch.int64) for each in arrays]
        receives = [("recv", tensors[peer], peer) for peer in self._peers]
        sends = [("send", tensors[self.rank], peer) for peer in self._peers]
        self._transfer(receives + sends, f"come to {what}")
        return [each.tolist() for each in arrays]

    def _transfer(self, transfers: list[tuple[str, torch.Tensor, int]], duty: str) -> None:
        """Start every transfer, given as gloo's method, a tensor and a peer, then wait for all."""
        started: deque[tuple[Any, int]] = deque()
        try:
            for method, tensor, peer in transfers:
                try:
                    started.append((getattr(self._gloo, method)([tensor], peer, _TAG), peer))
                except RuntimeError as error:
                    raise _PeerError(peer, str(error)) from None
            if started:
                self._waiter.call(partial(_wait_for, started))
        except _PeerError as error:
            peer, cause = error.args
            self.close(f"rank {peer} did not {duty}")
            raise RankError(
                f"{self.failure}: it has died, failed or stayed silent for {self._timeout}. "
                f"gloo says: {cause}"
            ) from None
        except BaseException as error:  # from a signal handler
            self._break_connections()
            self.close(f"it was interrupted, by {error!r}")
            raise
        finally:
            started.clear()  # held by a traceback, they would keep the connections open

    def _break_connections(self) -> None:
        """gloo can't cancel a wait, but a timeout in any other one ends them all."""
        for peer in self._peers:
            with suppress(RuntimeError):
                self._gloo.recv([self._frame_tensor], peer, _UNUSED_TAG).wait(_AT_ONCE)


def _wait_for(started: deque[tuple[Any, int]]) -> None:
    while started:
        peer = started[0][1]
        try:
            started.popleft()[0].wait()
        except RuntimeError as error:
            raise _PeerError(peer, str(error)) from None


def _check_equal(settings: list[dict[str, object]]) -> None:
    for rank, own in enumerate(settings):
        for name in {**settings[0], **own}:
            if own.get(name) != settings[0].get(name):
                raise ValueError(
                    f"the ranks must agree on {name}, but rank 0 has {settings[0].get(name)} and "
                    f"rank {rank} has {own.get(name)}"
                )
