"""Types of the extension. Generated regions come from `schema/fields.py`: run `make generate`."""

# ruff: noqa: E501
# fmt: off

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from typing_extensions import deprecated

from attn_inputs._sides import DeviceTensor, ForDevice, ForHost, HostTensor, SidedField
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.container.source import Source
from attn_inputs.schema.config import BatchConfig

_T = TypeVar("_T")
_Given = TypeVar("_Given")

class _DeprecatedAlias(Generic[_T, _Given]):
    """Not a property: mypy misses `@deprecated` on the getter of one that has a setter."""

    @deprecated("this is an old field name; `attn-inputs migrate` renames it")
    def __get__(self, instance: object, owner: type) -> _T: ...
    @deprecated("this is an old field name; `attn-inputs migrate` renames it")
    def __set__(self, instance: object, value: _Given) -> None: ...

class PlacementError(ValueError): ...
class ExpiredInputsError(RuntimeError): ...
class UnsupportedError(NotImplementedError): ...

class RefusedRowsError(ValueError):
    requests: list[int]

class StepExtras:
    """`NAME` is a host tensor, and `NAME_device` its twin."""

    def __getattr__(self, name: str) -> torch.Tensor | Any: ...
    def __setattr__(self, name: str, value: torch.Tensor | None) -> None: ...

class Fields:
    def __init__(
        self,
        device: torch.device | str = "cuda",
        *,
        # BEGIN GENERATED stub_keywords
        input_lengths: ForHost | None = ...,
        input_lengths_device: ForDevice | None = ...,
        prefix_lengths: ForHost | None = ...,
        prefix_lengths_device: ForDevice | None = ...,
        kv_lengths: ForHost | None = ...,
        kv_lengths_device: ForDevice | None = ...,
        sequence_lengths: ForHost | None = ...,
        sequence_lengths_device: ForDevice | None = ...,
        sequence_lengths_plus_1: ForHost | None = ...,
        sequence_lengths_plus_1_device: ForDevice | None = ...,
        last_token_index: ForHost | None = ...,
        last_token_index_device: ForDevice | None = ...,
        request_indices: ForHost | None = ...,
        request_indices_device: ForDevice | None = ...,
        cu_seqlens: ForHost | None = ...,
        cu_seqlens_device: ForDevice | None = ...,
        cu_kv_seqlens: ForHost | None = ...,
        cu_kv_seqlens_device: ForDevice | None = ...,
        decode_cu_seqlens: ForHost | None = ...,
        decode_cu_seqlens_device: ForDevice | None = ...,
        position_ids: ForHost | None = ...,
        position_ids_device: ForDevice | None = ...,
        batch_id_per_token: ForHost | None = ...,
        batch_id_per_token_device: ForDevice | None = ...,
        padding_offset: ForHost | None = ...,
        padding_offset_device: ForDevice | None = ...,
        slot_mapping: ForHost | None = ...,
        slot_mapping_device: ForDevice | None = ...,
        slot_mapping_by_group: Sequence[ForHost | None] | None = ...,
        slot_mapping_device_by_group: Sequence[ForDevice | None] | None = ...,
        kv_cache_block_id: ForHost | None = ...,
        kv_cache_block_id_device: ForDevice | None = ...,
        kv_cache_block_id_by_group: Sequence[ForHost] | None = ...,
        kv_cache_block_id_device_by_group: Sequence[ForDevice] | None = ...,
        kv_cache_kernel_block_id: ForHost | None = ...,
        kv_cache_kernel_block_id_device: ForDevice | None = ...,
        kv_cache_kernel_block_id_by_group: Sequence[ForHost] | None = ...,
        kv_cache_kernel_block_id_device_by_group: Sequence[ForDevice] | None = ...,
        state_source: ForHost | None = ...,
        state_source_device: ForDevice | None = ...,
        state_source_by_group: Sequence[ForHost | None] | None = ...,
        state_source_device_by_group: Sequence[ForDevice | None] | None = ...,
        state_target: ForHost | None = ...,
        state_target_device: ForDevice | None = ...,
        state_target_by_group: Sequence[ForHost | None] | None = ...,
        state_target_device_by_group: Sequence[ForDevice | None] | None = ...,
        kv_cache_layer_to_group: ForHost | None = ...,
        kv_cache_layer_to_group_device: ForDevice | None = ...,
        combo_position_ids: ForHost | None = ...,
        combo_position_ids_device: ForDevice | None = ...,
        batch_size: int = ...,
        total_tokens: int = ...,
        context_total_kv_length: int = ...,
        max_seqlen: int = ...,
        max_kv_seqlen: int = ...,
        is_prefill: bool = ...,
        is_target_verify: bool = ...,
        is_cuda_graph: bool = ...,
        is_s_padded: bool = ...,
        lengths_are_bounds: bool = ...,
        dtype: Any = ...,
        cache_store_inputs: Any = ...,
        cache_store_writer: Any = ...,
        prefill_cuda_graph_copy_params: Any = ...,
        context_parallel_info: Any = ...,
        headwise_config: Any = ...,
        # END GENERATED
    ) -> None: ...
    # BEGIN GENERATED stub_members
    batch_size: int
    total_tokens: int
    context_total_kv_length: int
    max_seqlen: int
    max_kv_seqlen: int
    is_prefill: bool
    is_target_verify: bool
    is_cuda_graph: bool
    is_s_padded: bool
    lengths_are_bounds: bool
    dtype: Any
    cache_store_inputs: Any
    cache_store_writer: Any
    prefill_cuda_graph_copy_params: Any
    context_parallel_info: Any
    headwise_config: Any
    input_lengths: SidedField[HostTensor]
    input_lengths_device: SidedField[DeviceTensor]
    prefix_lengths: SidedField[HostTensor]
    prefix_lengths_device: SidedField[DeviceTensor]
    kv_lengths: SidedField[HostTensor]
    kv_lengths_device: SidedField[DeviceTensor]
    sequence_lengths: SidedField[HostTensor]
    sequence_lengths_device: SidedField[DeviceTensor]
    sequence_lengths_plus_1: SidedField[HostTensor]
    sequence_lengths_plus_1_device: SidedField[DeviceTensor]
    last_token_index: SidedField[HostTensor]
    last_token_index_device: SidedField[DeviceTensor]
    request_indices: SidedField[HostTensor]
    request_indices_device: SidedField[DeviceTensor]
    cu_seqlens: SidedField[HostTensor]
    cu_seqlens_device: SidedField[DeviceTensor]
    cu_kv_seqlens: SidedField[HostTensor]
    cu_kv_seqlens_device: SidedField[DeviceTensor]
    decode_cu_seqlens: SidedField[HostTensor]
    decode_cu_seqlens_device: SidedField[DeviceTensor]
    position_ids: SidedField[HostTensor]
    position_ids_device: SidedField[DeviceTensor]
    batch_id_per_token: SidedField[HostTensor]
    batch_id_per_token_device: SidedField[DeviceTensor]
    padding_offset: SidedField[HostTensor]
    padding_offset_device: SidedField[DeviceTensor]
    slot_mapping: SidedField[HostTensor]
    slot_mapping_device: SidedField[DeviceTensor]
    @property
    def slot_mapping_by_group(self) -> tuple[HostTensor | Any, ...]: ...
    @slot_mapping_by_group.setter
    def slot_mapping_by_group(self, value: Sequence[ForHost | None] | None) -> None: ...
    @property
    def slot_mapping_device_by_group(self) -> tuple[DeviceTensor | Any, ...]: ...
    @slot_mapping_device_by_group.setter
    def slot_mapping_device_by_group(self, value: Sequence[ForDevice | None] | None) -> None: ...
    kv_cache_block_id: SidedField[HostTensor]
    kv_cache_block_id_device: SidedField[DeviceTensor]
    @property
    def kv_cache_block_id_by_group(self) -> tuple[HostTensor, ...]: ...
    @kv_cache_block_id_by_group.setter
    def kv_cache_block_id_by_group(self, value: Sequence[ForHost] | None) -> None: ...
    @property
    def kv_cache_block_id_device_by_group(self) -> tuple[DeviceTensor, ...]: ...
    @kv_cache_block_id_device_by_group.setter
    def kv_cache_block_id_device_by_group(self, value: Sequence[ForDevice] | None) -> None: ...
    kv_cache_kernel_block_id: SidedField[HostTensor]
    kv_cache_kernel_block_id_device: SidedField[DeviceTensor]
    @property
    def kv_cache_kernel_block_id_by_group(self) -> tuple[HostTensor, ...]: ...
    @kv_cache_kernel_block_id_by_group.setter
    def kv_cache_kernel_block_id_by_group(self, value: Sequence[ForHost] | None) -> None: ...
    @property
    def kv_cache_kernel_block_id_device_by_group(self) -> tuple[DeviceTensor, ...]: ...
    @kv_cache_kernel_block_id_device_by_group.setter
    def kv_cache_kernel_block_id_device_by_group(self, value: Sequence[ForDevice] | None) -> None: ...
    state_source: SidedField[HostTensor]
    state_source_device: SidedField[DeviceTensor]
    @property
    def state_source_by_group(self) -> tuple[HostTensor | Any, ...]: ...
    @state_source_by_group.setter
    def state_source_by_group(self, value: Sequence[ForHost | None] | None) -> None: ...
    @property
    def state_source_device_by_group(self) -> tuple[DeviceTensor | Any, ...]: ...
    @state_source_device_by_group.setter
    def state_source_device_by_group(self, value: Sequence[ForDevice | None] | None) -> None: ...
    state_target: SidedField[HostTensor]
    state_target_device: SidedField[DeviceTensor]
    @property
    def state_target_by_group(self) -> tuple[HostTensor | Any, ...]: ...
    @state_target_by_group.setter
    def state_target_by_group(self, value: Sequence[ForHost | None] | None) -> None: ...
    @property
    def state_target_device_by_group(self) -> tuple[DeviceTensor | Any, ...]: ...
    @state_target_device_by_group.setter
    def state_target_device_by_group(self, value: Sequence[ForDevice | None] | None) -> None: ...
    kv_cache_layer_to_group: SidedField[HostTensor]
    kv_cache_layer_to_group_device: SidedField[DeviceTensor]
    combo_position_ids: SidedField[HostTensor]
    combo_position_ids_device: SidedField[DeviceTensor]
    input_lengths_d: _DeprecatedAlias[DeviceTensor | Any, ForDevice | None]
    prefix_lengths_d: _DeprecatedAlias[DeviceTensor | Any, ForDevice | None]
    sequence_lengths_plus_1_d: _DeprecatedAlias[DeviceTensor | Any, ForDevice | None]
    cu_seqlens_host: _DeprecatedAlias[HostTensor | Any, ForHost | None]
    decode_cu_seqlens_host: _DeprecatedAlias[HostTensor | Any, ForHost | None]
    decode_cu_seqlens_d: _DeprecatedAlias[DeviceTensor | Any, ForDevice | None]
    kv_cache_block_id_host: _DeprecatedAlias[HostTensor | Any, ForHost | None]
    kv_cache_kernel_block_id_host: _DeprecatedAlias[HostTensor | Any, ForHost | None]
    kv_cache_kernel_block_id_host_by_group: _DeprecatedAlias[tuple[HostTensor, ...], Sequence[ForHost] | None]
    # END GENERATED
    @property
    def device(self) -> torch.device: ...
    @property
    def config(self) -> BatchConfig | None: ...
    @property
    def group(self) -> int: ...
    @property
    def kind(self) -> Literal["hand_filled", "built", "captured"]: ...
    @property
    def extras(self) -> StepExtras: ...
    @property
    def _token(self) -> torch.Tensor: ...
    @property
    def _buffers(self) -> Source | Any: ...
    @property
    def _plans(self) -> dict[object, Any]: ...
    _sent: Any
    @property
    def _is_whole(self) -> bool: ...
    @property
    def _is_derived(self) -> bool: ...
    def _set_origin(self, device: torch.device, config: BatchConfig | None, group: int, extras: object, /) -> None: ...
    def _sibling(self, for_attention: bool, /) -> Self: ...
    def _switched(self, group: int, /) -> Self: ...
    def _rebound_places(self) -> list[Any]: ...
    def _edited_places(self) -> list[tuple[Any, bool]]: ...
    def _follower(self, fields: dict[str, torch.Tensor], slots: Sequence[torch.Tensor], /) -> Self: ...
    def _moment(self) -> tuple[Any, ...] | None: ...

def install(container: type[Fields], unknown_name: Callable[[str], str], make_token: Callable[[Any], torch.Tensor]) -> None: ...
def extra_properties(name: str) -> tuple[property, property]: ...
def check_side(device: torch.device, name: str, on_device: bool, tensor: object) -> None: ...
def captured_inputs(owner: object, buffers: Buffers, phase: int, rows: int, tokens: int, max_seqlen: int, max_kv_seqlen: int, own: Mapping[int, torch.Tensor]) -> PyAttentionInputs: ...
def emulate_capture(on: bool) -> None: ...
def extremes(tensor: torch.Tensor | npt.NDArray[Any]) -> tuple[int, int]: ...
def reject(*tensors: torch.Tensor) -> None: ...
def next_decode(*arguments: torch.Tensor | int | None, **outputs: torch.Tensor) -> None: ...

WORDS: dict[str, list[str]]
REPORT: dict[str, int]
SLOT_ALIGNMENT: int
REQUEST_BYTES: int
CAPTURE_READER: int
PLAN_READER: int

_GivenField: TypeAlias = tuple[int, torch.Tensor | None] | None

class Lengths:
    @property
    def batch_size(self) -> int: ...
    @property
    def total_tokens(self) -> int: ...
    @property
    def context_total_kv_length(self) -> int: ...
    @property
    def max_seqlen(self) -> int: ...
    @property
    def max_kv_seqlen(self) -> int: ...
    @property
    def used_rows(self) -> int: ...
    def derive(self, by_token: bool = False) -> dict[str, npt.NDArray[Any]]: ...
    def slots(self, table: torch.Tensor, block_size: int) -> npt.NDArray[np.int64]: ...
    def state(self, table: torch.Tensor, block_size: int) -> dict[str, npt.NDArray[np.int32]]: ...

class Reading:
    @property
    def has_queries(self) -> bool: ...
    @property
    def has_keys(self) -> bool: ...
    def lengths(self, fields: dict[str, torch.Tensor]) -> Lengths: ...

def readings(fields: dict[str, torch.Tensor], is_prefill: bool) -> list[Reading]: ...
def host_lengths(inputs: Fields) -> Lengths | None: ...
def query_lengths(inputs: Fields) -> Lengths | None: ...
def check_below(inputs: Fields, field: int, limit: int, unit: str) -> None: ...

class Completion:
    def __init__(self, given: Fields, cached: bool, packed: bool) -> None: ...
    @property
    def inputs(self) -> PyAttentionInputs: ...
    @property
    def is_rtp_decode(self) -> bool: ...
    @property
    def has_lengths(self) -> bool: ...
    def check_sizes(self) -> None: ...
    def add_group(self, group: int, pages: int, page_size: int, is_written: bool) -> bool: ...
    def set_device_slots(self, group: int, slots: torch.Tensor) -> None: ...

class Sent:
    def __init__(self, place: object, names: tuple[str, str], sides: tuple[object, object], is_extra: bool, is_lengths: bool, version_of: Callable[[torch.Tensor], int] | None) -> None: ...

class Link:
    def __init__(self, launch: Callable[[int], None], capturing: Callable[[], bool], add_reader: Callable[[], None], take_over: Callable[[], None], drain: Callable[[], None], idle: Callable[[], bool], current_stream: Callable[[], int] | None, driver: dict[str, int] | None, graphs: list[int]) -> None: ...

class DirectReplay:
    def __init__(self, driver: dict[str, int], graph: int, device_index: int, with_torch: Callable[[], None]) -> None: ...
    def replay(self) -> None: ...

class Mailbox:
    def __init__(self, memory: torch.Tensor, event: int, stream: int, driver: dict[str, int]) -> None: ...
    def post(self, source: torch.Tensor, /) -> bool: ...
    def read(self, target: torch.Tensor) -> None: ...

class Ring:
    def __init__(self, slots: torch.Tensor, staging: torch.Tensor, acknowledged: torch.Tensor, max_copies: int, max_gathers: int, link: Link | None) -> None: ...
    def take_over(self) -> None: ...
    def drain(self) -> None: ...

class TensorLoader:
    def __init__(self, ring: Ring, fixed: dict[str, torch.Tensor]) -> None: ...
    def load(self, tensors: dict[str, torch.Tensor], tokens: int, padded_tokens: int, /) -> None: ...

class Column:
    def __init__(self, name: str, field: int, group: int, for_attention: bool, shape: int, capacity: int, split: int, padding: int, repeats_last: bool, is_length: bool, device: torch.Tensor, host: torch.Tensor | None) -> None: ...

class TorchCalls:
    def __init__(self, allocate_host: Callable[[int], torch.Tensor], share_counter: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], version_of: Callable[[torch.Tensor], int], bump_versions: Callable[[Sequence[torch.Tensor]], None], counters: tuple[torch.Tensor, ...]) -> None: ...

class Setup:
    def __init__(self, ring: Ring, columns: Sequence[Column], torch: TorchCalls, config: BatchConfig, device: torch.device, extras_type: type[StepExtras]) -> None: ...

class Buffers:
    reader: int
    reads: set[str] | None
    blank: bool
    edited: bool
    revision: int
    passes: int
    def in_capture(self) -> bool: ...
    def lengths_were_written(self) -> bool: ...
    def accept_lengths(self, accept: bool = True) -> None: ...

class StepBuffers(Buffers):
    raises_reports: bool
    def __init__(self, setup: Setup, limits: tuple[int, int, int], groups: Sequence[tuple[int, int, int, int, int, bool]], request_tables: Sequence[torch.Tensor], shown: torch.Tensor, faults: torch.Tensor | None, records: torch.Tensor, reports: torch.Tensor, tables: torch.Tensor, one_token: tuple[torch.Tensor, torch.Tensor], ids_per_slot: int, convert_extra: Callable[[Any, Any, int, int], torch.Tensor]) -> None: ...
    def raise_reports(self) -> None: ...
    def set_num_blocks(self, group: int, count: int, grown_config: BatchConfig, /) -> None: ...
    def take_refusals(self) -> dict[int, int]: ...
    def build(self, owner: object, phase: int, input_lengths: object, prefix_lengths: object, request_indices: object, block_ids: object, block_ids_by_group: object, extras: object, unconfirmed: object, lookahead: object, /) -> PyAttentionInputs: ...
    def assign(self, request_index: object, block_ids: object, group: object, /) -> None: ...
    def append(self, request_indices: object, block_ids: object, group: object, /) -> None: ...
    def release(self, request_index: object, /) -> None: ...
    def current_step(self, inputs: Fields, /) -> tuple[int, int, int, dict[str, torch.Tensor] | None]: ...

class StaticBuffers(Buffers):
    def __init__(self, setup: Setup, ids_per_slot: int) -> None: ...
    def loaded_lengths(self) -> list[int | None]: ...
    def copy_from(self, source: Fields, completed: Fields, /) -> None: ...
