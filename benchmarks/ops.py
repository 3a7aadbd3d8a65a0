"""The MLA cache and MoE routing operations beside their peers: `python -m benchmarks.ops`."""

import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn_inputs import ops
from benchmarks.timing import host_us, memory_bandwidth, print_table, replay_us, verdict

Call = Callable[[], object]

BLOCK_SIZE = 64
MLA_TOKENS = [1, 256, 3001, 16_384]
ENTRY_BYTES = {"fp8_ds_mla": 656, "none": 1152}
COLD_SETS = 10  # of up to 38 MB each, used in turn, so that large calls never hit the L2 cache


class Routing(NamedTuple):
    tokens: int
    experts: int
    k: int
    block_size: int


ROUTINGS = [
    Routing(1, 8, 2, 16),
    Routing(37, 160, 6, 16),
    Routing(256, 256, 8, 64),
    Routing(3001, 64, 8, 64),
    Routing(16_384, 256, 8, 128),
]


def in_turn(calls: list[Call]) -> Call:
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def mla_calls(tokens: int, quant: str) -> dict[str, Call]:
    """One request's tokens, in shuffled blocks."""
    blocks = -(-tokens // BLOCK_SIZE)
    table = torch.randperm(blocks, device="cuda").int()
    positions = torch.arange(tokens, device="cuda")
    slots = table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    values = [torch.randn(tokens, n, device="cuda", dtype=torch.bfloat16) for n in (512, 64)]
    cache = torch.zeros(blocks, BLOCK_SIZE, ENTRY_BYTES[quant], dtype=torch.uint8, device="cuda")
    cache = cache.view(torch.bfloat16) if quant == "none" else cache
    calls = {
        "write": functools.partial(ops.write_mla_cache, *values, cache, slots, None, quant),
        "read": functools.partial(ops.read_mla_cache, cache, slots, quant),
    }
    if quant == "none" and importlib.util.find_spec("flashinfer"):
        from flashinfer import append_paged_mla_kv_cache as append

        theirs = torch.zeros_like(cache)
        pages = table, table.new_tensor([0, blocks]), table.new_tensor([(tokens - 1) % 64 + 1])
        places = table.new_zeros(tokens), positions.int()
        parts = theirs.split([512, 64], dim=2)
        calls["peer"] = functools.partial(append, *values, *places, *parts, *pages)
        calls["write"](), calls["peer"]()
        torch.testing.assert_close(cache, theirs, rtol=0, atol=0)
    return calls


def mla_rows(bandwidth: float) -> Iterator[list[object]]:
    for quant, tokens in itertools.product(ENTRY_BYTES, MLA_TOKENS):
        sets = [mla_calls(tokens, quant) for _ in range(COLD_SETS)]
        gpu = {name: replay_us(in_turn([calls[name] for calls in sets])) for name in sets[0]}
        host = {name: host_us(call) for name, call in sets[0].items()}
        share = tokens * (1152 + 8 + ENTRY_BYTES[quant]) / gpu["write"] / bandwidth
        targets = {}
        if tokens == 16_384:
            targets["70 %"] = share >= 0.7
        if tokens == 256:
            targets["3 µs"] = gpu["write"] <= 3
        if "peer" in gpu:
            targets["peer's GPU"] = gpu["write"] <= gpu["peer"]
            targets["peer's host"] = host["write"] <= host["peer"]
        times = [clock.get(name, "") for name in ("write", "peer", "read") for clock in (gpu, host)]
        verdicts = ", ".join(f"{target} {verdict(met)}" for target, met in targets.items())
        yield [quant, tokens, f"{share:.0%}", *times, verdicts]


def torch_topk_softmax(weights: Tensor, experts: Tensor, sources: Tensor, logits: Tensor) -> None:
    """With `topk`, which is faster than the stable sort that would order ties."""
    best = logits.softmax(dim=1).topk(weights.shape[1])
    weights.copy_(best.values)
    experts.copy_(best.indices)
    sources.copy_(torch.arange(sources.numel(), device=logits.device).view(-1, len(logits)).T)


def torch_align(
    ids: Tensor, experts: int, block_size: int, tokens: Tensor, owners: Tensor, total: Tensor
) -> None:
    """With no sync, so that it can be captured."""
    ids = ids.flatten()
    counts = ids.new_zeros(experts).index_add_(0, ids, torch.ones_like(ids))
    padding = -counts % block_size
    ends = (counts + padding).cumsum(0)
    ordered, order = ids.sort(stable=True)
    places = torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding)[ordered]
    tokens.fill_(len(ids)).scatter_(0, places, order.int())
    starts = torch.arange(0, len(owners) * block_size, block_size, device=ids.device)
    owners.copy_(torch.where(starts < ends[-1], torch.searchsorted(ends, starts, right=True), -1))
    total.copy_(ends[-1:])


def topk_arguments(routing: Routing) -> list[object]:
    logits = torch.randn(routing.tokens, routing.experts, device="cuda")
    dtypes = torch.float32, torch.int32, torch.int32
    return [*(logits.new_zeros(routing.tokens, routing.k, dtype=d) for d in dtypes), logits]


def align_arguments(routing: Routing) -> list[object]:
    ids = torch.randn(routing.tokens, routing.experts, device="cuda").topk(routing.k).indices.int()
    length = ids.numel() + routing.experts * (routing.block_size - 1)
    outputs = map(ids.new_zeros, (length, -(-length // routing.block_size), 1))
    return [ids, routing.experts, routing.block_size, *outputs]


ROUTING_OPERATIONS = {
    "topk_softmax": (torch_topk_softmax, topk_arguments),
    "moe_align_block_size": (torch_align, align_arguments),
}


def routing_calls(name: str, routing: Routing) -> list[Call]:
    """Ours, torch's and torch's compiled for this shape, checked to agree."""
    in_torch, make_arguments = ROUTING_OPERATIONS[name]
    torch.compiler.reset()
    compiled = torch.compile(in_torch, fullgraph=True, dynamic=False)
    calls = []
    for function in getattr(ops, name), in_torch, compiled:
        torch.manual_seed(0)
        calls.append(functools.partial(function, *make_arguments(routing)))
        calls[-1]()
        torch.testing.assert_close(calls[-1].args, calls[0].args)
    return calls


def routing_rows(name: str) -> Iterator[list[object]]:
    for routing in ROUTINGS:
        calls = routing_calls(name, routing)
        gpu = [replay_us(call) for call in calls]
        host = [host_us(call) for call in calls]
        met = all(ours <= min(eager / 3, compiled) for ours, eager, compiled in (gpu, host))
        yield [*routing, *gpu, *host, verdict(met)]


def clock_columns(*names: str) -> list[str]:
    return [f"{name}, {clock}" for name in names for clock in ("GPU", "host")]


def main() -> None:
    if not torch.cuda.is_available():
        print("benchmarks.ops needs a CUDA device; skipped")
        return
    bandwidth = memory_bandwidth()
    print_table(
        f"MLA cache, µs; a large copy moves {bandwidth / 1e6:.2f} TB/s",
        ["quant", "Tokens", "Bandwidth", *clock_columns("Write", "FlashInfer", "Read"), "Targets"],
        mla_rows(bandwidth),
    )
    forms = [
        f"{form}, {clock}" for clock in ("GPU", "host") for form in ("Ours", "Torch", "Compiled")
    ]
    for name in ROUTING_OPERATIONS:
        header = ["Tokens", "Experts", "k", "Block", *forms, "Target"]
        print_table(f"`{name}`, µs", header, routing_rows(name))


if __name__ == "__main__":
    main()
