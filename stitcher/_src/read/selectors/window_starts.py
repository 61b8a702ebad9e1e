"""Uniform distributions over the rows at which a window or a stack may start."""

import numpy as np

from stitcher._src.base.arrays import Floats, Ints
from stitcher._src.base.window import Start
from stitcher._src.index.episode_index import COLUMNS, EpisodeIndex, EpisodeRanges
from stitcher._src.index.lane_times import Times, in_lanes
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.selectors.full_windows import Full, lane_ends
from stitcher._src.read.selectors.selection import Selection


class SomeRows:
    """The rows from `first_time` on at which a window may start, counted episode by episode.

    With `full`, the window must fit in its episode.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        start: Start,
        first_time: Times,
        unfinished: bool,
        full: Full | None,
    ) -> None:
        self._start, self._first_time, self._full = start, first_time, full
        self._finished, self._segment_starts = snapshot.finished, snapshot.segment_starts
        self._running = snapshot.running if unfinished else EpisodeIndex()
        self._finished_totals = self._totals(self._finished)
        self._running_totals = self._finished_totals[-1] + self._totals(self._running)
        self.total = int(self._running_totals[-1])

    def at(self, positions: Floats | Ints) -> Selection:
        numbers = positions.astype(np.int64)
        columns = np.empty((COLUMNS, len(numbers)), np.int64)
        from_end, is_running = np.empty_like(numbers), numbers >= self._finished_totals[-1]
        for index, totals, mine in (
            (self._finished, self._finished_totals, ~is_running),
            (self._running, self._running_totals, is_running),
        ):
            after = np.searchsorted(totals, numbers[mine], side="right")
            columns[:, mine] = index.episodes.take(after - 1)
            from_end[mine] = totals[after] - numbers[mine]
        episodes = EpisodeRanges(*columns)
        found = self._bounds(episodes)[1] - from_end
        time = self._segment_starts[found] if self._start == "segment" else found
        return Selection(episodes, time)

    def count(self, episodes: EpisodeRanges, limit: Ints | None = None) -> Ints:
        """Returns how many start rows each episode has, in all or before the time `limit`."""
        low, high = self._bounds(episodes, limit)
        rows: Ints = np.maximum(high - low, 0)
        return rows

    def totals_after(self, positions: Ints) -> Ints:
        """Returns cumulative row counts through these sorted positions in `Snapshot.episodes`."""
        ended, running = np.split(positions + 1, [np.searchsorted(positions, self._finished.count)])
        running_totals = self._running_totals[running - self._finished.count]
        return np.concatenate([self._finished_totals[ended], running_totals])

    def _bounds(self, episodes: EpisodeRanges, limit: Ints | None = None) -> tuple[Ints, Ints]:
        """Returns each episode's range of start rows: in steps, or in segments for `"segment"`."""
        low = np.maximum(episodes.start, in_lanes(self._first_time, episodes.lane))
        high = self._finished.drawable_stop(episodes)
        if self._full:
            high = self._full.limit_within(self._finished, episodes)
        if limit is not None:
            high = np.minimum(high, limit)
        if self._start == "episode":
            high = np.minimum(high, episodes.start + 1)
        elif self._start == "segment":
            low, high = np.searchsorted(self._segment_starts, (low, high))
        return low, high

    def _totals(self, index: EpisodeIndex) -> Ints:
        """Returns `[count + 1]` cumulative row counts. Only new episodes are counted each time.

        Like the index's own arrays, the cached array is shared, and is only appended to.
        """
        key = SomeRows, self._start, self._first_time, self._full
        counted, totals = index.memo.get(key, (0, np.zeros(1, np.int64)))
        if counted < index.count:
            if len(totals) <= index.count:
                totals = np.pad(totals[: counted + 1], (0, index.count * 5 // 4 - counted))
            new = self.count(index.episodes.take(slice(counted, None)))
            totals[counted + 1 : index.count + 1] = totals[counted] + np.cumsum(new)
            index.memo[key] = index.count, totals
        return np.asarray(totals[: index.count + 1])


class BeforeLaneEnds:
    """`SomeRows` without those from which a window across episodes would run off its lane.

    Those rows change with every step, so they stay in the running totals, and are skipped.
    """

    def __init__(
        self, snapshot: Snapshot, start: Start, first_time: Times, unfinished: bool, full: Full
    ) -> None:
        self._rows = rows = snapshot.cached(SomeRows, start, first_time, unfinished, None)
        limit, episodes, positions = lane_ends(snapshot, full, unfinished=unfinished)
        unfit = rows.count(episodes) - rows.count(episodes, limit[episodes.lane])
        self._skipped = np.append(0, np.cumsum(unfit))
        self._gaps = rows.totals_after(positions) - self._skipped[1:]  # The rows left before each.
        self.total = rows.total - int(self._skipped[-1])

    def at(self, positions: Floats) -> Selection:
        numbers = positions.astype(np.int64)
        return self._rows.at(numbers + self._skipped[np.searchsorted(self._gaps, numbers, "right")])
