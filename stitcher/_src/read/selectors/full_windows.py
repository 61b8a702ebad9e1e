"""Finds the rows at which a window with no padding may start.

Within an episode, those are all but its last few rows. Across episodes, they are all but the last
few of each lane. Either way, a valid start stays valid until it is evicted.
"""

from typing import NamedTuple, Self

import numpy as np

from stitcher._src.base.arrays import Ints
from stitcher._src.base.window import Window
from stitcher._src.index.episode_index import EpisodeIndex, EpisodeRanges
from stitcher._src.index.lane_times import Times, in_lanes
from stitcher._src.index.snapshot import Snapshot

# The most steps from a lane's last drawable row to its next episode. Between them may lie a row
# with no next state, and the row of a next-step reset.
_RESET_STEPS = 3


class Full(NamedTuple):
    """What `Window(length, full=True)` asks of the rows that follow its first.

    Attributes:
        needs_next: Whether a row counts only if its next state is known. Under another goal than
            its own, it is not valid without one.
        ended: Whether its episode must have ended.
    """

    length: int
    across: bool
    needs_next: bool
    ended: bool = False

    @classmethod
    def of(cls, window: Window | None, *, relabels: bool) -> Self | None:
        if not (window and window.full and window.length):
            return None
        # A first row with no next state keeps its own goal.
        return cls(window.length, bool(window.across), relabels and window.length > 1)

    def valid_stop(self, index: EpisodeIndex, episodes: EpisodeRanges) -> Ints:
        """For each episode, the time after its last row that is valid under any goal."""
        return episodes.last_state if self.needs_next else index.drawable_stop(episodes)

    def limit_within(self, index: EpisodeIndex, episodes: EpisodeRanges) -> Ints:
        """For each episode, the time before which a window must start to stay in it."""
        limit = self.valid_stop(index, episodes) - self.length + 1
        return np.where(episodes.running, episodes.start, limit) if self.ended else limit

    def longest(self, snapshot: Snapshot, first_time: Times, *, unfinished: bool) -> int:
        """The length of the longest such window that starts at any row from `first_time` on."""
        index, episodes = snapshot.finished, snapshot.episodes(unfinished=unfinished)
        reach = (_reach_in_lanes if self.across else Full.valid_stop)(self, index, episodes)
        first = np.maximum(episodes.start, in_lanes(first_time, episodes.lane))
        return int(np.max(reach - first, where=first < index.drawable_stop(episodes), initial=0))


WHOLE_EPISODES = Full(1, across=False, needs_next=False, ended=True)


class LaneEnds(NamedTuple):
    """Where windows across episodes would run off the end of their lanes.

    Attributes:
        limit: `[B]`: for each lane, the time before which a window must start.
        episodes: Each lane's newest few episodes, including all with a row at or after `limit`.
        positions: Their positions in `Snapshot.episodes`, ascending.
    """

    limit: Ints
    episodes: EpisodeRanges
    positions: Ints


def lane_ends(snapshot: Snapshot, full: Full, *, unfinished: bool) -> LaneEnds:
    """Computes `LaneEnds` once per snapshot, from about the last window's length of each lane."""
    return snapshot.cached(_lane_ends, full, unfinished)


def _lane_ends(snapshot: Snapshot, full: Full, unfinished: bool) -> LaneEnds:
    index, running = snapshot.finished, snapshot.running if unfinished else EpisodeIndex()
    ended = _episodes_from(index, snapshot.lanes.start - full.length - _RESET_STEPS)
    episodes = EpisodeRanges(*np.concatenate([index.episodes.take(ended), running.episodes], 1))
    stop = np.maximum(_reach_in_lanes(full, index, episodes) - full.length + 1, episodes.start)
    limit, is_cut = np.zeros(snapshot.lane_count, np.int64), stop <= episodes.stop
    limit[episodes.lane] = snapshot.now(episodes.lane)
    np.minimum.at(limit, episodes.lane[is_cut], stop[is_cut])
    return LaneEnds(limit, episodes, np.append(ended, index.count + np.arange(running.count)))


def _reach_in_lanes(full: Full, index: EpisodeIndex, episodes: EpisodeRanges) -> Ints:
    """For each episode, its start plus the rows of a window from there to the end of its lane.

    Args:
        episodes: If an episode is included, all later episodes of its lane must be too.
    """
    order = np.lexsort((episodes.start, episodes.lane))
    ours = episodes.take(order)
    is_last = np.diff(ours.lane, append=-1) != 0
    # A window has a row for each reset too.
    rows = np.where(is_last, full.valid_stop(index, ours), ours.stop + 1) - ours.start
    totals, last = np.cumsum(rows), np.searchsorted(ours.lane, ours.lane, side="right") - 1
    reach = np.empty_like(rows)
    reach[order] = ours.start + rows + totals[last] - totals
    return reach


def _episodes_from(index: EpisodeIndex, time: Ints) -> Ints:
    """The positions, in order, of the episodes that have a row from their lane's `time[B]` on."""
    found, lane, probes = [np.zeros(0, np.int64)], np.arange(len(time)), 1
    while index.count and len(lane):
        at = index.following(time[:, None] + np.arange(probes), lane[:, None])
        found.append(at[at >= 0])
        goes_on = at[:, -1] >= 0
        time, lane = index.episodes.stop[at[goes_on, -1]], lane[goes_on]
        probes *= 2  # So that many short episodes take few passes.
    return np.unique(np.concatenate(found))
