"""The type of a buffer's `in_jit`."""

from stitcher._src.api.in_jit import InJit

__all__ = ["InJit"]
