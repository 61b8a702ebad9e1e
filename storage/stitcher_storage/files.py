"""Reads an array's shard files, checked against the commit. Evicted or damaged rows raise."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stitcher_storage import decoding, kernel, parallel, range_reads
from stitcher_storage.commit import Commit, Mark
from stitcher_storage.errors import DamagedStore, Evicted
from stitcher_storage.folder import Folder, Url
from stitcher_storage.forking import check_fork
from stitcher_storage.gathering import gather, gather_range
from stitcher_storage.layout import Ints, Layout
from stitcher_storage.page_cache import KnownFile, KnownFiles
from stitcher_storage.shard import Shard, file_size, footer_bytes
from stitcher_storage.stamp import UNSTAMPED, read_stamp


class Fault(NamedTuple):
    """A part of a file that cannot be read."""

    path: Path | Url
    rows: range
    lanes: range


class _WrongFile(DamagedStore):
    """A file's stamp does not cover the requested rows, or names a writer that is not trusted."""


class ShardFiles:
    """The shard files of one array. They are numbered as by `Layout.find_chunks`.

    Args:
        mark: A commit that the rows to be read belong to, or descend from.
        trusted: That commit's `Extent.trusted` for this array.
    """

    _known = KnownFiles()

    def __init__(
        self, folder: Folder, name: str, layout: Layout, mark: Mark, trusted: Mapping[str, int]
    ) -> None:
        self.layout = layout
        self._directory = folder
        self._name = name
        self._mark = mark
        self._trusted = trusted

    @property
    def for_kernel(self) -> kernel.Shards:
        """The files that earlier reads have checked."""
        check_fork()
        return self._known.for_kernel

    def forget(self, blocks: range) -> None:
        """Frees the indexes of these blocks, which have been evicted."""
        across = self.layout.shards_across
        self._known = self._known.without(range(blocks.start * across, blocks.stop * across))

    def sizes(self, blocks: range) -> list[int]:
        """The bytes of each shard of these blocks."""
        keys = (f"{self._name}/{key}" for key in self.layout.keys(blocks))
        return self._directory.shard_sizes(keys, self.layout.shard_chunks)

    def read(self, rows: Ints, lanes: Ints) -> NDArray[Any]:
        """Gathers `array[rows, lanes]`."""
        with contextlib.suppress(DamagedStore):
            return self._gather(rows, lanes)
        return self._read_file_by_file(rows, lanes)

    def read_range(self, start: int, stop: int) -> NDArray[Any]:
        """The rows `start:stop` of all lanes."""
        layout, rows = self.layout, range(start, stop)
        frames_of = partial(self._frames, lambda shard: self._box(shard, rows)[0])
        with contextlib.suppress(DamagedStore):
            return gather_range(layout, rows, frames_of)
        cells = np.divmod(np.arange(start * layout.lanes, stop * layout.lanes), layout.lanes)
        return self._read_file_by_file(*cells).reshape(-1, layout.lanes, *layout.row_shape)

    def load(self, shard: int, rows: range) -> Shard:
        """Returns a whole shard, still compressed, after checking its part of `rows`."""
        file = range_reads.read_file(self._directory, self._key(shard)) or b""
        if bad := self._bad_chunks(file, shard, rows):
            raise self._explain(shard, *bad[0], DamagedStore())
        return Shard.from_file(file, self.layout.shard_chunks)

    def faults(self, shard: int, rows: range) -> list[Fault]:
        """Decodes one shard's part of `rows`, and returns a fault for each unreadable chunk."""
        file = range_reads.read_file(self._directory, self._key(shard)) or b""
        if not (bad := self._bad_chunks(file, shard, rows)):
            return []
        now, path = self._commit_now(), self._directory.path / self._key(shard)
        return [Fault(path, *box) for box in bad if now.holds(self._name, box[0].start)]

    def _gather(self, rows: Ints, lanes: Ints) -> NDArray[Any]:
        def rows_in(shard: int) -> range:
            return _span(rows[self._shard_of(rows, lanes) == shard])

        return gather(self.layout, rows, lanes, partial(self._frames, rows_in))

    def _frames(self, rows_in: Callable[[int], range], chunks: Ints) -> decoding.Frames:
        """The bytes of chunks: from the page cache where it has them, and else from TensorStore.

        Args:
            rows_in: Returns the rows that are requested from a shard.
        """
        check_fork()
        layout, folder = self.layout, self._directory
        shards, entries = layout.find_chunks(chunks)
        frames: list[bytes | memoryview] = [b""] * len(chunks)
        known = self._known
        if folder.has_page_cache:
            known, order = self._get_to_know(set(shards.tolist())), np.argsort(shards)
            cached = kernel.fetch(known.for_kernel, shards[order], entries[order])
            frames = [cached[i] for i in np.argsort(order).tolist()]
        found, missing = set[int](), dict[int, list[int]]()
        for i, (shard, frame) in enumerate(zip(shards.tolist(), frames, strict=True)):
            found.add(shard) if frame else missing.setdefault(shard, []).append(i)
        for shard in found:
            self._check(shard, self._key(shard), known.files[shard].stamp, rows_in)

        keys = {self._key(shard): shard for shard in missing}
        wanted = {key: entries[missing[shard]].tolist() for key, shard in keys.items()}
        for key, part in range_reads.read_parts(folder, layout.shard_chunks, wanted).items():
            if (shard := keys[key]) in known.files and known.files[shard].stamp != part.stamp:
                self._known = self._known.without([shard])  # It has been replaced.
            self._check(shard, key, part.stamp, rows_in)
            for i, frame in zip(missing[shard], part.frames, strict=True):
                frames[i] = frame
        return frames

    def _get_to_know(self, shards: set[int]) -> KnownFiles:
        """Adds the files of these shards to the known ones, if stamped and with an intact index."""
        known, folder, chunks = self._known, self._directory, self.layout.shard_chunks
        keys, new = {self._key(i): i for i in shards if i not in known.files}, {}
        for key, (_, stamp, index) in range_reads.read_footers(folder, list(keys), chunks).items():
            if read_stamp(stamp, key) not in (None, UNSTAMPED):
                path, size = os.fsencode(folder.path / key), file_size(index) - footer_bytes(chunks)
                pointer = kernel.describe_file(
                    path, index, size, stamp, self._real_rows(key, stamp)
                )
                new[keys[key]] = KnownFile(stamp, pointer)
        if new:
            known = self._known = KnownFiles.of({**known.files, **new})
        return known

    def _check(self, shard: int, key: str, stamp: bytes, rows_in: Callable[[int], range]) -> None:
        """Raises `_WrongFile` unless a file with this stamp has the rows that are wanted of it."""
        if len(real := self._real_rows(key, stamp)) < self.layout.shard_rows:
            wanted = rows_in(shard)
            if wanted.start < real.start or wanted.stop > real.stop:
                raise _WrongFile

    def _real_rows(self, key: str, data: bytes) -> range:
        """The rows that may be read from a file with this stamp."""
        if (stamp := read_stamp(data, key)) is None:
            return range(0)
        if stamp.writer not in self._trusted:
            self._trust_later_writers()
        return range(stamp.start, min(stamp.stop, self._trusted.get(stamp.writer, 0)))

    def _trust_later_writers(self) -> None:
        """Trusts writers that resumed from our commit, for our rows, which they write again."""
        now, ours = self._directory.commit(), self._mark.stops.get(self._name, 0)
        if now and now.descends_from(self._mark) and (extent := now.arrays.get(self._name)):
            later = {writer: min(stop, ours) for writer, stop in extent.trusted.items()}
            self._trusted = {**later, **self._trusted}

    def _read_file_by_file(self, rows: Ints, lanes: Ints) -> NDArray[Any]:
        """Retries a failed read one file at a time, so that an error names the file at fault."""
        values, shards = kernel.empty_rows(self.layout, len(rows)), self._shard_of(rows, lanes)
        order = np.argsort(shards, kind="stable")
        for at in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
            shard = int(shards[at[0]])
            self._directory.footers.pop(self._key(shard), None)
            self._known = self._known.without([shard])
            try:
                values[at] = self._gather(rows[at], lanes[at])
            except DamagedStore as error:
                raise self._explain(shard, _span(rows[at]), _span(lanes[at]), error) from None
        return values

    def _bad_chunks(self, file: bytes, shard: int, rows: range) -> list[tuple[range, range]]:
        """Returns the rows and lanes of each chunk of a file whose part of `rows` is unreadable."""
        layout, (rows, lanes) = self.layout, self._box(shard, rows)
        boxes = list(product(_cells(rows, layout.chunk_rows), _cells(lanes, layout.chunk_lanes)))
        corners = np.array([(x.start, y.start) for x, y in boxes]).T
        entries = layout.find_chunks(layout.chunk_of(*corners))[1].tolist()
        stamp, frames = range_reads.pick_chunks(file, layout.shard_chunks, entries)
        real = self._real_rows(self._key(shard), stamp)
        sound = set(_decodable(layout, frames))
        bad = []
        for i, (its_rows, its_lanes) in enumerate(boxes):
            if i not in sound or its_rows.start < real.start:
                bad.append((its_rows, its_lanes))
            elif its_rows.stop > real.stop:
                bad.append((range(max(its_rows.start, real.stop), its_rows.stop), its_lanes))
        return bad

    def _explain(self, shard: int, rows: range, lanes: range, error: DamagedStore) -> Exception:
        """Returns the error, `Evicted` or `DamagedStore`, for an unreadable part of a file."""
        key, where = self._key(shard), describe(self.layout, rows, lanes)
        if not self._commit_now().holds(self._name, rows.start):
            return Evicted(
                f"{self._name}: {where} were evicted after this view of the store was taken. "
                "Refresh it."
            )
        state = "damaged" if self._directory.exists(key) else "missing"
        hint = (
            "The file may be older than the commit, or another writer's. If the store is being "
            "copied or cached, try again when that has caught up. "
        )
        return DamagedStore(
            f"{self._directory.path / key} is {state}: {where} cannot be read. "
            f"{hint if isinstance(error, _WrongFile) else ''}"
            "stitcher.verify lists the episodes that are affected; the others can be read."
        )

    def _commit_now(self) -> Commit:
        """Returns the store's last commit. Raises `Evicted` if it does not descend from ours."""
        commit = self._directory.commit()
        if commit is None or not commit.descends_from(self._mark):
            raise Evicted(
                f"{self._directory.path} was rolled back, replaced or removed after this view of "
                "it was taken. Open it again."
            )
        return commit

    def _key(self, shard: int) -> str:
        return f"{self._name}/{self.layout.key(*divmod(shard, self.layout.shards_across))}"

    def _shard_of(self, rows: Ints, lanes: Ints) -> Ints:
        layout = self.layout
        return rows // layout.shard_rows * layout.shards_across + lanes // layout.shard_lanes

    def _box(self, shard: int, rows: range) -> tuple[range, range]:
        """A shard's share of these rows, and its lanes."""
        layout, (block, column) = self.layout, divmod(shard, self.layout.shards_across)
        lanes = _overlap(range(layout.lanes), column, layout.shard_lanes)
        return _overlap(rows, block, layout.shard_rows), lanes


def describe(layout: Layout, rows: range, lanes: range) -> str:
    """Names a part of an array, as in "steps 16 to 31 of lanes 0 to 7"."""
    if len(layout.dims) == 1:
        return f"{layout.dims[0]} rows {rows[0]} to {rows[-1]}"
    return f"steps {rows[0]} to {rows[-1]} of lanes {lanes[0]} to {lanes[-1]}"


def _decodable(layout: Layout, frames: list[bytes]) -> Iterator[int]:
    """The numbers of the chunks that decode."""

    def decodes(part: slice) -> bool:
        with contextlib.suppress(DamagedStore):
            decoding.decode(layout, frames[part])
            return True
        return False

    parts = parallel.parts(len(frames), layout.chunk_bytes)
    jobs = [partial(decodes, part) for part in parts]
    results = parallel.run_all(jobs, nbytes=len(frames) * layout.chunk_bytes)
    for part, all_do in zip(parts, results, strict=True):
        yield from (i for i in range(part.start, part.stop) if all_do or decodes(slice(i, i + 1)))


def _span(values: Ints) -> range:
    return range(values.min(), values.max() + 1)


def _overlap(span: range, cell: int, size: int) -> range:
    """The part of `span` in one cell of a regular grid."""
    return range(max(span.start, cell * size), min(span.stop, (cell + 1) * size))


def _cells(span: range, size: int) -> list[range]:
    """`span`, cut along a regular grid."""
    return [_overlap(span, cell, size) for cell in range(span[0] // size, span[-1] // size + 1)]
