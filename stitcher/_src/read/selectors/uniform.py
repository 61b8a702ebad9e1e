"""Picks every row with the same chance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stitcher._src.base.arrays import Floats
from stitcher._src.base.window import Start
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.provider import StoreSnapshot
from stitcher._src.read.selectors.selector import RowDistribution, Selection, Selector


class UniformSelector(Selector):
    def distributions(
        self, stores: Sequence[StoreSnapshot], start: Start, first_times: Sequence[int]
    ) -> list[RowDistribution]:
        return [
            _AllRows(snapshot, self.unfinished)
            if start == "any" and first == snapshot.oldest_step
            else snapshot.cached(_SomeRows, start, first, self.unfinished)
            for (snapshot, _, _), first in zip(stores, first_times, strict=True)
        ]


class _AllRows(NamedTuple):
    """Every transition. The episode index already has their running totals."""

    snapshot: Snapshot
    unfinished: bool

    @property
    def total(self) -> float:
        return self.snapshot.drawable(unfinished=self.unfinished)

    def at(self, positions: Floats) -> Selection:
        return Selection(*self.snapshot.find_rows(positions.astype(np.int64)))


class _SomeRows:
    """The rows from `first_time` on at which a window may start, counted episode by episode."""

    def __init__(self, snapshot: Snapshot, start: Start, first_time: int, unfinished: bool) -> None:
        self._episodes = episodes = snapshot.episodes(unfinished=unfinished)
        self._segment_starts = snapshot.segment_starts if start == "segment" else None
        low = np.maximum(episodes.start, first_time)
        high = snapshot.finished.drawable_stop(episodes)
        if start == "episode":
            high = np.minimum(high, episodes.start + 1)
        elif start == "segment":  # Count in segments, not in time steps.
            low, high = np.searchsorted(snapshot.segment_starts, (low, high))
        self._high, self._totals = high, np.cumsum(np.maximum(high - low, 0))
        self.total = int(self._totals[-1]) if len(high) else 0

    def at(self, positions: Floats) -> Selection:
        numbers = positions.astype(np.int64)
        which = np.searchsorted(self._totals, numbers, side="right")
        found = self._high[which] - (self._totals[which] - numbers)
        time = found if self._segment_starts is None else self._segment_starts[found]
        return Selection(self._episodes.take(which), time)
