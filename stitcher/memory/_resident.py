"""How much memory this process holds."""

import gc

import psutil

from stitcher._src.device import allocator


def held() -> int:
    """Resident bytes, once the allocator has given back what is free."""
    gc.collect()
    allocator.trim()
    return resident()


def resident() -> int:
    """Without the steps that are replayed, which are mapped from files."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
