"""Write what the field table generates: `python -m tools.generate`, or `make generate`.

Each target file has regions between `BEGIN GENERATED name` and `END GENERATED` comments.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from attn_inputs.schema.fields import (
    ALIASES,
    CARRIED,
    FLAGS,
    OLD_NAMES,
    SCALARS,
    TENSOR_FIELDS,
    TENSOR_NAMES,
)

ROOT = Path(__file__).parent.parent
TARGETS = (
    "cpp/include/attn_inputs/attention_inputs.h",
    "src/attn_inputs/_native.pyi",
    "docs/fields.md",
    "MIGRATION.md",
)
REGION = re.compile(
    r"^(?P<open>(?P<indent> *)\S+ BEGIN GENERATED (?P<name>\w+)[^\n]*\n).*?"
    r"(?P<close>^ *\S+ END GENERATED)",
    re.MULTILINE | re.DOTALL,
)
GROUPED = [field for field in TENSOR_FIELDS if field.by_group]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def cpp_name(member: str) -> str:
    return member.title().replace("_", "")


def cpp_enum() -> Iterator[str]:
    yield from (f"{field.name}," for field in TENSOR_FIELDS)


def cpp_table() -> Iterator[str]:
    for field in TENSOR_FIELDS:
        lists = ", ".join(map(quoted, field.list_names)) or "nullptr, nullptr"
        yield f"{{{{{quoted(field.name)}, {quoted(field.device_name)}}},"
        yield f" {{{lists}}},"
        yield (
            f" {field.item_bytes}, Shape::{cpp_name(field.shape.name)},"
            f" Padding::{cpp_name(field.padding.name)}, {str(field.needs_prefix).lower()},"
        )
        yield f" {quoted(field.value)}}},"


def cpp_members() -> Iterator[str]:
    for field in TENSOR_FIELDS:
        yield f"HostDeviceTensor<Tensor> {field.name};  // {field.shape.value}, {field.dtype}"
    yield from (f"HostDeviceList<Tensor> {field.name}_by_group;" for field in GROUPED)
    yield from (f"int64_t {name} = 0;" for name in SCALARS)
    yield from (f"bool {name} = false;" for name in FLAGS)
    yield from (f"Object {name};" for name in CARRIED)


def cpp_pairs() -> Iterator[str]:
    yield from (f"&Self::{field.name}," for field in TENSOR_FIELDS)


def cpp_lists() -> Iterator[str]:
    yield from (f"case Field::{field.name}: return {field.name}_by_group;" for field in GROUPED)


def cpp_reflection() -> Iterator[str]:
    carried = dict.fromkeys(CARRIED, "Carried untouched for the engine")
    for function, kind, members in (
        ("scalars", "int64_t", SCALARS),
        ("flags", "bool", FLAGS),
        ("carried", "Object", carried),
    ):
        yield f"static const auto& {function}() {{"
        yield f"  static constexpr std::array<Member<{kind}>, {len(members)}> members{{{{"
        for name, doc in members.items():
            yield f"      {{{quoted(name)}, &Self::{name},"
            yield f"       {quoted(doc)}}},"
        yield "  }};"
        yield "  return members;"
        yield "}"


def stub_types(name: str) -> tuple[str, str]:
    """What a tensor field reads as, and what it may be given."""
    side = "Device" if "_device" in name else "Host"
    if any(name in field.list_names for field in TENSOR_FIELDS if field.only_in):
        return f"tuple[{side}Tensor | Any, ...]", f"Sequence[For{side} | None] | None"
    if name.endswith("_by_group"):
        return f"tuple[{side}Tensor, ...]", f"Sequence[For{side}] | None"
    return f"{side}Tensor | Any", f"For{side} | None"


def stub_keywords() -> Iterator[str]:
    yield from (f"{name}: {stub_types(name)[1]} = ...," for name in TENSOR_NAMES)
    yield from (f"{name}: int = ...," for name in SCALARS)
    yield from (f"{name}: bool = ...," for name in FLAGS)
    yield from (f"{name}: Any = ...," for name in CARRIED)


def stub_members() -> Iterator[str]:
    yield from (f"{name}: int" for name in SCALARS)
    yield from (f"{name}: bool" for name in FLAGS)
    yield from (f"{name}: Any" for name in CARRIED)
    for name in TENSOR_NAMES:
        reads, takes = stub_types(name)
        if not name.endswith("_by_group"):
            yield f"{name}: SidedField[{reads.removesuffix(' | Any')}]"
            continue
        yield from ("@property", f"def {name}(self) -> {reads}: ...")
        yield from (f"@{name}.setter", f"def {name}(self, value: {takes}) -> None: ...")
    for old, new in ALIASES.items():
        yield f"{old}: _DeprecatedAlias[{', '.join(stub_types(new))}]"


def docs_tensors() -> Iterator[str]:
    yield "| Field | Shape | Type | Value | In a graph's padding |"
    yield "|---|---|---|---|---|"
    for field in TENSOR_FIELDS:
        name = f"`{field.name}`{' ★' if field.by_group else ''}"
        cells = (name, field.shape.value, field.dtype, field.value, field.padding.value)
        yield f"| {' | '.join(cells)} |"


def docs_scalars() -> Iterator[str]:
    yield from ("| Field | Value |", "|---|---|")
    yield from (f"| `{name}` | {doc} |" for name, doc in (SCALARS | FLAGS).items())
    yield f"| {', '.join(f'`{name}`' for name in CARRIED)} | Carried untouched for the engine |"


def docs_old_names() -> Iterator[str]:
    yield from ("| Old | Now | Until you migrate |", "|---|---|---|")
    for old, new in (ALIASES | OLD_NAMES).items():
        yield f"| `{old}` | `{new}` | {'alias' if old in ALIASES else '`legacy_view`'} |"


WRITERS: dict[str, Callable[[], Iterator[str]]] = {
    writer.__name__: writer
    for writer in (
        *(cpp_enum, cpp_table, cpp_members, cpp_pairs, cpp_lists, cpp_reflection),
        *(stub_keywords, stub_members, docs_tensors, docs_scalars, docs_old_names),
    )
}


def regenerated(text: str) -> str:
    def region(match: re.Match[str]) -> str:
        lines = "".join(f"{match['indent']}{line}\n" for line in WRITERS[match["name"]]())
        return match["open"] + lines + match["close"]

    return REGION.sub(region, text)


if __name__ == "__main__":
    for target in TARGETS:
        path = ROOT / target
        path.write_text(regenerated(path.read_text("utf-8")), "utf-8")
