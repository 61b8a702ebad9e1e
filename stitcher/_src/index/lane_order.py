"""Finds a lane's next episode or strip, in a list that keeps growing.

If all lanes share one time, the list is in that order, and is searched by id. Otherwise it is
searched by the time of each entry's last row, which rises within a lane.
"""

from typing import NamedTuple

import numpy as np

from stitcher._src.base.arrays import Ints

_ID_BITS = 42  # A key is a lane, of at most 20 bits, and then an id or a time.
_END = np.iinfo(np.int64).max
_SMALL = 4096  # Re-sorting this many episodes costs about as much as searching one more part.


class _Part(NamedTuple):
    """The sorted keys of the episodes with the ids `start:stop`, and then `_END`.

    Attributes:
        ids: The id for each key, if the keys have times.
    """

    start: int
    stop: int
    keys: Ints
    ids: Ints | None


class LaneOrder(NamedTuple):
    """Episodes sorted by lane, in consecutive parts, each at most half as long as the one before.

    So N episodes make O(log N) parts, and an episode is sorted O(log N) times. Each takes 8 bytes.
    """

    parts: tuple[_Part, ...] = ()

    @property
    def stop(self) -> int:
        """The id after that of the last episode covered."""
        return self.parts[-1].stop if self.parts else 0

    def extended(self, first_id: int, lanes: Ints, stops: Ints | None = None) -> "LaneOrder":
        """Returns the order with new episodes added. `lanes` covers all from `first_id` on.

        Args:
            stops: The time after the last row of each, for an order that is searched by time.
        """
        parts, start, stop = list(self.parts), max(self.stop, first_id), first_id + len(lanes)
        while parts and parts[-1].stop - parts[-1].start < max(2 * (stop - start), _SMALL):
            start = max(parts.pop().start, first_id)
        order = by_lane(lanes[start - first_id :]) + (start - first_id)
        ids = order + first_id
        places = ids if stops is None else stops[order] - 1
        keys = np.append(lanes[order].astype(np.int64) << _ID_BITS | places, _END)
        part = _Part(start, stop, keys, None if stops is None else np.append(ids, -1))
        return LaneOrder((*parts, part))

    def dropped_before(self, first_id: int) -> "LaneOrder":
        """This order without the parts that have only earlier episodes."""
        return LaneOrder(tuple(part for part in self.parts if part.stop > first_id))

    def next_ids(self, places: Ints, lane: Ints) -> Ints:
        """The id of each lane's first episode from these ids or times on, or -1. All are `[N]`."""
        found, wanted = np.full(len(places), -1), lane << _ID_BITS | places
        for part in self.parts:
            is_open = (found < 0) & (places < part.stop) if part.ids is None else found < 0
            if len(rows := np.flatnonzero(is_open)):
                keys = part.keys[at := np.searchsorted(part.keys, wanted[rows])]
                ids = keys & 2**_ID_BITS - 1 if part.ids is None else part.ids[at]
                found[rows] = np.where(keys >> _ID_BITS == lane[rows], ids, -1)
        return found


def by_lane(lanes: Ints) -> Ints:
    """Returns the indices that stably sort by lane."""
    # NumPy sorts narrow integers in linear time: three times as fast as it sorts the keys.
    return np.argsort(lanes.astype(np.min_scalar_type(lanes.max(initial=0))), kind="stable")
