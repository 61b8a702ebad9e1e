"""The iterators behind `batches` and `passes`, which draw ahead on a thread."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Self

import jax

from stitcher._caller import Owner
from stitcher._dice import Dice
from stitcher._packed import is_packed
from stitcher._placement import on_all_hosts
from stitcher._read.assembling import Drawn
from stitcher._read.delivery import deliver
from stitcher._read.request import Request
from stitcher._read.sampling import Drawer
from stitcher._settings import HEAD_START
from stitcher.errors import NotReady, SampleTimeout
from stitcher_storage import floor_pow2

_PASS_BYTES = 2**28  # The most that one pass holds on the host.
_GROUP_BYTES = 2**27  # The most that is sent to the device ahead of need.
_GROUP_BATCHES = 8
_POLL_SECONDS = 0.05


def _new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "stitcher-draw")


@dataclass(eq=False, repr=False)
class Batches(Iterator[Any]):
    """Batches without end, drawn a pass ahead by a thread. It is for one consumer.

    A pass starts at one batch, and doubles each time the consumer has to wait for it. So a slow
    consumer gets fresh batches, and a fast one gets cheap ones.

    Attributes:
        turn: The context in which each batch is handed out. It is a method of the buffer, and so
            keeps that from being dropped and closed.
    """

    drawer: Drawer
    dice: Dice
    request: Request
    prefetch: int
    timeout: float | None
    turn: Callable[[int, float | None], AbstractContextManager[None]]
    _owner: Owner = field(default_factory=Owner)
    _pool: ThreadPoolExecutor = field(default_factory=_new_pool)
    _next_pass: "Future[tuple[int, list[Drawn]]] | None" = None
    _wanted: threading.Event = field(default_factory=threading.Event)
    _pass_size: int = 1
    _drawn_at: int = 0
    _on_host: deque[Drawn] = field(default_factory=deque)
    _on_device: deque[Any] = field(default_factory=deque)
    _agreed: bool = False
    _closed: bool = False

    def __next__(self) -> Any:
        self._owner.check("next(batches)")
        self.drawer.feed.check()
        self._stop_if_over()
        if self.request.is_global and not self._agreed:
            self._wait_for_all_hosts()
        with self.turn(self.request.size, self.timeout):
            return self._hand_out()

    def close(self) -> None:
        """Ends the iterator and its thread. Dropping it does the same."""
        self._closed = True
        self._wanted.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _hand_out(self) -> Any:
        self._stop_if_over()
        if self._is_stale(self._drawn_at):
            self._on_host.clear()
            self._on_device.clear()
        if not self._on_device:
            if not self._on_host:
                self._collect()
            budget = _GROUP_BYTES // self.request.form.stack
            group = min(_fit(self._on_host[0], budget, self.request.unpack), _GROUP_BATCHES)
            # Each size is compiled. Hosts must all run the same programs, in the same order.
            size = group if len(self._on_host) >= group and not self.request.placement else 1
            drawn = [self._on_host.popleft() for _ in range(size)]
            self._on_device += deliver(drawn, self.request, self.drawer.settings.relabel)
        return self._on_device.popleft()

    def _collect(self) -> None:
        """Waits for the next pass, and orders the one after it."""
        while not self._on_host:
            if self._next_pass is None:
                self._wait_for_data()
                self._order()
            assert self._next_pass is not None
            waited = not self._next_pass.done()
            self._wanted.set()
            if waited and not wait([self._next_pass], self.timeout).done:
                raise TimeoutError(f"Waited {self.timeout} s for rows. The disk may have stalled.")
            finished, self._next_pass = self._next_pass, None
            try:
                self._drawn_at, drawn = finished.result()
            except NotReady:
                continue
            if waited:  # What was drawn while the consumer waited is as fresh as can be had.
                most = min(_fit(drawn[0], _PASS_BYTES, False), self.prefetch // 2)
                self._pass_size = min(self._pass_size * 2, max(most, 1))
            elif self._is_stale(self._drawn_at):
                self._pass_size = 1
                continue
            self._on_host += drawn
            if not waited:
                self._wanted.clear()
        self._order()

    def _order(self) -> None:
        arguments = (self.drawer, self.dice, self.request, self._pass_size)
        self._next_pass = self._pool.submit(_draw_pass, self._wanted, *arguments)

    def _wait_for_data(self) -> None:
        drawer, form = self.drawer, self.request.form
        try:
            drawer.feed.wait_for(lambda: drawer.can_draw(form), self.timeout, "data")
        except TimeoutError:
            drawer.feed.check()
            reason = drawer.not_ready(form)
            raise SampleTimeout(f"Waited {self.timeout} s for a batch. {reason}") from None
        self._stop_if_over()

    def _wait_for_all_hosts(self) -> None:
        """All hosts go on together, or give up together."""
        deadline = time.monotonic() + (math.inf if self.timeout is None else self.timeout)
        while not self._agreed:
            self.drawer.feed.check()
            ready = self.drawer.can_draw(self.request.form)
            self._agreed, patient = on_all_hosts(ready, time.monotonic() < deadline)
            if not (self._agreed or patient):
                raise SampleTimeout(f"Waited {self.timeout} s for every host to have rows to draw.")
            time.sleep(0 if self._agreed else _POLL_SECONDS)

    def _stop_if_over(self) -> None:
        if self.drawer.feed.stopped:
            self.close()
        if self._closed:
            raise StopIteration

    def _is_stale(self, drawn_at: int) -> bool:
        """Whether more than an eighth of the steps held have come since."""
        held = sum(source.view.steps for source in self.drawer.feed.sources())
        return 8 * (_added(self.drawer) - drawn_at) > held


class Passes(Iterator[Any]):
    """The batches of `passes`. A call that is refused takes none of them."""

    def __init__(self, jobs: Iterator[Callable[[], Drawn]], finish: Callable[[Drawn], Any]) -> None:
        self._owner, self._batches = Owner(), _one_ahead(jobs, finish)

    def __next__(self) -> Any:
        self._owner.check("next(passes)")
        return next(self._batches)

    def close(self) -> None:
        """Ends the iterator and its thread. Dropping it does the same."""
        self._batches.close()


def _one_ahead(
    jobs: Iterator[Callable[[], Drawn]], finish: Callable[[Drawn], Any]
) -> Generator[Any, None, None]:
    """Each job's finished result, while a thread runs the next."""
    with _new_pool() as pool:
        ahead = pool.submit(next(jobs))
        for job in jobs:
            drawn, ahead = ahead, pool.submit(job)
            yield finish(drawn.result())
        yield finish(ahead.result())


def _draw_pass(
    wanted: threading.Event, drawer: Drawer, dice: Dice, request: Request, count: int
) -> tuple[int, list[Drawn]]:
    wanted.wait(HEAD_START)
    return _added(drawer), drawer.draw(dice, request, count)


def _added(drawer: Drawer) -> int:
    return sum(view.lanes.time * view.schema.lanes for view, _, _ in drawer.feed.sources())


def _fit(drawn: Drawn, budget: int, unpacked: bool) -> int:
    """How many batches like this one fit in `budget` bytes."""
    leaves = jax.tree.leaves(drawn, is_leaf=is_packed if unpacked else None)
    return floor_pow2(budget // sum(x.size * x.dtype.itemsize for x in leaves))
