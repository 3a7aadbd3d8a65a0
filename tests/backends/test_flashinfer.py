"""What is particular to the FlashInfer backend: its releases, its kernels and MLA's pieces."""

import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

from attn_inputs import BatchConfig, CacheGroup, InputsBuilder, MLAAttention
from attn_inputs.backends import UnsupportedError
from attn_inputs.backends.flashinfer import kernels
from attn_inputs.backends.flashinfer.mla import cut_rows
from attn_inputs.testing import CASES, Batch, check_case


@pytest.mark.parametrize(
    "release", ["0.6.6", "0.7.4", "0.7.6.post1", "0.7.7", "0.7.7+cu130", "0.7.8", "0.7.9", "0.7.70"]
)
def test_takes_the_releases_that_its_extra_installs(release, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    extra = map(Requirement, project["project"]["optional-dependencies"]["flashinfer"])
    (allowed,) = (r.specifier for r in extra if r.name == "flashinfer-python")
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(__version__=release))
    if release in allowed:
        kernels.check_installed()
    else:
        with pytest.raises(UnsupportedError, match=r"can't use FlashInfer .*pip install"):
            kernels.check_installed()


@given(
    rows=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 20)), min_size=1, max_size=5),
    padding=st.integers(0, 9),
    most=st.integers(1, 5),
)
def test_each_token_of_an_mla_piece_sees_the_keys_that_it_did_in_its_row(rows, padding, most):
    expected = [(row, p + i + 1) for row, (n, p) in enumerate(rows) for i in range(n)]
    cu_seqlens = np.cumsum([0, *(n for n, _ in rows)], dtype=np.int32)
    kv_lengths = np.int32([n + p for n, p in rows])
    sums, owners, keys = cut_rows(cu_seqlens, kv_lengths, len(expected) + padding, most)
    pieces = list(zip(np.diff(sums), owners, keys, strict=True))
    seen = [(row, max(last - n + i + 1, 0)) for n, row, last in pieces for i in range(n)]
    assert seen == expected + [(len(rows), 0)] * padding
    assert all(0 < n <= most for n, *_ in pieces)
    assert len(pieces) <= len(seen) // most + len(rows) + 1


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.fixture(autouse=True)
    def _needs_flashinfer(self):
        pytest.importorskip("flashinfer")

    @pytest.fixture(params=["this GPU's kernel", "the kernel for any GPU"])
    def _each_mla_kernel(self, request, monkeypatch):
        if request.param == "the kernel for any GPU":
            monkeypatch.setattr(kernels, "is_hopper", lambda _: False)
        kernels.shared_mla_module.cache_clear()
        yield
        kernels.shared_mla_module.cache_clear()

    @pytest.mark.usefixtures("_each_mla_kernel")
    @pytest.mark.parametrize("heads", [5, 16, 40, 96, 128, 160])
    def test_mla_with_any_number_of_heads_in_a_bucket_that_fills_and_empties(self, heads):
        # Whole rows would have a tile end within the heads of a token whose key starts a tile.
        steps = (
            Batch("prefill", [1], [64]),
            Batch("prefill", [30, 0, 26], [52, 9, 63]),
            Batch("prefill", [2, 1], [300, 0]),
        )
        case = replace(CASES["absorbed MLA, replayed"], steps=steps, num_heads=heads, lse=True)
        check_case("flashinfer", case)

    @pytest.mark.parametrize("name", ["absorbed MLA", "fp8 cache, read-only, sinks and LSE"])
    def test_bfloat16(self, name):
        check_case("flashinfer", CASES[name], dtype=torch.bfloat16)

    @pytest.mark.parametrize("name", ["LSE, replayed", "fp8 cache", "fp8 cache, replayed"])
    @pytest.mark.parametrize(("keys", "values"), sorted(kernels.HEAD_SIZES))
    def test_every_head_size_with_each_size_of_tile(self, keys, values, name):
        steps = (*CASES[name].steps, Batch("prefill", [150], [300]))
        case = replace(CASES[name], steps=steps, head_dim=keys, v_head_dim=values, window=400)
        check_case("flashinfer", case)

    @pytest.mark.parametrize(
        ("tokens", "entry", "message"),
        [(17_000, 576, "tiles of queries a step"), (2, 580, "16-byte boundary")],
    )
    def test_mla_refuses_what_its_kernel_would_get_wrong(self, tokens, entry, message):
        blocks = tokens // 16 + 1
        builder = InputsBuilder(BatchConfig(1, tokens, tokens, [CacheGroup(16, blocks + 1)]))
        inputs = builder.prefill([tokens], block_ids=[range(1, blocks + 1)])
        q = torch.zeros(1, 1, 576, dtype=torch.float16, device="cuda").expand(tokens, 128, -1)
        cache = q.new_zeros(blocks + 1, 16, entry)[..., :576]
        with pytest.raises(UnsupportedError, match=message):
            MLAAttention(128, scale=0.1, backend="flashinfer")(q, None, None, inputs, cache)

    def test_mla_under_a_default_device(self):
        with torch.device("cuda"):
            check_case("flashinfer", CASES["absorbed MLA"])
