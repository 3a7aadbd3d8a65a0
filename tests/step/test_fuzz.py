"""No argument may crash the process. `make test-sanitized` runs this under ASan and UBSan."""

import contextlib
import os
import random

import numpy as np
import torch

from attn_inputs import (
    Attention,
    Extra,
    GraphRunner,
    HostDeviceTensor,
    InputsBuilder,
    PyAttentionInputs,
    RefusedRowsError,
    StaticInputs,
)
from attn_inputs.container.door import Pages, for_attention
from attn_inputs.schema.fields import FIELD_NAMES
from tests.support.reference import Scheduler, assert_fields, mixed_config
from tests.support.state import hybrid_config
from tests.support.tensors import rtp_decode

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "4000"))
REFUSALS = (ValueError, TypeError, AttributeError, OverflowError, RuntimeError)
EDGES = [0, 1, -1, -2, 2, 7, 8, 9, 63, 64, 65, 2**30, 2**31 - 1, 2**31, -(2**31), 2**63, -(2**64)]
ODDITIES = [
    *(None, True, 1.5, "cpu", b"12", {}, object(), range(2**70), range(5, 0, -1)),
    *(np.array(3), np.array(["a"]), np.array([[]]), np.broadcast_to(1, (2**40,))),
    *(torch.tensor(1), torch.ones(2, device="meta"), torch.eye(2, dtype=torch.int32).to_sparse()),
    *(torch.ones(1, dtype=torch.int32).expand(2**33), torch.empty(2**40, 0, dtype=torch.int32)),
    *(torch.empty(0, 2**40, dtype=torch.int32), torch.empty(2**40, 0, 0, dtype=torch.int32)),
    *(PyAttentionInputs.__new__(PyAttentionInputs), HostDeviceTensor.__new__(HostDeviceTensor)),
]


def anything(rng, depth=0):
    kind = rng.randrange(7 if depth < 3 else 3)
    if kind < 3:
        return (rng.choice(EDGES), rng.randrange(9), rng.choice(ODDITIES))[kind]
    if kind == 3:
        return [anything(rng, depth + 1) for _ in range(rng.randrange(4))]
    shape = [rng.choice([0, 1, 2, 2, 3, 9, 17]) for _ in range(rng.choice([1, 1, 1, 2, 2, 3]))]
    values = np.random.default_rng(rng.getrandbits(32)).integers(-1, rng.choice([3, 300]), shape)
    values = values.astype(rng.choice(["i4", "i4", "i8", "u1", "f4"])).T
    return (values.tolist(), values, torch.from_numpy(values))[kind - 4]


def test_random_arguments_are_taken_or_refused():
    rng = random.Random(0)
    extras = {"x": Extra("rows", torch.float32), "y": Extra("tokens", torch.int32, (2,))}
    config = mixed_config().model_copy(update={"extras": extras})
    builder, static = InputsBuilder(config), StaticInputs(config, combo_positions_per_token=2)
    runner = GraphRunner(builder, lambda inputs, **_: inputs.position_ids_device + 0, [4], [16])
    view, filled = static.view(4, 16, "prefill"), PyAttentionInputs("cpu")

    hybrid = InputsBuilder(hybrid_config())
    hybrid_static, x = StaticInputs(hybrid.config), torch.ones(2, 1, 8)

    def some(count):
        return [anything(rng) for _ in range(count)]

    def nearly_rtp_decode():
        inputs = rtp_decode()
        setattr(inputs, rng.choice(FIELD_NAMES), *some(1))
        return inputs

    calls = [
        lambda: builder.prefill(*some(3)),
        lambda: builder.decode(*some(1), block_ids_by_group=some(3)),
        lambda: builder.target_verify([1, 2], [0, 0], block_ids_by_group=some(1) * 3),
        lambda: builder.decode([1, 2], *some(1)).clone(),
        lambda: builder.blocks.assign(*some(2), rng.randrange(3)),
        lambda: builder.blocks.append(*some(3)),
        lambda: builder.prefill([0, 0], None, [0, 1], extras={rng.choice("xy"): anything(rng)}),
        lambda: builder.prefill([0, 0], [2, 2], [0, 1], unconfirmed=anything(rng)),
        lambda: builder.decode([1, 2], [0, 1], lookahead=anything(rng)).next_decode(),
        lambda: builder.prefill([0, 0], [2, 2], [0, 1]).next_decode(*some(1)),
        lambda: builder.prefill([0, 0], [2, 2], [0, 1]).reject(*some(1)),
        lambda: setattr(filled.extras, rng.choice(["x", "y_device"]), *some(1)),
        lambda: Attention(1, 1, 8)(x, x, x, filled),
        lambda: for_attention(nearly_rtp_decode(), Pages(9, 4)),
        lambda: hybrid.prefill([1, 0], some(2), block_ids_by_group=some(1) * 4),
        lambda: hybrid.blocks.assign(*some(2), rng.randrange(4)),
        lambda: hybrid_static.copy_from(filled),
        lambda: builder.blocks.release(*some(1)),
        lambda: setattr(filled, rng.choice(FIELD_NAMES), *some(1)),
        lambda: setattr(filled, rng.choice(FIELD_NAMES), *some(1)),
        lambda: setattr(view, rng.choice(FIELD_NAMES), *some(1)),
        lambda: getattr(view, rng.choice(FIELD_NAMES)),
        lambda: getattr(rng.choice(ODDITIES[-2:]), rng.choice([*FIELD_NAMES, "host"])),
        lambda: static.copy_from(filled),
        lambda: static.copy_from(*some(rng.randint(1, 2))),
        lambda: static.view(*some(2)),
        lambda: filled.for_group(*some(1)),
        lambda: filled.pair(*some(1)),
        lambda: HostDeviceTensor(*some(2)),
        lambda: runner.run(*some(1)),
        lambda: runner.run(builder.decode([]), x=anything(rng)),
    ]
    taken = 0
    for number in range(ROUNDS):
        if number % 60 == 0:
            filled = PyAttentionInputs("cpu")
        with contextlib.suppress(*REFUSALS):
            rng.choice(calls)()
            taken += 1
    assert ROUNDS // 10 < taken < ROUNDS // 2

    with contextlib.suppress(RefusedRowsError):
        builder.decode([])
    scheduler = Scheduler(builder, seed=0)
    for _ in range(10):
        assert_fields(*scheduler.step())
