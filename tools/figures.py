"""Put benchmarks' output into the manual: `python -m tools.figures LOG...`.

A table of figures in a page has a comment above it, and a caption below it:

    <!-- figures: decode_step | Host µs a decode step | Context: 4,096; 131,072 -->
    | Rows | Context | Ours |
    |---|---|---|

    *A caption.*

The comment names the benchmark, the start of the title that it prints, and optionally the rows to
keep. The page's header picks the columns, in any case. The rows and the caption are rewritten from
the last such table that the logs hold whole; a title that matches in full comes first.
Any other table stays as it was, and is listed.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tools.generate import ROOT

PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
SHOWN = re.compile(
    r"^(?P<head><!-- figures: (?P<choice>.*) -->\n(?P<header>\|.*)\n\|.*\n)"
    r"(?P<rows>(?:\|.*\n)*)\n\*.*\*$",
    re.MULTILINE,
)
# What `benchmarks.timing.print_table` prints. A table that was cut short has no last line.
PRINTED = re.compile(
    r"^### (?P<title>.*) \((?P<hardware>.*)\)\n(?P<lines>(?:(?!### ).*\n)*?)Measured in ",
    re.MULTILINE,
)


class Measured(NamedTuple):
    title: str
    hardware: str
    header: list[str]
    rows: list[list[str]]

    def column(self, name: str) -> int:
        names = [each.casefold() for each in self.header]
        if names.count(name.casefold()) != 1:
            raise LookupError(f"it needs one column {name!r}, but the log has {self.header}")
        return names.index(name.casefold())


def cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().split("|")[1:-1]]


def measured_in(log: str) -> Iterator[Measured]:
    for match in PRINTED.finditer(log):
        lines = (line for line in match["lines"].splitlines() if line.startswith("|"))
        header, _, *rows = map(cells, lines)
        yield Measured(match["title"], match["hardware"], header, rows)


def _renewed(shown: re.Match[str], tables: Sequence[Measured], commit: str) -> str:
    benchmark, title, *conditions = shown["choice"].split(" | ")
    matching = [table for table in tables if table.title.startswith(title)]
    if not matching:
        raise LookupError("the logs have no whole table with that title")
    table = ([table for table in matching if table.title == title] or matching)[-1]
    rows = table.rows
    if not rows or any(len(row) != len(table.header) for row in rows):
        raise LookupError("its rows in the log are missing or garbled")
    for name, values in (condition.split(": ") for condition in conditions):
        column, wanted = table.column(name), values.split("; ")
        if missing := set(wanted) - {row[column] for row in rows}:
            raise LookupError(f"the log has no row whose {name} is {min(missing)}")
        rows = [row for row in rows if row[column] in wanted]
    names = cells(shown["header"])
    columns = [table.column(name) for name in names]
    for name, column in zip(names, columns, strict=True):
        if not any(row[column] for row in rows):
            raise LookupError(f"its column {name!r} is empty in the log")
    lines = "".join(f"| {' | '.join(row[column] for column in columns)} |\n" for row in rows)
    caption = f"`python -m benchmarks.{benchmark}` at commit {commit}: {table.hardware}."
    return f"{shown['head']}{lines}\n*{caption}*"


def renew(page: str, tables: Sequence[Measured], commit: str) -> tuple[str, list[str]]:
    """The page with new figures, and why each table that has kept its old ones did."""
    kept = []

    def replacement(shown: re.Match[str]) -> str:
        try:
            return _renewed(shown, tables, commit)
        except LookupError as error:
            kept.append(f"{shown['choice']}: {error}")
            return shown[0]

    return SHOWN.sub(replacement, page), kept


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG")
    parser.add_argument("--commit", default="HEAD", help="the one that was measured")
    arguments = parser.parse_args()
    resolve = ["git", "rev-parse", "--verify", "--short", arguments.commit]
    commit = subprocess.check_output(resolve, cwd=ROOT, text=True).strip()
    logs = (path.read_text("utf-8-sig", "replace") for path in arguments.logs)
    tables = [table for log in logs for table in measured_in(log)]
    if not tables:
        sys.exit("the logs hold no whole table")
    for path in PAGES:
        page, kept = renew(path.read_text("utf-8"), tables, commit)
        path.write_text(page, "utf-8")
        total = len(SHOWN.findall(page))
        print(f"{path.name}: renewed {total - len(kept)} of {total} tables")
        for reason in kept:
            print(f"  kept {reason}")
    subprocess.check_call([sys.executable, "-m", "tools.chart"], cwd=ROOT)


if __name__ == "__main__":
    main()
