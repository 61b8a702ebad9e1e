"""The writer thread's periodic tasks: committing, and returning free memory to the system."""

import time

from stitcher._src.device import allocator
from stitcher._src.write.stitching import Stitcher

COMMIT_SECONDS = 5.0  # On disk, stitched steps wait this long at most for their commit to begin.
_TRIM_SECONDS = 5.0


class Upkeep:
    def __init__(self, stitcher: Stitcher) -> None:
        self._stitcher = stitcher
        self._commit_due: float | None = None
        self._trim_due: float | None = None

    def do_what_is_due(self) -> float | None:
        """Runs the tasks that are due. Returns the seconds until the next, or `None`."""
        waits = self._commit_if_due(), self._trim_if_due()
        return min((left for left in waits if left is not None), default=None)

    def trim_soon(self) -> None:
        self._trim_due = self._trim_due or time.monotonic() + _TRIM_SECONDS

    def _commit_if_due(self) -> float | None:
        if self._stitcher.dirty and self._stitcher.store.folder:
            self._commit_due = self._commit_due or time.monotonic() + COMMIT_SECONDS
            if (left := self._commit_due - time.monotonic()) > 0:
                return left
            self._stitcher.commit()
        self._commit_due = None
        return None

    def _trim_if_due(self) -> float | None:
        if self._trim_due:
            if (left := self._trim_due - time.monotonic()) > 0:
                return left
            allocator.trim()
        self._trim_due = None
        return None
