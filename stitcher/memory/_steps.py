"""The steps that every contender is given, in files that each process maps. It needs no JAX."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stitcher._src.base.arrays import DType, HostArray
from stitcher.memory._peers import Rows
from stitcher_storage import floor_pow2

DONE, TERMINATED, FINAL_ROW, REMAPS = "done", "terminated", "final row", "remaps"
FINAL = "final "  # Before the name of a leaf of `obs`.
_SEGMENT_BYTES, _SEGMENT_ROWS = 2**23, 2**12


class Column(NamedTuple):
    """A file of rows."""

    path: Path
    shape: tuple[int, ...]
    dtype: DType

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def map(self) -> HostArray:
        data = np.asarray(np.memmap(self.path, mode="r"))
        return data.view(self.dtype).reshape(-1, *self.shape)


@dataclass(frozen=True)
class Steps:
    """Episodes end to end, cut into `lanes` of `length` steps. A lane's last step ends an episode.

    Attributes:
        trees: For each field of a segment, its tree as `trees.describe` gives it.
        leaves: For each field, the names of its columns.
        columns: The leaves' columns; `DONE`; `TERMINATED`; the stored goals as `REMAPS`; and, if
            there are final observations, `FINAL_ROW`: the index of each step's final observation,
            or -1 to use the step's own observation.
    """

    trees: dict[str, Any]
    leaves: dict[str, list[str]]
    columns: dict[str, Column]
    lanes: int
    length: int

    @property
    def count(self) -> int:
        return self.lanes * self.length

    @property
    def step_bytes(self) -> int:
        """The bytes of one step as plain arrays."""
        return self._bytes(name for names in self.leaves.values() for name in names)

    @property
    def segment_length(self) -> int:
        """The steps of each lane in one `add`."""
        rows = min(_SEGMENT_BYTES // self.step_bytes, _SEGMENT_ROWS)
        return floor_pow2(min(max(rows // self.lanes, 8), self.length // 2))

    def raw_bytes(self) -> int:
        """All steps and final observations as plain arrays, as `Stats.raw_bytes` counts them."""
        finals = int(self.done(0, self.length).sum()) * (FINAL_ROW in self.columns)
        return self.count * self.step_bytes + finals * self._bytes(self.leaves["obs"])

    def whole(self, name: str) -> HostArray:
        """Returns a column as a memory-mapped `[length, lanes, ...]`."""
        rows = self.columns[name].map()[: self.count]
        return rows.reshape(self.lanes, self.length, *rows.shape[1:]).swapaxes(0, 1)

    def read(self, name: str, start: int, stop: int) -> HostArray:
        return self.whole(name)[start:stop].copy()

    def done(self, start: int, stop: int) -> HostArray:
        done = self.read(DONE, start, stop)
        done[-1] |= stop == self.length
        return done

    def final(self, name: str, start: int, stop: int) -> HostArray:
        """A leaf of `final_obs`."""
        final, at = self.read(name, start, stop), self.read(FINAL_ROW, start, stop)
        if (known := at >= 0).any():
            final[known] = self.columns[FINAL + name].map()[at[known]]
        return final

    def as_bytes(self, start: int, stop: int) -> Rows:
        """Returns the steps as bytes, so that a peer takes any tree and dtype without widening."""
        done = self.done(start, stop)

        def joined(names: list[str]) -> HostArray:
            leaves = (self.read(x, start, stop).reshape(*done.shape, -1) for x in names)
            return np.concatenate([x.view(np.uint8) for x in leaves], axis=-1)

        obs = joined(self.leaves["obs"])
        rows = {"obs": obs, "next_obs": np.roll(obs, -1, axis=0), "done": done}
        rest = [x for field, names in self.leaves.items() if field != "obs" for x in names]
        reward, *others = self.leaves["reward"]
        _, shape, dtype = self.columns[reward]
        if not (others or shape) and dtype == np.float32 and rest != [reward]:
            rows["reward"] = self.read(reward, start, stop)  # SB3 has room for that anyway.
            rest.remove(reward)
        return rows | {"action": joined(rest)}

    def _bytes(self, names: Iterable[str]) -> int:
        return sum(self.columns[name].row_bytes for name in names)


def write_columns(blocks: Iterable[dict[str, HostArray]], folder: Path) -> dict[str, Column]:
    """Appends each array of each block to the file for its name."""
    columns: dict[str, Column] = {}
    for block in blocks:
        for name, rows in block.items():
            new = Column(folder / f"{len(columns)}.bin", rows.shape[1:], rows.dtype)
            with columns.setdefault(name, new).path.open("ab") as file:
                file.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
    return columns
