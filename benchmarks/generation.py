"""Generating 64 tokens after a prompt of 128, prefill included, beside transformers' own loops.

Weights are random, and no answer stops early. Each contender is warmed up first, and every run
has new prompts, so that none is served from a prefix cache.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import takewhile

import torch
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
    LlamaConfig,
    PreTrainedModel,
)

from attn_inputs.demo.engine import greedy_scheduler
from attn_inputs.integrations.transformers import PackedModel
from benchmarks.timing import print_table, synchronize, verdict

PROMPT, ANSWER = 128, 64
TARGET = 5
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_HEADS = ("num_attention_heads", "num_key_value_heads")
SHAPES = {"SmolLM2-135M": (49152, 576, 1536, 30, 9, 3), "Llama-1B": (128256, 2048, 8192, 16, 32, 8)}

Generate = Callable[[list[list[int]]], list[list[int]]]
Contender = Callable[[PreTrainedModel, int], AbstractContextManager[Generate]]


def random_model(name: str, device: str) -> PreTrainedModel:
    sizes = dict(zip(_SIZES + _HEADS, SHAPES[name], strict=True))
    config = LlamaConfig(**sizes, tie_word_embeddings=True, eos_token_id=None, pad_token_id=0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@contextmanager
def plain_generate(model: PreTrainedModel, requests: int) -> Iterator[Generate]:
    def generate(prompts: list[list[int]]) -> list[list[int]]:
        ids = torch.tensor(prompts, device=model.device)
        mask = torch.ones_like(ids)
        output = model.generate(ids, attention_mask=mask, max_new_tokens=ANSWER, do_sample=False)
        return output[:, PROMPT:].tolist()

    yield generate


@contextmanager
def continuous_batching(model: PreTrainedModel, requests: int, graphs: bool) -> Iterator[Generate]:
    generation = GenerationConfig(max_new_tokens=ANSWER, do_sample=False, eos_token_id=-1)
    # One of its 256-token blocks holds a request. Left alone, it takes most of the GPU's memory,
    # and its graphs pad the keys to multiples of 16,384.
    batching = ContinuousBatchingConfig(
        num_blocks=2 * requests,
        max_batch_tokens=2048,
        use_cuda_graph=graphs,
        q_padding_interval_size=32,
        kv_padding_interval_size=requests * ANSWER,
    )
    with model.continuous_batching_context_manager(
        generation_config=generation, continuous_batching_config=batching, block=True, timeout=5
    ) as manager:

        def generate(prompts: list[list[int]]) -> list[list[int]]:
            manager.add_requests(prompts, max_new_tokens=ANSWER)
            results = takewhile(bool, (manager.get_result(timeout=30) for _ in prompts))
            return [result.generated_tokens for result in results]

        yield generate


@contextmanager
def ours(model: PreTrainedModel, requests: int, compile: bool) -> Iterator[Generate]:
    tokens = min(requests * PROMPT, 16384) + requests
    packed = PackedModel(
        model,
        max_batch_size=requests,
        max_tokens=tokens,
        max_seq_len=PROMPT + ANSWER,
        compile=compile,
    )
    yield partial(greedy_scheduler(packed, token_counts=[tokens]).generate, max_new_tokens=ANSWER)


CONTENDERS: dict[str, Contender] = {
    "generate": plain_generate,
    "continuous batching": partial(continuous_batching, graphs=False),
    "with its graphs": partial(continuous_batching, graphs=True),
    "ours": partial(ours, compile=False),
    "ours, compiled": partial(ours, compile=True),
}


def milliseconds(contender: Contender, model: PreTrainedModel, requests: int, runs: int) -> float:
    samples = []
    with contender(model, requests) as generate:
        for _ in range(1 + runs):
            prompts = torch.randint(1, model.config.vocab_size, (requests, PROMPT)).tolist()
            synchronize()
            start = time.perf_counter()
            answers = generate(prompts)
            samples.append((time.perf_counter() - start) * 1000)
            if [len(answer) for answer in answers] != [ANSWER] * requests:
                raise RuntimeError(f"{contender} did not finish every answer")
    return statistics.median(samples[1:])


def rows(arguments: argparse.Namespace) -> Iterator[list[object]]:
    for name in arguments.models:
        model = random_model(name, "cuda" if torch.cuda.is_available() else "cpu")
        for requests in arguments.requests:
            times = [milliseconds(c, model, requests, arguments.runs) for c in CONTENDERS.values()]
            speedup = min(times[:-2]) / min(times[-2:])
            yield [name, requests, *times, speedup, verdict(speedup >= TARGET)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--requests", nargs="+", type=int, default=[32, 256])
    parser.add_argument("--runs", type=int, default=3)
    torch.manual_seed(0)
    header = ["Model", "Requests", *CONTENDERS, "Speed-up", f"≥ {TARGET}×"]
    print_table("Generation, ms", header, rows(parser.parse_args()))


if __name__ == "__main__":
    main()
