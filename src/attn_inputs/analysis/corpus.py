"""A tree's text, searched by word so that only the files that matter are ever parsed."""

import codecs
import mmap
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from attn_inputs.analysis.errors import RefusedFileError
from attn_inputs.analysis.source import WORD_BYTES, Source
from attn_inputs.analysis.tree import Language, Tree

MAX_FILE_BYTES = 4 << 20
# Indexing every word costs about as much as this many scans.
_SCANS_BEFORE_INDEXING = 40
_CONTEXT_BYTES = 100
_BLOCK_BYTES = 1 << 15
_WORDS_ONLY = bytes(byte if byte in WORD_BYTES else 32 for byte in range(256))
_WIDE_MARKS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class Context:
    """Patterns for what stands before a word on its line, and after it. Any one pair will do."""

    def __init__(self, *pairs: tuple[str, str]) -> None:
        self._pairs = [
            (re.compile(rf"(?:{before})\Z".encode()), re.compile(rf"(?!\w)(?:{after})".encode()))
            for before, after in pairs
        ]

    def holds(self, word: str, text: bytes) -> bool:
        needle, start = word.encode(), -1
        while (start := text.find(needle, start + 1)) >= 0:
            for before, after in self._pairs:
                if text[start - 1] not in WORD_BYTES and after.match(text, start + len(needle)):
                    earliest = max(start - _CONTEXT_BYTES, 0)
                    if before.search(
                        text, max(text.rfind(b"\n", earliest, start), earliest), start
                    ):
                        return True
        return False


ANYWHERE = Context(("", ""))
CLASS_HEAD = Context(
    (
        r"\b(?:class|struct|union)\s[\w :()\[\]]*",
        r"(?:<[^;{]{0,200}>)?\s*(?:final\b|[{(\[]|:(?!:))",
    ),
    (r"\}\s*", r"\s*[;,]"),
)


class Corpus:
    """`wanted` are the words whose files must be analysed, or else refused out loud."""

    def __init__(self, tree: Tree, wanted: Collection[str]) -> None:
        self.tree = tree
        self.refused = {error.path: error for error in tree.refused}
        self._wanted = [word.encode() for word in wanted]
        # A letter of each word that no table of numbers holds.
        self._anchors = {
            b"_" if b"_" in word else word.strip(b"0123456789abcdefx")[:1] for word in self._wanted
        } | {b";", b"("}
        self._texts: dict[Language, dict[Path, bytes]] = {"python": {}, "cpp": {}}
        self._sources: dict[Path, Source | None] = {}
        self._scans: Counter[Language] = Counter()
        self._indexes: dict[Language, dict[bytes, list[Path]]] = {}
        self._matches: dict[tuple[str, Context, Language], list[Path]] = {}
        self._holders: dict[tuple[str, Language], list[Path]] = {}
        for path, language in tree.files.items():
            try:
                self._texts[language][path] = self._searchable(path)
            except OSError as error:
                self.refuse(RefusedFileError(path, str(error.strerror)))
            except RefusedFileError as error:
                self.refuse(error)

    def refuse(self, error: RefusedFileError) -> None:
        self.refused[error.path] = error
        self._sources[error.path] = None

    def errors(self) -> list[RefusedFileError]:
        """The refusals among the files that the user asked about."""
        return [error for path, error in sorted(self.refused.items()) if self.tree.selects(path)]

    def paths(self, language: Language) -> Collection[Path]:
        return self._texts[language].keys()

    def source(self, path: Path) -> Source | None:
        if path not in self._sources:
            try:
                self._sources[path] = Source(path, path.read_bytes(), self.tree.files[path])
            except OSError as error:
                self.refuse(RefusedFileError(path, str(error.strerror)))
        return self._sources[path]

    def mentions(self, word: str) -> bool:
        return any(self._holding(word, language) for language in self._texts)

    def holding_any(self, words: Collection[str]) -> list[Source]:
        """The files with any of `words` as a whole word."""
        stems = [w.encode() for w in words if not any(o != w and o in w for o in words)]
        whole = re.compile(rb"(?:%b)\b" % "|".join(words).encode())
        paths = (
            path
            for texts in self._texts.values()
            for path, text in texts.items()
            if any(stem in text for stem in stems) and whole.search(text)
        )
        return [source for path in sorted(paths) if (source := self.source(path))]

    def matching(
        self, word: str, context: Context, language: Language, near: Path
    ) -> Iterator[Source]:
        """The files that hold `word` in that context, those nearest to `near` first."""
        key = (word, context, language)
        if key not in self._matches:
            texts = self._texts[language]
            self._matches[key] = [
                p for p in self._holding(word, language) if context.holds(word, texts[p])
            ]
        nearest = sorted(self._matches[key], key=lambda path: remoteness(path, near))
        return filter(None, map(self.source, nearest))

    def _holding(self, word: str, language: Language) -> list[Path]:
        if (word, language) not in self._holders:
            self._scans[language] += 1
            needle = word.encode()
            if self._scans[language] > _SCANS_BEFORE_INDEXING:
                paths = self._index(language).get(needle, [])
            else:
                paths = [path for path, text in self._texts[language].items() if needle in text]
            self._holders[word, language] = paths
        return self._holders[word, language]

    def _index(self, language: Language) -> dict[bytes, list[Path]]:
        if language not in self._indexes:
            index = self._indexes[language] = defaultdict(list)
            for path, text in self._texts[language].items():
                for word in set(text.translate(_WORDS_ONLY).split()):
                    index[word].append(path)
        return self._indexes[language]

    def _searchable(self, path: Path) -> bytes:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size > 4 * _BLOCK_BYTES:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                    return self._searchable_large(path, mapped)
            text = file.read()
        self._refuse_wide(path, text)
        return text

    def _searchable_large(self, path: Path, text: mmap.mmap) -> bytes:
        """Generated tables of numbers can be most of a tree's bytes, so they are dropped."""
        self._refuse_wide(path, text)
        blocks = (
            text[max(start - 256, 0) : start + _BLOCK_BYTES + 256]
            for start in range(0, len(text), _BLOCK_BYTES)
            if any(text.find(anchor, start, start + _BLOCK_BYTES) >= 0 for anchor in self._anchors)
        )
        if len(text) <= MAX_FILE_BYTES:
            return b"\n".join(blocks)
        if any(word in block for block in blocks for word in self._wanted):
            cause = f"{len(text):,} bytes is past the limit of {MAX_FILE_BYTES >> 20} MiB a file"
            raise RefusedFileError(path, cause)
        return b""

    def _refuse_wide(self, path: Path, text: bytes | mmap.mmap) -> None:
        encoding = _WIDE_MARKS.get(text[:2])
        if encoding and any(text.find(w.decode().encode(encoding)) >= 0 for w in self._wanted):
            raise RefusedFileError(path, "the encoding is UTF-16; save the file as UTF-8")


def remoteness(path: Path, near: Path) -> tuple[int, bool, int]:
    """Sorts first the paths that share the most folders with `near`, then its stem."""
    shared = len(os.path.commonprefix([path.parts[:-1], near.parts[:-1]]))
    return -shared, path.stem != near.stem, len(path.parts)
