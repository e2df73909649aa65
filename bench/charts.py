"""Draws the charts of the docs: a panel per figure, with medians and their ranges."""

import math
from pathlib import Path

import matplotlib
import matplotlib.figure
from matplotlib.axes import Axes

from .figures import (
    FEW,
    FLOOR,
    FLOOR_PYTHON,
    MANY,
    MODULE,
    MODULE_NODE,
    MODULE_PYTHON,
    NPM,
    OURS_NODE,
    OURS_PYTHON,
    PY,
    Figure,
)
from .report import number

BLUE = "#1f6fb2"
GREY = "#a0a0a0"
COLOURS = {
    MODULE: BLUE,
    MODULE_PYTHON: BLUE,
    MODULE_NODE: BLUE,
    OURS_PYTHON: BLUE,
    OURS_NODE: BLUE,
    MANY: BLUE,
    FEW: "#9cc3e4",
    PY: "#e69f00",
    NPM: "#cc79a7",
    FLOOR: GREY,
    FLOOR_PYTHON: GREY,
}
# A fixed salt and no date, so that the same figures give the same file.
STYLE = {"font.size": 9, "svg.hashsalt": "bench", "svg.fonttype": "none"}


def draw(figures: list[Figure], folder: Path, suffix: str = "svg") -> None:
    folder.mkdir(exist_ok=True)
    for name in {figure.chart for figure in figures if figure.chart}:
        panels = [figure for figure in figures if figure.chart == name]
        rows = math.ceil(len(panels) / 2)
        bars = max(len(panel.samples) for panel in panels)
        with matplotlib.rc_context(STYLE):
            chart = matplotlib.figure.Figure((9.5, rows * (0.7 + 0.3 * bars)), layout="constrained")
            for place, panel in enumerate(panels, start=1):
                _draw_panel(chart.add_subplot(rows, 2, place), panel)
            chart.savefig(folder / f"{name}.{suffix}", metadata={"Date": None})


def _draw_panel(axes: Axes, figure: Figure) -> None:
    widest = max(map(max, figure.samples.values()))
    for place, (subject, samples) in enumerate(figure.samples.items()):
        median, low, high = figure.median(subject), min(samples), max(samples)
        axes.barh(subject, median, color=COLOURS[subject], height=0.7)
        axes.hlines(place, low, high, color="#303030", linewidth=0.8)
        axes.text(high + widest * 0.02, place, number(median), va="center")
    axes.set_title(figure.title.replace(": ", "\n", 1), loc="left", fontsize=9, fontweight="bold")
    axes.set(xlim=(0, widest * 1.15), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
