"""Finds the episode of a batch's row from its `index`."""

import jax
import numpy as np
from numpy.typing import ArrayLike

from stitcher._src.base.tensors import without_tensors
from stitcher._src.inspect.episode import Episode, make_episode
from stitcher._src.read.mixing import LANES_A_SOURCE
from stitcher._src.read.source import Source
from stitcher_storage import Evicted


def find_episode(source: Source, index: ArrayLike) -> tuple[Episode, int]:
    """Returns the episode of the state at `index`, and its position among the rows still held."""
    row = np.asarray(jax.device_get(without_tensors(index)))
    if row.shape != (3,) or row.dtype.kind not in "iu":
        raise ValueError(
            f"index is {row.dtype} of shape {row.shape}; expected one row of a batch's index, such "
            "as batch.index[0]."
        )
    time, lane, step = row.tolist()
    place, lane = divmod(lane, LANES_A_SOURCE) if source.shares else (0, lane)
    if place not in source.members:
        raise LookupError(f"This mixture draws nothing from a source {place}.")
    provider = source.members[place].provider
    start, name = time - step, f"Step {time} of lane {lane}"
    missing = LookupError(f"{name} is in no episode here. Ask the source that gave the batch.")
    for store in provider.stores():
        snapshot, own_lane = store.snapshot, lane - store.first_lane
        if not 0 <= own_lane < snapshot.lane_count:
            continue
        oldest = int(np.max(snapshot.oldest(np.array([own_lane]))))
        first, finished = max(start, oldest), snapshot.finished
        position = int(finished.following(np.array([first]), np.array([own_lane]))[0])
        if 0 <= time < oldest:
            missing = Evicted(f"{name} has been evicted since the batch was drawn.")
        elif position >= 0 and finished.episodes.start[position] == start:
            id = provider.episode_id(store, position)
            episode = make_episode(snapshot, id, finished.episodes, position)
            if 0 <= time - first <= episode.length:
                return episode, time - first
        elif snapshot.lanes.start[own_lane] == start:
            missing = LookupError(
                f"{name} is in an episode that is still running. Ask again later."
            )
    raise missing
