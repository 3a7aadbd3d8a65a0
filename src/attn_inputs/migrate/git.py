"""What git knows of a tree: the lines that a branch has added, and the files that it tracks."""

import os
import re
import subprocess
from pathlib import Path

from attn_inputs.analysis.errors import InputError
from attn_inputs.analysis.reference import Reference

_HUNK = re.compile(rb"^@@ -\S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)
_DIFF = ("diff", "--relative", "--find-renames", "--no-ext-diff", "--no-textconv", "--no-color")


class Branch:
    """What `root` has that it did not have where it left, or last merged, `revision`."""

    def __init__(self, root: Path, revision: str) -> None:
        self._root = root
        self._base = _git(root, "merge-base", "--end-of-options", revision, "HEAD").decode().strip()
        self._untracked = set(_names(root, "ls-files", "--others", "--exclude-standard"))
        # Each changed file's names: the one before a move, if any, then the present one.
        self._changed: dict[str, list[str]] = {}
        entries = iter(_names(root, *_DIFF, "--name-status", self._base))
        for status in entries:
            names = [next(entries) for _ in range(2 if status[0] in "RC" else 1)]
            self._changed[names[-1]] = names
        self._lines: dict[str, set[int]] = {}

    def added(self, reference: Reference) -> bool:
        name = reference.source.path.relative_to(self._root).as_posix()
        if name not in self._changed:
            return name in self._untracked
        if name not in self._lines:
            exact = ("--unified=0", "--inter-hunk-context=0", "--text", "--ignore-all-space")
            patch = _git(self._root, *_DIFF, *exact, self._base, "--", *self._changed[name])
            spans = ((int(first), int(count or 1)) for first, count in _HUNK.findall(patch))
            self._lines[name] = {n for first, count in spans for n in range(first, first + count)}
        return reference.source.line_number(reference.offset) in self._lines[name]


def tracked_but_ignored(root: Path) -> list[Path]:
    """Files that are part of the project though `.gitignore` matches them."""
    try:
        names = _names(root, "ls-files", "--cached", "--ignored", "--exclude-standard")
    except InputError:
        return []
    return [path for name in names if (path := root / name).is_file() and not path.is_symlink()]


def _names(root: Path, command: str, *arguments: str) -> list[str]:
    return os.fsdecode(_git(root, command, "-z", *arguments)).split("\0")[:-1]


def _git(root: Path, *arguments: str) -> bytes:
    command = ("git", "--literal-pathspecs", "-C", str(root), *arguments)
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except FileNotFoundError:
        raise InputError("--since needs git, which is not installed") from None
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").strip() or "no commit in common with HEAD"
        raise InputError(f"--since: {cause.removeprefix('fatal: ')}") from None
