"""Pictures of a whole run. They read the table of episodes and the rewards, and no frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from stitcher._src.base.arrays import HostArray, Mask
from stitcher._src.base.checks import check_int
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect.collection import Collection, needs_one_store
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.episode_list import EpisodeList, sources_of
from stitcher._src.inspect.episodes import Episodes
from stitcher._src.inspect.sequence import with_all_episodes
from stitcher.plots._style import BLUE, GREY, INK, ORANGE, RED, Figure, new_figure, tidy

_DOTS = 5000
_BINS = 50
_LANES, _STEPS = 32, 512  # What `lanes` shows by default.
_EPISODES = 16  # It shows more steps, if that takes in so many of the newest episodes.
_MAX_LINES = 256
_PARTS = 8  # Of a reward with more, only the sum is drawn.


def returns(episodes: Sequence[Episode]) -> Figure:
    """The return and the length of each episode, against the steps of its store when it ended.

    The lines are means over consecutive groups of all episodes. An episode whose head is evicted
    has no return, and its group has no mean, since the others there are the short ones. Of more
    than 5,000 episodes, an even selection is drawn as dots. Up to 8 parts of a reward are also
    drawn, in a third panel.

    Args:
        episodes: `buffer.episodes`, `stitcher.open(path)`, or any list of episodes.
    """
    if isinstance(episodes, Episodes):
        snapshot, table = _snapshot_of(episodes), episodes.table()
        ended = _rows_by(snapshot, table["start"] + table["length"], table["lane"])
    else:
        table = (chosen := _selection(episodes)).table()
        ended = np.array([_rows_by(x._snapshot, x.start + x.length, x.lane) for x in chosen])  # noqa: SLF001
    order = np.argsort(ended, kind="stable")
    ended, table = ended[order], {name: column[order] for name, column in table.items()}
    parts = [name for name in table if name.startswith("return") and name != "return"]
    figure = new_figure(11, 3.4)
    left, *middle, right = figure.subplots(1, 2 + (1 < len(parts) <= _PARTS))
    cut = table["evicted"] > 0
    _trend(left, "Return", ended, table["return"], BLUE, cut)
    for axes in middle:
        for i, name in enumerate(parts):
            _trend(axes, "Parts of the return", ended, table[name], f"C{i}", cut)
        handles = [Patch(color=f"C{i}", label=name) for i, name in enumerate(parts)]
        figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    _trend(right, "Length", ended, table["length"] + table["evicted"], ORANGE, np.zeros_like(cut))
    if cut.any():
        left.set_title(f"{cut.sum():,} partly evicted episodes have none", loc="right", fontsize=9)
    return figure


def lanes(
    episodes: Sequence[Episode],
    *,
    segment: int | None = None,
    lanes: slice | None = None,
    steps: slice | None = None,
) -> Figure:
    """How episodes lie across the lanes, with those that are still running.

    Neighbours in a lane take turns in a darker and a paler shade. Of a list, only its own episodes
    are drawn, and by default all the lanes and times that they span.

    Args:
        episodes: `buffer.episodes`, `stitcher.open` of one store, or a list of one store's.
        segment: The length of the segments that were added, to draw their borders. A store knows
            them by itself only if they carry a `state`.
        lanes: Those to show. By default, the first 32.
        steps: The times to show. By default, the newest 512 steps, or 16 episodes if longer.
    """
    if isinstance(episodes, Collection):
        raise needs_one_store(episodes, "This plot")
    if is_whole := isinstance(episodes, Episodes):
        snapshot = _snapshot_of(episodes)
        finished, every = snapshot.finished.episodes, np.arange(snapshot.lane_count)
        oldest = int(np.min(snapshot.oldest(every)))
        lane = np.append(snapshot.running.episodes.lane, finished.lane)
        slowest = np.min(snapshot.now(lane), initial=snapshot.time)
        first = finished.start[-_EPISODES:].min(initial=max(slowest - _STEPS, 0))
        usual = slice(_LANES), slice(first, None)
    else:
        snapshot, finished = _of_one_store(_selection(episodes))
        oldest = int(finished.start.min())
        usual = slice(min(finished.lane), max(finished.lane) + 1), slice(max(finished.stop))
    shown = _window("lanes", lanes or usual[0], 0, snapshot.lane_count)
    now = int(np.max(snapshot.now(np.arange(snapshot.lane_count))))
    times = _window("steps", steps or usual[1], oldest, now)
    figure = new_figure(11, min(1.4 + 0.16 * len(shown), 12))
    axes, running = figure.subplots(), snapshot.running.episodes
    handles: list[Patch] = []
    for name, colour, spans, mask in (
        ("terminated", BLUE, finished, finished.terminated != 0),
        ("truncated", RED, finished, finished.terminated == 0),
        ("running", GREY, running, running.terminated == 0),
    )[: 3 if is_whole else 2]:
        mask &= (spans.lane >= shown.start) & (spans.lane < shown.stop)
        mask &= (spans.stop > times.start) & (spans.start < times.stop)
        start = snapshot.finished.first_held(spans) if is_whole else spans.start
        mask &= start < spans.stop
        x = np.array([start, spans.stop, spans.stop, start])[:, mask]
        y = spans.lane[mask] + np.array([[-0.4], [-0.4], [0.4], [0.4]])
        boxes = list(np.stack([x.T, y.T], axis=-1))
        paler = _every_second(spans.lane)[mask] & (name != "running")
        colours = [to_rgba(colour, 0.6 if pale else 1) for pale in paler]
        edge = 0 if is_whole else 0.5  # An episode of a long run may be thinner than a pixel.
        axes.add_collection(PolyCollection(boxes, color=colours, linewidth=edge, label=name))
        handles.append(Patch(color=colour, label=name))
    borders = snapshot.segment_starts
    borders = borders[(borders >= times.start) & (borders <= times.stop)]
    if segment is not None:
        segment = check_int("segment", segment, 1)
        borders = np.arange(times.start + -times.start % segment, times.stop + 1, segment)
    if 0 < len(borders) <= _MAX_LINES:  # More would hide the episodes.
        top, bottom = shown.start - 0.5, shown.stop - 0.5
        axes.vlines(borders, top, bottom, color="white", linewidth=0.6, label="segments")
        handles.append(Patch(facecolor=INK, edgecolor="white", hatch="||", label="segments"))
    axes.set(xlim=(times.start, times.stop), ylim=(shown.stop - 0.5, shown.start - 0.5))
    axes.set(xlabel="time, in steps of a lane", ylabel="lane")
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)
    tidy(axes)
    return figure


def _rows_by(snapshot: Snapshot, time: Any, lane: Any) -> Any:
    """The store's steps when a lane had these. Uneven lanes are taken to keep their pace."""
    return time * (snapshot.added_steps / snapshot.now(lane))


def _snapshot_of(episodes: Episodes) -> Snapshot:
    snapshot = episodes._snapshot  # noqa: SLF001
    if snapshot is None or not snapshot.steps:
        raise ValueError("There is nothing to draw: no step is stored yet. Call buffer.flush().")
    return with_all_episodes(snapshot)


def _selection(episodes: Sequence[Episode]) -> EpisodeList:
    if not isinstance(episodes, Sequence):
        raise TypeError(
            "Give buffer.episodes, stitcher.open(path) or a list of episodes, not a "
            f"{type(episodes).__name__}."
        )
    if not episodes:
        raise ValueError("There is nothing to draw: no episode has finished, or none was selected.")
    return EpisodeList(episodes)


def _of_one_store(episodes: EpisodeList) -> tuple[Snapshot, EpisodeRanges]:
    """The newest of the episodes' snapshots, and the rows held of each episode, by its id."""
    sources, _ = sources_of(episodes)
    if len({source.snapshot.writer for source in sources}) > 1:
        raise ValueError(
            "Lanes belong to one store, and these episodes are from several, or from before and "
            "after a store was resumed. Draw those of each in turn."
        )
    held = [
        ranges._replace(start=snapshot.finished.first_held(ranges))
        for snapshot, _, ranges, _ in sources
    ]
    _, once = np.unique(np.concatenate([source.ids for source in sources]), return_index=True)
    newest = max((source.snapshot for source in sources), key=lambda snapshot: snapshot.time)
    return newest, EpisodeRanges(*np.concatenate(held, axis=1)).take(once)


def _every_second(lane: HostArray) -> Mask:
    """A mask that alternates along the episodes of each lane, and leaves out its first."""
    rank = np.argsort(np.argsort(lane, kind="stable")) - np.searchsorted(np.sort(lane), lane)
    return (rank % 2).astype(bool)


def _window(name: str, wanted: slice, low: int, high: int) -> range:
    if not isinstance(wanted, slice) or wanted.step not in (None, 1):
        raise TypeError(f"{name} must be a slice without a step, like slice(8, 16), not {wanted}.")
    window = range(high)[wanted]
    window = range(max(window.start, low), window.stop)
    if not window:
        raise ValueError(f"{name}={wanted} has none of the {name} {low} to {high - 1}.")
    return window


def _trend(axes: Axes, title: str, x: HostArray, y: HostArray, colour: str, cut: Mask) -> None:
    known = np.flatnonzero(np.isfinite(y))
    dots = known[np.linspace(0, len(known) - 1, min(len(known), _DOTS)).astype(int)]
    axes.scatter(x[dots], y[dots], 10, colour, alpha=0.35 if len(dots) > 50 else 0.9, linewidths=0)
    counted = np.flatnonzero(np.isfinite(y) | cut)
    if (count := min(len(counted) // 20, _BINS)) > 1:
        groups = [group for group in np.array_split(counted, count) if not cut[group].any()]
        axes.plot(
            *([z[group].mean() for group in groups] for z in (x, y)), color=colour, linewidth=2
        )
    axes.set_title(title, loc="left", fontsize=11, color=INK)
    axes.set_xlabel("environment steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    tidy(axes)
