"""A builder's calls as int32 words, with no pickle.

A message is its number, the rows that the leader's device has refused, the table changes since the
last one, and then one call that ends it.

    integers = count, values…   or   ABSENT
    table    = rows, RAGGED, integers…   or   rows, width, values…   or   ABSENT
    bytes    = count, then those bytes, filled up to a word

Only calls that a builder has accepted are sent, so every value that arrives fitted its word.
"""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import chain
from operator import index
from typing import Any, SupportsIndex

import numpy as np
import numpy.typing as npt
import torch

from attn_inputs.step.builder import Integers, Table

Words = npt.NDArray[np.int32]

_ABSENT = _RAGGED = -1
_MOST_VALUES = 1 << 26  # a range or a broadcast array can be longer than any memory


class Call(IntEnum):
    ASSIGN = 0  # request, group, integers
    APPEND = 1  # group, integers, integers
    RELEASE = 2  # request
    # The phase, input lengths, prefix lengths, requests, table, a count of tables or ABSENT and
    # those, unconfirmed, lookahead, then a count of extras and each one's number and bytes.
    STEP = 3
    KEEP_ALIVE = 4
    CLOSE = 5
    SET_NUM_BLOCKS = 6  # count, group


def pack_words(*words: SupportsIndex) -> bytes:
    return struct.pack(f"{len(words)}i", *words)


_pack_word = struct.Struct("i").pack
_NOTHING, _EMPTY = _pack_word(_ABSENT), _pack_word(0)


def pack_integers(values: Integers | SupportsIndex | None) -> bytes:
    if values is None:
        return _NOTHING
    if type(values) is int:
        return pack_words(1, values)
    if isinstance(values, (list, tuple, range)):
        _check_count(len(values))
        return struct.pack(f"{len(values) + 1}i", len(values), *values)
    if isinstance(values, (np.ndarray, torch.Tensor)):
        array = _to_numpy(values)
        return _pack_word(array.size) + _as_words(array)
    return pack_words(1, index(values))  # type: ignore[arg-type]


def pack_table(table: Table | None) -> bytes:
    if table is None:
        return _NOTHING
    if len(table) == 0 or not isinstance(table, (np.ndarray, torch.Tensor)):
        return b"".join([pack_words(len(table), _RAGGED), *map(pack_integers, table)])
    # A table is as wide as the longest context there may be; the columns in use are few.
    array = _to_numpy(table)
    used = np.flatnonzero(array.max(axis=0) > 0)
    array = array[:, : used[-1] + 1 if len(used) else 0]
    return pack_words(*array.shape) + _as_words(array)


def pack_tables(tables: Sequence[Table] | Table | None) -> bytes:
    if tables is None:
        return _NOTHING
    return b"".join([pack_words(len(tables)), *map(pack_table, tables)])  # type: ignore[arg-type]


def pack_tensor(tensor: torch.Tensor) -> bytes:
    """The bytes of a contiguous host tensor, of any dtype."""
    return _pack_bytes(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))


def pack_refusals(steps_by_cell: Mapping[int, int]) -> bytes:
    if not steps_by_cell:
        return _EMPTY
    return _pack_bytes(struct.pack(f"{2 * len(steps_by_cell)}q", *chain(*steps_by_cell.items())))


def _pack_bytes(data: bytes) -> bytes:
    return b"".join([_pack_word(len(data)), data, bytes(-len(data) % 4)])


def _to_numpy(values: npt.NDArray[Any] | torch.Tensor) -> npt.NDArray[Any]:
    if isinstance(values, np.ndarray):
        return np.asarray(values)  # the plain data of a subclass, as the builder reads it
    # An empty tensor may have any dtype, even one that numpy lacks.
    return values.numpy() if values.numel() else np.empty(values.shape, np.int32)


def _as_words(array: npt.NDArray[Any]) -> bytes:
    _check_count(array.size)
    return array.astype(np.int32, casting="same_kind", copy=False).tobytes() if array.size else b""


def _check_count(count: int) -> None:
    if count > _MOST_VALUES:
        raise ValueError(f"{count} values are too many for a message")


class Reader:
    """Takes from a message what the `pack_` functions put in it."""

    def __init__(self, message: bytearray) -> None:
        self._message = memoryview(message)
        self._words = self._message.cast("i")
        self._array = np.frombuffer(message, np.int32)
        self._position = 0

    def word(self) -> int:
        self._position += 1
        return self._words[self._position - 1]

    def integers(self) -> Words:
        return self._take(self.word())

    def optional_integers(self) -> Words | None:
        count = self.word()
        return None if count == _ABSENT else self._take(count)

    def table(self) -> Table | None:
        rows = self.word()
        return None if rows == _ABSENT else self._table(rows)

    def tables(self) -> list[Table] | None:
        count = self.word()
        return None if count == _ABSENT else [self._table(self.word()) for _ in range(count)]

    def tensor(self, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        """Of at least one entry, each of that shape."""
        return torch.frombuffer(self._bytes(), dtype=dtype).view(-1, *shape)

    def refusals(self) -> dict[int, int]:
        return dict(struct.iter_unpack("2q", self._bytes()))

    def _bytes(self) -> memoryview:
        count = self.word()
        start, self._position = self._position, self._position + -(-count // 4)
        return self._message[4 * start : 4 * start + count]

    def _table(self, rows: int) -> Table:
        width = self.word()
        if width == _RAGGED:
            return [self.integers() for _ in range(rows)]
        return self._take(rows * width).reshape(rows, width)

    def _take(self, count: int) -> Words:
        self._position += count
        return self._array[self._position - count : self._position]
