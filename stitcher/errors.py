"""The errors that callers may want to catch by type."""

from stitcher._src.base.errors import NotReady, PackingError, SampleTimeout

__all__ = ["NotReady", "PackingError", "SampleTimeout"]
