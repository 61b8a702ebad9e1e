"""Picks the rows of a batch. A selector sees indices, never values."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stitcher._src.base.arrays import Floats, Ints
from stitcher._src.base.window import Start
from stitcher._src.index.lane_times import Times
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.provider import StoreSnapshot
from stitcher._src.read.selectors.full_windows import Full
from stitcher._src.read.selectors.selection import RowDistribution, Selection
from stitcher._src.read.selectors.window_starts import BeforeLaneEnds, SomeRows


class Selector:
    """Defines each row's probability, which is uniform unless a subclass overrides it.

    It is called by one thread at a time, with snapshots in chronological order.

    Attributes:
        unfinished: Whether rows of running episodes may be picked. It never turns false.
        by_default: Whether the user passed `unfinished=None`.
        weighted: Whether rows differ in their chances, so that batches need importance weights.
    """

    weighted = False

    def __init__(self, *, unfinished: bool, by_default: bool = False) -> None:
        self.unfinished, self.by_default = unfinished, by_default

    def wants_unfinished(self, stores: Sequence[StoreSnapshot]) -> bool:
        """Returns what `unfinished` should be. A default turns true if episodes outlive a store."""
        if self.unfinished or not self.by_default:
            return self.unfinished
        return any(x.snapshot.oldest_step and x.snapshot.evicted_unfinished for x in stores)

    def drawable(self, stores: Sequence[StoreSnapshot]) -> int:
        """The transitions that can be drawn."""
        unfinished = self.wants_unfinished(stores)
        return sum(x.snapshot.drawable(unfinished=unfinished) for x in stores)

    def distributions(
        self,
        stores: Sequence[StoreSnapshot],
        start: Start,
        first_times: Sequence[Times],
        full: Full | None = None,
    ) -> list[RowDistribution]:
        """For each store, a distribution over the rows that can be drawn.

        Args:
            start: What a row must be the first of: a `"segment"`, an `"episode"`, or `"any"`.
            first_times: For each store, the earliest time step that a row may have.
            full: If given, a row must also start such a window with no padding.
        """
        kind: Callable[..., RowDistribution] = BeforeLaneEnds if full and full.across else SomeRows
        return [
            _AllRows(snapshot, self.unfinished)
            if start == "any" and first == snapshot.first_time(1) and not full
            else snapshot.cached(kind, start, first, self.unfinished, full)
            for (snapshot, _, _), first in zip(stores, first_times, strict=True)
        ]

    def update(
        self, stores: Sequence[StoreSnapshot], time: Ints, lane: Ints, priorities: Floats
    ) -> None:
        """Takes the learner's priorities for some rows. Only a `weighted` selector gets any."""


class _AllRows(NamedTuple):
    """Every transition. The episode index already has their running totals."""

    snapshot: Snapshot
    unfinished: bool

    @property
    def total(self) -> float:
        return self.snapshot.drawable(unfinished=self.unfinished)

    def at(self, positions: Floats) -> Selection:
        return Selection(*self.snapshot.find_rows(positions.astype(np.int64)))
