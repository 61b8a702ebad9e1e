"""Reads the stretches of a refill on all cores, and those of the next while the learner runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from stitcher._src.base.arrays import NamedArrays
from stitcher._src.base.errors import NotReady
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.base.timing import HEAD_START
from stitcher._src.read import widths
from stitcher._src.read.host_sampler import HostSampler, SafeFrom, Share, merge
from stitcher._src.read.pool import records
from stitcher._src.read.pool.layout import PoolLayout
from stitcher._src.read.pool.pieces import Piece, Send
from stitcher._src.read.pool.stretches import read_stretches
from stitcher_storage import Evicted, parallel

_AHEAD_BYTES = 2**28  # The most that is read ahead for a pool.
_AHEAD_POOLS = 4  # For so many layouts, those that were refilled last.

_Job: TypeAlias = Callable[[], Piece]


class _Ahead(NamedTuple):
    send: Send
    pieces: "Future[list[Piece]]"
    wanted: threading.Event


class Feeder:
    """Gives new stretches for the pools of one sampler. It is thread-safe.

    All that is random is decided before a call returns, on the snapshots of that moment. So what
    is read does not depend on how fast the threads are.

    Attributes:
        slots: Those of the last pool that was made or refilled. A checkpoint keeps them, so that
            the template for a saved pool has its shapes.
    """

    def __init__(self, sampler: HostSampler, random: RandomStream) -> None:
        self._sampler, self._random = sampler, random
        self._thread = ThreadPoolExecutor(1, "stitcher-pool")
        self._lock = threading.Lock()
        self._ahead: dict[PoolLayout, _Ahead] = {}
        self._restored: list[NamedArrays] = []  # What was read ahead before a checkpoint.
        self.slots: widths.Slots = {}

    def __reduce__(self) -> tuple[type, tuple[HostSampler, RandomStream]]:
        return Feeder, (self._sampler, self._random)

    def fill(self, layout: PoolLayout, count: int, send: Send) -> Iterator[list[Piece]]:
        """`count` stretches for each shard, drawn now. They are read a few pieces at a time.

        Raises:
            NotReady: There is nothing to draw.
            Outgrown: Some rows have too many exceptions for this layout.
        """
        with self._lock:
            self._ahead.pop(layout, None)  # Those are older than these, and must not follow them.
        self._take_restored(layout)
        for size in _sizes(count, min(2 * parallel.cores() * layout.piece, _most(layout))):
            yield self._read_now(layout, size, send)

    def refill(self, layout: PoolLayout, count: int, send: Send) -> Iterator[list[Piece]]:
        """`fill`, but first with what the last refill read ahead. It then reads ahead in turn.

        Up to `_AHEAD_BYTES` come as one group, so that an error leaves the pool as it was.
        """
        pieces, missing = [], count
        for piece in self._take_ahead(layout, send):
            if size := min(piece.size, missing):
                pieces.append(piece._replace(size=size))
                missing -= size
        most = _most(layout)
        for size in _sizes(missing, most):
            if sum(piece.size for piece in pieces) + size > most:
                yield pieces
                pieces = []
            pieces += self._read_now(layout, size, send)
        self._read_ahead(layout, min(count, most), send)
        yield pieces

    def forget(self) -> None:
        """Drops all that was read ahead."""
        with self._lock:
            self._ahead.clear()
            self._restored.clear()

    def save(self, timeout: float | None) -> list[NamedArrays]:
        """A record of what each pool has read ahead, which stays as it is for its next refill."""
        with self._lock:
            saved, reads = list(self._restored), list(self._ahead.items())
        for layout, ahead in reads:
            ahead.wanted.set()
            if not wait([ahead.pieces], timeout).done:
                raise TimeoutError(
                    f"Waited {timeout} s for the rows of a pool's next refill. The device or the "
                    "disk may have stalled. Try again, with a longer timeout."
                )
            if not ahead.pieces.exception():  # That is for the refill to raise.
                pieces, description = ahead.pieces.result(), self._describe(layout)
                saved.append(records.to_record(pieces, layout, ahead.send, description))
        return saved[-_AHEAD_POOLS:]

    def restore(self, saved: Sequence[NamedArrays]) -> None:
        """Keeps each record of `save` for the first refill of a pool like its own."""
        with self._lock:
            self._restored = list(saved)

    def _take_ahead(self, layout: PoolLayout, send: Send) -> list[Piece]:
        with self._lock:
            ahead = self._ahead.pop(layout, None)
        if ahead and ahead.send == send:
            ahead.wanted.set()
            with contextlib.suppress(Evicted):  # By the writer of another process.
                return ahead.pieces.result()
        if record := self._take_restored(layout):
            return records.to_pieces(record, layout, send)
        return []

    def _take_restored(self, layout: PoolLayout) -> NamedArrays | None:
        with self._lock:
            for i, record in enumerate(self._restored):
                if records.is_for(record, self._describe(layout)):
                    return self._restored.pop(i)
        return None

    def _describe(self, layout: PoolLayout) -> str:
        return records.describe(layout, unfinished=bool(self._sampler.selector.unfinished))

    def _read_ahead(self, layout: PoolLayout, count: int, send: Send) -> None:
        wanted = threading.Event()
        with contextlib.suppress(NotReady, widths.Outgrown), contextlib.ExitStack() as files:
            files.enter_context(self._sampler.provider.hold())
            jobs = self._jobs(layout, count, send, {})
            pieces = self._thread.submit(_run_soon, jobs, wanted)
            pieces.add_done_callback(partial(_release, files.pop_all()))
            with self._lock:
                self._ahead[layout] = _Ahead(send, pieces, wanted)
                for oldest in list(self._ahead)[:-_AHEAD_POOLS]:
                    del self._ahead[oldest]

    def _read_now(self, layout: PoolLayout, count: int, send: Send) -> list[Piece]:
        def attempt(safe_from: SafeFrom) -> list[Piece]:
            return parallel.run_on_cores(self._jobs(layout, count, send, safe_from))

        with contextlib.suppress(Evicted), self._sampler.provider.hold():
            return attempt({})
        return self._sampler.retry(attempt)

    def _jobs(self, layout: PoolLayout, count: int, send: Send, safe_from: SafeFrom) -> list[_Job]:
        """For each piece, a function that reads and sends it."""
        jobs: list[_Job] = []
        with self._sampler.candidates(layout.spec, safe_from) as rows:
            layout.check_source(rows.stores[0].snapshot.schema, self._sampler.relabel)
            widths.check_fit([store.snapshot for store in rows.stores], layout.schema)
            read = partial(_read, layout, send, self._sampler.selector.unfinished, rows.total)
            for size in _sizes(count, layout.piece):
                random = self._random.split()
                shares = rows.select(random.uniform(size * layout.local_shards, 1)[:, 0])
                jobs.append(partial(read, shares, random))
        return jobs


def _read(
    layout: PoolLayout,
    send: Send,
    unfinished: bool,
    host_rows: float,
    shares: Sequence[Share],
    random: RandomStream,
) -> Piece:
    parts = [read_stretches(x.store, x.rows, random, layout, unfinished=unfinished) for x in shares]
    stretches = layout.narrowed(merge(shares, parts))
    count = len(stretches.size)
    if layout.is_global:
        stretches = stretches._replace(host_rows=np.full(count, host_rows, np.float32))
    return send(Piece(stretches, count // layout.local_shards))


def _most(layout: PoolLayout) -> int:
    """The stretches for each shard that may be under way at once: a whole number of pieces."""
    piece_bytes = layout.piece * layout.stretch_bytes * layout.local_shards
    return max(_AHEAD_BYTES // piece_bytes, 1) * layout.piece


def _sizes(count: int, most: int) -> list[int]:
    """Cuts a count into parts of `most`, and a rest."""
    return [min(most, count - done) for done in range(0, count, most)]


def _run_soon(jobs: Sequence[_Job], wanted: threading.Event) -> list[Piece]:
    wanted.wait(HEAD_START)
    return parallel.run_on_cores(jobs)


def _release(files: contextlib.ExitStack, _: object) -> None:
    files.close()
