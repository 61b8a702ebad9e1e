"""Hints to glibc's allocator, which gives freed memory back both too soon and too late."""

import ctypes
import sys
import weakref

import numpy as np


def reuse_large_blocks() -> None:
    """Has a freed batch's pages serve the next. One of several large leaves is then twice as fast.

    glibc keeps up to twice the largest block that the process has freed, unless the user has set
    its thresholds. So this allocates a large block and frees it untouched.
    """
    np.empty(2**24, np.uint8)


def trim() -> None:
    """Gives free memory back. After filling a small buffer from raw segments, that is 40 MB."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(ctypes.c_size_t(0))


class TrimWhenFreed:
    """As an object's last attribute, it trims once the others are freed."""

    def __init__(self) -> None:
        weakref.finalize(self, trim).atexit = False
