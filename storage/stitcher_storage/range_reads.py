"""Reads chunks of shards through TensorStore, from any disk or bucket, many at a time.

A file can be replaced between two requests. So a chunk is used only if it came from the same
generation of the file as the index and the stamp.
"""

from __future__ import annotations

import errno
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stitcher_storage.failures import ShortFile
from stitcher_storage.folder import Folder
from stitcher_storage.lazy_tensorstore import ts
from stitcher_storage.shard import ENTRY_BYTES, Part, footer_bytes, split_footer

_CACHE_BYTES = 2**26  # The limit on a store's cached footers.
_GAP_BYTES = 2**12  # Chunks that lie this close share a request.
_MOST_BYTES = 2**40  # No real chunk ends beyond this, but an absent one's index entry does.
_ENTRY = struct.Struct("<QQ")


class Footer(NamedTuple):
    """The end of one generation of a file: its stamp, and the entries of its index."""

    generation: bytes
    stamp: bytes
    entries: bytes


def read_parts(folder: Folder, chunks: int, wanted: Mapping[str, Sequence[int]]) -> dict[str, Part]:
    """The wanted chunks of shards of so many `chunks`, by key. A missing file is left out."""
    parts: dict[str, Part] = {}
    for _ in range(2):  # The second round has new footers.
        if todo := [key for key in wanted if key not in parts]:
            parts |= _read_chunks(folder, read_footers(folder, todo, chunks), wanted)
    for key in wanted.keys() - parts.keys():  # It keeps changing, or something is wrong with it.
        if (file := read_file(folder, key)) is not None:
            parts[key] = pick_chunks(file, chunks, wanted[key])
    return parts


def read_file(folder: Folder, key: str) -> bytes | None:
    """A whole file, or `None` if there is none."""
    result = folder.finish(folder.kvstore.read(key), key, None)
    return result.value if result.state == "value" else None


def pick_chunks(file: bytes, chunks: int, entries: Sequence[int]) -> Part:
    """Some chunks of a whole file. If its index is damaged, they are all empty."""
    stamp, index = split_footer(file, chunks)
    spans = _spans(index, entries) if index else [(0, 0)] * len(entries)
    return Part(stamp, [file[start:stop] for start, stop in spans])


def read_footers(folder: Folder, keys: Sequence[str], chunks: int) -> dict[str, Footer]:
    """Returns these files' footers, cached or read. Missing and damaged ones are left out."""
    cache, size = folder.footers, footer_bytes(chunks)
    footers = {key: footer for key in keys if (footer := cache.get(key))}
    if unknown := [key for key in keys if key not in footers]:
        results = _read_ranges(folder, [(key, slice(-size, None)) for key in unknown])
        room = _CACHE_BYTES - sum(len(footer.entries) for footer in list(cache.values()))
        for key, result in zip(unknown, results, strict=True):
            stamp, index = split_footer(result.value if result else b"", chunks)
            if result and index:
                if (room := room - size) < 0:
                    cache.clear()
                    room = _CACHE_BYTES - size
                footers[key] = cache[key] = Footer(result.stamp.generation, stamp, index)
    return footers


def _read_chunks(
    folder: Folder, footers: Mapping[str, Footer], wanted: Mapping[str, Sequence[int]]
) -> dict[str, Part]:
    """Reads chunks of the files that still have these footers, and uncaches the other footers."""
    spans = {key: _spans(footer.entries, wanted[key]) for key, footer in footers.items()}
    runs = {key: _runs(x) for key, x in spans.items() if max(x)[1] <= _MOST_BYTES}
    requests = [(key, run) for key in runs for run, _ in runs[key]]
    results, parts = iter(_read_ranges(folder, requests)), {}
    for key in runs:
        frames, same = [b""] * len(spans[key]), True
        for (run, members), result in zip(runs[key], results, strict=False):
            if same := same and result and result.stamp.generation == footers[key].generation:
                data = result.value
                for i in members:
                    start, stop = spans[key][i]
                    frames[i] = data[start - run.start : stop - run.start]
        if same:
            parts[key] = Part(footers[key].stamp, frames)
    for key in footers.keys() - parts.keys():
        folder.footers.pop(key, None)
    return parts


def _spans(index: bytes, entries: Sequence[int]) -> list[tuple[int, int]]:
    """Where each of these chunks starts and stops in its file."""
    found = (_ENTRY.unpack_from(index, i * ENTRY_BYTES) for i in entries)
    return [(offset, min(offset + size, 2**64)) for offset, size in found]


def _runs(spans: Sequence[tuple[int, int]]) -> list[tuple[slice, list[int]]]:
    """Merges nearby spans into byte ranges, each with the indices of the spans in it."""
    runs: list[tuple[slice, list[int]]] = []
    for i in sorted(range(len(spans)), key=spans.__getitem__):
        start, stop = spans[i]
        members: list[int] = []
        if runs and start <= runs[-1][0].stop + _GAP_BYTES:
            last, members = runs.pop()
            start, stop = last.start, max(last.stop, stop)
        members.append(i)
        runs.append((slice(start, stop), members))
    return runs


def _read_ranges(folder: Folder, ranges: Sequence[tuple[str, slice]]) -> list[Any]:
    """TensorStore's result for each range of a file, or `None` if it is not there."""
    kvstore = folder.kvstore
    with ts.Batch() as batch:
        requests = [kvstore.read(key, byte_range=span, batch=batch) for key, span in ranges]
    nbytes = sum((span.stop or 0) - span.start for _, span in ranges)
    results: list[Any] = [None] * len(ranges)
    for i in reversed(range(len(ranges))):  # Once the last is done, few others cost a wait.
        try:
            result = folder.finish(requests[i], ranges[i][0], nbytes)
            results[i] = result if result.state == "value" else None
        except OSError as error:  # On NFS, a file that was just replaced is "stale".
            if not isinstance(error, ShortFile) and error.errno != errno.ESTALE:
                raise
    return results
