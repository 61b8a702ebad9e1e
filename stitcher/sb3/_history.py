"""The `obs` and `next_obs` of one key, for the latest steps: raw if tiny, and else as frames."""

import math
from typing import Any

import numpy as np

from stitcher._src.base.arrays import DType, HostArray, Ints, Mask
from stitcher.sb3._frames import Frames
from stitcher.sb3._stacks import Stacking, find_stacking
from stitcher_storage import floor_pow2

_TINY_BYTES = 64  # Under this, a million steps take at most 128 MB, and are not worth decoding.
_SEGMENT_STEPS, _SEGMENT_BYTES = 256, 2**22  # The most steps and bytes compressed at once.
_FEWEST_STEPS = 16  # Even if they take more bytes: each append copies the rows of an open chunk.


class History:
    """Keeps new steps in a raw, readable ring, and compresses them a segment at a time.

    The caller counts the time, so a step that was interrupted by an error is simply written again.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DType, lanes: int, held_steps: int) -> None:
        self.shape, self.dtype, self._held_steps = shape, dtype, held_steps
        nbytes, steps = math.prod(shape) * dtype.itemsize, held_steps
        self._stays_raw = nbytes < _TINY_BYTES or dtype.itemsize > 8
        if not self._stays_raw:
            steps = max(_SEGMENT_BYTES // (2 * lanes * nbytes), _FEWEST_STEPS)
            steps = floor_pow2(min(steps, _SEGMENT_STEPS, held_steps))
        self._raw = np.zeros((2, steps, lanes, *shape), dtype)  # A ring of `obs` and `next_obs`.
        self._parts: list[Frames] = []  # A new one begins where the stacking changes.
        self._next_look = 0  # The time at which to detect the stacking again.

    @property
    def nbytes(self) -> int:
        return self._raw.nbytes + sum(part.nbytes for part in self._parts)

    def write(self, time: int, obs: HostArray, next_obs: HostArray) -> None:
        """Stores the step that follows the last. Both arrays are `[lanes, *shape]`."""
        row = time % self._raw.shape[1]
        if not row and not self._stays_raw and time > self._compressed:
            self._compress(time)
        self._raw[0, row], self._raw[1, row] = obs, next_obs

    def read(self, time: Ints, lane: Ints, is_next: Mask) -> HostArray:
        """`[N, *shape]`: the `obs` of held steps, or their `next_obs` where `is_next`."""
        state, row = is_next.astype(np.int64), time % self._raw.shape[1]
        waiting = time >= self._compressed
        if waiting.all():
            return self._raw[state, row, lane]
        # Usually one part has nearly all rows. It reads into the result itself, to save a copy.
        masks = [(part.begin <= time) & (time < part.end) for part in self._parts]
        main = int(np.argmax([mask.sum() for mask in masks]))
        stand_in = np.where(masks[main], time, self._parts[main].end - 1)
        rows = self._parts[main].read(stand_in, lane, is_next).view(self.dtype)
        for i, (part, at) in enumerate(zip(self._parts, masks, strict=True)):
            if i != main and at.any():
                rows[at] = part.read(time[at], lane[at], is_next[at]).view(self.dtype)
        if waiting.any():
            rows[waiting] = self._raw[state[waiting], row[waiting], lane[waiting]]
        return rows

    def to_plain(self, time: int) -> dict[str, Any]:
        """Returns the steps before `time` as plain values for pickling, free of our classes."""
        waiting = np.arange(max(self._compressed, time - self._held_steps), time)
        return {
            "parts": [part.to_plain() for part in self._parts],
            "waiting": self._raw[:, waiting % self._raw.shape[1]],
            "raw_steps": self._raw.shape[1],
            "stays_raw": self._stays_raw,
            "next_look": self._next_look,
        }

    def restore(self, plain: dict[str, Any], time: int) -> None:
        waiting, steps = plain["waiting"], plain["raw_steps"]
        self._raw = np.zeros((2, steps, *self._raw.shape[2:]), self.dtype)
        self._raw[:, np.arange(time - waiting.shape[1], time) % steps] = waiting
        self._parts = [Frames.from_plain(part, self.shape) for part in plain["parts"]]
        self._stays_raw, self._next_look = plain["stays_raw"], plain["next_look"]

    @property
    def _compressed(self) -> int:
        """The time of the first step that is still raw."""
        return self._parts[-1].end if self._parts else 0

    def _compress(self, time: int) -> None:
        """Moves the full ring into the parts, and drops the steps that are no longer held."""
        obs, next_obs = self._raw.view(f"u{self.dtype.itemsize}")
        parts, stacking = list(self._parts), None
        if time >= self._next_look:
            stacking = find_stacking(*(x.reshape(-1, *self.shape) for x in (obs, next_obs)))
        if stacking:  # Back off, so that even a stream whose stacking varies has few parts.
            self._next_look = time + min(time, self._held_steps // 8)
        if not parts or stacking not in (None, parts[-1].stacking):
            begin = self._compressed
            parts.append(Frames.empty(stacking or Stacking(), begin, next_obs, self._held_steps))
        parts[-1] = parts[-1].extended(obs, next_obs)
        oldest = time - self._held_steps
        self._parts = [part.dropped_before(oldest) for part in parts if part.end > oldest]
