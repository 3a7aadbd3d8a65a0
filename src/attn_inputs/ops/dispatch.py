"""How a call reaches its work: through `torch.library` when traced, directly when eager.

These kernels run for about 2 µs, so an eager call's cost is the host's. The dispatcher, the
argument checks and Triton's argument binding each cost more than that, and a repeated call pays
for none of them.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from importlib.util import find_spec
from typing import Generic, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._dynamo.guards import TensorGuards
from torch.compiler import is_dynamo_compiling

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LIBRARY = torch.library.Library("attn_inputs", "FRAGMENT")
_PLAIN_TYPES = frozenset({Tensor, int, str, type(None)})
_MAX_PLANS = 1024


def operation(
    fake: Callable[..., object], mutates: Sequence[str] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Register a function as `torch.ops.attn_inputs.NAME`, without gradients."""

    def register(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name = function.__name__
        qualified = f"attn_inputs::{name}"
        schema = torch.library.infer_schema(function, mutates_args=mutates)
        torch.library.define(qualified, schema, lib=_LIBRARY, tags=torch.Tag.pt2_compliant_tag)
        torch.library.impl(qualified, "default", function, lib=_LIBRARY)
        torch.library.impl(qualified, "Autograd", torch.library.fallthrough_kernel, lib=_LIBRARY)
        torch.library.register_fake(qualified, fake, lib=_LIBRARY)
        registered = getattr(torch.ops.attn_inputs, name).default

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            # Tracers and tensor subclasses must see the operation, not the addresses under it.
            if (
                is_dynamo_compiling()
                or _len_torch_dispatch_stack()
                or not _PLAIN_TYPES.issuperset(map(type, args))
                or (kwargs and not _PLAIN_TYPES.issuperset(map(type, kwargs.values())))
            ):
                return cast(Result, registered(*args, **kwargs))
            return function(*args, **kwargs)

        return call

    return register


class Plans(Generic[Result]):
    """Checks each new layout of arguments once, and keeps the function that serves it.

    `check` and `plan` take the tensors, then the options. What `plan` returns takes the tensors
    alone, and may rely on their shapes, strides, dtypes, device and 16-byte alignment.
    """

    def __init__(
        self, check: Callable[..., object], plan: Callable[..., Callable[..., Result]]
    ) -> None:
        self._check = check
        self._plan = plan
        self._plans: dict[Hashable, Callable[..., Result]] = {}
        self._latest: tuple[TensorGuards, Hashable, Callable[..., Result]] | None = None

    def run(self, tensors: tuple[Tensor, ...], *options: Hashable) -> Result:
        # Every layer of a step repeats one layout. Guards confirm it in a sixth of a lookup's time.
        if self._latest is not None:
            guards, variant, plan = self._latest
            if guards.check(*tensors) and variant == _variant(tensors, options):
                return plan(*tensors)
        plan = self._look_up(tensors, options)
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._latest = guards, _variant(tensors, options), plan
        return plan(*tensors)

    def _look_up(
        self, tensors: tuple[Tensor, ...], options: tuple[Hashable, ...]
    ) -> Callable[..., Result]:
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            self._check(*tensors, *options)  # raises, naming the argument
        layouts = [
            (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors
        ]
        key = (_variant(tensors, options), *layouts)
        plan = self._plans.get(key)
        if plan is None:
            self._check(*tensors, *options)
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(*tensors, *options)
        return plan


def _variant(tensors: tuple[Tensor, ...], options: tuple[Hashable, ...]) -> Hashable:
    """What decides a plan besides the tensors' layouts."""
    return options, *[tensor.data_ptr() & 15 for tensor in tensors]


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and find_spec("triton") is not None
