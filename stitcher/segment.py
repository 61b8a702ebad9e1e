"""SB3's buffers that release 63d269e saved in mid-episode name `stitcher.segment.Segment`."""

from stitcher._src.base.segment import Segment as Segment
