"""Appends segments to a store, records the episodes that end, and evicts. It has no thread."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.index import patches, record, remaps
from stitcher._src.index.boundaries import (
    RUNNING,
    EndedEpisodes,
    LaneProgress,
    advance,
    advance_uneven,
    end_all,
)
from stitcher._src.index.checkpoint import make_token
from stitcher._src.index.episode_index import EpisodeIndex, EpisodeRanges
from stitcher._src.index.names import (
    EPISODES,
    REMAPS,
    SEGMENTS,
    is_saved,
)
from stitcher._src.index.schema import Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.relabel.relabeler import has_own_goals
from stitcher._src.write import uneven
from stitcher._src.write.arrival import HostSegment
from stitcher._src.write.final_check import FinalCheck
from stitcher._src.write.layouts import choose_layouts
from stitcher._src.write.probes import with_probes
from stitcher._src.write.settings import Settings
from stitcher_storage import Mark, Store, floor_pow2

MAX_TIME = 2**31 - 2  # Batches and remaps index time with `int32`.


class Stitcher:
    """All that a buffer holds. One thread calls its methods; any thread may read `snapshot`.

    What it holds after some segments does not depend on how they were grouped into calls, except
    that `max_bytes` is enforced once a call.

    Attributes:
        random: The random stream for sampling. Each commit records its position.
        snapshot: What is held now, or `None` before the first segment.
        dirty: Whether anything was stitched since the last commit.
        token: The checkpoint that it was resumed from, if any.
        complaints: A warning for each leaf, by its label, that has too many outliers.
    """

    def __init__(
        self,
        store: Store,
        settings: Settings,
        random: RandomStream,
        snapshot: Snapshot | None,
        token: Mapping[str, Any] | None = None,
    ) -> None:
        self.store, self.settings, self.random, self.snapshot = store, settings, random, snapshot
        self.dirty = False
        self.token = token
        self.complaints: Mapping[str, str] = {}
        self._finals = FinalCheck()
        if snapshot:
            self._finals.skip(snapshot)

    def append(
        self,
        segments: Sequence[HostSegment],
        *,
        has_final: bool = True,
        is_copy: bool = False,
        evicted: int = 0,
    ) -> None:
        """Stitches consecutive segments, all at once.

        Args:
            has_final: `False` for one whole episode that has no final observation.
            is_copy: Whether it is an episode of another store, which is taken as it is.
            evicted: How many of that episode's first rows the other store had evicted.

        Raises:
            ValueError: Final observations have proved to be resets. Earlier calls are committed.
        """
        self.store.start_writing()
        schema = segments[-1].schema
        is_uneven = [x.lanes is not None or x.endings.shape[1] != schema.lanes for x in segments]
        if any(is_uneven) and (first := is_uneven.index(True)):
            self.append(segments[:first])
            segments = segments[first:]
        snapshot = self.snapshot or self._create(schema, segments[0])
        if snapshot.strips or any(is_uneven):
            return self._append_uneven(replace(snapshot, schema=schema), segments)
        next_step = self.settings.autoreset == "next_step"
        endings = np.concatenate([segment.endings for segment in segments])
        lanes, ended = advance(snapshot.lanes, endings, next_step=next_step)
        if next_step and not has_final:  # No row will follow its ending.
            lanes, ended = end_all(lanes)
        if lanes.time > MAX_TIME:
            raise OverflowError(f"A store takes {MAX_TIME:,} steps a lane. Start a new one.")
        rows = _rows_of(segments)
        if schema.state.leaves:
            starts = np.cumsum([snapshot.time, *(len(s.endings) for s in segments[:-1])])
            rows[SEGMENTS] = [starts]
            snapshot = replace(
                snapshot, segment_starts=np.concatenate([snapshot.segment_starts, starts])
            )
        if schema.varying:
            snapshot = self._with_outliers(snapshot, segments, rows)
        if schema.derived:
            snapshot = with_probes(snapshot, segments, self.settings.capacity)
        if evicted:
            lost = {**snapshot.lost_heads, self.store.arrays[EPISODES].stop: evicted}
            snapshot = replace(snapshot, lost_heads=lost)
        snapshot = replace(snapshot, schema=schema, lanes=lanes)
        return self._stitch(snapshot, rows, ended, has_final=has_final, is_copy=is_copy)

    def _append_uneven(self, snapshot: Snapshot, segments: Sequence[HostSegment]) -> None:
        """Appends the segments row by row, in parts that end wherever the capacity evicts."""
        schema, next_step = snapshot.schema, self.settings.autoreset == "next_step"
        lane = np.concatenate([np.tile(x.lane_ids, len(x.endings)) for x in segments])
        endings = np.concatenate([segment.endings.ravel() for segment in segments])
        if snapshot.time + len(lane) > MAX_TIME:
            raise OverflowError(f"A store takes {MAX_TIME:,} steps with lanes=. Start a new one.")
        if not snapshot.strips:
            snapshot = uneven.begin(snapshot, self.store, self.settings)
        snapshot, rows = uneven.with_lanes(snapshot, int(lane.max()) + 1), _rows_of(segments)
        if schema.varying:
            snapshot = self._with_outliers(snapshot, segments, rows)
        if schema.derived:
            snapshot = with_probes(snapshot, segments, self.settings.capacity)
        steps, finals = {}, {}
        for leaf in schema.leaves:
            pieces = rows.pop(leaf.steps_array)
            steps[leaf.name] = np.concatenate([x.reshape(-1, *x.shape[2:]) for x in pieces])
        for leaf in schema.final_leaves:
            finals[leaf.final_array] = np.concatenate(rows.pop(leaf.final_array))
        ended_before = np.append(0, np.cumsum(endings != RUNNING))
        oldest = self.settings.oldest_kept(snapshot, snapshot.time + np.arange(len(lane)))
        cuts = np.flatnonzero(np.diff(np.maximum(oldest, snapshot.oldest_step))) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(lane)]):
            part, ends = slice(start, stop), slice(ended_before[start], ended_before[stop])
            lanes, ended = advance_uneven(
                snapshot.lanes, lane[part], endings[part], next_step=next_step
            )
            strips, new = uneven.place(snapshot, lane[part], {k: x[part] for k, x in steps.items()})
            new |= rows | {name: [x[ends]] for name, x in finals.items()}
            self._stitch(replace(snapshot, lanes=lanes, strips=strips), new, ended)
            assert self.snapshot
            snapshot, rows = self.snapshot, {}  # What was left in `rows` are pages of outliers.

    def _stitch(
        self,
        snapshot: Snapshot,
        rows: dict[str, list[HostArray]],
        ended: EndedEpisodes,
        *,
        has_final: bool = True,
        is_copy: bool = False,
    ) -> None:
        """Writes, checks and publishes `rows`. The snapshot's lanes already include them."""
        next_step = self.settings.autoreset == "next_step"
        has_final &= next_step or snapshot.schema.has_final_obs
        before = self.store.arrays
        snapshot = self._write(snapshot, rows, ended, has_final=has_final)
        if is_copy:
            self._finals.skip(snapshot)
        elif self.settings.check_final_obs:
            try:
                self._finals.check(snapshot, self.store.arrays, next_step=next_step)
            except ValueError:
                self.store.arrays = before
                if self.snapshot:
                    self.commit()
                raise
        self._publish(snapshot, self.settings.max_bytes)

    def truncate(self, ids: Ints | None = None, *, evict: bool = True) -> None:
        """Finishes the running episodes of these lanes, or all. Their remaps may cause eviction."""
        if snapshot := self.snapshot:
            lanes, ended = end_all(snapshot.lanes, ids)
            snapshot = self._write(replace(snapshot, lanes=lanes), {}, ended, has_final=False)
            self._finals.skip(snapshot)
            self._publish(snapshot, self.settings.max_bytes if evict else None)

    def evict(self, max_bytes: int | None) -> None:
        """Evicts what exceeds the capacity or `max_bytes`."""
        if self.snapshot:
            self._publish(self.snapshot, max_bytes)

    def commit(self) -> None:
        """Commits all that is held, unless writing has not started. See `Store.commit`."""
        if self.store.is_writing:
            self._commit(None)
        self.dirty = False

    def checkpoint(self, readers: Mapping[str, Any]) -> dict[str, Any]:
        """Commits, and returns the token that resumes from here. It includes `readers`."""
        mark, snapshot = self._commit(self.settings.checkpoints_to_keep), self.snapshot
        oldest = snapshot.oldest_step if snapshot else 0
        return make_token(mark, oldest, self._progress(snapshot), readers)

    def _commit(self, keep: int | None) -> Mark:
        self.snapshot = self.snapshot and uneven.save_tails(self.snapshot, self.store)
        mark = self.store.commit(self._attributes(self.snapshot), keep=keep)
        self.snapshot = self.snapshot and replace(self.snapshot, arrays=self.store.arrays)
        self.dirty = False
        return mark

    def _progress(self, snapshot: Snapshot | None) -> dict[str, Any]:
        return record.progress(self.random, snapshot, self.settings.max_bytes)

    def _attributes(self, snapshot: Snapshot | None) -> dict[str, Any]:
        return record.attributes(self.settings.to_json(), self._progress(snapshot), snapshot)

    def _create(self, schema: Schema, first: HostSegment) -> Snapshot:
        snapshot = Snapshot(
            schema,
            arrays={},
            finished=EpisodeIndex(has_own_goals=has_own_goals(schema, self.settings.relabel)),
            lanes=LaneProgress.fresh(schema.lanes),
            remap_dtype=self.settings.remap_dtype,
            writer=self.store.writer,
            chunking=self.settings.chunking,
            strategy=self.settings.to_json()["strategy"],
        )
        steps = first.steps
        if (width := first.endings.shape[1]) != schema.lanes:  # Another segment set the schema.
            steps = [x[:, np.arange(schema.lanes) % width] for x in steps]
        layouts = choose_layouts(schema, self.settings, steps)
        self.store.create(layouts, self._attributes(snapshot))
        return snapshot

    def _with_outliers(
        self, snapshot: Snapshot, segments: Sequence[HostSegment], rows: dict[str, list[HostArray]]
    ) -> Snapshot:
        """Tallies the new segments' outliers, and adds their overflow pages to `rows`."""
        time, timed = snapshot.time - 1, []
        for segment in segments:
            time += segment.endings.size if snapshot.strips else len(segment.endings)
            timed.append((time, segment.outliers))
            for name, found in segment.outliers.items():
                if name == found.leaf.steps_array and (text := found.complaint()):
                    self.complaints = {found.leaf.label: text, **self.complaints}
        tallies = patches.take_in(timed, snapshot.tallies, rows, self.store.arrays)
        return replace(snapshot, tallies=tallies)

    def _write(
        self,
        snapshot: Snapshot,
        rows: dict[str, list[HostArray]],
        ended: EndedEpisodes,
        *,
        has_final: bool,
    ) -> Snapshot:
        """Stores rows, the episodes that they finish, and the remaps of those episodes."""
        if not len(ended.lane):
            self.store.append(rows)
            return snapshot
        first_row = np.maximum(ended.start, snapshot.oldest(ended.lane))
        if not snapshot.strips:  # As if the capacity had evicted after every step.
            first_row = np.maximum(first_row, self.settings.oldest_kept(snapshot, ended.stop))
        episodes = self._ranges(snapshot.schema, ended, first_row, has_final)
        self.store.append(rows | {EPISODES: [np.array(episodes).T.copy()]})

        counts, relabel = snapshot.goal_counts, self.settings.relabel
        if relabel and REMAPS in self.store.arrays:
            stored = replace(snapshot, arrays=self.store.arrays)
            for drawn in relabel.draw_remaps(stored, episodes, first_row, self.random.seed):
                self.store.append({REMAPS: [remaps.to_stored(drawn.records)]})
                counts = drawn.goal_counts
        return replace(
            snapshot,
            finished=snapshot.finished.append(episodes),
            evicted_early=snapshot.evicted_early + int((first_row - ended.start).sum()),
            goal_counts=counts,
        )

    def _ranges(
        self, schema: Schema, ended: EndedEpisodes, first_row: Ints, has_final: bool
    ) -> EpisodeRanges:
        """The index's rows for episodes whose final observations and remaps are stored next."""
        arrays, zeros = self.store.arrays, np.zeros_like(ended.lane)
        final_stop = remap_stop = zeros
        if schema.has_final_obs:
            finals = arrays[schema.final_leaves[0].final_array]
            final_stop = finals.stop + np.cumsum(zeros + has_final)
        if REMAPS in arrays:
            remap_stop = arrays[REMAPS].stop + np.cumsum(ended.stop - first_row)
        flags = zeros + ended.terminated, zeros + has_final
        return EpisodeRanges(ended.lane, ended.start, ended.stop, *flags, final_stop, remap_stop)

    def _publish(self, snapshot: Snapshot, max_bytes: int | None) -> None:
        """Evicts what there is no room for, and publishes the new snapshot to readers."""
        snapshot = self._evict(snapshot, int(self.settings.oldest_kept(snapshot, snapshot.time)))
        while max_bytes and self._nbytes(snapshot) > max_bytes and (oldest := _next_cut(snapshot)):
            snapshot = self._evict(snapshot, oldest)
        starts = snapshot.segment_starts
        self.snapshot = replace(
            snapshot,
            arrays=self.store.arrays,
            segment_starts=starts[np.searchsorted(starts, snapshot.oldest_step) :],
        )
        self.dirty = True
        if self.store.evicted.to_delete:
            self.commit()  # A commit deletes the evicted files.

    def _nbytes(self, snapshot: Snapshot) -> int:
        sizes = {name: x.nbytes for name, x in self.store.arrays.items() if not is_saved(name)}
        if (strips := snapshot.strips) and strips.tails:  # Count the current tails, not the saved.
            sizes |= {x.tails_array: strips.tails[x.name].nbytes for x in snapshot.schema.leaves}
        return sum(sizes.values()) + (0 if self.store.folder else snapshot.finished.memory.nbytes)

    def _evict(self, snapshot: Snapshot, oldest: int) -> Snapshot:
        """Evicts the steps before `oldest`, and returns the snapshot without them."""
        schema, index, strips = snapshot.schema, snapshot.finished, snapshot.strips
        oldest, times = max(oldest, index.oldest_step), index.oldest_times
        if strips and oldest > index.oldest_step:
            times = replace(snapshot, arrays=self.store.arrays).times_at(oldest)
        gone = index.ended_by(times or oldest)
        if oldest == index.oldest_step and not gone:
            return snapshot
        starts = {leaf.steps_array: oldest for leaf in schema.leaves}
        if times:
            strips, starts = uneven.evict(snapshot, oldest, times)
        for name in (leaf.patches_array for leaf in schema.varying if leaf.patched):
            starts[name] = patches.first_page_from(self.store.arrays[name], oldest)
        if state := schema.state.leaves:
            kept = int((snapshot.segment_starts >= oldest).sum())
            start = self.store.arrays[SEGMENTS].stop - kept
            starts |= dict.fromkeys([SEGMENTS, *[x.recurrent_array for x in state]], start)
        if gone:
            starts[EPISODES] = index.first_id + gone
            starts[REMAPS] = int(index.episodes.remap_stop[gone - 1])
            for leaf in schema.final_leaves:
                starts[leaf.final_array] = int(index.episodes.final_stop[gone - 1])
        self.store.evict(starts)
        return replace(snapshot, finished=index.evict(oldest, times), strips=strips)


def _rows_of(segments: Sequence[HostSegment]) -> dict[str, list[HostArray]]:
    """For each array that segments fill, a piece from each."""
    schema, rows = segments[-1].schema, {}
    for i, leaf in enumerate(schema.leaves):
        rows[leaf.steps_array] = [segment.steps[i] for segment in segments]
    for i, leaf in enumerate(schema.final_leaves):
        rows[leaf.final_array] = [segment.finals[i] for segment in segments]
    for i, leaf in enumerate(schema.state.leaves):
        rows[leaf.recurrent_array] = [segment.state[i] for segment in segments]
    return rows


def _next_cut(snapshot: Snapshot) -> int | None:
    """Returns the oldest step after evicting 1/16 more, or `None` if two steps a lane are left."""
    if snapshot.steps <= 2 * snapshot.used_lanes:
        return None
    oldest = snapshot.oldest_step
    rows_a_tick = snapshot.rows_before(oldest + 1) - snapshot.rows_before(oldest)
    block = floor_pow2(snapshot.steps // rows_a_tick // 16)
    return (oldest // block + 1) * block
