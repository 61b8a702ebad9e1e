"""Hints to glibc's allocator, which returns freed memory to the OS both too soon and too late."""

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
    """Makes glibc reuse a freed batch's pages. A batch of several large leaves is twice as fast.

    glibc keeps up to twice the largest block that the process has freed, unless the user has set
    its thresholds. So this allocates a large block and frees it untouched.
    """
    np.empty(_BLOCK_BYTES, np.uint8)


def trim() -> None:
    """Returns free memory to the OS: 40 MB, after filling a small buffer from raw segments."""
    if glibc := _glibc():
        glibc.malloc_trim(ctypes.c_size_t(0))


def give_back() -> None:
    """Like `trim`, but also frees the heaps of this thread and the codec threads.

    A closed buffer of Craftax rows keeps 45 MB less. It takes locks, so no finalizer may call it.
    """
    global _resident
    if _glibc() and abs(psutil.Process().memory_info().rss - _resident) > _SLIGHT_BYTES:
        on_each_helper(_shrink_arena)
        _shrink_and_trim()
        _resident = psutil.Process().memory_info().rss


class TrimWhenFreed:
    """Trims when it is freed. Make it an object's last attribute, so the others are freed first."""

    def __init__(self) -> None:
        weakref.finalize(self, _shrink_and_trim).atexit = False


def _shrink_and_trim() -> None:
    _shrink_arena()
    trim()


def _shrink_arena() -> None:
    """Releases the free end of this thread's heap, by allocating it and discarding its pages."""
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
