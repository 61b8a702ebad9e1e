"""The types that `stitcher.advise` returns."""

from stitcher._src.inspect.advice import Advice, Estimate, Trial

__all__ = ["Advice", "Estimate", "Trial"]
