"""Makes a container's sides agree: `upload()`, and where a field's download goes."""

from itertools import chain, repeat
from typing import TYPE_CHECKING

import torch

from attn_inputs._native import ExpiredInputsError, check_below, host_lengths
from attn_inputs.container.memory import check_can_upload, uploaded
from attn_inputs.container.plans import written_in_place
from attn_inputs.container.reading import accept_upload
from attn_inputs.container.sides import Place, note_equal, places
from attn_inputs.schema.fields import FIELD_INDEX

if TYPE_CHECKING:
    from attn_inputs.container.inputs import PyAttentionInputs


def upload(inputs: "PyAttentionInputs") -> None:
    check_can_upload(inputs.device)
    if inputs._buffers is None:
        _send(inputs, chosen := places(inputs))
        note_equal(inputs, chosen)
        return
    core = inputs._buffers.core
    was_written = core.lengths_were_written()
    if inputs._is_derived or (was_written and inputs.lengths_are_bounds):
        raise written_in_place()
    if inputs.kind == "built":
        _check_edits(inputs)
    # The device may have refused a row, and its request must stay hidden.
    _send(inputs, [place for place in places(inputs) if place.key != "request_indices"])
    accept_upload(core, was_written)
    inputs._buffers.note_upload()


def _check_edits(inputs: "PyAttentionInputs") -> None:
    """Refuse what would lead outside the cache, and make the scalars follow the lengths."""
    config, lengths = inputs.config, host_lengths(inputs)
    if config is None or lengths is None:
        return
    if lengths.total_tokens != len(inputs.position_ids_device):
        raise ValueError(
            f"the edited rows have {lengths.total_tokens} tokens, but the step was built with"
            f" {len(inputs.position_ids_device)}; build another"
        )
    if lengths.max_kv_seqlen > config.max_seq_len:
        raise ValueError(
            f"an edited row has {lengths.max_kv_seqlen} tokens, above"
            f" max_seq_len={config.max_seq_len}"
        )
    for number, group in enumerate(config.groups):
        for name, limit, unit in (
            ("slot_mapping", group.num_blocks * group.block_size, "slots"),
            ("state_source", group.num_blocks, "slots"),
            ("state_target", group.num_blocks, "slots"),
            ("kv_cache_kernel_block_id", group.num_blocks * group.split, "blocks"),
        ):
            check_below(inputs.for_group(number), FIELD_INDEX[name], limit, unit)
    for name in ("context_total_kv_length", "max_seqlen", "max_kv_seqlen"):
        setattr(inputs, name, getattr(lengths, name))


def _send(inputs: "PyAttentionInputs", chosen: list[Place]) -> None:
    # What each device address holds. Where fields share one, only the first may overwrite it.
    holds: dict[int, torch.Tensor | None] = {
        twin.data_ptr(): None for host, twin in _twins(chosen) if host is None
    }

    def send(host: torch.Tensor | None, twin: torch.Tensor | None) -> torch.Tensor | None:
        if host is None:  # a list's entry for a group of the other kind
            return twin
        taken = twin is not None and twin.numel() > 0 and twin.data_ptr() in holds
        if twin is not None and holds.get(twin.data_ptr()) is host:
            return twin
        twin = uploaded(host, inputs.device, None if taken else twin)
        holds[twin.data_ptr()] = host
        return twin

    for place in chosen:
        host, old = place.host, place.device
        if place.is_list and host:
            new = list(map(send, host, chain(old, repeat(None))))
            if list(map(id, new)) != list(map(id, old)):
                setattr(place.owner, place.device_name, new)
        elif isinstance(host, torch.Tensor) and (twin := send(host, old)) is not old:
            setattr(place.owner, place.device_name, twin)


def _twins(among: list[Place]) -> list[tuple[torch.Tensor | None, torch.Tensor]]:
    """Every device tensor, with its host side."""
    found: list[tuple[torch.Tensor | None, torch.Tensor]] = []
    for place in among:
        if place.is_list:
            pairs = zip(chain(place.host, repeat(None)), place.device, strict=False)
            found += [(host, twin) for host, twin in pairs if twin is not None]
        elif place.device is not None:
            found.append((place.host, place.device))
    return found


def is_shared(inputs: "PyAttentionInputs", host: torch.Tensor, twin: torch.Tensor | None) -> bool:
    """Whether writing `twin` would also change another of the container's fields."""
    return twin is not None and any(
        other.data_ptr() == twin.data_ptr() and its_host is not host
        for its_host, other in _twins(places(inputs))
    )


def keep_download(
    inputs: "PyAttentionInputs", place: Place, values: torch.Tensor
) -> torch.Tensor | None:
    """Make `values` a field's host side. Returns them if the container has no place for them."""
    if inputs._buffers is None or (place.field is not None and place.field.is_loose):
        setattr(place.owner, place.host_name, values)
        if inputs._buffers is None:
            note_equal(inputs, [place])
        return None
    try:
        host = place.host
    except ExpiredInputsError:
        return values
    if host is None or inputs.kind == "captured":  # which may show a later step by now
        return values
    if not torch.equal(host.view(torch.uint8), values.view(torch.uint8)):
        host.copy_(values)  # the download has also finished what was enqueued from this memory
    return None
