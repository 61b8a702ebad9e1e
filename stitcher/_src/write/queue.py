"""The work that waits for the writer thread, in order, bounded by its bytes."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stitcher._src.write.transfer import PendingSegment

# An idle writer waits this long for more segments, unless a caller is waiting for it. Without that,
# `in_jit.add` of single steps takes 1.8 times as long.
_GATHER_SECONDS = 0.01


@dataclass
class Call:
    """A function to run on the writer thread, after everything that was queued before it."""

    function: Callable[[], Any]
    done: bool = False
    result: Any = None


class WorkQueue:
    """A queue with many producers and one consumer. Every change wakes threads in `wait_for`.

    Attributes:
        nbytes: The size of the segments that are queued, or taken and not yet done.
        closed: Whether it refuses more work.
        finished: Whether the consumer has stopped.
    """

    def __init__(self, limit: int) -> None:
        self.nbytes, self.closed, self.finished = 0, False, False
        self._limit = limit
        self._items: deque[PendingSegment | Call] = deque()
        self._changed = threading.Condition()

    def has_room(self, nbytes: int) -> bool:
        """Whether `nbytes` more fit. An empty queue has room for a segment of any size."""
        return not self._items or self.nbytes + nbytes <= self._limit

    def put(self, item: PendingSegment | Call) -> bool:
        """Queues an item, even past the limit. Returns `False` instead if the queue is closed."""
        with self._changed:
            if self.closed:
                return False
            self._items.append(item)
            self.nbytes += item.nbytes if isinstance(item, PendingSegment) else 0
            self._changed.notify_all()
            return True

    def take(self, most: int, timeout: float | None) -> Call | list[PendingSegment]:
        """Returns the next call, or up to `most` segments. After `timeout`, an empty list.

        Stitching many segments takes as many calls as stitching one, so a writer that lags catches
        up by taking many. It takes at most half the limit, so that callers can add meanwhile.
        """
        segments: list[PendingSegment] = []
        room = self._limit // 2
        with self._changed:
            if not self._items and self._changed.wait_for(
                lambda: self._items or self.closed, timeout
            ):
                self._changed.wait_for(self._is_urgent, _GATHER_SECONDS)
            while self._items and len(segments) < most:
                item = self._items[0]
                if segments and (isinstance(item, Call) or item.nbytes > room):
                    break
                self._items.popleft()
                if isinstance(item, Call):
                    return item
                segments.append(item)
                room -= item.nbytes
            self._changed.notify_all()
        return segments

    def done(self, nbytes: int) -> bool:
        """Frees the room of what was taken. Returns whether there may be more to take."""
        with self._changed:
            self.nbytes -= nbytes
            self._changed.notify_all()
            return bool(self._items) or not self.closed

    def wait_for(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        """Waits until the condition holds or the consumer has stopped. `False` on timeout."""
        with self._changed:
            return self._changed.wait_for(lambda: self.finished or condition(), timeout)

    def notify(self) -> None:
        """Wakes all waiting threads to check their conditions again."""
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def finish(self) -> None:
        """Marks the consumer as stopped, and drops the remaining work."""
        with self._changed:
            self.closed = self.finished = True
            self._items.clear()
            self.nbytes = 0
            self._changed.notify_all()

    def _is_urgent(self) -> bool:
        """Whether a caller waits for the work, or soon will."""
        return self.closed or self.nbytes >= self._limit // 2 or isinstance(self._items[-1], Call)
