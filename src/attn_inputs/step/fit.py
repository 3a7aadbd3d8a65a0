"""Whether a container fits a `StaticInputs`' config, and which of its views."""

from collections.abc import Iterable
from typing import NamedTuple

from attn_inputs._native import extremes, query_lengths
from attn_inputs.container.extras import names_of_extras
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.schema.config import BatchConfig
from attn_inputs.schema.extras import Extra
from attn_inputs.schema.fields import TENSOR_FIELDS, Shape, TensorField

_LAYERS = "kv_cache_layer_to_group"


def _sides(fields: Iterable[TensorField]) -> list[tuple[str, int]]:
    """Each one's names, with how many entries it has beyond the step's."""
    return [(name, field.shape is Shape.BOUNDS) for field in fields for name in field.names[1::-1]]


_BY_ROW = _sides(field for field in TENSOR_FIELDS if field.is_length and not field.is_table)
_BY_TOKEN = _sides(field for field in TENSOR_FIELDS if field.shape is Shape.TOKENS)


def _layout(extra: Extra) -> tuple[object, ...]:
    """By its bits a padding of 0 equals one of 0.0, and NaN itself."""
    return extra.per, extra.dtype, extra.shape, extra.padding_bits()


class SourceChecks:
    """Refuses what would be dropped in silence, or mean something else here."""

    def __init__(self, config: BatchConfig) -> None:
        self._config = self._matching = config

    def check(self, source: PyAttentionInputs) -> None:
        config, is_hand_filled = source.config, source._buffers is None
        if config is not None and config is not self._matching:
            self._check_config(config)
            self._matching = config
        longest = source.max_kv_seqlen
        if is_hand_filled:
            self._check_layers(source)
            if vars(source.extras):
                self._check_extras(names_of_extras(source))
            if not longest and (lengths := source.kv_lengths) is not None:
                longest = extremes(lengths)[1]
        if longest > self._config.max_seq_len:
            raise ValueError(
                f"the source has a row of {longest} tokens, above"
                f" max_seq_len={self._config.max_seq_len}"
            )

    def _check_config(self, source: BatchConfig) -> None:
        """Slots and block ids only mean something in the cache that they were made for."""
        ours = self._config
        if len(source.groups) > len(ours.groups):
            raise ValueError(
                f"the source has {len(source.groups)} cache groups, but the config has"
                f" {len(ours.groups)}"
            )
        for number, (theirs, group) in enumerate(zip(source.groups, ours.groups, strict=False)):
            same_blocks = (theirs.block_size, theirs.split) == (group.block_size, group.split)
            if theirs.kind != group.kind or not same_blocks or theirs.num_blocks > group.num_blocks:
                raise ValueError(
                    f"cache group {number} is ({theirs}) in the source, but ({group}) here"
                )
        self._check_layer_groups(list(source.layer_to_group or ()))
        self._check_extras(list(source.extras))
        for name, extra in source.extras.items():
            if _layout(extra) != _layout(ours.extras[name]):
                raise ValueError(
                    f"{name} is ({extra}) in the source, but ({ours.extras[name]}) here"
                )

    def _check_layers(self, source: PyAttentionInputs) -> None:
        ours = self._config.layer_to_group or (0,)
        if (layers := source.kv_cache_layer_to_group) is not None:
            self._check_layer_groups(layers[: len(ours) + 1].tolist())  # enough to tell
        elif (layers := source.kv_cache_layer_to_group_device) is not None and layers.numel():
            self._check_layer_groups(list(ours))  # unread, so taken as ours

    def _check_layer_groups(self, layers: list[int]) -> None:
        ours = self._config.layer_to_group
        if layers and ours is None and len(self._config.groups) > 1:
            raise ValueError(f"the source has {_LAYERS}, but the config has no layer_to_group")
        if layers and ours is not None and tuple(layers) != ours:
            raise ValueError(f"the source's {_LAYERS} is not the config's layer_to_group")

    def _check_extras(self, names: list[str]) -> None:
        for name in names:
            if name not in self._config.extras:
                raise ValueError(f"the source has the extra {name!r}, but the config has not")


class Size(NamedTuple):
    """The least that a view must have to hold a step."""

    rows: int
    tokens: int
    longest: int
    is_certain: bool = True  # else these are the lengths of tensors, which may run on past it

    def fits(self, view: "Size") -> bool:
        return (
            self.rows <= view.rows and self.tokens <= view.tokens and self.longest <= view.longest
        )


def rough_size_of(inputs: PyAttentionInputs) -> Size:
    """Quickly, from the scalars and the tensors' lengths, which may run on past the step.

    A table never counts: an engine may hand over its whole one with any step.
    """
    rows, tokens, longest = inputs.batch_size, inputs.total_tokens, inputs.max_seqlen
    if inputs._buffers is not None:
        return Size(rows, tokens, longest)
    is_certain = bool(rows and tokens) and not inputs.is_s_padded
    return Size(
        rows or _length(inputs, _BY_ROW), tokens or _length(inputs, _BY_TOKEN), longest, is_certain
    )


def has_rows(inputs: PyAttentionInputs) -> bool:
    return bool(inputs.batch_size or (inputs._buffers is None and _length(inputs, _BY_ROW)))


def size_of(inputs: PyAttentionInputs) -> Size:
    """From the rows' lengths, where the host has them."""
    try:
        lengths = None if inputs._buffers is not None else query_lengths(inputs)
    except ValueError:  # they are loaded as they are, whatever they mean
        lengths = None
    if lengths is None:
        return rough_size_of(inputs)
    return Size(lengths.used_rows, lengths.total_tokens, lengths.max_seqlen)


def _length(inputs: PyAttentionInputs, sides: list[tuple[str, int]]) -> int:
    for name, more in sides:
        tensor = getattr(inputs, name)
        if tensor is not None and (length := tensor.numel()):
            return int(length - more)
    return 0
