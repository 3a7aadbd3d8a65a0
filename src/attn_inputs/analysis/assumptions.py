"""Weighs the evidence about objects whose type could not be followed."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from attn_inputs.analysis.model import Kind, Type
from attn_inputs.analysis.reference import Form, Reference
from attn_inputs.analysis.source import Node
from attn_inputs.analysis.syntax import as_call, indexed, last_name, statement_of
from attn_inputs.analysis.targets import Standing, Target, Targets, Verdict, undecided

# A strong sign is enough alone; weak ones count 1 each.
_ENOUGH = 3
_MANY_USES = 5
_MANY_FUNCTIONS = 3


class Assumptions:
    """Learns from the references that types did settle."""

    def __init__(self, targets: Targets, references: Sequence[Reference]) -> None:
        self._targets = targets
        self._uses: Counter[tuple[Target, str]] = Counter()
        self._holders: dict[tuple[Target, str], set[Node | None]] = defaultdict(set)
        self._rivals: dict[str, dict[Type, None]] = defaultdict(dict)
        self._rival_holders: set[tuple[str, str]] = set()
        for reference in references:
            self._learn(reference)

    def _learn(self, reference: Reference) -> None:
        holder = _holder_name(reference.receiver)
        if reference.target and reference.form is Form.CODE:
            self._uses[reference.target, reference.name] += 1
            self._holders[reference.target, holder].add(
                reference.node.enclosing("function_definition")
            )
        elif reference.standing in (Standing.OTHER, Standing.FOREIGN) and reference.verdict.rivals:
            self._rivals[reference.name].update(dict.fromkeys(reference.verdict.rivals))
            self._rival_holders.add((reference.name, holder))

    def settle(self, reference: Reference) -> Verdict:
        candidates = [target for target in self._targets.all if target.follows(reference.name)]
        weighed = [(target, self._signs(reference, target)) for target in candidates]
        likely = [(target, signs) for target, signs in weighed if sum(signs.values()) >= _ENOUGH]
        if len({target.renames.get(reference.name) for target, _ in likely}) == 1:
            target, signs = likely[0]
            return Verdict(Standing.ASSUMED, target, "; ".join(signs))
        if reference.verdict.rivals:
            return undecided(f"this {reference.verdict.rivals[0].name} may stand in for the type")
        subject = reference.receiver.text if reference.receiver else ""
        is_short = subject and len(subject) < 60 and "\n" not in subject
        return undecided(f"the type of {f'`{subject}`' if is_short else 'the object'} is not known")

    def _signs(self, reference: Reference, target: Target) -> dict[str, int]:
        """Each reason to take the object for a `target`, with its weight."""
        name, targets = reference.name, self._targets
        used = _members_used(reference) - {name}
        shared = used & targets.members(target)
        if targets.is_described(target) and len(used - shared) > len(shared):
            return {}
        rivals = [t for t in self._rivals[name] if self._has_all(t, shared)]
        signs = {}
        if shared and not rivals:
            listed = ", ".join(sorted(shared)[:_ENOUGH])
            signs[f"the object also has {target.name}'s {listed}"] = len(shared)
        holder = _holder_name(reference.receiver)
        functions = len(self._holders[target, holder]) if len(holder) > 1 else 0
        is_named_after = holder == target.name.lower().replace("_", "")
        if (functions or is_named_after) and not (rivals and (name, holder) in self._rival_holders):
            is_strong = functions >= _MANY_FUNCTIONS and (not rivals or len(holder) > 3)
            signs[f"objects of that name are a {target.name} elsewhere"] = (
                _ENOUGH if is_strong else 1 + is_named_after
            )
        if targets.definitions[target] and not rivals:
            is_strong = self._uses[target, name] >= _MANY_USES and not reference.verdict.rivals
            weight = _ENOUGH if is_strong and is_distinctive(name) else 1
            signs[f"no other class here fits `{name}`"] = weight
        return signs

    def _has_all(self, rival: Type, names: set[str]) -> bool:
        return rival.node is None or all(self._targets.program.find_member(rival, n) for n in names)


def is_distinctive(name: str) -> bool:
    """Whether `name` is no plain word, which any class or sentence might use."""
    return not re.fullmatch("[A-Za-z][a-z]*", name)


def _holder_name(receiver: Node | None) -> str:
    while receiver and (inner := indexed(receiver)):
        receiver = inner
    call = as_call(receiver) if receiver else None
    return (call.name if call else last_name(receiver)).lower().replace("_", "")


def _members_used(reference: Reference) -> set[str]:
    """Every member that the function names on the same object."""
    receiver = reference.receiver
    if receiver is None:
        pairs = reference.node.enclosing("initializer_list") or reference.node
        return set(re.findall(r"[{,]\s*\.(\w+)", pairs.text))
    bags = (t.node for t in reference.verdict.rivals if t.kind is Kind.BAG and t.node)
    given = {name for bag in bags if (call := as_call(bag)) for name in call.keywords}
    scope = receiver.enclosing("function_definition") or statement_of(receiver)
    start, end = max(scope.start, receiver.start - 20_000), min(scope.end, receiver.end + 20_000)
    subject = re.escape(receiver.source.data[receiver.start : receiver.end][:200])
    access = re.compile(rb"%b(?<![\w.>]%b)(?:\.|->)(?!__)(\w+)" % (subject, subject))
    return given | {name.decode() for name in access.findall(receiver.source.data, start, end)}
