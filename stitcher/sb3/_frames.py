"""Observations as compressed frames. A frame that an earlier observation had is not stored again.

A *lane* is one environment, and a *state* is a step's `obs` or its `next_obs`. Most steps add one
new frame: their `obs` is the last `next_obs`, and their `next_obs` is shifted by one frame. Every
step is compared bit for bit, and frames that break that rule are stored separately. So resets and
their padding need no special case, and any stream is read back exactly.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints, Mask
from stitcher.sb3._stacks import Stacking, same, slides
from stitcher_storage import Array, Cells, Layout, encoding, read_all
from stitcher_storage.shard import Shard

# Long chunks store a game in a half to a quarter of the bytes of 16 kB chunks, which hold two Atari
# frames. They are used only for frames that compress well: others would just read slower.
_LONG_CHUNK_BYTES, _LONG_CHUNK_STEPS, _COMPRESSES_WELL = 2**18, 32, 4
_ARRAYS = "newest", "others", "links"


@dataclass(frozen=True)
class Frames:
    """The observations of some consecutive steps, under one `Stacking`. It is immutable.

    Values are unsigned integers, so that comparing them compares their bits.

    Attributes:
        shape: The shape of one observation.
        begin: The time of the first row of `newest` and `links`.
        newest: `[time, lane, values]`: the newest frame of each `next_obs`.
        others: The frames that are not in `newest`, in order of time.
        links: `[time, lane, state, 2]`: `(first, count)`, where a state's oldest frames are
            `others[first:first + count]`. Its remaining frames are the latest in `newest`.
    """

    shape: tuple[int, ...]
    stacking: Stacking
    begin: int
    newest: Array
    others: Array
    links: Array

    @classmethod
    def empty(cls, stacking: Stacking, begin: int, trial: HostArray, held_steps: int) -> Self:
        """Returns empty arrays for `held_steps` steps like `trial`, `[T, lanes, *shape]`."""
        lanes, shape = trial.shape[1], trial.shape[2:]
        values, max_rows = math.prod(shape) // stacking.frames, max(held_steps // 8, 16)

        def layout(lanes: int, steps: int | None) -> Layout:
            kind = trial.dtype.name, (values,), lanes
            return Layout.for_lanes(*kind, max_rows=max_rows, chunk_rows=steps, codec="lz4")

        run = stacking.split(trial, shape)[:_LONG_CHUNK_STEPS, 0, -1].reshape(1, -1, values)
        steps = None
        if encoding.content_bytes(layout(1, None), run) * _COMPRESSES_WELL <= run.nbytes:
            steps = min(_LONG_CHUNK_BYTES // run[0, 0].nbytes, _LONG_CHUNK_STEPS) or 1
        links = Layout.for_lanes("int64", (2, 2), lanes, max_rows=max_rows, codec="lz4")
        arrays = map(Array.empty, (layout(lanes, steps), layout(1, steps), links))
        return cls(shape, stacking, begin, *arrays)

    @property
    def end(self) -> int:
        """The time after the last step."""
        return self.begin + self.newest.stop

    @property
    def nbytes(self) -> int:
        return self.newest.nbytes + self.others.nbytes + self.links.nbytes

    def extended(self, obs: HostArray, next_obs: HostArray) -> Self:
        """Returns a copy with more steps. Both arguments are C-ordered `[T, lanes, *shape]`."""
        (steps, lanes), frames = obs.shape[:2], self.stacking.frames
        obs, next_obs = (self.stacking.split(x, self.shape) for x in (obs, next_obs))

        # Each lane's states in order: the last `next_obs` so far, then each step's two.
        first, count = np.zeros((2, 1 + 2 * steps, lanes), np.int64)
        count[1] = frames
        if self.newest.stop:
            every, time = np.arange(lanes), np.full(lanes, self.end - 1)
            last = self.stacking.split(self.read(time, every, np.ones(lanes, bool)), self.shape)
            first[0], count[0] = self.links.read(time - self.begin, every)[:, 1].T
            count[1] *= ~same(obs[0], last)
        count[3::2] = frames * ~same(obs[1:], next_obs[:-1])
        count[2::2] = (frames - 1) * ~slides(obs, next_obs)

        # A state with a nonzero count adds that many frames to `others`.
        state, lane = np.nonzero(count[1:])
        sizes = count[1:][state, lane]
        first[1:][state, lane] = self.others.stop + np.cumsum(sizes) - sizes
        own = np.empty((len(state), *obs.shape[2:]), obs.dtype)
        for kind, source in enumerate((obs, next_obs)):
            at = state % 2 == kind
            own[at] = source[state[at] // 2, lane[at]]
        own = own[np.arange(frames) < sizes[:, None]]

        # Any other state reuses the last such state's frames, less one for each shift since.
        order = np.arange(len(count))[:, None]
        source = np.maximum.accumulate(np.where(count > 0, order, 0))
        slid = order // 2 - source // 2
        count = np.maximum(np.take_along_axis(count, source, 0) - slid, 0)
        first = np.where(count > 0, np.take_along_axis(first, source, 0) + slid, self.others.stop)
        links = np.stack([first[1:], count[1:]], -1).reshape(steps, 2, lanes, 2).swapaxes(1, 2)
        return replace(
            self,
            newest=self.newest.append([np.ascontiguousarray(next_obs[:, :, -1])]),
            others=self.others.append([own]),
            links=self.links.append([np.ascontiguousarray(links)]),
        )

    def dropped_before(self, time: int) -> Self:
        """Returns a copy without frames that only earlier steps need. Step `time` must be held."""
        if (row := time - self.begin) <= self.links.start:
            return self
        # No later state has a lower `first` than all of these.
        needed = int(self.links.read_range(row, row + 1)[..., 0].min())
        return replace(
            self,
            newest=self.newest.drop_before(row - self.stacking.frames),
            others=self.others.drop_before(needed),
            links=self.links.drop_before(row),
        )

    def read(self, time: Ints, lane: Ints, is_next: Mask) -> HostArray:
        """`[N, *shape]`: the `obs` of these steps, or their `next_obs` where `is_next`."""
        frames, row, state = self.stacking.frames, time - self.begin, is_next.astype(np.int64)
        first, count = self.links.read(row, lane)[np.arange(len(row)), state].T
        place = np.arange(frames)
        linked = (place < count[:, None]).ravel()
        rows = ((row + state - frames)[:, None] + place).ravel()
        cells = [Cells(self.newest, rows, np.repeat(lane, frames), ~linked)]
        if linked.any():
            cells.append(Cells(self.others, (first[:, None] + place).ravel()[linked]))
        values, *others = read_all(cells)
        if others:
            values[linked] = others[0]
        return self.stacking.join(values.reshape(len(row), frames, -1), self.shape)

    def to_plain(self) -> dict[str, Any]:
        """Returns plain values for pickling, free of our classes. Shards are in file format."""
        arrays = {name: _to_plain(getattr(self, name)) for name in _ARRAYS}
        return {"stacking": tuple(self.stacking), "begin": self.begin, **arrays}

    @classmethod
    def from_plain(cls, plain: dict[str, Any], shape: tuple[int, ...]) -> Self:
        arrays = (_from_plain(plain[name]) for name in _ARRAYS)
        return cls(shape, Stacking(*plain["stacking"]), plain["begin"], *arrays)


def _to_plain(array: Array) -> dict[str, Any]:
    shards = [shard.to_file(b"") for shard in array.shards]
    rest = {name: getattr(array, name) for name in ("start", "stop", "tail", "resident")}
    return {"layout": array.layout.to_json(), "shards": shards, **rest}


def _from_plain(plain: dict[str, Any]) -> Array:
    layout = Layout.from_json(plain["layout"])
    shards = tuple(Shard.from_file(file, layout.shard_chunks) for file in plain["shards"])
    rows = plain["start"], plain["stop"], plain["tail"]
    return Array(layout, *rows, resident=plain["resident"], shards=shards)
