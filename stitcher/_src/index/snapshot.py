"""An immutable snapshot of everything that a store holds at one moment."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, TypeVar

import numpy as np

import stitcher_storage as storage
from stitcher._src.base.arrays import DType, Ints, Mask
from stitcher._src.index.boundaries import RUNNING, TERMINATED, TRUNCATED, LaneProgress
from stitcher._src.index.chunking import Chunking
from stitcher._src.index.episode_index import EpisodeIndex, EpisodeRanges
from stitcher._src.index.lane_times import LaneTimes, Times
from stitcher._src.index.memo import Memo
from stitcher._src.index.names import ARRIVALS, EPISODES
from stitcher._src.index.patches import Tally
from stitcher._src.index.schema import Leaf, Schema
from stitcher._src.index.strips import Strips

T = TypeVar("T")

_ARRIVALS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Snapshot:
    """A store at one moment. The writer publishes one after each change, so readers need no lock.

    Attributes:
        arrays: The Zarr arrays, by the names in `names`.
        finished: The episodes that have ended. A reader may not have loaded them all yet.
        lanes: Each lane's running episode.
        evicted_early: The rows of finished episodes that were evicted before they ended.
        segment_starts: The first time step of each held segment that has a recurrent state. Those
            states are the last rows of their arrays.
        remap_dtype: What each stored goal consists of, or `None` if none are stored.
        goal_counts: `[G]`: how many episodes have reached each goal, if the relabeler counts that.
        writer: The name of the store's last writer. One writer never reuses an episode id.
        tallies: The outliers of each `Patched` leaf that has had any, by its name.
        probes: For each derived leaf, by its name, a few rows: each one's time, its lane, and the
            digest of what the function gave for it.
        lost_heads: For episodes that were copied here, by id: the rows already evicted by then.
        chunking: The arguments that its chunks were chosen with. `None` before format 3.
        strategy: The name of the relabeler that it was written with.
        memo: A cache that later snapshots share, as long as the store only grows and evicts.
        strips: Where the rows lie, if the lanes are uneven. `time` and `oldest_step` then count
            ticks, and `now` and `oldest` give each lane's own time.
    """

    schema: Schema
    arrays: Mapping[str, storage.Array]
    finished: EpisodeIndex
    lanes: LaneProgress
    evicted_early: int = 0
    segment_starts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    remap_dtype: DType | None = None
    goal_counts: Ints | None = None
    writer: str = ""
    tallies: Mapping[str, Tally] = field(default_factory=dict)
    probes: Mapping[str, list[list[int]]] = field(default_factory=dict)
    lost_heads: Mapping[int, int] = field(default_factory=dict)
    chunking: Chunking | None = None
    strategy: str | None = None
    memo: Memo = field(default_factory=Memo, compare=False, repr=False)
    strips: Strips | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cache"}

    @property
    def time(self) -> int:
        """The number of steps added to each lane, including evicted ones."""
        return self.lanes.time

    @property
    def oldest_step(self) -> int:
        """The first time step that is held."""
        return self.finished.oldest_step

    @property
    def steps(self) -> int:
        """The rows held, over all lanes."""
        return self.added_steps - self.rows_before(self.oldest_step)

    @property
    def added_steps(self) -> int:
        """The rows held or evicted, over all lanes."""
        return self.rows_before(self.time)

    @property
    def lane_count(self) -> int:
        """One more than the highest lane so far."""
        return len(self.lanes.start)

    @property
    def used_lanes(self) -> int:
        """The number of lanes, not counting unused ids of uneven lanes."""
        return int(np.count_nonzero(self.strips.tail_stop)) if self.strips else self.schema.lanes

    @property
    def episode_ids(self) -> range:
        """The ids of the finished episodes that are held, loaded or not."""
        return range(self.arrays[EPISODES].start, self.arrays[EPISODES].stop)

    @cached_property
    def held_ids(self) -> range | Ints:
        """`episode_ids`, less the loaded episodes of uneven lanes that have lost all their rows."""
        ids, index = self.episode_ids, self.finished
        if not self.strips:
            return ids
        gone = np.flatnonzero(index.first_held(index.episodes) >= index.episodes.stop)
        return np.delete(np.arange(ids.start, ids.stop), gone) if len(gone) else ids

    @cached_property
    def running(self) -> EpisodeIndex:
        """The unfinished episodes, as if they had just been truncated."""
        lane = np.arange(self.lane_count)
        lane = lane[np.maximum(self.lanes.start, self.oldest(lane)) < self.now(lane)]
        episodes = EpisodeRanges.unfinished(lane, self.lanes.start[lane], self.now(lane))
        return self.finished.emptied().append(episodes)

    @cached_property
    def evicted_unfinished(self) -> int:
        """All rows that were evicted while their episode was still running."""
        lost = self.oldest(np.arange(self.lane_count)) - self.lanes.start
        return self.evicted_early + int(np.maximum(lost, 0).sum())

    def slots(self, leaf: Leaf, least: int = 0) -> int:
        """Returns a number of slots, at least `least`, that fits the outliers of any held row."""
        return self.tallies.get(leaf.name, Tally()).slots(self.oldest_step, max(leaf.slots, least))

    def oldest(self, lane: Ints) -> Ints | int:
        """The first time step that is held in each of these lanes."""
        return self.finished.oldest(lane)

    def now(self, lane: Ints) -> Ints | int:
        """Returns the number of steps added to each of these lanes, including evicted ones."""
        return self.lanes.now(lane)

    def rows_before(self, time: int) -> int:
        """The rows that all lanes together had at that time, or tick."""
        return self.strips.rows_before(time) if self.strips else time * self.schema.lanes

    def times_at(self, tick: int) -> LaneTimes:
        """The steps that each uneven lane had at a tick, from `oldest_step` to `time`."""
        assert self.strips
        even, times = self.strips.even_steps, np.zeros(self.lane_count, np.int64)
        if tick <= even:
            return LaneTimes(np.full(self.schema.lanes, tick))
        since, lanes = max(self.oldest_step, even), np.arange(self.lane_count)
        times += self.oldest(lanes) + (since - self.oldest_step) * (lanes < self.schema.lanes)
        for start in range(since - even, tick - even, _ARRIVALS_AT_ONCE):
            stop = min(start + _ARRIVALS_AT_ONCE, tick - even)
            arrivals = self.arrays[ARRIVALS].read_range(start, stop).ravel()
            if arrivals.min() < 0 or arrivals.max() >= len(times):
                raise storage.DamagedStore(f"{ARRIVALS} names lanes that the store lacks.")
            times += np.bincount(arrivals, minlength=len(times))
        return LaneTimes(times)

    def holds(self, time: Ints, lane: Ints) -> Mask:
        """Returns a mask of the rows that are held. Times and lanes may be out of range."""
        in_lanes = (lane >= 0) & (lane < self.lane_count)
        lane = np.where(in_lanes, lane, 0)
        return in_lanes & (time >= self.oldest(lane)) & (time < self.now(lane))

    def from_time(self, time: Times) -> "Snapshot":
        """This snapshot as if its rows before `time` were evicted: a tick, or each lane's time."""
        if isinstance(time, LaneTimes):
            return replace(self, finished=self.finished.evict(self.oldest_step, time))
        if time <= self.oldest_step:
            return self
        times = self.times_at(min(time, self.time)) if self.strips else None
        return replace(self, finished=self.finished.evict(time, times))

    def first_time(self, stack: int) -> Times:
        """Returns the first time step whose stack of `stack` frames has no evicted frame."""
        if (times := self.finished.oldest_times) is None:
            return self.oldest_step and self.oldest_step + stack - 1
        if stack == 1:
            return times
        oldest = times[np.arange(self.lane_count)]
        return LaneTimes(oldest + (stack - 1) * (oldest > 0))

    def held_probes(self, leaf: Leaf) -> list[list[int]]:
        probes = self.probes.get(leaf.name, ())
        time, lane = np.array([x[:2] for x in probes], np.int64).reshape(-1, 2).T
        return list(compress(probes, self.holds(time, lane)))

    def drawable(self, *, unfinished: bool) -> int:
        """How many transitions can be drawn, with or without those of running episodes."""
        return self.finished.rows + (self.running.rows if unfinished else 0)

    def episodes(self, *, unfinished: bool, first_id: int = 0) -> EpisodeRanges:
        """The finished episodes from that id on and then, if asked, the running ones."""
        ended = self.finished.episodes.take(slice(max(first_id - self.finished.first_id, 0), None))
        if not unfinished:
            return ended
        return EpisodeRanges(*np.concatenate([ended, self.running.episodes], axis=1))

    def episode_at(self, time: Ints, lane: Ints) -> EpisodeRanges:
        """Returns each row's episode, finished or running, or the lane's next if it is in none."""
        time, lane = np.broadcast_arrays(time, lane)
        running = EpisodeRanges.unfinished(lane, self.lanes.start[lane], self.now(lane))
        if not self.finished.count:
            return running
        found = self.finished.following(time, lane)
        return EpisodeRanges(*np.where(found >= 0, self.finished.episodes.take(found), running))

    def find_rows(self, positions: Ints) -> tuple[EpisodeRanges, Ints]:
        """The episode and time of the n-th drawable rows. Those of running episodes come last."""
        return self._find(EpisodeIndex.find_rows, positions, self.finished.rows)

    def find_states(self, positions: Ints) -> tuple[EpisodeRanges, Ints]:
        """The episode and time of the n-th states. Those of running episodes come last."""
        return self._find(EpisodeIndex.find_states, positions, self.finished.states)

    def endings(self, episode: EpisodeRanges, time: Ints) -> tuple[Mask, Mask]:
        """Whether the rows at these times are terminated, and whether they are truncated."""
        ending = np.where(episode.terminated, TERMINATED, TRUNCATED)
        ending = np.where(episode.running, self.lanes.ending[episode.lane], ending)
        ending = np.where(time + 1 == episode.stop, ending, RUNNING)
        return ending == TERMINATED, ending == TRUNCATED

    def cached(self, compute: Callable[..., T], *arguments: Hashable) -> T:
        """Returns `compute(snapshot, *arguments)`, cached for this snapshot."""
        if (key := (compute, arguments)) not in self._cache:
            self._cache[key] = compute(self, *arguments)
        result: T = self._cache[key]
        return result

    @cached_property
    def _cache(self) -> dict[Hashable, Any]:
        return {}

    def _find(
        self,
        find: Callable[[EpisodeIndex, Ints], tuple[EpisodeRanges, Ints]],
        positions: Ints,
        in_finished: int,
    ) -> tuple[EpisodeRanges, Ints]:
        at = positions >= in_finished
        if not at.any():
            return find(self.finished, positions)
        if not in_finished:
            return find(self.running, positions)
        running, their_time = find(self.running, positions[at] - in_finished)
        episodes, time = find(self.finished, np.minimum(positions, in_finished - 1))
        for column, theirs in zip((*episodes, time), (*running, their_time), strict=True):
            column[at] = theirs
        return episodes, time
