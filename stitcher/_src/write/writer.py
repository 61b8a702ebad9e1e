"""The writer thread: it runs a `Stitcher` on queued work, and hands its errors to callers."""

import copy
import threading
from collections.abc import Callable
from typing import TypeVar

import jax

from stitcher._src.base.arrays import Ints
from stitcher._src.base.errors import PackingError
from stitcher._src.device import allocator
from stitcher._src.write.arrival import HostSegment, receive
from stitcher._src.write.queue import Call, WorkQueue
from stitcher._src.write.stitching import Stitcher
from stitcher._src.write.transfer import PendingSegment
from stitcher._src.write.upkeep import Upkeep

T = TypeVar("T")

_SEGMENTS_AT_ONCE = 1024


class Writer:
    """The writer thread and its queue. Two things can go wrong on that thread:

    - A value does not fit its packing. Segments are then dropped until `truncate`.
    - Anything else is a failure. The thread ends, and every later call raises that error.

    Attributes:
        before_closing: Called on its thread before the last commit, unless it has failed.
    """

    def __init__(self, stitcher: Stitcher, queue_bytes: int) -> None:
        self.stitcher, self.queue = stitcher, WorkQueue(queue_bytes)
        self.before_closing: Callable[[], object] | None = None
        self._upkeep = Upkeep(stitcher)
        self._failure: BaseException | None = None
        self._packing_error: PackingError | None = None
        self._reported: BaseException | None = None  # The last error that a caller has seen.
        self._close_called = False
        self._received = 0
        self._thread = threading.Thread(target=self._run, name="stitcher-writer", daemon=True)
        self._trim = allocator.TrimWhenFreed()
        self._thread.start()

    @property
    def stopped(self) -> bool:
        return self.queue.finished

    @property
    def needs_closing(self) -> bool:
        """False once the user has closed it, or has been told of its failure."""
        return not (self._close_called or (self._failure and self._failure is self._reported))

    def check_failure(self) -> None:
        """Raises the error that ended the thread, if one did."""
        if self._failure:
            self._reported = self._failure
            raise self._failure

    def check_packing(self) -> None:
        """`check_failure`, and raises a `PackingError` while segments are being dropped."""
        self.check_failure()
        if error := self._packing_error:
            self._reported = error
            raise copy.copy(error)

    def check_open(self) -> None:
        """`check_failure`, and raises a `ValueError` once it is closed."""
        closed = self.queue.closed  # First, since a failure closes the queue too.
        self.check_failure()
        if closed:
            raise ValueError("The buffer is closed. To add more, open its store with resume=True.")

    def wait_for(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        """Waits until the writer's work makes `condition` true, or the writer has stopped."""
        if not self.queue.wait_for(condition, timeout):
            raise TimeoutError(
                f"Waited {timeout} s for {what}, with {self.queue.nbytes:,} bytes queued. The "
                "device or the disk may have stalled. Try again, with a longer timeout."
            )
        self.check_failure()

    def wait_for_room(self, nbytes: int, timeout: float | None) -> None:
        what = "room in the queue, and did not add this segment"
        self.wait_for(lambda: self.queue.has_room(nbytes), timeout, what)

    def put(self, item: PendingSegment | Call) -> None:
        """Queues work, or raises if the writer is closed or has failed."""
        if self._failure or not self.queue.put(item):
            self.check_open()

    def call(self, function: Callable[[], T], timeout: float | None) -> T:
        """Runs `function` after earlier work, even past a timeout. Its error fails the writer."""
        call = Call(function)
        self.put(call)
        self.wait_for(lambda: call.done, timeout, "the writer")
        result: T = call.result
        return result

    def catch_up(self, timeout: float | None, then: Callable[[], object] = lambda: None) -> None:
        """Waits until all that is queued is stitched, and `then` has run.

        Once the queue is closed, it waits for the last commit instead.
        """
        call = Call(then)
        self.queue.put(call)
        self.wait_for(lambda: call.done, timeout, "the writer")

    def truncate(self, timeout: float | None, lanes: Ints | None = None) -> None:
        """Ends running episodes and accepts segments again. Raises an unreported `PackingError`.

        Args:
            lanes: The lanes to end. If segments were dropped, any lane may have a gap, so all end.
        """

        def truncate() -> PackingError | None:
            self.stitcher.truncate(None if self._packing_error else lanes)
            error, self._packing_error = self._packing_error, None
            return None if error is self._reported else error

        if error := self.call(truncate, timeout):
            raise error

    def close(self, timeout: float | None) -> None:
        """Stitches what is queued, commits, and unlocks the store."""
        self._close_called = True
        self.queue.close()
        self.wait_for(lambda: False, timeout, "the writer to finish")
        self._thread.join(timeout)
        if self._packing_error is not self._reported:
            self.check_packing()

    @jax.transfer_guard("allow")  # It packs NumPy segments with XLA, under any guard.
    def _run(self) -> None:
        try:
            while self._work():
                pass
            if self.before_closing and self.stitcher.store.is_writing:
                self.before_closing()
            self.stitcher.commit()
        except BaseException as error:
            self._failure = error
        finally:
            if folder := self.stitcher.store.folder:
                folder.release()
            self.queue.finish()
            allocator.give_back()

    def _work(self) -> bool:
        """Does the next piece of work. Returns `False` once there will be no more."""
        most = 1 if self.stitcher.settings.max_bytes else _SEGMENTS_AT_ONCE
        work, nbytes = self.queue.take(most, self._upkeep.do_what_is_due()), 0
        if isinstance(work, Call):
            work.result = work.function()
            work.done = True
        elif work:
            self._stitch(work)
            nbytes = sum(segment.nbytes for segment in work)
            work.clear()
            self._upkeep.trim_soon()
        return self.queue.done(nbytes)

    def _stitch(self, pending: list[PendingSegment]) -> None:
        """Stitches the segments in order, up to the first that fails."""
        segments: list[HostSegment] = []
        failure = None
        try:
            for segment in pending if self._packing_error is None else ():
                segments.append(receive(segment, self._received + len(segments)))
        except PackingError as error:
            self._packing_error = error.with_traceback(None)
        except Exception as error:  # The rollout itself failed, on the device.
            failure = error
        self._received += len(pending)
        if segments:
            self.stitcher.append(segments)
        if failure:
            self.stitcher.commit()
            raise failure
