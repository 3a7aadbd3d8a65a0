"""The one door into attention: whatever a container's kind, a backend gets it whole and checked.

A builder's step is whole already. Any other gains, in a copy, what follows from the fields that it
has. `cpp/bindings/completion.h` does all that the host can. Values that only the device holds are
left to `validate()`.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

from attn_inputs._native import Completion, query_lengths
from attn_inputs.container import advance
from attn_inputs.container.memory import uploaded
from attn_inputs.container.sides import with_edited_lengths, without_stale_sides
from attn_inputs.kernels import compat
from attn_inputs.kernels.graphs import is_capturing

if TYPE_CHECKING:
    from attn_inputs.container.inputs import PyAttentionInputs

_TABLE = "kv_cache_kernel_block_id"
_LENGTHS = ("cu_seqlens", "kv_lengths", "cu_kv_seqlens")  # the last is only read with no cache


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
    whole = completed(inputs, {} if cache is None else {inputs.group: cache}, cache is None)
    paged = () if cache is None else (_TABLE, *["slot_mapping"] * cache.is_written)
    for name in _LENGTHS if cache is None else (*_LENGTHS[:2], *paged):
        if getattr(whole, f"{name}_device") is None:
            if is_capturing(whole.device):  # a graph would freeze the host's values
                raise ValueError(f"the inputs lack {name}_device; capture a StaticInputs view")
            setattr(whole, f"{name}_device", _uploaded_once(whole, name))
    return whole


def _uploaded_once(inputs: "PyAttentionInputs", name: str) -> torch.Tensor:
    """A step's layers ask for the same values, and comparing them costs less than sending them."""
    host, device = getattr(inputs, name), inputs.device
    stream = None
    if device.type == "cuda":
        index = compat.current_device() if device.index is None else device.index
        stream = index, compat.raw_stream(index)
    key, values = (name, inputs.group), (stream, host.shape, host.numpy().tobytes())
    sent, twin, version = inputs._plans.get(key, (None, None, None))
    if sent != values or compat.version_of(twin) != version:
        twin = uploaded(host, device)
        inputs._plans[key] = values, twin, compat.version_of(twin)
    return cast(torch.Tensor, twin)


def completed(
    given: "PyAttentionInputs", caches: Mapping[int, Pages], packed: bool
) -> "PyAttentionInputs":
    """A copy of a container, with its scalars, and with lengths and slots on at least one side.

    Args:
        caches: By group, the caches that layers attend over.
        packed: Whether a layer attends with no cache, and so reads `cu_kv_seqlens`.
    """
    completion = Completion(given, bool(caches), packed)
    inputs, has_lengths = completion.inputs, completion.has_lengths
    if not has_lengths and inputs.kind == "hand_filled":
        if completion.is_rtp_decode:
            inputs.batch_size = inputs.total_tokens = inputs.sequence_lengths_device.shape[0]
            inputs.max_seqlen = 1
        else:
            _lengths_from_device(inputs, bool(caches), packed)
            completion.check_sizes()
        inputs.lengths_are_bounds = True
        inputs.kv_lengths = inputs.cu_kv_seqlens = None  # they may be bounds, or lack a partner
    page_sizes = {}  # of the groups whose slots are still to be derived
    for group, cache in caches.items():
        if not completion.add_group(group, *cache):
            page_sizes[group] = cache.page_size
    if page_sizes and (not completion.is_rtp_decode or is_capturing(inputs.device)):
        raise ValueError(
            f"the inputs lack slot_mapping, and the host sides of the lengths and of {_TABLE}"
            " to derive it from"
        )
    if page_sizes or (not has_lengths and completion.is_rtp_decode):
        _decode_on_device(completion, page_sizes)
    return inputs


def _lengths_from_device(inputs: "PyAttentionInputs", cached: bool, packed: bool) -> None:
    """The scalars that are unset become the loosest bounds."""
    queries = query_lengths(inputs)
    if queries is not None and not _has(inputs, "cu_seqlens"):
        inputs.cu_seqlens = torch.from_numpy(queries.derive()["cu_seqlens"])
    if not _has(inputs, "kv_lengths_device") and _has(inputs, "cu_kv_seqlens_device"):
        inputs.kv_lengths_device = inputs.cu_kv_seqlens_device.diff()
    sums = _either_side(inputs, "cu_seqlens")
    if sums is None or inputs.kv_lengths_device is None:
        raise lacking_lengths(inputs)
    if packed and inputs.cu_kv_seqlens_device is None:
        raise ValueError("the inputs lack cu_kv_seqlens_device, and host lengths to derive it")

    slots = inputs.slot_mapping_device
    tokens = queries.total_tokens if queries else 0 if slots is None else slots.shape[0]
    inputs.batch_size = max(inputs.batch_size, sums.shape[0] - 1)
    inputs.total_tokens = inputs.total_tokens or tokens
    inputs.max_seqlen = inputs.max_seqlen or (
        queries.max_seqlen if queries else inputs.total_tokens
    )
    if not cached:
        inputs.max_kv_seqlen = inputs.max_kv_seqlen or inputs.context_total_kv_length


def _decode_on_device(completion: Completion, page_sizes: Mapping[int, int]) -> None:
    """RTP-LLM's decode form: one launch derives what the host couldn't, for all groups."""
    inputs = completion.inputs
    tables = [
        (_on_device(inputs if group == inputs.group else inputs._switched(group), _TABLE), size)
        for group, size in page_sizes.items()
    ]
    fields, slots = advance.decode_after(_on_device(inputs, "sequence_lengths"), tables)
    for group, tensor in zip(page_sizes, slots, strict=True):
        completion.set_device_slots(group, tensor)
    for name in () if completion.has_lengths else _LENGTHS:
        setattr(inputs, f"{name}_device", fields[name])


def lacking_lengths(inputs: "PyAttentionInputs") -> ValueError:
    queries = ("cu_seqlens", "cu_seqlens_device", "input_lengths", "input_lengths_device")
    if any(_has(inputs, name) for name in queries):
        return ValueError("the inputs lack kv_lengths, cu_kv_seqlens or prefix_lengths")
    return ValueError("the inputs lack cu_seqlens or input_lengths")


def _has(inputs: "PyAttentionInputs", name: str) -> bool:
    """An empty tensor is RTP-LLM's way to leave a field out."""
    tensor = getattr(inputs, name)
    return tensor is not None and tensor.numel() > 0


def _either_side(inputs: "PyAttentionInputs", name: str) -> Any:
    twin = getattr(inputs, f"{name}_device")
    return getattr(inputs, name) if twin is None else twin


def _on_device(inputs: "PyAttentionInputs", name: str) -> torch.Tensor:
    twin = getattr(inputs, f"{name}_device")
    return uploaded(getattr(inputs, name), inputs.device) if twin is None else twin
