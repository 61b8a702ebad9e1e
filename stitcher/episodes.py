"""The types of a folder of stores, and of an episode's leaves."""

from stitcher._src.inspect.collection import Collection
from stitcher._src.inspect.lazy import LazyArray

__all__ = ["Collection", "LazyArray"]
