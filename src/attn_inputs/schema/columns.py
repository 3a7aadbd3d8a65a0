"""A config's columns: the built-in fields that it has, then the engine's own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING

from attn_inputs.schema.config import BatchConfig
from attn_inputs.schema.fields import TENSOR_FIELDS, Padding, Shape, TensorField

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Column:
    """One field of one cache group, with room for the largest step."""

    name: str
    dtype: "torch.dtype"
    extent: Shape
    capacity: int  # entries
    trailing: tuple[int, ...] = ()  # an entry's shape
    padding: int = 0  # an item's bits
    field: TensorField | None = None  # None for an extra
    group: int = 0
    split: int = 1  # a table's cells for one block
    for_attention: bool = False  # a second column of its field, which only backends see

    @property
    def is_table(self) -> bool:
        return self.field is not None and self.field.is_table

    @property
    def items(self) -> int:
        return self.capacity * prod(self.trailing)

    @property
    def shape(self) -> tuple[int, ...]:
        """A field of any shape is kept flat, token by token."""
        return (self.items,) if self.extent is Shape.ANY else (self.capacity, *self.trailing)


def columns_of(config: BatchConfig, per_token: Mapping[str, int] | None = None) -> list[Column]:
    """`per_token` gives a column to the loose fields that it names, of so many items a token."""
    columns = [
        column
        for field in TENSOR_FIELDS
        for column in _of_field(field, config, (per_token or {}).get(field.name, 0))
        if column.items
    ]
    for name, extra in config.extras.items():
        extent = Shape.ROWS if extra.per == "rows" else Shape.TOKENS
        capacity = _capacity(extent, config)
        columns.append(
            Column(name, extra.dtype, extent, capacity, extra.shape, extra.padding_bits())
        )
    return columns


def attention_columns(columns: list[Column]) -> list[Column]:
    """The sums that backends read. A source may hold others under these names, as RTP-LLM's do."""
    sums = [c for c in columns if c.field and c.name in ("cu_seqlens", "cu_kv_seqlens")]
    return [replace(column, for_attention=True) for column in sums]


def _capacity(extent: Shape, config: BatchConfig) -> int:
    if extent is Shape.LAYERS:
        return len(config.layer_to_group or ())
    if extent in (Shape.TOKENS, Shape.ANY):
        return config.max_tokens
    return config.max_batch_size + (extent is Shape.BOUNDS)


def _of_field(field: TensorField, config: BatchConfig, per_token: int) -> Iterator[Column]:
    import torch

    paddings = {Padding.MINUS_ONE: -1, Padding.MAX_REQUESTS: config.max_requests}
    column = Column(
        field.name,
        getattr(torch, field.dtype),
        field.shape,
        _capacity(field.shape, config),
        trailing=(per_token,) if field.shape is Shape.ANY else (),
        padding=paddings.get(field.padding, 0),
        field=field,
    )
    if not field.by_group:
        yield column
        return
    for index, group in enumerate(config.groups):
        if field.only_in not in (None, group.kind):
            continue
        split = group.split if field.shape is Shape.KERNEL_BLOCKS else 1
        trailing = (group.blocks_for(config.max_seq_len) * split,) if field.is_table else ()
        yield replace(column, group=index, split=split, trailing=trailing)
