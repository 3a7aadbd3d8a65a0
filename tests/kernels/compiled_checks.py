"""What can be checked of compiled kernels with no GPU. `test_without_gpu.py` runs this file."""

import gc
import importlib.util
import pkgutil
import weakref
from pathlib import Path
from unittest import mock
from unittest.mock import Mock

import pytest
import torch
import triton
import triton.language as tl

import attn_inputs
from attn_inputs import (
    Attention,
    BatchConfig,
    CacheGroup,
    GraphRunner,
    InputsBuilder,
    MLAAttention,
    ops,
)
from attn_inputs.backends.packing import Packer
from attn_inputs.kernels.launch import Kernel, await_previous_kernel, jit
from attn_inputs.schema.fields import TENSOR_FIELDS
from tests.kernels.fake_gpu import SHARED_BYTES, STREAM, Launcher, fake_gpu, without_machine_code
from tests.support.specs import spec_of

CPU = torch.device("cpu")
capabilities = pytest.mark.parametrize("capability", SHARED_BYTES, ids="sm_{}".format)


def int32s(*shape):
    return torch.zeros(shape, dtype=torch.int32)


class Layer:
    """Two heads to a key head, and room for one prompt that takes the largest tile."""

    def __init__(self, dim=64, dtype=torch.float16, max_tokens=2100, **settings):
        groups = [CacheGroup(block_size=16, num_blocks=200)]
        self.builder = InputsBuilder(BatchConfig(4, max_tokens, 3000, groups, device="cpu"))
        self.attention = Attention(2, 1, dim, backend="triton", **settings)
        self.cache = tuple(torch.empty(200, 16, 1, dim, dtype=dtype) for _ in "kv")

    def tensors(self, tokens):
        return {"x": self.cache[0].new_empty(tokens, 2, self.cache[0].shape[-1])}

    def forward(self, inputs, x):
        return self.attention(x, x[:, :1], x[:, 1:], inputs, self.cache)

    def prefill(self, new, cached=0):
        return self.builder.prefill([new], [cached], block_ids=[range(1, 188)])


def attention():
    layer = Layer(window=500, softcap=30.0)
    for _ in range(2):
        layer.forward(layer.prefill(3, 2000), **layer.tensors(3))


def fp8_cache(layer=None, tokens=3):
    layer = layer or Layer(dtype=torch.bfloat16)
    x, options = layer.tensors(tokens)["x"], {"sinks": torch.ones(2), "return_lse": True}
    cache = tuple(pages.to(torch.float8_e4m3fn) for pages in layer.cache)
    inputs = layer.prefill(tokens, 800)
    layer.attention(x, x[:, :1], x[:, 1:], inputs, cache, kv_scales=torch.ones(2), **options)


def packing():
    layer = Layer()
    fp8 = (x.to(torch.float8_e4m3fn) for x in layer.cache)
    Packer(spec_of(2, 1, 64), 64, 64)(*fp8, layer.prefill(3), torch.ones(2))
    Packer(spec_of(2, 1, 64), 64, 64)(*layer.cache, layer.prefill(3))


def mla_cache():
    nope, pe = torch.zeros(3, 576, dtype=torch.bfloat16).split([512, 64], dim=1)
    cache = torch.zeros(2, 4, 656, dtype=torch.uint8).view(torch.float8_e4m3fn)
    for _ in range(2):
        ops.write_mla_cache(nope, pe, cache, torch.arange(3))
        ops.read_mla_cache(cache, torch.arange(3))


def moe(tokens=300):
    ids, outputs = int32s(tokens, 2), (int32s(2 * tokens + 4000), int32s(tokens + 1000), int32s(1))
    for _ in range(2):
        ops.topk_softmax(torch.zeros(tokens, 2), ids, ids.clone(), torch.zeros(tokens, 8))
        ops.moe_align_block_size(ids, 300, 4, *outputs)


def merge():
    for _ in range(2):
        ops.merge_attention(torch.zeros(2, 3, 2, 8).half(), torch.zeros(2, 3, 2))


def upload():
    from attn_inputs.step.kernels import Upload, resolve
    from attn_inputs.step.shapes import RingShape
    from attn_inputs.step.transport import Resolution

    words = torch.zeros(4096, dtype=torch.int64)
    dtypes = {field.name: getattr(torch, field.dtype) for field in TENSOR_FIELDS}
    fields = {name: words.view(dtypes[name]) for name in resolve.arg_names if name in dtypes}
    for faults in None, int32s(1, 8):
        resolution = Resolution(fields, words, faults, words, 1, 64, 1, 32)
        Upload(words, words, RingShape(2, 4, 2, 0, 1, 8), resolution)(words, True)


def speculation():
    from attn_inputs.container import advance, device_formulas

    inputs = InputsBuilder(BatchConfig(2, 2, 8, device="cpu")).decode([1, 2], [0, 1])
    with mock.patch.object(advance, "formulas_for", return_value=device_formulas):
        for _ in range(2):
            inputs.reject(torch.zeros(2, dtype=torch.int64))
            inputs.next_decode()


# Between them, these launch every kernel of the library.
CASES = (attention, fp8_cache, packing, mla_cache, moe, merge, upload, speculation)


def kernels_of_the_library():
    """The Triton functions that no other one calls."""
    functions = set()
    for found in pkgutil.walk_packages(attn_inputs.__path__, "attn_inputs."):
        source = Path(importlib.util.find_spec(found.name).origin)
        if source.suffix == ".py" and b"jit" in source.read_bytes():  # some are slow to import
            values = vars(importlib.import_module(found.name)).values()
            functions |= {value for value in values if isinstance(value, triton.JITFunction)}
    called = {id(f.fn.__globals__.get(name)) for f in functions for name in f.fn.__code__.co_names}
    return {f for f in functions if id(f) not in called and f.module.startswith("attn_inputs.")}


@capabilities
def test_every_kernel_compiles(capability):
    with fake_gpu(capability) as gpu:
        for case in CASES:
            case()
    assert set(gpu.loaded) == kernels_of_the_library()
    assert any(launch.is_direct for launch in gpu.launches)


@capabilities
def test_every_tile_fits_shared_memory(capability):
    """At the largest head size that each row of the tiling table serves."""
    shapes = [(64, torch.float16), (128, torch.float16), (256, torch.float16), (256, torch.float32)]
    with fake_gpu(capability) as gpu, without_machine_code():
        for dim, dtype in shapes:
            layer = Layer(dim, dtype)
            for tokens in 1, 20, 60, 2100:
                layer.forward(layer.prefill(tokens), **layer.tensors(tokens))
    assert sum(launch.name == "attend" for launch in gpu.launches) == 16


@pytest.mark.parametrize("capability", [90, 100, 120])  # sm_80 is sm_120 with more memory
def test_every_tile_of_the_widest_heads_and_the_other_caches_fits(capability):
    mla = MLAAttention(16, scale=0.1, backend="triton")
    with fake_gpu(capability) as gpu, without_machine_code():
        for dtype, tokens in (torch.float16, 1), (torch.float16, 60), (torch.float32, 60):
            layer = Layer(512, dtype)
            layer.forward(layer.prefill(tokens), **layer.tensors(tokens))
        for dim, tokens in (128, 1), (128, 60), (256, 60), (512, 1), (512, 60):
            fp8_cache(Layer(dim), tokens)
        for entry, dtype in (576, torch.float16), (656, torch.uint8):
            for tokens in 1, 4:
                q, cache = (
                    torch.empty(tokens, 16, 576).half(),
                    torch.empty(200, 16, entry, dtype=dtype),
                )
                mla(q, None, None, layer.prefill(tokens), cache)
    assert sum(launch.name == "attend" for launch in gpu.launches) == 12


def test_no_step_compiles_after_a_capture():
    with fake_gpu(90) as gpu, without_machine_code():
        layer = Layer()
        runner = GraphRunner(layer.builder, layer.forward, [1, 4])
        runner.capture(**layer.tensors(1))
        moe(tokens=1)
        loaded = len(gpu.loaded)
        for new, cached in (1, 0), (1, 2000), (12, 0), (12, 900), (100, 0), (1000, 7), (2100, 0):
            runner.run(layer.prefill(new, cached), **layer.tensors(new))
            moe(tokens=new)
        assert gpu.loaded[loaded:] == []


@jit(sizes=["count"])
def _fill(out, unused, strides, count, value, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    await_previous_kernel(OVERLAP)
    index = tl.arange(0, BLOCK)
    tl.store(out + index * strides[1], value, index < count)


@pytest.mark.parametrize("past_the_launcher", [True, False])
def test_a_direct_launch_is_the_one_that_triton_makes(past_the_launcher, monkeypatch):
    if not past_the_launcher:  # a kernel with scratch space needs it
        monkeypatch.setattr(Launcher, "global_scratch_size", 16)
        monkeypatch.setattr(
            "triton.runtime._allocation._allocator", Mock(get=lambda: lambda *_: 64)
        )
    out, unused = torch.zeros(2, 8)
    with fake_gpu(90) as gpu:
        launch = Kernel(_fill, CPU, BLOCK=8).bind(3, (7, 2), 4, 0.5)
        for _ in range(2):
            launch(out, unused)
    (binary,) = launch._binaries.values()
    assert (binary.run is binary.owner.run.launch) == past_the_launcher
    tritons, ours = gpu.launches
    assert not tritons.is_direct
    assert ours == tritons._replace(is_direct=True)
    assert ours.head[:4] == (3, 1, 1, STREAM)
    assert ours.arguments == (out.data_ptr(), unused.data_ptr(), (7, 2), 4, 0.5, 8, True)


def test_a_binary_serves_only_the_arguments_that_it_was_compiled_for():
    """The fake driver checks each launch against its binary."""
    out = torch.zeros(8)
    calls = [(out, 16, 4), (out[1:], 16, 4), (out, 1, 4), (out, 3, 4), (out, 16, 2**31)]
    with fake_gpu(90) as gpu, without_machine_code():
        kernel = Kernel(_fill, CPU, BLOCK=8)
        for tensor, stride, count in (*calls, *calls, (out, 16, 1)):
            kernel.bind(1, (0, stride), count, 0.5)(tensor, out)
    assert [launch.is_direct for launch in gpu.launches] == [False] * 5 + [True] * 6


def test_a_launch_keeps_its_binary_when_triton_drops_it():
    """Two threads' first calls both compile, and Triton's cache keeps only one result."""
    out = torch.zeros(8)
    with fake_gpu(90) as gpu:
        launch = Kernel(_fill, CPU, BLOCK=8).bind(1, (0, 1), 4, 0.5)
        launch.compile(out, out)
        binaries = _fill.device_caches[gpu.get_current_device()][0]
        compiled = weakref.ref(binaries.popitem()[1])
        gc.collect()
        assert compiled() is not None
        launch(out, out)
    assert [launch.is_direct for launch in gpu.launches] == [True]


def test_constants_come_last():
    with pytest.raises(TypeError, match="_fill's constants must be its last parameters"):
        Kernel(_fill, CPU, count=8)
