"""Reads a whole store, and says which files and episodes are damaged."""

from stitcher._src.base.storage import DamagedStore, Evicted
from stitcher._src.inspect.verify import Report, verify

__all__ = ["DamagedStore", "Evicted", "Report", "verify"]
