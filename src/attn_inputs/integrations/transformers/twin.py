"""A second set of modules over a model's own state, free to attend in another way."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, compress
from operator import is_
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from attn_inputs.integrations.transformers import latent
from attn_inputs.integrations.transformers.changes import listen
from attn_inputs.integrations.transformers.wrappers import rebound
from attn_inputs.kernels import compat

# Training leaves these in a config. They shape what is returned, at a cost, and never the logits.
_PLAIN_OUTPUT = {
    "return_dict": True,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
}


class Twin:
    """`model` is the source in evaluation mode, with configs of its own.

    All else is shared: the tables of weights, the hooks, and lists such as the merged adapters.
    So only an attribute or a submodule that is assigned anew makes it stale.

    Attributes:
        edition: A zero on `device`, replaced when an adapter or a submodule changes. A runner
            notices for free that a tensor which its graphs used is gone, and captures them again.
        lacks_submodule: Whether the source has been given one since.
    """

    def __init__(self, source: PreTrainedModel, device: str) -> None:
        self.modules: dict[Module, Module] = {}
        self._configs: dict[int, Any] = {}
        self._watched: list[dict[Any, Any]] = []
        for module in source.modules():
            self.modules[module] = object.__new__(type(module))
        for module in self.modules:
            self._mirror(module)
            self._watched += vars(module), compat.children_of(module)
            if latent.fits(module):  # whose cache relies on what this projection does
                self._watched += compat.forward_hooks(module.get_submodule("kv_b_proj"))
        self._values = self._values_now()
        self._matters = [name != "training" for table in self._watched for name in table]
        self.model: PreTrainedModel = self._child(source)
        self._device = device
        self.edition = self._new_edition()
        self.lacks_submodule = False
        listen(self, source)

    def adapter_changed(self, layer: Module) -> None:
        if layer in self.modules:
            self.edition = self._new_edition()
            if not self.lacks_submodule:
                self._mirror(layer)  # at once, as a compiled caller never asks `is_stale`

    def child_changed(self, parent: Module) -> None:
        if parent in self.modules:
            self.edition = self._new_edition()
            self.lacks_submodule = True

    def is_stale(self) -> bool:
        values = self._values_now()
        same = compress(map(is_, values, self._values), self._matters)
        return self.lacks_submodule or len(values) != len(self._values) or not all(same)

    @torch.inference_mode(False)  # or torch.compile would see another kind of tensor
    def _new_edition(self) -> torch.Tensor:
        return torch.zeros(1, dtype=torch.int64, device=self._device)

    def _mirror(self, module: Module) -> None:
        state = {name: self._own(value) for name, value in vars(module).items()}
        children = {name: self._child(x) for name, x in compat.children_of(module).items()}
        vars(self.modules[module]).update(state, training=False)
        compat.rewire(self.modules[module], children)

    def _values_now(self) -> list[object]:
        return [*chain.from_iterable(map(dict.values, self._watched))]

    def _child(self, module: Module | None) -> Any:
        """A compiled module's `forward` is tied to the source, so the plain one stands in."""
        return None if module is None else self._own(compat.uncompiled(module))

    def _own(self, value: Any, within: tuple[object, ...] = ()) -> Any:
        """The twin's counterpart of an attribute, which mostly is the attribute itself."""
        if isinstance(value, PreTrainedConfig):
            return self._config(value)
        if isinstance(value, Module):
            return self.modules.get(value, value)
        if not callable(value) or any(value is outer for outer in within):
            return value
        return rebound(value, partial(self._own, within=(*within, value)))

    def _config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        own = copy.deepcopy(config, self._configs)
        if not any(vars(config) is watched for watched in self._watched):
            self._watched.append(vars(config))
            for flag, plain in _PLAIN_OUTPUT.items():
                if hasattr(own, flag):
                    setattr(own, flag, plain)
        return own


@contextmanager
def scratch(source: PreTrainedModel) -> Iterator[PreTrainedModel]:
    """A twin for trial runs, which leave the source's buffers and the random generators alone."""
    model, device = Twin(source, "cpu").model, source.device
    states = [vars(module) for module in model.modules()]
    for state in states:
        state.update({n: copy.copy(x) for n, x in state.items() if isinstance(x, dict | list)})
    try:
        with (
            torch.no_grad(),
            # The cache outlives the caller's autocast block, so it takes the model's own dtype.
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            yield model
    finally:
        for state in states:
            state.clear()  # or its cycles would keep replaced weights alive for a while
