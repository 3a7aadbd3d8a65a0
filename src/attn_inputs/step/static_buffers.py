"""`StaticInputs`' buffers: any container is loaded as it is, and completed for attention."""

from collections.abc import Mapping

from attn_inputs import _native
from attn_inputs.container.describe import phase_of
from attn_inputs.container.door import Pages, completed
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.container.sides import held, with_edited_lengths, without_stale_sides
from attn_inputs.container.source import Records
from attn_inputs.schema.columns import Column, attention_columns, columns_of
from attn_inputs.schema.config import BatchConfig
from attn_inputs.schema.fields import PhaseName, Shape
from attn_inputs.step.arena import Arena
from attn_inputs.step.fit import SourceChecks, has_rows
from attn_inputs.step.shapes import RingShape, flat_bytes, ids_per_slot, lanes_for, steps_ahead
from attn_inputs.step.step_buffers import StepBuffers

# A source, and the same with all that attention reads, unless attention has no use for it.
Prepared = tuple[PyAttentionInputs, PyAttentionInputs | None]


class StaticBuffers(Arena[_native.StaticBuffers]):
    def __init__(self, config: BatchConfig, per_token: Mapping[str, int]) -> None:
        columns = columns_of(config, per_token)
        columns += attention_columns(columns)
        ids = ids_per_slot(columns)
        ring = RingShape(
            depth=steps_ahead(config.device),
            max_copies=len(columns),
            lanes=lanes_for(max(column.items for column in columns)),
            data_bytes=flat_bytes(columns) + 4 * ids,
        )
        super().__init__(config, columns, ring)
        self.transport.connect()
        self.core = _native.StaticBuffers(self._setup(), ids)
        self.planning: dict[int, None] = {}  # the ids of the views' plans that hold a host plan
        self._checks = SourceChecks(config)
        self._builder: StepBuffers | None = None  # of the last built step that was loaded
        self._records_are_in_use = False

        # What attention has been asked to do with the views, and what the last load can serve.
        self._caches: dict[int, Pages] = {}  # by group
        self._is_packed = False  # a layer has no cache
        self._phases: set[PhaseName] = set()
        self._is_complete, self._was_derived = True, False
        self._flags = (False, False, False)

    def prepare(self, inputs: PyAttentionInputs) -> Prepared:
        """Check a source, and change nothing."""
        source = inputs._buffers
        if source is None:
            inputs = without_stale_sides(inputs)
        elif source is not self._builder and self._records_are_in_use and source is not self:
            raise ValueError(
                "reject or next_decode has tied these views to one builder's records, and this"
                " step is not that builder's"
            )
        self._checks.check(inputs)
        return inputs, inputs if inputs._is_whole else self._completed(inputs)

    def load(self, inputs: PyAttentionInputs, whole: PyAttentionInputs | None) -> None:
        self.core.copy_from(inputs, whole or inputs)
        self._is_complete, self._was_derived = whole is not None, whole is not inputs
        self._flags = inputs.is_prefill, inputs.is_target_verify, inputs.is_s_padded
        if isinstance(source := inputs._buffers, StepBuffers):
            self._builder = source

    def for_attention(self, inputs: PyAttentionInputs, cached: bool) -> PyAttentionInputs:
        is_new = inputs.group not in self._caches if cached else not self._is_packed
        self._is_packed |= not cached
        if is_new and cached:
            group = self.config.groups[inputs.group]
            pages = Pages(group.num_blocks * group.split, group.kernel_block_size)
            self._caches[inputs.group] = pages
        self._phases.add(phase_of(inputs))
        if (is_new and self._was_derived) or not self._is_complete:
            self._is_complete = False
            if self.core.in_capture():
                raise RuntimeError(
                    "attention must derive fields for the step that was loaded, which a capture"
                    " can't. Call the model once with this view before capturing it"
                )
            loaded = self._loaded()
            self.core.copy_from(loaded, self._complete(loaded))
            self._is_complete = True
        return inputs._sibling(True)

    def _completed(self, inputs: PyAttentionInputs) -> PyAttentionInputs | None:
        """None if attention hasn't been given a view for such a step, and so may never be."""
        if not self._phases:
            return None
        try:
            return self._complete(inputs.clone() if inputs.kind == "captured" else inputs)
        except ValueError:
            if phase_of(inputs) in self._phases:
                raise
            return None

    def _complete(self, inputs: PyAttentionInputs) -> PyAttentionInputs:
        if not has_rows(inputs):
            return inputs
        inputs = with_edited_lengths(inputs, host_wins=False)
        # Switched, so that as in a load, a `by_group` list wins over the plain field.
        return completed(inputs._switched(inputs.group), self._caches, self._is_packed)

    def _loaded(self) -> PyAttentionInputs:
        """What the last source gave, as a hand-filled copy."""
        shown = self.captured_inputs("prefill", self.config.max_batch_size, self.config.max_tokens)
        loaded = PyAttentionInputs(self.device, lengths_are_bounds=shown.lengths_are_bounds)
        loaded.is_prefill, loaded.is_target_verify, loaded.is_s_padded = self._flags
        for column, length in zip(self.columns, self.core.loaded_lengths(), strict=True):
            if (
                length is not None
                and not column.for_attention
                and column.extent is not Shape.LAYERS
            ):
                for side in (column.name, f"{column.name}_device"):
                    _copy_side(
                        shown, loaded, column, side, length * column.shape[0] // column.capacity
                    )
        return loaded

    def records(self) -> Records:
        if self._builder is None or self._builder.config.max_requests != self.config.max_requests:
            raise RuntimeError(
                "on a view, reject and next_decode use the records of a builder with the same"
                " max_requests. First copy_from one of its steps, which may be empty"
            )
        if self._builder.device != self.device:
            raise RuntimeError(f"the builder is on {self._builder.device}, not {self.device}")
        self._records_are_in_use = True
        return self._builder.records()

    def raise_refusals(self) -> None:
        if self._builder is not None:
            self.transport.ring.drain()
            self._builder.raise_refusals()

    def note_host_plan(self, inputs: PyAttentionInputs) -> None:
        self.planning[id(inputs._plans)] = None

    def note_upload(self) -> None:
        """Attention's own columns must follow the edits."""
        self.load(*self.prepare(self._loaded()))


def _copy_side(
    source: PyAttentionInputs, target: PyAttentionInputs, column: Column, side: str, size: int
) -> None:
    field = column.field
    tensor = held(source.for_group(column.group), side) if field else getattr(source.extras, side)
    if tensor is None:
        return
    if field and field.by_group:
        earlier = getattr(target, f"{side}_by_group")
        gap = [tensor[:0] if field.is_table else None] * (column.group - len(earlier))
        setattr(target, f"{side}_by_group", [*earlier, *gap, tensor[:size].clone()])
    else:
        setattr(target if field else target.extras, side, tensor[:size].clone())
