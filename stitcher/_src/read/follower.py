"""Follows stores that other processes may be writing to."""

import contextlib
import math
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stitcher._src.device.deriving import check_unchanged
from stitcher._src.index.loading import with_episodes, with_strips
from stitcher._src.index.record import Record
from stitcher._src.index.schema import Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.packing.derived import Derive
from stitcher._src.read import rereading
from stitcher._src.read.pace import pace_for
from stitcher._src.read.provider import SnapshotProvider, StoreSnapshot
from stitcher._src.relabel.relabeler import Relabeler, has_own_goals
from stitcher._src.relabel.trial import check_relabeling
from stitcher_storage import Commit, Evicted, Folder, Mark, open_arrays

_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")
_UNEVEN_LANES = 2**12  # The fewest lane numbers to reserve for a store whose lanes may grow.


@dataclass
class _Followed:
    """One store.

    Attributes:
        mark: The commit that `snapshot` is from.
        name: See `StoreSnapshot`.
        lanes: The numbers that batches give its lanes.
        counted: How many episodes had ended when its goals were last counted.
    """

    folder: Folder
    mark: Mark | None = None
    snapshot: Snapshot | None = None
    name: Hashable = None
    lanes: range = range(0)
    counted: int = 0


class StoreFollower(SnapshotProvider):
    """A store, or the stores under a root, each as of the last commit that was seen.

    A store keeps its lane numbers when other stores appear. A store with uneven lanes is renumbered
    if it outgrows its reserved range and another store's range comes after it.

    Args:
        every: The seconds after which `poll` looks for new commits, or `None` for never.
    """

    def __init__(
        self, root: Folder, relabel: Relabeler | None, every: float | None, derive: Derive
    ) -> None:
        super().__init__(derive)
        self.root, self._relabel, self._every = root, relabel, every
        self._followed: dict[object, _Followed] = {}
        self._stores: Sequence[StoreSnapshot] = ()
        self._lanes = 0
        self._shared_format: object = None
        self._lock = threading.Lock()
        self._refreshed: float | None = None
        self._pace = pace_for(root)
        self._silence: TimeoutError | None = None  # A bucket's timeout, for `poll` to raise.
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        """Omits snapshots, to load on first use: an unpickling error would hang a process pool."""
        with self._lock:
            followed = {path: replace(x, snapshot=None) for path, x in self._followed.items()}
            unread = {"_followed": followed, "_stores": (), "_refreshed": None, "_lock": None}
            return vars(self) | unread | {"_pace": None, "_silence": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())
        self._pace = pace_for(self.root)

    @property
    def name(self) -> str:
        return str(self.root.path)

    def stores(self) -> Sequence[StoreSnapshot]:
        if self._refreshed is None:
            self.refresh()
        return self._stores

    def refresh(self) -> None:
        """Searches for new stores, and moves to each store's last commit."""
        self._look(search=True)

    def poll(self) -> None:
        silence, self._silence = self._silence, None
        if silence:
            raise silence
        last, every = self._refreshed, self._every
        if last is None:
            self.refresh()
        elif every is not None and time.monotonic() - last >= every:
            self._look(search=not self._stores)

    def wait_for(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        """Polls until the condition holds. The first and last polls always search for stores."""
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        pauses, first, last = self._pace.pauses(), True, False
        try:
            while not last and not condition():
                time.sleep(min(next(pauses), max(end - time.monotonic(), 0)))
                last = time.monotonic() >= end
                self._look(search=first or last, waiting=True)
                first = False
        except TimeoutError as error:
            self._silence = error  # `poll` raises it, so it is not mistaken for missing data.
            raise
        if last and not condition():
            raise TimeoutError(f"Waited {timeout} s for {what} in {self.root.path}.")

    @contextlib.contextmanager
    def retry(self) -> Iterator[dict[Hashable, int]]:
        """Reloads the commits, and makes the retry skip rows that a fast writer will evict next."""
        before = {store.name: store.snapshot.oldest_step for store in self._stores}
        self._look(search=False)
        safe_from = {}
        for snapshot, name, _ in self._stores:
            oldest = snapshot.oldest_step
            if evicted := oldest - before.get(name, oldest):
                safe_from[name] = oldest + min(2 * evicted, (snapshot.time - oldest) // 2)
        yield safe_from

    def why_empty(self) -> str:
        if self._followed:
            return super().why_empty()
        return (
            f"No step has been stored in {self.root.path}: it is not an episode store, and holds "
            "none. Give the `path` of an EpisodeBuffer or a folder of them, or start its actors."
        )

    def _look(self, *, search: bool, waiting: bool = False) -> None:
        """Moves to each store's last commit. Searches for new stores if asked, or if one is due."""
        with self._lock:
            if search or self._pace.is_time_to_search(waiting=waiting):
                self._search()
            self._followed = {path: x for path, x in self._followed.items() if self._follow(x)}
            self._stores = [
                StoreSnapshot(store.snapshot, store.name, store.lanes.start)
                for store in self._followed.values()
                if store.snapshot
            ]
            self._refreshed = time.monotonic()

    def _search(self) -> None:
        start, known, folders = time.monotonic(), self._followed, self.root.stores()
        if not folders and any(map(self.root.exists, _ZARR_METADATA)):
            raise FileNotFoundError(
                f"{self.root.path} is not an episode store, but other Zarr data, such as an "
                "export. Give the `path` of an EpisodeBuffer, or a folder of them."
            )
        self._followed = {x.path: known.get(x.path) or _Followed(x) for x in folders}
        self._pace.searched(time.monotonic() - start, found=bool(self._followed.keys() - known))

    def _follow(self, store: _Followed) -> bool:
        """Moves to the store's last commit, and tells whether the store still exists."""
        while (commit := store.folder.commit()) and commit.arrays:
            if store.snapshot and commit.mark == store.mark:
                break
            continues = store.mark and commit.descends_from(store.mark)
            try:
                snapshot = self._load(store, commit, store.snapshot if continues else None)
            except Evicted:
                continue  # Its writer was faster, so there is a newer commit.
            self._number_lanes(store, snapshot)
            store.name = store.name if continues else uuid.uuid4()
            store.mark, store.snapshot = commit.mark, snapshot
            break
        return commit is not None

    def _number_lanes(self, store: _Followed, snapshot: Snapshot) -> None:
        count = snapshot.lane_count
        if len(store.lanes) < count:
            first = store.lanes.start if store.lanes.stop == self._lanes else self._lanes
            self._lanes = first + (max(2 * count, _UNEVEN_LANES) if snapshot.strips else count)
            store.lanes = range(first, self._lanes)

    def _load(self, store: _Followed, commit: Commit, earlier: Snapshot | None) -> Snapshot:
        """Loads the commit's snapshot. It reads only the episodes that `earlier` does not have."""
        record, relabel = Record(commit, store.folder), self._relabel
        schema = earlier.schema if earlier else self._checked_schema(record, store.folder)
        snapshot = record.snapshot(schema, open_arrays(store.folder, commit))
        snapshot = rereading.without_remaps(
            with_strips(snapshot, earlier.strips if earlier else None)
        )
        if snapshot.probes and not (earlier and earlier.probes):
            check_unchanged(snapshot, record.schema(check=False))
        if earlier:
            starts = earlier.segment_starts
            starts = starts[np.searchsorted(starts, snapshot.oldest_step) :]
            snapshot = replace(snapshot, segment_starts=starts, memo=earlier.memo)
        kept = rereading.still_held(earlier, snapshot, has_own_goals(schema, relabel))
        snapshot = with_episodes(replace(snapshot, finished=kept))
        snapshot, store.counted = rereading.with_goal_counts(
            snapshot, relabel, earlier, store.counted
        )
        return snapshot

    def _checked_schema(self, record: Record, folder: Folder) -> Schema:
        """Returns a store's schema with our `derive`. Raises if it differs from other stores'."""
        strategy = record.settings()["strategy"]
        schema = rereading.reader_schema(record.schema(), strategy, self._relabel, self.derive)
        found = rereading.shared_format(schema) | {"autoreset": record.settings()["autoreset"]}
        if self._shared_format is None:
            check_relabeling(self._relabel, schema)
            self._shared_format = found
        if found != self._shared_format:
            raise ValueError(
                f"{folder.path} has another schema, packing, goal set or autoreset than the other "
                f"stores in {self.root.path}. They may differ in their lanes alone. Move it "
                "elsewhere."
            )
        return schema
