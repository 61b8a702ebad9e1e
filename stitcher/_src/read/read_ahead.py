"""`ReadAhead`: the thread on which an iterator reads its next rows."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

T = TypeVar("T")


class ReadAhead(Generic[T]):
    """Runs one job at a time, for one consumer. The thread ends when this is closed or dropped."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "stitcher-draw")
        self._ordered: Future[T] | None = None

    @property
    def is_idle(self) -> bool:
        return self._ordered is None

    @property
    def is_done(self) -> bool:
        return self._ordered is not None and self._ordered.done()

    def order(self, job: Callable[[], T]) -> None:
        """Starts a job. It must not reference the consumer, which could then never be collected."""
        self._ordered = self._thread.submit(job)

    def take(self, timeout: float | None) -> T:
        """Returns the job's result, or raises its error. After a timeout, the job keeps running."""
        ordered = self._ordered
        assert ordered is not None
        if not (ordered.done() or wait([ordered], timeout).done):
            raise TimeoutError(f"Waited {timeout} s for rows. The disk may have stalled.")
        self._ordered = None
        return ordered.result()

    def drop(self) -> None:
        """Forgets the job. If it is under way, it runs to its end."""
        if self._ordered:
            self._ordered.cancel()
        self._ordered = None

    def close(self) -> None:
        self.drop()
        self._thread.shutdown(wait=False)
