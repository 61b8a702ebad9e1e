"""Tracks evicted shards, which are deleted, or kept for as long as a checkpoint needs them."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Self, TypeAlias

from stitcher_storage.array import Array
from stitcher_storage.commit import Commit
from stitcher_storage.folder import Folder

# By array and block, then by key: the size of each file on disk, or the file itself in RAM.
Blocks: TypeAlias = dict[tuple[str, int], Mapping[str, int | bytes]]


class Retention:
    """The evicted shards of one store that have not been deleted yet.

    Attributes:
        to_delete: The keys of the files that can go, once a commit no longer has them.
        nbytes: The size of those that checkpoints keep. Any thread may read it.
    """

    def __init__(self, kept: Blocks | None = None) -> None:
        self.to_delete: list[str] = []
        self._kept = kept or {}
        self.nbytes = sum(map(_size, self._kept.values()))

    @classmethod
    def on_disk(cls, folder: Folder, commit: Commit) -> Self:
        """The files that only a commit's checkpoints keep."""
        kept: Blocks = {}
        for name, (layout, *_) in commit.arrays.items():
            keys = {i: [f"{name}/{x}" for x in layout.keys([i])] for i in commit.kept_blocks(name)}
            sizes = iter(folder.shard_sizes(chain(*keys.values()), layout.shard_chunks))
            kept |= {(name, i): {key: next(sizes) for key in keys[i]} for i in keys}
        return cls(kept)

    def take(self, name: str, array: Array, start: int, last: Commit, writer: str) -> None:
        """Keeps, or lists for deletion, the blocks that evicting rows before `start` drops."""
        layout, across = array.layout, array.layout.shards_across
        blocks = range(array.start // layout.shard_rows, start // layout.shard_rows)
        for i, block in enumerate(blocks):
            keys = [f"{name}/{key}" for key in layout.keys([block])]
            if not _is_kept(last, name, block):
                self.to_delete += keys if array.files else []
                continue
            files: Mapping[str, int | bytes]
            if array.files:
                files = dict(
                    zip(keys, array.file_sizes[i * across : (i + 1) * across], strict=True)
                )
            else:
                files = dict(array.resident_files(name, writer, range(block, block + 1)))
            self._kept[name, block] = files
            self.nbytes += _size(files)

    def keep_only(self, commit: Commit) -> None:
        """Releases the blocks that this commit's checkpoints do not need."""
        for block in [block for block in self._kept if not _is_kept(commit, *block)]:
            files = self._kept.pop(block)
            self.to_delete += [key for key, file in files.items() if isinstance(file, int)]
            self.nbytes -= _size(files)

    def files(self) -> Iterator[tuple[str, bytes]]:
        """The key and the bytes of each one that is kept in RAM."""
        for files in self._kept.values():
            yield from ((key, file) for key, file in files.items() if isinstance(file, bytes))


def _is_kept(commit: Commit, name: str, block: int) -> bool:
    kept = commit.kept_rows(name)
    return any(block in commit.arrays[name].layout.blocks(x.start, x.stop) for x in kept)


def _size(files: Mapping[str, int | bytes]) -> int:
    return sum(file if isinstance(file, int) else len(file) for file in files.values())
