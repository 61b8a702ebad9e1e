"""Hindsight relabeling, with states as goals."""

from stitcher._src.base.arrays import PyTree
from stitcher._src.relabel.hindsight import Hindsight
from stitcher._src.relabel.relabeler import MAX_K
from stitcher._src.relabel.scoring import GoalFunction
from stitcher._src.relabel.strategies import IndexFunction, Name, Strategy, geometric

__all__ = [
    "MAX_K",
    "GoalFunction",
    "Hindsight",
    "IndexFunction",
    "Name",
    "PyTree",
    "Strategy",
    "geometric",
]
