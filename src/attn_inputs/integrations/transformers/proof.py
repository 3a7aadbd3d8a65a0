"""Shows that a model gives the same on packed tokens as on its own, or names where it doesn't.

In bfloat16, two correct runs of a deep model end several percent apart, and further once a router
breaks a tie the other way. So the packed run is compared at every module, and goes on from the
model's own values. Rounding then never adds up, and a fault shows where it is.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from attn_inputs.backends import UnsupportedError
from attn_inputs.integrations.transformers.checkpoints import Checkpoints, Place
from attn_inputs.integrations.transformers.step import main_output
from attn_inputs.integrations.transformers.trial import Step, Trial
from attn_inputs.integrations.transformers.twin import scratch
from attn_inputs.kernels import compat

_RESULT = "the result"
_LEAST_TOLERANCE = 0.005  # float32 products may be rounded to TF32
_ADVICE = "allow_untested=True skips this check"

_Values = dict[Place, Tensor]


def prove(trial: Trial) -> None:
    name = trial.source.config.model_type or type(trial.source).__name__
    own = _own_values(trial)
    if any(values[Place(_RESULT, 1)].isnan().any() for values in own):
        raise UnsupportedError(
            f"{name} itself gives NaN in {trial.source.dtype}, so packed tokens can't be checked "
            f"against it. Load its weights before wrapping it; {_ADVICE}"
        )
    dtypes = {tensor.dtype for tensor in own[0].values() if tensor.itemsize > 1}
    tolerance = max(_LEAST_TOLERANCE, *(1.5 * torch.finfo(dtype).eps for dtype in dtypes))
    for place, error in differences(trial, own).items():
        if error > tolerance:
            raise UnsupportedError(
                f"{name} differs from its own forward on packed tokens: {place.name} is off by "
                f"{error:.1%}. It may mix tokens outside attention, or number them its own way; "
                f"{_ADVICE}"
            )


def differences(trial: Trial, own: list[_Values]) -> dict[Place, float]:
    """Each place's relative error, in order. It is the second worst token's: a fault shows in
    several tokens, and a tie that is broken where no checkpoint sees it in one.
    """
    lengths, errors = [len(row) for row in trial.rows], defaultdict(list)

    def compare(step: Step, place: Place, given: Tensor) -> Tensor:
        axis = _token_axis(own[0].get(place), own[1].get(place), lengths)
        if axis is None:
            return given
        parts = [own[row][place].narrow(axis, start, end - start) for row, start, end in step]
        expected = torch.cat(parts, axis)
        if given.shape != expected.shape:
            return given
        errors[place].append(_relative_errors(given, expected, axis))
        return torch.empty_like(given).copy_(expected)

    with trial.packed() as model:
        checkpoints = Checkpoints(model)
        for step in trial.steps:
            with checkpoints.visited_by(partial(compare, step)) as show:
                show(_RESULT, trial.run(model, step))
    if len(errors[Place(_RESULT, 1)]) < len(trial.steps):
        errors[Place(_RESULT, 1)] = [torch.full([2], torch.inf, device=trial.source.device)]
    worst = [torch.cat(parts).topk(2).values[-1] for parts in errors.values()]
    return dict(zip(errors, torch.stack(worst).tolist(), strict=True))


def _own_values(trial: Trial) -> list[_Values]:
    """Under eager attention, which alone has every feature: sdpa's drops a soft cap."""
    own: list[_Values] = [{} for _ in trial.rows]

    def keep(values: _Values, place: Place, tensor: Tensor) -> Tensor:
        values[place] = tensor.clone()
        return tensor

    with (
        scratch(trial.source) as model,
        compat.hook_method(AttentionInterface, "get_interface", _in_float32),
    ):
        model.set_attn_implementation("eager")
        checkpoints = Checkpoints(model)
        for ids, values in zip(trial.rows, own, strict=True):
            with checkpoints.visited_by(partial(keep, values)) as show:
                show(_RESULT, main_output(model(input_ids=ids[None], use_cache=False)))
    return own


def _in_float32(get_interface: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Eager attention rounds its scores, and in 16 bits large ones then decide the result."""
    attend = get_interface(*args, **kwargs)

    def widened(module: Any, query: Tensor, key: Tensor, value: Tensor, *a: Any, **k: Any) -> Any:
        wide = torch.promote_types(value.dtype, torch.float32)
        output, weights = attend(module, query.to(wide), key.to(wide), value.to(wide), *a, **k)
        return output.to(value.dtype), weights

    return widened


def _token_axis(first: Tensor | None, second: Tensor | None, lengths: list[int]) -> int | None:
    """The one dimension in which two rows' tensors differ, if it counts their tokens."""
    if first is None or second is None or first.ndim != second.ndim:
        return None
    sizes = [[*pair] for pair in zip(first.shape, second.shape, strict=True)]
    differing = [pair for pair in sizes if pair[0] != pair[1]]
    return sizes.index(lengths) if differing == [lengths] else None


def _relative_errors(given: Tensor, expected: Tensor, axis: int) -> Tensor:
    """One for each token. Equal values count as right even if they are 0 or infinite."""
    given, expected = (x.movedim(axis, 0).flatten(1).float() for x in (given, expected))
    distance = (given - expected).masked_fill(given == expected, 0).norm(dim=1)
    errors: Tensor = distance / expected.nan_to_num(0, 0, 0).norm(dim=1)
    return errors.masked_fill(distance == 0, 0).nan_to_num(torch.inf, torch.inf)
