"""All that is assumed of FlashInfer: the arguments of its compiled modules.

The wrappers around those can't keep a backend's contract. Their `plan` waits for the GPU to reach
the plan before last, MLA's reads the pages back, and all want the pages packed anew on every step.
The modules are not public, so the release is checked. What they plan is passed back unread.
"""

import re
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from attn_inputs.backends.protocol import AttentionSpec, UnsupportedError
from attn_inputs.kernels import hardware
from attn_inputs.ops.mla_layout import LATENT, ROPE

RELEASES = ("0.7.6", "0.7.7")
HEAD_SIZES = {(64, 64), (128, 128), (256, 256), (512, 512), (192, 128)}  # of keys and of values
MAX_TABLE_TOKENS = (1 << 31) - 1  # the kernels count the table's slots in 32 bits
MLA_TILE = 64  # the queries, each one head of one token, that a program of the MLA kernel takes

_LARGEST_TILE = 128
_MLA_WORK_ITEMS = 16_384  # its schedule has room for so many, and nothing checks that


def check_installed() -> None:
    hint = f"it takes {' and '.join(RELEASES)}: pip install flashinfer-python=={RELEASES[-1]}"
    try:
        installed = import_module("flashinfer").__version__
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"the flashinfer backend needs {error.name}; {hint}") from error
    if re.split(r"\.post|\+", installed)[0] not in RELEASES:
        raise UnsupportedError(f"the flashinfer backend can't use FlashInfer {installed}; {hint}")


def is_hopper(device: torch.device) -> bool:
    return bool(import_module("flashinfer.utils").is_sm90a_supported(device))


def _sized_like(size: int, device: torch.device) -> Tensor:
    """Stands in for the scratch space, whose size planning checks and whose bytes it leaves."""
    return torch.empty(1, dtype=torch.uint8, device=device).expand(size or 1)


class Shape(NamedTuple):
    """What a plan keeps from one replay of a graph to the next."""

    rows: int
    tokens: int
    page_size: int
    decoding: bool  # each row has one query, even a row of padding


class Workspace(NamedTuple):
    scratch_bytes: int  # for the partial results of one call
    schedule_words: int  # int32, for one step


class Module:
    """fa2, which suits every step, or Hopper's fa3, which is faster on long prompts."""

    def __init__(self, spec: AttentionSpec, kv_dtype: torch.dtype, hopper: bool) -> None:
        self.spec, self.hopper = spec, hopper
        self._window_left, _ = spec.reach.as_flash_window()
        self._programs = 2 * hardware.describe(spec.device).processors
        self._any_scratch = _sized_like(1 << 50, spec.device)
        self._compiled = import_module("flashinfer.prefill").get_batch_prefill_module(
            "fa3" if hopper else "fa2",
            *(spec.dtype, kv_dtype, spec.dtype, torch.int32, spec.head_dim, spec.v_head_dim),
            0,  # no position encoding
            not hopper,  # fa2's windowed build also serves full layers, which saves a compilation
            spec.softcap is not None,
            False,  # no 16-bit accumulation
            False,  # no scale for each token
        )
        unused = ("custom_mask", "mask_indptr", "alibi_slopes", "prefix_len_ptr")
        unused_too = ("token_pos_in_items_ptr", "max_item_len_ptr")
        self._options = {
            "layout": 0,  # pages × page_size × heads × dim
            "window_left": self._window_left,
            "enable_pdl": hardware.describe(spec.device).overlaps_launches,
            "logits_soft_cap": spec.softcap or 0.0,
            "sm_scale": spec.scale,
            **{f"maybe_{name}": None for name in unused + unused_too},
            **dict.fromkeys(("scale_q", "scale_k", "scale_v")),
            **dict.fromkeys(("rope_scale", "rope_theta"), 1.0),
            **dict.fromkeys(("token_pos_in_items_len", "workspace_size"), 0),
        }

    def settings(self, shape: Shape, replayed: bool) -> tuple[int, ...]:
        """The last arguments of `workspace` and `plan`."""
        spec = self.spec
        settings = (
            *(shape.tokens, shape.rows, spec.num_heads, spec.num_kv_heads, shape.page_size),
            *(replayed, spec.head_dim, spec.v_head_dim, spec.causal, self._window_left),
        )
        if self.hopper:
            return settings
        # With queries enough for every program, whole rows save the merge and its scratch space.
        tiles = shape.tokens * spec.num_heads // _LARGEST_TILE
        whole_rows = (shape.rows * spec.num_kv_heads if shape.decoding else tiles) >= self._programs
        any_split_size, no_other_kernel = -1, 0
        queries_in_every_row, in_every_replay = int(shape.decoding), shape.decoding
        return (
            *settings,
            *(any_split_size, whole_rows, no_other_kernel, queries_in_every_row, in_every_replay),
        )

    def workspace(
        self, shape: Shape, lengths: list[Tensor], settings: tuple[int, ...]
    ) -> Workspace:
        """Enough for this step, and for all others of its shape if it is replayed."""
        if self.hopper:  # it has no such call, but its `plan` raises if this is too little
            tiles = self.spec.num_heads * (shape.tokens // _LARGEST_TILE + shape.rows)
            return Workspace(0, 7 * tiles + self._programs + 64)
        sizes = self._compiled.workspace_size(self._any_scratch, *lengths, *settings)
        return Workspace(sizes[0], -(-sizes[1] // 4))

    def plan(
        self,
        schedule: Tensor,
        pinned: Tensor,
        lengths: list[Tensor],  # on the host: running sums of queries and of pages; keys
        settings: tuple[int, ...],
    ) -> object:
        """Fill `schedule` through its pinned twin, and return what `run` needs to read it."""
        return self._compiled.plan(self._any_scratch, schedule, pinned, *lengths, *settings)

    def run(
        self,
        planned: tuple[Tensor, Tensor, object],  # scratch space, schedule and `plan`'s result
        tensors: tuple[Tensor, ...],  # q, k, v, cu_seqlens, first pages, pages, last lengths
        out: Tensor,
        lse: Tensor | None,  # base 2
        causal: bool,
    ) -> None:
        self._compiled.paged_run(
            *planned, *tensors, o=out, maybe_lse=lse, mask_mode=int(causal), **self._options
        )


class MlaModule:
    """The kernel for absorbed MLA. It reads where each row's pages start from its schedule."""

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec
        processors = hardware.describe(spec.device).processors
        self.max_tiles = _MLA_WORK_ITEMS - processors  # splitting keys adds up to one for each
        # `plan` raises if either is too little.
        self.workspace = Workspace(
            scratch_bytes=2 * processors * MLA_TILE * (LATENT * spec.dtype.itemsize + 4),
            schedule_words=9 * _MLA_WORK_ITEMS + 5 * (processors + 4),
        )
        self._scratch = _sized_like(self.workspace.scratch_bytes, spec.device)
        build = import_module("flashinfer.jit").gen_batch_mla_module(
            "fa3" if is_hopper(spec.device) else "fa2",
            *(spec.dtype, spec.dtype, spec.dtype, torch.int32, LATENT, ROPE),
            use_profiler=False,
        )
        # The adapter would copy each schedule, which is 0.6 MB, once more on the host.
        self._compiled = replace(build, post_load_adapter=None).build_and_load()

    def plan(
        self,
        schedule: Tensor,
        lengths: list[Tensor],  # on the host: running sums of queries, first pages, keys
        causal: bool,
    ) -> object:
        """Fill `schedule`, and return what `run` needs to read it."""
        pinned = torch.empty(len(schedule), dtype=torch.int32, device="cpu", pin_memory=True)
        planned = self._compiled.plan(
            self._scratch, schedule, pinned, *lengths, self.spec.num_heads, LATENT, causal
        )
        schedule.copy_(pinned, non_blocking=True)
        return planned[0]

    def run(
        self,
        planned: tuple[Tensor, Tensor, object],  # scratch space, schedule and `plan`'s result
        tensors: tuple[Tensor, ...],  # q's two parts, the cache's two, pages
        out: Tensor,
        lse: Tensor | None,  # a natural log
        causal: bool,
    ) -> None:
        spec, natural_log, no_scales = self.spec, True, (1.0, 1.0, None)
        self._compiled.run(
            *(*planned, *tensors, out, lse, int(causal)),
            *(spec.num_heads, spec.page_size, spec.scale, natural_log, *no_scales),
        )


# Layers with equal specs get the same object, and so share each step's plan.
shared_module = cache(Module)
shared_mla_module = cache(MlaModule)
