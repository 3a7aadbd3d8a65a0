"""The limits and cache groups that size a builder's buffers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from attn_inputs._core import _MAX_GROUPS
from attn_inputs.container.names import default_device, parse_device

_MAX_INT32 = 2**31 - 1


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be an integer, not a bool")
    return value


_DeviceName = Annotated[str, BeforeValidator(lambda device: str(parse_device(device)))]
_Count = Annotated[int, BeforeValidator(_not_a_flag), Field(gt=0, le=_MAX_INT32)]


class _Frozen(BaseModel):
    # `model_copy(update=…)` skips validation, so an instance is checked again where it is used.
    model_config = ConfigDict(frozen=True, extra="forbid", revalidate_instances="always")

    def __init__(self, *values: Any, **named: Any) -> None:
        """Arguments may be positional, and None asks for the default."""
        names = tuple(type(self).model_fields)
        if len(values) > len(names):
            raise TypeError(f"{type(self).__name__} takes at most {len(names)} arguments")
        given = dict(**dict(zip(names, values, strict=False)), **named)
        super().__init__(**{name: value for name, value in given.items() if value is not None})


class CacheGroup(_Frozen):
    """Layers that share one block table.

    Block 0 is reserved, so requests get ids 1 to `num_blocks` − 1. `kernel_block_size` is the page
    size that the kernels see, and `window` how many tokens back the group keeps (default: all).
    """

    block_size: _Count
    num_blocks: _Count = Field(ge=2)
    kernel_block_size: _Count = Field(default_factory=lambda given: given.get("block_size", 1))
    window: _Count | None = None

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
        return -(-tokens // self.block_size)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.block_size % self.kernel_block_size:
            raise ValueError(
                f"kernel_block_size={self.kernel_block_size} must divide"
                f" block_size={self.block_size}"
            )
        if self.num_blocks * self.split > _MAX_INT32:
            raise ValueError(f"{self.num_blocks * self.split} kernel blocks don't fit in int32")
        return self


class BatchConfig(_Frozen):
    """The largest step, and the cache groups. With no group there are no cache fields."""

    max_batch_size: _Count
    max_tokens: _Count
    max_seq_len: _Count = Field(le=2**30)  # so that a sum of two lengths fits in int32
    groups: tuple[CacheGroup, ...] = Field(default=(), max_length=_MAX_GROUPS)
    device: _DeviceName = Field(default_factory=default_device)
    max_requests: _Count = Field(default_factory=lambda given: given.get("max_batch_size", 1))
    layer_to_group: tuple[int, ...] | None = None

    if TYPE_CHECKING:

        def __init__(
            self,
            max_batch_size: int,
            max_tokens: int,
            max_seq_len: int,
            groups: Sequence[CacheGroup] = (),
            device: torch.device | str | None = None,
            max_requests: int | None = None,
            layer_to_group: Sequence[int] | None = None,
        ) -> None: ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        for layer, group in enumerate(self.layer_to_group or ()):
            if not 0 <= group < len(self.groups):
                raise ValueError(
                    f"layer_to_group puts layer {layer} in group {group},"
                    f" but there are {len(self.groups)} groups"
                )
        return self
