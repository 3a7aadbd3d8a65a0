"""Draws docs/decode_step.svg from the first table of docs/performance.md."""

import matplotlib.pyplot as plt

from tools.generate import ROOT

CONTEXT = "4k"
LINES = {"vLLM V2": "#9a9a9a", "Pinned per field": "#d9922e", "Ours": "#1f6fc5"}


def first_table() -> list[dict[str, str]]:
    text = (ROOT / "docs/performance.md").read_text("utf-8")
    lines = text[text.index("\n|") :].strip().split("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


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
