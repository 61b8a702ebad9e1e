"""Hints to glibc's allocator, which gives freed memory back both too soon and too late.

Each thread allocates from an *arena* of its own. None of these changes a setting of the allocator.
"""

import ctypes
import functools
import mmap
import sys
import threading
import weakref

import numpy as np
import psutil

from stitcher_storage.parallel import in_background, on_each_helper

_BLOCK_BYTES = 2**24  # As large as a shard. Twice that would hold 200 MB more, on two cores.
_SLIGHT_BYTES = 2**22  # Not worth the 10 ms that `give_back` takes.

_batches = 0  # Since the way of sampling last changed.
_resident = 0  # After the last `give_back`.
_thread = threading.local()


def reuse_large_blocks() -> None:
    """Makes glibc reuse a freed batch's memory for the next. Fresh pages double a batch's time.

    Each of glibc's arenas keeps up to twice the largest block that the process has freed, unless
    the user has set its thresholds. So this allocates a large block and frees it untouched.
    """
    np.empty(_BLOCK_BYTES, np.uint8)
    restart_count()


def trim() -> None:
    """Gives free memory back to the system, but for that at the end of other threads' arenas."""
    if glibc := _glibc():
        glibc.malloc_trim(ctypes.c_size_t(0))


def count_batch() -> None:
    """Trims after the 1st batch, the 4th, the 16th and so on, which soon costs nothing.

    The compiler and the first batches leave holes that later ones do not use: 70 MB of them,
    for Craftax batches of 256.
    """
    global _batches
    _batches = count = _batches + 1
    if count.bit_count() == 1 and count.bit_length() % 2:
        in_background(trim)


def restart_count() -> None:
    global _batches
    _batches = 0


def shrink_arena() -> None:
    """Gives back the free end of this thread's arena: allocates it, and discards its pages."""
    if glibc := _glibc():
        size, page = _BLOCK_BYTES - 2**17, mmap.PAGESIZE  # A larger block may not come from there.
        for block in filter(None, [glibc.malloc(ctypes.c_size_t(size)) for _ in range(4)]):
            whole_pages = ctypes.c_void_p(block + -block % page), ctypes.c_size_t(size - page)
            glibc.madvise(*whole_pages, mmap.MADV_DONTNEED)
            glibc.free(ctypes.c_void_p(block))


def give_back() -> None:
    """`trim`, and shrinks the arenas of this thread and of the codec threads.

    Those keep up to 100 MB after raw Craftax batches. It takes locks, so no finalizer may call it.
    """
    global _resident
    if _glibc() and abs(psutil.Process().memory_info().rss - _resident) > _SLIGHT_BYTES:
        on_each_helper(shrink_arena)
        _shrink_and_trim()
        _resident = psutil.Process().memory_info().rss


class TrimWhenFreed:
    """As an object's last attribute, it trims once the others are freed."""

    def __init__(self) -> None:
        weakref.finalize(self, _shrink_and_trim).atexit = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return TrimWhenFreed, ()


def trim_when_thread_ends() -> None:
    _thread.trim = TrimWhenFreed()


def _shrink_and_trim() -> None:
    shrink_arena()
    trim()


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if sys.platform != "linux" or not hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        return None
    library.malloc.restype = ctypes.c_void_p
    return library
