"""Random tensors for one step of a case, and what must come of them."""

from dataclasses import dataclass

import torch

from attn_inputs.backends import KVCache
from attn_inputs.schema.config import Group
from attn_inputs.testing.cases import Case
from attn_inputs.testing.random_batches import Batch, first_visible
from attn_inputs.testing.reference import dense_attention, mla_entries, quantised

_NAN_BYTE = 0xFF  # NaN as float8, and as any byte of a wider float
# Neither is a power of two, and V's is so small that its largest values are clamped.
_KV_SCALES = (0.023, 0.007)


@dataclass(frozen=True)
class StepData:
    batch: Batch
    tensors: dict[str, torch.Tensor]  # q, and unless the case is read-only, k and v
    constants: dict[str, torch.Tensor]  # sinks and kv_scales, which are the same in every step
    # k_cache and v_cache, MLA's one cache, or nothing. Every slot that no row can see holds NaN.
    cache_before: list[torch.Tensor]
    cache_after: list[torch.Tensor]
    expected: torch.Tensor
    expected_lse: torch.Tensor


def make_step(
    case: Case,
    batch: Batch,
    group: Group | None,
    dtype: torch.dtype,
    device: torch.device,
    generator: torch.Generator,
) -> StepData:
    """`group` is the last of the batch's groups, or None with no cache."""
    tokens = sum(batch.input_lengths)
    keys = tokens + sum(batch.prefix_lengths)
    shapes = [
        (tokens, case.num_heads, case.head_dim),
        (keys, case.num_kv_heads, case.head_dim),
        (keys, case.num_kv_heads, case.v_head_dim or case.head_dim),
    ]
    if case.is_mla:
        shapes = [(tokens, case.num_heads, 576), (keys, 1, 512), (keys, 1, 64)]
    q, k, v = (torch.randn(shape, generator=generator, device="cpu").to(dtype) for shape in shapes)
    if case.cache_format == "mla_fp8":  # so that a token's tiles get different scales
        k *= 2.0 ** -(torch.arange(512, device="cpu") // 128)
    stored, seen = _stored_and_seen(case, k, v)
    constants = {}
    if case.sinks:
        constants["sinks"] = torch.linspace(-2, 6, case.num_heads, device="cpu").float()
    if case.cache_format == "fp8_cache":
        constants["kv_scales"] = torch.tensor(_KV_SCALES, dtype=torch.float32, device="cpu")
    expected, expected_lse = dense_attention(
        *(q, *seen, batch.input_lengths, batch.prefix_lengths),
        scale=case.scale,
        causal=case.causal,
        window=case.window,
        softcap=case.softcap,
        sinks=constants.get("sinks"),
        return_lse=True,
    )
    before, after = [], []
    if group is not None:
        old, new = _slots(batch, group)
        after = [_cache(x, old | new, group) for x in stored]
        before = [_cache(x, old | new if case.read_only else old, group).to(device) for x in stored]
        k, v = k[list(new)], v[list(new)]
    tensors = {"q": q} if case.read_only else {"q": q, "k": k, "v": v}
    tensors = {name: x.to(device) for name, x in tensors.items()}
    if case.strided:
        tensors = {name: _among_nans(x) for name, x in tensors.items()}
    constants = {name: x.to(device) for name, x in constants.items()}
    return StepData(batch, tensors, constants, before, after, expected, expected_lse)


def live_cache(case: Case, step: StepData) -> list[torch.Tensor]:
    """The tensors that every step's `cache_before` is loaded into."""
    return [
        x.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)
        if case.strided
        else x.clone()
        for x in step.cache_before
    ]


def _stored_and_seen(
    case: Case, k: torch.Tensor, v: torch.Tensor
) -> tuple[list[torch.Tensor], KVCache]:
    """What the cache holds of each key, and the keys and values that this stands for."""
    if case.cache_format == "plain":
        return [k, v], (k, v)
    if case.cache_format == "fp8_cache":
        k_scale, v_scale = torch.tensor(_KV_SCALES, dtype=torch.float32, device="cpu")
        k, v = quantised(k, k_scale), quantised(v, v_scale)
        return [k, v], (k.double() * k_scale, v.double() * v_scale)
    entries = keys = torch.cat([k, v], -1)
    if case.cache_format == "mla_fp8":
        entries, keys = mla_entries(keys)
    return [entries], (keys, keys[..., :512])


def _among_nans(x: torch.Tensor) -> torch.Tensor:
    """The same values, as the middle third of a wider projection."""
    others = torch.full_like(x, torch.nan)
    return torch.cat([others, x, others], 1).chunk(3, 1)[1]


def _slots(batch: Batch, group: Group) -> tuple[dict[int, int], dict[int, int]]:
    """From packed key to cache slot: for the cached keys in view, and for the new ones."""
    old: dict[int, int] = {}
    new: dict[int, int] = {}
    start = 0
    rows = zip(batch.input_lengths, batch.prefix_lengths, batch.block_ids_by_group[-1], strict=True)
    for length, prefix, blocks in rows:
        for position in range(first_visible(prefix, group.window), prefix + length):
            block, offset = divmod(position, group.block_size)
            slot = blocks[block] * group.block_size + offset
            (old if position < prefix else new)[start + position] = slot
        start += prefix + length
    return old, new


def _cache(packed: torch.Tensor, slots: dict[int, int], group: Group) -> torch.Tensor:
    cache = packed.new_empty(group.num_blocks * group.block_size, *packed.shape[1:])
    cache.view(torch.uint8).fill_(_NAN_BYTE)[list(slots.values())] = packed.view(torch.uint8)[
        list(slots)
    ]
    return torch.unflatten(cache, 0, (-1, group.kernel_block_size))
