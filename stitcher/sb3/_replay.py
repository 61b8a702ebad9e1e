"""`ReplayBuffer`: SB3's plain, dict and n-step buffers in one, with compressed observations."""

import inspect
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from stitcher._src.base.arrays import HostArray, Ints
from stitcher._src.base.checks import check_int
from stitcher._src.base.errors import NotReady
from stitcher.sb3._base import BaseReplayBuffer
from stitcher.sb3._history import History
from stitcher.sb3._views import READ_ONLY, ObservationView


class ReplayBuffer(BaseReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC, TD3 and DDPG that stores each frame once, compressed.

    It replaces SB3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer`, and samples the
    same batches from the same seed. It takes their arguments, with these in `replay_buffer_kwargs`:

    Observations under 64 bytes are stored raw. As in SB3, an n-step return stops at a `done`, a
    timeout or the newest step, but not at the reset of a second `learn()`.

    Args:
        optimize_memory_usage: Has no effect, since each state is stored once anyway.
        handle_timeout_termination: Whether a row that ends at a time limit is drawn as not done.
        n_steps: The number of rewards to sum in each row.
        gamma: The model's discount. Needed if `n_steps > 1`.

    Raises:
        ValueError: The model has a different `n_steps`, which SB3 does not pass to a custom buffer.
    """

    __module__ = "stitcher.sb3"  # Pickled buffers and models use this module name.

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        spaces_and_device = observation_space, action_space, device
        super().__init__(
            buffer_size, *spaces_and_device, n_envs, handle_timeout_termination, n_steps, gamma
        )
        _check_model(self)
        # These take a few bytes a step, so they are SB3's own arrays, which its code writes to.
        shape, dtype = (self.buffer_size, self.n_envs), self._maybe_cast_dtype(action_space.dtype)
        self.actions = np.zeros((*shape, self.action_dim), dtype)
        self.rewards, self.dones, self.timeouts = (np.zeros(shape, np.float32) for _ in range(3))
        self._time, self._histories = 0, self._new_histories()

    @property
    def observations(self) -> Any:
        """As in SB3: `[buffer_size, n_envs, ...]`, or a dict of those. Indexing decodes a copy."""
        return self._views(is_next=False)

    @observations.setter
    def observations(self, value: Any) -> None:
        raise TypeError(READ_ONLY)

    @property
    def next_observations(self) -> Any:
        """Like `observations`, for the observation that follows each step."""
        return self._views(is_next=True)

    @next_observations.setter
    def next_observations(self, value: Any) -> None:
        raise TypeError(READ_ONLY)

    @property
    def nbytes(self) -> int:
        """The bytes held, including the arrays that are preallocated for all of `buffer_size`."""
        raw = sum(x.nbytes for x in (self.actions, self.rewards, self.dones, self.timeouts))
        return raw + sum(history.nbytes for history in self._histories.values())

    def reset(self) -> None:
        """Empties the buffer."""
        super().reset()
        self._time, self._histories = 0, self._new_histories()

    def add(
        self,
        obs: HostArray | dict[str, HostArray],
        next_obs: HostArray | dict[str, HostArray],
        action: HostArray,
        reward: HostArray,
        done: HostArray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Stores one step of every environment. It can be drawn at once.

        Raises:
            ValueError: A shape or a key is wrong, or `pos` was set by hand. Nothing is stored.
        """
        step, pos = self._step(obs, next_obs, action, reward, done, infos), self.pos
        if pos != self._time % self.buffer_size:
            raise ValueError(
                f"pos was set to {pos}, but this buffer only appends. Set it back to "
                f"{self._time % self.buffer_size}, or call reset() and add the steps to keep."
            )
        for key, history in self._histories.items():
            history.write(self._time, step.obs[key], step.next_obs[key])
        self.actions[pos], self.rewards[pos], self.dones[pos] = step.action, step.reward, step.done
        if self.handle_timeout_termination:
            self.timeouts[pos] = step.timeout
        self._time += 1
        self._advance()

    def sample(  # type: ignore[override, unused-ignore]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        """Draws transitions with NumPy's global random numbers, and normalizes them with `env`.

        Raises:
            NotReady: The buffer is empty.
        """
        if not self.size():
            raise NotReady("The buffer is empty. Add a step first, or raise learning_starts.")
        places = np.random.randint(0, self.size(), size=check_int("batch_size", batch_size, 0))
        return self._get_samples(places, env)

    def __getstate__(self) -> dict[str, Any]:
        plain = {key: history.to_plain(self._time) for key, history in self._histories.items()}
        return self.__dict__ | {"_histories": plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._histories = self._new_histories()
        for key, history in self._histories.items():
            history.restore(state["_histories"][key], self._time)

    def _get_samples(  # type: ignore[override, unused-ignore]
        self, batch_inds: Ints, env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        """Returns the transitions at these ring indices, each from a random environment."""
        count = len(batch_inds)
        lane = np.random.randint(0, self.n_envs, size=count)
        if self.n_steps == 1:
            last, discounts = batch_inds, None
            rewards = self._normalize_reward(self.rewards[batch_inds, lane][:, None], env)
        else:
            last, rewards, discounts = self._returns(batch_inds, lane, env)
        dones = self.dones[last, lane] * (1 - self.timeouts[last, lane])

        # One read gives both states, which mostly lie in one chunk.
        where = np.concatenate([batch_inds, last]), np.concatenate([lane, lane])
        is_next = np.arange(2 * count) >= count
        both = {key: self._read(key, is_next, *where) for key in self._histories}
        tensor = partial(self.to_torch, copy=False)  # Every array here is new.

        def observations(half: slice) -> Any:
            rows = {key: x[half] for key, x in both.items()}
            obs: Any = self._normalize_obs(rows.get(None, rows), env)
            return tensor(obs) if None in rows else {key: tensor(x) for key, x in obs.items()}

        return (ReplayBufferSamples if None in both else DictReplayBufferSamples)(
            observations=observations(slice(count)),
            actions=tensor(self.actions[batch_inds, lane]),
            next_observations=observations(slice(count, None)),
            dones=tensor(dones[:, None]),
            rewards=tensor(rewards),
            discounts=None if discounts is None else tensor(discounts),
        )

    def _returns(
        self, first: Ints, lane: Ints, env: VecNormalize | None
    ) -> tuple[Ints, HostArray, HostArray]:
        """Returns each n-step transition's last index, return and discount, rounded as in SB3."""
        ahead = np.arange(self.n_steps)
        places = (first[:, None] + ahead) % self.buffer_size
        at = places, lane[:, None]
        stops = (self.dones[at] != 0) | (self.timeouts[at] != 0)
        stops |= places == (self.pos - 1) % self.buffer_size
        stops[:, -1] = True
        taken = stops.argmax(axis=1)[:, None] + 1
        weights = self.gamma ** ahead.astype(np.float32)
        terms = self._normalize_reward(self.rewards[at], env) * weights * (ahead < taken)
        last = (first + taken[:, 0] - 1) % self.buffer_size
        return last, terms.sum(axis=1, keepdims=True), self.gamma ** taken.astype(np.float32)

    def _new_histories(self) -> dict[Any, History]:
        sizes = self.n_envs, self.buffer_size
        return {key: History(shape, dtype, *sizes) for key, (shape, dtype) in self._keys().items()}

    def _read(self, key: Any, is_next: Any, place: Ints, lane: Ints) -> HostArray:
        """Reads observations at ring indices. As in SB3, an index never written holds zeros."""
        history, newest = self._histories[key], self._time - 1
        time = newest - (newest - place.astype(np.int64)) % self.buffer_size
        is_next, written = np.broadcast_to(is_next, time.shape), time >= 0
        if written.all():
            return history.read(time, lane, is_next)
        rows = np.zeros((len(time), *history.shape), history.dtype)
        rows[written] = history.read(time[written], lane[written], is_next[written])
        return rows

    def _views(self, *, is_next: bool) -> Any:
        sizes = self.buffer_size, self.n_envs
        views = {
            key: ObservationView((*sizes, *x.shape), x.dtype, partial(self._read, key, is_next))
            for key, x in self._histories.items()
        }
        return views.get(None, views)


def _check_model(buffer: ReplayBuffer) -> None:
    """Raises if the model asks for different n-step returns than the buffer computes.

    SB3 only warns that it ignores the model's `n_steps`, and SBX says nothing. Neither passes the
    model to the buffer, so this looks for it on the call stack.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_setup_model":
        frame = frame.f_back
    model = frame.f_locals.get("self") if frame else None
    if isinstance(model, OffPolicyAlgorithm) and model.n_steps not in (1, buffer.n_steps):
        raise ValueError(
            f"The model has n_steps={model.n_steps}, but SB3 does not pass that to a custom "
            f"buffer, which would give {buffer.n_steps}-step returns. In its place, give "
            f'replay_buffer_kwargs={{"n_steps": {model.n_steps}, "gamma": {model.gamma}}}.'
        )
