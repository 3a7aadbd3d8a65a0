"""A config's columns in memory: every device side in one arena, and the ring that fills them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

from attn_inputs import _native
from attn_inputs.container.advance import places_of
from attn_inputs.container.extras import step_extras_type
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.container.reading import showing_padding
from attn_inputs.kernels import compat
from attn_inputs.schema.columns import Column
from attn_inputs.schema.config import BatchConfig
from attn_inputs.schema.fields import FIELD_INDEX, PHASES, Padding, PhaseName, Shape
from attn_inputs.step.shapes import RingShape, bytes_of, check_table_sizes, flat_bytes
from attn_inputs.step.transport import Transport, check_memory, usable_device

Core = TypeVar("Core", bound=_native.Buffers)


class Arena(Generic[Core]):
    """Subclasses allocate the rest of their memory, `connect`, and make `core` from the result."""

    core: Core

    def __init__(
        self,
        config: BatchConfig,
        columns: list[Column],
        ring: RingShape,
        more_on_device: int = 0,
        more_on_host: int = 0,
    ) -> None:
        self.config, self.columns = config, columns
        self.device = usable_device(config.device)
        sizes = [bytes_of(column) for column in columns]
        on_host = ring.depth * (ring.slot_bytes + flat_bytes(columns)) + more_on_host
        check_memory(self.device, sum(sizes) + ring.slot_bytes + more_on_device, on_host)
        check_table_sizes(columns)

        self.transport = Transport(self.device, ring)
        self._memory = self.transport.zeros([sum(sizes)], torch.uint8)
        self._device_sides: list[torch.Tensor] = [
            part.view(column.dtype)[: column.items].view(column.shape)
            for column, part in zip(columns, self._memory.split(sizes), strict=True)
        ]
        host_sizes = [ring.depth * bytes_of(column) * (not column.is_table) for column in columns]
        self._host_sides = self.transport.host_bytes(sum(host_sizes)).split(host_sizes)
        self._pad()
        self._write_constants()
        self.requests = self.whole("request_indices")
        kernel_tables = [
            (self.whole("kv_cache_kernel_block_id", g), config.groups[g].kernel_block_size)
            for g in (*config.groups_of("cache"), *config.groups_of("state"))
        ]
        self.table_places = self.transport.guard(places_of(kernel_tables, self.device))

    def whole(self, name: str, group: int = 0) -> torch.Tensor:
        """A built-in field's device column. Writing to it is no edit of a step."""
        return next(
            tensor
            for column, tensor in zip(self.columns, self._device_sides, strict=True)
            if column.field and (column.name, column.group) == (name, group)
        )

    def _setup(self) -> _native.Setup:
        counters = tuple(torch.empty(0, device="cpu") for _ in ("lengths", "the rest"))
        calls = _native.TorchCalls(
            allocate_host=self.transport.host_bytes,
            share_counter=compat.share_version_counter,
            version_of=compat.version_of,
            bump_versions=compat.bump_versions,
            counters=counters,
        )
        columns = list(map(_placed, self.columns, self._device_sides, self._host_sides))
        extras_type = step_extras_type(tuple(self.config.extras))
        return _native.Setup(
            self.transport.ring, columns, calls, self.config, self.device, extras_type
        )

    def _pad(self) -> None:
        for column, tensor in zip(self.columns, self._device_sides, strict=True):
            if column.extent is not Shape.LAYERS:
                bits = getattr(torch, f"int{8 * column.dtype.itemsize}")
                tensor.view(bits).fill_(column.padding)

    def _write_constants(self) -> None:
        for column, tensor, host in zip(
            self.columns, self._device_sides, self._host_sides, strict=True
        ):
            if column.extent is Shape.LAYERS:
                values = host.view(column.dtype)[: column.items]
                tensor.copy_(values.copy_(torch.tensor(self.config.layer_to_group, device="cpu")))

    def captured_inputs(
        self,
        phase: PhaseName,
        rows: int,
        tokens: int,
        max_seqlen: int | None = None,
        loose: Mapping[str, torch.Tensor] | None = None,
    ) -> PyAttentionInputs:
        """The padded container of one bucket. A graph freezes its scalars, so they are bounds.

        `loose` has the device sides of fields that have no column here.
        """
        longest = self.config.max_seq_len
        if max_seqlen is None:
            max_seqlen = 1 if phase == "decode" else min(tokens, longest)
        own = {FIELD_INDEX[name]: tensor for name, tensor in (loose or {}).items()}
        return _native.captured_inputs(
            self, self.core, PHASES.index(phase), rows, tokens, max_seqlen, longest, own
        )

    @contextmanager
    def blanked(self) -> Iterator[None]:
        """Show every row as padding for a while, then put the pending step back."""
        self.transport.ring.take_over()
        saved = self._memory.clone()
        try:
            with showing_padding(self.core):
                self._pad()
                yield
        finally:
            self._memory.copy_(saved)
            self.transport.ring.take_over()  # streams that read the padding must wait again


def _placed(column: Column, device: torch.Tensor, host: torch.Tensor) -> _native.Column:
    field = column.field
    return _native.Column(
        name=column.name,
        field=FIELD_INDEX[field.name] if field else -1,
        group=column.group,
        for_attention=column.for_attention,
        shape=list(Shape).index(column.extent),
        capacity=column.capacity,
        split=column.split,
        padding=column.padding,
        repeats_last=field is not None and field.padding is Padding.REPEAT_LAST,
        is_length=field is not None and field.is_length,
        device=device,
        host=None if column.is_table else host,
    )
