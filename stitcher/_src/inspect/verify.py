"""Reads a whole store, and says which files and episodes are damaged."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from stitcher._src.base.arrays import Ints, Mask
from stitcher._src.index.episode_index import COLUMNS, EpisodeRanges
from stitcher._src.index.loading import (
    open_commit,
    open_snapshot,
    read_episodes,
    with_episodes_if_sound,
)
from stitcher._src.index.locations import locate as locate_states
from stitcher._src.index.locations import read_leaf
from stitcher._src.index.names import (
    EPISODES,
    REMAPS,
    STRIPS,
    is_saved,
)
from stitcher._src.index.remaps import remap_row
from stitcher._src.index.schema import Leaf
from stitcher._src.index.snapshot import Snapshot
from stitcher_storage import (
    Array,
    Commit,
    DamagedStore,
    Evicted,
    Folder,
    Location,
    Url,
    locate,
)
from stitcher_storage.files import Fault, describe
from stitcher_storage.folder import METADATA


@dataclass(frozen=True)
class Report:
    """What `verify` found.

    Attributes:
        damaged_episodes: The ids of the finished episodes that cannot be read whole. Under a
            root, each is a string such as "actor-2/17".
        damaged_files: For each damaged file, a description of what is lost.
    """

    damaged_episodes: list[Any]
    damaged_files: dict[Path | Url, str]

    @property
    def ok(self) -> bool:
        """Whether nothing is damaged."""
        return not self.damaged_files


def verify(path: Location, *, progress: bool = True) -> Report:
    """Decodes and checks every chunk of a store and of its kept checkpoints. It changes nothing.

    Args:
        path: A store, or a folder of stores, which gives one report for all of them.
        progress: Whether to show a bar.

    Raises:
        FileNotFoundError: There is no store at `path`.
        DamagedStore: Both copies of the commit record are damaged, so nothing can be checked.
    """
    root = locate(path)
    if not root.is_root():
        return _verify_store(root, progress)
    reports = {store.name: _verify_store(store, progress) for store in root.stores()}
    return Report(
        [f"{name}/{id}" for name, report in reports.items() for id in report.damaged_episodes],
        {file: loss for report in reports.values() for file, loss in report.damaged_files.items()},
    )


def _verify_store(folder: Folder, progress: bool) -> Report:
    record, opened = open_commit(folder)
    if opened is None:
        return Report([], {})
    snapshot = with_episodes_if_sound(opened)
    files = dict(_metadata_faults(folder, snapshot))
    shards = [(name, *x) for name in snapshot.arrays for x in _shards(record.commit, name)]
    table, (ids, episodes) = snapshot.arrays[EPISODES], _readable_episodes(snapshot)
    damaged = set(np.setdiff1d(np.arange(table.start, table.stop), ids).tolist())
    faulty = set()
    for name, shard, rows in tqdm(shards, "Verifying", unit="file", disable=not progress):
        array = snapshot.arrays[name]
        assert array.files
        if faults := array.files.faults(shard, rows):
            files[faults[0].path] = _summary(name, array, faults)
            faulty.add(name)
            for fault in faults:
                damaged.update(ids[_touched(snapshot, episodes, name, fault)].tolist())
    for leaf in snapshot.schema.leaves:
        if faulty & {leaf.patches_array, leaf.strips_array, leaf.tails_array, STRIPS}:
            damaged.update(ids[_unreadable(snapshot, episodes, leaf)].tolist())
    damaged -= set(ids[snapshot.finished.first_held(episodes) >= episodes.stop].tolist())
    now = open_snapshot(folder) or snapshot  # A writer may have evicted some since.
    return Report(sorted(i for i in damaged if i >= now.episode_ids.start), files)


def _shards(commit: Commit, name: str) -> Iterator[tuple[int, range]]:
    """Each shard of an array, with the rows that the commit and its checkpoints need of it."""
    layout, start, stop, _ = commit.arrays[name]
    needed: dict[int, range] = {}
    for rows in filter(None, [*commit.kept_rows(name), range(start, stop)]):
        for block in layout.blocks(rows.start, rows.stop):
            older = needed.get(block, rows)
            needed[block] = range(min(older.start, rows.start), max(older.stop, rows.stop))
    for block, rows in needed.items():
        for column in range(layout.shards_across):
            yield block * layout.shards_across + column, rows


def _metadata_faults(folder: Folder, snapshot: Snapshot) -> Iterator[tuple[Path | Url, str]]:
    """Yields damaged metadata files. We need only one intact copy of the commit record.

    The arrays' metadata matters only to other Zarr readers.
    """
    harmless = "no step is lost, and resuming the store writes this file again"
    for key in folder.damaged_commit_files():
        yield folder.path / key, harmless
    for name, array in snapshot.arrays.items():
        path = folder.path / name / METADATA
        try:
            found = json.loads(folder.read(f"{name}/{METADATA}") or b"")
            rows = max(found["shape"][0], array.stop)  # It is written before the commit.
            intact = found == array.layout.metadata(rows, name.rpartition("/")[2])
        except (LookupError, RecursionError, TypeError, ValueError):
            intact = False
        if not intact:
            yield path, harmless


def _readable_episodes(snapshot: Snapshot) -> tuple[Ints, EpisodeRanges]:
    array = snapshot.arrays[EPISODES]
    if snapshot.finished.count == array.stop - array.start:
        return np.arange(array.start, array.stop), snapshot.finished.episodes
    ids, columns = [np.zeros(0, np.int64)], [np.zeros((COLUMNS, 0), np.int64)]
    step = array.layout.chunk_rows
    for first in range(array.start - array.start % step, array.stop, step):
        start, stop = max(first, array.start), min(first + step, array.stop)
        with contextlib.suppress(DamagedStore, Evicted):
            columns.append(np.array(read_episodes(snapshot, start, stop)))
            ids.append(np.arange(start, stop))
    return np.concatenate(ids), EpisodeRanges(*np.concatenate(columns, axis=1))


def _touched(snapshot: Snapshot, episodes: EpisodeRanges, name: str, fault: Fault) -> Mask:
    """Returns a mask of the episodes that have a row in the damaged range."""
    first, mine = snapshot.finished.first_held(episodes), np.ones(len(episodes.lane), bool)
    if name == REMAPS:
        start, stop = remap_row(episodes, first), episodes.remap_stop
    elif name in [x.final_array for x in snapshot.schema.final_leaves]:
        start, stop, mine = episodes.final_stop - 1, episodes.final_stop, episodes.has_final == 1
    elif name not in [x.steps_array for x in snapshot.schema.leaves]:
        return ~mine
    else:
        # With next-step resets, the row after the last holds the final observation.
        obs = [leaf.steps_array for leaf in snapshot.schema.obs.leaves]
        start = first
        stop = episodes.stop + episodes.has_final * (
            name in obs and not snapshot.schema.has_final_obs
        )
        mine = (episodes.lane >= fault.lanes.start) & (episodes.lane < fault.lanes.stop)
    return mine & (start < fault.rows.stop) & (stop > fault.rows.start)


def _unreadable(snapshot: Snapshot, episodes: EpisodeRanges, leaf: Leaf) -> Mask:
    """Returns a mask of the episodes whose `leaf` is unreadable, found by reading each of them."""
    lost = np.zeros(len(episodes.lane), bool)
    first = snapshot.finished.first_held(episodes)
    stop = episodes.last_state + 1 if leaf in snapshot.schema.obs.leaves else episodes.stop
    for i in np.flatnonzero(first < episodes.stop).tolist():
        time = np.arange(first[i], max(stop[i], episodes.stop[i]))
        try:
            at = locate_states(snapshot, episodes.take(np.full_like(time, i)), time)
            read_leaf(snapshot, leaf, at)
        except DamagedStore:
            lost[i] = True
        except Evicted:
            continue
    return lost


def _summary(name: str, array: Array, faults: list[Fault]) -> str:
    rows = range(faults[0].rows.start, faults[-1].rows.stop)
    lanes = range(min(f.lanes.start for f in faults), max(f.lanes.stop for f in faults))
    loss = f"{len(faults)} chunks cannot be read, within {describe(array.layout, rows, lanes)}"
    only_checkpoints = is_saved(name) or rows.stop <= array.start
    return f"{loss}, which only a checkpoint needs" if only_checkpoints else loss
