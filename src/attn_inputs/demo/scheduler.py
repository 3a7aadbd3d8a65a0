"""The host's half: continuous batching that starts each step before it reads the last one's tokens.

Requests join, are prefilled in chunks, decode and leave.
"""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch

from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.container.pair import HostDeviceTensor
from attn_inputs.step.builder import InputsBuilder


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    temperature: float = 0.0
    seed: int = field(default_factory=lambda: random.getrandbits(30))
    answer: list[int] = field(default_factory=list)
    done: bool = False
    # While it runs: its row in the builder's block tables, its blocks, and the tokens in them once
    # the steps in flight have run. Up to `unconfirmed` of those are drafts that may be rejected.
    index: int = -1
    blocks: list[int] = field(default_factory=list)
    cached: int = 0
    unconfirmed: int = 0

    @property
    def longest(self) -> int:
        """The last token of an answer is never fed back."""
        return len(self.prompt) + self.max_new_tokens - 1


@dataclass
class Totals:
    metadata_seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0


class _Row(NamedTuple):
    request: Request
    ids: Sequence[int]
    drafts: int
    answers: bool  # false for a chunk that doesn't end its prompt


class Scheduler:
    """A request takes all the blocks it may need when it joins, so none is ever preempted.

    `run_step` enqueues one of `forward.py`'s steps, and `drafts` is its k.

    Attributes:
        steps_ahead: Steps left unread while the next is built. With 0 the host waits for each.
    """

    def __init__(
        self,
        builder: InputsBuilder,
        run_step: Callable[[PyAttentionInputs], torch.Tensor],
        stop_tokens: Collection[int] = (),
        drafts: int = 0,
    ) -> None:
        self._builder, self._run_step, self._config = builder, run_step, builder.config
        self._stop_tokens, self._drafts = stop_tokens, drafts
        caches = [group for group in self._config.groups if group.kind == "cache"]
        if len({group.block_size for group in caches}) != 1:
            raise ValueError("this scheduler needs a cache, with one block size for all its groups")
        # Every group has a cache of its own, so a request uses the same ids in each.
        self._block_size = caches[0].block_size
        self._usable_blocks = min(group.num_blocks for group in caches) - 1
        self._free_blocks = list(range(1, self._usable_blocks + 1))
        # A request's state slot is its index + 1, so the slots too limit how many run at once.
        slots = [group.num_blocks - 1 for group in self._config.groups if group.kind == "state"]
        self._free_indices = list(range(min([self._config.max_batch_size, *slots])))
        self.steps_ahead = 1
        self.totals = Totals()

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, temperature: float = 0.0
    ) -> list[list[int]]:
        """A prompt's seed is its place in the list, so the same call gives the same answers."""
        requests = [Request(p, max_new_tokens, temperature, seed) for seed, p in enumerate(prompts)]
        for _ in self.run(requests):
            pass
        return [request.answer for request in requests]

    def run(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Answer the requests. As each step is read, yield those that took part in it."""
        for number, request in enumerate(requests):
            self._check(number, request)
        waiting = deque(requests)
        running: list[Request] = []
        in_flight: deque[tuple[list[_Row], HostDeviceTensor]] = deque()
        try:
            while waiting or running:
                if rows := self._choose(self._in_order(running, waiting)):
                    in_flight.append((rows, self._start(rows)))
                    if len(in_flight) <= self.steps_ahead:
                        continue
                served = self._read(*in_flight.popleft())
                for request in served:
                    if request.done:
                        running.remove(request)
                        self._leave(request)
                yield served
        finally:
            for request in running:
                self._leave(request)

    def _check(self, number: int, request: Request) -> None:
        if not request.prompt or request.max_new_tokens < 1:
            raise ValueError(f"request {number} needs a prompt, and room for at least one token")
        if min(request.prompt) < 0:
            raise ValueError(f"request {number} has a negative token")
        if not 0 <= request.temperature < math.inf:
            raise ValueError(f"a temperature must be 0 or more, not {request.temperature}")
        room = min(self._config.max_seq_len, self._usable_blocks * self._block_size)
        if (needed := max(request.longest, self._reach(request))) > room:
            raise ValueError(f"request {number} needs {needed} tokens of cache, but {room} fit")

    def _reach(self, request: Request) -> int:
        """Its last step may check k drafts that it has no use for, and then make k more."""
        return min(request.longest + 2 * self._drafts, self._config.max_seq_len)

    def _in_order(self, running: list[Request], waiting: deque[Request]) -> Iterator[Request]:
        """A request joins only once a step has room for it, so the first step starts sooner."""
        yield from running
        while waiting and self._join(waiting[0]):
            running.append(waiting.popleft())
            yield running[-1]

    def _join(self, request: Request) -> bool:
        needed = -(-self._reach(request) // self._block_size)
        if not self._free_indices or needed > len(self._free_blocks):
            return False
        request.index = self._free_indices.pop()
        request.blocks = self._free_blocks[-needed:]
        del self._free_blocks[-needed:]
        start = time.perf_counter()
        for number, group in enumerate(self._config.groups):
            ids = [request.index + 1] if group.kind == "state" else request.blocks
            self._builder.blocks.assign(request.index, ids, number)
        self.totals.metadata_seconds += time.perf_counter() - start
        return True

    def _leave(self, request: Request) -> None:
        """A step in flight may still write its blocks, but runs before any of their next owner."""
        self._builder.blocks.release(request.index)
        self._free_indices.append(request.index)
        self._free_blocks += request.blocks

    def _choose(self, requests: Iterable[Request]) -> list[_Row]:
        """Requests are served in the order they joined, so prompts get what decoding leaves."""
        rows, room, max_seq_len = [], self._config.max_tokens, self._config.max_seq_len
        for request in requests:
            if request.cached < len(request.prompt):
                chunk = request.prompt[request.cached : request.cached + room]
                row = _Row(request, chunk, 0, request.cached + room >= len(request.prompt))
            elif request.cached < request.longest:
                drafts = min(self._drafts, room - 1, max_seq_len - request.cached - 1)
                row = _Row(request, range(-1, -2 - drafts, -1), drafts, True)  # see `EXTRAS`
            else:
                continue  # the steps in flight finish it, unless they reject drafts
            rows.append(row)
            if not (room := room - len(row.ids)):
                break
        return rows

    def _start(self, rows: list[_Row]) -> HostDeviceTensor:
        """Enqueue the upload, the replay and the download. Nothing here waits for the device."""
        tokens = HostDeviceTensor(device=self._run_step(self._build(rows)))
        tokens.download(wait=False)
        for request, ids, drafts, _ in rows:
            request.cached += len(ids)
            request.unconfirmed += drafts
        return tokens

    def _build(self, rows: list[_Row]) -> PyAttentionInputs:
        requests, lengths = [row.request for row in rows], [len(row.ids) for row in rows]
        step: dict[str, Any] = {
            "prefix_lengths": [request.cached for request in requests],
            "request_indices": [request.index for request in requests],
            "unconfirmed": [request.unconfirmed for request in requests],
            "lookahead": self._drafts,
            "extras": {
                "input_ids": list(chain.from_iterable(row.ids for row in rows)),
                "temperature": [request.temperature for request in requests],
                "seed": [request.seed for request in requests],
            },
        }
        start = time.perf_counter()
        if requests[-1].cached < len(requests[-1].prompt):
            inputs = self._builder.prefill(lengths, **step)
        elif self._drafts:
            inputs = self._builder.target_verify(lengths, **step)
        else:
            inputs = self._builder.decode(**step)
        self.totals.metadata_seconds += time.perf_counter() - start
        return inputs

    def _read(self, rows: list[_Row], tokens: HostDeviceTensor) -> list[Request]:
        """Waits for this step alone. A request that stops here is already in the next one."""
        served = []
        for (request, _, drafts, answers), new in zip(rows, tokens.host.tolist(), strict=True):
            if request.done:
                continue
            served.append(request)
            accepted = len(new) - 1 - new.count(-1)
            request.cached -= drafts - accepted
            request.unconfirmed -= drafts
            self.totals.drafted += drafts
            self.totals.accepted += accepted
            for token in new[: 1 + accepted] if answers else ():
                request.answer.append(token)
                if token in self._stop_tokens or len(request.answer) == request.max_new_tokens:
                    request.done = True
                    break
        return served
