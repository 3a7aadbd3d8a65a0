"""Benchmarks' output reaches the manual's tables, and only when it is whole."""

import pytest

from benchmarks.timing import hardware, print_table
from tools.figures import PAGES, SHOWN, measured_in, renew
from tools.generate import ROOT

PAGE = """Before.

<!-- figures: sums | Host µs | Rows: 1; 2,048 -->
| Ours | Rows |
|---|---|
| 9 | 1 |

*Old.*

After.
"""
HEADER = ["rows", "ours", "≤ 8"]
ROWS = [[1, 5.318, "met"], [32, 9.999, "MISSED"], [2048, 1234.6, "MISSED"]]


def printed(capsys, header=HEADER, rows=ROWS):
    print_table("Host µs a step (of any kind)", header, rows)
    return capsys.readouterr().out


def test_the_page_picks_rows_and_columns_of_the_last_run(capsys):
    log = printed(capsys, rows=[[1, 7.0, ""], [2048, 7.0, ""]]) + printed(capsys)
    log = log.replace("| 32 |", "A warning.\n| 32 |")
    caption = f"*`python -m benchmarks.sums` at commit abc1234: {hardware()}.*"
    expected = PAGE.replace("| 9 | 1 |", "| 5.32 | 1 |\n| 1,235 | 2,048 |").replace(
        "*Old.*", caption
    )
    assert renew(PAGE, list(measured_in(log)), "abc1234") == (expected, [])


def test_a_title_in_full_beats_a_later_one_that_starts_with_it(capsys):
    print_table("Host µs", HEADER, ROWS)
    log = capsys.readouterr().out + printed(capsys, rows=[[1, 7.0, ""], [2048, 7.0, ""]])
    page, kept = renew(PAGE, list(measured_in(log)), "abc1234")
    assert "| 5.32 | 1 |" in page
    assert not kept


def test_a_run_that_was_cut_short_changes_nothing(capsys):
    cut = printed(capsys).partition("\nMeasured")[0]
    print_table("Another", HEADER, ROWS)
    page, [reason] = renew(PAGE, list(measured_in(cut + capsys.readouterr().out)), "abc1234")
    assert page == PAGE
    assert "no whole table" in reason


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"header": ["rows", "mine", "≤ 8"]}, "needs one column 'Ours'"),
        ({"header": ["rows", "ours", "Ours"]}, "needs one column 'Ours'"),
        ({"rows": ROWS[:2]}, "no row whose Rows is 2,048"),
        ({"rows": [[1, "", ""], [2048, "", ""]]}, "'Ours' is empty"),
        ({"rows": [*ROWS, [4096, 1.0]]}, "garbled"),
    ],
)
def test_a_table_that_lacks_something_changes_nothing(capsys, changes, message):
    page, [reason] = renew(PAGE, list(measured_in(printed(capsys, **changes))), "abc1234")
    assert page == PAGE
    assert message in reason


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_marked_table_is_well_formed_and_names_a_benchmark(path):
    text = path.read_text("utf-8")
    names = [shown["choice"].split(" | ")[0] for shown in SHOWN.finditer(text)]
    assert len(names) == text.count("<!-- figures")
    assert all((ROOT / f"benchmarks/{name}.py").exists() for name in names)
