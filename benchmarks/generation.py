"""How long the GPU is idle while the demo's engine generates 64 tokens after a prompt of 128.

Idle is 1 − the same steps' bare replays / wall time, prefill included. Models are compiled and
have random weights, tokens are sampled at temperature 1, and no answer stops early.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from attn_inputs import PyAttentionInputs
from attn_inputs.demo.engine import Engine
from attn_inputs.demo.scheduler import Scheduler
from benchmarks.model_workload import ANSWER, PROMPT, SHAPES, Job, bare_us, in_turns, random_model
from benchmarks.timing import print_table, synchronize, verdict

DRAFTS, RUNS, TARGET = 3, 3, 0.03
HEADER = ["Model", "Requests", "Drafts accepted", "Steps", "Bare replays", "Running ahead", "Idle"]
HEADER += ["≤ 3 %", "Waiting for each step", "Idle when waiting"]


def warm_up(name: str, requests: int, drafts: int) -> Callable[[], list[object]]:
    model, draft = random_model(name), None
    if drafts:
        vocabulary = model.config.vocab_size
        draft = random_model("SmolLM2-135M", vocab_size=vocabulary, num_hidden_layers=4)
    engine = Engine(
        model,
        draft,
        drafts=drafts,
        max_batch_size=requests,
        max_tokens=min(requests * PROMPT, 8192) + requests * (1 + drafts),
        max_seq_len=PROMPT + ANSWER + drafts,
        compile=True,
    )
    prompts = torch.randint(1, model.config.vocab_size, (requests, PROMPT)).tolist()

    def wall_ms(steps_ahead: int) -> float:
        engine.scheduler.steps_ahead = steps_ahead
        synchronize()
        start = time.perf_counter()
        answers = engine.scheduler.generate(prompts, ANSWER, temperature=1.0)
        synchronize()
        spent = time.perf_counter() - start
        if [len(answer) for answer in answers] != [ANSWER] * requests:
            raise RuntimeError("an answer is not finished")
        return spent * 1000

    def bare_ms(steps_ahead: int) -> tuple[int, float]:
        """The same seeds give the same steps."""
        times = []

        def run_step(inputs: PyAttentionInputs) -> torch.Tensor:
            replay = partial(engine.runner.run, inputs)  # which enqueues only the graph
            times.append(bare_us(replay, engine.forward.next_ids, replays=1))
            return replay()

        scheduler = Scheduler(engine.builder, run_step, drafts=drafts)
        scheduler.steps_ahead = steps_ahead
        scheduler.generate(prompts, ANSWER, temperature=1.0)
        return len(times), sum(times) / 1000

    def measure() -> list[object]:
        ahead, waiting = (statistics.median(wall_ms(n) for _ in range(RUNS)) for n in (1, 0))
        steps, bare = bare_ms(1)
        bare_waiting = bare_ms(0)[1] if drafts else bare  # exact lengths make other steps
        totals, idle = engine.scheduler.totals, 1 - bare / ahead
        accepted = f"{totals.accepted / totals.drafted:.0%}" if drafts else ""
        row = [name, requests, accepted, steps, bare, ahead, f"{idle:.1%}", verdict(idle <= TARGET)]
        return [*row, waiting, f"{1 - bare_waiting / waiting:.1%}"]

    wall_ms(1), wall_ms(0)
    return measure


def jobs(models: list[str], requests: list[int]) -> list[Job]:
    """The last model also speculates."""
    kinds = [*((name, 0) for name in models), (models[-1], DRAFTS)]
    return [partial(warm_up, name, count, drafts) for name, drafts in kinds for count in requests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 32, 256])
    print_table("Generation, ms", HEADER, in_turns(jobs(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
