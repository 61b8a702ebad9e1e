"""Runs a few jobs in parallel, on a shared thread pool.

That uses more cores, and it also hides the GIL: beside a busy thread, jobs that each wait 5 ms to
get it back then wait at the same time.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")

_THREADS_BYTES = 2**20  # For less, waking a thread costs more than it saves.
_MOST_PART_BYTES = 2**22  # The allocator keeps a part's scratch memory for each thread.
_GIL_THREADS = 8  # Worth having on any machine, for jobs that wait for the GIL.
_NAME = "stitcher-codec"
_MEETING_SECONDS = 0.02
# It starts threads as they are needed, for a writer and a few samplers at once.
_POOL = ThreadPoolExecutor(2 * max(_GIL_THREADS, os.cpu_count() or 1), _NAME)
_limit: int | None = None


def set_threads(count: int | None) -> None:
    """Limits the threads that compress or decode for one call, in all buffers of this process.

    Args:
        count: `None`, the default, uses every core that the process may run on.
    """
    global _limit
    if count is not None and (type(count) is not int or count < 1):
        raise ValueError(f"The number of threads must be at least 1, or None, not {count!r}.")
    _limit = count


def limit() -> int | None:
    return _limit


def cores() -> int:
    """Into how many parts one large job is worth splitting."""
    if hasattr(os, "sched_getaffinity"):
        return _limit or len(os.sched_getaffinity(0))
    return _limit or os.cpu_count() or 1


def parts(count: int, size: int, *, among: int = 1) -> list[slice]:
    """Cuts `count` items of `size` bytes into parts that keep every core busy, and stay small.

    Args:
        among: How many such lists share the cores.
    """
    busy = min(-(-cores() // among), count * size // _THREADS_BYTES)
    step = -(-count // max(busy, -(-count * size // _MOST_PART_BYTES)))
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def run_all(jobs: Sequence[Callable[[], T]], *, nbytes: int) -> list[T]:
    """Runs the jobs and returns their results. Idle helpers take some if `nbytes` is large.

    The caller runs the first, which should be the largest: the allocator keeps, for each thread,
    about the most that it has ever used.
    """
    todo, results, errors = deque(range(1, len(jobs))), dict[int, T](), list[Exception]()

    def run(i: int) -> None:
        try:
            results[i] = jobs[i]()
        except Exception as error:
            errors.append(error)

    def work() -> None:
        with contextlib.suppress(IndexError):
            while not errors:
                run(todo.popleft())

    helpers, threads = [], _limit or max(_GIL_THREADS, cores())
    with contextlib.suppress(RuntimeError):  # The pool refuses work while Python exits.
        for _ in range(min(threads, len(jobs)) - 1 if nbytes >= _THREADS_BYTES else 0):
            helpers.append(_POOL.submit(work))
    if jobs:
        run(0)
    work()
    wait([helper for helper in helpers if not helper.cancel()])
    try:
        if errors:
            raise errors[0]
    finally:  # Otherwise a cycle through tracebacks would keep the jobs' data alive.
        errors.clear()
    return [results[i] for i in range(len(jobs))]


def run_waiting(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """`run_all` for jobs that wait for a disk, and so gain from threads at any size."""
    return run_all(jobs, nbytes=_THREADS_BYTES)


def on_each_helper(job: Callable[[], None]) -> None:
    """Runs a job that cannot fail on every helper that is idle, and waits a moment for that."""
    count = sum(thread.name.startswith(f"{_NAME}_") for thread in threading.enumerate())
    all_done = threading.Barrier(count + 1, timeout=_MEETING_SECONDS)

    def meet() -> None:
        with contextlib.suppress(threading.BrokenBarrierError):
            all_done.wait()

    def run() -> None:
        job()
        meet()  # Otherwise one helper could run every copy of the job.

    with contextlib.suppress(RuntimeError):
        for _ in range(count):
            _POOL.submit(run)
        meet()
