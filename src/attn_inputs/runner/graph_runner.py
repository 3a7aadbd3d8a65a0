"""Choosing a bucket, capturing it on first use, and replaying it."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, SupportsIndex, TypeVar

import torch
import torch.distributed as dist

from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.kernels.compat import any_autocast
from attn_inputs.runner.buckets import Bucket, Buckets, TokenCount
from attn_inputs.runner.graph import BucketGraph, Model
from attn_inputs.runner.graph_set import GraphSet
from attn_inputs.runner.outputs import Per, check_per, cutter
from attn_inputs.runner.stats import RunnerStats
from attn_inputs.runner.tensors import Loose, check_per_token
from attn_inputs.schema.fields import PHASES, PhaseName, check_phase
from attn_inputs.step.builder import InputsBuilder

Output = TypeVar("Output")

_DECODE = PHASES.index("decode")


class GraphRunner(Generic[Output]):
    """Runs `forward(inputs, **tensors)` through the smallest captured graph that fits the step.

    What fits none runs eagerly. Tensors have one entry a token.

    Args:
        batch_sizes: The rows of the decode buckets.
        token_counts: The prefill buckets, each `(rows, tokens)`, or its tokens alone for the
            largest batch size. Verify steps of any lengths get buckets of these sizes too.
        outputs: What the outputs' first dimension counts, "tokens" or "rows": for all of them, or
            nested as they are.
        copy_outputs: If false the results are views, good until the next `run`.
        verify_length: Adds a bucket for each batch size, for verify steps with exactly this many
            tokens in every row.

    Attributes:
        stats: Its `RunnerStats`.
    """

    def __init__(
        self,
        builder: InputsBuilder,
        forward: Callable[..., Output],
        batch_sizes: Iterable[SupportsIndex],
        token_counts: Iterable[TokenCount] = (),
        outputs: Per = "tokens",
        copy_outputs: bool = True,
        *,
        verify_length: SupportsIndex | None = None,
    ) -> None:
        if not isinstance(builder, InputsBuilder) or not callable(forward):
            raise TypeError("GraphRunner takes an InputsBuilder, then the function to capture")
        check_per(outputs)
        self.stats = RunnerStats()
        self._buckets = Buckets(builder.config, batch_sizes, token_counts, verify_length)
        self._buffers = builder._buffers
        self._current_step = self._buffers.core.current_step
        self._follow_last_replay = (
            self._buffers.transport.ring.take_over
        )  # which may be on another stream
        self._model = Model(forward, outputs, copy_outputs)
        self._captured = GraphSet(self._buffers, self._buckets, self._model)
        self._lock = threading.RLock()
        self._buffers.runners.add(self)

    def bucket_for(
        self, phase: PhaseName, batch_size: int, total_tokens: int, verify_length: int | None = None
    ) -> Bucket | None:
        """The bucket that `run` would take for such a step, or None if it would run eagerly.

        `verify_length` is the tokens in each row of a verify step, if its rows are all alike.
        """
        check_phase(phase)
        return self._buckets.smallest(phase, batch_size, total_tokens, verify_length)

    def run(self, inputs: PyAttentionInputs, /, **tensors: torch.Tensor) -> Output:
        """Run the builder's current step, and return the real part of the outputs."""
        with self._lock:
            phase, rows, tokens, loose = self._current_step(inputs)
            if phase == _DECODE:
                bucket = self._buckets.decode_by_rows[rows]
            else:
                bucket = self._buckets.smallest(PHASES[phase], rows, tokens, common_length(inputs))
            output: Output = self._run(bucket, inputs, tensors, rows, tokens, loose)
            return output

    def run_in(
        self, bucket: Bucket | None, inputs: PyAttentionInputs, /, **tensors: torch.Tensor
    ) -> Output:
        """`run` in a given bucket, or eagerly for None: for ranks that must all take the same.

        A prefill bucket takes a step of any phase, and any bucket an empty step.
        """
        with self._lock:
            phase, rows, tokens, loose = self._current_step(inputs)
            if bucket is not None:
                if bucket not in self._buckets:
                    raise ValueError(f"{bucket} is not one of this runner's buckets")
                if rows and not _fits(inputs, PHASES[phase], bucket):
                    raise ValueError(
                        f"a {PHASES[phase]} step of {rows} rows and {tokens} tokens"
                        f" doesn't fit {bucket}"
                    )
                self._follow_last_replay()  # of this step, perhaps, in another phase's bucket
            output: Output = self._run(bucket, inputs, tensors, rows, tokens, loose)
            return output

    def capture(
        self, step: PyAttentionInputs | None = None, /, **example_tensors: torch.Tensor
    ) -> None:
        """Capture the buckets now. The examples give only names, dtypes and trailing shapes.

        The verify buckets of `token_counts` are left to their first use. Pass the current `step`
        if `forward` reads a carried object, or a field that the engine sets.
        """
        with self._lock:
            self._refuse_in_capture("capture")
            if self._captured.watch.is_stale():
                self._drop_stale_graphs()
            self._capture_missing(step, example_tensors)
            if self._captured.watch.is_stale():  # a warm-up regrew what an earlier graph uses
                self.reset()
                self._capture_missing(step, example_tensors)

    def reset(self) -> None:
        """Drop the graphs and free their memory. Each bucket is captured again when needed."""
        with self._lock:
            self._refuse_in_capture("reset")
            self._captured = GraphSet(self._buffers, self._buckets, self._model)
            if self._buffers.device.type == "cuda":
                torch.cuda.empty_cache()

    def _run(
        self,
        bucket: Bucket | None,
        inputs: PyAttentionInputs,
        tensors: dict[str, torch.Tensor],
        rows: int,
        tokens: int,
        loose: Loose,
    ) -> Any:
        if bucket is None:
            return self._run_eagerly(inputs, tensors, rows, tokens)
        watch = self._captured.watch
        if watch.dropped or (watch.probes and watch.is_stale()):
            self._drop_stale_graphs()
        graph = self._captured.graphs.get(self._captured.key(bucket) if any_autocast() else bucket)
        if graph is None:
            # One may be an earlier output that lies in what the capture is about to overwrite.
            tensors = self._copies(tensors, tokens)
            graph = self._captured.capture(bucket, tensors, inputs, self.stats)
        if rows and graph.relies_on:
            graph.check(inputs)
        if graph.has_tensors or tensors or loose is not None:
            graph.load(tensors, loose, tokens, graph.tokens)
        else:
            self._follow_last_replay()
        if graph.needs_step:
            self._prepare(graph, inputs)
        graph.replay()
        stats = self.stats
        stats.hits += 1
        stats.real_tokens += tokens
        stats.bucket_tokens += graph.tokens
        _ = inputs.batch_size  # raises if another thread has built a step meanwhile
        return graph.cut and graph.cut(rows, tokens)

    def _run_eagerly(
        self, inputs: PyAttentionInputs, tensors: Mapping[str, torch.Tensor], rows: int, tokens: int
    ) -> Any:
        forward, per, copy = self._model
        with torch.no_grad():
            # As in a replay, `forward` may write to its tensors, and finds them contiguous.
            outputs = forward(inputs, **self._copies(tensors, tokens))
        self.stats.eager += 1
        _ = inputs.batch_size  # as after a replay
        return cutter(outputs, per, rows, tokens, copy)(rows, tokens)

    def _copies(self, tensors: Mapping[str, torch.Tensor], tokens: int) -> dict[str, torch.Tensor]:
        check_per_token(tensors, tokens, self._buffers.device)
        dense = torch.contiguous_format
        return {name: tensor.clone(memory_format=dense) for name, tensor in tensors.items()}

    def _prepare(self, graph: BucketGraph, inputs: PyAttentionInputs) -> None:
        dropped = self._captured.watch.dropped
        before = len(dropped)
        graph.prepare(inputs)
        if len(dropped) > before:
            raise RuntimeError(
                "a plan dropped a tensor that a graph uses; return it from the plan, or update it"
                " in place"
            )

    def _capture_missing(
        self, step: PyAttentionInputs | None, examples: Mapping[str, torch.Tensor]
    ) -> None:
        from rich.console import Console
        from rich.progress import track

        captured, console = self._captured, Console(stderr=True)
        for bucket in track(
            self._buckets.to_capture_ahead,
            "Capturing graphs",
            console=console,
            transient=True,
            disable=not console.is_terminal,
        ):
            if captured.key(bucket) not in captured.graphs:
                captured.capture(bucket, examples, step, self.stats)

    def _drop_stale_graphs(self) -> None:
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise RuntimeError(
                "memory that the graphs use has been moved or freed. A capture runs forward's"
                " collectives, so one rank can't capture again alone: call reset() on every rank"
            )
        self.reset()

    def _refuse_in_capture(self, call: str) -> None:
        if self._buffers.core.in_capture():
            raise RuntimeError(f"{call} can't be called in a capture")


def common_length(inputs: PyAttentionInputs) -> int | None:
    """The tokens in each row of a step, if its rows are all alike."""
    longest = inputs.max_seqlen
    return longest if inputs.total_tokens == inputs.batch_size * longest else None


def _fits(inputs: PyAttentionInputs, phase: PhaseName, bucket: Bucket) -> bool:
    return (
        bucket.phase in (phase, "prefill")
        and inputs.batch_size <= bucket.batch_size
        and inputs.total_tokens <= bucket.total_tokens
        and bucket.verify_length in (None, common_length(inputs))
    )
