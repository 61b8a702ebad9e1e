"""Where an episode's rows and states are stored, and how to read them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints, Mask
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.names import SEGMENTS
from stitcher._src.index.patches import with_overflow
from stitcher._src.index.schema import Leaf
from stitcher._src.index.snapshot import Snapshot
from stitcher_storage import Cells, read_all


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
    arrays, ends = snapshot.arrays, {}
    cells = [Cells(arrays[leaf.steps_array], *at[:3]) for leaf, at in wanted]
    for i, (leaf, at) in enumerate(wanted):
        if len(places := (at.final_row >= 0).nonzero()[0]):
            ends[i] = places
            cells.append(Cells(arrays[leaf.final_array], at.final_row[places]))
    values = read_all(cells)
    for (i, places), finals in zip(ends.items(), values[len(wanted) :], strict=True):
        values[i][places] = finals
    return [
        with_overflow(leaf, rows, arrays[leaf.patches_array]) if leaf.patched else rows
        for (leaf, _), rows in zip(wanted, values, strict=False)
    ]


def read_recurrent_state(snapshot: Snapshot, time: Ints, lane: Ints) -> list[HostArray]:
    """The states that were stored before these rows, each of which begins a segment."""
    first = snapshot.arrays[SEGMENTS].stop - len(snapshot.segment_starts)
    segment = first + np.searchsorted(snapshot.segment_starts, time)
    arrays = (snapshot.arrays[leaf.recurrent_array] for leaf in snapshot.schema.state.leaves)
    return [array.read(segment, lane) for array in arrays]
