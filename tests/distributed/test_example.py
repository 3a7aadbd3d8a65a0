import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.distributed.ranks import LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.gpu)])
def test_split_heads_give_the_tokens_of_transformers_own_generate(ranks):
    pytest.importorskip("transformers")
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launch, *meeting, EXAMPLE],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr

    on_gpus = torch.cuda.device_count() >= ranks
    assert f"{ranks} × {'nccl' if on_gpus else 'gloo'}: the same tokens" in done.stdout
    example = runpy.run_path(str(EXAMPLE))
    model = example["random_weights"](torch.device("cuda" if on_gpus else "cpu")).model.float()
    answers = [json.loads(line) for line in done.stdout.splitlines() if line.endswith("]")]
    for prompt, answer in zip(example["PROMPTS"], answers, strict=True):
        ids = torch.tensor([list(prompt)], device=model.device)
        expected = model.generate(ids, max_new_tokens=example["NEW_TOKENS"], eos_token_id=None)
        assert answer == expected[0, len(prompt) :].tolist()
