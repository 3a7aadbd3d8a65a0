"""Joining the results of attention over disjoint sets of keys."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attn_inputs.ops import dispatch
from attn_inputs.ops.checks import check_dtype, check_same_device, check_shape

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def merge_attention(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """The output and LSE that one call over all the parts' keys would give.

    Args:
        outputs: Each part's T × heads × dim result, at any strides, in a list or stacked.
        lses: Each part's T × heads float32, as `return_lse=True` gives it. Where it is −inf the
            part had no keys, and its output is ignored.
    """
    if len(outputs) != len(lses) or len(outputs) == 0:
        raise ValueError(
            f"each of one or more outputs needs an LSE, but there are {len(outputs)} outputs and "
            f"{len(lses)} LSEs"
        )
    output, lse = outputs[0], lses[0]
    if len(outputs) == 1:
        return merge_two_parts(output, lse, output, torch.full_like(lse, -torch.inf), False)
    for part in range(1, len(outputs)):
        is_interim = part < len(outputs) - 1
        output, lse = merge_two_parts(output, lse, outputs[part], lses[part], is_interim)
    return output, lse


def _check(first: Tensor, first_lse: Tensor, output: Tensor, lse: Tensor, is_interim: bool) -> None:
    check_same_device(**{"outputs[0]": first, "lses[0]": first_lse, "an output": output}, lse=lse)
    check_dtype("outputs[0]", first, *_DTYPES)
    check_dtype("an output", output, *_DTYPES)
    check_shape("outputs[0]", first, ("tokens", "heads", "dim"))
    check_shape("each output", output, tuple(first.shape))
    for tensor in first_lse, lse:
        check_dtype("each LSE", tensor, torch.float32, torch.float64)
        check_shape("each LSE", tensor, tuple(first.shape[:2]))


def _results(output: Tensor, lse: Tensor, is_interim: bool) -> tuple[Tensor, Tensor]:
    """A result that more parts will join stays wide, so that it is rounded only once."""
    dtype = torch.promote_types(output.dtype, torch.float32) if is_interim else output.dtype
    return output.new_empty(output.shape, dtype=dtype), lse.new_empty(lse.shape)


def _fake(
    first: Tensor, first_lse: Tensor, output: Tensor, lse: Tensor, is_interim: bool
) -> tuple[Tensor, Tensor]:
    _check(first, first_lse, output, lse, is_interim)
    return _results(output, lse, is_interim)


def _plan(
    first: Tensor, first_lse: Tensor, output: Tensor, lse: Tensor, is_interim: bool
) -> Callable[..., tuple[Tensor, Tensor]]:
    fill: Callable[..., None] = _torch_form
    if dispatch.uses_triton(output) and output.numel() and output.dtype != torch.float64:
        from attn_inputs.ops.merge_kernel import plan_merge

        fill = plan_merge(first, first_lse, output, lse)

    def merge(*parts: Tensor) -> tuple[Tensor, Tensor]:
        results = _results(parts[2], parts[3], is_interim)
        fill(*parts, *results)
        return results

    return merge


PLANS = dispatch.Plans(_check, _plan)


@dispatch.operation(_fake)
def merge_two_parts(
    first: Tensor, first_lse: Tensor, output: Tensor, lse: Tensor, is_interim: bool
) -> tuple[Tensor, Tensor]:
    return PLANS.run((first, first_lse, output, lse), is_interim)


@dispatch.torch_form
def _torch_form(
    a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, output: Tensor, lse: Tensor
) -> None:
    torch.logaddexp(a_lse, b_lse, out=lse)
    # Shares come from the difference: added to a huge LSE, the other part would be lost.
    terms = (
        (part * (own - other).sigmoid()[..., None]).masked_fill_(own.isneginf()[..., None], 0)
        for part, own, other in ((a, a_lse, b_lse), (b, b_lse, a_lse))
    )
    output.copy_(torch.add(*terms))
