"""Reads the goal masks of episodes, as runs of states in which no goal changes."""

from collections.abc import Iterator

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints, Mask
from stitcher._src.base.ranges import expand, slices
from stitcher._src.device.values import read_any_leaf
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.locations import locate
from stitcher._src.index.schema import Leaf
from stitcher._src.index.snapshot import Snapshot

_CELLS = 2**23  # The most states times goals to process at once, unless one episode has more.


class MaskRuns:
    """The masks of some episodes, each from its time in `first` on.

    Masks such as achievements seldom change, so there are far fewer runs than states.

    Attributes:
        episode: `[run]`: the position of a run's episode among those given.
        true: `[run, G]`: the goals that hold in a run.
        ahead: `[run, G]`: the goals that are false in a run, and true later in its episode.
        reached: `[episode, G]`: the goals that turn true in an episode.
    """

    def __init__(
        self, snapshot: Snapshot, mask: Leaf, episodes: EpisodeRanges, first: Ints
    ) -> None:
        # The states of all the episodes are laid end to end.
        episode, time = expand(first, episodes.last_state + 1)
        stored = read_any_leaf(snapshot, mask, locate(snapshot, episodes.take(episode), time))
        self._run_of_state, self._first_states = runs_of(stored, episode)
        self.episode: Ints = episode[self._first_states]
        self.true: Mask = mask.to_numpy(stored[self._first_states]).astype(bool)
        first_runs = np.flatnonzero(np.diff(self.episode, prepend=-1))
        self._time_to_state = self._first_states[first_runs] - first
        number = np.arange(1, len(self.true) + 1, dtype=np.int32)[:, None]
        last_true = np.maximum.reduceat(self.true * number, first_runs)
        self.ahead: Mask = ~self.true & (last_true[self.episode] > number)
        self.reached: Mask = np.logical_or.reduceat(self.ahead, first_runs)

    def run_at(self, episode: Ints, time: Ints) -> Ints:
        """The run that each state is in."""
        return np.take(self._run_of_state, self._time_to_state[episode] + time)

    def steps_until(self, goal: Ints, episode: Ints, time: Ints) -> Ints:
        """The steps from each state until a goal first holds. It must be ahead there."""
        runs = len(self.true)
        # Each goal's true runs, in order. The first after the state's own is where it turns true.
        true_runs = np.append(np.flatnonzero(self.true.T), 0)
        after = np.searchsorted(true_runs[:-1], goal * runs + self.run_at(episode, time))
        reached: Ints = self._first_states[true_runs[after] % runs] - self._time_to_state[episode]
        return reached - time


def runs_of(rows: HostArray, group: Ints) -> tuple[Ints, Ints]:
    """Finds runs of equal rows within each group. Returns each row's run, and each run's start."""
    begins = np.diff(group, prepend=-1) != 0
    begins[1:] |= (rows[1:] != rows[:-1]).any(axis=1)
    return np.cumsum(begins) - 1, np.flatnonzero(begins)


def states_at_once(mask: Leaf) -> int:
    """Returns how many states' masks to process at once, to bound the memory."""
    return max(_CELLS // max(mask.shape[0], 32), 1)


def read_runs(
    snapshot: Snapshot, mask: Leaf, episodes: EpisodeRanges, first: Ints, k: int
) -> Iterator[tuple[slice, MaskRuns]]:
    """Yields the runs of a few episodes at a time, to bound the memory of `k` goals a row."""
    for part in slices((episodes.stop + 1 - first) * max(mask.shape[0], 8 * k), _CELLS):
        yield part, MaskRuns(snapshot, mask, episodes.take(part), first[part])
