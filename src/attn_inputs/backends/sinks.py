"""Sinks for any kernel that gives an LSE."""

import torch
from torch import Tensor


def add_sinks(output: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Change a result without sinks, in place, into the result with them. No keys stays −inf."""
    output.mul_((lse - sinks).sigmoid_().nan_to_num_(0)[..., None])  # both may be −inf
    return output, torch.where(lse.isneginf(), lse, torch.logaddexp(lse, sinks.to(lse.dtype)))
