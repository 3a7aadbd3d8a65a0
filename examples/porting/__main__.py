"""Runs the engine before and after the port: `python -m examples.porting`."""

import torch

from attn_inputs import InputsBuilder
from examples.porting import after, ahead, before
from examples.porting.model import Model

PROMPTS = [[5, 9, 2], [7] * 11, [1], [3, 4, 5, 6, 7, 8], [41, 40]]
BUDGET = 128 << 20

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
expected = before.Engine(Model(device), BUDGET, eager=device.type == "cpu").generate(PROMPTS)
print(f"before: {sum(map(len, expected)) - sum(map(len, PROMPTS))} new tokens")
for name, module in ("after", after), ("running ahead", ahead):
    engine = module.Engine(Model(device), InputsBuilder(after.make_config(device)), BUDGET)
    if (answers := engine.generate(PROMPTS)) != expected:
        raise SystemExit(f"{name}: {answers}, but before: {expected}")
    print(f"{name}: the same tokens, from {engine.runner.stats}")
