"""The private calls. `compiled_checks.py` has `load_binary`, and the tests of compiled caches in
`tests/attention` and `tests/ops` have `mend_inductor_views`; `test_compiled_speculation.py` has
`graph_break`, and `test_packed_model.py`
`without_recompile_limit`."""

import ctypes
import functools
import subprocess
import sys
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from attn_inputs.kernels import compat


def test_imports_without_triton():
    code = "import sys; sys.modules['triton'] = None; import attn_inputs.kernels.compat"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_layout_guard_passes_only_like_tensors_and_keeps_none():
    x, y = torch.empty(2, 3, 4)
    alive, guard = weakref.ref(y), compat.layout_guard(x, y)
    assert guard(y, x)
    for other in y[:2], y.half(), y.to("meta"), torch.empty(3, 5)[:, :4], None:
        assert not guard(x, other)
    del y
    assert alive() is None


def test_dispatch_modes_are_counted():
    assert compat.dispatch_modes() == 0
    with FlopCounterMode(display=False):
        assert compat.dispatch_modes() == 1


@pytest.mark.gpu
def test_the_current_device_and_stream_are_torchs():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert compat.current_device() == torch.cuda.current_device()
        assert compat.raw_stream(stream.device_index) == stream.cuda_stream


def test_a_registered_pytree_comes_apart():
    children, rebuild = compat.pytree_node(deque([1, 2], maxlen=5))
    assert (children, rebuild([3]), rebuild([3]).maxlen) == ([1, 2], deque([3]), 5)
    assert compat.pytree_node(object()) is None


class Names(compat.OperationHook):
    def __init__(self):
        super().__init__()
        self.seen = []

    def operation(self, operator, args, kwargs):
        self.seen.append((operator.name(), compat.written_arguments(operator, args, kwargs)))
        return operator(*args, **kwargs)


def test_the_hook_takes_a_parameter_for_a_plain_tensor():
    weight = torch.nn.Parameter(torch.ones(1))
    with Names() as hook:
        assert weight.data.data_ptr() == weight.data_ptr()
    assert hook.seen == [("aten::detach", [])]


def test_the_hook_sees_inside_python_operators_and_what_they_write(device):
    @torch.library.custom_op(f"attn_inputs_tests::negate_{device}", mutates_args=["out"])
    def negate(x: torch.Tensor, out: torch.Tensor) -> None:
        torch.neg(x, out=out)

    x, out = torch.ones(1, device=device), torch.zeros(1, device=device)
    with Names() as hook:
        negate(x, out)
    [(name, [written])] = hook.seen
    assert (name, written is out, out.item()) == ("aten::neg.out", True, -1)


def test_a_method_is_hooked_for_this_thread_and_for_a_while():
    x = torch.ones(1)
    with compat.hook_method(torch.Tensor, "tolist", lambda method, x: method(x) * 2):
        assert x.tolist() == [1, 1]
        with ThreadPoolExecutor(1) as other:
            assert other.submit(x.tolist).result() == [1]
    assert x.tolist() == [1]


def test_inductors_code_runs_under_the_hooks_and_shows_its_arguments():
    x, seen = torch.ones(1, 1), []
    square = torch.compile(lambda x: x @ x, fullgraph=True)

    def note(run, code, arguments):
        seen.extend(arguments)
        return run(code, arguments)

    with Names(), compat.hook_inductor(note):
        assert square(x).item() == 1
    assert [tensor is x for tensor in seen] == [True]


def test_a_modules_tables_hold_its_tensors():
    norm = torch.nn.BatchNorm1d(1)
    parameters, buffers = compat.tensor_tables(norm)
    norm.weight = torch.nn.Parameter(torch.zeros(1))
    assert (parameters, buffers) == (dict(norm.named_parameters()), dict(norm.named_buffers()))


def test_a_modules_tables_hold_its_hooks():
    relu = torch.nn.ReLU()
    before, after = compat.forward_hooks(relu)
    relu.register_forward_pre_hook(min)
    relu.register_forward_hook(max)
    assert ([*before.values()], [*after.values()]) == ([min], [max])


@pytest.mark.gpu
def test_a_private_stream_is_none_of_torchs():
    stream = compat.private_stream(torch.device("cuda", 0))
    assert stream.cuda_stream not in {torch.cuda.Stream().cuda_stream for _ in range(64)}
    with torch.cuda.stream(stream):
        assert torch.ones(2, device="cuda").sum().item() == 2


def test_autocast_is_seen_on_each_device(device):
    assert not compat.any_autocast()
    with torch.autocast(device):
        assert compat.any_autocast()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_share_a_version_counter_and_no_storage(device, mode):
    counter, memory = torch.empty(0), torch.zeros(4, dtype=torch.int32, device=device)
    with mode():
        one, other = (
            compat.share_version_counter(torch.from_dlpack(x), counter) for x in memory.split(2)
        )
        other += 1
    assert (memory.tolist(), one.is_inference()) == ([0, 0, 1, 1], False)
    assert one.untyped_storage().nbytes() == 8
    compat.bump_versions([counter])
    assert compat.version_of(counter) == one._version == 2


@pytest.mark.gpu
def test_the_driver_launches_a_graph():
    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += 1
    driver, executable = compat.driver_addresses(), graph.raw_cuda_graph_exec()
    launch, context = driver["cuGraphLaunch"], driver["context"]
    call = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(launch)
    assert (call(executable, torch.cuda.current_stream().cuda_stream), total.item()) == (0, 1)
    assert context


def test_a_copy_of_a_compiled_module_can_be_given_other_children():
    relu = torch.nn.ReLU()
    source = torch.nn.Sequential(relu, relu)
    assert compat.children_of(source) == {"0": relu, "1": relu}
    assert compat.uncompiled(torch.compile(source)) is compat.uncompiled(source) is source

    source.compile(backend="eager")
    twin = object.__new__(type(source))
    vars(twin).update(vars(source))
    compat.rewire(twin, {"0": torch.nn.Identity()})
    assert (twin(torch.tensor(-1.0)), source(torch.tensor(-1.0))) == (-1, 0)


def test_only_the_compiler_s_own_wrapper_counts_as_compiled():
    compiled = torch.compile(plain := lambda x: x)
    outer = functools.wraps(compiled)(lambda x: compiled(x))
    assert [compat.is_compiled(f) for f in (plain, compiled, outer)] == [False, True, False]
