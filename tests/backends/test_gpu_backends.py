"""Failures that engines have shipped, and sizes that overflow, for each GPU backend."""

from dataclasses import replace

import pytest
import torch

from attn_inputs import Attention, BatchConfig, CacheGroup, GraphRunner, InputsBuilder
from attn_inputs.backends import UnsupportedError
from attn_inputs.testing import CASES, Batch, Case, check_case, dense_attention, no_sync

pytestmark = pytest.mark.gpu
PAGE = 16


@pytest.fixture(params=["triton", "flashinfer", "varlen"])
def backend(request):
    if request.param == "flashinfer":
        pytest.importorskip("flashinfer")
    torch.manual_seed(0)
    return request.param


def random(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def assert_near(output, expected):
    torch.testing.assert_close(output.cpu().double(), expected, atol=3e-3, rtol=3e-3)


class OneRequest:
    """A request whose token t always has query, key and value t, decoded through a graph."""

    def __init__(self, backend, length, window=None, blocks=None):
        blocks = blocks or length // PAGE
        group = CacheGroup(block_size=PAGE, num_blocks=blocks + 1, window=window)
        config = BatchConfig(max_batch_size=4, max_tokens=4, max_seq_len=length, groups=[group])
        self.builder = InputsBuilder(config)
        self.q, self.k, self.v = (random(length, heads, 64) for heads in (4, 2, 2))
        self.cache = tuple(random(blocks + 1, PAGE, 2, 64).fill_(torch.nan) for _ in range(2))
        self.expected = dense_attention(self.q, self.k, self.v, [length], window=window)
        attention = Attention(4, 2, 64, window=window, backend=backend)
        self.eager = lambda inputs, q, k, v: attention(q, k, v, inputs, self.cache)
        self.replayed = GraphRunner(self.builder, self.eager, [4]).run

    def decode(self, run, position):
        token = slice(position, position + 1)
        inputs = self.builder.decode([position], [0])
        return run(inputs, q=self.q[token], k=self.k[token], v=self.v[token])


@pytest.mark.parametrize("mode", ["eager", "replayed"])
def test_queued_steps_each_see_their_own_plan_up_to_max_seq_len(backend, mode):
    """The graph is captured on one key, and the GPU is held back again and again."""
    request = OneRequest(backend, 2048)
    request.builder.blocks.assign(0, range(1, 129))
    outputs = []
    for position in range(2048):
        if position % 500 == 1:
            torch.cuda._sleep(100_000_000)  # about 50 ms
        outputs.append(request.decode(getattr(request, mode), position))
    assert_near(torch.cat(outputs), request.expected)


def test_a_window_follows_blocks_that_are_evicted_poisoned_and_reused(backend):
    window, blocks = 20, 3
    request = OneRequest(backend, 160, window, blocks)
    outputs = []
    for position in range(160):
        first, last = max(position - window + 1, 0) // PAGE, position // PAGE
        held = [index % blocks + 1 for index in range(first, last + 1)]
        request.builder.blocks.assign(0, [0] * first + held)
        for block in set(range(1, blocks + 1)) - set(held):
            for pages in request.cache:
                pages[block] = torch.nan
        outputs.append(request.decode(request.replayed, position))
    assert_near(torch.cat(outputs), request.expected)


@pytest.mark.parametrize("mode", ["eager", "replayed"])
def test_planning_never_waits_for_the_gpu(backend, mode):
    request = OneRequest(backend, 32)
    request.builder.blocks.assign(0, [1, 2])
    run = getattr(request, mode)
    outputs = [request.decode(run, 0)]
    torch.cuda.synchronize()
    with no_sync():
        outputs += [request.decode(run, position) for position in (1, 2)]
    assert_near(torch.cat(outputs), request.expected[:3])


def test_reaches_blocks_past_2_to_the_31_elements(backend):
    blocks = 2**31 // (PAGE * 2 * 2 * 64) + 8
    config = BatchConfig(
        max_batch_size=1,
        max_tokens=40,
        max_seq_len=48,
        groups=[CacheGroup(block_size=PAGE, num_blocks=blocks)],
    )
    cache = torch.empty(blocks, 2, PAGE, 2, 64, dtype=torch.float16, device="cuda").unbind(1)
    q, k, v = (random(40, heads, 64) for heads in (4, 2, 2))
    inputs = InputsBuilder(config).prefill([40], block_ids=[[blocks - 1, 1, blocks - 3]])
    output = Attention(4, 2, 64, backend=backend)(q, k, v, inputs, cache)
    assert_near(output, dense_attention(q, k, v, [40]))
    assert torch.equal(cache[1][-1], v[:PAGE])


@pytest.mark.parametrize("cached", [True, False])
def test_takes_unaligned_and_spaced_out_tensors(backend, cached):
    group = CacheGroup(block_size=PAGE, num_blocks=4)
    config = BatchConfig(max_batch_size=2, max_tokens=23, max_seq_len=32, groups=[group])
    q, k, v = random(23, 4, 65)[..., 1:], random(23, 2, 128)[..., ::2], random(23, 2, 64)
    cache = (random(4, PAGE, 2, 67)[..., 3:], random(4, 64, 2, PAGE).transpose(1, 3))
    inputs = InputsBuilder(config).prefill([20, 3], block_ids=[[3, 1], [2]])
    output = Attention(4, 2, 64, backend=backend)(q, k, v, inputs, cache if cached else None)
    assert_near(output, dense_attention(q, k, v, [20, 3]))


def test_a_hand_filled_container_is_planned_on_every_call(backend):
    request = OneRequest(backend, 32)
    request.builder.blocks.assign(0, [1, 2])
    for position in range(20):
        request.decode(request.eager, position)
    inputs = request.builder.decode([20], [0]).clone()
    request.eager(inputs, request.q[20:21], request.k[20:21], request.v[20:21])
    for lengths in (inputs.kv_lengths, inputs.kv_lengths_device):
        lengths.fill_(6)
    output = request.eager(inputs, request.q[5:6], request.k[20:21], request.v[20:21])
    assert_near(output, request.expected[5:6])


LONG_PROMPTS = (Batch("prefill", [300, 0, 150], [0, 9, 333]), Batch("prefill", [70], [0]))
MANY_ROWS = tuple(Batch("decode", [1] * n, [r * 13 % 90 for r in range(n)]) for n in (200, 7))
MORE_CASES = {
    "long prompts": Case(steps=LONG_PROMPTS, queued=True),
    "long prompts, replayed": Case(steps=LONG_PROMPTS, replayed=True),
    "long prompts, window": Case(steps=LONG_PROMPTS, window=200),
    "long prompts, encoder": Case(steps=LONG_PROMPTS, cached=False, causal=False),
    "long prompts, sinks and LSE": Case(steps=LONG_PROMPTS, sinks=True, lse=True, replayed=True),
    "long prompts, fp8 cache": Case(steps=LONG_PROMPTS, cache_format="fp8_cache", replayed=True),
    "a bucket too large to split": Case(
        steps=(*LONG_PROMPTS, Batch("prefill", [1], [900])),
        num_heads=80,
        window=500,
        lse=True,
        replayed=True,
    ),
    "many rows, LSE": Case(steps=MANY_ROWS, lse=True, replayed=True),
    "many rows": Case(steps=MANY_ROWS),
    "many rows, replayed": Case(steps=MANY_ROWS, replayed=True),
    "long rows, window": replace(CASES["long rows, replayed"], window=500),
    "MLA window, replayed": replace(CASES["MLA window"], replayed=True),
    "MLA cacheless, long": replace(CASES["MLA cacheless"], steps=LONG_PROMPTS, window=None),
}


@pytest.mark.parametrize("name", MORE_CASES)
def test_larger_steps_equal_the_dense_reference(backend, name):
    check_case(backend, MORE_CASES[name])


@pytest.mark.parametrize("page_size", [1, 256])
def test_other_page_sizes(backend, page_size):
    check_case(backend, CASES["long rows, replayed"], page_size=page_size)


@pytest.mark.parametrize("name", ["mixed, replayed", "window 17"])
def test_bfloat16(backend, name):
    check_case(backend, CASES[name], dtype=torch.bfloat16)


def test_capturing_hand_filled_inputs_is_right_or_refused(backend):
    request = OneRequest(backend, 32)
    request.builder.blocks.assign(0, [1, 2])
    inputs = request.builder.decode([0], [0]).clone()
    token = (request.q[:1], request.k[:1], request.v[:1])
    request.eager(inputs, *token)
    graph = torch.cuda.CUDAGraph()
    if backend != "triton":
        with pytest.raises(UnsupportedError, match="StaticInputs"), torch.cuda.graph(graph):
            request.eager(inputs, *token)
        return
    with torch.cuda.graph(graph):
        output = request.eager(inputs, *token)
    inputs.kv_lengths_device.fill_(2)
    inputs.slot_mapping_device.add_(1)
    for tensor, source in zip(token, (request.q, request.k, request.v), strict=True):
        tensor.copy_(source[1:2])
    graph.replay()
    assert_near(output, request.expected[1:2])


@pytest.mark.parametrize("tokens", [1, 2])
def test_more_rows_than_a_grids_second_axis_has(backend, tokens):
    rows = 70_000
    q, k, v = (random(rows * tokens, heads, 64) for heads in (2, 1, 1))
    builder = InputsBuilder(BatchConfig(rows, rows * tokens, tokens))
    inputs = builder.decode([0] * rows) if tokens == 1 else builder.prefill([tokens] * rows)
    output = Attention(2, 1, 64, backend=backend)(q, k, v, inputs)
    for row in 0, 65_534, 65_535, 65_536, rows - 1:
        span = slice(row * tokens, (row + 1) * tokens)
        assert_near(output[span], dense_attention(q[span], k[span], v[span], [tokens]))
