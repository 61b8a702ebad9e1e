"""Joins the chunks of DreamerV3's replay into the stream of rows that each environment gave."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stitcher._src.base.arrays import HostArray, Key
from stitcher.datasets._columns import in_blocks
from stitcher.datasets._files import files_in, is_hdf5, open_npz
from stitcher.datasets._source import Source


class _Chunk(NamedTuple):
    """The parts of the file name `time-uuid-successor-length.npz`."""

    path: Path
    uuid: str
    successor: str | None = None
    length: int | None = None


def is_chunk(source: Source) -> bool:
    return "is_first" in source and ("stepid" in source or "id" in source)


def streams(request: Source) -> Iterator[Source]:
    """Yields a source for each chain of chunks. A renamed chunk is a chain by itself."""
    named = [_parse(file) for file in _files_of(request)]
    chunks: dict[str, _Chunk] = {}
    for chunk in named:  # DreamerV3 of 2023 saves the open chunk again at each checkpoint.
        old = chunks.get(chunk.uuid, chunk)
        chunks[chunk.uuid] = max(old, chunk, key=lambda x: (x.length or 0, x.successor or ""))
    successors = {chunk.successor for chunk in chunks.values()}
    for head in sorted(chunks, key=lambda uuid: uuid in successors):
        chain, uuid = [], head
        while uuid in chunks:
            chain.append(chunks.pop(uuid))
            uuid = chain[-1].successor or ""
        if chain:
            yield _stream(request, chain)


def _files_of(request: Source) -> list[Path]:
    """Returns the files with `is_first`. Chunks and episodes align actions differently.

    So a folder that has both is refused.
    """
    path, kinds = request.path, defaultdict(list)
    for file in files_in(path, ".npz") if path.is_dir() else [path] * (not is_hdf5(path)):
        with open_npz(file) as columns:
            if "is_first" in (source := replace(request, columns=columns)):
                kinds[is_chunk(source)].append(file)
    if len(kinds) != 1:
        raise ValueError(
            f"{path} mixes chunks of DreamerV3's replay with other episodes, such as "
            f"{kinds[False][0].name}. Move those to another folder."
            if kinds
            else f"{path} has no chunk of DreamerV3's replay, which is a .npz file with is_first."
        )
    return kinds.popitem()[1]


def _parse(file: Path) -> _Chunk:
    match = re.fullmatch(r".*\d+T\w+-(\w+)-(\w+)-(\d+)\D.*", file.name)
    return _Chunk(file, match[1], match[2], int(match[3])) if match else _Chunk(file, file.name)


def _stream(request: Source, chain: Sequence[_Chunk]) -> Source:
    first, parts = None, []
    for chunk in chain:
        with open_npz(chunk.path) as columns:
            source = replace(request, path=chunk.path, columns=columns)
            first = first or source
            if _outline(source) != _outline(first):
                raise source.error(
                    f"has other arrays than {first.path.name}, which it goes on from."
                )
            parts.append((chunk.path, _length(source, chunk.length)))
    assert first is not None
    total = sum(length for _, length in parts)
    columns = {
        keys: replace(x, shape=(total, *x.shape[1:]), blocks=partial(_blocks, parts, keys))
        for keys, x in first.columns.items()
        if x.shape
    }
    return replace(first, columns=columns)


def _outline(source: Source) -> object:
    return {keys: (x.dtype, x.shape[1:]) for keys, x in source.columns.items()}


def _length(source: Source, named: int | None) -> int:
    """Returns a chunk's filled rows. DreamerV3 of 2023 pads it, and puts the count in its name."""
    rows = source.count_rows([x for x in source.columns.values() if x.shape])
    if named is not None and named > rows:
        raise source.error(f"has {rows} rows, but its name says {named}. Restore its name.")
    if named is None and "id" in source:
        ids = (x.reshape(len(x), -1).any(1) for _, x in in_blocks(source.tree(["id"])))
        if len({bool(x) for block in ids for x in block}) > 1:
            raise source.error(
                "is a chunk of DreamerV3's replay that was not full, and only its first name says "
                "how many rows count. Restore that name: time-uuid-successor-length.npz."
            )
    return rows if named is None else named


def _blocks(parts: Sequence[tuple[Path, int]], keys: tuple[Key, ...]) -> Iterator[HostArray]:
    for path, left in parts:
        with open_npz(path) as columns:
            for block in columns[keys].blocks():
                yield block[:left]
                left = max(0, left - len(block))
