"""The porting guide's engine gives the same tokens at every stage, and is quoted truly."""

import re
import runpy
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from random import Random

import pytest
import torch

from attn_inputs import InputsBuilder
from attn_inputs.testing import dense_attention, emulated_graphs
from examples.porting import after, ahead, before, model, parallel, scheduler
from tests.distributed.ranks import run_ranks
from tests.support.graphs import graph_device  # noqa: F401

ROOT = Path(__file__).parent.parent
RNG = Random(3)
PROMPTS = [RNG.choices(range(1, 50), k=length) for length in (3, 17, 1, 8, 31, 4, 12, 2, 20)]
FEW_BLOCKS = 13  # so that requests are preempted


@cache
def expected():
    """With no cache and no batch: each token from the whole text so far."""
    whole = model.Model("cpu")

    def answer(tokens):
        logits = whole(
            torch.tensor(tokens),
            torch.arange(len(tokens)),
            lambda q, k, v, cache: dense_attention(q, k, v, [len(q)]).float(),
        )
        best = logits[-1].topk(2)
        assert best.values[0] - best.values[1] > 1e-4  # so that rounding decides nothing
        tokens = [*tokens, int(best.indices[0])]
        is_done = tokens[-1] == scheduler.STOP_TOKEN or len(tokens) == model.MAX_SEQ_LEN
        return tokens if is_done else answer(tokens)

    answers = [answer(prompt) for prompt in PROMPTS]
    assert {tokens[-1] == scheduler.STOP_TOKEN for tokens in answers} == {True, False}
    return answers


def no_peak(device, work):
    work()
    return 0


@pytest.fixture
def tight_budget(monkeypatch):
    """The test fails unless some request has to start over."""
    monkeypatch.setattr(model, "peak_bytes", no_peak)
    preempted, free = [], scheduler.BlockPool.free
    monkeypatch.setattr(
        scheduler.BlockPool, "free", lambda *both: (preempted.append(not both[1].done), free(*both))
    )
    yield FEW_BLOCKS * model.Model("cpu").block_bytes
    assert any(preempted)


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_before(graph_device, tight_budget, eager):  # noqa: F811
    engine = before.Engine(model.Model(graph_device), tight_budget, eager)
    assert engine.generate(PROMPTS) == expected()


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
@pytest.mark.parametrize("stage", [after, ahead], ids=["after", "ahead"])
def test_after(graph_device, tight_budget, stage, eager):  # noqa: F811
    builder = InputsBuilder(after.make_config(graph_device))
    engine = stage.Engine(model.Model(graph_device), builder, tight_budget, eager)
    assert builder.config.groups[0].num_blocks == FEW_BLOCKS
    captures = engine.runner.stats.captures
    assert engine.generate(PROMPTS) == expected()
    assert engine.runner.stats.captures == captures == (0 if eager else 3)
    assert (engine.runner.stats.hits == 0) == eager
    assert sorted(engine.pool.free_ids) == list(range(1, FEW_BLOCKS))


def split_over_ranks(rank, device, answers):
    """The ranks' budgets differ. gloo's collectives can't be captured on a GPU."""
    model.peak_bytes, on_gpu = no_peak, device == "cuda"
    ranks = torch.distributed.get_world_size()
    budget = (FEW_BLOCKS + 5 * (ranks - 1 - rank)) * model.Model("cpu", rank, ranks).block_bytes
    with nullcontext() if on_gpu else emulated_graphs():
        found = parallel.generate(PROMPTS, device, budget, eager=on_gpu and ranks > 1)
    assert found == (None if rank else answers)


@pytest.mark.parametrize(
    ("device_name", "ranks", "backend"),
    [
        ("cpu", 2, "gloo"),
        pytest.param("cuda", 2, "gloo", marks=pytest.mark.gpu),
        pytest.param("cuda", 1, "nccl", marks=pytest.mark.gpu),
    ],
)
def test_tensor_parallel(device_name, ranks, backend):
    run_ranks(split_over_ranks, ranks, device_name, expected(), backend=backend)


def test_the_command(capsys):
    runpy.run_module("examples.porting")
    assert capsys.readouterr().out.count("the same tokens") == 2


def test_the_guide_quotes_the_files():
    """A snippet is the lines of the file that its first line names, but for indents and gaps."""

    def unindented(text):
        return "".join(f"\n{line.strip()}" for line in text.splitlines() if line) + "\n"

    guide = (ROOT / "docs/porting.md").read_text("utf-8")
    snippets = re.findall(r"^```py\n# (\w+\.py)\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)
    assert len(snippets) == guide.count("```py") > 0
    for name, snippet in snippets:
        source = (ROOT / "examples/porting" / name).read_text("utf-8")
        assert unindented(snippet) in unindented(source)
