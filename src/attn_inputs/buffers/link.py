"""The ring's link to a GPU: its launch graphs, and the order of its streams."""

import ctypes
import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from attn_inputs.buffers.shapes import RingShape

_one_capture_at_a_time = threading.RLock()  # torch's random generator is shared by all


@contextmanager
def recording(graph: torch.cuda.CUDAGraph, pool: tuple[int, int] | None = None) -> Iterator[None]:
    """Capture on the current stream. `torch.cuda.graph` would sync and empty the cache."""
    with _one_capture_at_a_time, ExitStack() as cleanup:
        if gc.isenabled():
            gc.disable()  # collecting some dead graph would be an illegal call
            cleanup.callback(gc.enable)
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
        cleanup.callback(graph.capture_end)
        yield


class CudaLink:
    """The ring calls this only off its fast path: for a new stream or thread, or a long wait."""

    def __init__(
        self,
        slots: torch.Tensor,
        staging: torch.Tensor,
        acknowledged: torch.Tensor,
        shape: RingShape,
    ) -> None:
        from attn_inputs.buffers.kernels import upload

        self._device = staging.device
        self._streams = [torch.cuda.current_stream(self._device)]  # the uploads', then readers'
        self._streams_seen = set(self._streams)
        self._scratch = torch.empty(1, dtype=torch.uint8, device=self._device)
        self._guarded: list[torch.Tensor] = []
        for tensor in (self._scratch, slots, staging, acknowledged):
            self.guard(tensor)

        # Launching Triton from Python on each step is too slow, so each slot gets a small graph.
        words, staged = slots.view(torch.int64), staging.view(torch.int64)
        self._graphs = [torch.cuda.CUDAGraph() for _ in words]
        with torch.cuda.device(self._device):
            upload(words[0], staged, acknowledged, shape)  # compiles; a zeroed slot has no jobs
            with torch.cuda.stream(torch.cuda.Stream()):
                for graph, slot in zip(self._graphs, words, strict=True):
                    with recording(graph):
                        upload(slot, staged, acknowledged, shape)
            for graph in self._graphs:
                graph.replay()  # a graph's first launch is slow
            self._streams[0].synchronize()  # before the host writes a slot
            self.driver = self._find_driver()

    def _find_driver(self) -> tuple[int, int, int, int, list[int]] | None:
        """What `Driver` in `ring.h` needs to launch without torch. ROCm goes through torch."""
        if torch.version.hip:
            return None
        cuda = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        cuda.cuCtxGetCurrent(ctypes.byref(context))
        launch, capturing, current = (
            ctypes.cast(function, ctypes.c_void_p).value or 0
            for function in (cuda.cuGraphLaunch, cuda.cuStreamIsCapturing, cuda.cuCtxGetCurrent)
        )
        graphs = [graph.raw_cuda_graph_exec() for graph in self._graphs]
        return launch, capturing, current, context.value or 0, graphs

    def guard(self, tensor: torch.Tensor) -> None:
        """Once freed, the memory must not be reused until every stream that saw it has moved on."""
        self._guarded.append(tensor)
        for stream in self._streams_seen:
            self._record(tensor, stream)

    def _record(self, tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
        if tensor.is_cuda:
            tensor.record_stream(stream)
            return
        # The pinned allocator has no `record_stream`, but it notes the stream of each copy.
        with torch.cuda.stream(stream):
            self._scratch.copy_(tensor.view(-1).view(torch.uint8)[:1], non_blocking=True)

    def _join(self, earlier: list[torch.cuda.Stream]) -> torch.cuda.Stream:
        current = torch.cuda.current_stream(self._device)
        for stream in earlier:
            if stream != current:
                current.wait_stream(stream)
        if current not in self._streams_seen:
            self._streams_seen.add(current)
            for tensor in self._guarded:
                self._record(tensor, current)
        return current

    def add_reader(self) -> None:
        self._streams.append(self._join(self._streams[:1]))

    def take_over(self) -> None:
        self._streams = [self._join(self._streams)]

    def launch(self, slot: int) -> None:
        with torch.cuda.device(self._device):
            self._graphs[slot].replay()

    def capturing(self) -> bool:
        with torch.cuda.device(self._device):
            return torch.cuda.is_current_stream_capturing()

    def drain(self) -> None:
        self._streams[0].synchronize()

    def idle(self) -> bool:
        return self._streams[0].query()
