"""Finished episodes, for inspection."""

from stitcher._released.stats import summarize_view as summarize_view
from stitcher._src.base.storage import DamagedStore, Evicted
from stitcher._src.inspect.collection import Collection, open
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.episode_list import EpisodeList
from stitcher._src.inspect.episodes import Episodes
from stitcher._src.inspect.episodes import load_snapshot as _load  # noqa: F401  # Pickles name it.
from stitcher._src.inspect.lazy import LazyArray

__all__ = [
    "Collection",
    "DamagedStore",
    "Episode",
    "EpisodeList",
    "Episodes",
    "Evicted",
    "LazyArray",
    "open",
]
