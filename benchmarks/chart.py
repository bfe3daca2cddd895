"""A panel of bars for each figure that has a target against peers."""

from __future__ import annotations

import math
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from aion_actors.bench.job import number
from benchmarks.rows import Results, Row, rows
from benchmarks.table import cell, hardware

OURS, THEIRS = "#d9541e", "#9aa5b1"
COLUMNS = 3


def _panel(axes: Axes, row: Row, most_bars: int) -> None:
    sides = [*row.samples, *row.failed]
    values = [max(0.0, row.median(side) or 0.0) for side in sides]
    bars = axes.barh(sides, values, color=[OURS if side == row.ours else THEIRS for side in sides])
    labels = [cell(row, side) for side in sides]
    axes.bar_label(bars, labels, padding=3)
    notes = ["lower is better" if row.figure.lower_is_better else "higher is better"]
    if row.ratio:
        notes.append(f"{number(row.ratio)}x against {row.best_peer}")
    axes.set_title(row.figure.title, loc="left", fontsize=10, fontweight="bold", pad=17)
    axes.text(0, 1.03, "; ".join(notes), transform=axes.transAxes, color="#52606d")
    axes.set(xticks=[], xlim=(0, max(values) * 1.4 or 1), ylim=(most_bars - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: Results, paths: list[Path]) -> None:
    """Draw to each path, in the format of its suffix, if there is anything to compare."""
    compared = [row for row in rows(results) if len(row.samples) > 1]
    main = [row for row in compared if row.figure.reach or row.group == "durable"] or compared
    if not main:
        return
    main.sort(key=lambda row: row.group != "durable")
    most_bars = max(len(row.samples) + len(row.failed) for row in main)
    lines = math.ceil(len(main) / COLUMNS)
    # Text as text keeps the SVG small, and a fixed salt keeps it the same for the same results.
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "aion"}):
        figure = Figure(figsize=(13, 1.9 * lines + 0.5), layout="constrained")
        figure.get_layout_engine().set(h_pad=0.1, w_pad=0.1)
        for index, row in enumerate(main, 1):
            _panel(figure.add_subplot(lines, COLUMNS, index), row, most_bars)
        figure.supxlabel(f"Medians of {results['repeats']}. {hardware(results)}.", fontsize=9)
        for path in paths:
            figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
