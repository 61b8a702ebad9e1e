"""The writer thread: a bounded queue in front of a `Stitcher`, and a way back for its errors."""

import atexit
import contextlib
import copy
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from stitcher import _heap
from stitcher._read.feed import Feed, Source
from stitcher._settings import HEAD_START, TIMEOUT
from stitcher._write.stitching import Stitcher
from stitcher._write.transfer import Parcel, Rows, receive
from stitcher.errors import PackingError
from stitcher_storage.parallel import in_background

T = TypeVar("T")

COMMIT_SECONDS = 5.0  # On disk, stitched steps wait this long at most for their commit to begin.
_MAX_PASS_SEGMENTS = 1024
_TRIM_SECONDS = 5.0

_unclosed: "weakref.WeakSet[Writer]" = weakref.WeakSet()


@dataclass
class _Call:
    """A function to run on the writer thread, after everything that was queued before it."""

    function: Callable[[], Any]
    done: bool = False
    result: Any = None


class Writer(Feed):
    """Runs a `Stitcher` on a thread. Once that has failed, it stays failed.

    Attributes:
        queued_bytes: The size of the segments that are queued or being stitched.
        refusal: Set from a value that did not fit its packing until `truncate`. Segments are
            dropped meanwhile.
    """

    def __init__(self, stitcher: Stitcher, queue_bytes: int) -> None:
        self.stitcher = stitcher
        self.queued_bytes = 0
        self.refusal: PackingError | None = None
        self._raised: BaseException | None = None  # The last error that a caller has seen.
        self._limit = queue_bytes
        self._queue: deque[Parcel | _Call] = deque()
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        self._closing = self._stopped = False
        self._received = 0
        self._commit_due: float | None = None
        self._trim_due = time.monotonic() + _TRIM_SECONDS
        self._thread = threading.Thread(target=self._run, name="stitcher-writer", daemon=True)
        self._thread.start()
        _unclosed.add(self)

    @property
    def stopped(self) -> bool:
        return self._stopped

    def sources(self) -> list[Source]:
        view = self.stitcher.view
        return [Source(view)] if view else []

    @contextlib.contextmanager
    def overtaken(self) -> Iterator[dict[object, int]]:
        """Keeps the writer from deleting files. That is seldom needed, so only now does it wait."""
        with self.stitcher.store.deleting:
            yield {}

    def check(self) -> None:
        """Raises the error that ended the thread, if one did."""
        if self._failure:
            self._raised = self._failure
            raise self._failure

    def check_refusal(self) -> None:
        """`check`, and raises if segments are being dropped."""
        self.check()
        if refusal := self.refusal:
            self._raised = refusal
            raise copy.copy(refusal)

    def check_open(self) -> None:
        self.check()
        if self._closing:
            raise ValueError("The buffer is closed. To add more, open its store with resume=True.")

    def wait_for(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        """Waits until a pass of the writer makes `condition` true, or the writer has stopped."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._stopped or condition(), timeout):
                raise TimeoutError(
                    f"Waited {timeout} s for {what}, with {self.queued_bytes:,} bytes queued. The "
                    "device or the disk may have stalled. Try again, with a longer timeout."
                )
        self.check()

    def notify(self) -> None:
        """Has all who wait look at their condition again."""
        with self._changed:
            self._changed.notify_all()

    def wait_for_room(self, nbytes: int, timeout: float | None) -> None:
        """If no segment is waiting its turn, there is room for one of any size."""
        self.wait_for(
            lambda: not self._queue or self.queued_bytes + nbytes <= self._limit,
            timeout,
            "room in the queue, and did not add this segment",
        )

    def put(self, item: Parcel | _Call) -> None:
        with self._changed:
            self.check_open()
            self._queue.append(item)
            self.queued_bytes += item.nbytes if isinstance(item, Parcel) else 0
            self._changed.notify_all()

    def call(self, function: Callable[[], T], timeout: float | None) -> T:
        """Runs `function` in its turn. It still runs after a timeout, and may fail the writer."""
        call = _Call(function)
        self.put(call)
        self.wait_for(lambda: call.done, timeout, "the writer")
        result: T = call.result
        return result

    def catch_up(self, timeout: float | None) -> None:
        """Waits until all that is queued is stitched. It works while and after it closes, too."""
        call = _Call(lambda: None)
        with self._changed:
            if not self._closing:
                self.put(call)
        self.wait_for(lambda: call.done, timeout, "the writer")

    def truncate(self, timeout: float | None) -> PackingError | None:
        """Finishes the running episodes and lifts the refusal. Gives it, if no caller saw it."""

        def lift() -> PackingError | None:
            self.stitcher.truncate()
            refusal, self.refusal = self.refusal, None
            return None if refusal is self._raised else refusal

        return self.call(lift, timeout)

    def close(self, timeout: float | None) -> None:
        """Stitches what is queued, commits, and unlocks the store."""
        _unclosed.discard(self)
        self._stop()
        self.wait_for(lambda: False, timeout, "the writer to finish")
        self._thread.join(timeout)
        if self.refusal is not self._raised:
            self.check_refusal()

    def abandon(self) -> None:
        """Closes for a buffer that was dropped, or is still open when Python exits."""
        if self not in _unclosed or (self._failure and self._failure is self._raised):
            return
        if threading.current_thread().name.startswith("stitcher-"):
            self._stop()  # The garbage collector chose a thread that the writer may wait for.
        else:
            self.close(TIMEOUT)

    def _stop(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while self._step():
                pass
            self.stitcher.commit()
        except BaseException as error:
            self._failure = error
        finally:
            if directory := self.stitcher.store.directory:
                directory.release()
            with self._changed:
                self._stopped = True
                self._queue.clear()
                self.queued_bytes = 0
                self._changed.notify_all()

    def _step(self) -> bool:
        """Does the next piece of work. Gives `False` once there will be no more."""
        work, freed = self._take(self._commit_if_due()), 0
        if isinstance(work, _Call):
            work.result = work.function()
            work.done = True
        elif work:
            self._stitch(work)
            freed = sum(parcel.nbytes for parcel in work)
            # Freeing a JAX array lets go of the GIL, and so can take as long as stitching it.
            in_background(work.clear)
            if time.monotonic() > self._trim_due:
                in_background(_heap.trim)
                self._trim_due = time.monotonic() + _TRIM_SECONDS
        with self._changed:
            self.queued_bytes -= freed
            self._changed.notify_all()
            return bool(self._queue) or not self._closing

    def _commit_if_due(self) -> float | None:
        """Gives the seconds until the next commit is due, if one is."""
        if not (self.stitcher.dirty and self.stitcher.store.directory):
            self._commit_due = None
            return None
        self._commit_due = self._commit_due or time.monotonic() + COMMIT_SECONDS
        if (left := self._commit_due - time.monotonic()) > 0:
            return left
        self.stitcher.commit()
        self._commit_due = None
        return None

    def _take(self, timeout: float | None) -> _Call | list[Parcel]:
        """The next call, or the next segments.

        A pass makes the same number of calls for one segment as for many, so a writer that has
        fallen behind catches up by taking many. It leaves half the queue to be refilled.
        """
        most = 1 if self.stitcher.settings.max_bytes else _MAX_PASS_SEGMENTS
        parcels: list[Parcel] = []
        room = self._limit // 2
        with self._changed:
            if not self._queue and self._changed.wait_for(
                lambda: self._queue or self._closing, timeout
            ):
                self._changed.wait_for(self._is_urgent, HEAD_START)
            while self._queue and len(parcels) < most:
                item = self._queue[0]
                if parcels and (isinstance(item, _Call) or item.nbytes > room):
                    break
                self._queue.popleft()
                if isinstance(item, _Call):
                    return item
                parcels.append(item)
                room -= item.nbytes
            self._changed.notify_all()
        return parcels

    def _is_urgent(self) -> bool:
        is_filling = self.queued_bytes >= self._limit // 2
        return self._closing or is_filling or isinstance(self._queue[-1], _Call)

    def _stitch(self, parcels: list[Parcel]) -> None:
        segments: list[Rows] = []
        failure = None
        try:
            for parcel in parcels if self.refusal is None else ():
                segments.append(receive(parcel, self._received + len(segments)))
        except PackingError as error:
            self.refusal = error.with_traceback(None)
        except Exception as error:  # The rollout itself failed, on the device.
            failure = error
        self._received += len(parcels)
        if segments:
            self.stitcher.append(segments)
        if failure:
            self.stitcher.commit()
            raise failure


# At exit, `weakref` calls every live finalizer, also JAX's for a function that a writer is still
# tracing, which then fails. Its handler is registered with the first finalizer. So this one puts it
# ahead of ours in the list, which runs backwards.
weakref.finalize(_unclosed, lambda: None).detach()


@atexit.register
def _close_forgotten() -> None:
    """Registered after JAX's own exit handler, so it runs while devices can still be read."""
    with contextlib.ExitStack() as stack:  # One error does not stop the others from closing.
        for writer in list(_unclosed):
            stack.callback(writer.abandon)
        jax.effects_barrier()  # A jitted loop may still be adding.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unclosed.clear)  # A forked worker has no writer thread.
