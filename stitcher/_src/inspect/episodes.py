"""The finished episodes of one store."""

import bisect
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from stitcher._src.base.arrays import Ints
from stitcher._src.device.deriving import check_unchanged, with_functions
from stitcher._src.index import loading
from stitcher._src.index.episode_index import EpisodeIndex, EpisodeRanges
from stitcher._src.index.record import Record
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect import html
from stitcher._src.inspect.episode import Episode, make_episode
from stitcher._src.inspect.sequence import EpisodeSequence
from stitcher._src.inspect.summary import summarize
from stitcher._src.packing.derived import Derive
from stitcher_storage import DamagedStore, Evicted, Folder, Url, as_zarr

if TYPE_CHECKING:
    import zarr

_AT_ONCE = 2**18  # A longer list is read in pages, so that opening takes a bounded time.
_PAGE = 2**12


class Episodes(EpisodeSequence):
    """A store's finished episodes at one moment, ordered by when they ended, then by lane.

    `buffer.episodes` and `stitcher.open` return one. On disk, a writer may evict rows after that
    moment. Reading them then raises `Evicted`.
    """

    def __init__(self, _load: Callable[[], Snapshot | None], _directory: Folder | None) -> None:
        # Only the library makes one. `_load` gives the newest snapshot. In RAM there is no folder.
        self._load, self._directory = _load, _directory
        self.refresh()

    def refresh(self) -> Self:
        """Loads the store's latest episodes, and returns `self`."""
        self._snapshot = self._load()
        self._page = (range(0), EpisodeIndex().episodes)
        return self

    def by_id(self, id: int) -> Episode:
        """Returns the episode with this id.

        Args:
            id: Its `Episode.id`, which never changes, and equals its position until an eviction.
        """
        ids = self._ids
        position = bisect.bisect_left(ids, operator.index(id))
        if position == len(ids) or ids[position] != id:
            held = f"The ids are {ids[0]} to {ids[-1]}" if len(ids) else "None has finished yet"
            gaps = "" if isinstance(ids, range) else ", less some that are evicted"
            raise IndexError(f"There is no episode with the id {id}. {held}{gaps}.")
        return self[position]

    def to_zarr(self) -> "zarr.Group":
        """The arrays behind the episodes, still packed, as a read-only zarr-python group.

        On disk, it shows the last commit. Zarr reads evicted rows as zeros.
        """
        if self._directory is None:
            if snapshot := self._snapshot:
                return as_zarr(snapshot.arrays, {"schema": snapshot.schema.to_json()})
            return as_zarr({}, {"schema": None})
        if isinstance(self._directory.path, Url):
            raise ValueError(
                f"Open {self._directory.path} with zarr-python's own stores for buckets."
            )
        import zarr

        return zarr.open_group(self._directory.path, mode="r")

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, value: object) -> bool:
        return (
            isinstance(value, Episode) and value.id in self._ids and self.by_id(value.id) == value
        )

    def __repr__(self) -> str:
        return self._described(self._directory.path if self._directory else "RAM")

    def _repr_html_(self) -> str:
        folder = self._directory
        settings = (
            Record(commit, folder).settings() if folder and (commit := folder.commit()) else {}
        )
        summary = summarize(self._snapshot, folder, settings)
        return html.of_summary("Episodes", summary, self._running_facts())

    def _snapshots(self) -> dict[str | None, Snapshot]:
        return {None: self._snapshot} if self._snapshot else {}

    def _at(self, position: int) -> Episode:
        assert self._snapshot
        id = int(self._ids[position])
        ids, episodes = self._page_with(self._snapshot, id)
        return make_episode(self._snapshot, id, episodes, id - ids.start)

    def _page_with(self, snapshot: Snapshot, id: int) -> tuple[range, EpisodeRanges]:
        """Returns the ids and records of a page of consecutive episodes that includes `id`."""
        ids, page = snapshot.episode_ids, self._page
        if snapshot.finished.count == len(ids):
            return ids, snapshot.finished.episodes
        if id not in page[0]:
            first = id - id % _PAGE
            start, stop = max(first, ids.start), min(first + _PAGE, ids.stop)
            try:
                page = self._page = range(start, stop), loading.read_episodes(snapshot, start, stop)
            except (DamagedStore, Evicted):  # Only the episodes that are affected may raise.
                return range(id, id + 1), loading.read_episodes(snapshot, id, id + 1)
        return page

    @property
    def _ids(self) -> range | Ints:
        return self._snapshot.held_ids if self._snapshot else range(0)


def load_snapshot(folder: Folder, derive: Derive | None = None) -> Snapshot | None:
    """Loads the snapshot of a store's last commit, with its episodes unless there are very many.

    With uneven lanes the episodes are always loaded, since they are needed to tell which are held.
    """
    snapshot = loading.open_snapshot(folder)
    if snapshot and derive:
        stored = snapshot.schema
        snapshot = replace(snapshot, schema=with_functions(stored, derive))
        check_unchanged(snapshot, stored)
    if snapshot and (snapshot.strips or len(snapshot.episode_ids) <= _AT_ONCE):
        return loading.with_episodes_if_sound(snapshot)
    return snapshot
