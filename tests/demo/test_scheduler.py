import pytest
import torch

from attn_inputs import InputsBuilder
from attn_inputs.demo.engine import greedy_scheduler
from attn_inputs.demo.scheduler import Request, Scheduler
from attn_inputs.integrations.transformers import PackedModel
from examples.static_runner import DecodeRunner
from tests.integrations.families import tiny_model

PROMPTS = [list(range(10 + length, 10 + 2 * length)) for length in (9, 1, 30, 4, 17, 2, 12)]
STOP = range(4, 14)


def make_packed(model):
    """Too few tokens for the longest prompt, and too few blocks for three long requests."""
    return PackedModel(
        model, max_batch_size=3, max_tokens=16, max_seq_len=48, block_size=4, num_blocks=15
    )


def static_scheduler(packed, stop_tokens):
    return Scheduler(InputsBuilder(packed.config), DecodeRunner(packed, [1, 2]), stop_tokens)


@pytest.mark.parametrize("make_scheduler", [greedy_scheduler, static_scheduler])
def test_answers_equal_generates_as_requests_join_and_leave(device, make_scheduler):
    model = tiny_model("qwen3").to(device)
    answers = make_scheduler(make_packed(model), STOP).generate(PROMPTS, 10)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        ids = torch.tensor([prompt], device=device)
        own = model.generate(ids, max_new_tokens=10, do_sample=False, eos_token_id=list(STOP))
        assert answer == own[0, len(prompt) :].tolist()
    assert len({len(answer) for answer in answers}) > 2


def test_a_run_that_is_abandoned_gives_its_blocks_back():
    scheduler = greedy_scheduler(make_packed(tiny_model("llama")))
    expected = scheduler.generate(PROMPTS, 3)
    steps = scheduler.run([Request(prompt, 10) for prompt in PROMPTS])
    next(steps)
    steps.close()
    assert scheduler.generate(PROMPTS, 3) == expected


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "request 1 needs a prompt"),
        ([5] * 45, "request 1 needs 49 tokens of cache, but 48 fit"),
    ],
)
def test_a_request_that_can_never_run_is_refused(prompt, message):
    with pytest.raises(ValueError, match=message):
        greedy_scheduler(make_packed(tiny_model("llama"))).generate([[5], prompt], 5)
