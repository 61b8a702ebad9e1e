"""Plots the peers' figures: a column for each measure, and a row for each kind of input."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers.libraries import LIBRARIES

COLUMNS = {
    "resident": "Resident bytes a step\n(less is better)",
    "sample 256": "Milliseconds for a batch of 256\n(less is better)",
    "adding": "Steps added a second\n(more is better)",
}
INPUTS = {False: "Given raw frames", True: "Given packed rows"}


def draw(figures: Sequence[dict[str, Any]], folder: Path) -> None:
    """Writes a picture for each environment."""
    found: dict[str, dict[str, dict[str, float]]] = {}
    for figure in figures:
        if figure["benchmark"] == "peers":
            env, library, measure = figure["name"].split(": ")
            found.setdefault(env, {}).setdefault(library, {})[measure] = figure["value"]
    for env, libraries in found.items():
        _picture(env, libraries).savefig(folder / f"{env.replace('/', '-')}.png", dpi=110)


def _picture(env: str, libraries: dict[str, dict[str, float]]) -> Figure:
    groups: dict[str, list[str]] = {}
    for name in libraries:
        groups.setdefault(INPUTS[LIBRARIES[name].packed_input], []).append(name)
    picture = Figure((10, 4.4), layout="constrained")
    picture.suptitle(f"{env}: each library's best round, on log scales", fontsize=11)
    heights = [len(names) for names in groups.values()]
    options = {"sharex": "col", "sharey": "row", "squeeze": False, "height_ratios": heights}
    grid = picture.subplots(len(groups), len(COLUMNS), **options)
    for row, (label, names) in zip(grid, groups.items(), strict=True):
        for axes, measure in zip(row, COLUMNS, strict=True):
            _bars(axes, {name: libraries[name][measure] for name in reversed(names)})
        row[0].set_ylabel(label.replace(" ", "\n", 1), fontweight="bold")
    for axes, (measure, title) in zip(grid[0], COLUMNS.items(), strict=True):
        values = [measures[measure] for measures in libraries.values()]
        axes.set_xlim(min(values) / 3, max(values) * 10)
        axes.set_title(title, fontsize=10)
    picture.align_ylabels()
    return picture


def _bars(axes: Axes, values: dict[str, float]) -> None:
    colours = ["tab:blue" if name.startswith("stitcher") else "darkgray" for name in values]
    bars = axes.barh(list(values), list(values.values()), color=colours, log=True)
    labels = [f"{float(f'{x:.3g}'):,.0f}" if x >= 10 else f"{x:#.2g}" for x in values.values()]
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
