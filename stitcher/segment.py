"""Keeps the name `stitcher.segment.Segment`, which some pickled SB3 buffers refer to."""

from stitcher._src.base.segment import Segment as Segment
