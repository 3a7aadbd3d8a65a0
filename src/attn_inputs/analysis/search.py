"""Text patterns that find the few files worth parsing for a name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from attn_inputs.analysis.source import WORD_BYTES

_WORDS_ONLY = bytes(byte if byte in WORD_BYTES else 32 for byte in range(256))


def words_in(text: bytes) -> set[bytes]:
    return set(text.translate(_WORDS_ONLY).split())


class Heads:
    """Patterns that open with a keyword, and so are quick to find all of. Group 1 has the names."""

    def __init__(self, *patterns: bytes, only_with: bytes = b"") -> None:
        self._patterns, self._only_with = patterns, only_with

    @cached_property
    def _finders(self) -> list[Callable[[bytes], list[bytes]]]:
        return [re.compile(pattern).findall for pattern in self._patterns]

    def names_in(self, text: bytes) -> set[bytes]:
        if self._only_with not in text:
            return set()
        found = b" ".join([group for find in self._finders for group in find(text)])
        return words_in(found)


@dataclass(frozen=True)
class Context:
    """Patterns for what stands just before a word, and just after it."""

    before: bytes = b""
    after: bytes = b""

    def holds(self, word: bytes, text: bytes) -> bool:
        before = re.compile(self.before + rb"\Z")
        for match in re.finditer(re.escape(word) + rb"(?!\w)" + self.after, text):
            start = match.start()
            is_whole = not start or text[start - 1] not in WORD_BYTES
            if is_whole and before.search(text, max(start - 40, 0), start):
                return True
        return False


_CLASS_NAME = (
    rb"\s+((?:[\w:]+(?:\([^()\n]*\))?\s+)?[\w:]+)\s*(?:<[^;{]{0,200}>\s*)?(?:final\b|\{|:(?!:))"
)
CLASSES = {
    "python": Heads(rb"class +(\w+)"),
    "cpp": Heads(*(keyword + _CLASS_NAME for keyword in (b"class", b"struct", b"union"))),
}
ALIASES = Heads(rb"using\s+(\w+)\s*=", rb"typedef\s[^;{]{0,300}?(\w+)\s*[;\[]")
TYPEDEF_STRUCTS = Heads(rb"\}[ \t]*+(\w++)[ \t]*[;,]", only_with=b"typedef ")
BOUND_CLASSES = Heads(rb'class[_h]<([^;"]{0,400}"\w+)"')
PYTHON_FUNCTIONS = Heads(rb"def +(\w+)")
PYTHON_BASES = Heads(rb"class +\w+\(([^)]{0,400})")
ANYWHERE = Context()
CALLED = Context(after=rb"\s*[(<\[]")
DECLARED = Context(before=rb"(?<!return)(?<!else)(?<=[\w>])[ \t*&]+", after=rb"\s*[(;=\[{]")
