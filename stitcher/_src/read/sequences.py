"""Extends rows into *sequences* of consecutive steps, for n-step returns, windows and stacks.

A sequence of L rows has L + 1 positions, each for one state. An episode of n rows takes n + 1
positions, even if its last state is not known. So the position after a row is never another
episode's.
"""

from typing import NamedTuple, Self

import numpy as np

from stitcher._src.base.arrays import Array, Ints, Mask
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.locations import Locations, locate
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.request import BatchSpec
from stitcher._src.read.selectors.selector import Selection


class StepFlags(NamedTuple):
    """`[..., L]`: what each row of a sequence is, under its own goal. See `WindowBatch`."""

    valid: Array
    has_next: Array
    terminated: Array
    truncated: Array
    first: Array
    last: Array


class SequenceInfo(NamedTuple):
    """What is known of some sequences before any value is read.

    Attributes:
        known: `[..., L + 1]`: whether a position holds a state.
        stacks: `[..., L + 1, stack]`: the frames that make up each position's observation.
    """

    flags: StepFlags
    known: Array
    stacks: Array

    @classmethod
    def zeros(cls, shape: tuple[int, ...], length: int, stack: int) -> Self:
        flags = StepFlags._make(np.zeros((*shape, length), bool) for _ in StepFlags._fields)
        known = np.zeros((*shape, length + 1), bool)
        return cls(flags, known, np.zeros((*known.shape, stack), np.int32))


class SequencePlan(NamedTuple):
    """Where to read N sequences.

    Attributes:
        rows: `N * L` rows.
        frames: `N * frame_count` states.
        has_frame: `[N, frame_count]`: which of those exist.
    """

    info: SequenceInfo
    rows: Locations
    frames: Locations
    has_frame: Mask


def frame_count(length: int, stack: int) -> int:
    """The states that are read for a sequence: one for each position.

    With stacks, `stack - 1` earlier ones come before those, and a frame of zeros after them.
    """
    return length + 1 + (stack if stack > 1 else 0)


def plan_sequences(
    snapshot: Snapshot, rows: Selection, spec: BatchSpec, length: int, *, unfinished: bool
) -> SequencePlan:
    """The sequences of `length` rows that begin at these."""
    own = rows.episode.take(np.s_[:, None])
    episode, time = own, rows.time[:, None] + np.arange(length + 1)
    exists = np.ones_like(time, bool)
    if spec.window and spec.window.across:
        episode, time, exists = _across(snapshot, time, own.lane, unfinished or own.running)
    known = exists & (time <= episode.last_state)
    of_rows = episode.take(np.s_[:, :length])
    flags = _flags(snapshot, of_rows, time[:, :-1], exists[:, :-1])
    row_locations = locate(snapshot, of_rows, time[:, :-1], np.asarray(flags.valid))

    stacks = np.arange(length + 1)[:, None] + np.arange(spec.stack)
    stacks, has_frame = np.broadcast_to(stacks, (len(time), *stacks.shape)), known
    if before := spec.stack - 1:
        blank = frame_count(length, spec.stack) - 1
        first = (stacks[..., -1] - (time - episode.start))[..., None]  # The episode's first frame.
        stacks = np.where(stacks >= first, stacks, blank if spec.pad == "zeros" else first)
        stacks = np.where(known[..., None], stacks, blank)
        earlier = time[:, :1] + np.arange(-before, 0)
        time = np.concatenate([earlier, time, time[:, :1]], axis=1)
        has_frame = np.concatenate([earlier >= own.start, known, np.zeros_like(known[:, :1])], 1)
        if episode is not own:
            episode = episode.take(np.s_[:, np.clip(np.arange(blank + 1) - before, 0, length)])
    info = SequenceInfo(flags, known, np.ascontiguousarray(stacks, np.int32))
    return SequencePlan(info, row_locations, locate(snapshot, episode, time, has_frame), has_frame)


def _flags(snapshot: Snapshot, episode: EpisodeRanges, time: Ints, exists: Mask) -> StepFlags:
    stop = snapshot.finished.drawable_stop(episode)
    valid = exists & (time < stop)
    valid[:, 0] = True  # `passes` also draws rows that have no next state yet.
    terminated, truncated = snapshot.endings(episode, time)
    return StepFlags(
        valid=valid,
        has_next=valid & (time < episode.last_state),
        terminated=valid & terminated,
        truncated=valid & truncated,
        first=valid & (time == episode.start),
        last=valid & (time + 1 == stop) & ~episode.running,
    )


def _across(
    snapshot: Snapshot, time: Ints, lane: Ints, running: bool | Mask
) -> tuple[EpisodeRanges, Ints, Mask]:
    """The episode and time of each position, and whether it exists, for windows through resets."""
    episode = snapshot.episode_at(time, lane)
    is_row = (time >= episode.start) & (time < episode.stop) & (running | ~episode.running)
    # Each time offers two states: its row's and, after an episode's last row, the final one.
    offered = np.stack([is_row, is_row & (time + 1 == episode.stop)], axis=-1)
    offered = offered.reshape(len(time), -1)
    taken = np.argsort(~offered, axis=1, kind="stable")[:, : time.shape[1]]
    sequence = np.arange(len(time))[:, None]
    source = sequence, taken // 2
    return episode.take(source), time[source] + taken % 2, offered[sequence, taken]
