"""The operations again, from the formats' definitions, with no torch arithmetic."""

import math

import numpy as np

# The value of each non-negative e4m3fn code: 4 exponent bits with bias 7, 3 mantissa bits.
E4M3 = np.array(
    [(c & 7) / 2**9 if c < 8 else (8 + (c & 7)) * 2.0 ** (c // 8 - 10) for c in range(127)]
)
E4M3_NAN = 0x7F


def to_numpy(tensor):
    return tensor.cpu().double().flatten(1).contiguous().numpy()


def e4m3_codes(values):
    """The nearest code, and the even one of two that are equally near."""
    size = np.abs(values)
    above = np.searchsorted(E4M3, size).clip(1, 126)
    excess = (size - E4M3[above - 1]) - (E4M3[above] - size)
    codes = np.where((excess > 0) | ((excess == 0) & (above % 2 == 0)), above, above - 1)
    return np.where(np.isfinite(values), codes + 128 * np.signbit(values), E4M3_NAN).astype("u1")


def bfloat16_codes(values):
    mantissa, exponent = np.frexp(values)
    rounded = np.ldexp(np.rint(mantissa * 256), exponent - 8).astype("<f4")
    return (rounded.view("<u4") >> 16).astype("<u2")


def fp8_entries(kv_nope, kv_pe):
    """T × 656 bytes."""
    tiles = to_numpy(kv_nope).reshape(-1, 4, 128)
    largest = np.where(np.isfinite(tiles), np.abs(tiles), 0).max(axis=2, keepdims=True)
    scales = 2 ** np.ceil(np.log2(np.maximum(largest / 448, 1e-4)))
    values = e4m3_codes(tiles / scales).reshape(-1, 512)
    scales = scales.reshape(-1, 4).astype("<f4")
    return np.hstack([values, scales.view("u1"), bfloat16_codes(to_numpy(kv_pe)).view("u1")])


def fp8_values(entries):
    """The latent and RoPE values that T × 656 bytes stand for."""
    codes = entries[:, :512]
    scales = entries[:, 512:528].copy().view("<f4").repeat(128, axis=1)
    kv_nope = np.append(E4M3, np.nan)[codes & 127] * np.where(codes & 128, -1, 1) * scales
    return kv_nope, (entries[:, 528:].copy().view("<u2").astype("<u4") << 16).view("<f4")


def topk_softmax(logits, k):
    """Each token's weights and experts, from a list of lists."""
    weights, experts = [], []
    for row in logits:
        largest = max(row)
        total = math.fsum(math.exp(logit - largest) for logit in row)
        experts.append(sorted(range(len(row)), key=row.__getitem__, reverse=True)[:k])
        weights.append([math.exp(row[expert] - largest) / total for expert in experts[-1]])
    return weights, experts


def align(ids, num_experts, block_size):
    """The padded runs and their blocks' experts, from a flat list."""
    runs = {expert: [] for expert in range(num_experts)}
    for index, expert in enumerate(ids):
        runs.get(expert, []).append(index)
    tokens, owners = [], []
    for expert, run in runs.items():
        blocks = math.ceil(len(run) / block_size)
        tokens += run + [len(ids)] * (blocks * block_size - len(run))
        owners += [expert] * blocks
    return tokens, owners
