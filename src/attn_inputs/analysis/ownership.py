"""Decides whose member a name is, from the types of the object that it is read on."""

from collections.abc import Iterable
from itertools import islice

from attn_inputs.analysis.model import Kind, Type, Types, union
from attn_inputs.analysis.python.flow import Place, destinations
from attn_inputs.analysis.source import Node
from attn_inputs.analysis.syntax import (
    FUNCTIONS,
    call_taking,
    last_name,
    owner_of,
)
from attn_inputs.analysis.targets import OTHER, Standing, Target, Targets, Verdict, undecided

_MAX_CREATIONS = 8
UNKNOWN = Verdict(Standing.UNKNOWN)


class Ownership:
    def __init__(self, targets: Targets) -> None:
        self.targets, self.program = targets, targets.program

    def judge(self, types: Types, name: str) -> Verdict:
        owned = {t: self.targets.owning(t, name) or self._imitated(t, name) for t in types}
        found = [target for target in owned.values() if target]
        rest = [type_ for type_, target in owned.items() if target is None]
        rivals = tuple(t for t in rest if self.program.find_member(t, name))
        if found:
            same = len({target.renames.get(name) for target in found}) == 1
            if same and not rivals:
                return Verdict(Standing.FIELD, found[0])
            names = dict.fromkeys([*(target.name for target in found), *(t.name for t in rivals)])
            return undecided(f"the object may be a {' or a '.join(names)}")
        if rivals:
            return Verdict(Standing.OTHER, rivals=rivals)
        return self._unowned(rest, name)

    def _unowned(self, types: list[Type], name: str) -> Verdict:
        if not types or any(map(self._says_nothing, types)):
            return UNKNOWN
        for bag in (t for t in types if t.kind is Kind.BAG and t.node):
            if bag.node and any(
                call_taking(p.node) for p in destinations(self.program, Place(bag.node))
            ):
                return Verdict(Standing.UNKNOWN, rivals=(bag,))
        foreign = tuple(t for t in types if t.kind is Kind.INSTANCE and t.node is None)
        return Verdict(Standing.FOREIGN, rivals=foreign) if foreign else OTHER

    def _says_nothing(self, type_: Type) -> bool:
        """A class that lacks the member may be a base or a proxy, or wrongly inferred."""
        if type_.kind in (Kind.VARIABLE, Kind.EXTERNAL):
            return True
        if type_.kind is not Kind.INSTANCE or type_.node is None:
            return False
        return (
            type_.node.source.language == "cpp"
            or self.targets.derives_from(type_)
            or self.program.find_member(type_, "__getattr__") is not None
        )

    def _imitated(self, type_: Type, name: str) -> Target | None:
        """The target that a Python object stands in for."""
        node = type_.node
        if node is None or node.source.language != "python":
            return None

        def find() -> Target | None:
            if type_.kind is Kind.BAG:
                return self._expected_of([node], name, is_bag=True)
            if type_.kind not in (Kind.INSTANCE, Kind.CLASS):
                return None
            if any(base.name == "Protocol" for base in self.program.python.bases(node)):
                return self._described_by(type_, name)
            if not self._could_imitate(type_, name):
                return None
            calls = self.program.calls.named(type_.name, node)
            made = (
                c.node for c in calls if any(t.node is node for t in self.program.types(c.callee))
            )
            return self._expected_of(islice(made, _MAX_CREATIONS), name, is_bag=False)

        return self.program.once(("imitated", node, name), None, find)

    def _could_imitate(self, type_: Type, name: str) -> bool:
        """A fake has mostly the target's members, or says in its name what it is."""
        own = {member for member in self.program.members(type_) if not member.startswith("_")}
        says_so = any(word in type_.name.lower() for word in ("fake", "mock", "stub", "dummy"))
        return says_so or any(
            2 * len(own & self.targets.members(target)) >= len(own)
            for target in self.targets.all
            if target.follows(name)
        )

    def _described_by(self, protocol: Type, name: str) -> Target | None:
        wanted = self.program.members(protocol).keys()
        fitting = (t for t in self.targets.all if wanted <= self.targets.members(t))
        return next((target for target in fitting if target.follows(name)), None)

    def _expected_of(self, creations: Iterable[Node], name: str, is_bag: bool) -> Target | None:
        for creation in creations:
            for node, nesting in destinations(self.program, Place(creation)):
                expected = self.expected_at(node, name)
                for _ in nesting:
                    expected = union(argument for t in expected for argument in t.arguments)
                # A place that is declared to take this class too expects no imitation.
                own = {t.node for t in self.program.types(creation)}
                if is_bag or own.isdisjoint(t.node for t in expected):
                    if target := next(
                        filter(None, (self.targets.owning(t, name) for t in expected)), None
                    ):
                        return target
        return None

    def expected_at(self, node: Node, name: str) -> Types:
        """The type that the place of `node` asks for."""
        program, parent = self.program, node.parent
        if parent.kind == "return_statement":
            function = parent.enclosing(*FUNCTIONS)
            return program.declared(function.child("return_type") if function else None)
        if parent.kind in ("typed_parameter", "typed_default_parameter", "assignment"):
            if declared := program.declared(parent.child("type")):
                return declared
        if node.kind == "attribute" and node.role == "left":
            return program.types(node)
        call = call_taking(node)
        if call and call.name == "cast":
            return program.types(call.node)
        if call and parent.kind == "keyword_argument":
            classes = (t for t in program.types(call.callee) if t.kind is Kind.CLASS)
            return union(program.member_types(t, last_name(parent.child("name"))) for t in classes)
        # Where the field is read on something that is also given the real thing.
        return program.types(node) if owner_of(parent) is node and last_name(parent) == name else ()
