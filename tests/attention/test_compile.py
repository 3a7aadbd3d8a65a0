import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from attn_inputs import Attention, BatchConfig, CacheGroup, GraphRunner, InputsBuilder
from attn_inputs.testing import random_batch


class Model:
    """A full layer and a sliding one, in different cache groups."""

    def __init__(self, device):
        self.layers = [Attention(2, 2, 64), Attention(2, 2, 64, window=5, group=1)]
        dtype = torch.float16 if device == "cuda" else torch.float32
        self.caches = [
            tuple(torch.zeros(64, 16, 2, 64, dtype=dtype, device=device) for _ in range(2))
            for _ in self.layers
        ]

    def forward(self, inputs, x):
        x = x + inputs.position_ids_device[:, None, None].sin().to(x.dtype)
        for attention, cache in zip(self.layers, self.caches, strict=True):
            x = x + attention(x / 4, x.cos(), x.sin(), inputs, cache)
        return x


@pytest.fixture
def builder(device):
    torch.compiler.reset()
    groups = [CacheGroup(block_size=16, num_blocks=64, window=window) for window in (None, 5)]
    return InputsBuilder(
        BatchConfig(max_batch_size=8, max_tokens=64, max_seq_len=100, groups=groups, device=device)
    )


def compare_with_eager(builder, model, run, seeds):
    """Returns how many of the steps had more than one token."""
    eager, steps = Model(model.caches[0][0].device.type), 0
    for mine, theirs in zip(sum(model.caches, ()), sum(eager.caches, ()), strict=True):
        theirs.copy_(mine)
    for seed in seeds:
        inputs = random_batch(builder.config, seed).build(builder)
        if inputs.total_tokens < 2:
            continue
        x = torch.randn(inputs.total_tokens, 2, 64).to(model.caches[0][0])
        tolerance = {"atol": 2e-2, "rtol": 2e-2} if x.is_cuda else {}
        torch.testing.assert_close(run(inputs, x=x), eager.forward(inputs, x), **tolerance)
        torch.testing.assert_close(model.caches, eager.caches, **tolerance)
        steps += 1
    return steps


def test_a_compiled_model_stops_recompiling_after_warm_up(device, builder):
    model, counter = Model(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model.forward, fullgraph=True, backend=counter)
    compare_with_eager(builder, model, compiled, range(4))
    assert 1 <= counter.frame_count <= 2
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compare_with_eager(builder, model, compiled, range(4, 24)) > 10


def test_a_compiled_model_is_captured_by_the_runner(device, builder):
    model = Model(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model.forward, fullgraph=True, dynamic=True, backend=backend)
    runner = GraphRunner(builder, compiled, batch_sizes=[4, 8], token_counts=[32])
    assert compare_with_eager(builder, model, runner.run, range(20)) > 10
