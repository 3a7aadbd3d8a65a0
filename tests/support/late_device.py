"""A device that is behind the host: a busy GPU, or the upload kernels run late on the CPU."""

from contextlib import contextmanager

import pytest
import torch

from attn_inputs.buffers.memory import Transport

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="uses Triton's interpreter")


def hold_gpu(seconds):
    """Keeps the current stream busy, and returns an event that fires when it is free again."""
    torch.cuda._sleep(int(seconds * 2e9))
    return torch.cuda.current_stream().record_event()


class QueuedLink:
    """Stands in for `CudaLink`. Work runs only on `drain`, or when the ring has waited a while."""

    driver = None

    def __init__(self, slots, staging, acknowledged, shape):
        from attn_inputs.buffers.kernels import upload

        words, staged = slots.view(torch.int64), staging.view(torch.int64)
        self._upload = lambda slot: upload(words[slot], staged, acknowledged, shape)
        self.queue, self.launches, self.waits = [], 0, 0
        self.on_wait = self.run_one

    def launch(self, slot):
        self.launches += 1
        self.queue.append(lambda: self._upload(slot))

    def run_one(self):
        self.queue.pop(0)()

    def drain(self):
        while self.queue:
            self.run_one()

    def idle(self):
        self.waits += 1
        if self.queue:
            self.on_wait()
        return not self.queue

    def guard(self, tensor):
        pass


@contextmanager
def queued_links():
    """Rings made in this block get a `QueuedLink`. Yields the list of them."""
    links = []

    def connect(_, *memory):
        links.append(QueuedLink(*memory))
        return links[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transport, "_connect", connect)
        yield links
