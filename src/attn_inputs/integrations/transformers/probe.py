"""Learns the layers in which a model mixes tokens, by watching one short forward pass."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from attn_inputs.backends import UnsupportedError
from attn_inputs.integrations.transformers import latent, masks, recurrent
from attn_inputs.integrations.transformers.step import main_output
from attn_inputs.integrations.transformers.twin import scratch
from attn_inputs.kernels import compat

_IMPLEMENTATION = "attn_inputs_probe"
_KEPT = 3  # logits asked for: the output's length then tells whether the model obeyed
# Keywords that reach an attention function but ask nothing of it in evaluation mode.
_IGNORED = {
    *("dropout", "deterministic", "position_ids", "cache_position", "use_cache"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    "logits_to_keep",
}

# The shape and dtype of what one token, or one state slot, takes in a tensor of the cache.
Entry = tuple[tuple[int, ...], torch.dtype]


@dataclass(frozen=True)
class AttentionCall:
    """How the module at `path` calls attention. `settings` are arguments of `Attention`."""

    path: str
    settings: dict[str, Any]
    dtype: torch.dtype
    owner: int | None  # the earlier call whose keys and values it uses
    is_latent: bool  # they are a linear function of DeepSeek's compressed ones


@dataclass(frozen=True)
class MixerCall:
    """A recurrent layer, and the states that it keeps for a row."""

    path: str
    states: tuple[Entry, ...]


Call = AttentionCall | MixerCall


class Probed(NamedTuple):
    calls: list[Call]  # in order
    example_output: Tensor  # for one token
    obeys_logits_to_keep: bool


def probe(source: PreTrainedModel, max_seq_len: int) -> Probed:
    name = type(source).__name__
    with scratch(source) as model:
        model.set_attn_implementation(_IMPLEMENTATION)
        recording = _Recording(model, max_seq_len)
        is_set = model.config.get_text_config()._attn_implementation == _IMPLEMENTATION
        output = recording.run() if is_set else None
    calls = recording.calls
    if not any(isinstance(call, AttentionCall) for call in calls):
        raise UnsupportedError(f"{name} does not call transformers' attention interface")
    if len({call.path for call in calls}) < len(calls):
        raise UnsupportedError(f"{name} runs an attention module more than once in a pass")
    if len(devices := {str(source.device), *recording.devices}) > 1:
        raise UnsupportedError(f"{name} is spread over several devices: {sorted(devices)}")
    if output is None or output.ndim != 3 or output.shape[1] not in (masks.PROBE_TOKENS, _KEPT):
        raise UnsupportedError(
            f"{name} has a pooling head, which would treat all rows as one; pass its base_model"
        )
    return Probed(calls, output[0, 0], output.shape[1] == _KEPT)


class _Recording:
    def __init__(self, model: PreTrainedModel, max_seq_len: int) -> None:
        self.calls: list[Call] = []
        self.devices: set[str] = set()
        self._model, self._max_seq_len = model, max_seq_len
        self._paths = {module: path for path, module in model.named_modules()}
        self._keys: dict[int, tuple[Tensor, Tensor]] = {}  # of the calls that own them
        self._expansions = {m: latent.Expansion(m) for m in self._paths if latent.fits(m)}
        for module in filter(recurrent.is_mixer, self._paths):
            module.forward = partial(self._mix, self._paths[module], recurrent.Mixer(module))

    def run(self) -> Any:
        model = self._model
        input_ids = torch.zeros(1, masks.PROBE_TOKENS, dtype=torch.int64, device=model.device)
        keep = {"logits_to_keep": input_ids.new_zeros(_KEPT)} if model.can_generate() else {}
        token = _recording.set(self)
        try:
            with compat.hook_method(AttentionInterface, "get_interface", self._only_ours):
                return main_output(model(input_ids=input_ids, use_cache=False, **keep))
        finally:
            _recording.reset(token)

    def attend(
        self,
        module: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        *,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        is_causal: bool | None = None,
        s_aux: Tensor | None = None,
        **others: object,
    ) -> tuple[Tensor, None]:
        name, rule = type(module).__name__, masks.rule_of(attention_mask)
        features = [
            f"the attention argument {keyword!r}"
            for keyword, argument in others.items()
            if argument is not None and keyword not in _IGNORED
        ]
        if attention_mask is not None and not rule:
            features.append("a mask or bias of its own")
        if features:
            raise UnsupportedError(f"{name} uses {features[0]}, which attn_inputs does not support")
        if module not in self._paths:
            raise UnsupportedError(f"{name} isn't among the model's submodules")
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if rule:
            length = max(self._max_seq_len, (sliding_window or 0) + 2)
            sliding_window = masks.window_of(rule, causal, length, name)
        settings = {
            "num_heads": query.shape[1],
            "num_kv_heads": key.shape[1],
            "head_dim": query.shape[3],
            "v_head_dim": value.shape[3],
            "scale": scaling,
            "causal": causal,
            "window": sliding_window,
            "softcap": softcap,
        }
        owner = next((n for n, (k, v) in self._keys.items() if k is key and v is value), None)
        if owner is None:
            self._keys[len(self.calls)] = key, value
        expansion = self._expansions.get(module)
        is_plain = softcap is None and s_aux is None and key.shape[1] == query.shape[1]
        is_latent = is_plain and expansion is not None and expansion.gave(key, value)
        path = self._paths[module]
        self.calls.append(AttentionCall(path, settings, query.dtype, owner, is_latent))
        self.devices.add(str(query.device))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None

    def _mix(
        self, path: str, mixer: recurrent.Mixer, hidden_states: Tensor, **kwargs: Any
    ) -> Tensor:
        output, states = mixer(hidden_states, [], kwargs)
        entries = tuple((tuple(state.shape[1:]), state.dtype) for state in states)
        self.calls.append(MixerCall(path, entries))
        self.devices.update(str(state.device) for state in states)
        return output

    def _only_ours(
        self,
        get_interface: Callable[..., Any],
        functions: AttentionInterface,
        attn_implementation: str,
        *args: object,
        **kwargs: object,
    ) -> Any:
        """A layer that attends in another way would have no cache, and mix the rows."""
        if attn_implementation != _IMPLEMENTATION:
            wrapped = [
                f"{path}.forward"
                for path, module in self._model.named_modules(prefix="model")
                if "forward" in vars(module) and not recurrent.is_mixer(module)
            ]
            cause = "it isn't among the model's submodules, or has a config of its own"
            if wrapped:
                cause = f"a wrapper ({', '.join(wrapped)}) calls the original module; remove it"
            raise UnsupportedError(
                f"a layer of {type(self._model).__name__} keeps its {attn_implementation} "
                f"attention: {cause}"
            )
        return get_interface(functions, attn_implementation, *args, **kwargs)


_recording: ContextVar[_Recording] = ContextVar("recording")

AttentionInterface.register(_IMPLEMENTATION, lambda *a, **k: _recording.get().attend(*a, **k))
AttentionMaskInterface.register(_IMPLEMENTATION, masks.mask_with_rule)
