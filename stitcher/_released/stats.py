"""Two helpers that `stitcher.stats` exposed by accident. Use `buffer.stats()` instead."""

from collections.abc import Mapping
from typing import Any

from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect.stats import Stats, buffer_stats
from stitcher._src.inspect.summary import Summary, summarize
from stitcher_storage import Folder


def measure(view: Snapshot | None, settings: Any, queued_bytes: int, *, on_disk: bool) -> Stats:
    """The counts of a snapshot, which itself knows whether it is on disk."""
    return buffer_stats(view, queued_bytes, unfinished=getattr(settings, "unfinished", False))


def summarize_view(
    view: Snapshot | None, directory: Folder | None, settings: Mapping[str, Any]
) -> Summary:
    """The same, array by array."""
    return summarize(view, directory, settings)
