"""`planned` for a graph's container: keep the host work, and repeat it before each replay."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from attn_inputs._core import PyAttentionInputs


class Plan:
    def __init__(self, key: Hashable, group: int, fn: Callable[["PyAttentionInputs"], Any]) -> None:
        self.key, self.group, self.fn = key, group, fn
        self.result: Any = None
        self.made_for: tuple[int, bool] | None = None  # the step, and whether it was blanked
        self.captured = False  # a graph holds the addresses in `result`

    def refresh(self, inputs: "PyAttentionInputs") -> None:
        buffers = inputs._buffers
        before = buffers.frozen, buffers.planning
        buffers.frozen, buffers.planning = False, True
        try:
            result = self.fn(inputs if inputs.group == self.group else inputs.for_group(self.group))
        finally:
            buffers.frozen, buffers.planning = before
        if not self.captured:
            self.result = result
        elif result is not self.result:
            self._overwrite(self.result, result, inputs.device)
        self.made_for = (buffers.step, buffers.blank)

    def _overwrite(self, captured: Any, new: Any, device: torch.device) -> None:
        """Put a new result where the graph will read it."""
        if new is captured:
            return
        if type(new) is not type(captured):
            raise self._frozen(captured, new)
        if isinstance(new, torch.Tensor):
            if new.device.type != device.type and not torch.equal(new, captured):
                raise self._frozen(f"the host {captured}", new)
            if (new.shape, new.dtype) != (captured.shape, captured.dtype):
                raise self._frozen(*(f"{t.dtype}{list(t.shape)}" for t in (captured, new)))
            with torch.inference_mode(captured.is_inference()), torch.no_grad():
                captured.copy_(new)
        elif (parts := _parts(new)) is not None:
            captured_parts = _parts(captured) or {}
            if parts.keys() != captured_parts.keys():
                raise self._frozen(list(captured_parts), list(parts))
            for name, part in parts.items():
                self._overwrite(captured_parts[name], part, device)
        elif (new == captured) is not True:
            raise self._frozen(captured, new)

    def _frozen(self, captured: object, new: object) -> RuntimeError:
        return RuntimeError(
            f"the plan {self.key!r} gave {captured!s:.80} when its graph was captured and"
            f" {new!s:.80} now, which a replay would not see. Return device tensors of fixed"
            " shapes, or update one object in place"
        )


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def planned_for_graph(
    inputs: "PyAttentionInputs", key: tuple[int, Hashable], fn: Callable[["PyAttentionInputs"], Any]
) -> Any:
    buffers = inputs._buffers
    capturing = buffers.capturing()
    plan = inputs._plans.get(key)
    if plan is None and capturing:
        raise RuntimeError(
            f"the plan {key[1]!r} was first asked for during the capture, where host work can't"
            " run. Call the model once with these inputs before capturing it"
        )
    plan = plan or Plan(key[1], key[0], fn)
    if not capturing and plan.made_for != (buffers.step, buffers.blank):
        plan.refresh(inputs)
    inputs._plans[key] = plan
    plan.captured |= capturing or buffers.frozen
    return plan.result


def refresh_plans(inputs: "PyAttentionInputs", plans: Mapping[Any, Plan]) -> None:
    """Before a replay. Also those not captured yet: a capture may come next, and can't plan."""
    for plan in tuple(plans.values()):
        plan.refresh(inputs)
