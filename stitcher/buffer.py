"""The replay buffer."""

from stitcher._released.stats import measure, summarize_view
from stitcher._src.api.buffer import EpisodeBuffer
from stitcher._src.api.buffer_engine import T as T
from stitcher._src.api.in_jit import InJit
from stitcher._src.api.rate_limiter import RateLimit
from stitcher._src.base.segment import Autoreset, Segment
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.inspect.episodes import Episodes
from stitcher._src.inspect.stats import Stats

__all__ = [
    "TIMEOUT",
    "Autoreset",
    "EpisodeBuffer",
    "Episodes",
    "InJit",
    "RateLimit",
    "Segment",
    "Stats",
    "measure",
    "summarize_view",
]
