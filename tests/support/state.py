"""The state fields in plain Python, and an engine that serves a toy recurrence with them."""

import random

import torch

from attn_inputs import CacheGroup, Extra, InputsBuilder, StateGroup
from tests.support.reference import small_config

MODULUS = 1_000_003
SOURCES = ("request_indices", "block_ids_by_group", "block_tables")


def hybrid_config(device="cpu", groups=None):
    """By default the two kinds alternate, so that no group's number is its place among its kind."""
    mixed = [StateGroup(20), CacheGroup(4, 250), StateGroup(200, every=6), CacheGroup(8, 150, 2)]
    extras = {"ids": Extra("tokens", torch.int64)}
    return small_config(device, groups=groups or mixed, max_batch_size=4, extras=extras)


def expected_state(group, inputs, prefixes, table):
    """A state group's sources and targets."""

    def slot(row, position):
        index = position // group.every if group.every else 0
        return max(row[index], 0) if index < len(row) else 0

    rows = list(zip(table, prefixes, inputs, strict=True))
    return (
        [slot(row, p - 1) if p else 0 for row, p, _ in rows],
        [slot(row, p + q - 1) if q else 0 for row, p, q in rows],
    )


def state_after(tokens):
    state = 0
    for token in tokens:
        state = (31 * state + token) % MODULUS
    return state


class Recurrence:
    """`state_after` for each state group, with fixed shapes so that a graph can hold it."""

    def __init__(self, config, most_tokens):
        # Nothing is zero to begin with, slot 0 included.
        self.states = {
            number: torch.full((config.groups[number].num_slots,), 777, device=config.device)
            for number in config.groups_of("state")
        }
        self.most_tokens = most_tokens

    def __call__(self, inputs):
        """Rows × state groups."""
        ids, starts = inputs.extras.ids_device, inputs.cu_seqlens_device[:-1]
        ids, results = torch.nn.functional.pad(ids, (0, self.most_tokens)), []
        for number, states in self.states.items():
            own = inputs.for_group(number)
            state = torch.where(own.state_source_device > 0, states[own.state_source_device], 0)
            for i in range(self.most_tokens):
                advanced = (31 * state + ids[starts + i]) % MODULUS
                state = torch.where(i < inputs.input_lengths_device, advanced, state)
            states[own.state_target_device] = state
            results.append(state)
        return torch.stack(results, 1)


class Engine:
    """Requests join, run in chunks and leave, at random. A freed slot is the next to be reused."""

    MOST_TOKENS = 9  # in a row

    def __init__(self, config, source, seed, make_builder=InputsBuilder):
        self.config, self.source, self.rng = config, source, random.Random(seed)
        self.device_tables = None
        if source == "block_tables":
            widths = [group.blocks_for(config.max_seq_len) for group in config.groups]
            self.device_tables = [
                torch.zeros(config.max_requests, width, dtype=torch.int32, device=config.device)
                for width in widths
            ]
        self.builder = make_builder(config, block_tables=self.device_tables)
        self.free = [list(range(1, group.num_blocks)) for group in config.groups]
        self.tokens, self.blocks = {}, {}

    def step(self):
        """Returns a step, its state fields by group, and the state that each real row ends with."""
        rng, config = self.rng, self.config
        phase = rng.choice(["decode", "prefill", "target_verify"])
        requests = rng.sample(range(6), rng.randint(0, config.max_batch_size))
        inputs = [1 if phase == "decode" else rng.randint(0, self.MOST_TOKENS) for _ in requests]
        prefixes = [self._grow(*pair) for pair in zip(requests, inputs, strict=True)]
        tables = [[self.blocks[r][g] for r in requests] for g in range(len(config.groups))]
        rows = list(zip(requests, prefixes, strict=True))
        arguments = {"extras": {"ids": [x for r, p in rows for x in self.tokens[r][p:]]}}
        if self.source == "block_ids_by_group":
            arguments["block_ids_by_group"] = tables
        else:
            arguments["request_indices"] = requests
        lengths = (prefixes,) if phase == "decode" else (inputs, prefixes)
        built = getattr(self.builder, phase)(*lengths, **arguments)
        slots = {
            number: expected_state(config.groups[number], inputs, prefixes, tables[number])
            for number in config.groups_of("state")
        }
        states = {row: state_after(self.tokens[r]) for row, r in enumerate(requests) if inputs[row]}
        return built, slots, states

    def _grow(self, request, count):
        full = len(self.tokens.get(request, ())) + count > self.config.max_seq_len
        if request not in self.tokens or full or self.rng.random() < 0.1:
            for free, owned in zip(self.free, self.blocks.get(request, ()), strict=False):
                free += [block for block in owned if block > 0]
            self.builder.blocks.release(request)
            self.tokens[request], self.blocks[request] = [], [[] for _ in self.free]
        prefix = len(self.tokens[request])
        self.tokens[request] += [self.rng.randrange(1, 1000) for _ in range(count)]
        for number, group in enumerate(self.config.groups):
            owned, free = self.blocks[request][number], self.free[number]
            before = list(owned)
            if group.kind == "state":  # only the source and the target are kept real
                for index in range(group.blocks_for(prefix) - 1):
                    free += [owned[index]] * (owned[index] > 0)
                    owned[index] = self.rng.choice([0, -1]) if owned[index] > 0 else owned[index]
                owned += [0] * (group.blocks_for(prefix + count) - len(owned) - 1)
            while len(owned) < group.blocks_for(prefix + count):
                owned.append(free.pop())
            self._tell(request, number, before, owned)
        return prefix

    def _tell(self, request, group, before, owned):
        if self.source == "block_tables":
            self.device_tables[group][request, : len(owned)] = torch.tensor(owned)
        elif owned[: len(before)] != before:
            self.builder.blocks.assign(request, owned, group)
        elif owned != before:
            self.builder.blocks.append(request, owned[len(before) :], group)


def assert_state(inputs, slots, sides=("", "_device"), rows=None):
    """`rows` is the size that a graph's container is padded to."""
    groups = range(len(inputs.config.groups))
    for side in sides:
        for place, name in enumerate(("state_source", "state_target")):
            expected = [slots[g][place] if g in slots else None for g in groups]
            expected = [x if x is None else x + [0] * ((rows or len(x)) - len(x)) for x in expected]
            listed = getattr(inputs, f"{name}{side}_by_group")
            plain = [getattr(inputs.for_group(g), name + side) for g in groups]
            for found in listed, plain:
                assert [x if x is None else x.tolist() for x in found] == expected, name + side


def assert_outputs(outputs, states):
    found = outputs.tolist()
    assert {row: set(found[row]) for row in states} == {row: {x} for row, x in states.items()}
