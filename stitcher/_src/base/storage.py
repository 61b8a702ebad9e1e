"""The names of `stitcher_storage` that users need."""

from stitcher_storage import DamagedStore, Evicted, StoreLocked, set_threads

__all__ = ["DamagedStore", "Evicted", "StoreLocked", "set_threads"]
