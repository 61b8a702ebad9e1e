"""A report as a figure for one column of a paper."""

import math
from itertools import pairwise

from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, NullLocator

from stitcher.memory._row import Row, number
from stitcher.plots._style import Figure, new_figure, tidy

_STORED, _RESIDENT = "#0072b2", "#f0b24a"  # They differ in lightness too, so grey print works.
_WIDTH, _POINTS, _BAR = 3.3, 7, 0.4


def draw(rows: list[Row], steps: int) -> Figure:
    """Plots rows that all have a stored size, measured on `steps` steps."""
    figure = new_figure(_WIDTH, 0.75 + 0.25 * len(rows))
    figure.set_dpi(200)
    axes = figure.subplots()
    axes.set_xscale("log")
    places, ends = [0.0], []
    for before, row in pairwise(rows):  # A gap separates our rows from the others.
        ours = [x.label != x.name for x in (before, row)]
        places.append(places[-1] + 1 + 0.4 * (ours[0] != ours[1]))
    kinds = {"stored": _STORED}
    for place, row in zip(places, rows, strict=True):
        bars = [(row.stored or 0, 0.0, _STORED)]
        if row.resident is not None and row.resident > (row.noise or 0):
            bars.append((row.resident, row.noise or 0, _RESIDENT))
            kinds["resident"] = _RESIDENT
        for i, (size, noise, colour) in enumerate(bars):
            y = place + _BAR * (i - (len(bars) - 1) / 2)
            axes.barh(y, size, _BAR, color=colour)
            if noise > size / 50:  # A shorter error bar would look like a dot.
                axes.plot([size - noise, size + noise], [y, y], color="black", linewidth=0.6)
            axes.annotate(
                number(size),
                (size + noise, y),
                (2, 0),
                textcoords="offset points",
                va="center_baseline",
                fontsize=_POINTS - 0.5,
            )
            ends += [size, size + noise]
    low = min(ends) / 3
    axes.set_xlim(low, max(ends) * (max(ends) / low) ** 0.25)
    axes.set_ylim(places[-1] + 0.6, -0.6)
    axes.set_yticks(places, [row.label for row in rows])
    axes.set_xlabel(f"Bytes a step ({steps:,} steps)", fontsize=_POINTS)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(min(low, 10 ** (math.floor(math.log10(max(ends))) - 1)))  # Two ticks at least.
    tidy(axes)
    axes.tick_params(labelsize=_POINTS)
    axes.tick_params("y", length=0)
    handles = [Patch(color=colour, label=label) for label, colour in kinds.items()]
    figure.legend(
        handles=handles, loc="outside upper right", ncols=2, frameon=False, fontsize=_POINTS
    )
    return figure
