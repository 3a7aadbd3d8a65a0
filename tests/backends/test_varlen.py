"""The arguments given to `varlen_attn`, judged by a stand-in that follows its documentation."""

from dataclasses import replace

import pytest
import torch

from attn_inputs.attention.dispatcher import Dispatcher
from attn_inputs.backends import varlen
from attn_inputs.testing import CASES, check_case, dense_attention

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real kernel is tested")


@pytest.fixture
def paged_calls(monkeypatch):
    calls = []

    def stand_in(
        q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa=True, **paging
    ):
        # With no `num_splits`, newer releases may take cuDNN.
        assert paging.pop("num_splits", None) == (0 if "num_splits" in varlen._PARAMETERS else None)
        return_aux = paging.pop("return_aux", None)
        assert len(cu_q) - 1 <= varlen._MAX_ROWS
        calls.append(bool(paging))
        queries, keys = cu_q.diff(), paging.get("seqused_k", cu_k.diff())
        assert queries.max() <= max_q
        assert keys.max() <= max_k
        if paging:
            rows = list(zip(paging["block_table"], keys, strict=True))
            k, v = (torch.cat([x[ids].flatten(0, 1)[:n] for ids, n in rows]) for x in (k, v))
        else:
            k, v = (x[cu_k[0] : cu_k[-1]] for x in (k, v))
        left, right = window_size
        output = torch.full_like(q, torch.nan)
        lse = torch.full(q.shape[1::-1], torch.nan)  # heads × tokens
        output[cu_q[0] : cu_q[-1]], lse.T[cu_q[0] : cu_q[-1]] = dense_attention(
            *(q[cu_q[0] : cu_q[-1]], k, v, queries, keys - queries),
            scale=scale,
            causal=right == 0,
            window=None if left < 0 else left + 1,
            return_lse=True,
        )
        return (output, lse) if return_aux and return_aux.lse else output

    monkeypatch.setattr(varlen, "varlen_attn", stand_in)
    monkeypatch.setattr(varlen, "check_flash_tensors", lambda *_: None)
    # Later tests must not inherit a backend that skipped that check.
    monkeypatch.setattr(Dispatcher, "by_name", {})
    return calls


@pytest.mark.skipif("block_table" not in varlen._PARAMETERS, reason="needs torch 2.12")
@pytest.mark.parametrize(
    ("name", "page_size", "in_place"),
    [
        ("mixed, replayed", 256, True),
        ("decode, replayed", 512, True),
        ("window 16", 256, False),
        ("chunks", 16, False),
        ("sinks, replayed", 256, True),
        ("fp8 cache, read-only, sinks and LSE", 256, False),
    ],
)
def test_pages_are_read_in_place_where_the_kernel_can(name, page_size, in_place, paged_calls):
    check_case("varlen", CASES[name], dtype=torch.float16, page_size=page_size)
    assert set(paged_calls) == {in_place}


@pytest.mark.usefixtures("paged_calls")
@pytest.mark.parametrize(
    "case", [CASES["MLA window"], replace(CASES["encoder window"], head_dim=20)]
)
def test_head_sizes_are_padded_to_one_that_the_kernel_has(case):
    check_case("varlen", case, dtype=torch.float16)


@pytest.mark.usefixtures("paged_calls")
@pytest.mark.parametrize("name", ["LSE, replayed", "window 16", "cacheless prefixes"])
def test_more_rows_than_the_kernel_takes_go_in_several_calls(name, monkeypatch):
    monkeypatch.setattr(varlen, "_MAX_ROWS", 2)
    check_case("varlen", CASES[name], dtype=torch.float16, page_size=256)
