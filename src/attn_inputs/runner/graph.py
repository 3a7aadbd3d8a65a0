"""One bucket: its padded inputs, its graph and its outputs."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.container.plans import forget_results, host_plans
from attn_inputs.container.reading import capturing
from attn_inputs.container.tree import branch, map_leaves
from attn_inputs.runner.buckets import Bucket
from attn_inputs.runner.capture import Pool, naming_the_line
from attn_inputs.runner.outputs import Cut, Per, cutter
from attn_inputs.runner.replay import first_replay
from attn_inputs.runner.tensors import PhaseTensors
from attn_inputs.schema.fields import CARRIED
from attn_inputs.step.step_buffers import StepBuffers

_REQUESTS = "request_indices"
_calling = threading.local()  # which torch.compile can read, unlike a ContextVar


def bucket_in_forward() -> Bucket | None:
    """The bucket that this thread is calling `forward` for, in a step or ahead of any."""
    return getattr(_calling, "bucket", None)


class Model(NamedTuple):
    """What all of a runner's graphs run, and how its outputs are handed back."""

    forward: Callable[..., Any]
    per: Per
    copy_outputs: bool


class BucketGraph:
    """With no `pool`, on the CPU, a replay calls `forward` under a capture's rules.

    Attributes:
        cut: Gives the real part of the last replay's outputs; None if `forward` returns None.
        relies_on: What `check` must find in each step, by name.
        needs_step: Whether `prepare` must be called before a replay.
    """

    cut: Cut | None

    def __init__(
        self,
        bucket: Bucket,
        buffers: StepBuffers,
        fixed: PhaseTensors,
        model: Model,
        pool: Pool | None,
        step: PyAttentionInputs | None,
    ) -> None:
        self.load, self.has_tensors = fixed.load, fixed.has_tensors
        self.tokens = tokens = bucket.total_tokens
        self._bucket, self._core, self._model = bucket, buffers.core, model
        self._device = buffers.device
        self._pool = pool  # which has lent the graph its cuBLAS workspace
        self._tensors, loose = fixed.zeroed(tokens)

        def padded_inputs(rows: int) -> PyAttentionInputs:
            inputs = buffers.captured_inputs(
                bucket.phase, rows, tokens, bucket.verify_length, loose
            )
            if step is not None:
                _carry(step, inputs)
            return inputs

        self._inputs = padded_inputs(bucket.batch_size)
        self._reads: set[str] = set()
        devices = [buffers.device] if buffers.device.type == "cuda" else []
        with buffers.blanked(), torch.random.fork_rng(devices), naming_the_line(bucket):
            if _hides_what_outputs_count(bucket):
                self._call(padded_inputs(bucket.batch_size - 1))
            if pool is None:
                self._graph, self.cut = None, self._call(self._inputs)
            else:
                self._graph, self.cut = pool.capture(partial(self._call, self._inputs))
        forget_results(self._inputs)
        self.needs_step = bool(host_plans(self._inputs)) or pool is None
        frozen = () if pool is None else self._reads.intersection(CARRIED)
        # Rebuilt, so that a later change to one of the step's dicts or lists shows.
        self.relies_on = {
            name: map_leaves(lambda x: x, getattr(self._inputs, name)) for name in frozen
        }
        if _REQUESTS in self._reads:
            self.relies_on[_REQUESTS] = None

    def replay(self) -> None:
        """Enqueue the work. For a recorded graph, a quicker call then takes this method's place."""
        if self._graph is None:
            self.cut = self._call(self._inputs)
        else:
            self.replay = first_replay(self._graph, self._device)  # type: ignore[method-assign]

    def check(self, step: PyAttentionInputs) -> None:
        for name, frozen in self.relies_on.items():
            if name == _REQUESTS:
                if step.request_indices_device is None:
                    raise ValueError("forward uses request_indices, but this step has none")
            elif not _is_same(frozen, found := getattr(step, name)):
                raise ValueError(
                    f"forward read inputs.{name} as {frozen!r:.80} when its graph was captured, and"
                    f" this step has {found!r:.80}, which a replay would not see. Read it in"
                    " inputs.planned(key, fn), which runs before each replay"
                )

    def prepare(self, step: PyAttentionInputs) -> None:
        _carry(step, self._inputs)
        for plan in host_plans(self._inputs):
            plan.refresh(self._inputs)

    def _call(self, inputs: PyAttentionInputs) -> Cut | None:
        forward, per, copy = self._model
        before, _calling.bucket = bucket_in_forward(), self._bucket
        try:
            with capturing(self._core) as self._reads, torch.no_grad():
                padded = forward(inputs, **self._tensors)
        finally:
            _calling.bucket = before
        return None if padded is None else cutter(padded, per, inputs.batch_size, self.tokens, copy)


def _carry(step: PyAttentionInputs, inputs: PyAttentionInputs) -> None:
    for name in CARRIED:
        setattr(inputs, name, getattr(step, name))


def _is_same(frozen: Any, found: Any) -> bool:
    """A graph keeps a tensor's address, and anything else's value."""
    if frozen is found:
        return True
    if isinstance(frozen, torch.Tensor) and isinstance(found, torch.Tensor):
        return frozen.is_set_to(found) and frozen.dtype == found.dtype
    if type(frozen) is not type(found):
        return False
    if (parts := branch(frozen)) and (others := branch(found)):
        return parts.children.keys() == others.children.keys() and all(
            _is_same(part, others.children[name]) for name, part in parts.children.items()
        )
    return (frozen == found) is True


def _hides_what_outputs_count(bucket: Bucket) -> bool:
    """With as many rows as tokens, a wrong `outputs=` shows only in a call with fewer rows."""
    ragged = bucket.phase != "decode" and bucket.verify_length is None
    return ragged and bucket.batch_size == bucket.total_tokens > 1
