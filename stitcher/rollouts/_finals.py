"""Gets the true final observations from a Gymnasium vector environment."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from stitcher._src.base.arrays import Mask, PyTree


def with_finals(obs: PyTree, info: Mapping[str, Any], lanes: Mask) -> PyTree:
    """A copy of `obs` with `info["final_obs"]` in these lanes."""
    result = jax.tree.map(np.array, obs)
    for lane in np.flatnonzero(lanes).tolist():
        _put(result, lane, _of_lane(info.get("final_obs"), obs, lane, len(lanes)))
    return result


@contextlib.contextmanager
def copying_finals(env: Any) -> Iterator[None]:
    """Makes a `SyncVectorEnv` copy final observations, since a reset may overwrite them."""
    if all(kind.__name__ != "SyncVectorEnv" for kind in type(env).__mro__):
        yield
        return
    singles, env.envs = env.envs, [_CopyingFinal(x) for x in env.envs]
    try:
        yield
    finally:
        env.envs = singles


class AtariGames:
    """Detects which lanes of ale-py's vector environment were really reset.

    With `life_loss_info=True` it reports terminated at a lost life, but the game goes on, and
    `info["final_obs"]` holds uninitialized memory.
    """

    def __init__(self, info: Mapping[str, Any]) -> None:
        self._first_frames = self._read(info)

    def restarted(self, info: Mapping[str, Any]) -> Mask:
        """The lanes that have begun a game since the last `info`."""
        before, self._first_frames = self._first_frames, self._read(info)
        return np.asarray(before != self._first_frames)

    @staticmethod
    def _read(info: Mapping[str, Any]) -> Any:
        return info["frame_number"] - info["episode_frame_number"]


class _CopyingFinal:
    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: PyTree) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self._env.step(action)
        obs = copy.deepcopy(obs) if terminated or truncated else obs
        return obs, reward, terminated, truncated, info


def _of_lane(final: Any, obs: PyTree, lane: int, lanes: int) -> PyTree:
    """Gymnasium lists one observation for each lane. Others, such as Isaac Lab, give a batch."""
    if isinstance(final, Mapping) and isinstance(obs, Mapping):
        return {key: _of_lane(final.get(key), x, lane, lanes) for key, x in obs.items()}
    if isinstance(final, tuple) and isinstance(obs, tuple):
        return [_of_lane(x, y, lane, lanes) for x, y in zip(final, obs, strict=True)]
    if final is None or isinstance(final, Mapping) or len(final) != lanes or final[lane] is None:
        raise ValueError(
            f'An episode ended in lane {lane}, but info has no "final_obs" for it, as '
            f"AutoresetMode.SAME_STEP promises: an entry for each of the {lanes} lanes, or a batch "
            "shaped like obs. Remove the wrapper that drops it."
        )
    return final[lane]


def _put(batch: PyTree, lane: int, value: PyTree) -> None:
    """Writes one lane's observation, whose containers need not be of the batch's types."""
    if isinstance(batch, np.ndarray):
        batch[lane] = value
    else:
        for key in batch if isinstance(batch, Mapping) else range(len(batch)):
            _put(batch[key], lane, value[key])
