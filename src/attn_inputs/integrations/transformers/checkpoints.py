"""Shows a visitor what goes into and out of each module of a model, and lets it replace that."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from attn_inputs.integrations.transformers.recurrent import is_mixer

_ROUTERS = ("gate", "router")


class Place(NamedTuple):
    name: str  # such as "the output of model.norm"
    occurrence: int  # in a pass


Visitor = Callable[[Place, Tensor], Tensor]


class Checkpoints:
    """Hooks every module for good, so `model` must be a scratch twin.

    Only tensors with a batch dimension are shown, since an expert's tokens are in no fixed order.
    A mixer's parts are left out, as they are given other batches than the model is.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._visitor: Visitor = lambda place, tensor: tensor
        self._seen: Counter[str] = Counter()
        mixers = filter(is_mixer, model.modules())
        hidden = {part for mixer in mixers for part in mixer.modules() if part is not mixer}
        for path, module in model.named_modules():
            if module in hidden or not path:
                continue
            module.register_forward_pre_hook(partial(self._before, path), with_kwargs=True)
            module.register_forward_hook(partial(self._after, path))
            if path.rpartition(".")[2] in _ROUTERS:
                module.forward = partial(self._route, path, module.forward)

    @contextmanager
    def visited_by(self, visitor: Visitor) -> Iterator[Callable[[str, Any], Any]]:
        """For one pass. Gives a function that shows the visitor a further tensor."""
        self._visitor, self._seen = visitor, Counter()
        yield self._show

    def _before(self, path: str, _: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        show = partial(self._show, f"the input of {path}")
        if "hidden_states" in kwargs:
            return args, kwargs | {"hidden_states": show(kwargs["hidden_states"])}
        return (*map(show, args[:1]), *args[1:]), kwargs

    def _after(self, path: str, _: Module, args: tuple[Any, ...], output: Any) -> Any:
        show = partial(self._show, f"the output of {path}")
        return tuple(map(show, output)) if type(output) is tuple else show(output)

    def _route(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _Scores(partial(self._show, f"a score of {path}")):
            return forward(*args, **kwargs)

    def _show(self, name: str, value: Any) -> Any:
        self._seen[name] += 1
        if isinstance(value, Tensor) and value.is_floating_point() and value.ndim >= 3:
            return self._visitor(Place(name, self._seen[name]), value)
        return value


class _Scores(TorchFunctionMode):
    """Shows a router's logits, which it computes and ranks within one module."""

    def __init__(self, show: Callable[[Tensor], Tensor]) -> None:
        self._show = show

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return self._show(result[None])[0] if func is torch.nn.functional.linear else result
