"""Finds where episodes begin and end, from the ending flags of all lanes at once."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stitcher._src.base.arrays import Ints, Mask

# How a row ends. An array of these is called `endings`.
RUNNING, TERMINATED, TRUNCATED = 0, 1, 2


class LaneProgress(NamedTuple):
    """Each lane's running episode, after `time` steps.

    Attributes:
        start: `[B]`: the time of its first row, which may be yet to come.
        ending: `[B]`: `RUNNING` or, with next-step resets, how it ended in the newest row. It then
            only waits for its final observation.
    """

    time: int
    start: Ints
    ending: NDArray[np.int8]

    @classmethod
    def fresh(cls, lanes: int, time: int = 0) -> Self:
        return cls(time, np.full(lanes, time, np.int64), np.zeros(lanes, np.int8))


class EndedEpisodes(NamedTuple):
    """Finished episodes with the rows `start:stop`, in the order of `stop` and then of `lane`."""

    lane: Ints
    start: Ints
    stop: Ints
    terminated: Mask


def advance(
    lanes: LaneProgress, endings: NDArray[np.int8], *, next_step: bool
) -> tuple[LaneProgress, EndedEpisodes]:
    """Advances the lanes by `endings[T, B]`, and gives the episodes that this finishes."""
    time, first = lanes.time + len(endings), lanes.time
    waiting = lanes.ending
    if next_step:
        endings, first = np.concatenate([waiting[None], endings]), first - 1
    row, lane = np.divmod(np.flatnonzero(endings != RUNNING), endings.shape[1])
    by_lane = np.argsort(lane, kind="stable")
    row, lane = row[by_lane], lane[by_lane]

    if next_step:
        # The row after an ending is the reset, whose own flags mean nothing. So in a run of
        # flags, every second one counts. One in the last row must wait for the next segment.
        order = np.arange(len(row))
        follows = (np.diff(row, prepend=-2) == 1) & (np.diff(lane, prepend=-1) == 0)
        counts = (order - np.maximum.accumulate(np.where(follows, 0, order))) % 2 == 0
        last = row == len(endings) - 1
        waiting = np.zeros_like(waiting)
        waiting[lane[counts & last]] = endings[-1, lane[counts & last]]
        row, lane = row[counts & ~last], lane[counts & ~last]

    stop = first + row + 1
    restart = stop + next_step
    start = np.where(np.diff(lane, prepend=-1) == 0, np.roll(restart, 1), lanes.start[lane])
    running = lanes.start.copy()
    np.maximum.at(running, lane, restart)
    terminated = endings[row, lane] == TERMINATED
    by_time = np.argsort(stop, kind="stable")
    ended = EndedEpisodes(lane[by_time], start[by_time], stop[by_time], terminated[by_time])
    return LaneProgress(time, running, waiting), ended


def end_all(lanes: LaneProgress) -> tuple[LaneProgress, EndedEpisodes]:
    """Finishes every running episode where it stands, with no final observation."""
    lane = np.flatnonzero(lanes.start < lanes.time)
    stop = np.full(len(lane), lanes.time)
    ended = EndedEpisodes(lane, lanes.start[lane], stop, lanes.ending[lane] == TERMINATED)
    return LaneProgress.fresh(len(lanes.start), lanes.time), ended
