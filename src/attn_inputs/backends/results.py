"""From a kernel's output and LSE to what a backend returns."""

import torch
from torch import Tensor

from attn_inputs.backends.protocol import AttentionSpec
from attn_inputs.ops import merge_attention


def finish(
    spec: AttentionSpec, output: Tensor, lse: Tensor | None, sinks: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    """`lse` is a natural log, and is given if the spec has sinks or returns it."""
    if lse is None:
        return output
    if sinks is not None:  # a sink is one more key, whose value is zero
        zeros = output.new_zeros(()).expand_as(output)
        output, with_sinks = merge_attention([output, zeros], [lse, sinks.to(lse).expand_as(lse)])
        lse = torch.where(lse.isneginf(), lse, with_sinks) if spec.lse else lse
    return (output, lse) if spec.lse else output
