"""Upgrades the shards of format 1 to format 2, by adding a stamp to each file."""

from collections.abc import Iterator

from stitcher_storage.commit import Extent
from stitcher_storage.folder import Folder
from stitcher_storage.range_reads import read_file
from stitcher_storage.shard import split_footer
from stitcher_storage.stamp import UNSTAMPED, Stamp, read_stamp


def stamped_files(
    folder: Folder, name: str, extent: Extent, writer: str
) -> Iterator[tuple[str, bytes]]:
    """The key and the new bytes of each full shard that has no stamp. Damaged ones stay so."""
    layout, start, stop, _ = extent
    for block in range(start // layout.shard_rows, stop // layout.shard_rows):
        first, last = block * layout.shard_rows, (block + 1) * layout.shard_rows
        stamp = Stamp(writer, max(first, start), last)
        for column in range(layout.shards_across):
            key = f"{name}/{layout.key(block, column)}"
            file = read_file(folder, key) or b""
            old, index = split_footer(file, layout.shard_chunks)
            if index and read_stamp(old, key) == UNSTAMPED:
                yield key, b"".join((file[: -len(index)], stamp.to_bytes(key), index))
