"""The limits and cache groups that size a builder's buffers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from attn_inputs.schema.devices import default_device, parse_device
from attn_inputs.schema.extras import Extra, Extras, ExtrasByName
from attn_inputs.schema.fields import MAX_GROUPS, GroupKind
from attn_inputs.schema.model import MAX_INT32, Count, Frozen

if TYPE_CHECKING:
    import torch

_LONGEST = 2**30  # tokens in a request, so that a sum of two lengths fits in int32
_DeviceName = Annotated[str, BeforeValidator(lambda device: str(parse_device(device)))]


class CacheGroup(Frozen):
    """Layers that share one block table.

    Args:
        block_size: The tokens in a block.
        num_blocks: The blocks in the cache. Block 0 is reserved, so requests get one fewer. If you
            can't know it yet, start small and call the builder's `set_num_blocks` later.
        kernel_block_size: The page size that kernels see. It divides `block_size`, its default.
        window: How many tokens back the group keeps, the query included. By default, all.
    """

    kind: ClassVar[GroupKind] = "cache"

    block_size: Count
    num_blocks: Count = Field(ge=2)
    kernel_block_size: Count = Field(default_factory=lambda given: given.get("block_size", 1))
    window: Count | None = None

    if TYPE_CHECKING:

        def __init__(
            self,
            block_size: int,
            num_blocks: int,
            kernel_block_size: int | None = None,
            window: int | None = None,
        ) -> None: ...

    @property
    def split(self) -> int:
        """Kernel blocks in one block."""
        return self.block_size // self.kernel_block_size

    def blocks_for(self, tokens: int) -> int:
        """The entries that so many tokens take in a request's row of the table."""
        return -(-tokens // self.block_size)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.block_size % self.kernel_block_size:
            raise ValueError(
                f"kernel_block_size={self.kernel_block_size} must divide"
                f" block_size={self.block_size}"
            )
        if self.num_blocks * self.split > MAX_INT32:
            raise ValueError(f"{self.num_blocks * self.split} kernel blocks don't fit in int32")
        return self


class StateGroup(Frozen):
    """Recurrent layers, such as convolutions and linear attention, that share one table of slots.

    A slot holds one state of fixed size. Slot 0 is reserved, so requests get 1 to `num_slots` − 1.
    A request has one slot, or with `every` one for each so many tokens, which lets other requests
    start from the state at the end of a prefix.

    Slots are given and shown as blocks are, so the group also has the sizes of a `CacheGroup`.
    """

    kind: ClassVar[GroupKind] = "state"
    split: ClassVar[int] = 1
    window: ClassVar[None] = None

    num_slots: Count = Field(ge=2)
    every: Count | None = None

    if TYPE_CHECKING:

        def __init__(self, num_slots: int, every: int | None = None) -> None: ...

    @property
    def num_blocks(self) -> int:
        """The same as `num_slots`."""
        return self.num_slots

    @property
    def block_size(self) -> int:
        """The tokens that one slot serves, which is `every`, or as many as any request can have."""
        return self.every or _LONGEST

    @property
    def kernel_block_size(self) -> int:
        """The same as `block_size`."""
        return self.block_size

    def blocks_for(self, tokens: int) -> int:
        """The entries that so many tokens take in a request's row of the table."""
        return -(-tokens // self.block_size)


def _class_of(group: object) -> str:
    """A saved config has its groups as dicts."""
    is_state = "num_slots" in group if isinstance(group, dict) else isinstance(group, StateGroup)
    return "StateGroup" if is_state else "CacheGroup"


Group = Annotated[
    Annotated[CacheGroup, Tag("CacheGroup")] | Annotated[StateGroup, Tag("StateGroup")],
    Discriminator(_class_of),
]


class BatchConfig(Frozen):
    """The largest step, and the groups of layers.

    Args:
        max_batch_size: The most rows in a step.
        max_tokens: The most new tokens in a step, over all its rows.
        max_seq_len: The most tokens in a request, cached and new.
        groups: `CacheGroup`s and `StateGroup`s. With none there are no cache fields.
        device: "cpu", "cuda" or "cuda:N". By default, CUDA if there is one.
        max_requests: Request indices run below this. By default, `max_batch_size`.
        layer_to_group: Each layer's group, which steps show as `kv_cache_layer_to_group`.
        extras: The engine's own fields, each an `Extra`, by name.
    """

    max_batch_size: Count
    max_tokens: Count
    max_seq_len: Count = Field(le=_LONGEST)
    groups: tuple[Group, ...] = Field(default=(), max_length=MAX_GROUPS)
    device: _DeviceName = Field(default_factory=default_device)
    max_requests: Count = Field(default_factory=lambda given: given.get("max_batch_size", 1))
    layer_to_group: tuple[int, ...] | None = None
    extras: Extras = Field(default_factory=ExtrasByName)

    if TYPE_CHECKING:

        def __init__(
            self,
            max_batch_size: int,
            max_tokens: int,
            max_seq_len: int,
            groups: Sequence[CacheGroup | StateGroup] = (),
            device: torch.device | str | None = None,
            max_requests: int | None = None,
            layer_to_group: Sequence[int] | None = None,
            extras: Mapping[str, Extra] | None = None,
        ) -> None: ...

    def groups_of(self, kind: GroupKind) -> list[int]:
        """The numbers of the `"cache"` groups, or of the `"state"` groups."""
        return [number for number, group in enumerate(self.groups) if group.kind == kind]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for layer, group in enumerate(self.layer_to_group or ()):
            if not 0 <= group < len(self.groups):
                raise ValueError(
                    f"layer_to_group puts layer {layer} in group {group},"
                    f" but there are {len(self.groups)} groups"
                )
        return self


def with_num_blocks(config: BatchConfig, group: int, num_blocks: int) -> BatchConfig:
    groups = list(config.groups)
    if not 0 <= group < len(groups):
        raise ValueError(f"there is no cache group {group}: the config has {len(groups)}")
    name = "num_slots" if groups[group].kind == "state" else "num_blocks"
    groups[group] = groups[group].model_copy(update={name: num_blocks})
    return checked_config(config.model_copy(update={"groups": groups}))


def checked_config(config: BatchConfig) -> BatchConfig:
    if not isinstance(config, BatchConfig):
        raise TypeError(f"config must be a BatchConfig, not {type(config).__name__}")
    return BatchConfig(**dict(config))
