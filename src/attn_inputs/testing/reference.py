"""Attention by its definition. It shares no code with the backends that it judges."""

from collections.abc import Sequence
from typing import Any

import torch


def dense_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    input_lengths: Sequence[int],
    prefix_lengths: Sequence[int] | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """What `Attention` should return, computed a row at a time in float64 on the CPU.

    `q` is T × heads × dim. `k` and `v` are keys × kv_heads × dim, and hold each row's prefix
    followed by its new tokens, row after row. With `return_lse` it returns the LSE too.
    """
    q_lengths = [int(length) for length in input_lengths]
    prefixes = [0] * len(q_lengths) if prefix_lengths is None else map(int, prefix_lengths)
    kv_lengths = [prefix + length for prefix, length in zip(prefixes, q_lengths, strict=True)]
    q, k, v = (tensor.to("cpu", torch.float64) for tensor in (q, k, v))
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale

    outputs, lses = [q.new_empty(0, q.shape[1], v.shape[2])], [q.new_empty(0, q.shape[1])]
    rows = zip(*map(torch.split, (q, k, v), (q_lengths, kv_lengths, kv_lengths)), strict=True)
    for queries, keys, values in rows:
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        key_positions = torch.arange(len(keys), device="cpu")
        distance = key_positions[len(keys) - len(queries) :, None] - key_positions
        if causal:
            scores.masked_fill_(distance < 0, -torch.inf)
        if window is not None:
            scores.masked_fill_(distance.abs() >= window, -torch.inf)
        if sinks is not None:  # one more key, whose value is zeros
            logits = sinks.to(scores)[:, None, None].expand(-1, len(queries), 1)
            scores = torch.cat([scores, logits], -1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(keys)], values))
        lses.append(scores.logsumexp(-1).T)
    return (torch.cat(outputs), torch.cat(lses)) if return_lse else torch.cat(outputs)


def quantised(x: torch.Tensor, scale: torch.Tensor | float) -> torch.Tensor:
    """What a float8_e4m3fn cache stores of `x`. Times `scale`, it is what attention sees."""
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def mla_entries(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Of … × 576 values: their … × 656 bytes in FlashMLA's format, and what those stand for."""
    tiles, rope = x[..., :512].double().unflatten(-1, (4, 128)), x[..., 512:].bfloat16()
    scales = (tiles.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-4).log2().ceil().exp2().float()
    codes = quantised(tiles, scales)
    parts = (codes.flatten(-2), scales.flatten(-2), rope.contiguous())
    entries = torch.cat([part.view(torch.uint8) for part in parts], -1)
    return entries, torch.cat([(codes.double() * scales).flatten(-2), rope.double()], -1)
