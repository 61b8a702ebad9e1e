"""What both buffers share: SB3's arguments, the checks of a step, and the position in the ring."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers

from stitcher._src.base.arrays import DType, HostArray
from stitcher._src.base.checks import check_int, check_share

Observations = dict[Any, HostArray]  # By key. A space that is no `Dict` has the one key `None`.


class Step(NamedTuple):
    """One step of every environment, in SB3's dtypes. It may share the caller's memory.

    Attributes:
        obs: `[n_envs, ...]` for each key, as is `next_obs`.
        action: `[n_envs, action_dim]`.
        reward: `[n_envs]` in `float32`, as are `done` and `timeout`.
    """

    obs: Observations
    next_obs: Observations
    action: HostArray
    reward: HostArray
    done: HostArray
    timeout: HostArray


class BaseReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc, unused-ignore]
    """SB3's replay buffer without its arrays. A subclass stores what `_step` returns."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str,
        n_envs: int,
        handle_timeout_termination: bool,
        n_steps: int,
        gamma: float | None,
    ) -> None:
        self.n_steps = check_int("n_steps", n_steps, 1)
        if gamma is None and self.n_steps > 1:
            raise ValueError("n_steps needs gamma beside it in replay_buffer_kwargs: the model's.")
        self.gamma = 1.0 if gamma is None else check_share("gamma", gamma)
        n_envs = check_int("n_envs", n_envs, 1)
        steps = max(check_int("buffer_size", buffer_size, 1) // n_envs, 1)
        # Skip the intermediate base classes, which would allocate SB3's arrays.
        buffers.BaseBuffer.__init__(self, steps, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination

    def _keys(self) -> dict[Any, tuple[tuple[int, ...], DType]]:
        """The shape and dtype of one environment's observation, by key."""
        space: Any = self.observation_space
        if isinstance(self.obs_shape, dict):
            return {key: (shape, space[key].dtype) for key, shape in self.obs_shape.items()}
        return {None: (self.obs_shape, space.dtype)}

    def _step(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any
    ) -> Step:
        """Checks and converts the arguments of `add`. It changes nothing."""
        lanes, keys = self.n_envs, self._keys()
        if (done := np.asarray(done, np.float32)).size != lanes:
            raise ValueError(
                f"The buffer was made for n_envs={lanes}, but got a step of {done.size} "
                "environments. Their number cannot change: give the model as many as the buffer "
                "has, or start a new buffer."
            )
        timeout = np.zeros(lanes, np.float32)
        if self.handle_timeout_termination:
            if len(infos) not in (1, lanes):
                raise ValueError(f"infos has {len(infos)} dicts. Give one for each of {lanes}.")
            timeout[:] = [bool(info.get("TimeLimit.truncated")) for info in infos]
        action = np.asarray(action, self._maybe_cast_dtype(self.action_space.dtype))
        if action.size == lanes * self.action_dim:  # SB3 flattens it.
            action = action.reshape(lanes, self.action_dim)
        return Step(
            _observations("obs", obs, keys, lanes),
            _observations("next_obs", next_obs, keys, lanes),
            _shaped("action", action, (lanes, self.action_dim)),
            _shaped("reward", np.asarray(reward, np.float32), (lanes,)),
            done.reshape(lanes),
            timeout,
        )

    def _advance(self) -> None:
        self.pos: int = (self.pos + 1) % self.buffer_size
        self.full |= self.pos == 0


def _observations(
    name: str, obs: Any, keys: dict[Any, tuple[tuple[int, ...], DType]], lanes: int
) -> Observations:
    arrays = {}
    for key, (shape, dtype) in keys.items():
        try:
            value = obs if key is None else obs[key]
        except (KeyError, IndexError, TypeError):
            raise ValueError(
                f"{name} has no key {key!r}. Give a dict with the space's keys: {list(keys)}."
            ) from None
        label = name if key is None else f"{name}[{key!r}]"
        arrays[key] = _shaped(label, np.asarray(value, dtype), (lanes, *shape))
    return arrays


def _shaped(name: str, array: HostArray, shape: tuple[int, ...]) -> HostArray:
    """Adds or drops axes of length 1. Any other reshaping would scramble an image."""
    if array.shape == shape:
        return array
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(
            f"{name} has the shape {array.shape}, but this buffer takes {shape}, with the "
            "environments first. Give what model.env gives: SB3 moves an image's channels first."
        )
    return array.reshape(shape)
