"""What the GPU backends need of a device, and what they size their work by."""

from typing import NamedTuple

import torch

from attn_inputs.backends.protocol import UnsupportedError


class Hardware(NamedTuple):
    processors: int
    shared_bytes: int
    is_hopper: bool

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type != "cuda":  # Triton's interpreter: quick, yet keys are still split
            return cls(4, 227 << 10, is_hopper=True)
        properties = torch.cuda.get_device_properties(device)
        shared = getattr(properties, "shared_memory_per_block_optin", 64 << 10)
        is_hopper = properties.major == 9 and not torch.version.hip
        return cls(properties.multi_processor_count, shared, is_hopper)


def check_gpu(backend: str, device: torch.device) -> None:
    if device.type != "cuda":
        raise UnsupportedError(f"the {backend} backend needs a CUDA device, not {device}")
    if torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        raise UnsupportedError(f"the {backend} backend needs an Ampere GPU or later, not {name}")
