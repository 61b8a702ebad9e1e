"""Reading an array's shards from disk, and telling eviction from damage when that fails."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from itertools import compress, product
from operator import not_
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from stitcher_storage import parallel
from stitcher_storage.commit import Mark
from stitcher_storage.decoding import zero_frame
from stitcher_storage.errors import DamagedStore, Evicted
from stitcher_storage.failures import os_error
from stitcher_storage.folder import Folder, Url
from stitcher_storage.forking import check_fork
from stitcher_storage.gathering import gather
from stitcher_storage.layout import MAX_ROWS, Ints, Layout
from stitcher_storage.page_cache import read_chunks

if TYPE_CHECKING:
    import tensorstore as ts
else:
    from stitcher_storage import lazy_tensorstore as ts

# A read holds all its chunks at once, and the allocator keeps that much for each thread.
_READ_BYTES = 2**23
_READ_CHUNKS = 64  # However large they are, so that a disk or a bucket has work in flight.


class Fault(NamedTuple):
    """A part of a file that cannot be read."""

    path: Path | Url
    rows: range
    lanes: range


class ShardFiles:
    """The shard files of one array.

    Args:
        mark: A commit that the rows to be read belong to, or descend from.
        cached: Whether only full shards will be read. Those never change, so they can be cached.
    """

    def __init__(
        self, folder: Folder, name: str, layout: Layout, mark: Mark, *, cached: bool
    ) -> None:
        self.layout = layout
        self._directory = folder
        self._name = name
        self._mark = mark
        self._cached = cached

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the files anew when it is first read."""
        return {name: value for name, value in vars(self).items() if name != "_opened"}

    def sizes(self, blocks: range) -> list[int]:
        """The bytes of each shard of these blocks."""
        keys = (f"{self._name}/{key}" for key in self.layout.keys(blocks))
        return self._directory.shard_sizes(keys, self.layout.shard_chunks)

    def read(self, rows: Ints, lanes: Ints) -> NDArray[Any]:
        """Gathers `array[rows, lanes]`."""
        check_fork()
        values = None
        if self._directory.has_page_cache:
            with contextlib.suppress(DamagedStore):  # TensorStore will find which file it is.
                values = self._read_cached(rows, lanes)
        if values is None:
            values = self._read_batched(rows, lanes)
        self._held_from()
        return values

    def _read_cached(self, rows: Ints, lanes: Ints) -> NDArray[Any]:
        """Takes the chunks that the system has cached from there, and reads the others."""
        layout, missing = self.layout, list[int]()

        def frames_of(chunks: Ints) -> list[bytes]:
            frames = read_chunks(f"{self._directory.path}/{self._name}", layout, chunks)
            missing.extend(compress(chunks.tolist(), map(not_, frames)))
            return [x or zero_frame(layout.chunk_bytes) for x in frames] if missing else frames

        values = gather(layout, rows, lanes, frames_of)
        if missing:
            (at,) = np.nonzero(np.isin(layout.chunk_of(rows, lanes), missing))
            values[at] = self._read_batched(rows[at], lanes[at])
        return values

    def _read_batched(self, rows: Ints, lanes: Ints) -> NDArray[Any]:
        """Reads through TensorStore, many chunks at a time."""
        layout = self.layout
        most = max(_READ_BYTES // layout.chunk_bytes, _READ_CHUNKS)
        if len(rows) <= most:
            values = self._gather(rows, lanes)
        else:
            values = np.empty((len(rows), *layout.row_shape), layout.dtype)
            by_chunk = np.lexsort((lanes, rows // layout.chunk_rows))
            for at in np.array_split(by_chunk, -(-len(rows) // most)):
                values[at] = self._gather(rows[at], lanes[at])
        return values

    def read_range(self, start: int, stop: int) -> NDArray[Any]:
        """The rows `start:stop` of all lanes."""
        try:
            values = self._array[start:stop].read().result()
        except ValueError as error:
            lanes = self.layout.lanes
            self._explain(error, *np.divmod(np.arange(start * lanes, stop * lanes), lanes))
        self._held_from()
        return np.asarray(values)

    @property
    def _array(self) -> ts.TensorStore:
        check_fork()
        return self._opened

    @cached_property
    def _opened(self) -> ts.TensorStore:
        kvstore = self._directory.kvstore / f"{self._name}/"
        return _open_shards(self.layout, kvstore, self._directory.context if self._cached else None)

    def _gather(self, rows: Ints, lanes: Ints) -> NDArray[Any]:
        try:
            return np.asarray(self._array.vindex[rows, lanes].read().result())
        except ValueError as error:
            self._explain(error, rows, lanes)

    def _held_from(self) -> int:
        """The first row that the store holds now. Raises if its rows are no longer ours."""
        commit = self._directory.commit()
        if commit is None or not commit.descends_from(self._mark):
            raise Evicted(
                f"{self._directory.path} was rolled back, replaced or removed after this view of "
                "it was taken. Open it again."
            )
        extent = commit.arrays.get(self._name)
        return extent.start if extent else 0

    def faults(self, block: int, column: int, rows: range) -> Iterator[Fault]:
        """Decodes one shard's share of `rows`, and yields each chunk that cannot be read."""
        layout = self.layout
        rows = _overlap(rows, block, layout.shard_rows)
        lanes = _overlap(range(layout.lanes), column, layout.shard_lanes)
        if (failure := self._read_box(rows, lanes).exception()) is None:
            return
        if isinstance(self._directory.path, Url) and (
            outage := os_error(failure, self._directory.path)
        ):
            raise outage
        for box in product(_cells(rows, layout.chunk_rows), _cells(lanes, layout.chunk_lanes)):
            if self._read_box(*box).exception() and box[0].start >= self._held_from():
                yield Fault(self._path(block, column), *box)

    def _read_box(self, rows: range, lanes: range) -> ts.Future[Any]:
        return self._array[rows.start : rows.stop, lanes.start : lanes.stop].read()

    def _path(self, block: int, column: int) -> Path | Url:
        return self._directory.path / self._name / self.layout.key(block, column)

    def _explain(self, error: ValueError, rows: Ints, lanes: Ints) -> NoReturn:
        """Finds the file that made a read fail, and raises what happened to it."""
        layout = self.layout
        blocks, columns = rows // layout.shard_rows, lanes // layout.shard_lanes
        for block, column in sorted(set(zip(blocks.tolist(), columns.tolist(), strict=True))):
            (at,) = np.nonzero((blocks == block) & (columns == column))
            failure = self._array.vindex[rows[at], lanes[at]].read().exception()
            if failure is None:
                continue
            path = self._path(block, column)
            where = describe(layout, *(range(x.min(), x.max() + 1) for x in (rows[at], lanes[at])))
            if rows[at].min() < self._held_from():
                raise Evicted(
                    f"{self._name}: {where} were evicted after this view of the store was taken. "
                    "Refresh it."
                ) from None
            exists = self._directory.exists(f"{self._name}/{layout.key(block, column)}")
            if exists and (system := os_error(failure, path)):
                raise system from error
            raise DamagedStore(
                f"{path} is {'damaged' if exists else 'missing'}: {where} cannot be read. "
                "stitcher.verify lists the episodes that are affected; the others can be read."
            ) from error
        raise os_error(error, self._directory.path / self._name) or OSError(str(error)) from error


def describe(layout: Layout, rows: range, lanes: range) -> str:
    """Names a part of an array, as in "steps 16 to 31 of lanes 0 to 7"."""
    if len(layout.dims) == 1:
        return f"{layout.dims[0]} rows {rows[0]} to {rows[-1]}"
    return f"steps {rows[0]} to {rows[-1]} of lanes {lanes[0]} to {lanes[-1]}"


@lru_cache(maxsize=1024)
def _spec(layout: Layout) -> ts.Spec:
    return ts.Spec(
        {
            "driver": "zarr3",
            "metadata": layout.metadata(MAX_ROWS),
            "open": True,
            "assume_metadata": True,
            "store_data_equal_to_fill_value": True,
            "fill_missing_data_reads": False,
        }
    )


@cache
def _context(threads: int | None) -> ts.Context:
    return ts.Context({"data_copy_concurrency": {"limit": threads or "shared"}})


def _open_shards(layout: Layout, kvstore: ts.KvStore, pool: ts.Context | None) -> ts.TensorStore:
    """The shards in `kvstore` as an endless array `[rows, lanes, ...]`. Reads no `zarr.json`.

    Args:
        pool: Where to keep what is read, for shards that will never change.
    """
    context = _context(parallel.limit())
    if pool is not None:
        context = ts.Context(context.spec, parent=pool)
    options: dict[str, Any] = {} if pool is None else {"recheck_cached": False}
    array = ts.open(_spec(layout), kvstore=kvstore, context=context, **options).result()
    return array if len(layout.dims) == 2 else array[:, None]


def _overlap(span: range, cell: int, size: int) -> range:
    """The part of `span` in one cell of a regular grid."""
    return range(max(span.start, cell * size), min(span.stop, (cell + 1) * size))


def _cells(span: range, size: int) -> list[range]:
    """`span`, cut along a regular grid."""
    return [_overlap(span, cell, size) for cell in range(span[0] // size, span[-1] // size + 1)]
