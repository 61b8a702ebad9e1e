"""The iterator behind `batches`, which reads ahead on a thread."""

import gc
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax

from stitcher._src.base.caller import Owner
from stitcher._src.base.errors import NotReady, SampleTimeout
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.base.timing import HEAD_START, POLL
from stitcher._src.device import allocator
from stitcher._src.device.placement import on_all_hosts
from stitcher._src.packing.packed import is_deferred
from stitcher._src.read.assemble import Drawn
from stitcher._src.read.cursors import Cursor, Cursors
from stitcher._src.read.deliver import deliver, is_joined
from stitcher._src.read.gather import NUMBERS_A_ROW
from stitcher._src.read.host_sampler import HostSampler
from stitcher._src.read.request import Request
from stitcher_storage import floor_pow2

_READ_BYTES = 2**28  # The most that one read holds on the host.
_GROUP_BYTES = 2**27  # The most that is sent to the device ahead of need.
_GROUP_BATCHES = 8
# In the host's memory, more than this pays only if reads are held up, as by the GIL or a bucket.
# Otherwise it makes Craftax batches of 256 no cheaper, and the process 200 MB larger.
_LEAN_BYTES = 2**24
_LARGE_ROWS = 2**12  # Such batches share chunks: read together, they took half the time.
_SLOW = 7  # A read's time over its thread's CPU time: about 4 alone, and 12 beside a busy thread.
_SLOW_READS = 3  # So many more slow reads than quick ones are no chance.


class _Read(NamedTuple):
    """Batches that were drawn together.

    Attributes:
        added: The steps that had been added when it began.
        draws: The count of the random stream when it ended.
        seconds, cpu_seconds: What it took, and for how much of that its thread was at work.
    """

    added: int
    draws: int
    drawn: list[Drawn]
    seconds: float
    cpu_seconds: float


@dataclass(eq=False, repr=False)
class Batches(Iterator[Any]):
    """Batches without end, for one consumer. A thread is always reading the next few.

    It reads one batch at a time at first, and twice as many each time that the consumer has to
    wait. So a slow consumer gets fresh batches, and a fast one gets cheap ones.

    Attributes:
        turn: The context in which each batch is handed out, which waits for a rate limit. It is a
            method of the buffer's engine, and so keeps that from being dropped and closed.
    """

    sampler: HostSampler
    cursors: Cursors
    request: Request
    prefetch: int
    timeout: float | None
    turn: Callable[[int, float | None], AbstractContextManager[None]]
    _cursor: Cursor = field(init=False)
    _random: RandomStream = field(init=False)
    _owner: Owner = field(default_factory=Owner)
    _thread: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(
            1, "stitcher-draw", allocator.trim_when_thread_ends
        )
    )
    _next_read: "Future[_Read] | None" = None
    _wanted: threading.Event = field(default_factory=threading.Event)
    _read_size: int = 1
    _slow_reads: int = 0
    _drawn_at: int = 0
    _draws: int = 0  # The stream's count after the last batch on the host or the device.
    _on_host: deque[Drawn] = field(default_factory=deque)
    _on_device: deque[Any] = field(default_factory=deque)
    _agreed: bool = False
    _was_stopped: bool = field(init=False)  # A mixture goes on drawing from a closed buffer.
    _in_use: threading.Lock = field(default_factory=threading.Lock)
    _trim: allocator.TrimWhenFreed | None = field(default_factory=allocator.TrimWhenFreed)

    def __post_init__(self) -> None:
        self._cursor = self.cursors.open(self.request)
        self._was_stopped = self.sampler.provider.stopped
        allocator.restart_count()

    def __next__(self) -> Any:
        self._owner.check("next(batches)")
        self.sampler.provider.poll()
        self._stop_if_over()
        if self.request.is_global and not self._agreed:
            self._wait_for_all_hosts()
        try:
            with self.turn(self.request.size, self.timeout), self._in_use:
                return self._hand_out()
        finally:
            self._free_if_closed()

    def close(self) -> None:
        """Ends the iterator and its thread, and frees its memory. Dropping it does the same."""
        self._cursor.is_closed = True
        self._wanted.set()
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._free_if_closed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _free_if_closed(self) -> None:
        """If `next` is handing out a batch just now, that is left to it."""
        if self._cursor.is_closed and self._trim and self._in_use.acquire(blocking=False):
            self._on_host.clear()
            self._on_device.clear()
            self._next_read = None
            gc.collect(0)  # Only now does JAX let go of the host arrays that it had adopted.
            self._trim = None
            self._in_use.release()

    def _hand_out(self) -> Any:
        self._stop_if_over()
        if random := self.cursors.new_stream(self._cursor):
            self._start_over(random)
        if self._is_stale(self._drawn_at):
            self._on_host.clear()
            self._on_device.clear()
        if not self._on_device:
            if not self._on_host:
                self._collect()
            group = _group_size(self._on_host[0], self.request, self._is_held_up())
            size = group if len(self._on_host) >= group else 1  # Each size is compiled.
            drawn = [self._on_host.popleft() for _ in range(size)]
            self._on_device += deliver(drawn, self.request, self.sampler.relabel)
        batch = self._on_device.popleft()
        rows_left = (len(self._on_host) + len(self._on_device)) * self.request.size
        self.cursors.move(self._cursor, self._draws - rows_left * NUMBERS_A_ROW)
        return batch

    def _start_over(self, random: RandomStream) -> None:
        """Drops all that was drawn ahead. A read that is under way keeps the old stream."""
        self._on_host.clear()
        self._on_device.clear()
        if self._next_read:
            self._next_read.cancel()
        self._random, self._next_read, self._read_size = random, None, 1

    def _collect(self) -> None:
        """Waits for the read that is under way, and orders the next."""
        while not self._on_host:
            if self._next_read is None:
                self._wait_for_data()
                self._order()
            assert self._next_read is not None
            waited = not self._next_read.done()
            self._wanted.set()
            if waited and not wait([self._next_read], self.timeout).done:
                raise TimeoutError(f"Waited {self.timeout} s for rows. The disk may have stalled.")
            finished, self._next_read = self._next_read, None
            try:
                self._drawn_at, self._draws, drawn, seconds, cpu_seconds = finished.result()
            except NotReady:
                continue
            change = 1 if seconds > _SLOW * cpu_seconds else -1
            self._slow_reads = min(max(self._slow_reads + change, 0), 2 * _SLOW_READS)
            if waited:  # What was drawn while the consumer waited is as fresh as can be had.
                pays = self._is_held_up() or self.request.size >= _LARGE_ROWS
                most = _fit(drawn[0], _READ_BYTES if pays else _LEAN_BYTES, False)
                most = min(max(most, self._read_size // 2), self.prefetch // 2)
                self._read_size = min(self._read_size * 2, max(most, 1))
            elif self._is_stale(self._drawn_at):
                self._read_size = 1
                continue
            self._on_host += drawn
            if not waited:
                self._wanted.clear()
        self._order()

    def _order(self) -> None:
        arguments = (self.sampler, self._random, self.request, self._read_size)
        self._next_read = self._thread.submit(_read_ahead, self._wanted, *arguments)

    def _wait_for_data(self) -> None:
        sampler, spec = self.sampler, self.request.spec
        try:
            sampler.provider.wait_for(lambda: sampler.can_draw(spec), self.timeout, "data")
        except TimeoutError:
            sampler.provider.poll()
            reason = sampler.not_ready(spec)
            raise SampleTimeout(f"Waited {self.timeout} s for a batch. {reason}") from None
        self._stop_if_over()
        if self._was_stopped and not sampler.can_draw(spec):
            raise sampler.not_ready(spec)

    def _wait_for_all_hosts(self) -> None:
        """All hosts go on together, or give up together."""
        deadline = time.monotonic() + (math.inf if self.timeout is None else self.timeout)
        while not self._agreed:
            self.sampler.provider.poll()
            ready = self.sampler.can_draw(self.request.spec)
            self._agreed, patient = on_all_hosts(ready, time.monotonic() < deadline)
            if not (self._agreed or patient):
                raise SampleTimeout(f"Waited {self.timeout} s for every host to have rows to draw.")
            time.sleep(0 if self._agreed else POLL)

    def _stop_if_over(self) -> None:
        if self.sampler.provider.stopped and not self._was_stopped:
            self.close()
        if self._cursor.is_closed:
            raise StopIteration

    def _is_held_up(self) -> bool:
        return self._slow_reads >= _SLOW_READS

    def _is_stale(self, drawn_at: int) -> bool:
        """Whether more than an eighth of the steps held have come since."""
        held = sum(store.snapshot.steps for store in self.sampler.provider.stores())
        return 8 * (_added(self.sampler) - drawn_at) > held


def _read_ahead(
    wanted: threading.Event,
    sampler: HostSampler,
    random: RandomStream,
    request: Request,
    count: int,
) -> _Read:
    wanted.wait(HEAD_START)
    start, start_cpu = time.perf_counter(), time.thread_time()
    added, drawn = _added(sampler), sampler.draw(random, request, count)
    seconds, cpu_seconds = time.perf_counter() - start, time.thread_time() - start_cpu
    return _Read(added, random.count, drawn, seconds, cpu_seconds)


def _group_size(drawn: Drawn, request: Request, held_up: bool) -> int:
    """How many batches like this one are worth sending to the device together."""
    # Hosts must all run the same programs, in the same order.
    if request.placement or not is_joined(drawn):
        return 1
    budget = _GROUP_BYTES if held_up or jax.default_backend() != "cpu" else _LEAN_BYTES
    return min(_fit(drawn, budget // request.spec.stack, request.unpack), _GROUP_BATCHES)


def _added(sampler: HostSampler) -> int:
    return sum(store.snapshot.added_steps for store in sampler.provider.stores())


def _fit(drawn: Drawn, budget: int, unpacked: bool) -> int:
    """How many batches like this one fit in `budget` bytes."""
    leaves = jax.tree.leaves(drawn, is_leaf=is_deferred if unpacked else None)
    return floor_pow2(budget // sum(x.size * x.dtype.itemsize for x in leaves))
