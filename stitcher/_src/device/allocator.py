"""Two hints to glibc's allocator, which gives freed memory back both too soon and too late."""

import ctypes
import functools
import sys
from collections.abc import Callable

import numpy as np

_BLOCK_BYTES = 2**24  # As large as a shard. Twice that would hold 200 MB more, on two cores.


def reuse_large_blocks() -> None:
    """Makes glibc reuse a freed batch's memory for the next. Fresh pages double a batch's time.

    Each of glibc's arenas keeps up to twice the largest block that the process has freed, unless
    the user has set its thresholds. So this allocates a large block and frees it untouched.
    """
    np.empty(_BLOCK_BYTES, np.uint8)


def trim() -> None:
    """Gives free memory back to the system. Each codec thread's arena would stay at its peak."""
    if function := _malloc_trim():
        function(ctypes.c_size_t(0))


@functools.cache
def _malloc_trim() -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
