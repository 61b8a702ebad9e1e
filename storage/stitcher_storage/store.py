"""A set of arrays that grow, shrink and are published together.

On disk the order is always: shards, each array's `zarr.json`, the commit, then deletions. A shard
that is rewritten keeps every committed row. So the last commit is readable at every moment.
"""

import importlib
import json
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import NDArray

from stitcher_storage.array import Array
from stitcher_storage.commit import Commit, Extent, Mark, group_file
from stitcher_storage.errors import DamagedStore
from stitcher_storage.files import ShardFiles
from stitcher_storage.folder import METADATA, Folder
from stitcher_storage.layout import MAX_ROWS, Layout
from stitcher_storage.parallel import run_all
from stitcher_storage.retention import Retention
from stitcher_storage.stamp import NOBODY
from stitcher_storage.upgrade import stamped_files

if TYPE_CHECKING:
    import zarr

_WRITE_BYTES = 2**26  # How much is handed to the disk at once.
_PLAUSIBLE_LOSS = 1024  # A commit that claims more files of an array is checked against a listing.


class Store:
    """The writing side of a store, for one thread. Other threads may read `arrays`.

    `Store()` is an empty store in RAM.

    Attributes:
        arrays: The current, immutable arrays. Each change makes a new mapping.
        writer: The random name that this object signs its commits and its files with.
        deleting: A lock held while files are deleted. A reader that holds it loses no file.
        evicted: The evicted shards that have not been deleted yet.
        is_writing: `False` from `opened` until `start_writing`.
    """

    def __init__(self) -> None:
        importlib.import_module("tensorstore")  # Now, and not on a thread while Python exits.
        self.folder: Folder | None = None
        self.arrays: Mapping[str, Array] = {}
        self.deleting = threading.Lock()
        self.writer = uuid.uuid4().hex
        self.evicted = Retention()
        self.is_writing = True
        self._last = Commit()
        self._earlier_writers: dict[str, dict[str, int]] = {}  # See `Extent.trusted`.

    @classmethod
    def opened(cls, folder: Folder, commit: Commit) -> Self:
        """Continues a claimed folder from `commit`, in memory: no file changes yet.

        Args:
            commit: The folder's commit, a rolled-back form of it, or `Commit()` for a new store.
        """
        folder.take_over()
        store = cls()
        store.folder, store.is_writing, store._last = folder, False, commit
        store._earlier_writers = {name: _still_trusted(commit, name) for name in commit.arrays}
        store.arrays = {
            name: store._with_files(name, array.reopened(_first_needed(commit, name)))
            for name, array in open_arrays(folder, commit).items()
        }
        store.evicted = Retention.on_disk(folder, commit)
        return store

    @classmethod
    def in_ram(cls, folder: Folder, commit: Commit) -> Self:
        """Loads a commit into a store in RAM, which continues from it. The folder is only read."""
        store = cls()
        store.arrays = {name: x.in_ram() for name, x in open_arrays(folder, commit).items()}
        own = tuple(x for x in commit.checkpoints if x.generation == commit.mark.generation)
        store._last = replace(commit, checkpoints=own)
        return store

    def start_writing(self) -> None:
        """Publishes the commit that was opened, and deletes the files that it does not use."""
        if self.is_writing or not (folder := self.folder):
            return
        commit, before = self._last, folder.newest_commit() or Commit()
        self._sign(folder)  # First, as a rollback takes rows away.
        self._write_arrays(folder, self.arrays, groups=True)
        self._upgrade(folder)
        dropped = before.arrays.keys() - commit.arrays.keys()
        folder.delete([f"{name}/{key}" for name in dropped for key in folder.names(name)])
        folder.delete(_unused_files(folder, commit))
        self.arrays = {name: self._with_files(name, x) for name, x in self.arrays.items()}
        self.is_writing = True
        self.append(dict.fromkeys(self.arrays, ()))  # For shards that have filled meanwhile.

    def create(self, layouts: Mapping[str, Layout], attributes: Mapping[str, Any]) -> None:
        """Adds the arrays, empty, and commits them."""
        for name, layout in layouts.items():
            self.add_array(name, layout)
        self.commit(attributes)

    def add_array(self, name: str, layout: Layout) -> None:
        """Adds an empty array. The next commit publishes it."""
        array = Array.empty(layout)
        if self.folder:
            self.folder.make_folders([name])
            array = self._with_files(name, array)
        self.arrays = {**self.arrays, name: array}

    def append(self, rows: Mapping[str, Sequence[NDArray[Any]]]) -> None:
        """Appends pieces to arrays, by name. On disk, full shards are written at once."""
        jobs = [partial(self.arrays[name].append, pieces) for name, pieces in rows.items()]
        size = sum(piece.nbytes for pieces in rows.values() for piece in pieces)
        grown = dict(zip(rows, run_all(jobs, nbytes=size), strict=True))
        if self.folder and self.is_writing:
            files: dict[str, bytes] = {}
            for name, array in grown.items():
                grown[name], spilled = array.spill(name, self.writer)
                files |= spilled
            self.folder.write(files)
        self.arrays = {**self.arrays, **grown}

    def evict(self, starts: Mapping[str, int]) -> None:
        """Drops rows before `starts`. The next commit deletes files that no checkpoint keeps."""
        for name, start in starts.items():
            if name in self.arrays:
                self.evicted.take(name, self.arrays[name], start, self._last, self.writer)
        self.arrays = {n: array.drop_before(starts.get(n, 0)) for n, array in self.arrays.items()}

    def commit(self, attributes: Mapping[str, Any], *, keep: int | None = None) -> Mark:
        """Publishes every row so far, with `attributes`. On disk, it is durable on return.

        Args:
            keep: Makes it a checkpoint, and keeps the rows of the newest `keep` checkpoints.
        """
        assert self.is_writing, "only a store that has started writing may commit"
        jobs = [array.settled for array in self.arrays.values()]
        size = sum(array.tail.nbytes for array in self.arrays.values())
        self.arrays = dict(zip(self.arrays, run_all(jobs, nbytes=size), strict=True))
        commit = self._last.followed_by(self.writer, self._extents(), attributes)
        if keep is not None:
            commit = commit.as_checkpoint().keeping(keep)
            self.evicted.keep_only(commit)
        if self.folder:
            stops = self._last.mark.stops
            grown = {n: array for n, array in self.arrays.items() if array.stop != stops.get(n)}
            self._write_arrays(self.folder, grown, groups=stops.keys() != self.arrays.keys())
            self.folder.publish(commit)
            if self.evicted.to_delete:
                with self.deleting:
                    self.folder.delete(self.evicted.to_delete)
                self.evicted.to_delete = []
        self._last = commit
        return commit.mark

    def save(self, folder: Folder) -> None:
        """Copies a store in RAM, just committed, to a claimed and empty folder."""
        Store.opened(folder, Commit()).start_writing()  # If interrupted, the copy is empty.
        self._write_arrays(folder, self.arrays, groups=True)
        _write(folder, self.evicted.files())
        folder.publish(self._last)

    def _extents(self) -> dict[str, Extent]:
        return {
            name: Extent(array.layout, array.start, array.stop, self._trusted(name))
            for name, array in self.arrays.items()
        }

    def _trusted(self, name: str) -> dict[str, int]:
        return {**self._earlier_writers.get(name, {}), self.writer: MAX_ROWS}

    def _with_files(self, name: str, array: Array) -> Array:
        """The array as this writer reads it from disk, with the sizes of its full shards."""
        assert self.folder
        files = ShardFiles(self.folder, name, array.layout, self._last.mark, self._trusted(name))
        sizes = files.sizes(range(array.start // array.layout.shard_rows, array.resident))
        return replace(array, files=files, file_sizes=tuple(sizes))

    def _write_arrays(self, folder: Folder, arrays: Mapping[str, Array], *, groups: bool) -> None:
        """Writes the shards that are in memory, then the metadata."""
        if groups:
            folder.make_folders(arrays)
        _write(folder, _resident_files(arrays, self.writer))
        folder.write(_metadata(arrays, groups=groups))

    def _upgrade(self, folder: Folder) -> None:
        """Stamps the files of format 1. Until all are done, the commit trusts both kinds."""
        old = [name for name, writers in self._earlier_writers.items() if NOBODY in writers]
        for name in old:
            _write(folder, stamped_files(folder, name, self._last.arrays[name], self.writer))
            del self._earlier_writers[name][NOBODY]
        if old:
            self._sign(folder)

    def _sign(self, folder: Folder) -> None:
        """Publishes the rows of the last commit again, as this writer's."""
        last = self._last
        extents = {name: x._replace(trusted=self._trusted(name)) for name, x in last.arrays.items()}
        self._last = last.followed_by(self.writer, extents, last.attributes)
        folder.publish(self._last)


def open_arrays(folder: Folder, commit: Commit) -> dict[str, Array]:
    """The arrays of a commit, for reading. It takes no lock and reads no shard."""
    arrays = {}
    for name, (layout, start, stop, trusted) in commit.arrays.items():
        rows = max([range(start, stop), *commit.kept_rows(name)], key=len)
        claimed = len(layout.blocks(rows.start, rows.stop)) * layout.shards_across
        if claimed > _PLAUSIBLE_LOSS and claimed > 2 * len(folder.names(name)):
            raise DamagedStore(
                f"{folder.path / METADATA} claims {len(rows):,} rows of {name} in "
                f"{claimed:,} files, but most of those do not exist."
            )
        files = ShardFiles(folder, name, layout, commit.mark, trusted)
        arrays[name] = Array.on_disk(files, start, stop)
    return arrays


def as_zarr(arrays: Mapping[str, Array], attributes: Mapping[str, Any]) -> "zarr.Group":
    """Arrays in RAM as a read-only zarr-python group of the files that `save` would write."""
    import zarr.buffer.cpu  # Slow to import, and needed for nothing else.

    writer = uuid.uuid4().hex
    extents = {n: Extent(x.layout, x.start, x.stop, {writer: MAX_ROWS}) for n, x in arrays.items()}
    files = _metadata(arrays, groups=True) | dict(_resident_files(arrays, writer))
    files[METADATA] = Commit().followed_by(writer, extents, attributes).to_file()
    memory: dict[str, Any] = {k: zarr.buffer.cpu.Buffer.from_bytes(f) for k, f in files.items()}
    return zarr.open_group(zarr.storage.MemoryStore(memory, read_only=True), mode="r")


def _first_needed(commit: Commit, name: str) -> int:
    """The first row that an array, or a checkpoint that reaches into its last block, needs."""
    layout, start, stop, _ = commit.arrays[name]
    last_block = stop - stop % layout.shard_rows
    return min([start, *(x.start for x in commit.kept_rows(name) if x.stop > last_block)])


def _still_trusted(commit: Commit, name: str) -> dict[str, int]:
    """Returns an array's `trusted` for a new writer, without the writers that have no row left."""
    _, start, stop, trusted = commit.arrays[name]
    oldest = min([start, *(rows.start for rows in commit.kept_rows(name))])
    limits = {writer: min(limit, stop) for writer, limit in trusted.items()}
    return {writer: limit for writer, limit in limits.items() if limit > oldest}


def _unused_files(folder: Folder, commit: Commit) -> list[str]:
    """The shards that neither a commit nor its checkpoints need."""
    unused = []
    for name, (layout, start, stop, _) in commit.arrays.items():
        used = layout.keys([*commit.kept_blocks(name), *layout.blocks(start, stop)])
        shards = {key for key in folder.names(name) if key.startswith("c.")}
        unused += [f"{name}/{key}" for key in shards.difference(used)]
    return unused


def _resident_files(arrays: Mapping[str, Array], writer: str) -> Iterator[tuple[str, bytes]]:
    return chain.from_iterable(x.resident_files(name, writer) for name, x in arrays.items())


def _metadata(arrays: Mapping[str, Array], *, groups: bool) -> dict[str, bytes]:
    """The `zarr.json` of each array and, if asked, of the groups between them and the root."""
    files = {}
    for name, array in arrays.items():
        group, _, base = name.rpartition("/")
        files[f"{name}/{METADATA}"] = json.dumps(array.layout.metadata(array.stop, base)).encode()
        if group and groups:
            files[f"{group}/{METADATA}"] = group_file({})
    return files


def _write(folder: Folder, files: Iterable[tuple[str, bytes]]) -> None:
    """Writes any number of files, with few in memory at once."""
    batch: dict[str, bytes] = {}
    size = 0
    for key, file in files:
        batch[key] = file
        if (size := size + len(file)) > _WRITE_BYTES:
            folder.write(batch)
            batch, size = {}, 0
    folder.write(batch)
