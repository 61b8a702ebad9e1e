"""Detects a stream whose final observations are really the next episodes' first observations.

One episode that ends elsewhere than the next begins proves a stream correct. So a correct stream is
read only once or twice, and chance matches in a small world never add up to an error.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.locations import Locations, in_steps, locate, read_leaves
from stitcher._src.index.snapshot import Snapshot
from stitcher_storage import Array

_MATCHES = 16  # This many matches with no mismatch are not chance.
_MOST_ENDINGS = 256  # Give up after this many inconclusive endings, as with constant observations.
_AT_ONCE = 64  # The endings that are read together, and the rows that are read before a match.


@dataclass
class _Evidence:
    """What one kind of ending has shown."""

    matches: int = 0
    endings: int = 0
    is_right: bool = False


class FinalCheck:
    """Checks terminations and truncations apart, since some wrappers get only truncations wrong."""

    def __init__(self) -> None:
        self._next_id, self._truncated, self._terminated = 0, _Evidence(), _Evidence()
        self._waiting = np.zeros(0, np.int64)  # Episodes of uneven lanes that await their reset.

    def skip(self, snapshot: Snapshot) -> None:
        """Skips the endings so far, since the rows that follow them are not their resets."""
        self._next_id = snapshot.finished.first_id + snapshot.finished.count
        self._waiting = self._waiting[:0]

    def check(self, snapshot: Snapshot, arrays: Mapping[str, Array], *, next_step: bool) -> None:
        """Checks new endings whose reset has come. Raises `ValueError` if `final_obs` is wrong."""
        schema = snapshot.schema
        if self._truncated.is_right or not (schema.has_final_obs or schema.whole_episodes):
            return
        new = self._take_new(snapshot, next_step)
        for evidence, terminated in ((self._truncated, 0), (self._terminated, 1)):
            if not (evidence.is_right or self._truncated.is_right):
                chosen = np.flatnonzero((new.terminated == terminated) & (new.has_final > 0))
                for start in range(0, len(chosen), _AT_ONCE):
                    episodes = new.take(chosen[start : start + _AT_ONCE])
                    _weigh(evidence, replace(snapshot, arrays=arrays), episodes, next_step)
                    if evidence.is_right:
                        break
        for evidence in () if self._truncated.is_right else (self._truncated, self._terminated):
            if not evidence.is_right and evidence.matches >= _MATCHES:
                raise ValueError(
                    f"In every one of {evidence.endings} episodes, final_obs is the first "
                    "observation of the next episode, so rows would lead into a reset. Most likely "
                    "the environment resets inside step, or overwrites its array. The buffer has "
                    "stopped, and holds what came before the segments that showed it. Give the "
                    "observation from before the reset, or no final_obs. If episodes really end "
                    "where the next begins, pass EpisodeBuffer(check_final_obs=False), or "
                    "--continuing to stitcher import."
                )

    def _take_new(self, snapshot: Snapshot, next_step: bool) -> EpisodeRanges:
        """The episodes whose reset has come since the last call."""
        finished = snapshot.finished
        first = max(self._next_id - finished.first_id, 0)
        if not snapshot.strips:
            stop = max(finished.ended_by(snapshot.time - next_step - 1), first)
            self._next_id = finished.first_id + stop
            return finished.episodes.take(slice(first, stop))
        at = self._waiting[self._waiting >= finished.first_id] - finished.first_id
        new = finished.episodes.take(at := np.append(at, np.arange(first, finished.count)))
        has_come = new.stop + next_step < snapshot.now(new.lane)
        self._next_id = finished.first_id + finished.count
        self._waiting = finished.first_id + at[~has_come]
        return new.take(has_come & (new.stop > snapshot.oldest(new.lane)))


def _weigh(
    evidence: _Evidence, snapshot: Snapshot, episodes: EpisodeRanges, next_step: bool
) -> None:
    final = _hashes(snapshot, locate(snapshot, episodes, episodes.stop))
    if final != _hashes(snapshot, in_steps(episodes.stop + next_step, episodes.lane)):
        evidence.is_right = True
        return
    for lane, start, stop, state in zip(*episodes[:3], final, strict=True):
        if evidence.matches >= _MATCHES:
            break
        time = np.arange(max(start, stop - _AT_ONCE, int(snapshot.oldest(lane))), stop)
        states = _hashes(snapshot, in_steps(time, np.full_like(time, lane)))
        # An agent that stands still, or walks in a circle, does end where it began.
        if states and states[-1] != state and (states[-1], state) not in pairwise(states):
            evidence.matches += 1
    evidence.endings += len(final)
    evidence.is_right = evidence.endings >= _MOST_ENDINGS and evidence.matches < _MATCHES


def _hashes(snapshot: Snapshot, at: Locations) -> list[int]:
    """Hashes each observation, ignoring the zeros that pad rows with outliers."""
    leaves = read_leaves(snapshot, [(leaf, at) for leaf in snapshot.schema.obs.leaves])
    return [hash(tuple(x[i].tobytes().rstrip(b"\0") for x in leaves)) for i in range(len(at.time))]
