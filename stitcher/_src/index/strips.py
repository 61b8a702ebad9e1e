"""Where the rows of uneven lanes lie, once a store has had `add(lanes=)`.

Each lane's rows collect in its *tail* until they fill a *strip*: a fixed number of consecutive
steps. Full strips are appended to one array, so that a chunk holds steps of one lane, as it does in
an even store. The *even steps*, added before the first such call, stay where they are.

A row's *position* counts through those three places: the even steps, the strips, and the tails by
lane. A *tick* counts arrivals: one for each even step of all lanes, and then one for each row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeVar

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints
from stitcher._src.index.lane_order import LaneOrder
from stitcher._src.index.memo import Memo

Count = TypeVar("Count", int, Ints)


@dataclass(frozen=True, eq=False)
class Strips:
    """The map between a row's time and lane, and its position. It is immutable.

    Attributes:
        steps: The number of rows in a strip.
        even_steps, even_lanes: The shape of what was added before the lanes became uneven.
        tail_start, tail_stop: `[B]`: the times of each lane's tail, which ends with its newest row.
        first: The number of the first strip that is held.
        count: The strips in `memory`. A reader may not have loaded them yet.
        memory: `int32[2, room]`: each strip's lane, and the time after its last row. Later versions
            of this object share it, and write only beyond `count`.
        tails: The tails of each leaf, by its name, end to end. `None` until a reader loads them.
        is_saved: Whether the store's arrays have these tails too.
    """

    steps: int
    even_steps: int
    even_lanes: int
    tail_start: Ints
    tail_stop: Ints
    first: int = 0
    count: int = 0
    memory: HostArray = field(default_factory=lambda: np.zeros((2, 0), np.int32))
    tails: Mapping[str, HostArray] | None = None
    is_saved: bool = True
    memo: Memo = field(default_factory=Memo, repr=False)

    @property
    def even_rows(self) -> int:
        """The position of the first strip that the store ever had."""
        return self.even_steps * self.even_lanes

    @property
    def tails_position(self) -> int:
        return self.even_rows + (self.first + self.count) * self.steps

    @cached_property
    def tail_edges(self) -> Ints:
        """`[B + 1]`: where each lane's tail begins among the tails."""
        return np.append(0, np.cumsum(self.tail_stop - self.tail_start))

    def rows_before(self, tick: int) -> int:
        """How many rows had arrived by then."""
        return tick + min(tick, self.even_steps) * (self.even_lanes - 1)

    def tick_after(self, rows: Count) -> Count:
        """Returns the last tick by which at most `rows` rows had arrived."""
        uneven = (rows - self.even_rows) * (rows > self.even_rows)
        return (rows - uneven) // self.even_lanes + uneven

    def first_position(self, oldest_tick: int) -> int:
        """Returns a lower bound on the positions of rows that arrived from `oldest_tick` on."""
        if oldest_tick < self.even_steps:
            return oldest_tick * self.even_lanes
        return self.even_rows + self.first * self.steps

    def positions(self, time: Ints, lane: Ints) -> Ints:
        """Returns the positions of the rows at `time` and `lane`, both `[N]`.

        Raises:
            IndexError: One of the rows is not held.
        """
        is_even = (time < self.even_steps) & (lane < self.even_lanes)
        in_tail = time - self.tail_start[lane]
        found = self.tails_position + self.tail_edges[lane] + in_tail
        found = np.where(is_even, time * self.even_lanes + lane, found)
        missing = (time < 0) | (time >= self.tail_stop[lane])
        if len(at := np.flatnonzero((in_tail < 0) & ~is_even)):
            strip = self._order().next_ids(time[at], lane[at])
            if (strip < self.first).any() or (strip >= self.first + self.count).any():
                raise IndexError("some rows are in no strip")
            offset = time[at] - self.memory[1, strip - self.first] + self.steps
            found[at], missing[at] = self.even_rows + strip * self.steps + offset, offset < 0
        if missing.any():
            raise IndexError(f"step {time[missing][0]} of lane {lane[missing][0]} is not held")
        return found

    def rows(self, positions: Ints) -> tuple[Ints, Ints]:
        """The time and the lane at each position."""
        time, lane = np.divmod(positions, self.even_lanes)
        in_tails = positions >= self.tails_position
        at = np.flatnonzero((positions >= self.even_rows) & ~in_tails)
        strip, offset = np.divmod(positions[at] - self.even_rows, self.steps)
        lane[at], stop = self.memory[:, strip - self.first]
        time[at] = stop - self.steps + offset
        offset = positions[in_tails] - self.tails_position
        lane[in_tails] = owner = np.searchsorted(self.tail_edges, offset, side="right") - 1
        time[in_tails] = self.tail_start[owner] + offset - self.tail_edges[owner]
        return time, lane

    @property
    def table(self) -> HostArray:
        """`[2, count]`: each strip's lane, and the time after its last row."""
        return self.memory[:, : self.count]

    def append(self, table: HostArray) -> Self:
        """Returns a copy with more strips, given as in `table`."""
        count, memory = self.count + table.shape[1], self.memory
        if count > memory.shape[1]:
            memory = np.empty((2, count * 5 // 4), np.int32)
            memory[:, : self.count] = self.table
        memory[:, self.count : count] = table
        return replace(self, count=count, memory=memory)

    def from_strip(self, first: int) -> Self:
        """Returns a copy without the strips before the number `first`."""
        if (gone := first - self.first) == 0:
            return self
        order, count = self.memo.get(LaneOrder, LaneOrder()), max(self.count - gone, 0)
        memo = Memo({LaneOrder: order.dropped_before(first)})
        return replace(
            self, first=first, count=count, memory=self.table[:, gone:].copy(), memo=memo
        )

    def _order(self) -> LaneOrder:
        order: LaneOrder = self.memo.get(LaneOrder, LaneOrder())
        if order.stop < self.first + self.count:
            order = self.memo[LaneOrder] = order.extended(self.first, *self.table)
        return order
