"""What `stitcher.advise` gives."""

from stitcher._src.inspect.advice import Advice, Estimate, Trial

__all__ = ["Advice", "Estimate", "Trial"]
