"""How much memory this process holds."""

import gc

import psutil

from stitcher._src.device import allocator


def held() -> int:
    """Returns resident bytes, after the allocator has returned free memory to the system."""
    gc.collect()
    allocator.trim()
    return resident()


def resident() -> int:
    """Returns resident bytes, without shared pages such as the memory-mapped input steps."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
