"""Replays a graph through the driver, where that is all that torch's own replay would do."""

from collections.abc import Callable
from typing import Any

import torch

from attn_inputs import _native
from attn_inputs.kernels import compat


class _Operations(compat.OperationHook):
    were_seen = False

    def operation(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.were_seen = True
        return operator(*args, **kwargs)


def first_replay(graph: torch.cuda.CUDAGraph, device: torch.device) -> Callable[[], None]:
    """Replay a graph, and return the quickest call that does the same.

    Before a graph that draws random numbers, torch fills tensors with each generator's state. It
    has no call that tells which graphs those are, so this watches for the fills. In case a release
    makes them out of sight, it also looks whether the default generator has moved on.
    """
    if device.type != "cuda":
        graph.replay()
        return graph.replay
    with torch.cuda.device(device):
        state = torch.cuda.get_rng_state()
        with _Operations() as operations:  # type: ignore[no-untyped-call]
            graph.replay()
        draws = operations.were_seen or not torch.equal(state, torch.cuda.get_rng_state())
        driver = compat.driver_addresses()
    if draws or driver is None:
        return graph.replay
    executable = graph.raw_cuda_graph_exec()
    return _native.DirectReplay(driver, executable, device.index, graph.replay).replay
