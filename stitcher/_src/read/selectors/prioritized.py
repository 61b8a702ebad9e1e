"""Prioritized replay (Schaul et al. 2016, arXiv:1511.05952): P(row) = priority ** a / total.

The writer knows nothing of it. Before each draw or update, the weights catch up with the snapshot.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from stitcher._src.base.arrays import Floats, Ints, Mask
from stitcher._src.base.ranges import expand, slices
from stitcher._src.base.window import Start
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.provider import StoreSnapshot
from stitcher._src.read.selectors.full_windows import Full, lane_ends
from stitcher._src.read.selectors.priorities import Priorities, Table
from stitcher._src.read.selectors.selection import RowDistribution, Selection
from stitcher._src.read.selectors.selector import Selector
from stitcher._src.read.selectors.sum_tree import SumTree

_LEAST_PRIORITY = 1e-8  # No row is ever out of reach.
_ROWS_AT_ONCE = 2**20  # It bounds the memory of catching up.
_FULL_KINDS = 8  # The weights of so many kinds of full window are kept, those that were used last.

_Kind: TypeAlias = Start | tuple[Start, Full]  # Of first row.


class PrioritizedSelector(Selector):
    """A row's weight is its priority to the power `exponent`. A new row gets the highest so far."""

    weighted = True

    def __init__(self, exponent: float, *, unfinished: bool, by_default: bool = False) -> None:
        super().__init__(unfinished=unfinished, by_default=by_default)
        self._exponent, self._highest = exponent, 1.0
        # For each store, the weights of all its rows, and of each kind of first row in use.
        self._weights: dict[Hashable, dict[_Kind, _RowWeights]] = {}

    @property
    def exponent(self) -> float:
        return self._exponent

    def distributions(
        self,
        stores: Sequence[StoreSnapshot],
        start: Start,
        first_times: Sequence[int],
        full: Full | None = None,
    ) -> list[RowDistribution]:
        kind: _Kind = (start, full) if full else start
        return [
            _ByWeight(store.snapshot, weights[kind], weights[kind].first_cell(first))
            for store, weights, first in zip(
                stores, self._catch_up(stores, kind), first_times, strict=True
            )
        ]

    def update(
        self, stores: Sequence[StoreSnapshot], time: Ints, lane: Ints, priorities: Floats
    ) -> None:
        new = np.maximum(priorities, _LEAST_PRIORITY) ** self._exponent
        for (snapshot, _, first), kinds in zip(stores, self._catch_up(stores, "any"), strict=True):
            mine = (lane >= first) & (lane < first + snapshot.schema.lanes)
            for weights in kinds.values():
                highest = weights.update(time[mine], lane[mine] - first, new[mine])
                self._highest = max(self._highest, highest)

    def priorities(self) -> Priorities | None:
        """Those of a buffer's store, not copied and not caught up. `None` before the first use.

        The weights of full windows are left out, since they follow from those of all rows.
        """
        tables = {start: x.table() for start, x in self._saved_weights().items()}
        if not tables:
            return None
        return Priorities(self._exponent, bool(self.unfinished), self._highest, tables)

    def restore(self, saved: Priorities) -> None:
        """Goes on from `priorities`. The store may have grown and evicted since."""
        self._highest = saved.highest
        self._weights = {None: {x: _RowWeights.of(x, table) for x, table in saved.tables.items()}}

    def track_changes(self) -> None:
        """Has `priorities` say which cells are set from now on. That takes a byte for each."""
        for weights in self._saved_weights().values():
            weights.changed = np.zeros(len(weights.tree.weights), bool)

    def _saved_weights(self) -> "dict[Start, _RowWeights]":
        return {kind: x for kind, x in self._weights.get(None, {}).items() if isinstance(kind, str)}

    def _catch_up(
        self, stores: Sequence[StoreSnapshot], wanted: _Kind
    ) -> "list[dict[_Kind, _RowWeights]]":
        """Each store's weights, up to date, and among them those for this kind of first row."""
        self._weights = {name: self._weights.get(name, {}) for _, name, _ in stores}
        for snapshot, name, _ in stores:
            kinds = self._weights[name]
            for kind in ("any", wanted):
                if kind not in kinds:
                    kinds[kind] = _RowWeights(snapshot.schema.lanes, kind, snapshot.oldest_step)
            if isinstance(wanted, tuple):
                kinds[wanted] = kinds.pop(wanted)
                for kind in [x for x in kinds if isinstance(x, tuple)][:-_FULL_KINDS]:
                    del kinds[kind]
            for kind, weights in kinds.items():
                new = self._highest if kind == "any" else kinds["any"]
                weights.catch_up(snapshot, self.unfinished, new)
        return list(self._weights.values())


class _RowWeights:
    """A sum tree with a *cell* for each time and lane. Rows that cannot be picked weigh 0."""

    changed: Mask | None = None  # The cells that were set since they were saved, if they were.
    _with_running = False  # Whether it had running episodes when it last caught up.

    def __init__(self, lanes: int, kind: _Kind, oldest_step: int) -> None:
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
        self = cls(len(table.next_time), start, table.oldest_step)
        self.tree, self._base = SumTree(len(table.weights), table.weights), table.base
        self._next_id, self._next_time = table.next_id, table.next_time
        return self

    def table(self) -> Table:
        progress = self._base, self._oldest_step, self._next_id, self._next_time
        return Table(self.tree.weights, *progress, self.changed)

    def first_cell(self, time: int) -> int:
        """Where the rows from `time` on begin, or 0 if no weight lies before them."""
        return (time - self._base) * self._lanes if time > self._oldest_step else 0

    def cells(self, time: Ints, lane: Ints) -> Ints:
        return (time - self._base) * self._lanes + lane

    def rows(self, cells: Ints) -> tuple[Ints, Ints]:
        """The time and the lane of each cell."""
        time, lane = np.divmod(cells, self._lanes)
        return time + self._base, lane

    def catch_up(self, snapshot: Snapshot, unfinished: bool, new: "float | _RowWeights") -> None:
        """Drops the evicted rows. New ones get the weight `new`, or their own weight in `new`."""
        self._slide(snapshot.oldest_step, snapshot.time)
        if self._seen is snapshot.lanes and self._with_running == unfinished:
            return
        lanes, first, high = self._new_runs(snapshot, unfinished)
        low = np.maximum(np.maximum(first, self._next_time[lanes]), self._oldest_step)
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
                new.tree.weights[new.cells(time, lane)] if isinstance(new, _RowWeights) else new
            )
            self._set(self.cells(time, lane), weights)
        np.maximum.at(self._next_time, lanes, high)
        self._next_id, self._seen = snapshot.episode_ids.stop, snapshot.lanes
        self._with_running = unfinished

    def update(self, time: Ints, lane: Ints, weights: Floats) -> float:
        """Sets the weights of those rows that can be picked, and gives the highest of them."""
        cells = self.cells(time, lane)
        held = (cells >= 0) & (cells < len(self.tree.weights))
        held[held] = self.tree.weights[cells[held]] > 0
        self._set(cells[held], weights[held])
        return float(weights[held].max(initial=0))

    def _new_runs(self, snapshot: Snapshot, unfinished: bool) -> tuple[Ints, Ints, Ints]:
        """The lane, the start and the stop of some runs of rows, among which are all new ones.

        A run is an episode or, for full windows across episodes, a lane. The rows in a lane that
        cannot be drawn weigh 0 among all rows, and so here.
        """
        if (full := self._full) and full.across:
            limit = lane_ends(snapshot, full, unfinished=unfinished).limit
            return np.arange(self._lanes), np.zeros_like(limit), limit
        episodes = snapshot.episodes(unfinished=unfinished, first_id=self._next_id)
        index = snapshot.finished
        stop = full.limit_within(index, episodes) if full else index.drawable_stop(episodes)
        return episodes.lane, episodes.start, stop

    def _set(self, cells: Ints, weights: ArrayLike) -> None:
        self.tree.set(cells, weights)
        if self.changed is not None:
            self.changed[cells] = True

    def _slide(self, oldest_step: int, now: int) -> None:
        """Has the tree cover the times `oldest_step:now`."""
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


class _ByWeight(NamedTuple):
    snapshot: Snapshot
    weights: _RowWeights
    first_cell: int

    @property
    def total(self) -> float:
        return self.weights.tree.total_from(self.first_cell)

    def at(self, positions: Floats) -> Selection:
        cells = self.weights.tree.find(positions, self.first_cell)
        time, lane = self.weights.rows(cells)
        mass = self.weights.tree.weights[cells].astype(np.float64)
        return Selection(self.snapshot.episode_at(time, lane), time, mass)
