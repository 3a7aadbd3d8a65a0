"""Tells where a model's weights lie."""

from collections import defaultdict
from operator import itemgetter
from typing import Any

import torch

from attn_inputs.kernels import compat


class Addresses:
    """Called, it gives the address of every weight and cache. It keeps no replaced weight alive."""

    def __init__(self, model: torch.nn.Module, caches: list[tuple[torch.Tensor, ...]]) -> None:
        tables: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        for table in _tables(model):
            for name in (name for name in table if table[name] is not None):
                tables[name].append(table)
        self._by_name = [(itemgetter(name), holders) for name, holders in tables.items()]
        self._caches = [tensor for cache in caches for tensor in cache]

    def __call__(self) -> list[int]:
        """No Python code runs for each tensor, so `data_ptr` itself is most of the time."""
        address = torch.Tensor.data_ptr
        found = [*map(address, self._caches)]
        for weight_in, tables in self._by_name:
            found += map(address, map(weight_in, tables))
        return found


def _tables(model: torch.nn.Module) -> list[dict[str, Any]]:
    return [table for module in model.modules() for table in compat.tensor_tables(module)]
