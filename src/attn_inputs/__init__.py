"""The per-step attention metadata of PyTorch LLM serving, as one typed object.

A bare name is a host tensor; the same name with `_device` is its twin on the device.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attn_inputs._native import ExpiredInputsError as ExpiredInputsError
    from attn_inputs._native import PlacementError as PlacementError
    from attn_inputs._native import RefusedRowsError as RefusedRowsError
    from attn_inputs._sides import DeviceTensor as DeviceTensor
    from attn_inputs._sides import HostTensor as HostTensor
    from attn_inputs.attention import Attention as Attention
    from attn_inputs.attention import MLAAttention as MLAAttention
    from attn_inputs.backends.mask import attention_mask as attention_mask
    from attn_inputs.container.inputs import PyAttentionInputs as PyAttentionInputs
    from attn_inputs.container.legacy import legacy_view as legacy_view
    from attn_inputs.container.pair import HostDeviceTensor as HostDeviceTensor
    from attn_inputs.drawing import show as show
    from attn_inputs.headers import get_cmake_dir as get_cmake_dir
    from attn_inputs.headers import get_include as get_include
    from attn_inputs.runner import Bucket as Bucket
    from attn_inputs.runner import CaptureError as CaptureError
    from attn_inputs.runner import GraphRunner as GraphRunner
    from attn_inputs.schema.config import BatchConfig as BatchConfig
    from attn_inputs.schema.config import CacheGroup as CacheGroup
    from attn_inputs.schema.config import StateGroup as StateGroup
    from attn_inputs.schema.extras import Extra as Extra
    from attn_inputs.step.builder import InputsBuilder as InputsBuilder
    from attn_inputs.step.static import StaticInputs as StaticInputs
else:
    # Loaded on first use, so that `lint` and `migrate` start fast and need no torch.
    _MODULES = {
        "Attention": "attention",
        "BatchConfig": "schema.config",
        "Bucket": "runner",
        "CacheGroup": "schema.config",
        "CaptureError": "runner",
        "DeviceTensor": "_sides",
        "ExpiredInputsError": "_native",
        "Extra": "schema.extras",
        "GraphRunner": "runner",
        "HostDeviceTensor": "_core",
        "HostTensor": "_sides",
        "InputsBuilder": "step.builder",
        "MLAAttention": "attention",
        "PlacementError": "_native",
        "PyAttentionInputs": "_core",
        "RefusedRowsError": "_native",
        "StateGroup": "schema.config",
        "StaticInputs": "step.static",
        "attention_mask": "backends.mask",
        "get_cmake_dir": "headers",
        "get_include": "headers",
        "legacy_view": "container.legacy",
        "show": "drawing",
    }
    _SUBPACKAGES = ("distributed", "integrations", "ops", "testing")
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return import_module(f"{__name__}.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if _MODULES[name] != "headers" and find_spec("torch") is None:
            raise ModuleNotFoundError(f"attn_inputs.{name} needs torch 2.11 or later", name="torch")
        globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES, *_SUBPACKAGES})
