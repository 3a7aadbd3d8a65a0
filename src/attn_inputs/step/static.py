"""`StaticInputs`: fixed, padded buffers for engines that keep their own graph runner."""

from operator import index
from typing import NamedTuple

import torch

from attn_inputs.container.describe import phase_of
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.container.plans import host_plans
from attn_inputs.container.traced import real
from attn_inputs.schema.config import BatchConfig, checked_config
from attn_inputs.schema.fields import PhaseName, check_phase
from attn_inputs.step.fit import Size, rough_size_of, size_of
from attn_inputs.step.static_buffers import StaticBuffers


class _View(NamedTuple):
    inputs: PyAttentionInputs
    phase: PhaseName
    size: Size


def _bounded(name: str, value: int, limit_name: str, limit: int) -> int:
    if not 0 <= index(value) <= limit:
        raise ValueError(f"{name} is {value}, outside 0 to {limit_name}={limit}")
    return index(value)


class StaticInputs:
    """Capture graphs with a `view`, then `copy_from` each step before replaying one.

    `combo_positions_per_token` gives `combo_position_ids` a buffer, flat and token by token.
    """

    def __init__(self, config: BatchConfig, *, combo_positions_per_token: int = 0) -> None:
        per_token = _bounded("combo_positions_per_token", combo_positions_per_token, "limit", 64)
        with torch.inference_mode(False):
            self._buffers = StaticBuffers(checked_config(config), {"combo_position_ids": per_token})
        # Held for good: a graph needs its view's plans, whether or not the engine keeps the view.
        self._views: dict[tuple[object, ...], _View] = {}
        self._views_by_id: dict[int, _View] = {}
        self._views_by_plans: dict[int, _View] = {}

    @property
    def config(self) -> BatchConfig:
        """The config that sizes its buffers, and that a source must fit."""
        return self._buffers.config

    def view(
        self,
        batch_size: int,
        total_tokens: int,
        phase: PhaseName = "decode",
        max_seqlen: int | None = None,
    ) -> PyAttentionInputs:
        """The padded container to capture with. The same arguments give the same container.

        `max_seqlen` bounds a row's query tokens. It defaults to 1 in decode, else to all of them.
        """
        check_phase(phase)
        config = self.config
        rows = _bounded("batch_size", batch_size, "max_batch_size", config.max_batch_size)
        tokens = _bounded("total_tokens", total_tokens, "max_tokens", config.max_tokens)
        if max_seqlen is not None:
            max_seqlen = _bounded("max_seqlen", max_seqlen, "max_seq_len", config.max_seq_len)
        key = (phase, rows, tokens, max_seqlen)
        if key not in self._views:
            inputs = self._buffers.captured_inputs(phase, rows, tokens, max_seqlen)
            self._views[key] = view = _View(inputs, phase, size_of(inputs))
            self._views_by_id[id(inputs)] = self._views_by_plans[id(inputs._plans)] = view
        return self._views[key].inputs

    def copy_from(self, inputs: PyAttentionInputs, view: PyAttentionInputs | None = None) -> None:
        """Load any container as it is, in one launch, and reset the rest to padding.

        Host plans then run again for every view that the step fits. Name the `view` that will be
        replayed to plan for it alone, and to have a step refused that doesn't fit it.
        """
        if not isinstance(inputs, PyAttentionInputs):
            raise TypeError(f"copy_from takes PyAttentionInputs, not {type(inputs).__name__}")
        buffers, planning = self._buffers, self._buffers.planning
        inputs, completed = buffers.prepare(real(inputs))
        # Completed from the device's lengths, its scalars are only the loosest bounds.
        sized = inputs if completed is None or completed.lengths_are_bounds else completed
        if view is not None:
            views = [self._checked_view(sized, view)]
        elif planning:
            size = size_of(sized)
            views = [self._views_by_plans[plans] for plans in planning]
            views = [view for view in views if size.fits(view.size) or not size.is_certain]
        buffers.load(inputs, completed)
        for known in views if planning else ():
            for plan in host_plans(known.inputs):
                plan.refresh(known.inputs)

    def _checked_view(self, inputs: PyAttentionInputs, named: PyAttentionInputs) -> _View:
        view, size = self._views_by_id.get(id(named)), rough_size_of(inputs)
        if view is None:
            raise ValueError("view must be one that this StaticInputs' view() returned")
        is_plain_decode = view.phase == "decode" and size.tokens in (0, size.rows)
        knows_longest = size.longest > 0 or (is_plain_decode and size.rows <= view.size.tokens)
        if not (knows_longest and size.fits(view.size)):
            size = size_of(inputs)
        if not size.fits(view.size):
            raise ValueError(
                f"a step of {size.rows} rows and {size.tokens} tokens, at most {size.longest} a"
                " row, doesn't fit a view of {}, {} and {}".format(*view.size)
            )
        if size.rows and phase_of(inputs) != view.phase:
            raise ValueError("the step and the view differ in phase")
        return view
