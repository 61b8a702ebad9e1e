"""Plots how episodes lie across the lanes. It reads the episode records, and decodes no leaf."""

from collections.abc import Sequence

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch

from stitcher._src.base.arrays import HostArray, Mask
from stitcher._src.base.checks import check_int
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect.collection import Collection, needs_one_store
from stitcher._src.inspect.curves import episodes_of
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.episodes import Episodes
from stitcher._src.inspect.sequence import with_all_episodes
from stitcher._src.inspect.tabular import Tabular
from stitcher.plots._style import BLUE, GREY, INK, RED, Figure, new_figure, tidy

_LANES, _STEPS = 32, 512  # What `lanes` shows by default.
_EPISODES = 16  # The default range is widened to include this many of the latest episodes.
_MAX_LINES = 256


def lanes(
    episodes: Sequence[Episode],
    *,
    segment: int | None = None,
    lanes: slice | None = None,
    steps: slice | None = None,
) -> Figure:
    """Plots each lane's episodes as bars along time, including those that are still running.

    Consecutive episodes in a lane alternate between a darker and a paler shade. Given a list, it
    shows only those episodes, and by default all the lanes and times that they span.

    Args:
        episodes: `buffer.episodes`, `stitcher.open` of one store, or a list from one store.
        segment: The length of the segments that were added, to mark their boundaries. A store
            records those only if the segments carry a `state`.
        lanes: The lanes to show. By default, the first 32.
        steps: The times to show. By default, the latest 512 steps, or 16 episodes if longer.
    """
    source = episodes_of(episodes)
    if isinstance(source, Collection):
        raise needs_one_store(source, "This plot")
    is_whole = isinstance(source, Episodes)
    if isinstance(source, Episodes):
        snapshot = _snapshot_of(source)
        running = snapshot.running.episodes
        finished, every = snapshot.finished.episodes, np.arange(snapshot.lane_count)
        oldest = int(np.min(snapshot.oldest(every)))
        lane = np.append(running.lane, finished.lane)
        slowest = np.min(snapshot.now(lane), initial=snapshot.time)
        first = finished.start[-_EPISODES:].min(initial=max(slowest - _STEPS, 0))
        usual = slice(_LANES), slice(first, None)
    else:
        snapshot, held, is_running = _of_one_store(source)
        finished, running = (held.take(np.flatnonzero(x)) for x in (~is_running, is_running))
        oldest = int(held.start.min())
        usual = slice(min(held.lane), max(held.lane) + 1), slice(max(held.stop))
    shown = _window("lanes", lanes or usual[0], 0, snapshot.lane_count)
    now = int(np.max(snapshot.now(np.arange(snapshot.lane_count))))
    times = _window("steps", steps or usual[1], oldest, now)
    figure = new_figure(11, min(1.4 + 0.16 * len(shown), 12))
    axes = figure.subplots()
    handles: list[Patch] = []
    for name, colour, spans, mask in (
        ("terminated", BLUE, finished, finished.terminated != 0),
        ("truncated", RED, finished, finished.terminated == 0),
        ("running", GREY, running, running.terminated == 0),
    )[: 3 if is_whole or len(running.lane) else 2]:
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


def _snapshot_of(episodes: Episodes) -> Snapshot:
    snapshot = episodes._snapshot  # noqa: SLF001
    if snapshot is None or not snapshot.steps:
        raise ValueError("There is nothing to plot: no step is stored yet. Call buffer.flush().")
    return with_all_episodes(snapshot)


def _of_one_store(episodes: Tabular) -> tuple[Snapshot, EpisodeRanges, Mask]:
    """Returns the latest snapshot, each episode's held rows, and a mask of the running ones."""
    sources, _ = episodes._sources()  # noqa: SLF001
    if not sources:
        raise ValueError("There is nothing to plot: no episode has finished, or none was selected.")
    if len({source.snapshot.writer for source in sources}) > 1:
        raise ValueError(
            "Lanes belong to one store, and these episodes are from several, or from before and "
            "after a store was resumed. Plot those of each in turn."
        )
    held = [
        ranges._replace(start=snapshot.finished.first_held(ranges))
        for snapshot, _, ranges, _ in sources
    ]
    ranges = EpisodeRanges(*np.concatenate(held, axis=1))
    running = np.concatenate([x.ids >= x.snapshot.episode_ids.stop for x in sources])
    _, once = np.unique([ranges.lane, ranges.stop], return_index=True, axis=1)
    newest = max((source.snapshot for source in sources), key=lambda snapshot: snapshot.time)
    return newest, ranges.take(once), running[once]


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
