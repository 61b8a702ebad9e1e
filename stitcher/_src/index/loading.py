"""Opens a store's snapshot for a reader, and loads its list of episodes."""

import contextlib
from dataclasses import replace

import numpy as np

from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.names import EPISODES, SEGMENTS, STRIPS
from stitcher._src.index.record import Record
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.index.strips import Strips
from stitcher_storage import DamagedStore, Evicted, Folder, open_arrays


def open_snapshot(folder: Folder) -> Snapshot | None:
    """Returns the last commit's snapshot, with no episode loaded, or `None` if it has no arrays."""
    return open_commit(folder)[1]


def open_commit(folder: Folder) -> tuple[Record, Snapshot | None]:
    """`open_snapshot`, with the record that it is from."""
    while (record := Record.current(folder)).commit.arrays:
        snapshot = record.snapshot(record.schema(), open_arrays(folder, record.commit))
        with contextlib.suppress(Evicted):  # The writer evicted meanwhile: try its newer commit.
            return record, _with_strips_if_sound(snapshot)
    return record, None


def with_strips(snapshot: Snapshot, earlier: Strips | None = None) -> Snapshot:
    """Returns the snapshot with the strip table and tails that reading uneven lanes needs.

    The tails are copied into memory, since the writer's next commit replaces them.

    Args:
        earlier: The strips of an earlier commit, whose table need not be read again.
    """
    return _with_table(_with_tails(snapshot), earlier)


def _with_strips_if_sound(snapshot: Snapshot) -> Snapshot:
    """Like `with_strips`, but skips damaged parts. Reading a row that needs one then raises."""
    for load in (_with_tails, _with_table):
        with contextlib.suppress(DamagedStore):
            snapshot = load(snapshot)
    return snapshot


def _with_tails(snapshot: Snapshot) -> Snapshot:
    if not snapshot.strips:
        return snapshot
    arrays = {leaf.name: snapshot.arrays[leaf.tails_array] for leaf in snapshot.schema.leaves}
    tails = {name: x.read_range(x.start, x.stop)[:, 0] for name, x in arrays.items()}
    return replace(snapshot, strips=replace(snapshot.strips, tails=tails))


def _with_table(snapshot: Snapshot, earlier: Strips | None = None) -> Snapshot:
    if not (strips := snapshot.strips):
        return snapshot
    if earlier:
        known = earlier.from_strip(strips.first)
        strips = replace(strips, count=known.count, memory=known.memory, memo=known.memo)
    array = snapshot.arrays[STRIPS]
    lane, stop = table = array.read_range(strips.first + strips.count, array.stop)[:, 0].T
    in_lanes = np.all((lane >= 0) & (lane < snapshot.lane_count))
    if not (in_lanes and np.all((stop >= strips.steps) & (stop <= strips.tail_start[lane]))):
        raise DamagedStore(f"Some of {STRIPS} lie outside the steps.")
    return replace(snapshot, strips=strips.append(table))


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
    in_lanes = (episodes.lane >= 0) & (episodes.lane < snapshot.lane_count)
    in_time = (episodes.start >= 0) & (episodes.stop <= snapshot.now(episodes.lane * in_lanes))
    if not np.all(in_lanes & in_time & (episodes.start < episodes.stop)):
        raise DamagedStore(f"Some of the episodes {start} to {stop - 1} lie outside the steps.")
    return episodes
