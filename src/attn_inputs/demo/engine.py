"""Puts the models, a builder, a graph runner and the scheduler together."""

from collections.abc import Collection
from typing import Any

from transformers import PreTrainedModel

from attn_inputs.demo.forward import EXTRAS, Decoder, Speculator
from attn_inputs.demo.scheduler import Scheduler
from attn_inputs.integrations.transformers import PackedModel
from attn_inputs.runner import GraphRunner
from attn_inputs.step.builder import InputsBuilder

_FEWEST_PREFILL_TOKENS = 32


class Engine:
    """Every step is one upload and one replay. `options` are `PackedModel`'s.

    With a `draft` model, each step checks `drafts` of its tokens for every request. A model with
    recurrent layers can't speculate, and runs the steps that have a prompt eagerly.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        draft: PreTrainedModel | None = None,
        *,
        drafts: int = 4,
        stop_tokens: Collection[int] = (),
        **options: Any,
    ) -> None:
        options |= {"extras": EXTRAS, "fixed_weights": True}
        target = _pack(model, **options)
        if draft is None:
            drafts, self.builder = 0, InputsBuilder(target.config)
            self.forward = Decoder(self.builder, target)
        else:
            drafter = _pack(draft, groups=target.config.groups, **options)
            if drafter.config.groups_of("state"):
                recurrent = model if target.config.groups_of("state") else draft
                raise ValueError(
                    f"{recurrent.config.model_type} has recurrent layers, whose state can't be "
                    "rolled back after a rejected draft, so it can't take part in speculation"
                )
            self.builder = InputsBuilder(drafter.config)
            self.forward = Speculator(self.builder, target, drafter, drafts)
        prefill_tokens = _doubling(_FEWEST_PREFILL_TOKENS, target.config.max_tokens)
        self.runner = GraphRunner(
            self.builder,
            self.forward,
            batch_sizes=_doubling(1, target.config.max_batch_size),
            token_counts=[] if target.config.groups_of("state") else prefill_tokens,
            verify_length=1 + drafts if drafts else None,
            outputs="rows",
            copy_outputs=False,  # the download is enqueued before the next replay
        )
        self.scheduler = Scheduler(self.builder, self.runner.run, stop_tokens, drafts)


def _pack(model: PreTrainedModel, **options: Any) -> PackedModel:
    packed = PackedModel(model, **options)
    if not packed.caches:
        raise ValueError(f"{model.config.model_type} is an encoder, so it can't write answers")
    return packed


def _doubling(least: int, most: int) -> list[int]:
    return sorted({min(least << power, most) for power in range(most.bit_length() + 1)})
