"""Prioritized replay (Schaul et al. 2016, arXiv:1511.05952): P(row) = priority ** a / total.

The writer is not involved. Before each draw or update, the weights catch up with the snapshot.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from stitcher._src.base.arrays import Floats, Ints
from stitcher._src.base.window import Start
from stitcher._src.index.lane_times import Times
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.provider import StoreSnapshot
from stitcher._src.read.selectors.full_windows import Full
from stitcher._src.read.selectors.priorities import Priorities
from stitcher._src.read.selectors.row_weights import Kind, RowWeights
from stitcher._src.read.selectors.selection import RowDistribution, Selection
from stitcher._src.read.selectors.selector import Selector

_LEAST_PRIORITY = 1e-8  # So that every row can still be drawn.
_FULL_KINDS = 8  # Weights are cached for this many most recently used kinds of full window.


class PrioritizedSelector(Selector):
    """A row's weight is its priority to the power `exponent`. A new row gets the highest so far."""

    weighted = True

    def __init__(self, exponent: float, *, unfinished: bool, by_default: bool = False) -> None:
        super().__init__(unfinished=unfinished, by_default=by_default)
        self._exponent, self._highest = exponent, 1.0
        # For each store, the weights of all its rows, and of each kind of first row in use.
        self._weights: dict[Hashable, dict[Kind, RowWeights]] = {}

    @property
    def exponent(self) -> float:
        return self._exponent

    def distributions(
        self,
        stores: Sequence[StoreSnapshot],
        start: Start,
        first_times: Sequence[Times],
        full: Full | None = None,
    ) -> list[RowDistribution]:
        kind: Kind = (start, full) if full else start
        return [
            _ByWeight(store.snapshot, weights[kind], first)
            for store, weights, first in zip(
                stores, self._catch_up(stores, kind), first_times, strict=True
            )
        ]

    def update(
        self, stores: Sequence[StoreSnapshot], time: Ints, lane: Ints, priorities: Floats
    ) -> None:
        new = np.maximum(priorities, _LEAST_PRIORITY) ** self._exponent
        for (snapshot, _, first), kinds in zip(stores, self._catch_up(stores, "any"), strict=True):
            mine = snapshot.holds(time, lane - first)
            for weights in kinds.values():
                highest = weights.update(snapshot, time[mine], lane[mine] - first, new[mine])
                self._highest = max(self._highest, highest)

    def priorities(self) -> Priorities | None:
        """Returns a buffer's priorities, without copying or catching up. `None` before first use.

        The weights of full windows are left out, since they follow from those of all rows.
        """
        tables = {start: x.table() for start, x in self._saved_weights().items()}
        if not tables:
            return None
        return Priorities(self._exponent, bool(self.unfinished), self._highest, tables)

    def restore(self, saved: Priorities) -> None:
        """Restores the result of `priorities`. The store may have grown and evicted since."""
        self._highest = saved.highest
        self._weights = {None: {x: RowWeights.of(x, table) for x, table in saved.tables.items()}}

    def track_changes(self) -> None:
        """Starts recording which cells change, for `priorities`. That takes one byte per cell."""
        for weights in self._saved_weights().values():
            weights.changed = np.zeros(len(weights.tree.weights), bool)

    def _saved_weights(self) -> "dict[Start, RowWeights]":
        return {kind: x for kind, x in self._weights.get(None, {}).items() if isinstance(kind, str)}

    def _catch_up(
        self, stores: Sequence[StoreSnapshot], wanted: Kind
    ) -> "list[dict[Kind, RowWeights]]":
        """Updates and returns each store's weights, adding any that the `wanted` kind needs."""
        self._weights = {name: self._weights.get(name, {}) for _, name, _ in stores}
        for snapshot, name, _ in stores:
            kinds = self._weights[name]
            for kind in ("any", wanted):
                if kind not in kinds:
                    kinds[kind] = RowWeights(snapshot.schema.lanes, kind, snapshot.oldest_step)
            if isinstance(wanted, tuple):
                kinds[wanted] = kinds.pop(wanted)
                for kind in [x for x in kinds if isinstance(x, tuple)][:-_FULL_KINDS]:
                    del kinds[kind]
            for kind, weights in kinds.items():
                new = self._highest if kind == "any" else kinds["any"]
                weights.catch_up(snapshot, self.unfinished, new)
        return list(self._weights.values())


class _ByWeight(NamedTuple):
    snapshot: Snapshot
    weights: RowWeights
    first_time: Times

    @property
    def total(self) -> float:
        with self.weights.from_time(self.snapshot, self.first_time) as first_cell:
            return self.weights.tree.total_from(first_cell)

    def at(self, positions: Floats) -> Selection:
        with self.weights.from_time(self.snapshot, self.first_time) as first_cell:
            cells = self.weights.tree.find(positions, first_cell)
        time, lane = self.weights.rows(self.snapshot, cells)
        mass = self.weights.tree.weights[cells].astype(np.float64)
        return Selection(self.snapshot.episode_at(time, lane), time, mass)
