"""`PackedModel`: a transformers model as a function of `PyAttentionInputs` and token ids."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from transformers import PreTrainedModel

from attn_inputs.backends import Backend
from attn_inputs.backends.checks import check_types
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.integrations.transformers import layers, support
from attn_inputs.integrations.transformers.arguments import CallRules
from attn_inputs.integrations.transformers.cache import Cache, with_groups
from attn_inputs.integrations.transformers.probe import Probed, probe
from attn_inputs.integrations.transformers.proof import prove
from attn_inputs.integrations.transformers.step import device_side, run_packed
from attn_inputs.integrations.transformers.stores import check_unchanged, choose_stores, features_of
from attn_inputs.integrations.transformers.trial import Trial
from attn_inputs.integrations.transformers.twin import Twin
from attn_inputs.integrations.transformers.weights import Addresses
from attn_inputs.kernels import compat
from attn_inputs.runner.watch import rely_on
from attn_inputs.schema.config import BatchConfig, CacheGroup, StateGroup
from attn_inputs.schema.extras import Extra


class PackedModel:
    """Runs `model` on a step's packed tokens, with a paged cache if it is a decoder.

    It follows `model`, which is left as it was. The cache takes the device and dtype that `model`
    has now. A model that gives other results on two short packed rows than on its own is refused.

    Args:
        max_batch_size, max_tokens, max_seq_len: The limits of `config`.
        num_blocks: The blocks in each cache group, or a count per group. By default every row can
            reach `max_seq_len` at once. Only a list sets the slots of a state group.
        cache_bytes: Sizes the cache by its memory instead.
        cache_dtype: Of the cached keys and values, such as `torch.float8_e4m3fn`.
        extras: The extras of `config`.
        groups: Cache groups for `config` to start with. A layer takes the one with its window, or
            else a new one. Given another model's, this model's `config` serves both.
        backend: As for `Attention`.
        compile: Run each block through `torch.compile`. Like blocks share their compiled code, so
            this takes seconds where compiling the whole model takes minutes.
        allow_untested: Skip the comparison with the model's own forward.
        fixed_weights: Promise that no weight or cache is given other memory while its old storage
            lives on. That spares a runner the look at each one's address before every replay.

    Attributes:
        config: The `BatchConfig` to build this model's steps with.
        caches: A tuple for each layer that keeps something: `(k_cache, v_cache)`, DeepSeek's
            `(kv_cache,)`, or a recurrent layer's states. It is empty for an encoder.
        kv_scales: For each of `caches`, the two scales of float8 keys and values, or else None.
        vocab_size: How many token ids the model can read.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        max_batch_size: int,
        max_tokens: int,
        max_seq_len: int,
        block_size: int = 16,
        num_blocks: int | Sequence[int] | None = None,
        cache_bytes: int | None = None,
        cache_dtype: torch.dtype | None = None,
        extras: Mapping[str, Extra] | None = None,
        groups: Sequence[CacheGroup | StateGroup] = (),
        backend: str | type[Backend] = "auto",
        compile: bool = False,
        allow_untested: bool = False,
        fixed_weights: bool = False,
    ) -> None:
        if not isinstance(model, PreTrainedModel):
            raise TypeError(
                f"model must be a loaded transformers model, not {type(model).__name__}"
            )
        self.config = BatchConfig(
            max_batch_size=max_batch_size,
            max_tokens=max_tokens,
            max_seq_len=max_seq_len,
            groups=groups,
            device=model.device,
            extras=extras or {},
        )
        max_seq_len = self.config.max_seq_len
        support.check_config(model, max_seq_len)
        probed = probe(model, max_seq_len)
        stores = choose_stores(model, probed.calls, cache_dtype, features_of(backend))
        if any(store.entries for store in stores):
            self.config = with_groups(self.config, stores, block_size, num_blocks, cache_bytes)
        trial = Trial(model, probed.calls, self.config, stores, backend)
        if not allow_untested:
            prove(trial)
        peaks = trial.peaks() if any(store.has_scales for store in stores) else ()

        self._cache = Cache(self.config, stores, peaks)
        self.caches = [self._cache.tensors[layer] for layer in self._cache.owners]
        self.kv_scales = [self._cache.scales[layer] for layer in self._cache.owners]
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self._source, self._calls = model, probed.calls
        self._rules = CallRules(model.config, self.config)
        self._padding_id = support.position_padding_id(model)
        self._backend, self._is_compiled, self._fixed_weights = backend, compile, fixed_weights
        self._adopt(probed)

    def _adopt(self, probed: Probed) -> None:
        """From now on, run a new twin of the model, whose layers use the cache."""
        twin = Twin(self._source, self.config.device)
        layers.attach(twin.model, probed.calls, self._cache, self._backend)
        if self._is_compiled:
            layers.compile_blocks(twin.model)
        self._addresses = None if self._fixed_weights else Addresses(twin.model, self.caches)
        _, self._example_output, self._obeys_logits_to_keep = probed
        self._model, self._twin = twin.model, twin

    def _follow_the_model(self) -> None:
        probed = probe(self._source, self.config.max_seq_len)
        check_unchanged(self._cache.stores, self._calls, probed.calls)
        self._adopt(probed)

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own twin, since compiled blocks would stay tied to this one's cache."""
        made = ("_twin", "_model", "_addresses")
        return {name: value for name, value in vars(self).items() if name not in made}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._follow_the_model()

    def __call__(
        self, inputs: PyAttentionInputs, input_ids: torch.Tensor, **per_token: torch.Tensor
    ) -> torch.Tensor:
        """Every token's logits, T × vocabulary, or its last hidden state if there is no head.

        `input_ids` holds the step's T tokens, row after row. `per_token` tensors, such as BERT's
        `token_type_ids`, go to the model in the same form.
        """
        return self._forward(inputs, {"input_ids": input_ids, **per_token}, None)

    def last_logits(self, inputs: PyAttentionInputs, input_ids: torch.Tensor) -> torch.Tensor:
        """The logits of each row's last token, B × vocabulary. An empty row's mean nothing."""
        check_types(inputs)
        return self.logits_at(inputs, input_ids, device_side(inputs, "last_token_index"))

    def logits_at(
        self, inputs: PyAttentionInputs, input_ids: torch.Tensor, index: torch.Tensor
    ) -> torch.Tensor:
        """`self(inputs, input_ids)[index]`, without computing the other tokens' logits."""
        if not self._model.can_generate():
            raise TypeError(f"{type(self._model).__name__} has no language-model head")
        check_types(inputs, index=index)
        if index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"index must be int32 or int64 in one dimension, not {index.dtype} of shape "
                f"{tuple(index.shape)}"
            )
        return self._forward(inputs, {"input_ids": input_ids}, index)

    @torch.no_grad()
    def _forward(
        self,
        inputs: PyAttentionInputs,
        per_token: dict[str, torch.Tensor],
        keep: torch.Tensor | None,
    ) -> torch.Tensor:
        check_types(inputs, **per_token)
        positions = device_side(inputs, "position_ids")
        self._rules.check(inputs, per_token, len(positions))
        if torch.compiler.is_compiling():
            if self._twin.lacks_submodule:
                raise RuntimeError(
                    "a submodule of the model was replaced; call the PackedModel once outside "
                    "torch.compile"
                )
            # A use that adds 0, even in an engine's own graph that outlives the edition.
            positions = positions + self._twin.edition.clamp(0, 0)
        else:
            if self._twin.is_stale():
                self._follow_the_model()
            self._twin.edition.data_ptr()  # which a capture counts as a use
            if self._addresses:
                rely_on(self._addresses)
        if len(positions) == 0:  # which transformers can't reshape
            rows = 0 if keep is None else len(keep)
            return self._no_tokens(rows)
        model_keeps = keep is not None and self._obeys_logits_to_keep
        kept = {"logits_to_keep": keep} if model_keeps else {}
        # All models of a class share one limit, which a draft and its target would use up. Their
        # variants are few all the same: sizes are symbolic, so only kinds of layer and modes count.
        may_compile = self._is_compiled and not torch.compiler.is_compiling()
        with compat.without_recompile_limit() if may_compile else nullcontext():
            result = run_packed(
                self._model, inputs, positions, per_token, self._padding_id, **kept
            )[0]
        return result if keep is None or model_keeps else result[keep]

    def _no_tokens(self, rows: int) -> torch.Tensor:
        example, dtype = self._example_output, self._model.dtype
        if self._model.can_generate() and torch.is_autocast_enabled(example.device.type):
            dtype = torch.get_autocast_dtype(example.device.type)
        return example.new_zeros(rows, len(example), dtype=dtype)
