"""`Rows`: the one record of drawn rows, on the host, in a pool, or on their way to a batch."""

from typing import NamedTuple

from stitcher._src.base.arrays import Array, PyTree
from stitcher._src.read.sequences import SequenceInfo
from stitcher._src.relabel.transitions import RowFlags


class GoalRows(NamedTuple):
    """One goal for each row. The values read from its state are in `Rows.values`.

    Attributes:
        goal_index: The index of the goal's state.
        ids: The new goals, if those are ids.
        has_frame: `[..., stack]`: if goals are stacked, which of their frames exist.
    """

    relabeled: Array
    goal_index: Array
    ids: Array | None = None
    has_frame: Array | None = None


class Rows(NamedTuple):
    """Drawn rows. Every array starts with the batch's shape. For sequences, time comes next.

    Attributes:
        info: `RowFlags` for single transitions, and `SequenceInfo` for sequences.
        values: For each of `Contents.fields`, a list with an array for each stored leaf, still
            packed, or `None` where it is not read. `assemble.to_trees` makes trees of them. For
            sequences, `"obs"` has all their frames.
        goals: One entry for each of `Contents.goals`.
        has_frame: For sequences, which of their frames exist.
        valid: For rows read by index, whether each exists. Rows that do not may hold anything.
    """

    index: Array  # type: ignore[assignment]  # It hides `tuple.index`.
    info: RowFlags | SequenceInfo
    values: dict[str, PyTree]
    goals: tuple[GoalRows, ...] = ()
    has_frame: Array | None = None
    weight: Array | None = None
    valid: Array | None = None
