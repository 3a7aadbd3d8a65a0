"""What the FlashInfer and varlen backends do before their kernels, which needs no GPU."""

import sys

import numpy as np
import pytest
import torch

from attn_inputs import Attention, BatchConfig, CacheGroup, GraphRunner, InputsBuilder
from attn_inputs.backends import UnsupportedError
from attn_inputs.backends.packing import Packer, visible_lengths
from attn_inputs.backends.planning import host_lengths
from attn_inputs.backends.window import Reach
from attn_inputs.testing import CASES, check_case, dense_attention


class OverPackedKeys:
    """A backend that shows the dense reference only what a `Packer` kept."""

    def __init__(self, spec):
        self._spec = spec
        self._pack = Packer(spec, spec.head_dim + 3, spec.v_head_dim)

    def attend(self, q, k, v, inputs, cache):
        k, v, cu_keys = self._pack(*(cache or (k, v)), inputs)
        queries, keys = inputs.cu_seqlens_device.diff(), cu_keys.diff()
        tokens, k, v = int(queries.sum()), k[: cu_keys[-1]], v[: cu_keys[-1]]
        assert not k[..., -3:].any()
        settings = {"causal": self._spec.causal, "window": self._spec.window}
        output = q.new_zeros(*q.shape[:2], v.shape[2])
        output[:tokens] = dense_attention(
            q[:tokens], k[..., :-3], v, queries, keys - queries, **settings
        )
        return output


@pytest.mark.parametrize(
    "name", ["empty rows", "window 17, replayed", "MLA cacheless", "encoder window", "strided"]
)
def test_packing_keeps_what_rows_see_and_nothing_else(name):
    if torch.cuda.is_available():
        pytest.skip("the backends that pack are tested whole")
    check_case(OverPackedKeys, CASES[name])


@pytest.mark.parametrize(
    ("window", "expected"),
    [(1, [3, 0, 1]), (4, [6, 0, 2]), (None, [9, 0, 2]), (sys.maxsize, [9, 0, 2])],
)
def test_visible_lengths(window, expected):
    cu_seqlens, kv_lengths = np.int32([0, 3, 3, 4]), np.int32([9, 5, 2])
    assert visible_lengths(cu_seqlens, kv_lengths, Reach.of(True, window)).tolist() == expected


def test_rows_that_share_more_keys_than_a_graph_can_pack_are_refused():
    if torch.cuda.is_available():
        pytest.skip("the stand-in backend syncs")
    group = CacheGroup(block_size=2, num_blocks=7)
    builder = InputsBuilder(
        BatchConfig(max_batch_size=3, max_tokens=3, max_seq_len=8, groups=[group])
    )
    attention, cache = Attention(1, 1, 4, backend=OverPackedKeys), torch.zeros(2, 7, 2, 1, 4)
    runner = GraphRunner(builder, lambda inputs, x: attention(x, x, x, inputs, tuple(cache)), [3])
    inputs = builder.decode([6] * 3, block_ids=[[1, 2, 3, own] for own in (4, 5, 6)])
    with pytest.raises(UnsupportedError, match="room for 14; these rows share blocks and see 21"):
        runner.run(inputs, x=torch.zeros(3, 1, 4))


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("cu_seqlens", [0, 4, 6]),
        ("cu_seqlens", [0, 5, 3]),
        ("cu_seqlens", [-1, 2, 5]),
        ("kv_lengths", [9, 3]),
        ("kv_lengths", [1, 3]),
        ("kv_lengths", [2]),
    ],
)
def test_hand_filled_lengths_are_checked_before_a_kernel_trusts_them(field, values):
    config = BatchConfig(max_batch_size=2, max_tokens=5, max_seq_len=8, device="cpu")
    built = InputsBuilder(config).prefill([2, 3])
    inputs = type(built)(
        device="cpu", cu_seqlens=built.cu_seqlens, kv_lengths=built.kv_lengths, total_tokens=5
    )
    assert [lengths.tolist() for lengths in host_lengths(inputs, 8)] == [[0, 2, 5], [2, 3]]
    setattr(inputs, field, torch.tensor(values, dtype=torch.int32))
    with pytest.raises(ValueError, match=f"{field} must"):
        host_lengths(inputs, 8)


@pytest.mark.parametrize(
    ("backend", "name", "dtype", "message"),
    [
        ("varlen", "soft cap", torch.float16, "no soft cap"),
        ("varlen", "absorbed MLA", torch.float16, "no absorbed MLA"),
        ("varlen", "head size 320", torch.float16, "up to 256, not 320"),
        ("varlen", "prefill", torch.float32, "16-bit floats, not torch.float32"),
        ("varlen", "prefill", torch.float16, "needs a CUDA device"),
        ("flashinfer", "encoder window", torch.float16, "no window on a non-causal layer"),
        ("flashinfer", "absorbed MLA, window and LSE", torch.float16, "no window for absorbed"),
        ("flashinfer", "absorbed MLA, 656 bytes", torch.float16, "656-byte format"),
        ("flashinfer", "head size 80", torch.float16, "not keys of 80 with values of 80"),
        ("flashinfer", "prefill", torch.float32, "16-bit floats, not torch.float32"),
        ("flashinfer", "prefill", torch.float16, "needs a CUDA device"),
    ],
)
def test_refuses_by_name(backend, name, dtype, message):
    with pytest.raises(UnsupportedError, match=message):
        check_case(backend, CASES[name], device="cpu", dtype=dtype)


def test_a_host_plan_of_hand_filled_inputs_is_refused_in_a_capture(graph_device):
    inputs = InputsBuilder(BatchConfig(2, 5, 8, device=graph_device)).prefill([2, 3]).clone()
    with (
        pytest.raises(UnsupportedError, match="StaticInputs"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        host_lengths(inputs, 8)
