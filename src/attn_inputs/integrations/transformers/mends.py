"""Mends, on a twin, for what a few models do that packed tokens or a graph can't bear."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from attn_inputs.integrations.transformers.step import running


def mend(model: PreTrainedModel) -> None:
    for module in model.modules():
        name = type(module).__name__
        if name.endswith("PositionalEmbedding"):
            module.forward = partial(_at_the_steps_positions, module.forward)
        elif name == "Gemma3nTextModel":
            module.forward = partial(_without_uploads, module.forward)


def _at_the_steps_positions(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """BART and its kin take no `position_ids`, and give their embedding 0, 1, … T − 1."""
    counted = kwargs.get("position_ids")
    if counted is not None and counted.ndim == 1:
        kwargs["position_ids"] = running.inputs.position_ids_device
    return forward(*args, **kwargs)


def _without_uploads(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gemma 3n makes constants on the host, and a graph can't wait for their upload."""
    if not running.inputs.is_cuda_graph:
        return forward(*args, **kwargs)
    with _ConstantsOn(running.inputs.position_ids_device.device):
        return forward(*args, **kwargs)


class _ConstantsOn(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # One that names only its dtype is torch.distributions', which checks it on the host.
        if (
            func is torch.tensor
            and isinstance(args[0], float)
            and (not kwargs or "device" in kwargs)
        ):
            return torch.full((), args[0], **{"device": self._device, **kwargs})
        return func(*args, **kwargs)
