"""Where an episode's rows and states are stored, and how to read them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints, Mask
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.names import SEGMENTS, STRIPS
from stitcher._src.index.patches import with_overflow
from stitcher._src.index.schema import Leaf
from stitcher._src.index.snapshot import Snapshot
from stitcher_storage import Cells, DamagedStore, read_all

# Rows stored apart from the rest of a result: the result's index, their places in it, and the rows.
_Other: TypeAlias = tuple[int, Ints, Cells | HostArray]


class Locations(NamedTuple):
    """Where each value is stored: in the array of steps, or in that of final observations.

    Missing ones read as zeros.

    Attributes:
        in_steps: Whether it is in the array of steps, at `[time, lane]`.
        final_row: Its row among the final observations, or -1.
    """

    time: Ints
    lane: Ints
    in_steps: Mask
    final_row: Ints

    @property
    def present(self) -> Mask:
        return self.in_steps | (self.final_row >= 0)


def in_steps(time: Ints, lane: Ints) -> Locations:
    """The locations of some rows of the array of steps."""
    return Locations(time, lane, np.ones(len(time), bool), np.full(len(time), -1))


def locate(
    snapshot: Snapshot, episode: EpisodeRanges, time: Ints, wanted: Mask | None = None
) -> Locations:
    """The locations of episodes' states at these times, flattened. The arguments broadcast.

    Args:
        wanted: Which of them to read. By default, all.
    """
    wanted = np.ones_like(time, bool) if wanted is None else wanted
    # With next-step resets, the final observation is simply the row after the last.
    final = wanted & (time == episode.stop) & snapshot.schema.has_final_obs
    columns = time, episode.lane, wanted ^ final, np.where(final, episode.final_stop - 1, -1)
    if time.ndim == 1:
        return Locations(*columns)
    return Locations(*map(np.ravel, np.broadcast_arrays(*columns)))


def read_leaf(snapshot: Snapshot, leaf: Leaf, at: Locations) -> HostArray:
    """One leaf's values at these locations, still packed. `Patched` rows may come out wider."""
    return read_leaves(snapshot, [(leaf, at)])[0]


def read_leaves(snapshot: Snapshot, wanted: Sequence[tuple[Leaf, Locations]]) -> list[HostArray]:
    """`read_leaf` for each, all at once."""
    arrays, others = snapshot.arrays, list[_Other]()
    if snapshot.strips:
        cells = _in_strips(snapshot, wanted, others)
    else:
        cells = [Cells(arrays[leaf.steps_array], *at[:3]) for leaf, at in wanted]
    for i, (leaf, at) in enumerate(wanted):
        if len(places := (at.final_row >= 0).nonzero()[0]):
            others.append((i, places, Cells(arrays[leaf.final_array], at.final_row[places])))
    values = read_all(cells + [rows for _, _, rows in others if isinstance(rows, Cells)])
    read = iter(values[len(wanted) :])
    for i, places, rows in others:
        values[i][places] = next(read) if isinstance(rows, Cells) else rows
    return [
        with_overflow(leaf, rows, arrays[leaf.patches_array]) if leaf.patched else rows
        for (leaf, _), rows in zip(wanted, values, strict=False)
    ]


def _in_strips(
    snapshot: Snapshot, wanted: Sequence[tuple[Leaf, Locations]], others: list[_Other]
) -> list[Cells]:
    """Returns each leaf's cells in its strips. Rows in even steps or tails go into `others`."""
    arrays, strips, cells = snapshot.arrays, snapshot.strips, list[Cells]()
    assert strips
    if strips.first + strips.count != arrays[STRIPS].stop:
        raise DamagedStore(f"{STRIPS} cannot be read, and without it no row can be found.")
    found: dict[int, tuple[Ints, Mask, Ints, Ints]] = {}  # Most leaves share their locations.
    for i, (leaf, at) in enumerate(wanted):
        if id(at) not in found:
            row = np.zeros(len(at.time), np.int64)
            row[at.in_steps] = strips.positions(at.time[at.in_steps], at.lane[at.in_steps])
            is_even = at.in_steps & (row < strips.even_rows)
            in_tails = at.in_steps & (row >= strips.tails_position)
            places = np.flatnonzero(is_even), np.flatnonzero(in_tails)
            found[id(at)] = row, at.in_steps & ~is_even & ~in_tails, *places
        row, in_strip, even, tail = found[id(at)]
        cells.append(Cells(arrays[leaf.strips_array], row - strips.even_rows, None, in_strip))
        if len(even):
            others.append((i, even, Cells(arrays[leaf.steps_array], at.time[even], at.lane[even])))
        if len(tail):
            array, rows = arrays[leaf.tails_array], row[tail] - strips.tails_position
            tails = (
                strips.tails[leaf.name][rows] if strips.tails else Cells(array, array.start + rows)
            )
            others.append((i, tail, tails))
    return cells


def read_recurrent_state(snapshot: Snapshot, time: Ints, lane: Ints) -> list[HostArray]:
    """Reads the recurrent states stored before these rows, each of which begins a segment."""
    first = snapshot.arrays[SEGMENTS].stop - len(snapshot.segment_starts)
    segment = first + np.searchsorted(snapshot.segment_starts, time)
    arrays = (snapshot.arrays[leaf.recurrent_array] for leaf in snapshot.schema.state.leaves)
    return [array.read(segment, lane) for array in arrays]
