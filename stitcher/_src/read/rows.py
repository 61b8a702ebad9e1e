"""`Rows`: the one record of drawn rows, on the host, in a pool, or on their way to a batch."""

from typing import NamedTuple

from stitcher._src.base.arrays import Array, PyTree
from stitcher._src.read.sequences import SequenceInfo
from stitcher._src.relabel.transitions import Origin, RowFlags


class Rows(NamedTuple):
    """Every array starts with the batch's shape. For sequences, time comes next.

    Each of the user's fields is a list with an array for each stored leaf, still packed, until
    `assemble.to_trees` builds its tree.

    Attributes:
        info: `RowFlags` for single transitions, and `SequenceInfo` for sequences.
        obs: s_t or, for sequences, all their frames.
        has_frame: For sequences, which of those frames exist.
        next_obs: For single transitions, s_{t+1}.
        goal_state: The relabeler's `goal_field` in the states that become goals.
        goal_ids: The new goals, if those are ids.
        state: The recurrent state, for windows that start at a segment.
    """

    origin: Origin
    info: RowFlags | SequenceInfo
    obs: PyTree
    action: PyTree
    reward: PyTree
    goal: PyTree
    extras: PyTree
    has_frame: Array | None = None
    next_obs: PyTree = None
    goal_state: PyTree = None
    goal_ids: Array | None = None
    state: PyTree = None

    def with_weight(self, weight: Array | None) -> "Rows":
        return self._replace(origin=self.origin._replace(weight=weight))
