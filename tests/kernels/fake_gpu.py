"""A Triton driver for a GPU that isn't there. Kernels compile for it, and launches are recorded."""

from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, llvm
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler.compiler import LazyDict
from triton.knobs import HookChain

from attn_inputs.backends import packing
from attn_inputs.backends.triton.backend import _shared_variant
from attn_inputs.container import device_formulas
from attn_inputs.kernels import compat, hardware
from attn_inputs.ops import dispatch, moe_align_triton
from tests.support.plans import PLANS

# The most shared memory that a block may have, from the CUDA programming guide.
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
STREAM = 77


class Launched(NamedTuple):
    name: str
    head: tuple  # the grid, the stream and Triton's handles, with None for profiling hooks
    arguments: tuple  # with addresses for tensors
    is_direct: bool


class FakeGpu:
    """Loading a kernel makes Triton check its shared and tensor memory against this device's."""

    devices = 0

    def __init__(self, capability):
        FakeGpu.devices += 1  # Triton keeps its binaries by device
        self._index, self._capability = FakeGpu.devices, capability
        self.loaded, self.launches = [], []
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": SHARED_BYTES[capability]},
            load_binary=lambda *_: (object(), object(), 0, 0, 1024),
            unload_module=lambda _: None,
        )

    def get_current_device(self):
        return self._index

    def get_current_stream(self, device):
        return STREAM

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)

    def launcher_cls(self, source, metadata):
        self.loaded.append(source.fn)
        return Launcher(source, self.launches)


class Launcher(CudaLauncher):
    """Triton's own `__call__`, down to where it enters C."""

    global_scratch_size = global_scratch_align = profile_scratch_size = profile_scratch_align = 0
    num_ctas, gsan_enabled = 1, False
    launch_cooperative_grid, launch_pdl = "cooperative", "overlap"
    arg_annotations, kernel_signature = "annotations", "signature"

    def __init__(self, source, launches):
        def launch(*call):
            count = len(source.signature)
            is_packed = call[-2] == "signature"
            head, arguments = (call[:-1], call[-1]) if is_packed else (call[:-count], call[-count:])
            is_direct = not any(map(torch.is_tensor, arguments))
            arguments = tuple(a.data_ptr() if torch.is_tensor(a) else a for a in arguments)
            _check_arguments(source, arguments)
            head = tuple(None if isinstance(x, LazyDict | HookChain) else x for x in head)
            launches.append(Launched(source.name, head, arguments, is_direct))

        self.launch = launch


def _check_arguments(source, arguments):
    """The binary was compiled for arguments like these."""

    def at(path):
        value = arguments
        for index in path:
            value = value[index]
        return value

    for kind, argument in zip(source.signature.values(), arguments, strict=True):
        assert kind != "i32" or -(2**31) <= argument < 2**31
    for path, constant in source.constants.items():
        assert at(path) == constant
    for path, attributes in source.attrs.items():
        assert ["tt.divisibility", 16] not in attributes or at(path) % 16 == 0


@contextmanager
def fake_gpu(capability):
    """In the block, our kernels take CPU tensors for this GPU's."""
    gpu = FakeGpu(capability)
    described = hardware.Hardware(108, SHARED_BYTES[capability], divmod(capability, 10))
    caches = _shared_variant, packing.shared_packer, moe_align_triton._compile_every_tiling
    for cached in (*caches, device_formulas._kernel, device_formulas._launch):
        cached.cache_clear()
    for plans in PLANS:
        plans._plans, plans._latest = {}, None
    triton.runtime.driver.set_active(gpu)
    with (
        mock.patch.object(hardware, "describe", return_value=described),
        mock.patch.object(dispatch, "uses_triton", return_value=True),
        mock.patch.multiple(compat, current_device=lambda: -1, raw_stream=lambda index: STREAM),
    ):
        yield gpu


@contextmanager
def without_machine_code():
    """Stop once memory is laid out, which takes a fraction of the time."""
    with (
        mock.patch.object(llvm, "optimize_module"),
        mock.patch.object(CUDABackend, "make_ptx", _no_ptx),
        mock.patch.object(CUDABackend, "make_cubin", return_value=b""),
        mock.patch.object(CUDABackend, "hash", lambda self: f"no code for {self.target}"),
    ):
        yield


def _no_ptx(self, source, metadata, *_):
    metadata["name"] = "unnamed"
    return ""
