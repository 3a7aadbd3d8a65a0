"""A device that is behind the host: a busy GPU, or the upload kernels run late on the CPU."""

from contextlib import contextmanager

import pytest
import torch

from attn_inputs import _native
from attn_inputs.step import transport
from attn_inputs.step.streams import StreamOrder

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="uses Triton's interpreter")


def hold_gpu(seconds):
    """Keeps the current stream busy, and returns an event that fires when it is free again."""
    torch.cuda._sleep(int(seconds * 2e9))
    return torch.cuda.current_stream().record_event()


class LateStream:
    """Runs nothing until it is told to, or another stream has to wait for it."""

    def __init__(self):
        self.queue, self.done = [], 0

    def wait_stream(self, other):
        mark = other.done + len(other.queue)
        self.queue.append(lambda: other.run(mark))

    def run(self, until=float("inf")):
        while self.queue and self.done < until:
            self.done += 1
            self.queue.pop(0)()


class QueuedLink:
    """Stands in for `CudaLink`. Work runs only on `drain`, or when the ring has waited a while."""

    def __init__(self, at_once):
        self.stream, self._at_once = LateStream(), at_once
        self._order = StreamOrder(lambda: self.stream, lambda stream: None)
        self.launches = self.waits = 0
        self.on_wait = self.run_one

    @property
    def queue(self):
        return self.stream.queue

    def connect(self, slots, upload, resolves):
        self._upload = lambda graph: upload(slots[graph // 2], graph % 2)
        return _native.Link(
            launch=lambda graph: self.launch(graph),  # a test may replace it
            capturing=lambda: False,
            add_reader=self._order.add_reader,
            take_over=self._order.take_over,
            drain=self.drain,
            idle=self.idle,
            current_stream=lambda: id(self.stream),
            driver=None,
            graphs=[],
        )

    def launch(self, graph):
        self.launches += 1
        self.queue.append(lambda: self._upload(graph))
        if self._at_once:
            self.drain()

    def run_one(self):
        self._order.uploads.run(self._order.uploads.done + 1)

    def drain(self):
        self._order.uploads.run()

    def idle(self):
        self.waits += 1
        if self._order.uploads.queue:
            self.on_wait()
        return not self._order.uploads.queue

    def guard(self, tensor):
        pass


@contextmanager
def queued_links(at_once=False):
    """Rings made in this block get a `QueuedLink`. Yields the list of them."""
    links = []

    def link_to(device):
        links.append(QueuedLink(at_once))
        return links[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transport, "link_to", link_to)
        yield links


@contextmanager
def interpreted_kernels():
    """The GPU's own kernels serve all that is made and run in this block, on the CPU."""
    from attn_inputs.container import advance, device_formulas

    with queued_links(at_once=True), pytest.MonkeyPatch.context() as patch:
        patch.setattr(advance, "formulas_for", lambda device: device_formulas)
        yield


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("interpreted", marks=interpreted),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def kernel_device(request):
    """A device for each implementation of the jobs: C++, and Triton with or without a GPU."""
    if request.param == "interpreted":
        with interpreted_kernels():
            yield "cpu"
    else:
        yield request.param
