"""The base class for sequences of finished episodes, from one store or several."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self, overload

import numpy as np

from stitcher._src.base.arrays import HostArray
from stitcher._src.index import loading
from stitcher._src.index.boundaries import end_all
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.schema import Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect.columns import Columns, Source, Table, make_table
from stitcher._src.inspect.episode import Episode, make_episode, part_names
from stitcher._src.inspect.episode_list import EpisodeList, checked_position, positions, selection
from stitcher._src.inspect.tabular import Tabular


class EpisodeSequence(Sequence[Episode], Tabular):
    """Finished episodes at one moment. Nothing is decoded until it is asked for."""

    @abstractmethod
    def refresh(self) -> Self:
        """Loads the latest episodes, and returns `self`."""

    @property
    def running(self) -> EpisodeList:
        """The episodes that had not ended, with the rows and ids that `truncate()` would give them.

        They are not part of the sequence, and their return is NaN. Their table has the column
        `running`, as does the table of `episodes[:] + episodes.running`. An export of the whole
        sequence includes them.
        """
        episodes = (x for name, own in self._snapshots().items() for x in _running(own, name))
        return selection(episodes, self, "running")

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Episode: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | HostArray) -> EpisodeList: ...
    def __getitem__(self, index: Any) -> Episode | EpisodeList:
        """The episode at a position, or a list for a slice, a mask or an array of positions."""
        if not isinstance(index, slice) and np.ndim(index) == 0:
            return self._at(checked_position(index, len(self)))
        return selection(map(self._at, positions(index, len(self))), self)

    @abstractmethod
    def _at(self, position: int) -> Episode:
        """The episode at a position from 0 to `len(self)`."""

    @abstractmethod
    def _snapshots(self) -> dict[str | None, Snapshot]:
        """Returns each non-empty store's snapshot, by its name in a collection, or else `None`."""

    def _optional_columns(self) -> tuple[str, ...]:
        """The built-in columns of its table that not every table has."""
        return tuple(name for x in self._snapshots().values() for name in part_names(x.schema))

    def _origin(self) -> tuple[tuple[str, ...], Schema | None]:
        return self._optional_columns(), next((x.schema for x in self._snapshots().values()), None)

    def _sources(self) -> tuple[list[Source], HostArray]:
        sources = []
        for name, snapshot in self._snapshots().items():
            whole = with_all_episodes(snapshot)
            ids, ranges = whole.held_ids, whole.finished.episodes
            if isinstance(ids, range):
                sources.append(Source(whole, np.arange(ids.start, ids.stop), ranges, name))
            else:
                sources.append(Source(whole, ids, ranges.take(ids - whole.finished.first_id), name))
        return sources, np.arange(sum(len(source.ids) for source in sources))

    def _table(
        self, sources: Sequence[Source], places: HostArray, columns: Columns, progress: bool
    ) -> Table:
        return make_table(sources, columns, self._optional_columns(), progress=progress)

    def _running_facts(self) -> dict[str, str]:
        if not (running := self.running):
            return {}
        x = max(running, key=lambda episode: episode.length + episode.evicted)
        where = f"lane {x.lane}" + (f" of {x.store}" if x.store else "")
        steps = x.length + x.evicted
        return {"running": f"the longest has {steps:,} steps, in {where}; .running lists them"}

    def _described(self, place: object) -> str:
        running = f", and {count} running" if (count := len(self.running)) else ""
        return f"<{len(self)} episodes in {place}{running}>"


def with_all_episodes(snapshot: Snapshot) -> Snapshot:
    """Loads the episode records, which are skipped when a store with very many is opened."""
    is_whole = snapshot.finished.count == len(snapshot.episode_ids)
    return snapshot if is_whole else loading.with_episodes(snapshot)


def _running(snapshot: Snapshot, store: str | None) -> Iterator[Episode]:
    ended = end_all(snapshot.lanes)[1]
    ranges = EpisodeRanges(*np.array([*ended, *[0 * ended.lane] * 3]))
    for i in np.flatnonzero(snapshot.finished.first_held(ranges) < ranges.stop).tolist():
        yield make_episode(snapshot, snapshot.episode_ids.stop + i, ranges, i, store)
