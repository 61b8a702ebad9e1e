"""The weights of one store's rows, which catch up with its snapshots."""

import contextlib
from collections.abc import Iterator
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from stitcher._src.base.arrays import Floats, Ints, Mask
from stitcher._src.base.ranges import expand, slices
from stitcher._src.base.window import Start
from stitcher._src.index.lane_times import LaneTimes, Times
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.index.strips import Strips
from stitcher._src.read.selectors.full_windows import Full, lane_ends
from stitcher._src.read.selectors.priorities import Table, Tails
from stitcher._src.read.selectors.sum_tree import SumTree

_ROWS_AT_ONCE = 2**20  # It bounds the memory of catching up.

Kind: TypeAlias = Start | tuple[Start, Full]  # The kind of row that may start a sequence.


class RowWeights:
    """A sum tree with a *cell* for each time and lane. Rows that cannot be picked weigh 0.

    With uneven lanes, a row's cell is its position: the tree acts as one lane indexed by position.
    """

    changed: Mask | None = None  # The cells set since the last save, or None if never saved.
    _with_running = False  # Whether it had running episodes when it last caught up.
    _tails: Tails | None = None  # The tails of uneven lanes, when it last caught up.
    _ticks: tuple[int, int] | None = None  # The oldest step and the time, when it last caught up.

    def __init__(self, lanes: int, kind: Kind, oldest_step: int) -> None:
        self.tree, self._lanes = SumTree(1), lanes
        self._start = kind[0] if isinstance(kind, tuple) else kind
        self._full = kind[1] if isinstance(kind, tuple) else None
        self._base = oldest_step  # The time of cell 0.
        self._oldest_step = oldest_step
        # How far it has caught up: in finished episodes, and in each lane's time.
        self._next_id, self._next_time = 0, np.zeros(lanes, np.int64)
        self._seen: object = None

    @classmethod
    def of(cls, start: Start, table: Table) -> Self:
        self = cls(1 if table.tails else len(table.next_time), start, table.oldest_step)
        self.tree, self._base = SumTree(len(table.weights), table.weights), table.base
        self._next_id, self._next_time = table.next_id, table.next_time
        self._tails = table.tails
        return self

    def table(self) -> Table:
        progress = self._base, self._oldest_step, self._next_id, self._next_time
        return Table(self.tree.weights, *progress, self.changed, self._tails)

    @contextlib.contextmanager
    def from_time(self, snapshot: Snapshot, time: Times) -> Iterator[int]:
        """Hides rows before `time` during the context. Yields the first cell to draw from."""
        if not isinstance(time, LaneTimes):
            yield (time - self._base) * self._lanes if time > self._oldest_step else 0
        elif time == snapshot.first_time(1):
            yield 0
        else:  # The earlier rows of uneven lanes lie scattered.
            lanes = np.arange(snapshot.lane_count)
            until = np.minimum(time[lanes], snapshot.now(lanes))
            lane, earlier = expand(np.asarray(snapshot.oldest(lanes)), until)
            weights = self.tree.weights[cells := self.cells(snapshot, earlier, lane)]
            try:
                self.tree.set(cells, 0)
                yield 0
            finally:
                self.tree.set(cells, weights)

    def cells(self, snapshot: Snapshot, time: Ints, lane: Ints) -> Ints:
        """Returns the cells of some held rows."""
        if snapshot.strips:
            return snapshot.strips.positions(time, lane) - self._base
        return (time - self._base) * self._lanes + lane

    def rows(self, snapshot: Snapshot, cells: Ints) -> tuple[Ints, Ints]:
        """The time and the lane of each cell."""
        if snapshot.strips:
            return snapshot.strips.rows(cells + self._base)
        time, lane = np.divmod(cells, self._lanes)
        return time + self._base, lane

    def catch_up(self, snapshot: Snapshot, unfinished: bool, new: "float | RowWeights") -> None:
        """Drops the evicted rows. New ones get the weight `new`, or their own weight in `new`."""
        if not snapshot.strips:
            self._slide(snapshot.oldest_step, snapshot.time)
        elif self._ticks != (snapshot.oldest_step, snapshot.time):
            self._follow(snapshot, snapshot.strips)
        if self._seen is snapshot.lanes and self._with_running == unfinished:
            return
        lanes, first, high = self._new_runs(snapshot, unfinished)
        low = np.maximum(np.maximum(first, self._next_time[lanes]), snapshot.oldest(lanes))
        for part in slices(np.maximum(high - low, 0), _ROWS_AT_ONCE):
            which, time = expand(low[part], high[part])
            lane = lanes[part][which]
            if self._start != "any":
                if self._start == "segment":
                    starts = snapshot.segment_starts
                    keep = np.searchsorted(starts, time, "right") > np.searchsorted(starts, time)
                elif self._full and self._full.across:
                    keep = time == snapshot.episode_at(time, lane).start
                else:
                    keep = time == first[part][which]
                time, lane = time[keep], lane[keep]
            weights = (
                new.tree.weights[new.cells(snapshot, time, lane)]
                if isinstance(new, RowWeights)
                else new
            )
            self._set(self.cells(snapshot, time, lane), weights)
        np.maximum.at(self._next_time, lanes, high)
        self._next_id, self._seen = snapshot.episode_ids.stop, snapshot.lanes
        self._with_running = unfinished

    def update(self, snapshot: Snapshot, time: Ints, lane: Ints, weights: Floats) -> float:
        """Sets the weights of the held rows that can be picked, and returns the highest one set."""
        cells = self.cells(snapshot, time, lane)
        held = self.tree.weights[cells] > 0
        self._set(cells[held], weights[held])
        return float(weights[held].max(initial=0))

    def _new_runs(self, snapshot: Snapshot, unfinished: bool) -> tuple[Ints, Ints, Ints]:
        """Returns the lane, start and stop of runs of rows that together include all new rows.

        A run is an episode or, for full windows across episodes, a lane. A lane's undrawable rows
        weigh 0 in the `"any"` weights, which are copied here, so they weigh 0 here too.
        """
        if (full := self._full) and full.across:
            limit = lane_ends(snapshot, full, unfinished=unfinished).limit
            return np.arange(len(limit)), np.zeros_like(limit), limit
        episodes = snapshot.episodes(unfinished=unfinished, first_id=self._next_id)
        index = snapshot.finished
        stop = full.limit_within(index, episodes) if full else index.drawable_stop(episodes)
        return episodes.lane, episodes.start, stop

    def _set(self, cells: Ints, weights: ArrayLike) -> None:
        self.tree.set(cells, weights)
        if self.changed is not None:
            self.changed[cells] = True

    def _follow(self, snapshot: Snapshot, strips: Strips) -> None:
        """`_slide` for uneven lanes. The rows that were in a tail take their weights along."""
        first, lanes = strips.first_position(snapshot.oldest_step), np.arange(snapshot.lane_count)
        if not self._tails:
            if self._oldest_step > strips.even_steps:  # It is new, and has no weight.
                self._base = self._oldest_step = first
            else:  # The cells of even steps are in the order of their positions already.
                self._base *= self._lanes
                self._oldest_step *= self._lanes
            self._lanes, self.changed = 1, None
        tails = self._tails or Tails(0, lanes[:0], lanes[:0])
        lane, time = expand(tails.start, tails.stop)
        before, held = tails.position + np.arange(len(lane)), time >= snapshot.oldest(lane)
        after = np.full_like(before, -1)
        after[held] = strips.positions(time[held], lane[held])
        weights = self.tree.weights[before - self._base]
        moves = (after != before) & (weights > 0)
        self._set(before[moves] - self._base, 0)
        self._slide(first, strips.tails_position + int(strips.tail_edges[-1]))
        self._set(after[moves & held] - self._base, weights[moves & held])

        if not self._ticks or self._ticks[0] != snapshot.oldest_step:
            # A lane's first strip may have lost some of its rows.
            oldest = np.asarray(snapshot.oldest(lanes))
            lane = lanes[oldest < strips.tail_start]
            at = strips.positions(oldest[lane], lane)
            at = at[at >= strips.even_rows]
            self._set(expand(at - (at - strips.even_rows) % strips.steps, at)[1] - self._base, 0)
        self._next_time = np.pad(self._next_time, (0, len(lanes) - len(self._next_time)))
        self._tails = Tails(strips.tails_position, strips.tail_start, strips.tail_stop)
        self._ticks = snapshot.oldest_step, snapshot.time

    def _slide(self, oldest_step: int, now: int) -> None:
        """Moves or grows the tree to cover the times `oldest_step:now`."""
        times = self._oldest_step, oldest_step, now
        gone, first, stop = ((time - self._base) * self._lanes for time in times)
        if stop > len(self.tree.weights):
            size = (stop - first) * 5 // 4 + 1
            self.tree, self._base = SumTree(size, self.tree.weights[first:stop]), oldest_step
            if self.changed is not None:
                kept = self.changed[first:stop]
                self.changed = np.pad(kept, (0, len(self.tree.weights) - len(kept)))
        elif first > gone:
            self.tree.set(np.arange(gone, first), 0)
        self._oldest_step = oldest_step
