"""`HindsightReplayBuffer`: an `EpisodeBuffer` in the place of SB3's `HerReplayBuffer`."""

import copy
import math
import warnings
from dataclasses import replace
from typing import Any, SupportsFloat

import jax
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer

from stitcher._src.api import pickling
from stitcher._src.api.buffer import EpisodeBuffer, store_of, swap_relabeler
from stitcher._src.base.arrays import HostArray, PyTree
from stitcher._src.base.checks import check_choice, check_share
from stitcher._src.base.errors import NotReady
from stitcher._src.base.segment import Segment
from stitcher._src.device.placement import on_cpu
from stitcher._src.relabel.hindsight import Hindsight
from stitcher.sb3._base import BaseReplayBuffer
from stitcher.sb3._rewards import Rewards

_SEGMENT_STEPS, _SEGMENT_BYTES = 64, 2**24  # The most steps and bytes batched into one `add`.
_SLIGHT = 0.05  # A jump of an observation by less than this looks like noise, not like a reset.
# SB3 samples through these, on arrays that this buffer does not have.
_UNUSED_HOOKS = (
    "_sample_goals",
    "_get_real_samples",
    "_get_virtual_samples",
    "_compute_episode_length",
)


class HindsightReplayBuffer(BaseReplayBuffer, HerReplayBuffer):  # type: ignore[misc, unused-ignore]
    """A `replay_buffer_class` for DQN, SAC, TD3 and DDPG that stores each state once, compressed.

    It takes the arguments of `HerReplayBuffer`, and these in `replay_buffer_kwargs`:

    Like SB3's, it keeps a row's `done` when it changes the goal. Infos from `copy_info_dict` are
    not compressed. Under `VecNormalize`, an n-step return is clipped as a whole. Where it truncates
    an episode itself, it stores the last state as one more row, which is never drawn. A loaded
    buffer keeps its own `buffer_size`, and repeats its draws only in a model with the same `seed`.

    Args:
        n_steps: The number of rewards to sum in each row, all under the row's sampled goal.
        gamma: The model's discount. Needed if `n_steps > 1`.
        pack: As for `EpisodeBuffer`: `"auto"`, or a dict of packings by key of the observation.
        unfinished: Whether to sample from running episodes too. By default it does with
            `n_sampled_goal=0`, or once episodes outlive the buffer.
        max_bytes: As for `EpisodeBuffer`.
        check_final_obs: As for `EpisodeBuffer`: `False` if episodes end where the next begins.

    As in SB3, `her_ratio` and `goal_selection_strategy` may be set at any time.

    Raises:
        TypeError: A subclass overrides one of SB3's private methods, which are never called.
    """

    __module__ = "stitcher.sb3"  # Pickled buffers and models use this module name.

    _ends_since_cut = math.inf  # The steps that have ended an episode since the last `_cut`.

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv | None,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: float = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        pack: PyTree = None,
        unfinished: bool | None = None,
        max_bytes: int | None = None,
        check_final_obs: bool = True,
    ) -> None:
        self._check_hooks()
        keys = observation_space.keys() if isinstance(observation_space, spaces.Dict) else ()
        if not {"achieved_goal", "desired_goal"} <= set(keys):
            raise ValueError(
                "Hindsight needs a Dict observation space with the keys 'achieved_goal' and "
                f"'desired_goal', not {observation_space}."
            )
        if optimize_memory_usage:
            raise ValueError("Leave optimize_memory_usage out: each state is stored once anyway.")
        strategy = _strategy_name(goal_selection_strategy)
        if not isinstance(n_sampled_goal, SupportsFloat) or not n_sampled_goal >= 0:
            raise ValueError(f"n_sampled_goal must be 0 or more, not {n_sampled_goal!r}.")

        spaces_and_device = observation_space, action_space, device
        super().__init__(
            buffer_size, *spaces_and_device, n_envs, handle_timeout_termination, n_steps, gamma
        )
        self.copy_info_dict = copy_info_dict
        self.goal_selection_strategy = GoalSelectionStrategy[strategy.upper()]
        self.n_sampled_goal: Any = n_sampled_goal  # SB3 declares an int, and takes any number.
        self.her_ratio = 1 - 1 / (self.n_sampled_goal + 1)
        self._options = dict[str, Any](
            pack=pack, max_bytes=max_bytes, check_final_obs=check_final_obs
        )
        self.unfinished = True if unfinished is None and n_sampled_goal == 0 else unfinished
        self._rewards = Rewards(env, n_envs)
        self.reset()

    @property
    def env(self) -> VecEnv | None:
        """The vector environment. Its first environment computes the rewards."""
        env: VecEnv | None = self._rewards.env
        return env

    @env.setter
    def env(self, env: VecEnv | None) -> None:
        self._rewards.env = env

    @property
    def buffer(self) -> EpisodeBuffer:
        """The inner `EpisodeBuffer`, with every step so far, for `episodes`, `stats` and `save`."""
        self._follow_settings()
        self._hand_over()
        self._buffer.wait()
        return self._buffer

    def reset(self) -> None:
        """Empties the buffer."""
        super().reset()
        self._rewards.infos, self._time = {}, 0
        self._options = self._options | {"seed": _new_seed()}
        self._buffer = self._make_buffer()
        self._rows: list[Segment] = []  # Steps `[B, ...]` not yet added to the inner buffer.
        self._last: Segment | None = None  # The newest step, while any episode is running.
        self._ends_since_cut = math.inf
        self._stale = True  # Whether steps that can be drawn may not be stitched yet.

    def add(  # type: ignore[override, unused-ignore]
        self,
        obs: dict[str, HostArray],
        next_obs: dict[str, HostArray],
        action: HostArray,
        reward: HostArray,
        done: HostArray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Stores one step of every environment."""
        store_of(self._buffer).owner.check("add")
        step = jax.tree.map(np.array, self._step(obs, next_obs, action, reward, done, infos))
        done = step.done != 0
        timeout = done & (step.timeout != 0)
        row = Segment(
            obs=step.obs,
            action=step.action,
            reward=step.reward,
            terminated=done & ~timeout,
            truncated=timeout,
            final_obs=step.next_obs,
            goal=step.obs["desired_goal"],
        )
        if self._last is not None and (jumped := _jumps(self._last, row)):
            self._cut(jumped)
        self._ends_since_cut += bool(done.any())
        self._gather(row, infos)
        self._last = None if done.all() else row
        self._stale |= bool(done.any())
        self._advance()

    def sample(  # type: ignore[override, unused-ignore]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> DictReplayBufferSamples:
        """Draws transitions, relabels some, and then normalizes them with `env`.

        Raises:
            NotReady: No episode has ended yet. It is a `RuntimeError`, as SB3's is.
        """
        self._check_hooks()
        self._follow_settings()
        stale = self._stale or (self._rows and store_of(self._buffer).unfinished)
        buffer = self.buffer if stale else self._buffer
        try:
            batch = buffer.sample(batch_size, gamma=self.gamma, n_step=self.n_steps, to="numpy")
        except NotReady as error:
            raise NotReady(
                "Unable to sample before the end of the first episode. Make learning_starts "
                "longer than an episode in every environment, or add unfinished=True to "
                "replay_buffer_kwargs."
            ) from error
        self._stale = False

        def observations(obs: PyTree) -> dict[str, torch.Tensor]:
            # As in SB3, a row that is not relabeled keeps the goal that its next state had.
            goal = np.array(obs["desired_goal"])
            goal[batch.relabeled] = batch.goal[batch.relabeled]
            obs = self._normalize_obs(obs | {"desired_goal": goal}, env)
            return {key: self.to_torch(obs[key]) for key in self.obs_shape}

        def column(values: ArrayLike) -> torch.Tensor:
            return self.to_torch(np.asarray(values, np.float32).reshape(-1, 1))

        # `VecNormalize` scales and clips. Its clip is for one reward, so widen it for a sum.
        weight = sum(self.gamma**step for step in range(self.n_steps))
        reward = np.asarray(batch.reward, np.float32)
        if env is not None:
            reward = self._normalize_reward(reward / weight, env) * weight
        return DictReplayBufferSamples(
            observations=observations(batch.obs),
            actions=self.to_torch(batch.action),
            next_observations=observations(batch.next_obs),
            dones=column(batch.terminated),
            rewards=column(reward),
            discounts=column(batch.discount) if self.n_steps > 1 else None,
        )

    def truncate_last_trajectory(self) -> None:
        """Ends the running episodes as truncated. `load_replay_buffer` calls this by default."""
        if self._last is not None:
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated. If the environments "
                "are still in it, load the buffer with truncate_last_traj=False.",
                stacklevel=2,
            )
            self._truncate()

    def __getstate__(self) -> dict[str, Any]:
        frozen = pickling.freeze(self.buffer)
        return self.__dict__ | {"_buffer": frozen, "_rewards": self._rewards.infos}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._rewards = Rewards(None, self.n_envs)
        self._rewards.infos = state["_rewards"]
        if not _is_from_current_seed(self._options["seed"]):
            self._options = self._options | {"seed": _new_seed()}
        self._buffer = pickling.thaw(state["_buffer"], self._make_buffer)

    def _check_hooks(self) -> None:
        for name in _UNUSED_HOOKS:
            if getattr(getattr(self, name), "__func__", None) is not getattr(HerReplayBuffer, name):
                raise TypeError(
                    f"{type(self).__name__} overrides {name}, but HindsightReplayBuffer never "
                    "calls it, so it would have no effect. Override sample, use HerReplayBuffer, "
                    "or give an EpisodeBuffer a stitcher.Hindsight(strategy=your_function)."
                )

    def _hindsight(self) -> Hindsight:
        return Hindsight(
            self._rewards,
            achieved="achieved_goal",
            strategy=_strategy_name(self.goal_selection_strategy),
            remaps=False,  # Like SB3, draw a new goal each time.
            fraction=check_share("her_ratio", self.her_ratio),
            jit=False,
        )

    def _follow_settings(self) -> None:
        """Applies the current ratio and strategy, which is safe because no goals are stored."""
        swap_relabeler(self._buffer, self._hindsight())

    def _make_buffer(self, **store: Any) -> EpisodeBuffer:
        return EpisodeBuffer(
            self.buffer_size * self.n_envs,
            autoreset="same_step",
            relabel=self._hindsight(),
            unfinished=self.unfinished,
            keep_checkpoints=0,  # A pickle holds its own steps.
            **self._options,
            **store,
        )

    def _gather(self, row: Segment, infos: list[dict[str, Any]]) -> None:
        if self.copy_info_dict:
            self._rewards.infos[self._time] = copy.deepcopy(list(infos))
        if self.copy_info_dict or self.n_steps > 1:
            row = replace(
                row, extras={"number": self._time * self.n_envs + np.arange(self.n_envs) + 1}
            )
        self._rows.append(row)
        self._time += 1
        size = len(self._rows) * sum(x.nbytes for x in row.obs.values())
        if len(self._rows) >= _SEGMENT_STEPS or size >= _SEGMENT_BYTES:
            self._hand_over()
            self._stale = True

    def _hand_over(self) -> None:
        if self._rows:
            with on_cpu():  # Packing must not take the GPU, whose memory is PyTorch's.
                segment = jax.tree.map(lambda *rows: np.stack(rows), *self._rows)
                self._buffer.add(segment, copy=False)
            self._rows = []
        if infos := self._rewards.infos:
            stats = self._buffer.stats()
            time = (stats.added_steps - stats.steps) // self.n_envs - 1
            while infos.pop(time, None) is not None:
                time -= 1

    def _cut(self, jumped: dict[str, float]) -> None:
        """Ends the running episodes, since `obs` is not the last `next_obs`.

        A second call of `learn` causes that: it resets the environments without telling the buffer.
        A small jump, or one within an episode of the last jump, is probably not a reset, and gets a
        warning.
        """
        key = max(jumped, key=jumped.__getitem__)
        if self._ends_since_cut <= 1 or jumped[key] < _SLIGHT:
            warnings.warn(
                f"obs[{key!r}] is not the last next_obs, though no episode was done. Unlike "
                "HerReplayBuffer, this buffer takes that for a reset and cuts the episodes there, "
                "so goals come from the short pieces alone. If it was no reset, pass each step's "
                "next_obs as the next step's obs, bit for bit.",
                stacklevel=3,
            )
        self._truncate()
        self._ends_since_cut = 0

    def _truncate(self) -> None:
        """Ends the running episodes with a row that holds their last state, and is never drawn."""
        last = self._last
        assert last is not None
        blank = jax.tree.map(np.zeros_like, last)
        infos = self._rewards.infos.get(self._time - 1, [])
        self._gather(replace(blank, obs=last.final_obs, goal=last.goal), infos)
        self._hand_over()
        self._buffer.truncate()
        self._last = None


def _jumps(last: Segment, row: Segment) -> dict[str, float]:
    """Returns the keys where a running lane's `obs` is not its last `next_obs`, and by how much."""
    running, found = ~np.logical_or(last.terminated, np.asarray(last.truncated)), {}
    for key, x in row.obs.items():
        now, before = x[running], last.final_obs[key][running]
        if now.tobytes() != before.tobytes():
            with np.errstate(all="ignore"):
                found[key] = float(np.nan_to_num(np.abs(now.astype(float) - before)).max())
    return found


def _new_seed(source: Any = np.random) -> int:
    """SB3 seeds NumPy with the model's seed, just before it makes the buffer."""
    return int(source.randint(2**31))


def _is_from_current_seed(seed: int) -> bool:
    """Whether `seed` came from the current model's `seed=`, so that a loaded buffer keeps it.

    SB3 gives PyTorch the model's seed too, and only PyTorch can report it. Any other loaded or
    copied buffer gets a new seed, so that runs which start from one file sample differently.
    """
    current = torch.initial_seed()
    return current < 2**32 and seed == _new_seed(np.random.RandomState(current))


def _strategy_name(strategy: GoalSelectionStrategy | str) -> Any:
    name = str(getattr(strategy, "name", strategy)).lower()
    check_choice("goal_selection_strategy", name, ("future", "final", "episode"))
    return name
