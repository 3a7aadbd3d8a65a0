"""`planned`: work that is done once a step, and that never outlives the lengths it was made from.

A host plan of a graph's container is kept, and runs again before each replay. Every other plan is
only a result, which holds until anything that it could have read changes.
"""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from attn_inputs.container.reading import planning
from attn_inputs.container.tree import branch, map_leaves
from attn_inputs.kernels import compat

if TYPE_CHECKING:
    from attn_inputs.container.inputs import PyAttentionInputs

Result = TypeVar("Result")

# A moment is the container's group and whether it is attention's, the step and its revision, and
# then what tells apart the calls of `forward` within them, ending with the capture's id.
_VARIANT, _STEP, _CAPTURE = slice(0, 2), slice(2, 4), -1
_OWN_LENGTHS = object()  # in a step's plans: a tensor that must stay as it is, and its version


def planned(
    inputs: "PyAttentionInputs",
    key: Hashable,
    fn: Callable[["PyAttentionInputs"], Result],
    on_device: bool,
) -> Result:
    if inputs._buffers is None:  # hand-filled: it has no steps, and may have changed in any way
        return fn(inputs)
    moment, plans = _moment(inputs), inputs._plans
    full_key = (moment[_VARIANT], key)
    known = plans.get(full_key)
    result: Result
    if type(known) is tuple and known[0] == moment:
        result = known[1]
    elif inputs.kind == "captured" and not (on_device or inputs._is_derived):
        result = _host_result(inputs, full_key, fn, moment)
    else:
        if inputs.kind == "built" and inputs._buffers.core.in_capture():
            raise RuntimeError(
                "a step's own inputs can't plan during a capture, since the graph would keep this"
                " step's sizes for all. Capture with GraphRunner, or with a StaticInputs view"
            )
        result = fn(inputs)
        plans[full_key] = moment, result
    return result


def watch_lengths(inputs: "PyAttentionInputs", lengths: torch.Tensor) -> None:
    """For a container that holds its lengths itself, all in the memory of `lengths`."""
    inputs._plans[_OWN_LENGTHS] = lengths, compat.version_of(lengths)


def _moment(inputs: "PyAttentionInputs") -> tuple[Any, ...]:
    moment = inputs._moment()
    if moment is not None and inputs._is_derived:
        lengths, version = inputs._plans[_OWN_LENGTHS]
        moment = moment if compat.version_of(lengths) == version else None
    if moment is None:
        raise written_in_place()
    return moment


def written_in_place() -> RuntimeError:
    return RuntimeError(
        "a length or a block table of this step was written in place, so its sides, scalars and"
        " plans no longer agree. To advance a step on the device, use inputs.next_decode(); after"
        " editing the host sides of an exact step, call inputs.upload()"
    )


def _host_result(
    inputs: "PyAttentionInputs",
    full_key: tuple[Any, Hashable],
    fn: Callable[["PyAttentionInputs"], Any],
    moment: tuple[Any, ...],
) -> Any:
    known = inputs._plans.get(full_key)
    plan = known if isinstance(known, HostPlan) else HostPlan(*full_key, fn)
    if plan is not known and moment[_CAPTURE]:
        raise RuntimeError(
            f"the plan {full_key[1]!r} was first asked for during the capture, where host work"
            " can't run. Call the model once with these inputs before capturing it"
        )
    if not moment[_CAPTURE] and plan.made_for != moment[_STEP]:
        plan.refresh(inputs)
    if plan is not known:
        inputs._plans[full_key] = plan
        inputs._buffers.note_host_plan(inputs)
    plan.captured |= inputs._buffers.core.in_capture()
    return plan.result


def host_plans(inputs: "PyAttentionInputs") -> list["HostPlan"]:
    """Also those not captured yet: a capture may come next, and can't plan."""
    return [plan for plan in inputs._plans.values() if isinstance(plan, HostPlan)]


def forget_results(inputs: "PyAttentionInputs") -> None:
    """After a capture, what device plans made belongs to the graph's memory pool alone."""
    for key in [key for key, known in inputs._plans.items() if type(known) is tuple]:
        del inputs._plans[key]


class HostPlan:
    """Its `result` has device tensors of its own, so a refresh writes to none of the caller's."""

    def __init__(
        self, variant: tuple[int, bool], key: Hashable, fn: Callable[["PyAttentionInputs"], Any]
    ) -> None:
        self._variant, self._key, self._fn = variant, key, fn
        self.result: Any = None
        self.made_for: tuple[int, ...] | None = None
        self.captured = False  # a graph holds the addresses in `result`

    def refresh(self, inputs: "PyAttentionInputs") -> None:
        moment = _moment(inputs)
        if moment[_VARIANT] != self._variant:
            group, for_attention = self._variant
            inputs = inputs._switched(group)._sibling(for_attention)
        with planning(inputs._buffers.core):
            result = self._fn(inputs)
        if not self.captured:
            self.result = map_leaves(lambda leaf: _owned(leaf, inputs.device), result)
        elif result is not self.result:
            self._overwrite(self.result, result, inputs.device)
        self.made_for = moment[_STEP]

    def _overwrite(self, captured: Any, new: Any, device: torch.device) -> None:
        """Put a new result where the graph will read it."""
        if new is captured:
            return
        if isinstance(new, torch.Tensor) and isinstance(captured, torch.Tensor):
            forms = [f"{x.dtype}{list(x.shape)} on {x.device.type}" for x in (captured, new)]
            if forms[0] != forms[1]:
                raise self._frozen(*forms)
            if new.device.type == device.type:
                captured.copy_(new.detach())
            elif not torch.equal(new, captured):
                raise self._frozen(f"the host {captured}", new)
        elif type(new) is not type(captured):
            raise self._frozen(captured, new)
        elif (parts := branch(new)) and (captured_parts := branch(captured)):
            if parts.children.keys() != captured_parts.children.keys():
                raise self._frozen(list(captured_parts.children), list(parts.children))
            for name, part in parts.children.items():
                self._overwrite(captured_parts.children[name], part, device)
        elif (new == captured) is not True:
            raise self._frozen(captured, new)

    def _frozen(self, captured: object, new: object) -> RuntimeError:
        return RuntimeError(
            f"the plan {self._key!r} gave {captured!s:.80} when its graph was captured and"
            f" {new!s:.80} now, which a replay would not see. Return device tensors of fixed"
            " shapes, or update one object in place"
        )


def _owned(leaf: Any, device: torch.device) -> Any:
    if not isinstance(leaf, torch.Tensor) or leaf.device.type != device.type:
        return leaf
    with torch.inference_mode(False):
        return leaf.detach().clone()
