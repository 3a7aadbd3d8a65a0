"""The one door into attention: whatever a container's kind, a backend gets it whole and checked.

A builder's step is whole already. Any other gains, in a copy, what follows from the fields that it
has. Values that only the device holds are left to `validate()`.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from attn_inputs._native import Lengths, extremes
from attn_inputs.container import advance
from attn_inputs.container.groups import stacked_tables, switched
from attn_inputs.container.lengths import (
    best_reading,
    has,
    host_lengths,
    is_rtp_decode,
    lacking_lengths,
    query_lengths,
)
from attn_inputs.container.memory import uploaded
from attn_inputs.container.sides import held, reader, with_edited_lengths, without_stale_sides
from attn_inputs.kernels.graphs import is_capturing
from attn_inputs.schema.fields import SCALARS

if TYPE_CHECKING:
    from attn_inputs.container.inputs import PyAttentionInputs

_TABLE = "kv_cache_kernel_block_id"


class Pages(NamedTuple):
    """A cache's kernel blocks."""

    pages: int
    page_size: int
    is_written: bool = True  # if not, the step needs no slots


def for_attention(inputs: "PyAttentionInputs", cache: Pages | None) -> "PyAttentionInputs":
    """`inputs` with all that a backend reads, for a layer with this cache or with none."""
    if inputs._is_whole:
        return inputs
    if inputs.kind == "captured":
        return inputs._buffers.for_attention(inputs, cache is not None)
    inputs = with_edited_lengths(without_stale_sides(inputs), host_wins=True)
    if stacked_tables(inputs):
        inputs = switched(inputs, inputs.group)
    completion = Completion(inputs, cached=cache is not None, packed=cache is None)
    whole = completion.inputs
    if cache is not None:
        completion.add_slots(whole, cache)
    paged = () if cache is None else (_TABLE, *["slot_mapping"] * cache.is_written)
    for name in (*completion.names, *paged):
        if getattr(whole, f"{name}_device") is None:
            if is_capturing(whole.device):  # a graph would freeze the host's values
                raise ValueError(f"the inputs lack {name}_device; capture a StaticInputs view")
            setattr(whole, f"{name}_device", uploaded(getattr(whole, name), whole.device))
    return whole


class Completion:
    """A copy of a container, with its lengths on at least one side, and its scalars.

    Args:
        cached: For attention over a cache, which reads `kv_lengths`.
        packed: For attention with none, which reads `cu_kv_seqlens`.
    """

    def __init__(self, given: "PyAttentionInputs", *, cached: bool, packed: bool) -> None:
        self.inputs = inputs = given._sibling(None, False)
        self.names = ("cu_seqlens", "kv_lengths", *["cu_kv_seqlens"] * packed)
        self._scalars = [name for name in SCALARS if packed or name != "context_total_kv_length"]
        reading = best_reading(inputs)
        self._is_rtp_decode = (
            is_rtp_decode(reader(inputs), inputs.is_prefill)
            if reading is None
            else not reading.queries
        )
        if self._is_rtp_decode:  # these mean something else there
            inputs.cu_seqlens = inputs.cu_kv_seqlens = inputs.input_lengths = None
            inputs.cu_seqlens_device = inputs.cu_kv_seqlens_device = None
            inputs.input_lengths_device = None
            for name in SCALARS:
                setattr(inputs, name, 0)
        self._lengths = reading and host_lengths(inputs, reading, cached=cached)
        if self._lengths is not None:
            self._from_host(self._lengths)
        elif inputs.kind == "hand_filled":
            self._from_device(cached, packed)

    def _from_host(self, lengths: Lengths) -> None:
        inputs, derived = self.inputs, lengths.derive()
        if lengths.used_rows <= inputs.batch_size <= lengths.batch_size:
            inputs.batch_size = lengths.batch_size  # an engine's buffers may run on in empty rows
        scalars = [(name, getattr(lengths, name)) for name in self._scalars]
        for name, value in scalars:
            if getattr(inputs, name) == 0:
                setattr(inputs, name, value)
        self._check_sizes()
        for name in self.names:
            if (given := getattr(inputs, name)) is None or not given.numel():
                setattr(inputs, name, torch.from_numpy(derived[name]))
            elif (values := given.numpy()).tobytes() != derived[name].tobytes():
                raise _disagreement(name, values, derived[name])
        is_padded = inputs.is_s_padded or inputs.is_cuda_graph
        for name, value in scalars:
            found = getattr(inputs, name)
            if found != value and (found < value or not (is_padded or name.startswith("max_"))):
                raise _disagreement(name, found, value)

    def _from_device(self, cached: bool, packed: bool) -> None:
        """The scalars that are unset become the loosest bounds."""
        inputs = self.inputs
        read = reader(inputs)
        queries = query_lengths(inputs)
        inputs.lengths_are_bounds = True
        inputs.kv_lengths = inputs.cu_kv_seqlens = None  # they may be bounds, or lack a partner
        if self._is_rtp_decode:
            derived, _ = advance.decode_after(inputs.sequence_lengths_device, [])
            for name in self.names:
                setattr(inputs, f"{name}_device", derived[name])
            inputs.max_seqlen, inputs.total_tokens = 1, len(derived["kv_lengths"])
        elif queries is not None and not has(read, "cu_seqlens"):
            inputs.cu_seqlens = torch.from_numpy(queries.derive()["cu_seqlens"])
        if not has(read, "kv_lengths_device") and has(read, "cu_kv_seqlens_device"):
            inputs.kv_lengths_device = inputs.cu_kv_seqlens_device.diff()
        sums = either_side(inputs, "cu_seqlens")
        if sums is None or inputs.kv_lengths_device is None:
            raise lacking_lengths(inputs)
        if packed and inputs.cu_kv_seqlens_device is None:
            raise ValueError("the inputs lack cu_kv_seqlens_device, and host lengths to derive it")

        slots = either_side(inputs, "slot_mapping")
        tokens = queries.total_tokens if queries else 0 if slots is None else slots.shape[0]
        inputs.batch_size = max(inputs.batch_size, sums.shape[0] - 1)
        inputs.total_tokens = inputs.total_tokens or tokens
        inputs.max_seqlen = inputs.max_seqlen or (
            queries.max_seqlen if queries else inputs.total_tokens
        )
        if not cached:
            inputs.max_kv_seqlen = inputs.max_kv_seqlen or inputs.context_total_kv_length
        self._check_sizes()

    def _check_sizes(self) -> None:
        """Kernels index by the scalars."""
        rows = self.inputs.batch_size
        for name in self.names:
            tensor = getattr(self.inputs, f"{name}_device")
            needed = rows + name.startswith("cu_")
            if tensor is not None and tensor.shape[0] != needed:
                raise ValueError(
                    f"{name}_device has length {len(tensor)}, but batch_size={rows} needs {needed}"
                )

    def add_slots(self, inputs: "PyAttentionInputs", cache: Pages) -> bool:
        """Check the table of `inputs`, one group of ours. True if its slots had to be derived."""
        rows, tokens = inputs.batch_size, inputs.total_tokens
        table = either_side(inputs, _TABLE)
        if table is None:
            raise ValueError(f"the inputs lack {_TABLE}, which attention over a cache reads")
        if table.shape[0] < rows:
            raise ValueError(
                f"{_TABLE} has length {table.shape[0]}, but batch_size={rows} needs {rows}"
            )
        room = table.shape[1] * cache.page_size
        if self._lengths and self._lengths.max_kv_seqlen > room:
            raise ValueError(
                f"a row has {self._lengths.max_kv_seqlen} keys, but {_TABLE} has room for"
                f" {table.shape[1]} blocks of {cache.page_size}"
            )
        inputs.max_kv_seqlen = inputs.max_kv_seqlen or room
        _cut(inputs, _TABLE, rows)
        check_below(inputs, _TABLE, cache.pages, "kernel blocks")
        if not cache.is_written:
            return False

        if either_side(inputs, "slot_mapping") is None:
            self._derive_slots(inputs, cache.page_size)
            return True
        check_below(inputs, "slot_mapping", cache.pages * cache.page_size, "slots")
        slots, known = either_side(inputs, "slot_mapping"), held(inputs, "slot_mapping")
        writes_on = known is not None and known.shape[0] > tokens and known[tokens:].max() >= 0
        if slots.shape[0] < tokens or writes_on:
            raise ValueError(
                f"slot_mapping has length {len(slots)}, but total_tokens={tokens} needs {tokens}"
            )
        _cut(inputs, "slot_mapping", tokens)
        return False

    def _derive_slots(self, inputs: "PyAttentionInputs", page_size: int) -> None:
        table = getattr(inputs, _TABLE)
        if self._lengths is not None and table is not None:
            slots = self._lengths.slots(table, page_size)
            if not inputs.is_s_padded and extremes(slots)[0] < 0:
                row = self._lengths.derive(by_token=True)["batch_id_per_token"][slots.argmin()]
                raise ValueError(f"row {row} has no block in {_TABLE} for its new tokens")
            if padding := inputs.total_tokens - len(slots):
                slots = np.pad(slots, (0, padding), constant_values=-1)
            inputs.slot_mapping = torch.from_numpy(slots)
        elif self._is_rtp_decode and not is_capturing(inputs.device):
            prefixes, table = (_on_device(inputs, name) for name in ("sequence_lengths", _TABLE))
            _, (inputs.slot_mapping_device,) = advance.decode_after(prefixes, [(table, page_size)])
        else:
            raise ValueError(
                f"the inputs lack slot_mapping, and the host sides of the lengths and of {_TABLE}"
                " to derive it from"
            )


def either_side(inputs: "PyAttentionInputs", name: str) -> Any:
    """The one that kernels will read."""
    twin = getattr(inputs, f"{name}_device")
    return held(inputs, name) if twin is None else twin


def _on_device(inputs: "PyAttentionInputs", name: str) -> torch.Tensor:
    twin = getattr(inputs, f"{name}_device")
    return uploaded(getattr(inputs, name), inputs.device) if twin is None else twin


def _cut(inputs: "PyAttentionInputs", name: str, length: int) -> None:
    """An engine may hand over a whole buffer, of which the step is the start."""
    for side in (name, f"{name}_device"):
        if (tensor := held(inputs, side)) is not None and tensor.shape[0] > length:
            setattr(inputs, side, tensor[:length])


def check_below(inputs: "PyAttentionInputs", name: str, limit: int, unit: str) -> None:
    values = held(inputs, name)
    if values is not None and (largest := extremes(values)[1]) >= limit:
        raise ValueError(f"{name} holds {largest}, but the cache has {limit} {unit}")


def _disagreement(name: str, found: object, expected: object) -> ValueError:
    return ValueError(f"{name} is {found}, but the rows' lengths make it {expected}")
