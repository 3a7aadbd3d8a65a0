"""Whether a name in a comment, a docstring or a label plainly means the field."""

import re
from collections import defaultdict
from collections.abc import Sequence

from attn_inputs.analysis.assumptions import is_distinctive
from attn_inputs.analysis.reference import Form, Reference
from attn_inputs.analysis.source import Node, Source
from attn_inputs.analysis.syntax import STRINGS, call_taking, last_name, statement_of
from attn_inputs.analysis.targets import OTHER, Standing, Target, Targets, Verdict, undecided

_SHOWS_TEXT = re.compile(r"(?i)print|log|debug|dump|trace|warn|info|error|check|assert|show|repr")
_QUALIFIER = re.compile(rb"(\w+)(?:\.|->|::)$")


class Prose:
    """Judges text by the code beside it."""

    def __init__(self, targets: Targets, references: Sequence[Reference]) -> None:
        self._targets = targets
        self._by_statement: dict[tuple[Node, str], Target] = {}
        self._holders: dict[str, Target] = {target.name: target for target in targets.all}
        self._users: dict[Source, set[Target]] = defaultdict(set)
        self._shared: set[str] = set()
        self._shared_here: set[tuple[Source, str]] = set()
        for reference in (r for r in references if r.form is Form.CODE):
            if reference.target:
                self._by_statement[statement_of(reference.node), reference.name] = reference.target
                self._users[reference.source].add(reference.target)
                if (holder := last_name(reference.receiver)) not in ("", "self"):
                    self._holders.setdefault(holder, reference.target)
            else:
                self._shared.add(reference.name)
                self._shared_here.add((reference.source, reference.name))

    def settle(self, reference: Reference) -> Verdict:
        if target := self.labelled(reference, reference.name):
            return Verdict(Standing.FIELD, target)
        users = [t for t in self._users[reference.source] if t.follows(reference.name)]
        if reference.form is Form.STRING:
            is_suspect = users or (
                is_distinctive(reference.name) and reference.name not in self._shared
            )
            return undecided("the string is not seen to reach the field") if is_suspect else OTHER
        target = self._described(reference, users)
        return Verdict(Standing.FIELD, target) if target else OTHER

    def labelled(self, reference: Reference, field: str) -> Target | None:
        """The target, if this string is shown to people beside a read of its `field`."""
        string = reference.node.parent
        if string.kind not in STRINGS or not self._is_for_people(reference):
            return None
        return self._by_statement.get((statement_of(string), field))

    def _is_for_people(self, reference: Reference) -> bool:
        """A key, a flag or a path is read by programs, so it stays."""
        string = reference.node.parent
        if reference.form is Form.PROSE and re.search(r"[\s=:]", string.text):
            return not re.search(
                rb"[-/\"'{%(]$",
                reference.source.data[
                    max(reference.offset - 1, reference.node.start) : reference.offset
                ],
            )
        call = call_taking(string)
        is_streamed = string.parent.operator == "<<"
        return is_streamed or (call is not None and bool(_SHOWS_TEXT.search(call.name)))

    def _described(self, reference: Reference, users: list[Target]) -> Target | None:
        name, node, data = reference.name, reference.node, reference.source.data
        if not (is_comment(node) or self._is_for_people(reference)):
            return None
        around = self._targets.among(self._targets.program.dialect(node).class_around(node))
        before = data[max(reference.offset - 80, node.start) : reference.offset]
        if qualifier := _QUALIFIER.search(before):
            holder = qualifier[1].decode()
            target = around if holder in ("self", "this") else self._holders.get(holder)
            is_clear = target and (
                holder == target.name or target in users or name not in self._shared
            )
            return target if target and is_clear and target.follows(name) else None
        if not (is_distinctive(name) or before.endswith(b"`")):
            return None
        is_shared = (reference.source, name) in self._shared_here
        if (
            around
            and around.follows(name)
            and not (is_shared and node.enclosing("function_definition"))
        ):
            return around
        if name not in self._shared and not users:
            users = [target for target in self._targets.all if target.follows(name) and self._users]
        if len(users) != 1 or is_shared:
            return None
        # A name that other code has too may be meant as a concept, unless the field is right here.
        return users[0] if name not in self._shared or self._is_beside(reference) else None

    def _is_beside(self, reference: Reference) -> bool:
        """Whether a comment heads a statement that has the field."""
        comment = reference.node
        following = (node for node in comment.parent.children if node.start > comment.start)
        return (next(following, comment), reference.name) in self._by_statement


def is_comment(node: Node) -> bool:
    """Docstrings count."""
    return node.kind == "comment" or node.parent.parent.kind == "expression_statement"
