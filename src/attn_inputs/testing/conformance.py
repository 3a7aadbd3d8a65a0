"""Runs a backend through the cases and compares it with the dense reference."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import torch

from attn_inputs.attention import Attention, MLAAttention
from attn_inputs.backends import Backend, UnsupportedError
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.runner import GraphRunner
from attn_inputs.schema.config import BatchConfig, CacheGroup
from attn_inputs.step.builder import InputsBuilder
from attn_inputs.testing.cases import CASES, Case
from attn_inputs.testing.random_batches import place_blocks
from attn_inputs.testing.step_data import StepData, live_cache, make_step
from attn_inputs.testing.sync import no_sync

# Absolute and relative, for inputs of unit variance.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_Results: TypeAlias = tuple[torch.Tensor, ...]  # the output, and the LSE if the case has it


@dataclass(frozen=True)
class Report:
    """What `check_backend` found."""

    passed: list[str] = field(default_factory=list)  #: The cases' names.
    refused: dict[str, str] = field(default_factory=dict)  #: Each case, and the backend's reason.


def check_backend(
    backend: str | type[Backend],
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    page_size: int = 16,
    cases: Mapping[str, Case] = CASES,
) -> Report:
    """Run `check_case` on every case. A backend may refuse some, but not all of them."""
    report = Report()
    for name, case in cases.items():
        try:
            check_case(backend, case, device=device, dtype=dtype, page_size=page_size)
        except UnsupportedError as refusal:
            report.refused[name] = str(refusal)
        except Exception as error:
            error.add_note(f"in the case {name!r}")
            raise
        else:
            report.passed.append(name)
    if not report.passed:
        raise AssertionError(f"the backend passed no case; it refused {report.refused}")
    return report


def check_case(
    backend: str | type[Backend],
    case: Case,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    page_size: int = 16,
) -> None:
    """Raise `AssertionError` if an output, a graph's padding or the cache comes out wrong.

    `device` defaults to CUDA where there is one, and `dtype` to float16 there, else float32. MLA's
    cache takes only 16 bits, so its cases use float16 in place of a wider type.
    """
    if not case.steps:
        raise ValueError("the case has no steps")
    if dtype not in (None, *_TOLERANCES):
        raise ValueError(f"dtype must be one of {', '.join(map(str, _TOLERANCES))}, not {dtype}")
    config = _config(case, device, page_size)
    device = torch.device(config.device)
    dtype = dtype or (torch.float16 if device.type == "cuda" else torch.float32)
    if case.is_mla and dtype.itemsize > 2:
        dtype = torch.float16
    group, generator = config.groups[-1] if case.cached else None, torch.Generator().manual_seed(0)
    steps = [
        make_step(case, place_blocks(batch, config, seed), group, dtype, device, generator)
        for seed, batch in enumerate(case.steps)
    ]
    harness = _Harness(backend, case, config, steps[0])
    for step in steps:
        harness.run(step)()
    if case.queued and device.type == "cuda":
        with no_sync():
            checks = [harness.run(steps[0])]
        # The GPU is still held, so a plan that reuses its pinned memory spoils an earlier step.
        checks += [harness.run(step) for step in steps[1:]]
        for check in checks:
            check()


def _config(case: Case, device: str | torch.device | None, page_size: int) -> BatchConfig:
    """The layer uses group 1, so that reading group 0's tables shows."""
    rows = max(len(batch.input_lengths) for batch in case.steps) + 1
    lengths = [
        [sum(row) for row in zip(batch.input_lengths, batch.prefix_lengths, strict=True)]
        for batch in case.steps
    ]
    size = page_size * case.pages_per_block
    blocks = max(map(sum, lengths)) // size + rows + 2
    groups = [
        CacheGroup(block_size=size, num_blocks=blocks),
        CacheGroup(
            block_size=size, num_blocks=blocks, kernel_block_size=page_size, window=case.window
        ),
    ]
    return BatchConfig(
        max_batch_size=rows,
        max_tokens=max(sum(batch.input_lengths) for batch in case.steps) + rows,
        max_seq_len=max(max([1, *row]) for row in lengths),
        groups=groups if case.cached else [],
        device=device,
    )


class _Harness:
    """One layer with its builder and cache, run eagerly or by a `GraphRunner`."""

    def __init__(
        self, backend: str | type[Backend], case: Case, config: BatchConfig, first: StepData
    ) -> None:
        self._cache, self._has_lse = live_cache(case, first), case.lse
        self._attention = _layer(backend, case, self._cache, first.constants)
        self._builder = InputsBuilder(config)
        self._padding_is_right = torch.ones((), dtype=torch.bool, device=config.device)
        self._forward: Callable[..., _Results] = self._attend
        if case.replayed:
            sizes, counts = [config.max_batch_size], [config.max_tokens]
            runner = GraphRunner(
                self._builder, self._attend_padded, sizes, counts, outputs="tokens"
            )
            self._forward = runner.run

    def run(self, step: StepData) -> Callable[[], None]:
        """Enqueue the step, with no sync, and return the check of its results."""
        for live, before in zip(self._cache, step.cache_before, strict=True):
            live.copy_(before)
        results = self._forward(step.batch.build(self._builder), **step.tensors)
        caches = [live.clone() for live in self._cache]
        padding_is_right = self._padding_is_right.clone()
        return lambda: _compare(step, results, caches, padding_is_right)

    def _attend(self, inputs: PyAttentionInputs, **tensors: torch.Tensor) -> _Results:
        result = self._attention(tensors["q"], tensors.get("k"), tensors.get("v"), inputs)
        if isinstance(result, tuple) != self._has_lse:
            raise AssertionError("the backend must return the LSE if, and only if, `spec.lse`")
        return result if self._has_lse else (result,)

    def _attend_padded(self, inputs: PyAttentionInputs, **tensors: torch.Tensor) -> _Results:
        is_padding = (inputs.batch_id_per_token_device < 0)[:, None]
        poisoned = {n: x.masked_fill(is_padding[..., None], torch.nan) for n, x in tensors.items()}
        output, *lse = results = self._attend(inputs, **poisoned)
        is_empty = (output == 0).all(-1) & (lse[0].isneginf() if lse else True)
        self._padding_is_right.copy_((is_empty | ~is_padding).all())
        # Whoever is given this memory next, and leaves some unwritten, finds NaN there.
        copies = tuple(result.clone() for result in results)
        for result in results:
            result.fill_(torch.nan)
        return copies


def _layer(
    backend: str | type[Backend],
    case: Case,
    cache: list[torch.Tensor],
    constants: dict[str, torch.Tensor],
) -> Callable[..., Any]:
    """Called with q, k, v and the inputs."""
    shared: dict[str, Any] = {"scale": case.scale, "window": case.window, "backend": backend}
    options: dict[str, Any] = {"return_lse": case.lse, **constants}
    if case.is_mla:
        mla = MLAAttention(case.num_heads, group=1, **shared)
        return partial(mla, kv_cache=cache[0], **options)
    attention = Attention(
        *(case.num_heads, case.num_kv_heads, case.head_dim),
        v_head_dim=case.v_head_dim,
        causal=case.causal,
        softcap=case.softcap,
        group=1 if case.cached else 0,
        **shared,
    )
    return partial(attention, cache=(cache[0], cache[1]) if cache else None, **options)


def _compare(
    step: StepData, results: _Results, caches: list[torch.Tensor], padding_is_right: torch.Tensor
) -> None:
    batch, dtype = step.batch, step.tensors["q"].dtype
    where = (
        f"{batch.phase} with input_lengths={list(batch.input_lengths)} and "
        f"prefix_lengths={list(batch.prefix_lengths)}"
    )
    wanted = ("output", dtype, step.expected), ("LSE", torch.float32, step.expected_lse)
    for result, (name, result_dtype, expected) in zip(results, wanted, strict=False):
        if result.dtype != result_dtype or not result.is_contiguous():
            raise AssertionError(f"{where}: the {name} must be a contiguous {result_dtype} tensor")
        tolerance = max(_TOLERANCES[dtype], _TOLERANCES[result_dtype])
        torch.testing.assert_close(
            result.to("cpu", torch.float64),
            expected,
            atol=tolerance,
            rtol=tolerance,
            msg=f"{where}: the {name} differs from the dense reference. {{}}".format,
        )
    if not padding_is_right:
        raise AssertionError(
            f"{where}: the output of the graph's padding is not zero, or its LSE is not −inf"
        )
    for cache, expected in zip(caches, step.cache_after, strict=True):
        if not torch.equal(cache.cpu().view(torch.uint8), expected.view(torch.uint8)):
            raise AssertionError(f"{where}: the cache must gain the new tokens and nothing else")
