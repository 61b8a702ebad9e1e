"""Caches a summary of the goal masks of running episodes, so that a batch reads few masks."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stitcher._src.base.arrays import HostArray, Ints, Mask
from stitcher._src.base.ranges import expand
from stitcher._src.device.values import read_any_leaf
from stitcher._src.index.locations import in_steps
from stitcher._src.index.schema import Leaf
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.relabel.mask_runs import runs_of, states_at_once

_SHORT = 8  # Gaps of up to this many steps are not cached, since one read finds their end.
_SPARE_GAPS = 2**17  # The most gaps to cache, besides one for each lane and goal.
_VERSIONS = 4  # Histories to keep, for readers of older snapshots such as a pass.
_TIME_BITS = 31


class MaskHistory(NamedTuple):
    """A summary of each lane's masks at the times `first:stop`. Its size has a fixed bound.

    A *gap* is a range of times at which a goal is false in a lane, and after which it is true.
    If there are too many, the shorter ones are dropped, and their ends are found by reading masks.

    Attributes:
        first, stop: `[B]`.
        last_true: `[B, G]`: when each goal last held, or a time before `first`.
        gap_keys: `[gap]`, sorted: `lane * G + goal`, and then the time at which the gap stops.
        gap_starts: `[gap]`.
    """

    first: Ints
    stop: Ints
    last_true: NDArray[np.int32]
    gap_keys: Ints
    gap_starts: Ints

    @classmethod
    def empty(cls, lanes: int, goals: int) -> Self:
        never, none = np.full(lanes, -1), np.zeros(0, np.int64)
        return cls(never, never, np.zeros((lanes, goals), np.int32), none, none)

    def covering(self, snapshot: Snapshot, mask: Leaf, lane: Ints, time: Ints) -> "MaskHistory":
        """Returns the history extended to cover these distinct lanes, from `time` until now."""
        every = np.arange(snapshot.lane_count)
        now = np.broadcast_to(snapshot.now(every), every.shape)
        held = np.maximum(snapshot.lanes.start, snapshot.oldest(every))
        anew = (time < self.first[lane]) | (self.stop[lane] < held[lane])
        if not anew.any() and (self.stop[lane] == now[lane]).all():
            return self
        first, stop, last_true = (
            np.maximum(self.first, held),
            self.stop.copy(),
            self.last_true.copy(),
        )
        gap_lane, rest = np.divmod(self.gap_keys, mask.shape[0] << _TIME_BITS)
        kept = (rest % 2**_TIME_BITS > first[gap_lane]) & ~np.isin(gap_lane, lane[anew])
        history = MaskHistory(first, stop, last_true, self.gap_keys[kept], self.gap_starts[kept])
        # Go back twice as far as was asked, so that a lane seldom has to be rebuilt.
        again = lane[anew]
        first[again] = stop[again] = np.maximum(2 * time[anew] - now[again], held[again])
        last_true[again] = first[again, None] - 1
        while len(lane := lane[stop[lane] < now[lane]]):
            until = np.minimum(stop[lane] + max(states_at_once(mask) // len(lane), 1), now[lane])
            spans = _true_spans(snapshot, mask, lane, stop[lane], until)
            history, stop[lane] = history._with_gaps(*_gaps(last_true, *spans)), until
        return history

    def arrivals(self, snapshot: Snapshot, mask: Leaf, lane: Ints, time: Ints, goal: Ints) -> Ints:
        """When each goal first holds after a state. It must be false there, and true later."""
        cell, arrival = lane * mask.shape[0] + goal, np.full(len(time), -1)
        if len(self.gap_keys):
            at = np.searchsorted(self.gap_keys[:-1], cell << _TIME_BITS | time, side="right")
            its_cell, stop = np.divmod(self.gap_keys[at], 2**_TIME_BITS)
            inside = (its_cell == cell) & (self.gap_starts[at] <= time) & (time < stop)
            arrival[inside] = stop[inside]
        rows = np.flatnonzero(arrival < 0)
        arrival[rows] = _read_until(snapshot, mask, lane[rows], time[rows] + 1, goal[rows])
        return arrival

    def _with_gaps(self, keys: Ints, starts: Ints) -> "MaskHistory":
        if not len(keys):
            return self
        order = np.argsort(keys)
        at = np.searchsorted(self.gap_keys, keys[order])
        keys = np.insert(self.gap_keys, at, keys[order])
        starts = np.insert(self.gap_starts, at, starts[order])
        if len(keys) > (most := _SPARE_GAPS + self.last_true.size):
            lengths = keys % 2**_TIME_BITS - starts
            kept = np.sort(np.argpartition(-lengths, most * 3 // 4)[: most * 3 // 4])
            keys, starts = keys[kept], starts[kept]
        return self._replace(gap_keys=keys, gap_starts=starts)


def history_for(snapshot: Snapshot, mask: Leaf, lane: Ints, time: Ints) -> MaskHistory:
    """Returns a history that covers these distinct lanes, from `time` to the snapshot's end.

    It extends the latest history in the store's memo that is not newer than the snapshot.
    """
    key = MaskHistory, mask.name
    versions: dict[int, MaskHistory] = snapshot.memo.get(key, {})
    lanes = snapshot.lane_count
    usable = [
        seen for seen, x in versions.items() if seen <= snapshot.time and len(x.stop) == lanes
    ]
    known = versions[max(usable)] if usable else MaskHistory.empty(lanes, *mask.shape)
    history = known.covering(snapshot, mask, lane, time)
    others = [item for item in snapshot.memo.get(key, {}).items() if item[0] != snapshot.time]
    snapshot.memo[key] = dict([(snapshot.time, history), *others][:_VERSIONS])
    return history


def rows_by_run(
    snapshot: Snapshot, mask: Leaf, history: MaskHistory, lane: Ints, time: Ints
) -> tuple[Ints, Mask, Mask]:
    """Groups neighbouring states into runs. Returns each one's run, and `MaskRuns`-style masks."""
    stored = _read(snapshot, mask, lane, time)
    alike, first = runs_of(stored, lane)
    true = mask.to_numpy(stored[first]).astype(bool)
    ahead = ~true[alike] & (history.last_true[lane] > time.astype(np.int32)[:, None])
    run, first = runs_of(ahead, alike)
    return run, true[alike[first]], ahead[first]


def _read(snapshot: Snapshot, mask: Leaf, lane: Ints, time: Ints) -> HostArray:
    return read_any_leaf(snapshot, mask, in_steps(time, lane))


def _true_spans(
    snapshot: Snapshot, mask: Leaf, lanes: Ints, start: Ints, stop: Ints
) -> tuple[Ints, Ints, Ints]:
    """Returns `lane * G + goal`, start and stop of each span where a goal holds, in time order."""
    which, time = expand(start, stop)
    stored = _read(snapshot, mask, lanes[which], time)
    _, first = runs_of(stored, which)
    true = mask.to_numpy(stored[first]).astype(bool)
    last, lane = np.append(first[1:], len(time)) - 1, lanes[which[first]]
    goes_on = true[1:] & true[:-1] & (lane[1:] == lane[:-1])[:, None]
    rises, falls = true.copy(), true
    rises[1:] &= ~goes_on
    falls[:-1] &= ~goes_on
    (goal, rise), (_, fall) = np.nonzero(rises.T), np.nonzero(falls.T)
    return lane[rise] * mask.shape[0] + goal, time[first][rise], time[last][fall] + 1


def _gaps(last_true: NDArray[np.int32], cell: Ints, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Returns the keys and starts of the gaps before these spans. Updates `last_true` in place."""
    flat, is_first = last_true.reshape(-1), np.diff(cell, prepend=-1) != 0
    gap_start = np.where(is_first, flat[cell] + 1, np.roll(stop, 1))
    is_last = np.roll(is_first, -1)
    flat[cell[is_last]] = stop[is_last] - 1
    long = start - gap_start > _SHORT
    return cell[long] << _TIME_BITS | start[long], gap_start[long]


def _read_until(snapshot: Snapshot, mask: Leaf, lane: Ints, time: Ints, goal: Ints) -> Ints:
    """The first time from `time` on at which each goal holds. It reads ever longer windows."""
    time, rows, width = time.copy(), np.lexsort((time, lane)), _SHORT
    while len(rows := rows[time[rows] < snapshot.now(lane[rows])]):
        # Neighbours share the window of the earliest.
        begins = np.diff(lane[rows] << _TIME_BITS | time[rows] // width, prepend=-1) != 0
        window, first = np.cumsum(begins) - 1, np.flatnonzero(begins)
        times = np.minimum.reduceat(time[rows], first)[:, None] + np.arange(width)
        held = np.minimum(times, snapshot.now(lane[rows[first], None]) - 1).ravel()
        stored = _read(snapshot, mask, np.repeat(lane[rows[first]], width), held)
        true = mask.to_numpy(stored).reshape(len(first), width, -1)[window, :, goal[rows]]
        true = true.astype(bool) & (times[window] >= time[rows, None])
        found = true.any(axis=1)
        time[rows] = times[window, 0] + np.where(found, true.argmax(axis=1), width)
        rows = rows[~found]
        width = max(min(2 * width, states_at_once(mask) // max(len(rows), 1)), _SHORT)
    return time
