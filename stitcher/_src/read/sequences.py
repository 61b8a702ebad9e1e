"""Extends rows into *sequences* of consecutive steps, for n-step returns, windows and stacks.

A sequence of L rows has L + 1 positions, each for one state. An episode of n rows takes n + 1
positions, even if its last state is not known. So the position after a row is never another
episode's.
"""

from typing import NamedTuple

import numpy as np

from stitcher._src.base.arrays import Array, Ints, Mask
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.locations import Locations, locate
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.request import BatchSpec
from stitcher._src.read.selectors.selection import Selection

_NEWEST = 256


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
    has_frame: Array


def frame_count(length: int, stack: int) -> int:
    """The states that are read for a sequence: one for each position.

    With stacks, `stack - 1` earlier ones come before those, and a frame of zeros after them.
    """
    return length + 1 + (stack if stack > 1 else 0)


def check_resets_are_reached(snapshot: Snapshot) -> None:
    """Raises a `ValueError` if windows from segments' starts would miss the steps after resets.

    It looks at the newest segments and episodes, since it runs for every snapshot.
    """
    borders = np.append(snapshot.segment_starts[-_NEWEST:], snapshot.time)
    starts = np.append(snapshot.finished.episodes.start[-_NEWEST:], snapshot.lanes.start)
    if not np.isin(starts[(starts > borders[0]) & (starts < snapshot.time)], borders).all():
        raise ValueError(
            "Episodes begin in mid-segment, so their steps before the next segment would be in no "
            'Window(start="segment"). To draw every step, pass across=True, reset your recurrent '
            f"state where batch.first, and give a length over a segment's {np.diff(borders).max()} "
            "steps, since each reset takes a place. To leave those steps out, pass across=False."
        )


def plan_sequences(
    snapshot: Snapshot, rows: Selection, spec: BatchSpec, length: int, *, unfinished: bool
) -> SequencePlan:
    """The sequences of `length` rows that begin at these."""
    own, steps = rows.episode.take(np.s_[:, None]), np.arange(length + 1)
    episode, time = own, rows.time[:, None] + steps
    exists = np.ones_like(time, bool)
    if spec.window and spec.window.across:
        episode, time, exists = _along_lanes(snapshot, rows, length + 1, unfinished=unfinished)
    known = exists & (time <= episode.last_state)
    valid = (exists & (time < snapshot.finished.drawable_stop(episode)))[:, :-1]
    valid[:, 0] = True  # `passes` also draws rows that have no next state yet.
    of_rows = episode.take(np.s_[:, :length])
    flags = _step_flags(snapshot, of_rows, time[:, :-1], valid)
    row_locations = locate(snapshot, of_rows, time[:, :-1], valid)

    stacks, has_frame = _stack_frames(time - episode.start, known, spec)
    if before := spec.stack - 1:
        time = np.concatenate([time[:, :1] + np.arange(-before, 0), time, time[:, :1]], axis=1)
        if episode is not own:
            frames = np.arange(frame_count(length, spec.stack))
            episode = episode.take(np.s_[:, np.clip(frames - before, 0, length)])
    info = SequenceInfo(flags, known, np.ascontiguousarray(stacks))
    frame_locations = locate(snapshot, episode, time, has_frame)
    return SequencePlan(info, row_locations, frame_locations, has_frame)


def _step_flags(snapshot: Snapshot, episode: EpisodeRanges, time: Ints, valid: Mask) -> StepFlags:
    """What the rows at these times are. All flags are false for those that are not `valid`."""
    terminated, truncated = snapshot.endings(episode, time)
    return StepFlags(
        valid=valid,
        has_next=valid & (time < episode.last_state),
        terminated=valid & terminated,
        truncated=valid & truncated,
        first=valid & (time == episode.start),
        last=valid & (time + 1 == snapshot.finished.drawable_stop(episode)) & ~episode.running,
    )


def _stack_frames(step: Ints, known: Mask, spec: BatchSpec) -> tuple[Array, Mask]:
    """`SequenceInfo.stacks`, and which of the `frame_count` frames exist.

    Args:
        step: `[N, L + 1]`: each position's step within its episode.
        known: `[N, L + 1]`: whether it holds a state.
    """
    positions, before = known.shape[1], spec.stack - 1
    stacks = np.add.outer(range(positions), range(spec.stack), dtype=np.int32)[None]
    if not before:
        return np.broadcast_to(stacks, (*known.shape, 1)), known
    blank = frame_count(positions - 1, spec.stack) - 1
    first = stacks[..., -1:] - step[..., None].astype(np.int32)  # The episode's first frame.
    stacks = np.where(stacks >= first, stacks, blank if spec.pad == "zeros" else first)
    earlier = step[:, :1] >= np.arange(before, 0, -1)
    has_frame = np.concatenate([earlier, known, np.zeros_like(known[:, :1])], axis=1)
    return np.where(known[..., None], stacks, blank), has_frame


def _along_lanes(
    snapshot: Snapshot, rows: Selection, count: int, *, unfinished: bool
) -> tuple[EpisodeRanges, Ints, Mask]:
    """The episode and time of `count` positions from each row on, and whether they exist."""
    times, sequence = rows.time[:, None] + np.arange(count), np.arange(len(rows.time))[:, None]
    episode = snapshot.episode_at(times, rows.episode.lane[:, None])
    is_row = (times >= episode.start) & (times < episode.stop) & (unfinished | ~episode.running)
    # Each time offers two states: its row's and, after an episode's last row, the final one.
    offered = np.stack([is_row, is_row & (times + 1 == episode.stop)], -1).reshape(len(times), -1)
    taken = np.argsort(~offered, axis=1, kind="stable")[:, :count]
    source = sequence, taken // 2
    return episode.take(source), times[source] + taken % 2, offered[sequence, taken]
