"""Hints to glibc's allocator, which gives freed memory back both too soon and too late."""

import ctypes
import functools
import mmap
import sys
import weakref

import numpy as np
import psutil

from stitcher_storage.parallel import on_each_helper

_BLOCK_BYTES = 2**24  # As large as a shard. Twice that would hold 200 MB more, on two cores.
_SLIGHT_BYTES = 2**22  # Not worth the 10 ms that `give_back` takes.

_resident = 0  # After the last `give_back`.


def reuse_large_blocks() -> None:
    """Has a freed batch's pages serve the next. One of several large leaves is then twice as fast.

    glibc keeps up to twice the largest block that the process has freed, unless the user has set
    its thresholds. So this allocates a large block and frees it untouched.
    """
    np.empty(_BLOCK_BYTES, np.uint8)


def trim() -> None:
    """Gives free memory back. After filling a small buffer from raw segments, that is 40 MB."""
    if glibc := _glibc():
        glibc.malloc_trim(ctypes.c_size_t(0))


def give_back() -> None:
    """`trim`, and the free memory of this thread and the codec threads, which that does not reach.

    A closed buffer of Craftax rows keeps 45 MB less. It takes locks, so no finalizer may call it.
    """
    global _resident
    if _glibc() and abs(psutil.Process().memory_info().rss - _resident) > _SLIGHT_BYTES:
        on_each_helper(_shrink_arena)
        _shrink_and_trim()
        _resident = psutil.Process().memory_info().rss


class TrimWhenFreed:
    """As an object's last attribute, it trims once the others are freed."""

    def __init__(self) -> None:
        weakref.finalize(self, _shrink_and_trim).atexit = False


def _shrink_and_trim() -> None:
    _shrink_arena()
    trim()


def _shrink_arena() -> None:
    """Gives back the free end of this thread's own heap: allocates it, and discards its pages."""
    if glibc := _glibc():
        size, page = _BLOCK_BYTES - 2**17, mmap.PAGESIZE  # A larger block may not come from there.
        for block in filter(None, [glibc.malloc(ctypes.c_size_t(size)) for _ in range(4)]):
            whole_pages = ctypes.c_void_p(block + -block % page), ctypes.c_size_t(size - page)
            glibc.madvise(*whole_pages, mmap.MADV_DONTNEED)
            glibc.free(ctypes.c_void_p(block))


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if sys.platform != "linux" or not hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        return None
    library.malloc.restype = ctypes.c_void_p
    return library
