"""How one array is cut into chunks and shards, and the Zarr metadata that says so."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Codec: TypeAlias = Literal["lz4", "zstd"]

MAX_ROWS = 2**48
MAX_LANES = 2**20
MAX_ROW_BYTES = 2**28
MAX_ROW_AXES = 16
MAX_SHARD_CHUNKS = 4096  # A shard's index takes 16 bytes a chunk, and a flush rewrites it.
MAX_SHARD_BYTES = 2**26  # Decoded. A flush also rewrites the open shard's chunks.
MAX_CHUNK_BYTES = 2**24  # Decoded, unless one row is larger.

_CHUNK_BYTES = 2**14  # By default. Reading one row decodes its whole chunk.
_CHUNK, _PADDED_CHUNK = (_CHUNK_BYTES, 32), (24 * 2**10, 128)  # The most bytes and steps.
_SMALL_ROW_BYTES = 64
_SMALL_CHUNK_BYTES = {"zstd": 2**9, "lz4": 2**10}
_MOST_PLANES = 255  # Of an LZ4 chunk: Blosc has one byte for their number.
_MAX_LEVEL = 22
_DTYPES = frozenset(np.dtype(code).name for code in "?bhiqBHIQefdFD")


def floor_pow2(n: int) -> int:
    """The largest power of two that is at most `n`, and at least 1."""
    return 1 << (max(n, 1).bit_length() - 1)


@dataclass(frozen=True)
class Layout:
    """The geometry of an array `[rows, lanes, *row_shape]` that grows along its first axis.

    Attributes:
        dims: The names of the leading axes. With one name the Zarr array has no lane axis,
            and `lanes` is 1.
        planes: Whether a chunk holds one column of all its steps, then the next. With zstd its
            axes are reversed. With LZ4, a column is one byte of one lane's rows.
        codec: The kernel decodes an LZ4 chunk only up to the row that is wanted. A zstd chunk is
            smaller, and is decoded whole.
    """

    dims: tuple[str, ...]
    dtype: str
    row_shape: tuple[int, ...]
    lanes: int
    chunk_rows: int
    chunk_lanes: int
    shard_rows: int
    shard_lanes: int
    planes: bool = False
    zstd_level: int = 3
    codec: Codec = "zstd"

    def __post_init__(self) -> None:
        # Layouts also come from files: nothing is allocated before these checks pass.
        sizes = (self.lanes, self.chunk_rows, self.chunk_lanes, self.shard_rows, self.shard_lanes)
        valid = (
            all(type(n) is int and n > 0 for n in (*sizes, *self.row_shape))
            and self.dtype in _DTYPES
            and type(self.zstd_level) is int
            and 1 <= self.zstd_level <= _MAX_LEVEL
            and (len(self.dims) == 2 or (len(self.dims) == 1 and self.lanes == 1))
            and len(self.row_shape) <= MAX_ROW_AXES
            and self.lanes <= MAX_LANES
            and self.row_bytes <= MAX_ROW_BYTES
            and self.chunk_bytes <= max(self.row_bytes, MAX_CHUNK_BYTES)
            and self.shard_rows % self.chunk_rows == self.shard_lanes % self.chunk_lanes == 0
            and self.shard_chunks <= MAX_SHARD_CHUNKS
            and type(self.planes) is bool
            and self.codec in get_args(Codec)
            and (self.codec == "zstd" or self._type_size <= _MOST_PLANES)
        )
        if not valid:
            raise ValueError(f"{self} is not a valid layout, or is beyond the format's limits")

    @classmethod
    def for_lanes(
        cls,
        dtype: str,
        row_shape: tuple[int, ...],
        lanes: int,
        *,
        max_rows: int,
        chunk_rows: int | None = None,
        padded: bool = False,
        codec: Codec = "zstd",
    ) -> Self:
        """Lays out a `[time, lane, ...]` array whose shards span at most `max_rows` steps.

        Large rows are chunked along one lane, where each row resembles the last. Small rows
        span lanes, or the frame and the index entry would outweigh them. They are stored as
        planes, so that one lane's steps still lie together.

        Args:
            chunk_rows: Overrides the default. For small rows, it can only make chunks longer.
            padded: Whether rows are dense bytes with spare room, which is zeros. They count as
                large at any size, and get longer chunks: most of such a chunk is its first row.
        """
        row_bytes = np.dtype(dtype).itemsize * math.prod(row_shape)
        max_rows = floor_pow2(max_rows)
        if not (is_small := row_bytes < _SMALL_ROW_BYTES and not padded):
            most_bytes, most_rows = _PADDED_CHUNK if padded else _CHUNK
            chunk_lanes, chunk_rows = 1, chunk_rows or min(most_bytes // row_bytes, most_rows)
            chunk_rows = floor_pow2(min(chunk_rows, MAX_CHUNK_BYTES // row_bytes, max_rows))
        else:
            cells = floor_pow2(_SMALL_CHUNK_BYTES[codec] // row_bytes)
            if codec == "lz4":
                chunk_lanes = min(cells // min(64, max_rows), floor_pow2(_MOST_PLANES // row_bytes))
            else:  # Asking for long chunks means favouring size, so make them wide too.
                chunk_lanes = cells // (16 if (chunk_rows or 0) >= 32 else 32)
            chunk_lanes = min(lanes, max(chunk_lanes, 1))
            chunk_rows = min(floor_pow2(max(cells // chunk_lanes, chunk_rows or 1)), max_rows)
        room = _shard_room(chunk_rows * chunk_lanes * row_bytes)
        across = -(-lanes // chunk_lanes)
        across = -(-across // -(-across // room))  # Split the lanes evenly, if they do not fit.
        shard_rows = min(chunk_rows * floor_pow2(room // across), max_rows)
        return cls(
            ("time", "lane"), dtype, row_shape, lanes,
            chunk_rows, chunk_lanes, shard_rows, across * chunk_lanes,
            is_small, _level(row_bytes), codec,
        )  # fmt: skip

    @classmethod
    def for_list(
        cls,
        dim: str,
        dtype: str,
        row_shape: tuple[int, ...],
        *,
        chunk_rows: int,
        max_rows: int,
        planes: bool = False,
        codec: Codec = "zstd",
    ) -> Self:
        """Lays out an array with no lanes, with at most these rows in a chunk and a shard."""
        row_bytes = np.dtype(dtype).itemsize * math.prod(row_shape)
        chunk_rows = floor_pow2(min(chunk_rows, max_rows, _CHUNK_BYTES // row_bytes))
        shard_rows = floor_pow2(min(max_rows, chunk_rows * _shard_room(chunk_rows * row_bytes)))
        if planes and row_bytes > _MOST_PLANES:
            codec = "zstd"
        sizes = chunk_rows, 1, shard_rows, 1
        return cls((dim,), dtype, row_shape, 1, *sizes, planes, _level(row_bytes), codec)

    @cached_property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.row_shape)

    @cached_property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.chunk_lanes * self.row_bytes

    @property
    def chunk_is_row(self) -> bool:
        """Whether a chunk is one row of one lane, with its bytes in their usual order."""
        return self.chunk_bytes == self.row_bytes and not self.planes

    @property
    def is_transposed(self) -> bool:
        """Whether a chunk's axes are stored in reverse."""
        return self.planes and self.codec == "zstd"

    @property
    def chunks_across(self) -> int:
        """The chunks of one shard that lie side by side."""
        return self.shard_lanes // self.chunk_lanes

    @property
    def shard_chunks(self) -> int:
        return self.shard_rows // self.chunk_rows * self.chunks_across

    @property
    def shards_across(self) -> int:
        """The shards of one block. A block is `shard_rows` rows of all lanes."""
        return -(-self.lanes // self.shard_lanes)

    @property
    def chunks_wide(self) -> int:
        """The chunks of one block that lie side by side."""
        return self.shards_across * self.chunks_across

    def blocks(self, start: int, stop: int) -> range:
        """The blocks from the one of row `start` to the last that has a row before `stop`."""
        return range(start // self.shard_rows, -(-stop // self.shard_rows))

    def chunk_of(self, rows: Ints, lanes: Ints) -> Ints:
        """The chunk that holds each row of a lane. Chunks count in C order over the whole array."""
        return rows // self.chunk_rows * self.chunks_wide + lanes // self.chunk_lanes

    def find_chunks(self, chunks: Ints) -> tuple[Ints, Ints]:
        """The shard of each chunk, and its place there. Shards count in C order too."""
        wide, across = self.chunks_wide, self.chunks_across
        if wide == across:
            return np.divmod(chunks, self.shard_chunks)
        down, side = np.divmod(chunks, wide)
        block, entry = np.divmod(down * across + side % across, self.shard_chunks)
        return block * self.shards_across + side // across, entry

    def key(self, block: int, column: int) -> str:
        """The file name of a block's `column`-th shard."""
        lanes = f".{column}" if len(self.dims) == 2 else ""
        return f"c.{block}{lanes}{'.0' * len(self.row_shape)}"

    def keys(self, blocks: Iterable[int]) -> list[str]:
        """The file names of all the shards of these blocks, in order."""
        return [self.key(block, column) for block in blocks for column in range(self.shards_across)]

    def metadata(self, rows: int, name: str = "row") -> dict[str, Any]:
        """The array's `zarr.json` when it has `rows` rows."""
        little_endian = {"name": "bytes", "configuration": {"endian": "little"}}
        sharding = {
            "chunk_shape": [*self._axes(self.chunk_rows, self.chunk_lanes), *self.row_shape],
            "codecs": self._chunk_codecs(little_endian),
            "index_codecs": [little_endian, {"name": "crc32c"}],
            "index_location": "end",
        }
        shard_shape = [*self._axes(self.shard_rows, self.shard_lanes), *self.row_shape]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [*self._axes(rows, self.lanes), *self.row_shape],
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0, 0]}.get(np.dtype(self.dtype).kind, 0),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": [*self.dims, *(f"{name}_{i}" for i in range(len(self.row_shape)))],
        }

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        tuples: dict[str, Any] = {name: tuple(fields[name]) for name in ("dims", "row_shape")}
        return cls(**fields | tuples)

    @property
    def _type_size(self) -> int:
        """Blosc's shuffle makes a plane of each byte of a "type": here, one step of a chunk."""
        return self.chunk_lanes * self.row_bytes if self.planes else 1

    def _chunk_codecs(self, to_bytes: dict[str, Any]) -> list[dict[str, Any]]:
        if self.codec == "lz4":
            blosc = {
                "cname": "lz4",
                "clevel": 5,
                "shuffle": "shuffle" if self.planes else "noshuffle",
            }
            sizes = {"typesize": self._type_size, "blocksize": self.chunk_bytes}
            return [to_bytes, {"name": "blosc", "configuration": blosc | sizes}, {"name": "crc32c"}]
        zstd = {"name": "zstd", "configuration": {"level": self.zstd_level, "checksum": True}}
        order = list(reversed(range(len(self.dims) + len(self.row_shape))))
        transpose = {"name": "transpose", "configuration": {"order": order}}
        return [transpose, to_bytes, zstd] if self.planes else [to_bytes, zstd]

    def _axes(self, row: int, lane: int) -> tuple[int, ...]:
        return (row, lane)[: len(self.dims)]


def _level(row_bytes: int) -> int:
    """Returns the zstd level. Small rows are few bytes, so a higher level costs little."""
    return 5 if row_bytes < _SMALL_ROW_BYTES else 3


def _shard_room(chunk_bytes: int) -> int:
    """How many chunks of this size a shard may hold."""
    return max(1, min(MAX_SHARD_CHUNKS, MAX_SHARD_BYTES // chunk_bytes))
