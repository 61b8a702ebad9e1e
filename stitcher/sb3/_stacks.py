"""Finds out from some steps whether observations are stacks of frames, and along which axis."""

import math
from typing import NamedTuple

import numpy as np

from stitcher._src.base.arrays import HostArray, Mask

_MOST_FRAMES = 64
_TRIAL_ROWS = 16


class Stacking(NamedTuple):
    """An observation as `frames` frames along `axis`, oldest first. The default is one frame."""

    frames: int = 1
    axis: int = 0

    def split(self, rows: HostArray, shape: tuple[int, ...]) -> HostArray:
        """A view of C-ordered `[..., *shape]` as `[..., frames, outer, inner]`."""
        leading = rows.shape[: rows.ndim - len(shape)]
        return rows.reshape(*leading, *self._sizes(shape)).swapaxes(-3, -2)

    def join(self, frames: HostArray, shape: tuple[int, ...]) -> HostArray:
        """`[N, frames, values]` as C-ordered `[N, *shape]`."""
        outer, count, inner = self._sizes(shape)
        if outer == 1:
            return frames.reshape(-1, *shape)
        rows = np.empty((len(frames), *shape), frames.dtype)
        parts = self.split(rows, shape)
        for i in range(count):  # For 84x84x4, this is four times as fast as one transposition.
            parts[:, i] = frames[:, i].reshape(-1, outer, inner)
        return rows

    def _sizes(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        return (
            math.prod(shape[: self.axis]),
            self.frames,
            math.prod(shape[self.axis :]) // self.frames,
        )


def same(a: HostArray, b: HostArray) -> Mask:
    """Whether two arrays `[..., frames, outer, inner]` agree in those three axes."""
    return np.asarray((a == b).all(axis=(-3, -2, -1)))


def slides(obs: HostArray, next_obs: HostArray) -> Mask:
    """Whether each split `next_obs` is its `obs` without the oldest frame, and with a new one."""
    return same(obs[..., 1:, :, :], next_obs[..., :-1, :, :])


def find_stacking(obs: HostArray, next_obs: HostArray) -> Stacking | None:
    """Finds the deepest stack that fits most of these rows `[N, ...]`. `None` if none changes.

    A wrong answer only costs bytes, since every stored row is compared again.
    """
    shape = obs.shape[1:]
    changed = np.flatnonzero((obs != next_obs).reshape(len(obs), -1).any(axis=1))
    if not len(changed):
        return None
    trial = changed[:: -(-len(changed) // _TRIAL_ROWS)]
    obs, next_obs = obs[trial], next_obs[trial]
    for frames in range(_MOST_FRAMES, 1, -1):
        for axis in (axis for axis, size in enumerate(shape) if size % frames == 0):
            stacking = Stacking(frames, axis)
            if slides(stacking.split(obs, shape), stacking.split(next_obs, shape)).mean() > 0.5:
                return stacking
    return Stacking()
