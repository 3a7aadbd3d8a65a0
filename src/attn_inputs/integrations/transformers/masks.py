"""Reads a layer's window from the mask that transformers would give it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attn_inputs.backends import UnsupportedError
from attn_inputs.backends.mask import range_mask
from attn_inputs.backends.window import Reach

PROBE_TOKENS = 2
# Takes the indices of the batch, head, query and key, and tells whether the key is seen.
MaskRule = Callable[..., torch.Tensor]


def mask_with_rule(
    *, mask_function: MaskRule, dtype: torch.dtype, device: torch.device, **_: object
) -> torch.Tensor:
    """A mask that the model changes on its way to a layer loses the rule, and is refused there."""
    mask = torch.zeros(1, 1, PROBE_TOKENS, PROBE_TOKENS, dtype=dtype, device=device)
    vars(mask)["attn_inputs_rule"] = mask_function
    return mask


def rule_of(mask: torch.Tensor | None) -> MaskRule | None:
    return getattr(mask, "attn_inputs_rule", None)


def window_of(rule: MaskRule, causal: bool, length: int, name: str) -> int | None:
    """transformers obeys a layer's mask, and its `sliding_window` argument can say otherwise."""
    keys = torch.arange(length, device="cpu")
    ends = keys[[0, -1], None]
    with _LikeTheLastToken():
        seen = rule(keys[0], keys[0], ends, keys).expand(2, length)
    window = int(seen[1].sum())
    ranges = Reach.of(causal, window).key_range(ends[:, 0], keys[0], keys[-1] + 1)
    if not torch.equal(seen, range_mask(*ranges, length)):
        kind = "causal" if causal else "bidirectional"
        raise UnsupportedError(f"{name} calls itself {kind}, but its mask is not a {kind} one")
    return window if window < length else None


class _LikeTheLastToken(TorchFunctionMode):
    """A rule may look its tokens up, say to find images, in a table only as long as the probe."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__getitem__ and args[0].shape == (1, PROBE_TOKENS):
            table, index = args
            if isinstance(index, tuple) and torch.is_tensor(index[-1]):
                args = table, (*index[:-1], index[-1].clamp(max=PROBE_TOKENS - 1))
        return func(*args, **(kwargs or {}))
