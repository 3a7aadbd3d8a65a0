"""`MirroredBuilder`: one rank schedules, and every rank builds the same inputs."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from operator import index
from typing import Any, Self, SupportsIndex

import torch
import torch.distributed as dist

from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.distributed.channel import DEFAULT_TIMEOUT, Channel, RankError
from attn_inputs.distributed.journal import JournaledBlocks, LeaderTurn
from attn_inputs.distributed.refusals import FollowerRefusals
from attn_inputs.distributed.wire import (
    Call,
    Reader,
    pack_integers,
    pack_refusals,
    pack_table,
    pack_tables,
    pack_tensor,
    pack_words,
)
from attn_inputs.schema.config import BatchConfig
from attn_inputs.schema.extras import as_tensor
from attn_inputs.step.builder import InputsBuilder


class MirroredBuilder(InputsBuilder):
    """An `InputsBuilder` whose steps are built on every rank of a process group.

    The leader uses it as any builder. Each step goes to the other ranks, the followers, in one
    message with the table changes since the last; they get its inputs from `receive` or by
    iterating. A call that the leader's builder refuses is not sent.

    All ranks make it together, with configs that differ in `device` at most.

    Args:
        group: The default process group if None. Its backend doesn't matter.
        block_tables: This rank's own, as for `InputsBuilder`. All ranks pass some, or none does.
        leader: A rank within `group`.
        timeout: How long a rank waits for another before it raises `RankError`.

    Attributes:
        is_leader: Whether this rank is the one that schedules.
    """

    blocks: JournaledBlocks

    def __init__(
        self,
        config: BatchConfig,
        group: dist.ProcessGroup | None = None,
        *,
        block_tables: Sequence[torch.Tensor] | None = None,
        leader: int = 0,
        timeout: timedelta = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__(config, block_tables)
        del self._build  # so that the three calls find this class's
        self._core = self._buffers.core
        self._extras = sorted(self.config.extras)  # a message names one by its place here
        settings = _settings_of(self.config) | {"passing block_tables": block_tables is not None}
        self._channel = Channel(group, timeout, {"class": "builder", "leader": leader, **settings})
        if leader not in range(self._channel.size):
            raise ValueError(f"leader is {leader}, but the group has {self._channel.size} ranks")
        self.is_leader = self._channel.rank == leader
        self._leader = leader
        self._turn = LeaderTurn(self._channel, leader)
        self._messages = self._steps = 0
        self._closed = False
        self.blocks = JournaledBlocks(self.blocks, self._turn)
        if not self.is_leader:
            self._refusals = FollowerRefusals(self._core, timeout)

    def set_num_blocks(self, num_blocks: SupportsIndex, group: SupportsIndex = 0) -> None:
        """As for any builder. Every rank calls it between the same two steps, with equal values."""
        own = index(num_blocks), index(group)
        with self._turn if self.is_leader else self._turn.lock:
            self._channel.check_open()
            super().set_num_blocks(*own)
            if self.is_leader:
                self._send(Call.SET_NUM_BLOCKS, [pack_words(*own)])
                return
            with self._following():
                call, reader = self._next_call()
                if call != Call.SET_NUM_BLOCKS:
                    raise RankError("this rank called set_num_blocks, but the leader did not")
                if (leaders := (reader.word(), reader.word())) != own:
                    raise RankError(
                        f"this rank called set_num_blocks{own}, but the leader"
                        f" set_num_blocks{leaders}; take the smallest count of all ranks"
                    )

    def keep_alive(self) -> None:
        """Restart the followers' timeout without a step. For a leader that has no work."""
        with self._turn:
            self._channel.check_open()
            self._send(Call.KEEP_ALIVE)

    def receive(self) -> PyAttentionInputs | None:
        """On a follower, wait for the leader's next step. None means that it has closed."""
        if self.is_leader:
            raise RuntimeError("the leader builds its own steps; only followers receive")
        with self._turn.lock:
            if self._closed:
                return None
            self._channel.check_open()
            with self._following():
                return self._follow()

    def __iter__(self) -> Iterator[PyAttentionInputs]:
        while (inputs := self.receive()) is not None:
            yield inputs

    def close(self) -> None:
        """Disconnect. The leader first tells the followers that no step will come."""
        with self._turn.lock:
            try:
                if self.is_leader and not self._channel.failure:
                    self._buffers.transport.ring.drain()  # followers must hear of every refusal
                    self._send(Call.CLOSE)
            finally:
                self._channel.close("it was closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """After an error, the other ranks get a `RankError` instead of a clean end."""
        if error is not None:
            self._channel.close(f"it left on {error!r}")
        self.close()

    def _build(self, *call: Any) -> PyAttentionInputs:
        _, phase, *rows, table, tables, extras, unconfirmed, lookahead = call
        with self._turn:
            self._channel.check_open()
            # Packed first: an argument may be a field of the last step, which the build overwrites.
            try:
                parts = [pack_words(phase), *map(pack_integers, rows), pack_table(table)]
                parts += pack_tables(tables), pack_integers(unconfirmed), pack_words(lookahead)
                given = () if extras is None else dict(extras)
            except Exception as error:
                self._core.build(*call)  # refuses them too, in clearer words
                self._channel.close(f"it built a step that it can't send, on {error!r}")
                raise
            inputs = self._core.build(*call)
            self._send(Call.STEP, chain(parts, self._pack_extras(inputs, given)))
            return inputs

    def _pack_extras(self, inputs: PyAttentionInputs, given: Container[str]) -> Iterator[bytes]:
        """From the host sides, which hold just what the builder has made of the values."""
        sides = {
            number: side
            for number, name in enumerate(self._extras)
            if name in given and (side := getattr(inputs.extras, name)).numel()
        }
        yield pack_words(len(sides))
        for number, side in sides.items():
            yield pack_words(number) + pack_tensor(side)

    def _send(self, call: Call, arguments: Iterable[bytes] = ()) -> None:
        try:
            head = pack_words(self._count_message()), pack_refusals(self._core.take_refusals())
            parts = [*head, *self.blocks.take_records(), pack_words(call), *arguments]
            self._channel.send(parts, f"message {self._messages}")
        except BaseException as error:
            self._channel.close(f"it lost a step, on {error!r}")
            raise

    @contextmanager
    def _following(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # Its tables may now lack a change, so it must never build from them again.
            self._channel.close(f"it missed a step, on {error!r}")
            raise

    def _next_call(self) -> tuple[int, Reader]:
        """Make the leader's table changes, up to a call that isn't `keep_alive`."""
        call: int = Call.KEEP_ALIVE
        while call == Call.KEEP_ALIVE:
            expected = self._count_message()
            reader = Reader(self._channel.receive(self._leader, f"message {self._messages}"))
            if (number := reader.word()) != expected:
                raise RankError(f"a step was missed: message {number} came instead of {expected}")
            leaders_refusals, call = reader.refusals(), self.blocks.replay(reader)
            if call == Call.CLOSE:
                self._buffers.transport.ring.drain()
            self._refusals.compare(leaders_refusals, self._steps, final=call == Call.CLOSE)
        return call, reader

    def _follow(self) -> PyAttentionInputs | None:
        call, reader = self._next_call()
        if call == Call.SET_NUM_BLOCKS:
            raise RankError("the leader called set_num_blocks, which every rank must call")
        if call == Call.CLOSE:
            self._closed = True
            self._channel.close("the leader has closed")
            return None
        self._steps += 1
        return self._build_from(reader)

    def _build_from(self, reader: Reader) -> PyAttentionInputs:
        phase = reader.word()
        rows = reader.optional_integers(), reader.optional_integers(), reader.optional_integers()
        tables = reader.table(), reader.tables()
        counts, lookahead, extras = reader.integers(), reader.word(), {}
        for _ in range(reader.word()):
            extra = self.config.extras[name := self._extras[reader.word()]]
            extras[name] = reader.tensor(extra.dtype, extra.shape)
        unconfirmed = int(counts[0]) if len(counts) == 1 else counts
        return self._core.build(
            self._buffers, phase, *rows, *tables, extras, unconfirmed, lookahead
        )

    def _count_message(self) -> int:
        """The next message's number, wrapped to fit a word."""
        self._messages += 1
        return self._messages % 2**31


def _settings_of(config: BatchConfig) -> dict[str, object]:
    """A padding is compared as the text of what its dtype holds, so that NaN equals NaN."""
    settings = config.model_dump(exclude={"device", "extras"})
    for name, extra in config.extras.items():
        padding = as_tensor(extra.padding, extra.dtype, "padding").item()
        settings[f"extras[{name!r}]"] = str(extra.model_dump() | {"padding": padding})
    return settings
