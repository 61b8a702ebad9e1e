"""Finds a lane's next episode, in a list that is in order of time and keeps growing."""

from typing import NamedTuple

import numpy as np

from stitcher._src.base.arrays import Ints

_ID_BITS = 42  # A key is a lane, of at most 20 bits, and then an episode's id.
_END = np.iinfo(np.int64).max
_SMALL = 4096  # To sort so few episodes again costs about as much as to search one more part.


class _Part(NamedTuple):
    """The sorted keys of the episodes with the ids `start:stop`, and then `_END`."""

    start: int
    stop: int
    keys: Ints


class LaneOrder(NamedTuple):
    """Episodes sorted by lane, in consecutive parts, each at most half as long as the one before.

    So N episodes have O(log N) parts, and each is sorted O(log N) times. It takes 8 bytes each.
    """

    parts: tuple[_Part, ...] = ()

    @property
    def stop(self) -> int:
        """The id after the last that it covers."""
        return self.parts[-1].stop if self.parts else 0

    def extended(self, first_id: int, lanes: Ints) -> "LaneOrder":
        """This order with the episodes that it lacks, given the lanes of all from `first_id` on."""
        parts, start, stop = list(self.parts), max(self.stop, first_id), first_id + len(lanes)
        while parts and parts[-1].stop - parts[-1].start < max(2 * (stop - start), _SMALL):
            start = max(parts.pop().start, first_id)
        keys = _sorted_keys(lanes[start - first_id :], start)
        return LaneOrder((*parts, _Part(start, stop, keys)))

    def dropped_before(self, first_id: int) -> "LaneOrder":
        """This order without the parts that have only earlier episodes."""
        return LaneOrder(tuple(part for part in self.parts if part.stop > first_id))

    def next_ids(self, ids: Ints, lane: Ints) -> Ints:
        """The id of each lane's first episode from these ids on, or -1. All are `[N]`."""
        found, wanted = np.full(len(ids), -1), lane << _ID_BITS | ids
        for part in self.parts:
            if len(rows := np.flatnonzero((found < 0) & (ids < part.stop))):
                keys = part.keys[np.searchsorted(part.keys, wanted[rows])]
                found[rows] = np.where(keys >> _ID_BITS == lane[rows], keys & 2**_ID_BITS - 1, -1)
        return found


def _sorted_keys(lanes: Ints, first_id: int) -> Ints:
    # NumPy sorts narrow integers in linear time: three times as fast as it sorts the keys.
    order = np.argsort(lanes.astype(np.min_scalar_type(lanes.max(initial=0))), kind="stable")
    return np.append(lanes[order] << _ID_BITS | order + first_id, _END)
