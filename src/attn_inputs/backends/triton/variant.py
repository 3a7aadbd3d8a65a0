"""The three kernels bound to one spec, tiling and cache layout, and their launches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attn_inputs.backends.protocol import AttentionSpec
from attn_inputs.backends.triton.kernel import attend, key_source, table_layout
from attn_inputs.backends.triton.merge import PARTIAL_EXTRA, merge
from attn_inputs.backends.triton.schedule import ITEM_SIZE, schedule
from attn_inputs.backends.triton.tiling import Tiling, dim_blocks, padded
from attn_inputs.backends.window import MAX_KEYS
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.kernels import hardware
from attn_inputs.kernels.launch import Kernel, Launch

Strides = tuple[int, ...]

_EAGER_UNSPLIT_KEYS = 1024  # splitting so few costs the host more than it saves the device
_MERGED_DIMS = 128  # of a value, that one program of `merge` takes


class Variant:
    def __init__(
        self, spec: AttentionSpec, tiling: Tiling, k_strides: Strides, v_strides: Strides
    ) -> None:
        self.spec, self._tiling, self._reach = spec, tiling, spec.reach
        self._group = spec.num_heads // spec.num_kv_heads
        programs = hardware.describe(spec.device).processors * tiling.programs_per_processor
        self._target = max(1, programs // spec.num_kv_heads)  # items that fill the device
        v_block = padded(spec.v_head_dim)
        # Room for the most that any lengths could make, wrong ones too.
        slots = self._target * (1 + tiling.tails) * spec.num_kv_heads
        self.partials_size = slots * tiling.queries * (v_block + PARTIAL_EXTRA.value)
        self.merges_per_item = spec.num_kv_heads * -(-v_block // _MERGED_DIMS)

        tile = {"GROUP": self._group, "QUERIES": tiling.queries}
        output = {"KV_HEADS": spec.num_kv_heads, "V_DIM": spec.v_head_dim, "V_BLOCK": v_block}
        output |= {"SINKS": spec.sinks, "LSE": spec.lse}
        dim_main, dim_rest = dim_blocks(spec.head_dim)
        self._schedule = Kernel(
            schedule,
            spec.device,
            **tile,
            KEYS=tiling.keys,
            MIN_SPLIT_KEYS=tiling.min_split_keys,
            TAILS=tiling.tails,
            PAGED=spec.page_size is not None,
        )
        self.attend = Kernel(
            attend,
            spec.device,
            **tile,
            **output,
            DIM=spec.head_dim,
            DIM_MAIN=dim_main,
            DIM_REST=dim_rest,
            PARTS=tiling.parts,
            PAIRED=tiling.paired,
            PREFETCH=tiling.prefetch,
            KEYS=tiling.keys,
            PAGE=spec.page_size or 0,
            K_STRIDES=(0, *k_strides)[-4:],
            V_STRIDES=(0, *v_strides)[-4:],
            WINDOWED=spec.window is not None,
            CAPPED=spec.softcap is not None,
            FORMAT=spec.cache_format,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **({"maxnreg": tiling.registers} if tiling.registers else {}),
        )
        self.merge = Kernel(merge, spec.device, **tile, **output, DIMS=min(v_block, _MERGED_DIMS))

    def plan(self, inputs: PyAttentionInputs, q_strides: Strides, k_shape: torch.Size) -> "Step":
        """Enqueue the step's schedule."""
        step, launch, tensors = self._prepare(inputs, q_strides, k_shape)
        launch(*tensors)
        return step

    def compile(self, inputs: PyAttentionInputs, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Compile all three kernels for tensors like these, and run none."""
        step, launch, tensors = self._prepare(inputs, q.stride(), k.shape)
        partials, out = q.new_empty(1, dtype=torch.float32), q.new_empty(1)
        launch.compile(*tensors)
        optional = [partials] * step.optional
        step.attend.compile(q, k, v, key_source(k, inputs)[0], step.items, partials, out, *optional)
        step.merge.compile(step.items, partials, out, *optional[:2])

    def _prepare(
        self, inputs: PyAttentionInputs, q_strides: Strides, k_shape: torch.Size
    ) -> tuple["Step", Launch, tuple[Tensor, ...]]:
        """The step with its items unwritten, and the launch that writes them with its tensors."""
        spec, rows, tokens = self.spec, inputs.batch_size, inputs.total_tokens
        capacity, split_items = self._most_items(inputs)
        items = torch.empty((capacity, ITEM_SIZE.value), dtype=torch.int32, device=spec.device)
        table_strides, key_limit = table_layout(k_shape, inputs)
        cu_seqlens = inputs.cu_seqlens_device
        key_field = inputs.kv_lengths_device if spec.page_size else inputs.cu_kv_seqlens_device
        launch = self._schedule.bind(
            rows + 1,
            cu_seqlens.stride() + key_field.stride(),
            *(rows, tokens, min(key_limit, MAX_KEYS), capacity),
            *(self._target if split_items else 0, *self._reach),
        )
        step = Step(
            variant=self,
            items=items,
            split_items=split_items,
            output_shape=(tokens, spec.num_heads, spec.v_head_dim),
            scalars=(q_strides, table_strides, k_shape[0] - 1, *self._reach),
        )
        return step, launch, (items, cu_seqlens, key_field)

    def _most_items(self, inputs: PyAttentionInputs) -> tuple[int, int]:
        """Of any step within these scalars: all its items, and its leaders."""
        tiling, rows, tokens = self._tiling, inputs.batch_size, inputs.total_tokens
        # Each row, and the padding, may end in a part of a tile.
        tiles = tokens * self._group // tiling.queries + rows + 1
        tiles = min(tiles, tokens * -(-self._group // tiling.queries))
        longest = inputs.max_kv_seqlen
        splits = min(min(longest, self._reach.span(1)) // tiling.min_split_keys, self._target)
        if inputs.max_seqlen == 1 and not (inputs.is_cuda_graph or inputs.lengths_are_bounds):
            # An eager decode saves `merge`'s launch where no row has a large share of the keys.
            share = longest * self._target // max(inputs.context_total_kv_length, 1)
            splits = min(splits, share) if longest > _EAGER_UNSPLIT_KEYS else 0
        split_items = min(self._target, tiles * splits) if splits > 1 else 0
        return min(tiles + split_items, tiles * (max(splits, 1) + tiling.tails)), split_items


@dataclass
class Step:
    """A step's work items, and the launches that each of its layers makes over them."""

    variant: Variant
    items: Tensor
    split_items: int
    output_shape: tuple[int, int, int]
    scalars: tuple[object, ...]

    def __post_init__(self) -> None:
        variant, spec = self.variant, self.variant.spec
        programs = len(self.items) * spec.num_kv_heads
        # A spec with no use for the LSE, the sinks and the scales has None for all three.
        self.optional = 3 * (spec.lse or spec.sinks or spec.cache_format == "fp8_cache")
        unset = [None] * (3 - self.optional)
        scalars = (*unset, *self.scalars, spec.scale, spec.softcap or 0.0)
        self.attend = variant.attend.bind(programs, *scalars)
        self.merge = variant.merge.bind(self.split_items * variant.merges_per_item, *unset[:2])
        self._partials = variant.partials_size if self.split_items else 0
        self._unused = self.items.view(torch.float32)

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor,
        sinks: Tensor | None,
        kv_scales: Tensor | None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        out = q.new_empty(*self.output_shape)  # quicker than passing the tuple
        unused = self._unused
        partials = unused.new_empty(self._partials) if self._partials else unused
        if not self.optional:
            self.attend(q, k, v, table, self.items, partials, out)
            if self._partials:
                self.merge(self.items, partials, out)
            return out
        lse = unused.new_empty(*self.output_shape[:2]) if self.variant.spec.lse else None
        optional = [unused if x is None else x for x in (lse, sinks, kv_scales)]
        self.attend(q, k, v, table, self.items, partials, out, *optional)
        if self._partials:
            self.merge(self.items, partials, out, *optional[:2])
        return out if lse is None else (out, lse)
