"""Reads a whole store, and says which files and episodes are damaged."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from stitcher import _record
from stitcher._cutting import Ints, Mask
from stitcher._table import COLUMNS, Spans
from stitcher._view import EPISODES, REMAPS, SEGMENTS, View, final_array, state_array, steps_array
from stitcher_storage import Array, DamagedStore, Directory, Evicted, Location, locate
from stitcher_storage.directory import METADATA, Url
from stitcher_storage.files import Fault, describe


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
        return not self.damaged_files


def verify(path: Location, *, progress: bool = True) -> Report:
    """Decodes every committed chunk of a store and checks its checksum. It changes nothing.

    A folder of stores gives one report for all of them.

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


def _verify_store(directory: Directory, progress: bool) -> Report:
    view = _record.load(directory)
    if view is None:
        return Report([], {})
    files = dict(_metadata_faults(directory, view))
    shards = [
        (name, array, block, column)
        for name, array in view.arrays.items()
        if array.stop > array.start
        for block in array.layout.blocks(array.start, array.stop)
        for column in range(array.layout.shards_across)
    ]
    table, (ids, spans) = view.arrays[EPISODES], _readable_episodes(view)
    damaged = set(np.setdiff1d(np.arange(table.start, table.stop), ids).tolist())
    for name, array, block, column in tqdm(shards, "Verifying", unit="file", disable=not progress):
        assert array.files
        if faults := list(array.files.faults(block, column, range(array.start, array.stop))):
            files[faults[0].path] = _summary(array, faults)
            for fault in faults:
                damaged.update(ids[_touched(view, spans, name, fault)].tolist())
    now = _record.load(directory, episodes=False) or view  # A writer may have evicted some since.
    return Report(sorted(i for i in damaged if i >= now.arrays[EPISODES].start), files)


def _metadata_faults(directory: Directory, view: View) -> Iterator[tuple[Path | Url, str]]:
    """We read by the commit record alone, but other Zarr readers depend on these files."""
    for name, array in view.arrays.items():
        path = directory.path / name / METADATA
        try:
            found = json.loads(directory.read(f"{name}/{METADATA}") or b"")
            rows = max(found["shape"][0], array.stop)  # It is written before the commit.
            intact = found == array.layout.metadata(rows, name.rpartition("/")[2])
        except (LookupError, RecursionError, TypeError, ValueError):
            intact = False
        if not intact:
            yield path, "no step is lost, and resuming the store writes this file again"


def _readable_episodes(view: View) -> tuple[Ints, Spans]:
    array = view.arrays[EPISODES]
    if view.table.count == array.stop - array.start:
        return np.arange(array.start, array.stop), view.table.spans
    ids, columns = [np.zeros(0, np.int64)], [np.zeros((COLUMNS, 0), np.int64)]
    step = array.layout.chunk_rows
    for first in range(array.start - array.start % step, array.stop, step):
        start, stop = max(first, array.start), min(first + step, array.stop)
        with contextlib.suppress(DamagedStore, Evicted):
            columns.append(np.array(_record.read_spans(view, start, stop)))
            ids.append(np.arange(start, stop))
    return np.concatenate(ids), Spans(*np.concatenate(columns, axis=1))


def _touched(view: View, spans: Spans, name: str, fault: Fault) -> Mask:
    """Which episodes have a row in the fault."""
    first, mine = np.maximum(spans.start, view.table.floor), np.ones(len(spans.lane), bool)
    if name in (EPISODES, SEGMENTS, *map(state_array, view.schema.state.leaves)):
        return ~mine
    if name == REMAPS:
        start, stop = spans.remap_stop - (spans.stop - first), spans.remap_stop
    elif name in map(final_array, view.schema.final_leaves):
        start, stop, mine = spans.final_stop - 1, spans.final_stop, spans.has_final == 1
    else:
        # With next-step resets, the row after the last holds the final observation.
        obs = [steps_array(leaf) for leaf in view.schema.fields["obs"].leaves]
        start = first
        stop = spans.stop + spans.has_final * (name in obs and not view.schema.has_final_obs)
        mine = (spans.lane >= fault.lanes.start) & (spans.lane < fault.lanes.stop)
    return mine & (start < fault.rows.stop) & (stop > fault.rows.start)


def _summary(array: Array, faults: list[Fault]) -> str:
    rows = range(faults[0].rows.start, faults[-1].rows.stop)
    lanes = range(min(f.lanes.start for f in faults), max(f.lanes.stop for f in faults))
    return f"{len(faults)} chunks cannot be read, within {describe(array.layout, rows, lanes)}"
