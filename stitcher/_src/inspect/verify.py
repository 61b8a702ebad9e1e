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
from stitcher._src.index.loading import open_snapshot, read_episodes, with_episodes_if_sound
from stitcher._src.index.names import (
    EPISODES,
    REMAPS,
    SEGMENTS,
    final_array,
    recurrent_array,
    steps_array,
)
from stitcher._src.index.remaps import remap_row
from stitcher._src.index.snapshot import Snapshot
from stitcher_storage import Array, DamagedStore, Evicted, Folder, Location, Url, locate
from stitcher_storage.files import Fault, describe
from stitcher_storage.folder import METADATA


@dataclass(frozen=True)
class Report:
    """What `verify` found.

    Attributes:
        damaged_episodes: The ids of the finished episodes that cannot be read whole. Under a
            root, each is a string such as "actor-2/17".
        damaged_files: For each file at fault, what is lost with it.
    """

    damaged_episodes: list[Any]
    damaged_files: dict[Path | Url, str]

    @property
    def ok(self) -> bool:
        """Whether nothing is damaged."""
        return not self.damaged_files


def verify(path: Location, *, progress: bool = True) -> Report:
    """Decodes every committed chunk of a store and checks its checksum. It changes nothing.

    Args:
        path: A store, or a folder of stores, which gives one report for all of them.
        progress: Whether to show a bar.

    Raises:
        FileNotFoundError: There is no store at `path`.
        DamagedStore: The commit record is damaged, so that nothing else can be judged.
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
    if (snapshot := open_snapshot(folder)) is None:
        return Report([], {})
    snapshot = with_episodes_if_sound(snapshot)
    files = dict(_metadata_faults(folder, snapshot))
    shards = [
        (name, array, block, column)
        for name, array in snapshot.arrays.items()
        if array.stop > array.start
        for block in array.layout.blocks(array.start, array.stop)
        for column in range(array.layout.shards_across)
    ]
    table, (ids, episodes) = snapshot.arrays[EPISODES], _readable_episodes(snapshot)
    damaged = set(np.setdiff1d(np.arange(table.start, table.stop), ids).tolist())
    for name, array, block, column in tqdm(shards, "Verifying", unit="file", disable=not progress):
        assert array.files
        if faults := list(array.files.faults(block, column, range(array.start, array.stop))):
            files[faults[0].path] = _summary(array, faults)
            for fault in faults:
                damaged.update(ids[_touched(snapshot, episodes, name, fault)].tolist())
    now = open_snapshot(folder) or snapshot  # A writer may have evicted some since.
    return Report(sorted(i for i in damaged if i >= now.episode_ids.start), files)


def _metadata_faults(folder: Folder, snapshot: Snapshot) -> Iterator[tuple[Path | Url, str]]:
    """We read by the commit record alone, but other Zarr readers depend on these files."""
    for name, array in snapshot.arrays.items():
        path = folder.path / name / METADATA
        try:
            found = json.loads(folder.read(f"{name}/{METADATA}") or b"")
            rows = max(found["shape"][0], array.stop)  # It is written before the commit.
            intact = found == array.layout.metadata(rows, name.rpartition("/")[2])
        except (LookupError, RecursionError, TypeError, ValueError):
            intact = False
        if not intact:
            yield path, "no step is lost, and resuming the store writes this file again"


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
    """Which episodes have a row in the fault."""
    first = np.maximum(episodes.start, snapshot.oldest_step)
    mine = np.ones(len(episodes.lane), bool)
    if name in (EPISODES, SEGMENTS, *map(recurrent_array, snapshot.schema.state.leaves)):
        return ~mine
    if name == REMAPS:
        start, stop = remap_row(episodes, first), episodes.remap_stop
    elif name in map(final_array, snapshot.schema.final_leaves):
        start, stop, mine = episodes.final_stop - 1, episodes.final_stop, episodes.has_final == 1
    else:
        # With next-step resets, the row after the last holds the final observation.
        obs = [steps_array(leaf) for leaf in snapshot.schema.obs.leaves]
        start = first
        stop = episodes.stop + episodes.has_final * (
            name in obs and not snapshot.schema.has_final_obs
        )
        mine = (episodes.lane >= fault.lanes.start) & (episodes.lane < fault.lanes.stop)
    return mine & (start < fault.rows.stop) & (stop > fault.rows.start)


def _summary(array: Array, faults: list[Fault]) -> str:
    rows = range(faults[0].rows.start, faults[-1].rows.stop)
    lanes = range(min(f.lanes.start for f in faults), max(f.lanes.stop for f in faults))
    return f"{len(faults)} chunks cannot be read, within {describe(array.layout, rows, lanes)}"
