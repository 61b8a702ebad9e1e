"""A picture of what relabeling does."""

import numpy as np
from matplotlib.axes import Axes

from stitcher._src.inspect.goal_report import GoalSummary, most_drawn, percent
from stitcher.plots._style import BLUE, GREY, INK, ORANGE, Figure, new_figure, tidy

_BINS = 40
_LONGEST_NAME = 40


def goal_summary(summary: GoalSummary) -> Figure:
    """Plots which goals relabeling draws, how far ahead they lie, and the share of each outcome.

    Args:
        summary: From `stitcher.goal_summary(buffer)`.
    """
    if not isinstance(summary, GoalSummary):
        raise TypeError(
            f"Give a GoalSummary, not a {type(summary).__name__}: "
            "plots.goal_summary(stitcher.goal_summary(buffer))."
        )
    goals, rest = most_drawn(summary)
    figure = new_figure(11, max(4.6, 1 + 0.24 * len(goals)))
    figure.suptitle(f"Goals of {summary.rows:,} drawn rows", fontsize=11, color=INK)
    grid = figure.add_gridspec(1, 2)
    left, right = (figure.add_subfigure(grid[i]) for i in range(2))
    stacked = right.add_gridspec(2, 1, height_ratios=[1, 1.7])
    rows, distances = (right.add_subfigure(stacked[i]) for i in range(2))
    never = sum(not share for share in summary.goals.values())
    title = "New goals" + (f", and {never:,} more that are never drawn" if never and goals else "")
    others = f"; all other goals have {percent(rest)}" if rest else ""
    _bars(left.subplots(), title, goals, ORANGE, f"of the relabeled rows{others}")
    shares = [
        ("relabeled", summary.relabeled),
        ("no goal ahead", summary.no_goal_ahead),
        ("rewarded", summary.rewarded),
    ]
    axes = rows.subplots()
    _bars(axes, "Rows", shares, BLUE, "of all rows")
    axes.set(xlim=(0, 1.14), xticks=np.linspace(0, 1, 5))
    _distances(distances.subplots(), summary)
    return figure


def _percent_tick(share: float, position: float) -> str:
    return f"{100 * share:g}%"


def _bars(axes: Axes, title: str, shares: list[tuple[str, float]], colour: str, of: str) -> None:
    names = [x if len(x) <= _LONGEST_NAME else x[: _LONGEST_NAME - 1] + "…" for x, _ in shares]
    values = [share for _, share in shares]
    bars = axes.barh(range(len(shares)), values, 0.7, color=colour)
    axes.bar_label(bars, [percent(share) for share in values], padding=3, fontsize=9, color=INK)
    axes.set_yticks(range(len(shares)), names, parse_math=False)
    axes.set(xlim=(0, 1.18 * max(values, default=1) or 1), xlabel=f"share {of}")
    axes.set_ylim(max(len(shares), 3) - 0.4, -0.6)
    axes.xaxis.set_major_formatter(_percent_tick)
    axes.set_title(title, loc="left", fontsize=11, color=INK)
    tidy(axes)


def _distances(axes: Axes, summary: GoalSummary) -> None:
    steps, rows = np.array(list(summary.steps_ahead.items()), np.int64).reshape(-1, 2).T
    median = summary.median_steps_ahead
    if len(steps):
        # Bins of a whole width, with an edge between the goals behind and those ahead.
        width = -(-(np.ptp(steps) + 1) // _BINS)
        bins, which = np.unique((steps - 1) // width, return_inverse=True)
        shares = np.bincount(which, rows) / (summary.relabeled * summary.rows)
        colours = [ORANGE if x >= 0 else GREY for x in bins]
        axes.bar(bins * width + (width + 1) / 2, shares, 0.9 * width, color=colours)
    if median:
        axes.axvline(median, color=INK, linewidth=1, linestyle="--")
    rest = [f"{percent(x)} {name}" for name, x in summary.places.items() if x and name != "ahead"]
    axes.set_xlabel("steps from the row to its new goal" + ("\n" + ", ".join(rest) if rest else ""))
    title = "How far ahead" + (f": the median is {median:,}" if median else "")
    axes.set_title(title, loc="left", fontsize=11, color=INK)
    axes.set_ylabel("of the relabeled rows")
    axes.yaxis.set_major_formatter(_percent_tick)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    tidy(axes)
