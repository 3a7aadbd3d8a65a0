"""Generating 64 tokens after a prompt of 128, prefill included, beside transformers' own loops.

Weights are random, and no answer stops early. Each contender warms up in a process of its own, and
every run has new prompts, so that none is served from a prefix cache.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import islice, product, takewhile

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from attn_inputs.demo.engine import Engine
from benchmarks.model_workload import ANSWER, PROMPT, SHAPES, in_turns, random_model
from benchmarks.timing import print_table, synchronize

Generate = Callable[[list[list[int]]], list[list[int]]]
Contender = Callable[[PreTrainedModel, int], AbstractContextManager[Generate]]


@contextmanager
def plain_generate(model: PreTrainedModel, requests: int) -> Iterator[Generate]:
    def generate(prompts: list[list[int]]) -> list[list[int]]:
        ids = torch.tensor(prompts, device=model.device)
        mask = torch.ones_like(ids)
        output = model.generate(ids, attention_mask=mask, max_new_tokens=ANSWER, do_sample=False)
        return output[:, PROMPT:].tolist()

    yield generate


@contextmanager
def continuous_batching(model: PreTrainedModel, requests: int) -> Iterator[Generate]:
    generation = GenerationConfig(max_new_tokens=ANSWER, do_sample=False, eos_token_id=-1)
    # One of its 256-token blocks holds a request. Left alone, it takes most of the GPU's memory,
    # and its graphs pad the keys to multiples of 16,384.
    batching = ContinuousBatchingConfig(
        num_blocks=2 * requests,
        max_batch_tokens=2048,
        use_cuda_graph=model.device.type == "cuda",
        q_padding_interval_size=32,
        kv_padding_interval_size=requests * ANSWER,
    )
    with model.continuous_batching_context_manager(
        generation_config=generation, continuous_batching_config=batching, block=True, timeout=5
    ) as manager:

        def generate(prompts: list[list[int]]) -> list[list[int]]:
            manager.add_requests(prompts, max_new_tokens=ANSWER)
            results = takewhile(bool, (manager.get_result(timeout=120) for _ in prompts))
            return [result.generated_tokens for result in results]

        yield generate


@contextmanager
def ours(model: PreTrainedModel, requests: int, compile: bool) -> Iterator[Generate]:
    tokens = min(requests * PROMPT, 16384) + requests
    limits = {"max_batch_size": requests, "max_tokens": tokens, "max_seq_len": PROMPT + ANSWER}
    engine = Engine(model, compile=compile, **limits)
    yield partial(engine.scheduler.generate, max_new_tokens=ANSWER)


CONTENDERS: dict[str, Contender] = {
    "`generate`": plain_generate,
    "Continuous batching": continuous_batching,
    "Ours": partial(ours, compile=False),
    "Ours, compiled": partial(ours, compile=True),
}


def warm_up(contender: str, name: str, requests: int, runs: int) -> Callable[[], float]:
    model, stack = random_model(name), ExitStack()

    def milliseconds() -> float:
        prompts = torch.randint(1, model.config.vocab_size, (requests, PROMPT)).tolist()
        synchronize()
        start = time.perf_counter()
        answers = generate(prompts)
        spent = time.perf_counter() - start
        if [len(answer) for answer in answers] != [ANSWER] * requests:
            raise RuntimeError(f"{contender} did not finish every answer")
        return spent * 1000

    def measure() -> float:
        with stack:
            return statistics.median(milliseconds() for _ in range(runs))

    with ExitStack() as warming:
        generate = warming.enter_context(CONTENDERS[contender](model, requests))
        milliseconds()
        stack.push(warming.pop_all())
    return measure


def rows(models: list[str], requests: list[int], runs: int) -> Iterator[list[object]]:
    cases = list(product(models, requests))
    jobs = [partial(warm_up, name, *case, runs) for case in cases for name in CONTENDERS]
    results = iter(list(in_turns(jobs)))
    for case in cases:
        times = list(islice(results, len(CONTENDERS)))
        yield [*case, *times, min(times[:-2]) / min(times[-2:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["Llama-1B"])
    parser.add_argument("--requests", nargs="+", type=int, default=[32, 256])
    parser.add_argument("--runs", type=int, default=3)
    header = ["Model", "Requests", *CONTENDERS, "Speed-up"]
    print_table("Beside transformers, ms", header, rows(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
