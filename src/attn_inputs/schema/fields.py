"""The field table: the one description of what a `PyAttentionInputs` holds.

The C++ struct, the stubs and the docs' table are generated from it (`make generate`). The
buffers, the aliases and the linter read it directly, so it must not import torch.
"""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Literal, get_args

TYPE_NAME = "PyAttentionInputs"
GroupKind = Literal["cache", "state"]


class Shape(Enum):
    """A tensor field's extent, for B rows and T query tokens."""

    ROWS = "B"
    BOUNDS = "B+1"
    TOKENS = "T"
    BLOCKS = "B × width"
    KERNEL_BLOCKS = "B × width·k"
    LAYERS = "layers"
    ANY = "any"


class Padding(Enum):
    """What a graph sees past the end of the real step."""

    ZERO = "0"
    MINUS_ONE = "−1"
    REPEAT_LAST = "last value repeats"
    MAX_REQUESTS = "`max_requests`"
    NONE = ""


@dataclass(frozen=True)
class TensorField:
    """A host tensor under `name`, and its twin under `device_name`."""

    name: str
    shape: Shape
    value: str
    dtype: Literal["int32", "int64"] = "int32"
    padding: Padding = Padding.ZERO
    by_group: bool = False
    only_in: GroupKind | None = None  # in a group of the other kind it is None
    needs_prefix: bool = False  # so the host lacks it when `lengths_are_bounds`
    old_host: str | None = None
    old_device: str | None = None
    old_host_by_group: str | None = None

    @cached_property
    def device_name(self) -> str:
        return f"{self.name}_device"

    @property
    def item_bytes(self) -> int:
        return 8 if self.dtype == "int64" else 4

    @cached_property
    def is_table(self) -> bool:
        return self.shape in (Shape.BLOCKS, Shape.KERNEL_BLOCKS)

    @property
    def is_loose(self) -> bool:
        """The builder has no formula and no column for it: it is the engine's to set on a step."""
        return self.shape is Shape.ANY

    @cached_property
    def is_length(self) -> bool:
        """Whether attention's plans are made from it: the rows' lengths, and their tables."""
        by_row = self.shape in (Shape.ROWS, Shape.BOUNDS) and not self.by_group
        return self.is_table or (by_row and self.dtype == "int32")

    @cached_property
    def list_names(self) -> tuple[str, ...]:
        """The names of the host and the device `by_group` lists, if the field has them."""
        return (f"{self.name}_by_group", f"{self.device_name}_by_group") if self.by_group else ()

    @cached_property
    def names(self) -> tuple[str, ...]:
        return (self.name, self.device_name, *self.list_names)


TENSOR_FIELDS = (
    TensorField(
        "input_lengths",
        Shape.ROWS,
        "Query tokens of the row in this step; may be 0",
        old_device="input_lengths_d",
    ),
    TensorField(
        "prefix_lengths",
        Shape.ROWS,
        "Tokens cached before this step",
        needs_prefix=True,
        old_device="prefix_lengths_d",
    ),
    TensorField("kv_lengths", Shape.ROWS, "prefix + input", needs_prefix=True),
    TensorField(
        "sequence_lengths",
        Shape.ROWS,
        "prefix, under the name that RTP-LLM's decode kernels read",
        needs_prefix=True,
    ),
    TensorField(
        "sequence_lengths_plus_1",
        Shape.ROWS,
        "prefix + 1",
        needs_prefix=True,
        old_device="sequence_lengths_plus_1_d",
    ),
    TensorField(
        "last_token_index",
        Shape.ROWS,
        "Index in T of the row's last token; 0 for an empty row",
        dtype="int64",
    ),
    TensorField(
        "request_indices",
        Shape.ROWS,
        "The row's request, or the padding if it has no tokens or was refused; unset if not given",
        dtype="int64",
        padding=Padding.MAX_REQUESTS,
    ),
    TensorField(
        "cu_seqlens",
        Shape.BOUNDS,
        "0, then the running sum of `input_lengths`",
        padding=Padding.REPEAT_LAST,
        old_host="cu_seqlens_host",
        old_device="cu_seqlens",
    ),
    TensorField(
        "cu_kv_seqlens",
        Shape.BOUNDS,
        "0, then the running sum of `kv_lengths`",
        padding=Padding.REPEAT_LAST,
        needs_prefix=True,
        old_device="cu_kv_seqlens",
    ),
    TensorField(
        "decode_cu_seqlens",
        Shape.BOUNDS,
        "0, 1, …, B",
        padding=Padding.REPEAT_LAST,
        old_host="decode_cu_seqlens_host",
        old_device="decode_cu_seqlens_d",
    ),
    TensorField(
        "position_ids",
        Shape.TOKENS,
        "prefix + index within the row",
        dtype="int64",
        needs_prefix=True,
    ),
    TensorField("batch_id_per_token", Shape.TOKENS, "The token's row", padding=Padding.MINUS_ONE),
    TensorField(
        "padding_offset",
        Shape.TOKENS,
        "row × `max_seqlen` − `cu_seqlens[row]`",
        old_device="padding_offset",
    ),
    TensorField(
        "slot_mapping",
        Shape.TOKENS,
        "block × block_size + position % block_size; −1 writes nothing",
        dtype="int64",
        padding=Padding.MINUS_ONE,
        by_group=True,
        only_in="cache",
        needs_prefix=True,
    ),
    TensorField(
        "kv_cache_block_id",
        Shape.BLOCKS,
        "The row's blocks, then 0; width = ⌈`max_seq_len` / block_size⌉",
        by_group=True,
        old_host="kv_cache_block_id_host",
    ),
    TensorField(
        "kv_cache_kernel_block_id",
        Shape.KERNEL_BLOCKS,
        "Block b as b·k … b·k+k−1, k = block_size / kernel_block_size; no block as 0",
        by_group=True,
        old_host="kv_cache_kernel_block_id_host",
        old_host_by_group="kv_cache_kernel_block_id_host_by_group",
    ),
    TensorField(
        "state_source",
        Shape.ROWS,
        "The slot of the row's recurrent state before this step; 0 means start from zeros",
        by_group=True,
        only_in="state",
        needs_prefix=True,
    ),
    TensorField(
        "state_target",
        Shape.ROWS,
        "The slot for the row's recurrent state after this step; 0 for an empty row",
        by_group=True,
        only_in="state",
        needs_prefix=True,
    ),
    TensorField(
        "kv_cache_layer_to_group",
        Shape.LAYERS,
        "Each layer's cache group, from the config; constant",
        padding=Padding.NONE,
    ),
    TensorField(
        "combo_position_ids",
        Shape.ANY,
        "The engine's own (multimodal positions); the builder leaves it unset",
        old_device="combo_position_ids",
    ),
)

SCALARS = {
    "batch_size": "B, the rows in this step",
    "total_tokens": "T, the sum of `input_lengths`",
    "context_total_kv_length": "The sum of `kv_lengths`",
    "max_seqlen": "The largest of `input_lengths`",
    "max_kv_seqlen": "The largest of `kv_lengths`",
}

FLAGS = {
    "is_prefill": "The step came from `prefill` or `target_verify`",
    "is_target_verify": "The step checks speculated tokens",
    "is_cuda_graph": "A graph is captured with this container, so its scalars are upper bounds",
    "is_s_padded": "The tensors run on past the real step, into padding",
    "lengths_are_bounds": "Only the device knows the prefixes, so the scalars are upper bounds",
}

# Any Python object, held untouched for the engine.
CARRIED = (
    "dtype",
    "cache_store_inputs",
    "cache_store_writer",
    "prefill_cuda_graph_copy_params",
    "context_parallel_info",
    "headwise_config",
)

# In the order of the C++ `Phase`.
PhaseName = Literal["decode", "prefill", "target_verify"]
PHASES: tuple[PhaseName, ...] = get_args(PhaseName)


def check_phase(phase: str) -> None:
    if phase not in PHASES:
        raise ValueError(f"phase must be one of {', '.join(PHASES)}, not {phase!r}")


MAX_GROUPS = 256
FIELD_INDEX = {field.name: index for index, field in enumerate(TENSOR_FIELDS)}
LOOSE_FIELDS = tuple(field for field in TENSOR_FIELDS if field.is_loose)
TENSOR_NAMES = tuple(name for field in TENSOR_FIELDS for name in field.names)
FIELD_NAMES = (*TENSOR_NAMES, *SCALARS, *FLAGS, *CARRIED)

# Old name to current name. The pairs apply at once: `cu_seqlens` stands on both sides.
OLD_NAMES = {
    old: new
    for field in TENSOR_FIELDS
    for old, new in (
        (field.old_host, field.name),
        (field.old_device, field.device_name),
        (field.old_host_by_group, f"{field.name}_by_group"),
    )
    if old is not None
}

# The old names that can be served as aliases, because no current field has taken them.
ALIASES = {old: new for old, new in OLD_NAMES.items() if old not in FIELD_NAMES}
