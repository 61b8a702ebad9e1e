"""Runs of consecutive steps, for recurrent learners and world models."""

from stitcher._src.base.arrays import PyTree
from stitcher._src.base.window import MAX_LENGTH, Start, Window, WindowBatch

__all__ = ["MAX_LENGTH", "PyTree", "Start", "Window", "WindowBatch"]
