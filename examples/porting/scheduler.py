"""Continuous batching with preemption. The port leaves it as it is."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from examples.porting.model import BLOCK_SIZE, MAX_BATCH_SIZE, MAX_SEQ_LEN, MAX_TOKENS

STOP_TOKEN = 0


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then the answer
    cached: int = 0  # its tokens in the cache, once the steps scheduled so far have run
    blocks: list[int] = field(default_factory=list)
    done: bool = False


class Step(NamedTuple):
    """A prefill of whole prompts, or a decode of one token for each request."""

    is_prefill: bool
    requests: list[Request]
    prefix_lengths: list[int]
    input_lengths: list[int]


class BlockPool:
    def __init__(self, block_ids: Iterable[int]) -> None:
        self.free_ids = deque(block_ids)

    def extend(self, request: Request, count: int) -> list[int]:
        new = [self.free_ids.pop() for _ in range(count)]
        request.blocks += new
        return new

    def free(self, request: Request) -> None:
        self.free_ids += request.blocks
        request.blocks, request.cached = [], 0


class Scheduler:
    def __init__(self, pool: BlockPool, prompts: Iterable[Iterable[int]]) -> None:
        self.pool, self.requests = pool, [Request(list(prompt)) for prompt in prompts]
        self.waiting, self.running = deque(self.requests), []

    def schedule(self) -> Step | None:
        """None once every request is done."""
        if not (self.waiting or self.running):
            return None
        admitted = self._admit()
        requests = admitted or self._make_room()
        if not requests:
            raise MemoryError("the cache is too small for a single request")
        lengths = [len(request.tokens) if admitted else 1 for request in requests]
        step = Step(bool(admitted), requests, [request.cached for request in requests], lengths)
        for request, length in zip(requests, lengths, strict=True):
            request.cached += length
        return step

    def record(self, step: Step, tokens: list[int]) -> None:
        for request, token in zip(step.requests, tokens, strict=True):
            if request.done:  # it stopped while this step was in flight
                continue
            request.tokens.append(token)
            request.done = token == STOP_TOKEN or len(request.tokens) == MAX_SEQ_LEN
            if request.done and request in self.running:
                self.running.remove(request)
                self.pool.free(request)
            elif request.done:
                self.waiting.remove(request)

    def _admit(self) -> list[Request]:
        admitted, room = [], MAX_TOKENS
        while self.waiting and len(self.running) < MAX_BATCH_SIZE:
            request, length = self.waiting[0], len(self.waiting[0].tokens)
            if length > room or not self._reserve(request, length):
                break
            admitted.append(request)
            self.running.append(self.waiting.popleft())
            room -= length
        return admitted

    def _make_room(self) -> list[Request]:
        """For one more token each. While blocks lack, the newest request starts over."""
        while not all(self._reserve(request, request.cached + 1) for request in self.running):
            self.waiting.appendleft(self.running.pop())
            self.pool.free(self.waiting[0])
        return list(self.running)

    def _reserve(self, request: Request, tokens: int) -> bool:
        lacking = -(-tokens // BLOCK_SIZE) - len(request.blocks)
        if lacking > len(self.pool.free_ids):
            return False
        if lacking:
            self.pool.extend(request, lacking)
        return True
