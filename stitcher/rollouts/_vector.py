"""`OptimisticResetVecEnvWrapper`: many lanes that reset themselves, for a loop of your own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from stitcher._src.base.arrays import PyTree
from stitcher._src.base.checks import check_int
from stitcher.rollouts._brax import adapted
from stitcher.rollouts._endings import step_lane
from stitcher.rollouts._lanes import hand_out, in_lanes, new_episodes, own_copy
from stitcher.rollouts._rows import check_lanes
from stitcher.rollouts._wrapped import refuse_resetting_class, refuse_resetting_info


class OptimisticResetVecEnvWrapper:
    """Steps many lanes of a JAX environment, and resets them from a few shared initial states.

    It has the same interface as the class of this name in Craftax's baselines, and adds the final
    observation and the kind of ending to `info`. `reset` and `step` are pure, for your own `jit`,
    `scan` and `vmap`. Other attributes, such as `action_space`, are forwarded to `env`.

    A reset replaces the whole state, including a logging wrapper's part. A seed gives different
    worlds than in the baselines.

    Args:
        env: One lane that does not reset itself, such as Craftax with `auto_reset=False`, under any
            wrappers. Its `step` returns `(obs, state, reward, done, info)`, or the six values of an
            `Environment`. A Brax or MuJoCo Playground environment works too, as for `BraxEnv`.
        num_envs: The number of lanes, B.
        reset_ratio: The number of lanes per initial state that a step generates. If more lanes end
            in one step than there are initial states, some share one. 1 gives each its own.

    Attributes:
        num_resets: The initial states generated per step: `num_envs / reset_ratio`, rounded up.

    Raises:
        ValueError: `env` is known to reset itself.
    """

    def __init__(self, env: Any, num_envs: int, reset_ratio: int) -> None:
        if hasattr(env, "metadata") or not (hasattr(env, "reset") and hasattr(env, "step")):
            raise TypeError(
                f"env must have reset(key) and step(key, state, action) in JAX, unlike {env!r}. "
                "For Craftax, pass make_craftax_env_from_name(name, auto_reset=False)."
            )
        self._env = adapted(env)
        refuse_resetting_class(self._env)
        self.num_envs = check_int("num_envs", num_envs, 1)
        self.reset_ratio = check_int("reset_ratio", reset_ratio, 1)
        self.num_resets = -(-self.num_envs // self.reset_ratio)

    def __getattr__(self, name: str) -> Any:
        if name == "_env" or name.startswith("__"):  # `copy` and `pickle` ask before `_env` is set.
            raise AttributeError(name)
        return getattr(self._env, name)

    def reset(self, rng: jax.Array, params: PyTree = None) -> tuple[PyTree, PyTree]:
        """Returns `(obs, state)`, `[B, ...]`, with an independent reset in each lane.

        Args:
            rng: One key, for all lanes.
            params: Passed last to the environment's `reset`, the same in all lanes.
        """
        obs, state = self._call(self._reset_lanes, params, rng)
        return obs, state

    def step(
        self, rng: jax.Array, state: PyTree, action: PyTree, params: PyTree = None
    ) -> tuple[PyTree, PyTree, PyTree, jax.Array, dict[str, PyTree]]:
        """Steps all lanes, and starts a new episode in those that end.

        Args:
            rng: One key, for all lanes.
            state: The environment's state at s_t, `[B, ...]`.
            action: a_t, `[B, ...]`.
            params: Passed last to the environment's `step` and `reset`, the same in all lanes.

        Returns:
            `(obs, state, reward, done, info)`, each `[B, ...]`. Where `done`, `obs` and `state`
            are the first of the next episode. `info` has the environment's entries, and
            `"final_observation"` (s_{t+1} before any reset, in every lane), `"terminated"` and
            `"truncated"`.

        Raises:
            ValueError: The environment resets itself, or has a time limit that cannot be read.
        """
        obs, state, reward, done, info = self._call(self._step_lanes, params, rng, state, action)
        return obs, state, reward, done, info

    def _call(self, method: Callable[..., PyTree], params: PyTree, *arguments: PyTree) -> PyTree:
        """Jits `method` without tracing `params`, which a logging wrapper may hold static."""
        last = () if params is None and not _needs_params(self._env) else (params,)
        try:
            hash(params)
        except TypeError:  # It holds arrays, or the tracers of the caller's own `jit`.
            return method(last, *arguments)
        return _jitted(method, last, *arguments)

    def _reset_lanes(self, params: tuple[PyTree, ...], key: jax.Array) -> PyTree:
        return own_copy(new_episodes(self._env, params, key, self.num_envs))

    def _step_lanes(
        self, params: tuple[PyTree, ...], key: jax.Array, state: PyTree, action: PyTree
    ) -> PyTree:
        check_lanes("action", action, self.num_envs)
        step_key, reset_key = jax.random.split(key)
        final_obs, state, reward, terminated, truncated, info = in_lanes(
            functools.partial(step_lane, self._env), params, step_key, self.num_envs, state, action
        )
        refuse_resetting_info(info or {})
        terminated, truncated = terminated.astype(bool), truncated.astype(bool)
        done = terminated | truncated
        pool = new_episodes(self._env, params, reset_key, self.num_resets)
        after, _ = hand_out(pool, jnp.int32(0), done, (final_obs, state))
        ending = {"final_observation": final_obs, "terminated": terminated, "truncated": truncated}
        return *own_copy(after), reward, done, {**(info or {}), **ending}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _jitted(method: Callable[..., PyTree], params: PyTree, *arguments: PyTree) -> PyTree:
    return method(params, *arguments)


def _needs_params(env: Any) -> bool:
    try:
        inspect.signature(env.reset).bind("key")
    except TypeError:
        return True
    return False
