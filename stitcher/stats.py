"""How much a buffer holds."""

from stitcher._released.stats import measure, summarize_view
from stitcher._src.inspect.stats import Stats

__all__ = ["Stats", "measure", "summarize_view"]
