"""The Triton kernel behind `merge_attention`."""

import triton
import triton.language as tl
from torch import Tensor

from attn_inputs.kernels.launch import Kernel, Launch, await_previous_kernel, jit

_ELEMENTS_PER_PROGRAM = 2048


@jit()
def _load_part(
    output: tl.tensor, lse: tl.tensor, strides: tl.tuple, cells: tl.tuple, DIM: tl.constexpr
) -> tl.tuple:
    """Where the part had no keys, its output reads as zeros."""
    tokens, heads, dims, live = cells
    lse = tl.load(lse + tokens * strides[3] + heads * strides[4], live, 0.0)
    output += (tokens * strides[0] + heads * strides[1])[:, None] + dims * strides[2]
    values = tl.load(output, live[:, None] & (dims < DIM), 0.0)
    return tl.where((lse == float("-inf"))[:, None], 0.0, values), lse


@jit(sizes=["count"])
def _merge(
    a: tl.tensor,
    a_lse: tl.tensor,
    b: tl.tensor,
    b_lse: tl.tensor,
    output: tl.tensor,
    lse: tl.tensor,
    a_strides: tl.tuple,  # the output's three, then the LSE's two
    b_strides: tl.tuple,
    count: int,  # tokens × heads
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VECTORS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    vectors = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    dims, live = tl.arange(0, triton.next_power_of_2(DIM)).to(tl.int64)[None, :], vectors < count
    cells = (vectors // HEADS, vectors % HEADS, dims, live)
    a, a_lse = _load_part(a, a_lse, a_strides, cells, DIM)
    b, b_lse = _load_part(b, b_lse, b_strides, cells, DIM)
    lead = tl.where(a_lse == b_lse, 0.0, a_lse - b_lse)  # both may be −inf
    values = a * tl.sigmoid(lead)[:, None] + b * tl.sigmoid(-lead)[:, None]
    tl.store(output + vectors[:, None] * DIM + dims, values, live[:, None] & (dims < DIM))
    tl.store(lse + vectors, tl.maximum(a_lse, b_lse) + tl.log(1 + tl.exp(-tl.abs(lead))), live)


def plan_merge(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> Launch:
    tokens, heads, dim = b.shape
    vectors = max(_ELEMENTS_PER_PROGRAM // triton.next_power_of_2(dim), 1)
    strides = a.stride() + a_lse.stride(), b.stride() + b_lse.stride()
    programs = triton.cdiv(tokens * heads, vectors)
    return Kernel(_merge, b.device).bind(programs, *strides, tokens * heads, heads, dim, vectors)
