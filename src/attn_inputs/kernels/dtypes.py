"""What kernels and their torch forms agree on about float8_e4m3fn."""

import torch

FP8_MAX = 448.0


def float8_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Many of torch's operations lack float8, and so does Triton before Ada."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor
