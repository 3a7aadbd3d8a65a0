"""A user's program, for mypy alone."""

import torch

from attn_inputs import (
    BatchConfig,
    CacheGroup,
    DeviceTensor,
    HostTensor,
    InputsBuilder,
    PyAttentionInputs,
)


def plan(lengths: HostTensor) -> None: ...
def launch(lengths: DeviceTensor) -> None: ...


def right(inputs: PyAttentionInputs, plain: torch.Tensor) -> int:
    plan(inputs.cu_seqlens)
    launch(inputs.cu_seqlens_device)
    inputs.kv_lengths = inputs.input_lengths
    inputs.kv_lengths_device = plain
    inputs.kv_lengths_device = inputs.kv_lengths.cuda()
    inputs.kv_lengths = inputs.kv_lengths_device.cpu()
    inputs.slot_mapping_by_group = [plain, inputs.slot_mapping]
    inputs.slot_mapping = None
    config = BatchConfig(8, 64, 64, [CacheGroup(16, 10)], device=torch.device("cpu"))
    InputsBuilder(config).decode([3], request_indices=plain)
    return inputs.cu_seqlens_device.shape[0] + inputs.max_seqlen


def wrong(inputs: PyAttentionInputs) -> None:
    plan(inputs.cu_seqlens_device)  # type: ignore[arg-type]
    launch(inputs.cu_seqlens)  # type: ignore[arg-type]
    inputs.kv_lengths = inputs.kv_lengths_device  # type: ignore[assignment]
    inputs.kv_lengths_device = inputs.kv_lengths  # type: ignore[assignment]
    inputs.slot_mapping_by_group = inputs.slot_mapping_device_by_group  # type: ignore[assignment]
    PyAttentionInputs(cu_seqlens=inputs.cu_seqlens_device)  # type: ignore[arg-type]
    plan(inputs.cu_seqlens_host)  # type: ignore[deprecated]
    plan(inputs.cu_seqlen)  # type: ignore[attr-defined]
