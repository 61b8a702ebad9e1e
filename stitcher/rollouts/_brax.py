"""`BraxEnv`: an environment of Brax or MuJoCo Playground, as one lane that does not reset."""

from typing import Any

import jax
import jax.numpy as jnp

from stitcher._src.base.arrays import PyTree
from stitcher._src.base.checks import check_int
from stitcher.rollouts._wrapped import layers, refuse_resetting_class

_PACKAGES = ("brax", "mujoco_playground")
# What `brax.envs.create`, `training.wrap` and `wrap_for_brax_training` put around an environment.
_TRAINING = ("AutoResetWrapper", "BraxAutoResetWrapper", "EpisodeWrapper", "VmapWrapper")


class BraxEnv:
    """Adapts a Brax or MuJoCo Playground environment to `Environment`. The state is its `State`.

    Their batching and auto-reset wrappers are removed, since the reset overwrites the final
    observation. `Collector` and `OptimisticResetVecEnvWrapper` apply this adapter automatically, so
    you need it only to set the time limit or the action repeat. Other attributes, such as
    `action_size`, are forwarded to `env`.

    `info` has the state's `metrics` and `info`. Its `"time_out"` is not read, since some
    environments set it at a fall. A termination on the time limit's own step is `terminated`. As in
    Brax, a repeated action ends an episode only if its last repeat does.

    Args:
        env: From `brax.envs.create` or `get_environment`, or from Playground's `registry.load` or
            `wrap_for_brax_training`. It is not changed.
        episode_length: The time limit, in steps of `env`, counting each repeat of an action. By
            default it comes from Brax's `EpisodeWrapper`, or else from Playground's config.
        action_repeat: The steps of `env` for each action, whose rewards are summed. Its default
            comes from the same place, or is 1.

    Raises:
        ValueError: There is no time limit or there are two, `env` randomizes its lanes, or another
            wrapper lies around one that batches or resets.
    """

    def __init__(
        self, env: Any, episode_length: int | None = None, action_repeat: int | None = None
    ) -> None:
        if isinstance(env, BraxEnv) or not any(map(_is_brax, layers(env))):
            raise TypeError(
                f"env must be an environment of Brax or MuJoCo Playground, not {env!r}. Make one "
                "with brax.envs.create(name) or mujoco_playground.registry.load(name)."
            )
        from brax.envs.wrappers.training import EpisodeWrapper

        limits = [x for x in layers(env) if isinstance(x, EpisodeWrapper)]
        while _package(type(env)) in _PACKAGES and type(env).__name__ in _TRAINING:
            env = env.env
        _refuse_lanes_and_resets(env)
        is_limited = any(x in limits for x in layers(env))
        if len(limits) > 1 or (is_limited and (episode_length, action_repeat) != (None, None)):
            raise ValueError(
                "The environment would have two EpisodeWrappers, which count each step twice. "
                "Set episode_length and action_repeat in one place: brax.envs.create has already "
                "done so, and get_environment has not."
            )
        if not is_limited:
            given = limits[0] if limits else getattr(env, "_config", None)
            env = EpisodeWrapper(env, *_timing(given, episode_length, action_repeat))
        self._env = env

    def __getattr__(self, name: str) -> Any:
        if name == "_env" or name.startswith("__"):  # `copy` and `pickle` ask before `_env` is set.
            raise AttributeError(name)
        return getattr(self._env, name)

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """Returns `(obs, state)`.

        Args:
            key: The PRNG key for the initial state.
        """
        state = self._env.reset(key)
        return state.obs, state

    def step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[Any, ...]:
        """Returns `(obs, state, reward, done, info)`, and does not reset.

        `info` has the state's `metrics` and `info`, and `"terminated"`: whether the environment
        itself ended the episode, even on the last step.

        Args:
            key: Not used, since these environments keep their PRNG key in the state.
            state: The state at s_t.
            action: a_t.
        """
        state = self._env.step(state, action)
        done, timeout = jnp.asarray(state.done, bool), jnp.asarray(state.info["truncation"], bool)
        info = {**state.metrics, **state.info, "terminated": done & ~timeout}
        return state.obs, state, state.reward, done, info


def adapted(env: Any) -> Any:
    """`env`, as a `BraxEnv` if it is one of Brax or Playground."""
    return BraxEnv(env) if _is_brax(env) else env


def _is_brax(env: Any) -> bool:
    """Whether the class of `env` derives from one of Brax or Playground. It imports neither."""
    return any(_package(kind) in _PACKAGES for kind in type(env).__mro__)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _refuse_lanes_and_resets(env: Any) -> None:
    """Raises if what is left under the training wrappers is not one lane that never resets."""
    names = " ".join(kind.__name__ for x in layers(env) for kind in type(x).__mro__)
    if "DomainRandomization" in names:
        raise ValueError(
            "A randomization_fn gives each lane a model of its own, but here all lanes run one "
            "environment. Leave it out, or step the environment in a loop of your own: see "
            '"Brax and MuJoCo Playground" in docs/rollouts.md.'
        )
    if "VmapWrapper" in names or "AutoResetWrapper" in names:
        raise ValueError(
            f"{type(env).__name__} is or wraps a wrapper that batches or resets, and only Brax's "
            "and Playground's own can be left out, from the outside. Put your wrappers directly "
            "around brax.envs.get_environment(name) or registry.load(name), and pass "
            "stitcher.rollouts.BraxEnv(env, episode_length=...)."
        )
    refuse_resetting_class(env)


def _timing(given: Any, length: int | None, repeat: int | None) -> tuple[int, int]:
    """The time limit and the action repeat. What the caller left out comes from `given`."""
    length = getattr(given, "episode_length", None) if length is None else length
    repeat = getattr(given, "action_repeat", 1) if repeat is None else repeat
    if length is None:
        raise ValueError(
            "This environment has no time limit, so its episodes might never end. Pass "
            "stitcher.rollouts.BraxEnv(env, episode_length=1000), or use brax.envs.create."
        )
    return check_int("episode_length", length, 1), check_int("action_repeat", repeat, 1)
