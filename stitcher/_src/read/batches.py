"""The iterator behind `batches`."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Self

from stitcher._src.base.errors import NotReady, SampleTimeout
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.base.timing import POLL
from stitcher._src.device.placement import on_all_hosts
from stitcher._src.read.read_ahead import ReadAhead
from stitcher._src.read.request import Request
from stitcher._src.read.source import Drawn, Source

_READ_BYTES = 2**24  # The most host bytes for one read, unless a single batch needs more.


class _Read(NamedTuple):
    """Batches that were drawn together, and each member's count of added steps at that time.

    A batch that stays on the host is also finished here, since no device does that asynchronously.
    """

    added: list[int]
    batches: deque[tuple[Drawn, Any]]


class Batches(Iterator[Any]):
    """An endless iterator of batches, for one consumer. A thread prefetches the next few.

    It reads one batch at a time at first, and twice as many each time that the consumer has to
    wait. So a slow consumer gets fresh batches, and a fast one gets cheap ones.
    """

    def __init__(self, source: Source, request: Request, prefetch: int) -> None:
        self._source, self._request, self._most = source, request, max(prefetch // 2, 1)
        # Only providers that are open now can end the iterator: a mixture may have closed buffers.
        self._open = [x.provider for x in source.members.values() if not x.provider.stopped]
        self._cursor, self._ahead = source.state.open(request), ReadAhead[_Read]()
        self._random: RandomStream
        self._read, self._size = _Read([], deque()), 1
        self._agreed, self._in_use = not request.is_global, threading.Lock()

    def __next__(self) -> Any:
        self._source.check_caller("next(batches)")
        self._source.poll()
        self._stop_if_over()
        self._wait_for_all_hosts()
        try:
            with self._source.turn(self._request), self._in_use:
                return self._hand_out()
        finally:
            self._free_if_closed()

    def close(self) -> None:
        """Ends the iterator and its thread, and frees its memory. Dropping it does the same."""
        self._cursor.is_closed = True
        self._free_if_closed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _free_if_closed(self) -> None:
        """Frees a closed iterator's memory and thread. If `next` is running, it does so instead."""
        if self._cursor.is_closed and self._in_use.acquire(blocking=False):
            self._read.batches.clear()
            self._ahead.close()
            self._in_use.release()

    def _hand_out(self) -> Any:
        self._stop_if_over()
        if random := self._source.state.new_stream(self._cursor):
            self._ahead.drop()  # A read that is under way keeps the old stream.
            self._random, self._read, self._size = random, _Read([], deque()), 1
        if not self._read.batches or self._is_stale(self._read):
            self._read = self._collect()
        drawn, batch = self._read.batches.popleft()
        self._source.state.move(self._cursor, drawn.position)
        return batch or self._source.deliver(drawn, self._request)

    def _collect(self) -> _Read:
        """Waits for the read in progress, and starts the next."""
        while True:
            if self._ahead.is_idle:
                self._wait_for_data()
                self._order()
            waited = not self._ahead.is_done
            try:
                read = self._ahead.take(self._request.timeout)
            except NotReady:
                continue
            if waited:  # What was drawn while the consumer waited is as fresh as can be had.
                request, plans = self._request, read.batches[0][0].plans.values()
                sizes = (x.footprint(request) if request.on_host else x.row_bytes for x in plans)
                fit = _READ_BYTES // (max(sizes) * request.size)
                self._size = min(self._size * 2, self._most, max(fit, 1))
            elif self._is_stale(read):
                self._size = 1
                continue
            self._order()
            return read

    def _order(self) -> None:
        self._ahead.order(partial(_read, self._source, self._request, self._random, self._size))

    def _wait_for_data(self) -> None:
        source, spec, timeout = self._source, self._request.spec, self._request.timeout
        for i, member in source.members.items():
            try:
                member.provider.wait_for(partial(member.can_draw, spec), timeout, "data")
            except TimeoutError:
                member.provider.poll()
                error = SampleTimeout(f"Waited {timeout} s for a batch. {member.not_ready(spec)}")
                raise source.named(i, error) from None
            self._stop_if_over()
            if member.provider.stopped and not member.can_draw(spec):
                raise source.named(i, member.not_ready(spec))

    def _wait_for_all_hosts(self) -> None:
        """Waits until every host has rows to draw. On a timeout, all hosts raise together."""
        timeout = self._request.timeout
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._agreed:
            self._source.poll()
            ready = self._source.can_draw(self._request.spec)
            self._agreed, patient = on_all_hosts(ready, time.monotonic() < deadline)
            if not (self._agreed or patient):
                raise SampleTimeout(f"Waited {timeout} s for every host to have rows to draw.")
            time.sleep(0 if self._agreed else POLL)

    def _stop_if_over(self) -> None:
        if any(provider.stopped for provider in self._open):
            self.close()
        if self._cursor.is_closed:
            raise StopIteration

    def _is_stale(self, read: _Read) -> bool:
        """Whether more than an eighth of some member's stored steps were added after this read."""
        for member, added in zip(self._source.members.values(), read.added, strict=True):
            snapshots = [store.snapshot for store in member.provider.stores()]
            newer = sum(x.added_steps for x in snapshots) - added
            if 8 * newer > sum(x.steps for x in snapshots):
                return True
        return False


def _read(source: Source, request: Request, random: RandomStream, count: int) -> _Read:
    stores = [member.provider.stores() for member in source.members.values()]
    added = [sum(store.snapshot.added_steps for store in each) for each in stores]
    drawn = source.draw(request, random, count)
    finished = (source.deliver(x, request) if request.on_host else None for x in drawn)
    return _Read(added, deque(zip(drawn, finished, strict=True)))
