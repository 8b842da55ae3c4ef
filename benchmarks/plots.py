"""Redraws the docs' plots from the tables beside them."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
OURS = "#c2410c"
PEER = "#64748b"


def read_table(page: str, first_column: str) -> tuple[list[str], dict[str, list[str]]]:
    """The headings of the other columns, and each row's cells by its name."""
    lines = dropwhile(lambda line: not line.startswith(f"| {first_column} |"), (DOCS / page).read_text().splitlines())
    heading, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in takewhile(bool, lines))
    return heading[1:], {name.replace("`", ""): cells for name, *cells in rows}


def color(name: str) -> str:
    return PEER if "llama.cpp" in name else OURS


def plot_quality() -> None:
    models, rows = read_table("quality.md", "Mean KL on prose (size)")
    figure, panels = plt.subplots(1, len(models), figsize=(13, 3.8), layout="constrained")
    for column, (model, panel) in enumerate(zip(models, panels, strict=True)):
        for name, cells in rows.items():
            if cells[column] == "not run":
                continue
            divergence, size = map(float, cells[column].removesuffix(" MB)").split(" ("))
            panel.scatter(size, divergence, color=color(name))
            label = name.partition(" ")[2]
            side, offset = ("right", (-5, -3)) if color(name) == OURS else ("left", (5, -3))
            panel.annotate(label, (size, divergence), offset, textcoords="offset points", color=color(name), ha=side)
        panel.margins(x=0.55)
        top = 1.1 * panel.dataLim.ymax
        panel.set(title=model, xlabel="MB", ylabel="mean KL" * (column == 0), ylim=(0, top))
    figure.suptitle("orbitquant (orange) and llama.cpp (grey): lower and further left is better")
    figure.savefig(DOCS / "quality.png")


def plot_speed() -> None:
    models, rows = read_table("performance.md", "Decode, tokens/s")
    rates = {name: cells for name, cells in rows.items() if name.startswith(("orbitquant", "ik_llama.cpp"))}
    figure, panels = plt.subplots(1, len(models), figsize=(11, 1.8), sharey=True, layout="constrained")
    for column, (model, panel) in enumerate(zip(models, panels, strict=True)):
        bars = panel.barh(list(rates), [float(cells[column]) for cells in rates.values()], color=[*map(color, rates)])
        panel.bar_label(bars, padding=3)
        panel.margins(x=0.2)
        panel.set(title=f"SmolLM2-{model}", xlabel="tokens per second, 2 CPU threads")
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "performance.png")


if __name__ == "__main__":
    plot_quality()
    plot_speed()
