"""What goes into a buffer, and what comes out."""

from stitcher._src.base.arrays import PyTree
from stitcher._src.base.segment import Batch, Segment

__all__ = ["Batch", "PyTree", "Segment"]
