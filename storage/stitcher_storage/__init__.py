"""Append-only, sharded Zarr v3 arrays in RAM or on disk, published by one commit record.

This package deals in rows, lanes and bytes, and knows nothing of JAX or of episodes. It is internal
to `stitcher`, whose interface is the supported one.
"""

from stitcher_storage.array import Array, Cells, read_all
from stitcher_storage.commit import FORMAT_VERSION, Commit, Mark
from stitcher_storage.directory import Directory
from stitcher_storage.errors import DamagedStore, Evicted, StoreLocked
from stitcher_storage.folder import Folder, Url
from stitcher_storage.layout import Layout, floor_pow2
from stitcher_storage.locations import Location, local_path, locate
from stitcher_storage.parallel import set_threads
from stitcher_storage.retention import Retention
from stitcher_storage.store import Store, as_zarr, open_arrays

__all__ = [
    "FORMAT_VERSION",
    "Array",
    "Cells",
    "Commit",
    "DamagedStore",
    "Directory",
    "Evicted",
    "Folder",
    "Layout",
    "Location",
    "Mark",
    "Retention",
    "Store",
    "StoreLocked",
    "Url",
    "as_zarr",
    "floor_pow2",
    "local_path",
    "locate",
    "open_arrays",
    "read_all",
    "set_threads",
]
