"""Runs a step's plan. Masks are always explicit, since some devices reject `is_causal`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self

import torch

from attn_inputs.backends.protocol import FEATURES, AttentionSpec, KVCache
from attn_inputs.backends.results import finish
from attn_inputs.backends.sdpa import plan
from attn_inputs.backends.sdpa.keys import gather_keys
from attn_inputs.backends.sdpa.runs import Run
from attn_inputs.backends.sdpa.split import holds_scores
from attn_inputs.backends.sdpa.tile import Tile
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.ops.dispatch import without_autocast


class SdpaBackend:
    """A small cacheless batch is one call under its block-diagonal mask; the rest are split."""

    features = frozenset(FEATURES)

    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        # Where an LSE is needed, every result below is wide and has it as one more column.
        self._has_lse = spec.lse or spec.sinks
        self._wide = torch.promote_types(spec.dtype, torch.float32)

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        inputs: PyAttentionInputs,
        cache: KVCache | None,
        *,
        sinks: torch.Tensor | None = None,
        kv_scales: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        k, v = cache or (k, v)
        step = self._plan(inputs, k.shape[0])
        with _without_cudnn(), without_autocast(self._spec.device), torch.no_grad():
            if isinstance(step, torch.Tensor):
                result = self._attend_whole(q, k, v, step)
            elif isinstance(step, tuple):
                result = self._attend_runs(q, k, v, step)
            else:
                result = self._attend_tiles(q, (k, v), kv_scales, inputs, step)
            if not self._has_lse:
                return result
            finished = finish(self._spec, result[..., :-1], result[..., -1], sinks)
        if isinstance(finished, tuple):
            return finished[0].to(q.dtype).contiguous(), finished[1].float().contiguous()
        return finished.to(q.dtype).contiguous()

    def _plan(self, inputs: PyAttentionInputs, held: int) -> plan.Plan:
        on_device = plan.plans_on_device(inputs)
        key = (SdpaBackend, self._spec, held, on_device)
        if on_device:
            make = partial(plan.make_plan, spec=self._spec, held=held)
            return inputs.planned(key, make, on_device=True)
        return inputs.planned(key, _LatestPlan(self._spec, held)).plan

    def _attend_whole(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        # A masked NaN would reach every row. So it is taken out of the keys and values, and put
        # back in the outputs of just the queries that see it.
        is_bad = ~_is_finite(k, v)
        k, v = (x.masked_fill(is_bad[:, None, None], 0) for x in (k, v))
        output = self._attend_finite(q.contiguous(), k, v, mask).contiguous()
        output.masked_fill_(_any(mask & is_bad)[:, None, None], torch.nan)
        has_no_keys = ~_any(mask)[:, None, None]
        output.masked_fill_(has_no_keys, 0)
        if self._has_lse:
            output[..., -1:].masked_fill_(has_no_keys, -torch.inf)
        return output

    def _attend_runs(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, runs: tuple[Run, ...]
    ) -> torch.Tensor:
        # Runs are for the CPU, where looking at the values waits for nothing.
        attend = self._attend_finite if _is_finite(k, v).all() else self._attend_whole
        parts = [attend(q[queries], k[keys], v[keys], mask) for queries, keys, mask in runs]
        return torch.cat(parts).contiguous()

    def _attend_finite(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        """One call, for keys and values with no NaN or infinity. Tensors are tokens first."""
        repeats = self._spec.num_heads // self._spec.num_kv_heads
        if repeats > 1:
            k, v = (x.repeat_interleave(repeats, dim=1) for x in (k, v))
        q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
        return self._sdpa(q, k, v, mask)[0].transpose(0, 1)

    def _attend_tiles(
        self,
        q: torch.Tensor,
        source: KVCache,
        kv_scales: torch.Tensor | None,
        inputs: PyAttentionInputs,
        tiles: list[Tile],
    ) -> torch.Tensor:
        heads, kv_heads = self._spec.num_heads, self._spec.num_kv_heads
        repeats = heads // kv_heads
        shape = (len(q) + 1, heads, self._spec.v_head_dim + self._has_lse)
        output = q.new_zeros(shape, dtype=self._wide if self._has_lse else q.dtype)
        if self._has_lse:
            output[..., -1].fill_(-torch.inf)
        for tile in tiles:
            slots, mask = tile.slots_and_mask(inputs, self._spec, source[0].shape[0])
            by_head = (len(slots), -1, kv_heads, repeats, self._spec.head_dim)
            folded = q.index_select(0, tile.sources).view(by_head).transpose(1, 2).flatten(2, 3)
            keys, values = gather_keys(self._spec, source, kv_scales, slots)
            result = self._sdpa(folded, keys, values, mask)
            result = torch.unflatten(result, 2, (-1, repeats)).transpose(1, 2)
            output.index_copy_(0, tile.targets, result.reshape(-1, *output.shape[1:]))
        return output[:-1]

    def _sdpa(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        """Tensors are batch × heads × tokens × dim."""
        scale, softcap = self._spec.scale, self._spec.softcap
        if not holds_scores(self._spec):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, attn_mask=mask, is_causal=False, scale=scale
            )
        scores = (q.to(self._wide) @ k.to(self._wide).mT).mul_(scale / (softcap or 1))
        if softcap is not None:
            scores.tanh_().mul_(softcap)
        scores += torch.where(mask, 0, -torch.inf) if mask.dtype == torch.bool else mask
        output = scores.softmax(-1).to(v.dtype) @ v
        if not self._has_lse:
            return output
        return torch.cat([output.to(self._wide), scores.logsumexp(-1, keepdim=True)], -1)


class _LatestPlan:
    """Returns itself from `planned`, which lets the plan change shape from step to step."""

    plan: plan.Plan

    def __init__(self, spec: AttentionSpec, held: int) -> None:
        self._spec, self._held = spec, held

    def __call__(self, inputs: PyAttentionInputs) -> Self:
        self.plan = plan.make_plan(inputs, self._spec, self._held)
        return self


def _is_finite(k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """For each token. A sum takes one pass and no copy."""
    sums = torch.promote_types(k.dtype, torch.float32)
    return (k.sum((1, 2), dtype=sums) + v.sum((1, 2), dtype=sums)).isfinite()


def _any(mask: torch.Tensor) -> torch.Tensor:
    """`mask.any(-1)`, which the CPU does many times faster on bytes."""
    return mask.view(torch.uint8).amax(-1).bool()


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN builds a kernel for each new shape, and ragged steps have a new one every time."""
    if not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
