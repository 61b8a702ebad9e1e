"""Learning curves for one run or several. They read the episode table and rewards, no frames."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from stitcher._src.base.arrays import HostArray, Mask
from stitcher._src.base.checks import check_int
from stitcher._src.inspect.achievements import MOST_REWARD, read_achievements
from stitcher._src.inspect.columns import Table
from stitcher._src.inspect.curves import Run, borders, episodes_of, means, read_run
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.sequence import EpisodeSequence
from stitcher._src.inspect.tabular import Tabular
from stitcher.plots._frames import Key
from stitcher.plots._notes import Names
from stitcher.plots._style import BLUE, INK, ORANGE, Figure, new_figure, tidy

_DOTS = 5000
_BINS, _IN_A_BIN = 50, 20  # The default most points, and about the fewest episodes per point.
_PARTS = 8  # If a reward has more parts, only their sum is plotted.
_RATE_COLUMNS = 6
_TITLES = {
    "return": "Return",
    "length": "Length",
    "score": "Score (geometric mean of the rates), %",
    "return_percent": f"Return, % of {MOST_REWARD}",
}


def returns(
    episodes: Sequence[Any] | Mapping[str, Any],
    *,
    achieved: Key = None,
    names: Names = None,
    bins: int | None = None,
    progress: bool = True,
) -> Figure:
    """Plots each episode's return and length against its store's step count when it ended.

    One run is plotted with a dot for each episode, up to 5,000, and with up to 8 parts of its
    reward. Running episodes are marked at their length so far, and are left out of the means.

    Several runs, or one with `achieved`, are plotted as means over equal bins of steps. A line is
    the mean over seeds, and its band is one standard deviation each way. A line has a point only
    where every seed has one.

    An episode whose first rows were evicted has no return. Neither has its bin, since the other
    episodes there are biased towards short ones.

    Args:
        episodes: A run: a buffer, its episodes, `stitcher.open(path)` or a selection. Or a list of
            runs, which are seeds. Or a dict from labels to either. Where means are plotted, each
            store of a folder is a seed.
        achieved: The key of `obs` that holds a mask of achievements, such as `"achievements"`. It
            adds the score and each rate, as `stitcher.craftax.scores` computes them.
        names: The name of each achievement. Craftax's are known.
        bins: The number of points in a line. By default at most 50, each for about 20 episodes or
            more.
        progress: Whether to show a bar, if it takes more than a second.
    """
    bins = None if bins is None else check_int("bins", bins, 1)
    if achieved is None and names is not None:
        raise ValueError('names are those of a mask. Give its key too, as achieved="achievements".')
    if not isinstance(episodes, Mapping) and not _are_runs(episodes) and achieved is None:
        return _one_run(episodes_of(episodes), bins, progress)
    groups: dict[str, list[Run]] = {}
    for label, value in (episodes if isinstance(episodes, Mapping) else {"": episodes}).items():
        runs = [read_run(x, progress=progress) for x in (value if _are_runs(value) else [value])]
        seeds = [x.take(~x.table["running"]) for run in runs for x in run.stores().values()]
        if not all(len(x.places) for x in seeds):
            raise ValueError(
                f"There is nothing to plot of {f'{label!r}' if label else 'a run'}: no episode has "
                "finished, or none was selected. Leave it out."
            )
        groups[str(label)] = seeds
    if not groups:
        raise ValueError('There is nothing to plot. Give some runs, as in {"ppo": episodes}.')
    most = max(min(len(x.places) for x in seeds) for seeds in groups.values())
    ended = np.concatenate([x.table["ended"] for seeds in groups.values() for x in seeds])
    edges = borders(ended, bins or min(max(most // _IN_A_BIN, 1), _BINS))

    def curves(run: Run) -> Table:
        scores: Table = {}
        if achieved is not None:
            found = read_achievements(run, achieved, names)
            run, scores = found.run, found.over(edges)
        table = run.table | {"length": run.table["length"] + run.table["evicted"]}
        own = {x: means(table["ended"], table[x], edges) for x in ("ended", "return", "length")}
        return own | scores

    return _several({label: list(map(curves, seeds)) for label, seeds in groups.items()})


def _are_runs(value: object) -> bool:
    """Whether it is a list of runs, and not one of episodes."""
    if not isinstance(value, Sequence) or isinstance(value, Tabular | str):
        return False
    return bool(value) and not isinstance(value[0], Episode)


def _several(groups: Mapping[str, list[Table]]) -> Figure:
    first, *others = (table for seeds in groups.values() for table in seeds)
    if any(list(table) != list(first) for table in others):
        raise ValueError("These runs have different achievements. Plot one game at a time.")
    main, rates = [x for x in _TITLES if x in first], [x for x in first if x.startswith("rate.")]
    never = [x for x in rates if not any((table[x] > 0).any() for table in (first, *others))]
    rates = [x for x in rates if x not in never]
    rows = -(-len(rates) // _RATE_COLUMNS)
    below = 1.5 * rows + 0.6 + 0.16 * (len(never) // 7)
    figure = new_figure(11, 3.6 + below * bool(rates or never))
    halves: Any = figure.subfigures(2, height_ratios=[3.2, below]) if rates or never else None
    top, bottom = (figure, None) if halves is None else halves
    panels = dict(zip(main, top.subplots(1, len(main)), strict=True))
    for name, axes in panels.items():
        _label(axes, _TITLES[name])
    if bottom:
        bottom.suptitle("Success rates, % of episodes", x=0.005, ha="left", fontsize=11, color=INK)
        for i, name in enumerate(rates):
            axes = panels[name] = bottom.add_subplot(rows, _RATE_COLUMNS, i + 1)
            _label(axes, name.removeprefix("rate."), small=True)
        if never:
            text = "Never achieved: " + ", ".join(x.removeprefix("rate.") for x in never)
            lines = textwrap.fill(text, 160)
            bottom.supxlabel(lines, x=0.005, ha="left", fontsize=9, color=INK, parse_math=False)
    handles = []
    for i, (label, seeds) in enumerate(groups.items()):
        style: Any = {"color": f"C{i % 10}", "linestyle": ("-", "--", ":")[i // 10 % 3]}
        x = np.mean([table["ended"] for table in seeds], axis=0)
        for name, axes in panels.items():
            y = np.array([table[name] for table in seeds])
            y[~np.isfinite(y)] = np.nan
            mean = y.mean(axis=0)
            axes.plot(x, mean, marker=".", markersize=4, **style)
            if len(seeds) > 1:
                spread = y.std(axis=0, ddof=1)
                axes.fill_between(
                    x, mean - spread, mean + spread, color=style["color"], alpha=0.2, lw=0
                )
        count = f"mean ± s.d. of {len(seeds)} seeds" * (len(seeds) > 1)
        if np.isnan(x).all():
            count = f"its {len(seeds)} seeds share no stretch of steps"
        if text := ": ".join(filter(None, (label, count))):
            handles.append(Line2D([], [], label=text, **style))
    limits = panels["length"].get_xlim()
    for name, axes in panels.items():
        axes.set_xlim(limits)
        if name in rates:
            axes.set_ylim(0, min(axes.get_ylim()[1], 102))
            axes.locator_params(axis="x", nbins=3)
    if any((np.isnan(x["return"]) & ~np.isnan(x["ended"])).any() for x in (first, *others)):
        panels["return"].set_title("none where partly evicted", loc="right", fontsize=9)
    _legend(figure, handles, "outside upper center")
    return figure


def _one_run(episodes: Tabular, bins: int | None, progress: bool) -> Figure:
    run = read_run(episodes, progress=progress)
    running = run.take(run.table["running"]).table
    if isinstance(episodes, EpisodeSequence):
        running = read_run(episodes.running, progress=progress).table
    if not len(run.places) + len(running["id"]):
        raise ValueError(
            "There is nothing to plot: no step is stored yet. Call buffer.flush()."
            if isinstance(episodes, EpisodeSequence)
            else "There is nothing to plot: no episode has finished, or none was selected."
        )
    table = run.take(~run.table["running"]).table
    parts = [name for name in table if name.startswith("return") and name != "return"]
    figure = new_figure(11, 3.4)
    left, *middle, right = figure.subplots(1, 2 + (1 < len(parts) <= _PARTS))
    ended, cut = table["ended"], table["evicted"] > 0
    _trend(_label(left, "Return"), ended, table["return"], BLUE, cut, bins)
    for axes in middle:
        for i, name in enumerate(parts):
            _trend(_label(axes, "Parts of the return"), ended, table[name], f"C{i}", cut, bins)
        handles = [Patch(color=f"C{i}", label=name) for i, name in enumerate(parts)]
        _legend(figure, handles, "outside lower center")
    lengths = table["length"] + table["evicted"]
    _trend(_label(right, "Length"), ended, lengths, ORANGE, np.zeros_like(cut), bins)
    if count := len(running["id"]):
        so_far = running["length"] + running["evicted"]
        right.scatter(running["ended"], so_far, 16, "none", marker="^", edgecolors=INK, lw=0.6)
        right.set_title(f"△ {count:,} still running, so far", loc="right", fontsize=9)
    if cut.any():
        left.set_title(f"{cut.sum():,} partly evicted episodes have none", loc="right", fontsize=9)
    return figure


def _trend(
    axes: Axes, x: HostArray, y: HostArray, colour: str, cut: Mask, bins: int | None
) -> None:
    known = np.flatnonzero(np.isfinite(y))
    dots = known[np.linspace(0, len(known) - 1, min(len(known), _DOTS)).astype(int)]
    axes.scatter(x[dots], y[dots], 10, colour, alpha=0.35 if len(dots) > 50 else 0.9, linewidths=0)
    counted = np.flatnonzero(np.isfinite(y) | cut)
    if (count := min(bins or min(len(counted) // _IN_A_BIN, _BINS), len(counted))) > 1:
        groups = [group for group in np.array_split(counted, count) if not cut[group].any()]
        axes.plot(
            *([z[group].mean() for group in groups] for z in (x, y)), color=colour, linewidth=2
        )


def _label(axes: Axes, title: str, *, small: bool = False) -> Axes:
    axes.set_title(title, loc="left", fontsize=9 if small else 11, color=INK, parse_math=False)
    axes.set_xlabel("" if small else "environment steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    tidy(axes)
    return axes


def _legend(figure: Figure, handles: Sequence[Patch | Line2D], place: Any) -> None:
    """Labels are set afterwards, since Matplotlib drops one that starts with an underscore."""
    if handles:
        legend = figure.legend(handles, ["x"] * len(handles), loc=place, ncols=3, frameon=False)
        for text, handle in zip(legend.get_texts(), handles, strict=True):
            text.set(text=handle.get_label(), parse_math=False)
