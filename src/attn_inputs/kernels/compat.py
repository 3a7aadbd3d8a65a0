"""Every private call into torch, Triton or the driver. Each has a test.

This module imports without Triton, and with a build of torch that has no CUDA.
"""

import copy
import ctypes
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.dlpack import from_dlpack


def _without_cuda(*_: object) -> int:
    raise RuntimeError("this build of torch has no CUDA")


# `torch.cuda.current_device()` and `current_stream(index).cuda_stream` cost more than a launch.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", _without_cuda)
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _without_cuda)

# How many `TorchDispatchMode`s are watching this thread's operations.
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack

# `torch.is_autocast_enabled` parses a device's name at each call.
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled


def layout_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A test that as many tensors have these shapes, strides, dtypes and devices, in a quarter of
    Python's time. It also says no if one is given twice, or if autograd's modes have changed."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


class Binary(NamedTuple):
    """A loaded Triton kernel, launched as `run(x, y, z, stream, *handles, *arguments)`.

    The arguments are all of the kernel's, constants included, with addresses for tensors.
    """

    run: Callable[..., None]
    handles: tuple[object, ...]
    takes_tuple: bool  # the arguments go in as one
    owner: object  # from Triton 3.8, dropping it unloads the code that the handles name


def load_binary(compiled: Any) -> Binary:
    """Load what a Triton launch or warm-up returned onto the current device."""
    launcher = compiled.run  # reading this sets `function`
    # The three Nones are Triton's launch metadata and its profiling hooks.
    handles = (compiled.function, compiled.packed_metadata, None, None, None)
    extras = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
    if hasattr(launcher, "launch") and not any(getattr(launcher, name, 0) for name in extras):
        # The launcher then only forwards to C, for a quarter of the time, and differently in each
        # release. A copy of it shows how.
        probe, calls = copy.copy(launcher), []
        probe.launch = lambda *call: calls.append(call)
        place, arguments = (2, 3, 5, 0), ("first", "last")
        probe(*place, *handles, *arguments)
        (call,) = calls
        if call[:4] == place and call[-2:] == arguments:
            return Binary(launcher.launch, call[4:-2], False, compiled)
        if call[:4] == place and call[-1] == arguments:
            return Binary(launcher.launch, call[4:-1], True, compiled)
    return Binary(launcher, handles, False, compiled)


def pytree_node(value: object) -> tuple[list[Any], Callable[[Iterable[Any]], Any]] | None:
    """The children of a value whose type is in torch's pytree registry, and how to rebuild it."""
    node = _pytree.SUPPORTED_NODES.get(type(value))
    if node is None:
        return None
    children, context = node.flatten_fn(value)
    return list(children), lambda new: node.unflatten_fn(list(new), context)


class OperationHook(TorchDispatchMode):
    """While entered, passes this thread's torch operations on plain tensors through `operation`.

    An operator written in Python shows as the operations that it calls. `torch.compile` works as
    it would without the hook, so Inductor's kernels don't show: see `hook_inductor`.
    """

    supports_higher_order_operators = True

    def operation(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass goes first, and its own operations come here
        if getattr(func, "__name__", None) == "auto_functionalized_v2":
            with self:  # how `aot_eager` calls an operator that writes to an argument
                return func.py_kernels[torch.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
        if getattr(func, "_defined_in_python", False):
            devices = {x.device.type for x in _pytree.tree_leaves(args) if torch.is_tensor(x)}
            if devices and devices <= {"cpu", "cuda"}:
                key = torch.DispatchKey.CUDA if "cuda" in devices else torch.DispatchKey.CPU
                with self:
                    return func.redispatch(torch.DispatchKeySet(key), *args, **kwargs)
        return self.operation(func, args, kwargs)


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator's schema says it writes to."""
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(operator._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


_one_thread_hooks_methods = threading.RLock()


@contextmanager
def hook_method(owner: object, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """For a while, this thread's calls of a method or function become `hook(original, ...)`."""
    with _one_thread_hooks_methods:
        method, inherited = getattr(owner, name), name not in vars(owner)
        thread: int | None = threading.get_ident()

        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return method(*args, **kwargs)
            return hook(method, *args, **kwargs)

        setattr(owner, name, call)
        try:
            yield
        finally:
            thread = None  # in case someone has kept `call`
            delattr(owner, name) if inherited else setattr(owner, name, method)


def hook_inductor(hook: Callable[..., Any]) -> AbstractContextManager[None]:
    """Each call of Inductor's code becomes `hook(run, code, arguments)`. `run` empties the list."""
    from torch._inductor.output_code import CompiledFxGraph

    return hook_method(CompiledFxGraph, "__call__", hook)


def hook_interpreter(hook: Callable[..., Any]) -> AbstractContextManager[None]:
    """Each launch in Triton's interpreter becomes `hook(run, launch, *arguments, **keywords)`."""
    if find_spec("triton") is None:
        return nullcontext()
    from triton.runtime.interpreter import GridExecutor

    return hook_method(GridExecutor, "__call__", hook)


@cache
def mend_inductor_views() -> None:
    """Make Inductor find a view that an operator writes to, such as `kv[1]`, where it really is.

    It rebuilds such a view with `as_strided`, and gets the offset wrong in two ways.
    """
    from torch._inductor.graph import GraphLowering
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    def expression(size: int | torch.SymInt) -> Any:
        return size.node.expr if isinstance(size, torch.SymInt) else size

    # It has no lowering for a symbolic offset, and its fallback gives 0.
    read_offset = torch.ops.aten.sym_storage_offset.default
    lowerings[read_offset] = lambda _: expression(V.graph.current_node.meta["val"])

    # Older releases add it to an input's address, which already includes the input's own offset.
    knows_offsets = "graph_input_storage_offsets" in GraphLowering.__init__.__code__.co_names
    if knows_offsets or torch.__version__ >= "2.13":
        return
    as_strided = torch.ops.aten.as_strided.default
    lower = lowerings[as_strided]

    def from_the_input(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
        node = V.graph.current_node
        if storage_offset is not None and node.target is as_strided:
            source: Any = node.args[0]
            if source.op == "placeholder":
                storage_offset -= expression(source.meta["val"].storage_offset())
        return lower(x, size, stride, storage_offset)

    lowerings[as_strided] = from_the_input


def without_recompile_limit() -> AbstractContextManager[None]:
    """While entered, `torch.compile` makes any number of variants of a function."""
    from torch._dynamo import config

    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    patch: AbstractContextManager[None] = config.patch(limits)
    return patch


def graph_break(message: str) -> None:
    """Only while compiling. With `fullgraph=True`, the compiler's error shows the message."""
    torch._dynamo.graph_break(msg=message)


def private_stream(device: torch.device) -> torch.cuda.Stream:
    """A new stream, never destroyed. `torch.cuda.Stream()` hands out the same 32 in turn."""
    if torch.version.hip:
        return torch.cuda.Stream(device)
    handle, non_blocking = ctypes.c_void_p(), 1
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # makes the device's context current on this thread
        error = ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), non_blocking)
    if error:
        raise RuntimeError(f"can't create a stream on {device}: the driver gave error {error}")
    return torch.cuda.ExternalStream(handle.value, device)


def end_aborted_capture(device: torch.device, pool: tuple[int, int]) -> None:
    """Do what `capture_end` skips when it raises, so that the pool's memory can be freed."""
    try:
        torch._C._cuda_endAllocateToPool(device.index, pool)
    except RuntimeError:  # later releases have done this already
        return
    torch._C._cuda_releasePool(device.index, pool)


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts in which a module keeps its own parameters and buffers."""
    return module._parameters, module._buffers


def forward_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The dicts in which a module keeps the hooks that run before and after its `forward`."""
    return module._forward_pre_hooks, module._forward_hooks


def driver_addresses() -> dict[str, int] | None:
    """The current context and the functions of `Driver` in `link.h`. ROCm goes through torch."""
    if torch.version.hip:
        return None
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    cuda.cuCtxGetCurrent(ctypes.byref(context))
    names = ["cuGraphLaunch", "cuMemcpyDtoHAsync_v2", "cuEventRecord"]
    names += ["cuStreamGetCaptureInfo_v2", "cuCtxGetCurrent"]
    found = {name: ctypes.cast(getattr(cuda, name), ctypes.c_void_p) for name in names}
    return {name: address.value or 0 for name, address in {**found, "context": context}.items()}


# How often a tensor has been written in place, as autograd counts it; and a way to count a write.
version_of: Callable[[torch.Tensor], int] = vars(torch._C.TensorBase)["_version"].__get__
bump_versions: Callable[[Iterable[torch.Tensor]], None] = torch._C._increment_version


def share_version_counter(view: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
    """A tensor over `view`'s borrowed memory whose writes count as `counter`'s.

    It is no inference tensor, whatever the caller's mode, and no mode sees it being made.
    """
    if view.is_inference():
        with torch.inference_mode(False):
            return share_version_counter(from_dlpack(torch._C._to_dlpack(view)), counter)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        shared = counter.detach()
        shared.data = view
    return shared


def keep_gpu_busy(cycles: int) -> None:
    """Enqueue a kernel that spins. `no_sync`'s tests depend on it."""
    torch.cuda._sleep(cycles)


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """The module's own table, which unlike `named_children` has repeats and empty places."""
    return module._modules


def rewire(module: torch.nn.Module, children: dict[str, torch.nn.Module | None]) -> None:
    """Give a shallow copy other children, without a hook firing, and undo its `compile()`."""
    vars(module).update(_modules=children, _compiled_call_impl=None)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` wrapped, or else this one."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def is_compiled(function: Any) -> bool:
    """`functools.wraps` passes the attribute on to outer wrappers, but not the globals."""
    is_torchs = function.__globals__.get("__package__") == "torch._dynamo"
    return is_torchs and hasattr(function, "get_compiler_config")
