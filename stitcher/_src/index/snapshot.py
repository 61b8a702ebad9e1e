"""Everything that a store holds at one moment, as a value that never changes."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

import stitcher_storage as storage
from stitcher._src.base.arrays import DType, Ints, Mask
from stitcher._src.index.boundaries import RUNNING, TERMINATED, TRUNCATED, LaneProgress
from stitcher._src.index.chunking import Chunking
from stitcher._src.index.episode_index import EpisodeIndex, EpisodeRanges
from stitcher._src.index.memo import Memo
from stitcher._src.index.names import EPISODES
from stitcher._src.index.patches import Tally
from stitcher._src.index.schema import Leaf, Schema

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """The writer publishes a new one after each change. Readers take one, and need no lock.

    Attributes:
        arrays: The Zarr arrays, by the names in `names`.
        finished: The episodes that have ended. A reader may not have loaded them all yet.
        lanes: Each lane's running episode.
        evicted_early: The rows of finished episodes that were evicted before they ended.
        segment_starts: The first time step of each held segment that has a recurrent state. Those
            states are the last rows of their arrays.
        remap_dtype: What each stored goal consists of, or `None` if none are stored.
        goal_counts: `[G]`: how many episodes have reached each goal, if the relabeler counts that.
        writer: The name of the store's last writer. Under one name, no episode id is reused.
        tallies: The exceptions of each `Patched` leaf that has had any, by its name.
        probes: For each derived leaf, by its name, a few rows: each one's time, its lane, and the
            digest of what the function gave for it.
        lost_heads: For episodes that were copied here, by id: the rows already evicted by then.
        chunking: What its chunks were chosen with. Stores from before format 3 do not say.
        strategy: The name of the relabeler that it was written with.
        memo: Later snapshots share it while the store only grows and evicts.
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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cache"}

    @property
    def time(self) -> int:
        """The steps that each lane has had, held or evicted."""
        return self.lanes.time

    @property
    def oldest_step(self) -> int:
        """The first time step that is held."""
        return self.finished.oldest_step

    @property
    def steps(self) -> int:
        """The rows held, over all lanes."""
        return (self.time - self.oldest_step) * self.schema.lanes

    @property
    def added_steps(self) -> int:
        """The rows held or evicted, over all lanes."""
        return self.time * self.schema.lanes

    @property
    def episode_ids(self) -> range:
        """Those of the finished episodes that are held, loaded or not."""
        return range(self.arrays[EPISODES].start, self.arrays[EPISODES].stop)

    @cached_property
    def running(self) -> EpisodeIndex:
        """The unfinished episodes, as if they had just been truncated."""
        lane = np.flatnonzero(self.lanes.start < self.time)
        episodes = EpisodeRanges.unfinished(lane, self.lanes.start[lane], self.time)
        return EpisodeIndex(self.oldest_step).append(episodes)

    @cached_property
    def evicted_unfinished(self) -> int:
        """All rows that were evicted while their episode was still running."""
        return self.evicted_early + int(np.maximum(self.oldest_step - self.lanes.start, 0).sum())

    def slots(self, leaf: Leaf, least: int = 0) -> int:
        """The slots, `least` or more, with which a row has room for any held row's exceptions."""
        return self.tallies.get(leaf.name, Tally()).slots(self.oldest_step, max(leaf.slots, least))

    def oldest(self, lane: Ints) -> Ints | int:
        """The first time step that is held in each of these lanes."""
        return self.oldest_step

    def holds(self, time: Ints, lane: Ints) -> Mask:
        """Whether it has these rows. Any numbers may be asked for."""
        in_lanes = (lane >= 0) & (lane < self.schema.lanes)
        return in_lanes & (time >= self.oldest_step) & (time < self.time)

    def from_time(self, time: int) -> "Snapshot":
        """This snapshot as if its rows before `time` were evicted."""
        if time <= self.oldest_step:
            return self
        return replace(self, finished=self.finished.evict(time))

    def first_time(self, stack: int) -> int:
        """The first time step at which no frame of such a stack can have been evicted."""
        return self.oldest_step and self.oldest_step + stack - 1

    def held_probes(self, leaf: Leaf) -> list[list[int]]:
        return [x for x in self.probes.get(leaf.name, ()) if self.oldest_step <= x[0] < self.time]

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
        """The episode, finished or running, that has each row. If none has, the lane's next."""
        time, lane = np.broadcast_arrays(time, lane)
        running = EpisodeRanges.unfinished(lane, self.lanes.start[lane], self.time)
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
        """`compute(snapshot, *arguments)`, which is worked out once for each snapshot."""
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
