"""Convolutions, linear attention and state-space layers, on packed tokens and a pool of states.

Such a mixer takes a batch of equally long rows, and a cache with one state for each. So the step is
cut into such batches, and the mixer's own code runs on them, with any kernels that it has.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from attn_inputs.backends import UnsupportedError
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.integrations.transformers.step import device_side, running

# How the class name of each kind of mixer ends, and the argument that takes its cache.
_CACHE_ARGUMENTS = {
    "ShortConv": "past_key_values",
    **dict.fromkeys(("GatedDeltaNet", "DeltaAttention"), "cache_params"),
    # Mamba 2. The first Mamba is left out, since its code starts every chunk from an empty state.
    **dict.fromkeys(("Mamba2Mixer", "Zamba2MambaMixer", "MambaLayer"), "cache_params"),
    **dict.fromkeys(("BambaMixer", "FalconH1Mixer"), "cache_params"),
}

_Forward = Callable[..., Tensor]


def is_mixer(module: Module) -> bool:
    return _cache_argument(module) is not None


def from_the_start(
    module: Any, forward: _Forward, /, *args: Any, **kwargs: Any
) -> tuple[Tensor, list[Tensor]]:
    """A mixer's output with no past, and the states that it ends in."""
    cache = _BatchCache([])
    return forward(*args, **kwargs | {_cache_argument(module): cache}), cache.states()


class RecurrentLayer:
    """Stands in for a mixer's `forward`. `pools` has each of its states, slots first."""

    def __init__(self, module: Any, group: int, pools: tuple[Tensor, ...]) -> None:
        self._forward: _Forward = module.forward
        self._argument, self._group, self._pools = _cache_argument(module), group, pools
        self._name = type(module).__name__

    def __call__(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        inputs = running.inputs.for_group(self._group)
        source, target = (
            device_side(inputs, f"state_{end}").long() for end in ("source", "target")
        )
        # Not a product with 0, since slot 0 and unwritten ones may hold NaN.
        states = [_rows_zeroed(pool[source], source == 0) for pool in self._pools]
        if is_decode(inputs):
            rows = hidden_states.transpose(0, 1)
            return self._mix(rows, states, target, kwargs).transpose(0, 1)
        if inputs.is_cuda_graph:
            raise UnsupportedError(
                f"{self._name} is recurrent, so only decode steps can be captured; give the runner "
                "no token_counts or verify_length, and it runs the other steps eagerly"
            )
        output: Tensor = self._mix_ragged(hidden_states[0], states, target, inputs, kwargs)
        return output[None]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _mix_ragged(
        self,
        tokens: Tensor,
        states: list[Tensor],
        target: Tensor,
        inputs: PyAttentionInputs,
        kwargs: dict[str, Any],
    ) -> Tensor:
        batches = inputs.planned(_rows_by_length, _rows_by_length)
        outputs = [
            self._mix(tokens[index], [state[rows] for state in states], target[rows], kwargs)
            for rows, index in batches
        ]
        mixed = outputs[0].new_zeros(len(tokens), outputs[0].shape[-1])
        for (_, index), output in zip(batches, outputs, strict=True):
            mixed[index] = output
        return mixed

    def _mix(
        self, rows: Tensor, states: list[Tensor], slots: Tensor, kwargs: dict[str, Any]
    ) -> Tensor:
        """`rows` is batch × length × dim. A graph's padding writes to slot 0."""
        cache = _BatchCache(states)
        output = self._forward(rows, **kwargs | {self._argument: cache})
        for pool, state in zip(self._pools, cache.states(), strict=True):
            pool[slots] = state.to(pool.dtype)
        return output


def is_decode(inputs: PyAttentionInputs) -> bool:
    """Whether token t is row t, whatever a graph is later replayed with."""
    one_each = inputs.total_tokens == inputs.batch_size and inputs.max_seqlen <= 1
    return not inputs.is_prefill and one_each


class _BatchCache:
    """What a mixer asks of transformers' `Cache`, and of its own layer in that."""

    record_past = False

    def __init__(self, states: list[Tensor]) -> None:
        self.conv_states, self.recurrent_states = states[:1], states[1:]
        self._has_past = len(states) > 0

    @property
    def layers(self) -> "_BatchCache":
        return self

    def __getitem__(self, layer: int) -> "_BatchCache":
        return self

    def states(self) -> list[Tensor]:
        return self.conv_states + self.recurrent_states

    def has_previous_state(self, *_: object, **__: object) -> bool:
        return self._has_past

    def update_conv_state(self, new: Tensor, *_: int, conv_kernel_size: int, **__: int) -> Tensor:
        """Returns `new`, batch × channels × length, after the past that it is convolved with."""
        if self._has_past:
            whole = torch.cat([self.conv_states[0].to(new.dtype), new], -1)
        else:
            whole = pad(new, (conv_kernel_size, 0))
        self.conv_states = [whole[..., -conv_kernel_size:]]
        return whole

    def update_recurrent_state(self, state: Tensor, *_: int, **__: int) -> Tensor:
        self.recurrent_states = [state]
        return state


def _cache_argument(module: Module) -> Any:
    names = [kind.__name__ for kind in type(module).__mro__ if _is_transformers(kind)]
    found = (word for end, word in _CACHE_ARGUMENTS.items() for n in names if n.endswith(end))
    return next(found, None) if hasattr(module, "layer_idx") else None


def _is_transformers(kind: type) -> bool:
    """Other code may name a class alike, and want another cache."""
    return kind.__module__.startswith("transformers.models.")


def _rows_zeroed(states: Tensor, is_zero: Tensor) -> Tensor:
    return states.masked_fill_(is_zero.view(-1, *[1] * (states.ndim - 1)), 0)


def _rows_by_length(inputs: PyAttentionInputs) -> list[tuple[Tensor, Tensor]]:
    """For each length, the n rows that have it and their tokens, n × length, on the device."""
    if inputs.input_lengths is None:
        raise ValueError("a recurrent layer needs input_lengths on the host, except to decode")
    by_length, start = defaultdict(list), 0
    for row, length in enumerate(inputs.input_lengths.tolist()):
        by_length[length].append([row, *range(start, start + length)])
        start += length
    by_length.pop(0, None)
    is_cuda = inputs.device.type == "cuda"
    tables = (torch.tensor(rows, device="cpu", pin_memory=is_cuda) for rows in by_length.values())
    uploaded = (table.to(inputs.device, non_blocking=True) for table in tables)
    return [(table[:, 0], table[:, 1:]) for table in uploaded]
