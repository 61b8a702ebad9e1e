"""The errors that callers may want to catch by type."""

from stitcher._src.base.errors import DeriveError, NotReady, PackingError, SampleTimeout

__all__ = ["DeriveError", "NotReady", "PackingError", "SampleTimeout"]
