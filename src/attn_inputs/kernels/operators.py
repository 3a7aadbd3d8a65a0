"""The one way that a function becomes an operator, which `torch.compile` leaves opaque."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from attn_inputs.kernels import compat

_LIBRARY = torch.library.Library("attn_inputs", "FRAGMENT")


def register(
    function: Callable[..., object],
    fake: Callable[..., object],
    mutates: Sequence[str] = (),
    tags: Sequence[torch.Tag] = (),
    name: str | None = None,
) -> Callable[..., Any]:
    """Make a function `torch.ops.attn_inputs.NAME`, without gradients, and return that."""

    def traced(*args: object, **kwargs: object) -> object:
        if mutates:
            compat.mend_inductor_views()
        return fake(*args, **kwargs)

    short_name = name or function.__name__
    name = f"attn_inputs::{short_name}"
    schema = torch.library.infer_schema(function, mutates_args=mutates)
    torch.library.define(name, schema, lib=_LIBRARY, tags=(torch.Tag.pt2_compliant_tag, *tags))
    torch.library.impl(name, "default", function, lib=_LIBRARY)
    torch.library.impl(name, "Autograd", torch.library.fallthrough_kernel, lib=_LIBRARY)
    torch.library.register_fake(name, traced, lib=_LIBRARY)
    return cast(Callable[..., Any], getattr(torch.ops.attn_inputs, short_name).default)
