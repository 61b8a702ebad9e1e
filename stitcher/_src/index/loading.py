"""Opens a store's snapshot for a reader, and loads its list of episodes."""

import contextlib
from dataclasses import replace

import numpy as np

from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.names import EPISODES, SEGMENTS
from stitcher._src.index.record import Record
from stitcher._src.index.snapshot import Snapshot
from stitcher_storage import DamagedStore, Evicted, Folder, open_arrays


def open_snapshot(folder: Folder) -> Snapshot | None:
    """That of a store's last commit, with no episode loaded. `None` if it has no arrays yet."""
    record = Record.current(folder)
    if not record.commit.arrays:
        return None
    return record.snapshot(record.schema(), open_arrays(folder, record.commit))


def with_episodes(snapshot: Snapshot) -> Snapshot:
    """The snapshot with the episodes and the segments' starts that it lacks, read from disk."""
    array, finished = snapshot.arrays[EPISODES], snapshot.finished
    step = max(array.layout.shard_rows, 2**18)
    for start in range(finished.first_id + finished.count, array.stop, step):
        finished = finished.append(read_episodes(snapshot, start, min(start + step, array.stop)))
    return replace(with_segment_starts(snapshot), finished=finished)


def with_segment_starts(snapshot: Snapshot) -> Snapshot:
    times, known = snapshot.arrays.get(SEGMENTS), snapshot.segment_starts
    if times and (first := times.start + len(known)) < times.stop:
        starts = np.append(known, times.read_range(first, times.stop))
        snapshot = replace(snapshot, segment_starts=starts)
    return snapshot


def with_episodes_if_sound(snapshot: Snapshot) -> Snapshot:
    """`with_episodes`, or the snapshot as it is if the list is damaged or was partly evicted.

    The caller then reads episodes one by one, so that only those that are affected raise.
    """
    with contextlib.suppress(DamagedStore, Evicted):
        return with_episodes(snapshot)
    return snapshot


def read_episodes(snapshot: Snapshot, start: int, stop: int) -> EpisodeRanges:
    """The episodes with the ids `start:stop`, from the store."""
    episodes = EpisodeRanges(*snapshot.arrays[EPISODES].read_range(start, stop)[:, 0].T)
    in_lanes = (episodes.lane >= 0) & (episodes.lane < snapshot.schema.lanes)
    in_time = (episodes.start >= 0) & (episodes.stop <= snapshot.time)
    if not np.all(in_lanes & in_time & (episodes.start < episodes.stop)):
        raise DamagedStore(f"Some of the episodes {start} to {stop - 1} lie outside the steps.")
    return episodes
