"""The ring's link to a GPU: its launch graphs, and the streams that use its memory."""

from collections.abc import Callable
from functools import partial

import torch

from attn_inputs import _native
from attn_inputs.kernels import compat
from attn_inputs.kernels.recording import recording
from attn_inputs.step.streams import StreamOrder

Upload = Callable[[torch.Tensor, bool], None]  # a slot, and whether it resolves


class CudaLink:
    """The ring calls this only off its fast path: for a new stream or thread, or a long wait."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = _GuardedMemory(device)
        self._streams = StreamOrder(
            partial(torch.cuda.current_stream, device), self._memory.add_stream
        )
        self._memory.add_stream(self._streams.uploads)
        self.guard = self._memory.guard
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def connect(self, slots: torch.Tensor, upload: Upload, resolves: bool) -> _native.Link:
        """Launching Triton from Python on each step is too slow, so each slot gets small graphs."""
        kinds = (False, True) if resolves else (False,)
        with torch.cuda.device(self._device):
            upload(slots[0], resolves)  # compiles; a zeroed slot has no jobs
            with torch.cuda.stream(torch.cuda.Stream()):
                for slot in slots:
                    graphs = [torch.cuda.CUDAGraph() for _ in kinds]
                    for graph, kind in zip(graphs, kinds, strict=True):
                        with recording(graph):
                            upload(slot, kind)
                    self._graphs += graphs[0], graphs[-1]
            for graph in self._graphs:
                graph.replay()  # a graph's first launch is slow
            self._drain()  # before the host writes a slot
            driver = compat.driver_addresses()
        return _native.Link(
            launch=self._launch,
            capturing=self._capturing,
            add_reader=self._streams.add_reader,
            take_over=self._streams.take_over,
            drain=self._drain,
            idle=self._idle,
            current_stream=None,
            driver=driver,
            graphs=[graph.raw_cuda_graph_exec() for graph in self._graphs] if driver else [],
        )

    def _launch(self, graph: int) -> None:
        with torch.cuda.device(self._device):
            self._graphs[graph].replay()

    def _capturing(self) -> bool:
        with torch.cuda.device(self._device):
            return torch.cuda.is_current_stream_capturing()

    def _drain(self) -> None:
        self._streams.uploads.synchronize()

    def _idle(self) -> bool:
        return self._streams.uploads.query()


class _GuardedMemory:
    """Once freed, this memory is not reused until every stream that saw it has moved on."""

    def __init__(self, device: torch.device) -> None:
        self._scratch = torch.empty(1, dtype=torch.uint8, device=device)
        self.tensors = [self._scratch]
        self._streams: list[torch.cuda.Stream] = []

    def guard(self, tensor: torch.Tensor) -> None:
        self.tensors.append(tensor)
        for stream in self._streams:
            self._record(tensor, stream)

    def add_stream(self, stream: torch.cuda.Stream) -> None:
        self._streams.append(stream)
        for tensor in self.tensors:
            self._record(tensor, stream)

    def _record(self, tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
        if tensor.is_cuda:
            tensor.record_stream(stream)
            return
        # The pinned allocator has no `record_stream`, but it notes the stream of each copy.
        with torch.cuda.stream(stream):
            self._scratch.copy_(tensor.view(-1).view(torch.uint8)[:1], non_blocking=True)
