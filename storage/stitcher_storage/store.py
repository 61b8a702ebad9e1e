"""A set of arrays that grow, shrink and are published together.

On disk the order is always: shards, each array's `zarr.json`, the commit, then deletions. A
shard that is rewritten keeps every committed row. So the last commit is whole at every moment.
"""

import importlib
import json
import threading
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import NDArray

from stitcher_storage.array import Array
from stitcher_storage.commit import Commit, Extent, Mark, group_file
from stitcher_storage.errors import DamagedStore
from stitcher_storage.files import ShardFiles
from stitcher_storage.folder import METADATA, Folder
from stitcher_storage.layout import Layout
from stitcher_storage.parallel import run_all

if TYPE_CHECKING:
    import zarr

_WRITE_BYTES = 2**26  # How much is handed to the disk at once.
_PLAUSIBLE_LOSS = 1024  # With this many files of an array missing, the commit is not believed.


class Store:
    """The writing side of a store, for one thread. Other threads read the values in `arrays`.

    `Store()` is an empty store in RAM.

    Attributes:
        arrays: The current arrays. Each change makes a new mapping of new values.
        writer: The random name that this object signs its commits with.
        deleting: Held while files are deleted. A reader that holds it is never overtaken.
    """

    def __init__(self) -> None:
        importlib.import_module("tensorstore")  # Now, and not on a thread while Python exits.
        self.folder: Folder | None = None
        self.arrays: Mapping[str, Array] = {}
        self.deleting = threading.Lock()
        self.writer = uuid.uuid4().hex
        self._last = Commit()

    @classmethod
    def on_disk(cls, folder: Folder, commit: Commit) -> Self:
        """Continues a claimed folder from `commit`, and removes all that lies outside it.

        Args:
            commit: The folder's commit, a rolled-back form of it, or `Commit()` for a new store.
        """
        store = cls()
        store.folder = folder
        store._last = commit.followed_by(store.writer, commit.arrays, commit.attributes)
        arrays, unused = {}, []
        for name, array in open_arrays(folder, commit).items():
            layout, files = array.layout, store._files(name, array.layout)
            assert files
            blocks = layout.blocks(array.start, array.stop)
            sizes = files.sizes(range(blocks.start, array.stop // layout.shard_rows))
            arrays[name] = replace(array.reopened(sizes), files=files)
            shards = {key for key in folder.names(name) if key.startswith("c.")}
            stale = shards - set(layout.keys(blocks))
            unused += [f"{name}/{key}" for key in stale]
        store.arrays = arrays
        folder.write({METADATA: store._last.to_file()})  # First, as a rollback takes rows away.
        _write_arrays(folder, arrays, groups=True)
        folder.delete(unused)
        return store

    def create(self, layouts: Mapping[str, Layout], attributes: Mapping[str, Any]) -> None:
        """Adds the arrays, empty, and commits them."""
        for name, layout in layouts.items():
            self.add_array(name, layout)
        self.commit(attributes)

    def add_array(self, name: str, layout: Layout) -> None:
        """Adds an empty array. The next commit publishes it."""
        if self.folder:
            self.folder.make_folders([name])
        self.arrays = {**self.arrays, name: Array.empty(layout, self._files(name, layout))}

    def append(self, rows: Mapping[str, Sequence[NDArray[Any]]]) -> None:
        """Appends pieces to arrays, by name. On disk, full shards are written at once."""
        jobs = [partial(self.arrays[name].append, pieces) for name, pieces in rows.items()]
        size = sum(piece.nbytes for pieces in rows.values() for piece in pieces)
        grown = dict(zip(rows, run_all(jobs, nbytes=size), strict=True))
        if self.folder:
            files: dict[str, bytes] = {}
            for name, array in grown.items():
                grown[name], spilled = array.spill()
                files |= {f"{name}/{key}": file for key, file in spilled.items()}
            self.folder.write(files)
        self.arrays = {**self.arrays, **grown}

    def evict(self, starts: Mapping[str, int]) -> None:
        """Drops the rows before these. On disk, their files go with the next commit."""
        self.arrays = {n: array.drop_before(starts.get(n, 0)) for n, array in self.arrays.items()}

    def evicted_files(self) -> list[str]:
        """The files that the next commit will delete."""
        keys = []
        for name, (layout, start, _) in self._last.arrays.items() if self.folder else ():
            blocks = range(start // layout.shard_rows, self.arrays[name].start // layout.shard_rows)
            keys += [f"{name}/{key}" for key in layout.keys(blocks)]
        return keys

    def commit(self, attributes: Mapping[str, Any]) -> Mark:
        """Publishes every row so far, with `attributes`. On disk, it is durable on return."""
        jobs = [array.settled for array in self.arrays.values()]
        size = sum(array.tail.nbytes for array in self.arrays.values())
        self.arrays = dict(zip(self.arrays, run_all(jobs, nbytes=size), strict=True))
        commit = self._last.followed_by(self.writer, _extents(self.arrays), attributes)
        if self.folder:
            stops = self._last.mark.stops
            grown = {n: array for n, array in self.arrays.items() if array.stop != stops.get(n)}
            _write_arrays(self.folder, grown, groups=stops.keys() != self.arrays.keys())
            self.folder.write({METADATA: commit.to_file()})
            if evicted := self.evicted_files():
                with self.deleting:
                    self.folder.delete(evicted)
        self._last = commit
        return commit.mark

    def save(self, folder: Folder) -> None:
        """Copies a store in RAM, just committed, to a claimed and empty folder."""
        Store.on_disk(folder, Commit())  # Cut short, the copy is an empty store.
        _write_arrays(folder, self.arrays, groups=True)
        folder.write({METADATA: self._last.to_file()})

    def _files(self, name: str, layout: Layout) -> ShardFiles | None:
        if self.folder is None:
            return None
        return ShardFiles(self.folder, name, layout, self._last.mark, cached=True)


def open_arrays(folder: Folder, commit: Commit) -> dict[str, Array]:
    """The arrays of a commit, for reading. It takes no lock and reads no shard."""
    arrays = {}
    for name, (layout, start, stop) in commit.arrays.items():
        claimed = len(layout.blocks(start, stop)) * layout.shards_across
        if claimed > _PLAUSIBLE_LOSS and claimed > 2 * len(folder.names(name)):
            raise DamagedStore(
                f"{folder.path / METADATA} claims {stop - start:,} rows of {name} in "
                f"{claimed:,} files, but most of those do not exist."
            )
        files = ShardFiles(folder, name, layout, commit.mark, cached=False)
        arrays[name] = Array.on_disk(files, start, stop)
    return arrays


def as_zarr(arrays: Mapping[str, Array], attributes: Mapping[str, Any]) -> "zarr.Group":
    """Arrays in RAM as a read-only zarr-python group of the bytes that `save` would write."""
    import zarr.buffer.cpu  # Slow to import, and needed for nothing else.

    files = _metadata(arrays, groups=True)
    files[METADATA] = Commit().followed_by("ram", _extents(arrays), attributes).to_file()
    for name, array in arrays.items():
        files |= {f"{name}/{key}": file for key, file in array.resident_files()}
    memory: dict[str, Any] = {k: zarr.buffer.cpu.Buffer.from_bytes(f) for k, f in files.items()}
    return zarr.open_group(zarr.storage.MemoryStore(memory, read_only=True), mode="r")


def _extents(arrays: Mapping[str, Array]) -> dict[str, Extent]:
    return {name: Extent(array.layout, array.start, array.stop) for name, array in arrays.items()}


def _metadata(arrays: Mapping[str, Array], *, groups: bool) -> dict[str, bytes]:
    """The `zarr.json` of each array and, if asked, of the groups between them and the root."""
    files = {}
    for name, array in arrays.items():
        group, _, base = name.rpartition("/")
        files[f"{name}/{METADATA}"] = json.dumps(array.layout.metadata(array.stop, base)).encode()
        if group and groups:
            files[f"{group}/{METADATA}"] = group_file({})
    return files


def _write_arrays(folder: Folder, arrays: Mapping[str, Array], *, groups: bool) -> None:
    """Writes the shards that are in memory, then the metadata."""
    if groups:
        folder.make_folders(arrays)
    files: dict[str, bytes] = {}
    size = 0
    for name, array in arrays.items():
        for key, file in array.resident_files():
            files[f"{name}/{key}"] = file
            size += len(file)
            if size > _WRITE_BYTES:
                folder.write(files)
                files, size = {}, 0
    folder.write(files)
    folder.write(_metadata(arrays, groups=groups))
