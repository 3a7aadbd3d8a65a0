from functools import cache

import pytest
import torch

from attn_inputs import InputsBuilder
from attn_inputs.demo.engine import Engine
from attn_inputs.demo.forward import EXTRAS, Decoder
from attn_inputs.demo.models import blurred
from attn_inputs.demo.scheduler import Request, Scheduler
from attn_inputs.integrations.transformers import PackedModel
from attn_inputs.testing import no_sync
from examples.static_runner import DecodeRunner
from tests.integrations.families import tiny_model
from tests.support.graphs import graph_device  # noqa: F401

# The third and its answer of 10 fill max_seq_len.
PROMPTS = [list(range(10 + length, 10 + 2 * length)) for length in (9, 1, 31, 4, 17, 2, 12)]
STOP = range(4, 14)
# Too few tokens for the longest prompt, and too few blocks for three long requests.
LIMITS = {"max_batch_size": 3, "max_tokens": 16, "max_seq_len": 40, "block_size": 4}
LIMITS["num_blocks"] = 17


def target(device="cpu"):
    """It has a layer with a window, and one without."""
    return tiny_model("qwen3").to(device)


def contrary(model):
    """Its likeliest token is the model's least likely."""
    draft = blurred(model, 0)
    draft.lm_head.weight.data.neg_()
    return draft


@cache
def generated(stop):
    answers = []
    for prompt in PROMPTS:
        own = target().generate(
            torch.tensor([prompt]), max_new_tokens=10, do_sample=False, eos_token_id=list(stop)
        )
        answers.append(own[0, len(prompt) :].tolist())
    return answers


def test_answers_equal_generates_as_requests_join_and_leave(graph_device):  # noqa: F811
    engine = Engine(target(graph_device), stop_tokens=STOP, **LIMITS)
    assert engine.scheduler.generate(PROMPTS, 10) == generated(STOP)
    assert len({len(answer) for answer in generated(STOP)}) > 2
    assert engine.runner.stats.eager == 0


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text", "gemma4_text", "gpt_oss"])
def test_todays_models_answer_as_they_generate(device, family):
    model = tiny_model(family).to(device)
    model.set_experts_implementation("batched_mm")  # which a graph can hold in float32
    engine = Engine(model, **LIMITS)
    for prompt, answer in zip(PROMPTS, engine.scheduler.generate(PROMPTS, 4), strict=True):
        logits = model(torch.tensor([prompt + answer], device=device), use_cache=False).logits
        assert answer == logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()
    assert engine.runner.stats.hits
    assert bool(engine.runner.stats.eager) == (family in ("lfm2", "qwen3_5_text"))


@pytest.mark.parametrize("families", [("lfm2", "llama"), ("llama", "lfm2")])
def test_a_recurrent_model_takes_no_part_in_speculation(families):
    with pytest.raises(ValueError, match=r"lfm2 has recurrent layers, .* speculation"):
        Engine(*map(tiny_model, families), **LIMITS)


def test_a_runner_built_on_static_inputs_gives_the_same(device):
    model = PackedModel(target(device), **LIMITS, extras=EXTRAS)
    builder = InputsBuilder(model.config)
    runner = DecodeRunner(model.config, Decoder(builder, model), [1, 2])
    assert Scheduler(builder, runner, STOP).generate(PROMPTS, 10) == generated(STOP)


def test_speculation_in_recorded_graphs_gives_the_same(graph_device):  # noqa: F811
    model = target(graph_device)
    engine = Engine(model, blurred(model), drafts=2, stop_tokens=STOP, **LIMITS)
    assert engine.scheduler.generate(PROMPTS, 10) == generated(STOP)
    assert 0 < engine.scheduler.totals.accepted < engine.scheduler.totals.drafted
    assert engine.runner.stats.eager == 0


@pytest.mark.parametrize(
    ("make_draft", "least", "most", "steps_ahead"),
    [(lambda x: x, 1, 1, 1), (contrary, 0, 0, 1), (blurred, 0.1, 0.9, 0), (blurred, 0.1, 0.9, 3)],
)
def test_any_draft_gives_the_same_up_to_max_seq_len(device, steps_ahead, make_draft, least, most):
    model = target(device)
    scheduler = Engine(model, make_draft(model), drafts=3, stop_tokens=[3], **LIMITS).scheduler
    scheduler.steps_ahead = steps_ahead
    assert scheduler.generate(PROMPTS, 10) == generated((3,))
    assert len(generated((3,))[2]) == 10
    assert least <= scheduler.totals.accepted / scheduler.totals.drafted <= most


@pytest.mark.parametrize("vocab_size", [50, 200])
def test_a_draft_may_have_other_windows_and_another_vocabulary_size(device, vocab_size):
    draft = tiny_model("mistral", sliding_window=5, vocab_size=vocab_size).to(device)
    engine = Engine(target(device), draft, drafts=2, stop_tokens=STOP, **LIMITS)
    assert [group.window for group in engine.builder.config.groups] == [None, 8, 5]
    assert engine.scheduler.generate(PROMPTS, 10) == generated(STOP)


def test_a_seed_gives_one_answer_whatever_the_batch_and_the_draft(device):
    model = target(device)
    alone = Engine(model, **LIMITS | {"max_batch_size": 1}).scheduler.generate(PROMPTS[:4], 6, 0.8)
    assert all(a != b[:6] for a, b in zip(alone, generated((3,)), strict=False))
    for draft in blurred(model), model:
        scheduler = Engine(model, draft, drafts=2, **LIMITS).scheduler
        assert scheduler.generate(PROMPTS[:4], 6, 0.8) == alone
    assert scheduler.totals.accepted == scheduler.totals.drafted


def test_a_step_is_started_before_the_last_is_read():
    engine, request = Engine(target(), **LIMITS), Request(PROMPTS[0], 4)
    started = [
        (len(request.answer), engine.runner.stats.hits) for _ in engine.scheduler.run([request])
    ]
    assert started == [(1, 2), (2, 3), (3, 4), (4, 4)]


@pytest.mark.gpu
def test_whole_speculative_rounds_never_wait():
    model = target("cuda")
    engine = Engine(model, blurred(model), drafts=2, **LIMITS)
    scheduler = engine.scheduler
    engine.runner.capture()
    scheduler.generate(PROMPTS[:2], 10)
    requests = [Request(prompt, 10) for prompt in PROMPTS[:2]]
    assert all(map(scheduler._join, requests))
    with no_sync():
        flying = [(rows := scheduler._choose(requests), scheduler._start(rows)) for _ in range(4)]
    for step in flying:
        scheduler._read(*step)
    for request, expected in zip(requests, generated((3,)), strict=False):
        assert len(request.answer) >= 4
        assert request.answer == expected[: len(request.answer)]


def test_a_run_that_is_abandoned_gives_its_blocks_back():
    model = target()
    scheduler = Engine(model, blurred(model), drafts=2, **LIMITS).scheduler
    steps = scheduler.run([Request(prompt, 10) for prompt in PROMPTS])
    next(steps), next(steps)
    steps.close()
    assert scheduler.generate(PROMPTS, 2) == [answer[:2] for answer in generated((3,))]


@pytest.mark.parametrize(
    ("prompt", "temperature", "message"),
    [
        ([], 0, "request 1 needs a prompt"),
        ([5, -1], 0, "request 1 has a negative token"),
        ([5], float("nan"), "temperature must be 0 or more, not nan"),
        ([5] * 37, 0, "request 1 needs 41 tokens of cache, but 40 fit"),
    ],
)
def test_a_request_that_can_never_run_is_refused(prompt, temperature, message):
    with pytest.raises(ValueError, match=message):
        Engine(target(), **LIMITS).scheduler.generate([[5], prompt], 5, temperature)
