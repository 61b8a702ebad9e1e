"""How often a follower polls its root. Polling a directory is free, and polling a bucket is not."""

import itertools
import math
import time
from collections.abc import Iterator

from stitcher._src.base.timing import POLL
from stitcher_storage import Folder, Url

# Seconds between searches of a bucket: the minimum, the maximum while waiting, and the maximum.
_SOONEST, _LATEST_WAITING, _LATEST = 1.0, 5.0, 60.0
_REST = 20  # While there is data to draw, the interval is at least this many times a search's time.
_LONGEST_PAUSE = 1.0  # Seconds between polls of a bucket's commits, while waiting for data.


class Pace:
    """The pace for a directory: each poll of the commits also searches for new stores."""

    def is_time_to_search(self, *, waiting: bool) -> bool:
        return True

    def searched(self, seconds: float, *, found: bool) -> None:
        """Notes that a search has just ended, how long it took, and whether a store was new."""

    def pauses(self) -> Iterator[float]:
        """Yields the seconds to sleep between polls, during one wait for data."""
        return itertools.repeat(POLL)


class BucketPace(Pace):
    """Backs off while no store appears: a search lists every file, and actors start together."""

    def __init__(self) -> None:
        self._found_at, self._searched_at, self._took = time.monotonic(), -math.inf, 0.0

    def is_time_to_search(self, *, waiting: bool) -> bool:
        quiet = self._searched_at - self._found_at
        latest, rest = (_LATEST_WAITING, self._took) if waiting else (_LATEST, _REST * self._took)
        return time.monotonic() - self._searched_at >= max(_SOONEST, min(quiet, latest), rest)

    def searched(self, seconds: float, *, found: bool) -> None:
        self._searched_at, self._took = time.monotonic(), seconds
        if found:
            self._found_at = self._searched_at

    def pauses(self) -> Iterator[float]:
        pause = POLL
        while True:
            yield pause
            pause = min(2 * pause, _LONGEST_PAUSE)


def pace_for(root: Folder) -> Pace:
    return BucketPace() if isinstance(root.path, Url) else Pace()
