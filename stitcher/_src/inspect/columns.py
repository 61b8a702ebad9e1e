"""The table of episodes as people read it: one array for each column."""

import numpy as np
from tqdm import tqdm

from stitcher._src.base.arrays import Floats, HostArray
from stitcher._src.index.episode_index import EpisodeIndex
from stitcher._src.index.names import steps_array
from stitcher._src.index.snapshot import Snapshot

_BLOCK_REWARDS = 2**20  # The most that are read at once, unless one step has more lanes.


def columns(ids: range, index: EpisodeIndex) -> dict[str, HostArray]:
    """All but the returns, in new arrays."""
    episodes = index.episodes
    start = np.maximum(episodes.start, index.oldest_step)
    return {
        "id": np.arange(ids.start, ids.stop),
        "lane": episodes.lane.copy(),
        "start": start,
        "length": episodes.stop - start,
        "evicted": start - episodes.start,
        "terminated": episodes.terminated != 0,
        "truncated": episodes.terminated == 0,
    }


def returns(snapshot: Snapshot, *, progress: bool) -> Floats:
    """The sum of each episode's rewards that are held. It reads no other leaf.

    Each is summed alone: differences of a running total would spread one NaN over a whole lane.
    """
    (leaf,), episodes = snapshot.schema.reward.leaves, snapshot.finished.episodes
    array, totals = snapshot.arrays[steps_array(leaf)], np.zeros(len(episodes.lane))
    if not len(totals):
        return totals
    step, stop = max(_BLOCK_REWARDS // snapshot.schema.lanes, 1), int(episodes.stop[-1])
    blocks = range(max(int(episodes.start.min()), snapshot.oldest_step), stop, step)
    for low in tqdm(blocks, "Summing rewards", delay=1, leave=False, disable=not progress):
        high = min(low + step, stop)
        rewards = array.read_range(low, high).view(leaf.host_dtype).real.astype(np.float64)
        ended = int(np.searchsorted(episodes.stop, low, side="right"))
        at = ended + np.flatnonzero(episodes.start[ended:] < high)
        edges = np.clip([episodes.start[at], episodes.stop[at]], low, high) - low
        edges += episodes.lane[at] * (high - low)  # Into the lanes, laid end to end.
        order = np.argsort(edges[0])
        with np.errstate(invalid="ignore", over="ignore"):
            sums = np.add.reduceat(np.append(rewards.T, 0), edges.T[order].ravel())
            totals[at[order]] += sums[::2]
    return totals
