"""How often a follower looks at its root. A directory is free to look at, and a bucket is not."""

import itertools
import math
import time
from collections.abc import Iterator

from stitcher._src.base.timing import POLL
from stitcher_storage import Folder, Url

# The seconds between searches of a bucket: at least, at most while waiting for data, and at most.
_SOONEST, _LATEST_WAITING, _LATEST = 1.0, 5.0, 60.0
_REST = 20  # While there is data to draw, they are at least this many times as long as a search.
_LONGEST_PAUSE = 1.0  # Between a waiting follower's looks at the commits in a bucket.


class Pace:
    """For a directory: each look at the commits is also a search for new stores."""

    def is_time_to_search(self, *, waiting: bool) -> bool:
        return True

    def searched(self, seconds: float, *, found: bool) -> None:
        """Notes that a search has just ended, how long it took, and whether a store was new."""

    def pauses(self) -> Iterator[float]:
        """The seconds between the looks of one wait for data."""
        return itertools.repeat(POLL)


class BucketPace(Pace):
    """A search lists every file. Actors start together, so it gets rarer while it finds none."""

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
