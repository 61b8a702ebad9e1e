"""Keeps an actor thread and a learner thread in step."""

import contextlib
import math
import numbers
import threading
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass

from stitcher._src.base.checks import check_int
from stitcher._src.read.provider import StoreSnapshot
from stitcher._src.read.selectors.selector import Selector
from stitcher._src.write.writer import Writer


@dataclass(frozen=True)
class RateLimit:
    """Makes `add` and `sample` wait for each other, so that their rates keep a ratio.

    Sampling waits until the buffer can draw `min_size` transitions, or is full. From then on,

        |samples_per_insert * steps added - rows sampled| <= tolerance

    A window counts as one row. While there is too little to sample, `add` never waits.

    Attributes:
        samples_per_insert: The rows to sample for each step that is added.
        tolerance: How many rows either side may be ahead. Twice this must cover one batch plus
            `samples_per_insert` times a segment's steps, or both sides could wait for ever. A call
            whose size breaks this rule raises a `ValueError`.
        min_size: The transitions that must be there before the first batch.
    """

    samples_per_insert: float
    _: KW_ONLY
    tolerance: int
    min_size: int = 1

    def __post_init__(self) -> None:
        ratio = self.samples_per_insert
        if not isinstance(ratio, numbers.Real) or not 0 < ratio < math.inf:
            raise ValueError(f"samples_per_insert must be a positive number, not {ratio!r}.")
        object.__setattr__(self, "tolerance", check_int("tolerance", self.tolerance, 1))
        object.__setattr__(self, "min_size", check_int("min_size", self.min_size, 1))
        _check_sizes(self, 1, 1)


def check_rate_limit(limit: object, capacity: int) -> None:
    if not isinstance(limit, RateLimit | None):
        raise TypeError(f"rate_limit must be a stitcher.RateLimit or None, not {limit!r}.")
    if limit and limit.min_size > capacity:
        raise ValueError(
            f"The RateLimit waits for {limit.min_size:,} transitions, but the capacity is "
            f"{capacity:,}. Lower min_size, or raise capacity."
        )


class RateLimiter:
    """Enforces a `RateLimit`. Its *credit* is the rows that adding has earned, less those sampled.

    `add` and `sample` are context managers around the real calls. A failed call is refunded. They
    wait through the writer, so that its failure or `close` ends the wait.
    """

    def __init__(self, limit: RateLimit, writer: Writer, selector: Selector) -> None:
        self._limit, self._writer, self._selector = limit, writer, selector
        self._lock = threading.Lock()
        self._credit = 0.0
        # Sizes, as (steps of a segment, rows of a batch): the largest among the completed calls,
        # and the size of each call in progress.
        self._largest = (1, 1)
        self._under_way: list[tuple[int, int]] = []

    @property
    def credit(self) -> float:
        return float(self._credit)

    def restore(self, credit: float) -> None:
        """Restores a saved credit, clipped to the tolerance."""
        self._credit = min(max(credit, -self._limit.tolerance), self._limit.tolerance)

    def add(self, steps: int, timeout: float | None) -> contextlib.AbstractContextManager[None]:
        what = "the learner to sample, and did not add this segment"
        return self._turn((steps, 1), self._limit.samples_per_insert * steps, timeout, what)

    def sample(self, rows: int, timeout: float | None) -> contextlib.AbstractContextManager[None]:
        return self._turn((1, rows), -rows, timeout, "the actor to add")

    def lets_sample(self, rows: int) -> bool:
        """Whether `sample` would not have to wait."""
        with self._lock:
            self._refuse_deadlock((1, rows))
            return self._is_ready() and self._allows(-rows)

    @contextlib.contextmanager
    def _turn(
        self, size: tuple[int, int], change: float, timeout: float | None, what: str
    ) -> Iterator[None]:
        """Waits until the credit may move by `change`. If the call then fails, it moves back."""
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
            self._refuse_deadlock(size)
            self._under_way.append(size)
        succeeded = False
        try:
            self._wait(move, timeout, what)
            yield
            succeeded = True
        finally:
            with self._lock:
                self._under_way.remove(size)
                if succeeded:
                    self._largest = _largest(self._largest, size)
                else:
                    self._credit -= moved
            if not succeeded:
                self._writer.queue.notify()

    def _refuse_deadlock(self, size: tuple[int, int]) -> None:
        _check_sizes(self._limit, *_largest(self._largest, *self._under_way, size))

    def _is_ready(self) -> bool:
        """Whether there are `min_size` transitions, or any at all in a buffer that is full."""
        snapshot = self._writer.stitcher.snapshot
        is_full = snapshot is not None and snapshot.oldest_step > 0
        return self._drawable() >= (1 if is_full else self._limit.min_size)

    def _drawable(self) -> int:
        snapshot = self._writer.stitcher.snapshot
        return self._selector.drawable([StoreSnapshot(snapshot)] if snapshot else [])

    def _allows(self, change: float) -> bool:
        """Checks only the bound that `change` moves toward, since a refund can overshoot either."""
        credit, tolerance = self._credit + change, self._limit.tolerance
        return credit <= tolerance if change > 0 else credit >= -tolerance

    def _wait(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        try:
            self._writer.wait_for(condition, timeout, what)
        except TimeoutError:
            self._writer.check_failure()
            raise TimeoutError(
                f"Waited {timeout} s for {what}, under {self._limit}. The buffer can draw "
                f"{self._drawable():,} transitions. In a single thread, sample while "
                "can_sample(batch_size) is true, and add otherwise."
            ) from None
        self._writer.queue.notify()


def _largest(*sizes: tuple[int, int]) -> tuple[int, int]:
    steps, rows = zip(*sizes, strict=True)
    return max(steps), max(rows)


def _check_sizes(limit: RateLimit, steps: int, rows: int) -> None:
    needed = math.ceil((limit.samples_per_insert * steps + rows) / 2)
    if limit.tolerance < needed:
        raise ValueError(
            f"With segments of {steps:,} steps, batches of {rows:,} rows and "
            f"samples_per_insert={limit.samples_per_insert}, add and sample could wait for each "
            f"other for ever. Raise tolerance from {limit.tolerance:,} to {needed:,} or more."
        )
