"""Convolutions, linear attention and state-space layers, on packed tokens and a pool of states.

Such a mixer takes a batch of equally long rows, and a cache with one state for each. So the step is
cut into such batches, and the mixer's own code runs on them, with any kernels that it has.
"""

from collections import defaultdict
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad
from transformers.cache_utils import Cache, LinearAttentionLayer

from attn_inputs.backends import UnsupportedError
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.integrations.transformers.step import device_side, running

# How the class name of each kind of mixer ends. Each must be known to carry its states over from
# one chunk to the next: the first Mamba doesn't, and is then wrong by too little to be noticed.
_KINDS = (
    *("ShortConv", "GatedDeltaNet", "DeltaAttention"),
    *("Mamba2Mixer", "Zamba2MambaMixer", "BambaMixer", "FalconH1Mixer", "HybridMambaLayer"),
)
_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # by model and release


def is_mixer(module: Module) -> bool:
    return _kind_of(module) is not None


class Mixer:
    """A mixer's present `forward`, as a function of a batch and its states."""

    def __init__(self, module: Any) -> None:
        self._forward, self._layers = module.forward, module.layer_idx + 1
        parameters = signature(_kind_of(module).forward).parameters
        self._argument = next(name for name in _CACHE_ARGUMENTS if name in parameters)

    def __call__(
        self, rows: Tensor, states: list[Tensor], kwargs: dict[str, Any]
    ) -> tuple[Tensor, list[Tensor]]:
        """`rows` is batch × length × dim, and has no past if `states` is empty."""
        layer = _States(states)
        cache = Cache(layers=[layer] * self._layers)
        return self._forward(rows, **kwargs | {self._argument: cache}), layer.states()


class RecurrentLayer:
    """Stands in for a mixer's `forward`. `pools` has each of its states, slots first."""

    def __init__(self, module: Module, group: int, pools: tuple[Tensor, ...]) -> None:
        self._mixer, self._name = Mixer(module), type(module).__name__
        self._group, self._pools = group, pools

    def __call__(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        inputs = running.inputs.for_group(self._group)
        source, target = device_side(inputs, "state_source"), device_side(inputs, "state_target")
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

    @torch.compiler.disable(  # type: ignore[untyped-decorator]
        reason="only a recurrent layer's decode steps can be compiled"
    )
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
        """A graph's padding writes to slot 0."""
        output, states = self._mixer(rows, states, kwargs)
        for pool, state in zip(self._pools, states, strict=True):
            pool[slots] = state.to(pool.dtype)
        return output


def is_decode(inputs: PyAttentionInputs) -> bool:
    """Whether token t is row t, whatever a graph is later replayed with."""
    one_each = inputs.total_tokens == inputs.batch_size and inputs.max_seqlen <= 1
    return not inputs.is_prefill and one_each


class _States(LinearAttentionLayer):
    """A convolution's last inputs, then any recurrent state. It allocates and copies neither."""

    def __init__(self, states: list[Tensor]) -> None:
        super().__init__()
        self.has_previous_state[0] = len(states) > 0
        for table, state in zip((self.conv_states, self.recurrent_states), states, strict=False):
            table[0] = state

    def states(self) -> list[Tensor]:
        return [x for x in (self.conv_states[0], self.recurrent_states[0]) if x is not None]

    def update_conv_state(self, conv_states: Tensor, *_: Any, **kwargs: Any) -> Tensor:
        """Returns the new inputs, batch × channels × length, after those that came before."""
        past, size = self.conv_states[0], kwargs["conv_kernel_size"]
        if past is None:
            whole = pad(conv_states, (size, 0))
        else:
            whole = torch.cat([past.to(conv_states.dtype), conv_states], -1)
        self.conv_states[0] = whole[..., -size:]
        return whole

    def update_recurrent_state(self, recurrent_states: Tensor, *_: Any, **__: Any) -> Tensor:
        self.recurrent_states[0] = recurrent_states
        return recurrent_states


def _kind_of(module: Module) -> Any:
    """Only transformers' own classes count, since other code may want another cache."""
    kinds = (kind for kind in type(module).__mro__ if kind.__name__.endswith(_KINDS))
    return next((kind for kind in kinds if kind.__module__.startswith("transformers.models")), None)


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
