"""The stamp in each shard file, which says who wrote it and which of its rows are real.

Checksums cannot tell a file from an older version of itself, or from another store's: those are
intact too. So a reader takes a file's chunks and its stamp together, and checks the stamp against
the commit's `Extent.trusted`. The stamp lies just before the index, where Zarr readers never look.
"""

import struct
import zlib
from typing import NamedTuple

from stitcher_storage.layout import MAX_ROWS

_FIELDS = struct.Struct("<16sQQ")
_MAGIC = b"stitcher"
STAMP_BYTES = _FIELDS.size + 4 + len(_MAGIC)
NOBODY = ""  # The writer of a file with no stamp, as in format 1.


class Stamp(NamedTuple):
    """Says that `writer` wrote the file, with the array's rows `start:stop`. Others are padding."""

    writer: str
    start: int
    stop: int

    def to_bytes(self, key: str) -> bytes:
        """Serializes it. The checksum covers the file's `key`, so it fits no other file."""
        fields = _FIELDS.pack(bytes.fromhex(self.writer), self.start, self.stop)
        return fields + _seal(fields, key)


UNSTAMPED = Stamp(NOBODY, 0, MAX_ROWS)


def read_stamp(data: bytes, key: str) -> Stamp | None:
    """Parses the bytes before a file's index. `None` if the stamp is damaged or misplaced."""
    if not data.endswith(_MAGIC):
        return UNSTAMPED
    fields = data[: _FIELDS.size]
    if data[_FIELDS.size :] != _seal(fields, key):
        return None
    writer, start, stop = _FIELDS.unpack(fields)
    return Stamp(writer.hex(), start, stop)


def _seal(fields: bytes, key: str) -> bytes:
    return zlib.crc32(fields + key.encode()).to_bytes(4, "little") + _MAGIC
