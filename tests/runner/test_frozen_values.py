"""What a graph would freeze, or write over: carried objects and the results of plans."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attn_inputs import BatchConfig, GraphRunner, InputsBuilder


def make_builder(device):
    return InputsBuilder(BatchConfig(4, 16, 64, device=device))


def test_each_replay_draws_new_random_numbers(graph_device):
    builder = make_builder(graph_device)
    runner = GraphRunner(builder, lambda _: torch.rand(4, device=graph_device), [4])
    drawn = {tuple(runner.run(builder.decode([0] * 4)).tolist()) for _ in range(5)}
    assert len(drawn) == 5


@pytest.mark.gpu
def test_any_other_graph_is_soon_replayed_without_torch_on_any_stream_or_thread(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    builder = make_builder("cuda")
    runner = GraphRunner(builder, lambda inputs: inputs.kv_lengths_device * 2, [1])
    runner.capture()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))

    def step(prefix):
        return runner.run(builder.decode([prefix])).item()

    assert ([step(1), step(2)], len(replays)) == ([4, 6], 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a replay on any other stream would run before its upload
        assert (step(3), len(replays)) == (8, 1)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(step, 4).result() == 10


def test_a_carried_object_that_the_capture_read_must_not_change(graph_device):
    builder, table = make_builder(graph_device), torch.ones(1, device=graph_device)

    def forward(inputs):
        return inputs.headwise_config["table"] * inputs.headwise_config["gain"]

    def run(config):
        inputs = builder.decode([3])
        inputs.headwise_config, inputs.cache_store_writer = config, object()  # which isn't read
        return runner.run(inputs).item()

    runner, first = GraphRunner(builder, forward, [1]), {"gain": 2, "table": table}
    assert run(first) == 2
    table += 1
    assert run({"gain": 2, "table": table[:]}) == 4
    first["gain"] = 3
    for changed in first, {"gain": 2, "table": table.clone()}, None:
        with pytest.raises(ValueError, match=r"inputs\.headwise_config.*inputs\.planned"):
            run(changed)
    assert runner.run(builder.decode([])).tolist() == []


def test_a_plan_reads_each_steps_carried_object(device):
    def gain(inputs):
        return torch.tensor([inputs.headwise_config], device="cpu").to(device, non_blocking=True)

    builder = make_builder(device)
    runner = GraphRunner(builder, lambda inputs: inputs.planned("gain", gain) + 0, [1])
    for value in 1.0, 2.0:
        inputs = builder.decode([3])
        inputs.headwise_config = value
        assert runner.run(inputs).item() == value


def test_a_plan_may_pick_between_the_callers_tensors(device):
    builder = make_builder(device)
    short, long = (torch.full((1,), x, device=device) for x in (1.0, 2.0))

    def pick(inputs):
        return {"table": long if inputs.kv_lengths.max() > 32 else short}

    runner = GraphRunner(builder, lambda inputs: inputs.planned("rope", pick)["table"] + 0, [1])
    assert [runner.run(builder.decode([n])).item() for n in (3, 40, 3)] == [1, 2, 1]
    assert (short.item(), long.item()) == (1, 2)


def test_a_device_plan_is_part_of_the_graph(graph_device):
    builder, calls = make_builder(graph_device), []

    def doubled(inputs):
        calls.append(None)
        return inputs.kv_lengths_device * 2

    def forward(inputs):
        return sum(inputs.planned("doubled", doubled, on_device=True) for _ in "layers")

    runner = GraphRunner(builder, forward, [2])
    assert [runner.run(builder.decode([n])).item() for n in (1, 4, 9)] == [24, 60, 120]
    assert len(calls) == 2  # the warm-up and the capture


def test_a_steps_own_inputs_can_not_plan_in_a_capture(graph_device):
    inputs = make_builder(graph_device).decode([3])
    inputs.planned("key", id)
    with (
        pytest.raises(RuntimeError, match="StaticInputs view"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        inputs.planned("key", id)
