"""Finds where episodes begin and end, from the ending flags of all lanes at once."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stitcher._src.base.arrays import Ints, Mask
from stitcher._src.index.lane_order import by_lane

# How a row ends. An array of these is called `endings`.
RUNNING, TERMINATED, TRUNCATED = 0, 1, 2


class LaneProgress(NamedTuple):
    """Each lane's running episode, after `time` steps.

    Attributes:
        time: With uneven lanes it counts ticks, as in `strips`.
        start: `[B]`: the time of its first row, which may be yet to come.
        ending: `[B]`: `RUNNING` or, with next-step resets, how it ended in the newest row. It then
            only waits for its final observation.
        times: `[B]`: with uneven lanes, the number of steps added to each.
    """

    time: int
    start: Ints
    ending: NDArray[np.int8]
    times: Ints | None = None

    def now(self, lane: Ints) -> Ints | int:
        """Returns the number of steps added to each of these lanes."""
        return self.time if self.times is None else self.times[lane]

    @classmethod
    def fresh(cls, lanes: int, time: int = 0) -> Self:
        return cls(time, np.full(lanes, time, np.int64), np.zeros(lanes, np.int8))


class EndedEpisodes(NamedTuple):
    """Finished episodes with the rows `start:stop`, in the order in which they ended."""

    lane: Ints
    start: Ints
    stop: Ints
    terminated: Mask

    def take(self, index: Ints) -> "EndedEpisodes":
        return EndedEpisodes._make(column[index] for column in self)


def advance(
    lanes: LaneProgress, endings: NDArray[np.int8], *, next_step: bool
) -> tuple[LaneProgress, EndedEpisodes]:
    """Advances the lanes by `endings[T, B]`, and returns the episodes that this finishes."""
    row, lane = np.divmod(np.flatnonzero(endings != RUNNING), endings.shape[1])
    after = lanes._replace(time=lanes.time + len(endings))
    after, ended = _finish(lanes, after, lane, lanes.time + row, endings[row, lane], next_step)
    return after, ended.take(np.argsort(ended.stop, kind="stable"))


def advance_uneven(
    lanes: LaneProgress, lane: Ints, endings: NDArray[np.int8], *, next_step: bool
) -> tuple[LaneProgress, EndedEpisodes]:
    """`advance` for rows `[N]` of any lanes, in the order of their arrival."""
    assert lanes.times is not None
    order, counts = by_lane(lane), np.bincount(lane, minlength=len(lanes.times))
    after = lanes._replace(time=lanes.time + len(lane), times=lanes.times + counts)
    to_place = np.cumsum(counts) - counts - lanes.times  # From a time to its place in `order`.
    place = np.flatnonzero(endings[order] != RUNNING)
    lane, ending = lane[order[place]], endings[order[place]]
    after, ended = _finish(lanes, after, lane, place - to_place[lane], ending, next_step)
    arrival = order[ended.stop - 1 + next_step + to_place[ended.lane]]
    return after, ended.take(np.argsort(arrival))


def end_all(lanes: LaneProgress, ids: Ints | None = None) -> tuple[LaneProgress, EndedEpisodes]:
    """Finishes running episodes where they stand, with no final observation.

    Args:
        ids: The lanes to end, of which some may never have had a step. By default, all.
    """
    lane = np.arange(len(lanes.start))
    if ids is not None:
        lane = np.intersect1d(lane, ids)
    lane = lane[lanes.start[lane] < lanes.now(lane)]
    start, ending = lanes.start.copy(), lanes.ending.copy()
    start[lane], ending[lane] = lanes.now(lane), RUNNING
    ended = EndedEpisodes(lane, lanes.start[lane], start[lane], lanes.ending[lane] == TERMINATED)
    return lanes._replace(start=start, ending=ending), ended


def _finish(
    before: LaneProgress,
    after: LaneProgress,
    lane: Ints,
    time: Ints,
    ending: NDArray[np.int8],
    next_step: bool,
) -> tuple[LaneProgress, EndedEpisodes]:
    """Returns `after` with updated running episodes, and the finished episodes sorted by lane."""
    waiting = before.ending
    if next_step and len(earlier := np.flatnonzero(waiting)):
        time = np.append(np.zeros_like(earlier) + before.now(earlier) - 1, time)
        lane, ending = np.append(earlier, lane), np.append(waiting[earlier], ending)
    order = np.argsort(lane, kind="stable")
    lane, time, ending = lane[order], time[order], ending[order]

    if next_step:
        # The row after an ending is the reset, whose flags mean nothing. So in a run of flags,
        # every second one counts. An ending in a lane's last row waits for the next segment.
        order = np.arange(len(time))
        follows = (np.diff(time, prepend=-2) == 1) & (np.diff(lane, prepend=-1) == 0)
        counts = (order - np.maximum.accumulate(np.where(follows, 0, order))) % 2 == 0
        last = time == after.now(lane) - 1
        waiting = np.zeros_like(waiting)
        waiting[lane[counts & last]] = ending[counts & last]
        lane, time, ending = (x[counts & ~last] for x in (lane, time, ending))

    restart = time + 1 + next_step
    start = np.where(np.diff(lane, prepend=-1) == 0, np.roll(restart, 1), before.start[lane])
    running = before.start.copy()
    np.maximum.at(running, lane, restart)
    ended = EndedEpisodes(lane, start, time + 1, ending == TERMINATED)
    return after._replace(start=running, ending=waiting), ended
