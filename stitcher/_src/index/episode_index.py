"""The list of episodes, with running totals that let a row be found by binary search."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from stitcher._src.base.arrays import Ints, Mask
from stitcher._src.index.lane_order import LaneOrder
from stitcher._src.index.lane_times import LaneTimes
from stitcher._src.index.memo import Memo

_STILL_RUNNING = -1  # In place of `remap_stop`.


class EpisodeRanges(NamedTuple):
    """Some episodes, as one array for each column. Each has the rows `start:stop` of `lane`.

    Attributes:
        terminated: 1 if it reached a terminal state, and 0 if it was cut off.
        has_final: 1 if the state after its last row is known.
        final_stop: The length of the array of final observations after this episode ended. Its
            final observation, if it is stored there, is in the row `final_stop - 1`.
        remap_stop: The length of the array of remaps after this episode ended. The remaps of its
            row `t` are in the row `remap_stop - (stop - t)`.
    """

    lane: Ints
    start: Ints
    stop: Ints
    terminated: Ints
    has_final: Ints
    final_stop: Ints
    remap_stop: Ints

    @classmethod
    def unfinished(cls, lane: Ints, start: Ints, now: Ints | int) -> Self:
        """Episodes that are still running, as if they had been truncated `now`."""
        zeros = np.zeros_like(lane)
        return cls(lane, start, zeros + now, zeros, zeros, zeros, zeros + _STILL_RUNNING)

    @property
    def last_state(self) -> Ints:
        """The time of the last state that is known."""
        return self.stop - 1 + self.has_final

    @property
    def running(self) -> Mask:
        return np.equal(self.remap_stop, _STILL_RUNNING)

    def take(self, index: Ints | Mask | slice | tuple[Ints | slice | None, ...]) -> "EpisodeRanges":
        """These episodes, with each column indexed."""
        return EpisodeRanges(*(column[index] for column in self))


COLUMNS = len(EpisodeRanges._fields)
_ROW_TOTALS, _STATE_TOTALS = COLUMNS, COLUMNS + 1


@dataclass(frozen=True)
class EpisodeIndex:
    """Episodes in the order in which they ended. It is immutable, yet appends in amortized O(1).

    Attributes:
        oldest_step: The first time step that is held. Earlier ones are evicted. With uneven lanes
            it is a tick, as in `strips`.
        has_own_goals: Whether a row can be drawn without a new goal. If so, a terminated last row
            is drawn even when its next state is not known, which relabeling would need.
        first_id: The number of the first episode, counted from the start of the store.
        count: The number of episodes in the index.
        memory: `[COLUMNS + 2, room]`: the columns of `EpisodeRanges`, then the running totals of
            `rows` and of `states`. Later indexes share it, and write only beyond `count`.
        memo: A cache shared with later indexes until an eviction, so its positions stay valid.
        oldest_times: With uneven lanes, the first time step that is held in each. An episode may
            then lose all its rows, yet stay listed while an earlier episode still has some.
    """

    oldest_step: int = 0
    has_own_goals: bool = False
    first_id: int = 0
    count: int = 0
    memory: Ints = field(default_factory=lambda: np.zeros((COLUMNS + 2, 0), np.int64))
    memo: Memo = field(default_factory=Memo, compare=False, repr=False)
    oldest_times: LaneTimes | None = None

    @property
    def episodes(self) -> EpisodeRanges:
        return EpisodeRanges(*self.memory[:COLUMNS, : self.count])

    @property
    def rows(self) -> int:
        """How many rows can be drawn."""
        return int(self.memory[_ROW_TOTALS, self.count - 1]) if self.count else 0

    @property
    def states(self) -> int:
        """How many states are held, final ones included."""
        return int(self.memory[_STATE_TOTALS, self.count - 1]) if self.count else 0

    @property
    def longest(self) -> int:
        """The length of the longest episode that is held whole, or 0."""
        counted, longest = self.memo.get("longest", (0, 0))
        if counted > self.count:
            counted = longest = 0
        new = self.episodes.take(slice(counted, None))
        is_whole = new.start >= self.oldest(new.lane)
        longest = np.max(new.stop - new.start, where=is_whole, initial=longest)
        self.memo["longest"] = self.count, longest
        return int(longest)

    def oldest(self, lane: Ints) -> Ints | int:
        """The first time step that is held in each of these lanes."""
        return self.oldest_step if self.oldest_times is None else self.oldest_times[lane]

    def first_held(self, episodes: EpisodeRanges) -> Ints:
        """For each episode, the time of its first row that is held, if it is before `stop`."""
        return np.maximum(episodes.start, self.oldest(episodes.lane))

    def emptied(self, has_own_goals: bool = False, first_id: int = 0) -> "EpisodeIndex":
        """An index with no episodes, for the same steps."""
        return EpisodeIndex(
            self.oldest_step, has_own_goals, first_id, oldest_times=self.oldest_times
        )

    def append(self, new: EpisodeRanges) -> Self:
        count = self.count + len(new.lane)
        if count == self.count:
            return self
        memory = self.memory
        if count > memory.shape[1]:
            # The allocation depends on `count` alone, so that the memory use is reproducible.
            grain = 1 << max(count.bit_length() - 3, 3)
            memory = np.empty((COLUMNS + 2, -(-count // grain) * grain), np.int64)
            memory[:, : self.count] = self.memory[:, : self.count]
        first = self.first_held(new)
        rows = self.rows + np.cumsum(np.maximum(self.drawable_stop(new) - first, 0))
        states = self.states + np.cumsum((new.last_state + 1 - first) * (first < new.stop))
        memory[:, self.count : count] = (*new, rows, states)
        return replace(self, count=count, memory=memory)

    def ended_by(self, time: int | LaneTimes) -> int:
        """How many of the first episodes have no row from `time` on."""
        episodes = self.episodes
        if not isinstance(time, LaneTimes):
            return int(np.searchsorted(episodes.stop, time, side="right"))
        if not self.count or episodes.stop[0] > time[episodes.lane[0]]:
            return 0
        return int(np.argmax(np.append(episodes.stop > time[episodes.lane], True)))

    def evict(self, oldest_step: int, times: LaneTimes | None = None) -> "EpisodeIndex":
        """Returns the index without steps before `oldest_step`, or before uneven lanes' `times`."""
        gone = self.ended_by(times or oldest_step)
        first_id = self.first_id + gone
        empty = EpisodeIndex(oldest_step, self.has_own_goals, first_id, oldest_times=times)
        if (order := self.memo.get(LaneOrder)) and bool(times) == bool(self.oldest_times):
            empty.memo[LaneOrder] = order.dropped_before(empty.first_id)
        return empty.append(self.episodes.take(slice(gone, None)))

    def find_rows(self, positions: Ints) -> tuple[EpisodeRanges, Ints]:
        """The episode and the time of the rows at these positions, from 0 to `rows`."""
        episodes, from_end = self._find(_ROW_TOTALS, positions)
        return episodes, self.drawable_stop(episodes) - from_end

    def find_states(self, positions: Ints) -> tuple[EpisodeRanges, Ints]:
        """The episode and the time of the states at these positions, from 0 to `states`."""
        episodes, from_end = self._find(_STATE_TOTALS, positions)
        return episodes, episodes.last_state + 1 - from_end

    def following(self, time: Ints, lane: Ints) -> Ints:
        """The position of each lane's first episode that has a row from `time` on, or -1."""
        episodes, order = self.episodes, self.memo.get(LaneOrder, LaneOrder())
        if order.stop < self.first_id + self.count:
            stops = episodes.stop if self.oldest_times else None
            order = self.memo[LaneOrder] = order.extended(self.first_id, episodes.lane, stops)
        time, lane = np.broadcast_arrays(time, lane)
        if self.oldest_times:
            places = np.maximum(time, self.oldest_times[lane]).ravel()
        else:
            places = self.first_id + np.searchsorted(episodes.stop, time.ravel(), side="right")
        found: Ints = order.next_ids(places, lane.ravel()) - self.first_id
        found[(found < 0) | (found >= self.count)] = -1  # The cached order may hold later ones.
        return found.reshape(time.shape)

    def drawable_stop(self, episodes: EpisodeRanges) -> Ints:
        """For each episode, the time after its last row that can be drawn."""
        if self.has_own_goals:
            return episodes.stop - 1 + (episodes.has_final | episodes.terminated)
        return episodes.last_state

    def _find(self, totals: int, positions: Ints) -> tuple[EpisodeRanges, Ints]:
        """The episode of each position, and how far before the episode's end it lies."""
        which = np.searchsorted(self.memory[totals, : self.count], positions, side="right")
        found = self.memory.take(which, axis=1)
        return EpisodeRanges(*found[:COLUMNS]), found[totals] - positions
