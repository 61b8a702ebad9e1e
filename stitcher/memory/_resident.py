"""How much memory this process holds."""

import ctypes
import gc

import psutil


def held() -> int:
    """Resident bytes, once the allocator has given back what is free."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return resident()


def resident() -> int:
    """Without the steps that are replayed, which are mapped from files."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
