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
from stitcher_storage.directory import METADATA, Directory
from stitcher_storage.errors import DamagedStore
from stitcher_storage.files import ShardFiles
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
        self.directory: Directory | None = None
        self.arrays: Mapping[str, Array] = {}
        self.deleting = threading.Lock()
        self.writer = uuid.uuid4().hex
        self._last = Commit()

    @classmethod
    def on_disk(cls, directory: Directory, commit: Commit) -> Self:
        """Continues a claimed folder from `commit`, and removes all that lies outside it.

        Args:
            commit: The folder's commit, a rolled-back form of it, or `Commit()` for a new store.
        """
        store = cls()
        store.directory = directory
        store._last = commit.followed_by(store.writer, commit.arrays, commit.attributes)
        arrays, litter = {}, []
        for name, array in open_arrays(directory, commit).items():
            layout, files = array.layout, store._files(name, array.layout)
            assert files
            blocks = layout.blocks(array.start, array.stop)
            sizes = files.sizes(range(blocks.start, array.stop // layout.shard_rows))
            arrays[name] = replace(array.reopened(sizes), files=files)
            shards = {key for key in directory.names(name) if key.startswith("c.")}
            stale = shards - set(layout.keys(blocks))
            litter += [f"{name}/{key}" for key in stale]
        store.arrays = arrays
        directory.write({METADATA: store._last.to_file()})  # First, as a rollback takes rows away.
        _write_arrays(directory, arrays, groups=True)
        directory.delete(litter)
        return store

    def create(self, layouts: Mapping[str, Layout], attributes: Mapping[str, Any]) -> None:
        """Adds the arrays, empty, and commits them."""
        self.arrays = {
            name: Array.empty(layout, self._files(name, layout)) for name, layout in layouts.items()
        }
        self.commit(attributes)

    def append(self, rows: Mapping[str, Sequence[NDArray[Any]]]) -> None:
        """Appends pieces to arrays, by name. On disk, full shards are written at once."""
        jobs = [partial(self.arrays[name].append, pieces) for name, pieces in rows.items()]
        size = sum(piece.nbytes for pieces in rows.values() for piece in pieces)
        grown = dict(zip(rows, run_all(jobs, nbytes=size), strict=True))
        if self.directory:
            files: dict[str, bytes] = {}
            for name, array in grown.items():
                grown[name], spilled = array.spill()
                files |= {f"{name}/{key}": file for key, file in spilled.items()}
            self.directory.write(files)
        self.arrays = {**self.arrays, **grown}

    def evict(self, starts: Mapping[str, int]) -> None:
        """Drops the rows before these. On disk, their files go with the next commit."""
        self.arrays = {n: array.drop_before(starts.get(n, 0)) for n, array in self.arrays.items()}

    def litter(self) -> list[str]:
        """The files that the next commit will delete."""
        keys = []
        for name, (layout, start, _) in self._last.arrays.items() if self.directory else ():
            blocks = range(start // layout.shard_rows, self.arrays[name].start // layout.shard_rows)
            keys += [f"{name}/{key}" for key in layout.keys(blocks)]
        return keys

    def commit(self, attributes: Mapping[str, Any]) -> Mark:
        """Publishes every row so far, with `attributes`. On disk, it is durable on return."""
        jobs = [array.settled for array in self.arrays.values()]
        size = sum(array.tail.nbytes for array in self.arrays.values())
        self.arrays = dict(zip(self.arrays, run_all(jobs, nbytes=size), strict=True))
        commit = self._last.followed_by(self.writer, _extents(self.arrays), attributes)
        if self.directory:
            stops = self._last.mark.stops
            grown = {n: array for n, array in self.arrays.items() if array.stop != stops.get(n)}
            _write_arrays(self.directory, grown, groups=not stops)
            self.directory.write({METADATA: commit.to_file()})
            if litter := self.litter():
                with self.deleting:
                    self.directory.delete(litter)
        self._last = commit
        return commit.mark

    def save(self, directory: Directory) -> None:
        """Copies a store in RAM, just committed, to a claimed and empty folder."""
        Store.on_disk(directory, Commit())  # Cut short, the copy is an empty store.
        _write_arrays(directory, self.arrays, groups=True)
        directory.write({METADATA: self._last.to_file()})

    def _files(self, name: str, layout: Layout) -> ShardFiles | None:
        if self.directory is None:
            return None
        return ShardFiles(self.directory, name, layout, self._last.mark, cached=True)


def open_arrays(directory: Directory, commit: Commit) -> dict[str, Array]:
    """The arrays of a commit, for reading. It takes no lock and reads no shard."""
    arrays = {}
    for name, (layout, start, stop) in commit.arrays.items():
        claimed = len(layout.blocks(start, stop)) * layout.shards_across
        if claimed > _PLAUSIBLE_LOSS and claimed > 2 * len(directory.names(name)):
            raise DamagedStore(
                f"{directory.path / METADATA} claims {stop - start:,} rows of {name} in "
                f"{claimed:,} files, but most of those do not exist."
            )
        files = ShardFiles(directory, name, layout, commit.mark, cached=False)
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


def _write_arrays(directory: Directory, arrays: Mapping[str, Array], *, groups: bool) -> None:
    """Writes the shards that are in memory, then the metadata."""
    if groups:
        directory.make_folders(arrays)
    files: dict[str, bytes] = {}
    size = 0
    for name, array in arrays.items():
        for key, file in array.resident_files():
            files[f"{name}/{key}"] = file
            size += len(file)
            if size > _WRITE_BYTES:
                directory.write(files)
                files, size = {}, 0
    directory.write(files)
    directory.write(_metadata(arrays, groups=groups))
