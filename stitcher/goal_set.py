"""Relabeling for goals that are ids, of which many can hold in one state."""

from stitcher._src.base.arrays import PyTree
from stitcher._src.relabel.goal_set import GoalSet
from stitcher._src.relabel.relabeler import MAX_K

__all__ = ["MAX_K", "GoalSet", "PyTree"]
