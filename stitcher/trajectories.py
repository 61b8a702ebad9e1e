"""Relabeling as a pure function, for trajectories that are already in hand."""

from stitcher._src.base.arrays import PyTree
from stitcher._src.base.segment import Batch, Segment
from stitcher._src.relabel.goal_set import GoalSet
from stitcher._src.relabel.hindsight import Hindsight
from stitcher._src.relabel.trajectories import relabel

__all__ = ["Batch", "GoalSet", "Hindsight", "PyTree", "Segment", "relabel"]
