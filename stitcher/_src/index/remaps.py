"""*Remaps*: the `k` goals that are stored for each row of a finished episode, as indices.

A remap is a record of little-endian `int32` columns, which the store holds as bytes.
"""

from collections.abc import Iterable

import numpy as np

from stitcher._src.base.arrays import DType, Floats, HostArray, Ints, Mask
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.names import REMAPS
from stitcher._src.index.snapshot import Snapshot


def remap_dtype(columns: Iterable[str]) -> DType:
    return np.dtype([(name, "<i4") for name in columns])


# `offset` is the steps from the row to the state that is its goal.
STATE_REMAP = remap_dtype(["offset"])
# `offset` is the steps to the first state that holds the goal `id`, or 0 if none does.
ID_REMAP = remap_dtype(["offset", "id"])


def remap_row(episode: EpisodeRanges, time: Ints) -> Ints:
    """Where the remaps of finished episodes' rows at these times are stored."""
    return episode.remap_stop - (episode.stop - time)


def to_stored(remaps: HostArray) -> HostArray:
    """Records `[rows, k]` as bytes `[rows, k, itemsize]`."""
    return remaps[..., None].view(np.uint8)


def read_remaps(snapshot: Snapshot, rows: Ints, wanted: Mask | None = None) -> HostArray:
    """The records `[rows, k]` in these rows of the array, with zeros where not `wanted`."""
    data = snapshot.arrays[REMAPS].read(rows, where=wanted)
    return _from_stored(snapshot, data)


def pick_remap(
    snapshot: Snapshot, episode: EpisodeRanges, time: Ints, wanted: Mask, uniform: Floats
) -> tuple[Mask, HostArray]:
    """Which of the wanted rows have remaps, and one of each row's `k`. The others get zeros."""
    stored = wanted & ~episode.running
    data = snapshot.arrays[REMAPS].read(remap_row(episode, time), where=stored)
    picked = data[np.arange(len(time)), (uniform * data.shape[1]).astype(np.int64)]
    return stored, _from_stored(snapshot, picked)


def _from_stored(snapshot: Snapshot, data: HostArray) -> HostArray:
    assert snapshot.remap_dtype is not None
    return np.ascontiguousarray(data).view(snapshot.remap_dtype)[..., 0]
