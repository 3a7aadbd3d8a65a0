"""Serves three requests step by step, to compare with transformers on one sequence at a time."""

from functools import partial

import torch

from attn_inputs import GraphRunner, InputsBuilder
from attn_inputs.integrations.transformers import PackedModel
from tests.integrations.families import VOCABULARY

LIMITS = {"max_batch_size": 3, "max_tokens": 64, "max_seq_len": 48}
# Each step's new tokens, by request: chunks, an empty row, mixed steps, and decoding past a block's
# edge. Request 2 joins once 1 has left, and takes over its blocks and its state slot as they are.
STEPS = [
    {0: 13, 1: 5},
    {0: 17, 1: 0},
    {1: 11, 0: 1},
    {0: 1, 1: 1},
    {2: 1, 0: 1},
    {0: 3, 2: 3},
    {2: 1},
]
_BLOCKS = [[5, 1, 3], [2, 6, 4], [2, 6, 4]]
_SLOTS = [3, 1, 1]

assert_close = partial(torch.testing.assert_close, atol=3e-4, rtol=3e-4)


def random_sequences(device, lengths=(36, 17, 5)):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(4, VOCABULARY, (n,), generator=generator).to(device) for n in lengths]


@torch.no_grad()
def own_outputs(model, sequences):
    return torch.cat([model(sequence[None], use_cache=False)[0][0] for sequence in sequences])


def is_recurrent(packed):
    return bool(packed.config.groups_of("state"))


def served_logits(packed, sequences, graphs=False, forward=None):
    """Blocks that leave a window are given up, and every cache and state starts out as NaN."""
    builder, run = InputsBuilder(packed.config), forward or packed
    if graphs:
        runner = GraphRunner(builder, run, [3], [] if is_recurrent(packed) else [32])
        run = runner.run
    for cache in packed.caches:
        for tensor in cache:
            tensor.fill_(torch.nan)
    done, outputs = [0, 0, 0], [[], [], []]
    for step in STEPS:
        requests, lengths = [*step], [*step.values()]
        for number, group in enumerate(packed.config.groups):
            for request in requests:
                gone = max(done[request] - (group.window or 99) + 1, 0) // 16
                blocks = [0] * gone + _BLOCKS[request][gone:]
                row = [_SLOTS[request]] if group.kind == "state" else blocks
                builder.blocks.assign(request, row, number)
        prefixes = [done[request] for request in requests]
        if set(lengths) == {1}:
            inputs = builder.decode(prefixes, requests)
        else:
            inputs = builder.prefill(lengths, prefixes, requests)
        ids = torch.cat(
            [sequences[request][done[request] :][:new] for request, new in step.items()]
        )
        for request, logits in zip(
            requests, run(inputs, input_ids=ids).split(lengths), strict=True
        ):
            outputs[request].append(logits)
            done[request] += len(logits)
    if graphs:
        assert runner.stats.hits == (3 if is_recurrent(packed) else len(STEPS))
    return torch.cat([logits for parts in outputs for logits in parts])


def relative_error(given, expected):
    return float(torch.dist(given.float(), expected.float()) / expected.float().norm())


def assert_as_accurate_as_transformers(model, device, graphs=True, **options):
    """In bfloat16, the error against float32 is at most twice transformers' own."""
    sequences = random_sequences(device)
    exact = own_outputs(model.to(device), sequences)
    allowed = 2 * relative_error(own_outputs(model.bfloat16(), sequences), exact)
    packed = PackedModel(model, **LIMITS, backend=backend_on(device), **options)
    for captured in {False, graphs}:
        assert relative_error(served_logits(packed, sequences, captured), exact) < allowed
    return packed


def backend_on(device):
    """By name, since "auto" would fall back where Triton fails."""
    return "triton" if device == "cuda" else "sdpa"
