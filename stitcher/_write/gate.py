"""Enforces a `RateLimit`. It waits on the writer, so that a failure or `close` ends the wait."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from stitcher._read.sampling import Drawer
from stitcher._write.writer import Writer
from stitcher.rate_limit import RateLimit


class Gate:
    """Counts the rows that sampling has earned by adding, and has not used.

    `add` and `sample` are contexts around the real calls. One that fails leaves no trace.
    """

    def __init__(self, limit: RateLimit, writer: Writer, drawer: Drawer) -> None:
        self._limit, self._writer, self._drawer = limit, writer, drawer
        self._lock = threading.Lock()
        self._credit = 0.0
        # The steps and rows of the calls under way, after the most of each that have gone through.
        self._sizes = [(1, 1)]

    def add(self, steps: int, timeout: float | None) -> contextlib.AbstractContextManager[None]:
        what = "the learner to sample, and did not add this segment"
        return self._turn((steps, 1), self._limit.samples_per_insert * steps, timeout, what)

    def sample(self, rows: int, timeout: float | None) -> contextlib.AbstractContextManager[None]:
        return self._turn((1, rows), -rows, timeout, "the actor to add")

    def lets_sample(self, rows: int) -> bool:
        with self._lock:
            self._limit._check_sizes(*_largest(*self._sizes, (1, rows)))
            return self._is_ready() and self._allows(-rows)

    @contextlib.contextmanager
    def _turn(
        self, size: tuple[int, int], change: float, timeout: float | None, what: str
    ) -> Iterator[None]:
        moved = 0.0

        def move() -> bool:
            nonlocal moved
            if not self._is_ready():
                return change > 0  # Until there is enough to sample, adding is free.
            with self._lock:
                moved = change * self._allows(change)
                self._credit += moved
            return bool(moved)

        with self._lock:
            self._limit._check_sizes(*_largest(*self._sizes, size))
            self._sizes.append(size)
        succeeded = False
        try:
            self._wait(move, timeout, what)
            yield
            succeeded = True
        finally:
            with self._lock:
                del self._sizes[self._sizes.index(size, 1)]
                if succeeded:
                    self._sizes[0] = _largest(self._sizes[0], size)
                else:
                    self._credit -= moved
            if not succeeded:
                self._writer.notify()

    def _is_ready(self) -> bool:
        view = self._writer.stitcher.view
        return self._drawer.drawable >= (1 if view and view.table.floor else self._limit.min_size)

    def _allows(self, change: float) -> bool:
        """Each side minds its own bound alone, since a refund can leave the credit past either."""
        credit, tolerance = self._credit + change, self._limit.tolerance
        return credit <= tolerance if change > 0 else credit >= -tolerance

    def _wait(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        try:
            self._writer.wait_for(condition, timeout, what)
        except TimeoutError:
            self._writer.check()
            raise TimeoutError(
                f"Waited {timeout} s for {what}, under {self._limit}. The buffer can draw "
                f"{self._drawer.drawable:,} transitions. In a single thread, sample while "
                "can_sample(batch_size) is true, and add otherwise."
            ) from None
        self._writer.notify()


def _largest(*sizes: tuple[int, int]) -> tuple[int, int]:
    steps, rows = zip(*sizes, strict=True)
    return max(steps), max(rows)
