"""Warm-up and capture of one CUDA graph, and the way back from a failed one."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from attn_inputs.buffers.link import recording

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent.parent)
# torch 2.11's allocators go on pointing at a graph whose capture CUDA aborted.
_aborted_graphs: list[torch.cuda.CUDAGraph] = []


class CaptureError(RuntimeError):
    """`forward` did something that a graph can't hold, such as a sync or a read of a host field."""


@contextmanager
def naming_the_line(bucket: object) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, NotImplementedError):
        raise
    except RuntimeError as error:
        frames = traceback.extract_tb(error.__traceback__)[2:] or traceback.extract_stack()
        theirs = [f for f in frames if not any(map(Path(f.filename).is_relative_to, _LIBRARIES))]
        frame = (theirs or frames)[-1]
        cause = str(error)
        if "when stream is capturing" in cause:
            cause = f"it synced with the GPU, which a graph can't ({cause.splitlines()[0]})"
        raise CaptureError(
            f"can't capture {bucket}: {cause}\n  at {frame.filename}:{frame.lineno}: {frame.line}"
        ) from error


class Capturer:
    """Captures on one stream and into one memory pool, which the graphs then share."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._anchor: torch.cuda.CUDAGraph | None = None

    def capture(self, call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                call()  # compiles, tunes and plans, none of which a capture allows
                return self._record(call)
        finally:
            current.wait_stream(self._stream)

    def _record(self, call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        pool = (self._anchor or self._start_pool()).pool()
        graph = torch.cuda.CUDAGraph()
        failure: BaseException | None = None
        try:
            with recording(graph, pool):
                try:
                    outputs = call()
                except BaseException as error:  # ending the capture may raise over it
                    failure = error
        except RuntimeError as error:
            self._recover(graph, pool)
            failure = failure or error
        if failure is not None:
            raise failure
        return graph, outputs

    def _start_pool(self) -> torch.cuda.CUDAGraph:
        """A pool dies with its last graph, and torch then fails on it. This graph outlasts all."""
        anchor = torch.cuda.CUDAGraph()
        with recording(anchor):
            torch.zeros(1, device=self._device)
        self._anchor = anchor
        return anchor

    def _recover(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        """After CUDA aborts a capture, torch still counts it as under way."""
        _aborted_graphs.append(graph)
        with suppress(RuntimeError):  # later releases have done this already
            torch._C._cuda_endAllocateToPool(self._device.index, pool)
        self._start_pool()  # and the end of a capture takes the random generator out of that mode
