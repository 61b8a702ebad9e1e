"""Follows stores that other processes may be writing to."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stitcher import _record
from stitcher._goal_sets import count_goals
from stitcher._read.feed import Feed, Source
from stitcher._schema import Schema
from stitcher._settings import Settings
from stitcher._view import EPISODES, REMAPS, View
from stitcher._write.admit import check_goals
from stitcher.goal_set import GoalSet
from stitcher_storage import Commit, Directory, Evicted, Mark, open_arrays

_POLL_SECONDS = 0.05
_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")
_COUNTED_EPISODES = 1024  # The rarity of goals is judged on so many, spread over a store.


@dataclass
class _Followed:
    """One store.

    Attributes:
        name: See `Source`.
        lanes: The numbers that batches give its lanes.
        counted: The episodes that had ended when its goals were last counted.
    """

    directory: Directory
    mark: Mark | None = None
    view: View | None = None
    name: object = None
    lanes: range = range(0)
    counted: int = 0


class Folders(Feed):
    """A store, or the stores under a root, as of their last commits when they were last looked at.

    A store keeps its lanes' numbers when others appear beside it. No call ever gives an older view
    than an earlier call did.
    """

    def __init__(self, root: Directory, settings: Settings, every: float | None) -> None:
        super().__init__()
        self._root, self._settings, self._every = root, settings, every
        self._followed: dict[object, _Followed] = {}
        self._lanes = 0
        self._kind: object = None
        self._lock = threading.Lock()
        self._refreshed: float | None = None
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        """A copy reads the stores when it is first used: an error in `pickle` would hang a pool."""
        with self._lock:
            followed = {path: replace(store, view=None) for path, store in self._followed.items()}
            unread = {"_followed": followed, "_sources": (), "_refreshed": None, "_lock": None}
            return vars(self) | unread

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def sources(self) -> Sequence[Source]:
        if self._refreshed is None:
            self.refresh()
        return self._sources

    def refresh(self) -> None:
        """Moves to each store's last commit."""
        with self._lock:
            known, directories = self._followed, self._root.stores()
            if not directories and any(map(self._root.exists, _ZARR_METADATA)):
                raise FileNotFoundError(
                    f"{self._root.path} is not an episode store, but other Zarr data, such as an "
                    "export. Give the `path` of an EpisodeBuffer, or a folder of them."
                )
            self._followed = {d.path: known.get(d.path) or _Followed(d) for d in directories}
            for store in self._followed.values():
                self._follow(store)
            self._sources = [
                Source(store.view, store.name, store.lanes.start)
                for store in self._followed.values()
                if store.view
            ]
            self._refreshed = time.monotonic()

    def check(self) -> None:
        last, every = self._refreshed, self._every
        if last is None or (every is not None and time.monotonic() - last >= every):
            self.refresh()

    def wait_for(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        start = time.monotonic()
        while not condition():
            if timeout is not None and time.monotonic() - start > timeout:
                raise TimeoutError(f"Waited {timeout} s for {what} in {self._root.path}.")
            time.sleep(_POLL_SECONDS)
            self.refresh()

    @contextlib.contextmanager
    def overtaken(self) -> Iterator[dict[object, int]]:
        """Has the draw leave out the rows that a fast writer will evict next."""
        before = {source.name: source.view.table.floor for source in self._sources}
        self.refresh()
        floors = {}
        for view, name, _ in self._sources:
            floor = view.table.floor
            if pace := floor - before.get(name, floor):
                floors[name] = floor + min(2 * pace, (view.lanes.time - floor) // 2)
        yield floors

    def why_empty(self) -> str:
        if self._followed:
            return super().why_empty()
        return (
            f"No step has been stored in {self._root.path}: it is not an episode store, and holds "
            "none. Give the `path` of an EpisodeBuffer or a folder of them, or start its actors."
        )

    def _follow(self, store: _Followed) -> None:
        while (commit := store.directory.commit()) and commit.arrays:
            if store.view and commit.mark == store.mark:
                return
            continues = store.mark and commit.descends_from(store.mark)
            try:
                view = self._load(store, commit, store.view if continues else None)
            except Evicted:
                continue  # Its writer was faster, so there is a newer commit.
            if len(store.lanes) != view.schema.lanes:
                store.lanes = range(self._lanes, self._lanes + view.schema.lanes)
                self._lanes = store.lanes.stop
            store.name = store.name if continues else uuid.uuid4()
            store.mark, store.view = commit.mark, view
            return

    def _load(self, store: _Followed, commit: Commit, earlier: View | None) -> View:
        """The commit's view. It reads only the episodes that an earlier one does not have."""
        directory, relabel = store.directory, self._settings.relabel
        schema = earlier.schema if earlier else _record.read_schema(commit, directory)
        self._check_kind(schema, commit, directory)
        arrays = open_arrays(directory, commit)
        arrays.pop(REMAPS, None)  # They were drawn for another `relabel`.
        dead_ends = _record.draws_dead_ends(schema, self._settings)
        view = _record.read_view(commit, directory, schema, arrays, dead_ends=dead_ends)
        if earlier and earlier.arrays[EPISODES].stop > arrays[EPISODES].start:
            table, floor = earlier.table, view.table.floor
            view = replace(view, table=table if table.floor == floor else table.evict(floor))
        view = _record.with_episodes(view)
        if not (isinstance(relabel, GoalSet) and relabel.rarity):
            return replace(view, goal_counts=None)
        if earlier and 4 * (arrays[EPISODES].stop - store.counted) <= view.table.count:
            return replace(view, goal_counts=earlier.goal_counts)
        spans = view.table.spans.take(np.s_[:: view.table.count // _COUNTED_EPISODES + 1])
        view = replace(view, goal_counts=count_goals(view, relabel, spans))
        store.counted = arrays[EPISODES].stop
        return view

    def _check_kind(self, schema: Schema, commit: Commit, directory: Directory) -> None:
        autoreset = commit.attributes["settings"]["autoreset"]
        kind = schema.to_json() | {"lanes": None, "autoreset": autoreset}
        if self._kind is None:
            check_goals(schema, self._settings)
            self._kind, self._settings.autoreset = kind, autoreset
        if kind != self._kind:
            raise ValueError(
                f"{directory.path} has another schema, packing or autoreset than the other stores "
                f"in {self._root.path}. They may differ in their lanes alone. Move it elsewhere."
            )
