"""A bucket's outputs, cut down to the real part of a step."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.utils import _pytree as pytree

Per = Literal["tokens", "rows"]
_CONSTANTS = (type(None), bool, int, float, str)


def map_tensors(function: Callable[[torch.Tensor], Any], outputs: Any) -> Any:
    """Through tuples, lists, dicts, dataclasses, and whatever is registered with torch's pytree."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return function(leaf)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            parts = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
            return dataclasses.replace(leaf, **map_tensors(function, parts))
        if not isinstance(leaf, _CONSTANTS):
            raise TypeError(
                f"forward returned a {type(leaf).__name__}, whose tensors can't be cut to the"
                " step; return tensors, in tuples, lists, dicts or dataclasses"
            )
        return leaf

    return pytree.tree_map(visit, outputs)


class Outputs:
    def __init__(self, padded: Any, per: Per, size: int) -> None:
        def check(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.shape[:1] != (size,):
                other = "rows" if per == "tokens" else "tokens"
                raise ValueError(
                    f"forward returned a tensor of shape {list(tensor.shape)} for {size} {per}."
                    f" With outputs={per!r} that must be its first size; see outputs={other!r}"
                )
            return tensor

        self._padded = map_tensors(check, padded)
        self._cuts: dict[int, torch.Tensor] = {}  # of a lone tensor: a view costs 2 µs

    def real_part(self, size: int, copy: bool) -> Any:
        if not isinstance(self._padded, torch.Tensor):
            return map_tensors(lambda t: t[:size].clone() if copy else t[:size], self._padded)
        cut = self._cuts.get(size)
        if cut is None:
            cut = self._cuts[size] = self._padded[:size]
        # The caller may reshape what it is given in place, so the cached view stays here.
        return cut.clone() if copy else cut.detach()
