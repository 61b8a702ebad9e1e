"""Prioritized replay (Schaul et al. 2016, arXiv:1511.05952), on a sum tree over time and lane.

The writer knows nothing of it. Before each draw or update, the tree catches up with the view.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stitcher._cutting import Floats, Ints
from stitcher._read.feed import Source
from stitcher._read.populations import (
    Picks,
    Population,
    drawn_spans,
    episode_at,
    may_start,
)
from stitcher._table import expand, slices
from stitcher._view import View
from stitcher.window import Start

_FAN = 32  # NumPy's cost is in its calls, so the tree is wide and shallow.
_LEAST_PRIORITY = 1e-8  # No row is ever out of reach.
_SLICE = 2**20  # The most rows that are taken in at once.


class SumTree:
    """Weights, with the sums of each `_FAN` of them, and of those, up to one total."""

    def __init__(self, size: int, first: ArrayLike = ()) -> None:
        self.weights = np.zeros(-(-size // _FAN) * _FAN, np.float32)
        self.weights[: np.size(first)] = first
        self._levels: list[NDArray[np.floating]] = [self.weights]
        while len(self._levels[-1]) > 1:
            sums = self._levels[-1].reshape(-1, _FAN).sum(axis=1, dtype=np.float64)
            self._levels.append(np.pad(sums, (0, -len(sums) % _FAN * (len(sums) > 1))))

    @property
    def total(self) -> float:
        return float(self._levels[-1][0])

    def set(self, at: Ints, weights: ArrayLike) -> None:
        """Sums are made afresh from their parts, so that no error builds up."""
        self.weights[at] = weights
        at = np.sort(at)
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            at = at // _FAN
            at = at[np.diff(at, prepend=-1) != 0]
            level[at] = below.reshape(-1, _FAN)[at].sum(axis=1, dtype=np.float64)

    def total_from(self, first: int) -> float:
        """The sum of the weights from `first` on."""
        if first >= len(self.weights):
            return 0.0
        return float(self._edge(first)[-1][1].sum()) if first else self.total

    def find(self, positions: Floats, first: int = 0) -> Ints:
        """The weight at each position from 0 to `total_from(first)`. It is never one of 0."""
        node, each = np.zeros(len(positions), np.int64), np.arange(len(positions))
        sums, edge = np.zeros((len(positions), _FAN + 1)), self._edge(first) if first else []
        for level in self._levels[-2::-1]:
            children = level.reshape(-1, _FAN)[node]
            if edge:
                cut, kept = edge.pop()
                children[node == cut] = kept
            np.cumsum(children, axis=1, dtype=np.float64, out=sums[:, 1:])
            positions = np.minimum(positions, np.nextafter(sums[:, -1], 0))
            child = (sums > positions[:, None]).argmax(axis=1) - 1
            node, positions = node * _FAN + child, positions - sums[each, child]
        return node

    def _edge(self, first: int) -> list[tuple[int, Floats]]:
        """From the bottom up, each node above `first`, and its children less all before `first`.

        To subtract the earlier weights from the total instead would lose small ones beside them.
        """
        edge: list[tuple[int, Floats]] = []
        for level in self._levels[:-1]:
            first, child = divmod(first, _FAN)
            children = level.reshape(-1, _FAN)[first].astype(np.float64)
            children[:child] = 0
            if edge:
                children[child] = edge[-1][1].sum()
            edge.append((first, children))
        return edge


class _Rows:
    """A weight for each row at which one kind of window may start, and 0 for all other rows."""

    def __init__(self, lanes: int, start: Start, floor: int) -> None:
        self.tree, self._lanes, self._start = SumTree(1), lanes, start
        self._base = self._floor = floor  # The time of the tree's first weight, and of any.
        self._next_id, self._taken = 0, np.zeros(lanes, np.int64)  # How far it has caught up.
        self._seen: object = None

    def first_cell(self, time: int) -> int:
        """Where the rows from `time` on begin, or 0 if no weight lies before them."""
        return (time - self._base) * self._lanes if time > self._floor else 0

    def cells(self, time: Ints, lane: Ints) -> Ints:
        return (time - self._base) * self._lanes + lane

    def rows(self, cells: Ints) -> tuple[Ints, Ints]:
        time, lane = np.divmod(cells, self._lanes)
        return time + self._base, lane

    def catch_up(self, view: View, unfinished: bool, new: "float | _Rows") -> None:
        """Drops the evicted rows. New ones get a weight, or copy that of other `_Rows`."""
        self._move(view.table.floor, view.lanes.time)
        if self._seen is view.lanes:
            return
        spans = drawn_spans(view, unfinished=unfinished, first_id=self._next_id)
        low = np.maximum(np.maximum(spans.start, self._taken[spans.lane]), self._floor)
        high = view.table.drawn_stop(spans)
        for part in slices(np.maximum(high - low, 0), _SLICE):
            which, time = expand(low[part], high[part])
            lane = spans.lane[part][which]
            if self._start != "any":
                keep = may_start(view, self._start, spans.start[part][which], time)
                time, lane = time[keep], lane[keep]
            weights = new.tree.weights[new.cells(time, lane)] if isinstance(new, _Rows) else new
            self.tree.set(self.cells(time, lane), weights)
        np.maximum.at(self._taken, spans.lane, high)
        self._next_id, self._seen = view.table.first_id + view.table.count, view.lanes

    def update(self, time: Ints, lane: Ints, weights: Floats) -> float:
        """Gives the highest weight that was set."""
        cells = self.cells(time, lane)
        held = (cells >= 0) & (cells < len(self.tree.weights))
        held[held] = self.tree.weights[cells[held]] > 0
        self.tree.set(cells[held], weights[held])
        return float(weights[held].max(initial=0))

    def _move(self, floor: int, time: int) -> None:
        gone, first, stop = ((t - self._base) * self._lanes for t in (self._floor, floor, time))
        if stop > len(self.tree.weights):
            size = (stop - first) * 5 // 4 + 1
            self.tree, self._base = SumTree(size, self.tree.weights[first:stop]), floor
        elif first > gone:
            self.tree.set(np.arange(gone, first), 0)
        self._floor = floor


class _ByPriority(NamedTuple):
    view: View
    rows: _Rows
    first_cell: int

    @property
    def total(self) -> float:
        return self.rows.tree.total_from(self.first_cell)

    def at(self, positions: Floats) -> Picks:
        cells = self.rows.tree.find(positions, self.first_cell)
        time, lane = self.rows.rows(cells)
        weights = self.rows.tree.weights[cells].astype(np.float64)
        return Picks(episode_at(self.view, time, lane), time, weights)


class _StorePriorities:
    """The weights of one store's rows."""

    def __init__(self, *, unfinished: bool) -> None:
        self._unfinished = unfinished
        self._rows: dict[Start, _Rows] = {}

    def population(self, view: View, start: Start, floor: int, highest: float) -> Population:
        """The rows from time `floor` on. Those that are new since the last call get `highest`."""
        for kind in ("any", start):
            if kind not in self._rows:
                self._rows[kind] = _Rows(view.schema.lanes, kind, view.table.floor)
        for kind, rows in self._rows.items():
            new = highest if kind == "any" else self._rows["any"]
            rows.catch_up(view, self._unfinished, new)
        return _ByPriority(view, self._rows[start], self._rows[start].first_cell(floor))

    def update(self, view: View, time: Ints, lane: Ints, weights: Floats, highest: float) -> float:
        """Sets the weights of the rows that can be drawn, and gives the highest of those."""
        self.population(view, "any", view.table.floor, highest)
        return max(rows.update(time, lane, weights) for rows in self._rows.values())


class Priorities:
    """The weights of all stores' rows, for one thread at a time, which shows it views in order."""

    def __init__(self, exponent: float, *, unfinished: bool) -> None:
        self._exponent, self._unfinished = exponent, unfinished
        self._stores: dict[object, _StorePriorities] = {}
        self._highest = 1.0

    def populations(
        self, sources: Sequence[Source], start: Start, floors: Sequence[int]
    ) -> list[Population]:
        """Each store's rows from its floor on. The earlier ones keep their weights."""
        return [
            store.population(source.view, start, floor, self._highest)
            for source, store, floor in zip(sources, self._of(sources), floors, strict=True)
        ]

    def update(self, sources: Sequence[Source], time: Ints, lane: Ints, values: Floats) -> None:
        """Sets the priorities of rows. One that is not held is passed over."""
        weights, highest = np.maximum(values, _LEAST_PRIORITY) ** self._exponent, [self._highest]
        for (view, _, first), store in zip(sources, self._of(sources), strict=True):
            mine = (lane >= first) & (lane < first + view.schema.lanes)
            rows = time[mine], lane[mine] - first, weights[mine]
            highest.append(store.update(view, *rows, self._highest))
        self._highest = max(highest)

    def _of(self, sources: Sequence[Source]) -> list[_StorePriorities]:
        self._stores = {
            name: self._stores.get(name) or _StorePriorities(unfinished=self._unfinished)
            for _, name, _ in sources
        }
        return list(self._stores.values())
