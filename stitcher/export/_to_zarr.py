"""Episodes as ragged arrays: rows end to end along `step`, and a table along `episode`."""

import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
import zarr
from zarr.codecs import ZstdCodec
from zarr.storage import LocalStore

from stitcher._src.base import trees
from stitcher._src.base.arrays import HostArray
from stitcher._src.index.names import new_leaf_name
from stitcher._src.index.schema import FIELDS
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.lazy import LazyArray
from stitcher.export._exporting import (
    PIECE_ROWS,
    Advance,
    final_obs_of,
    leaves_of,
    plain_dtype,
    rows_per_piece,
)

_TABLE = ("id", "lane", "start", "length", "evicted")


class Column:
    """A Zarr array that is filled from its start, with one chunk in memory."""

    def __init__(
        self,
        group: zarr.Group,
        name: str,
        dimensions: Sequence[str],
        rows: int,
        like: HostArray | LazyArray,
        label: str | None = None,
    ) -> None:
        shape, dtype = like.shape[1:], plain_dtype(like.dtype)
        chunk = max(1, min(rows, rows_per_piece(math.prod(shape) * dtype.itemsize)))
        self._array = group.create_array(
            name,
            shape=(rows, *shape),
            dtype=dtype,
            chunks=(chunk, *shape),
            compressors=ZstdCodec(level=3, checksum=True),
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=dimensions,
            attributes={"leaf": label, "source_dtype": like.dtype.name} if label else None,
            config={"write_empty_chunks": True},
        )
        self._chunk = np.empty((chunk, *shape), dtype)
        self._written = self._held = 0

    def append(self, rows: HostArray | LazyArray) -> None:
        """Takes an array or a lazy one, of which it reads at most a chunk at a time."""
        done = 0
        while count := min(len(rows) - done, len(self._chunk) - self._held):
            self._chunk[self._held : self._held + count] = rows[done : done + count]
            done, self._held = done + count, self._held + count
            stop = self._written + self._held
            if self._held == len(self._chunk) or stop == self._array.shape[0]:
                self._array[self._written : stop] = self._chunk[: self._held]
                self._written, self._held = stop, 0


def write(episodes: Sequence[Episode], steps: int, folder: Path, advance: Advance) -> None:
    group = zarr.create_group(LocalStore(folder), zarr_format=3)
    columns: dict[str, Column] = {}
    sizes, names = {"step": steps, "episode": len(episodes)}, dict(_names(episodes[0]))

    def append(
        name: str, along: str, rows: HostArray | LazyArray, label: str | None = None
    ) -> None:
        if name not in columns:
            # No array's name has a colon, and a final observation shares the axes of `obs`.
            axes = [f"{name.removeprefix('final_')}:{i}" for i in range(rows.ndim - 1)]
            columns[name] = Column(group, name, [along, *axes], sizes[along], rows, label)
        columns[name].append(rows)

    offset = 0
    for position, episode in enumerate(episodes):
        leaves, final = leaves_of(episode), final_obs_of(episode)
        for label, leaf in leaves.items():
            append(names[label], "step", leaf, label)
        for start in range(0, max(1, episode.length), PIECE_ROWS):
            rows = np.arange(start, min(start + PIECE_ROWS, episode.length))
            append("episode_index", "step", np.full_like(rows, position))
            append("t", "step", episode.evicted + rows)

        record = {name: getattr(episode, name) for name in (*_TABLE, "terminated", "truncated")}
        for name, value in (record | {"offset": offset, "has_final": final is not None}).items():
            append(name, "episode", np.array([value]))
        labels = [f"obs{path}" for _, path in trees.paths(episode.obs)]
        finals = jax.tree.leaves(final) or [
            np.zeros(leaves[label].shape[1:], leaves[label].dtype) for label in labels
        ]
        for label, value in zip(labels, finals, strict=True):
            append(f"final_{names[label]}", "episode", value[None], f"final_{label}")
        offset += episode.length
        advance(episode.length)

    # xarray warns if this is missing, and zarr-python warns that it is an extension.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(group.store)


def _names(episode: Episode) -> Iterator[tuple[str, str]]:
    """Each leaf's label, and the name of its array."""
    taken: set[str] = set()
    for field in FIELDS:
        for keys, path in trees.paths(getattr(episode, field)):
            yield field + path, new_leaf_name(field, keys, taken)
