"""Draws docs/decode_step.svg from the first table of docs/performance.md."""

import matplotlib.pyplot as plt

from tools.figures import SHOWN, cells
from tools.generate import ROOT

CONTEXT = "4,096"
LINES = {"vLLM V2": "#9a9a9a", "Pinned per field": "#d9922e", "Ours": "#1f6fc5"}


def first_table() -> list[dict[str, str]]:
    shown = SHOWN.search((ROOT / "docs/performance.md").read_text("utf-8"))
    header = cells(shown["header"])
    return [dict(zip(header, cells(row), strict=True)) for row in shown["rows"].splitlines()]


def main() -> None:
    rows = [row for row in first_table() if row["Context"] == CONTEXT]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed"})
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    for index, (name, colour) in enumerate(LINES.items()):
        times = [float(row[name].replace(",", "")) for row in rows]
        places = [place + (index - 1) * 0.28 for place in range(len(rows))]
        bars = axes.bar(places, times, 0.28, label=name, color=colour)
        axes.bar_label(bars, [row[name] for row in rows])
    axes.set_xticks(range(len(rows)), [row["Rows"] for row in rows])
    axes.set(xlabel=f"Rows, with {CONTEXT} tokens each", ylabel="Host µs a decode step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/decode_step.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
