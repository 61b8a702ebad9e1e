"""Craftax for a `Collector`, and lossless packings for it. Only `Env` needs Craftax installed."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.typing import ArrayLike

from stitcher._src.base.arrays import PyTree
from stitcher._src.base.checks import check_choice
from stitcher._src.packing.craftax import packing, plain_name
from stitcher.packing import Bits, Concat, OneHot, Packing, Raw, Repeat  # noqa: F401  # Released.

__all__ = ["Env", "packing"]

_NAMES = [
    f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")
]


class Env:
    """One of Craftax's four environments, for a `Collector` or an `OptimisticResetVecEnvWrapper`.

    It never resets itself, so the final observation is kept. A death, or beating the boss, is
    `terminated`, and the time limit is `truncated`. An observation is a dict of `"symbolic"` or
    `"pixels"`, and `"achievements"`: the mask of those unlocked so far in the episode.

    Args:
        env_name: Such as `"Craftax-Classic-Symbolic-v1"`.
        observe: A function of Craftax's state that gives a dict of more leaves for the observation.
        **params: Changes to Craftax's `EnvParams`, such as `max_timesteps=1000`.

    Attributes:
        achievements: The name of each entry of the mask, such as `"collect_wood"`.
        num_actions: The number of actions.
        params: Craftax's `EnvParams`.
    """

    def __init__(
        self,
        env_name: str,
        *,
        observe: Callable[[PyTree], Mapping[str, PyTree]] | None = None,
        **params: Any,
    ) -> None:
        name = plain_name(env_name)
        check_choice("env_name", name if name in _NAMES else env_name, _NAMES)
        try:
            factory = importlib.import_module("craftax.craftax_env")
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "stitcher.craftax.Env needs Craftax: pip install craftax"
            ) from error
        self._env = factory.make_craftax_env_from_name(name, auto_reset=False)
        self._view, self._observe = "pixels" if "Pixels" in name else "symbolic", observe
        game = "craftax_classic" if "Classic" in name else "craftax"
        kinds = importlib.import_module(f"craftax.{game}.constants").Achievement
        self.achievements = tuple(kinds(i).name.lower() for i in range(len(kinds)))
        self.num_actions: int = self._env.num_actions
        self.params = self._env.default_params.replace(**params)

    def reset(self, key: jax.Array, params: PyTree = None) -> tuple[dict[str, PyTree], PyTree]:
        """Gives `(obs, state)` in a new world.

        Args:
            key: Decides the world.
            params: Craftax's `EnvParams`, in place of `self.params`.
        """
        view, state = self._env.reset(key, params or self.params)
        return self._obs(view, state), state

    def step(
        self, key: jax.Array, state: PyTree, action: ArrayLike, params: PyTree = None
    ) -> tuple[Any, ...]:
        """Gives `(obs, state, reward, terminated, truncated, info)` after one step of one lane.

        Args:
            key: For the step's randomness.
            state: Craftax's state at s_t.
            action: a_t, from 0 to `num_actions - 1`.
            params: Craftax's `EnvParams`, in place of `self.params`.
        """
        params = params or self.params
        view, state, reward, done, info = self._env.step(key, state, action, params)
        terminated = self._env.is_terminal(state.replace(timestep=0), params)  # But for the clock.
        return self._obs(view, state), state, reward, terminated, done & ~terminated, info

    def _obs(self, view: jax.Array, state: PyTree) -> dict[str, PyTree]:
        more = self._observe(state) if self._observe else {}
        return {self._view: view, "achievements": state.achievements, **more}
