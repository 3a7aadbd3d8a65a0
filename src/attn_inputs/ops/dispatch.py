"""How a call reaches its work: through `torch.library` when traced, directly when eager.

These kernels run for about 2 µs, so an eager call's cost is the host's. The dispatcher, the
argument checks and Triton's argument binding each cost more than that, and a repeated call pays
for none of them.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Generic, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attn_inputs.kernels import compat
from attn_inputs.kernels.operators import register

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PLAIN_TYPES = frozenset({Tensor, int, str, type(None)})
_MAX_PLANS = 1024


def operation(
    fake: Callable[..., object], mutates: Sequence[str] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`register` a function of tensors, which an eager call still reaches directly."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        registered = register(function, fake, mutates)

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            # Tracers and tensor subclasses must see the operation, not the addresses under it.
            if (
                is_dynamo_compiling()
                or compat.dispatch_modes()
                or not _PLAIN_TYPES.issuperset(map(type, args))
                or (kwargs and not _PLAIN_TYPES.issuperset(map(type, kwargs.values())))
            ):
                return cast(Result, registered(*args, **kwargs))
            return function(*args, **kwargs)

        return call

    return decorate


class Plans(Generic[Result]):
    """Checks each new layout of arguments once, and keeps the function that serves it.

    `check` and `plan` take the tensors, then the options. What `plan` returns takes the tensors
    alone, and may rely on their shapes, strides, dtypes and device.
    """

    def __init__(
        self, check: Callable[..., object], plan: Callable[..., Callable[..., Result]]
    ) -> None:
        self._check = check
        self._plan = plan
        self._plans: dict[Hashable, Callable[..., Result]] = {}
        self._latest: tuple[object, object, Callable[..., Result]] | None = None

    def run(self, tensors: tuple[Tensor, ...], *options: Hashable) -> Result:
        return self.find(tensors, options)(*tensors)

    def find(
        self, tensors: tuple[Tensor, ...], options: tuple[Hashable, ...] = ()
    ) -> Callable[..., Result]:
        try:
            layouts = layouts_of(tensors)
        except AttributeError:
            self._check(*tensors, *options)  # raises, naming the argument
            raise
        # Every layer of a step repeats one layout, and comparing is quicker than hashing.
        latest = self._latest
        if latest is not None and latest[0] == layouts and latest[1] == options:
            return latest[2]
        key = (options, *layouts)
        plan = self._plans.get(key)
        if plan is None:
            self._check(*tensors, *options)
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(*tensors, *options)
        self._latest = layouts, options, plan
        return plan


def layouts_of(tensors: tuple[Tensor, ...]) -> list[Hashable]:
    return [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]


def torch_form(function: Callable[..., None]) -> Callable[..., None]:
    """Like the kernel that it stands in for, the function then ignores autograd and autocast."""

    @functools.wraps(function)
    def call(first: Tensor, *args: object, **kwargs: object) -> None:
        with torch.no_grad(), without_autocast(first.device):
            function(first, *args, **kwargs)

    return call


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and find_spec("triton") is not None
