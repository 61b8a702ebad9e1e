"""Everything a buffer holds at one moment, as a value that never changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from stitcher._cutting import Ints, Lanes
from stitcher._schema import Leaf, Schema
from stitcher._table import NO_REMAPS, Spans, Table
from stitcher_storage import Array

EPISODES, REMAPS, SEGMENTS = "episodes", "remaps", "segments"


def steps_array(leaf: Leaf) -> str:
    return f"steps/{leaf.name}"


def final_array(leaf: Leaf) -> str:
    return f"final/{leaf.name}"


def state_array(leaf: Leaf) -> str:
    return f"state/{leaf.name}"


@dataclass(frozen=True)
class View:
    """The writer publishes a new view after each pass. Readers take one, and need no lock.

    Attributes:
        table: The finished episodes.
        evicted_early: The rows of finished episodes that were evicted before they ended.
        segments: The time of each segment that is held with a state. They are the last rows of
            the `state` arrays.
        goal_counts: For a `GoalSet`: how many episodes have reached each goal.
        writer: The name of the store's last writer. Under one name, no episode id is reused.
    """

    schema: Schema
    arrays: Mapping[str, Array]
    table: Table
    lanes: Lanes
    evicted_early: int = 0
    segments: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    goal_counts: Ints | None = None
    writer: str = ""

    @property
    def steps(self) -> int:
        """The rows held, over all lanes."""
        return (self.lanes.time - self.table.floor) * self.schema.lanes

    @cached_property
    def running(self) -> Table:
        """The unfinished episodes, as if they had just been truncated."""
        time = self.lanes.time
        lane = np.flatnonzero(self.lanes.start < time)
        no = np.zeros_like(lane)
        spans = Spans(lane, self.lanes.start[lane], no + time, no, no, no, no + NO_REMAPS)
        return Table.empty(floor=self.table.floor).append(spans)

    @cached_property
    def evicted_unfinished(self) -> int:
        """All rows that were evicted while their episode was still running."""
        return self.evicted_early + int(np.maximum(self.table.floor - self.lanes.start, 0).sum())

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """For what readers work out from this view."""
        return {}

    def drawable(self, *, unfinished: bool) -> int:
        return self.table.rows + (self.running.rows if unfinished else 0)
