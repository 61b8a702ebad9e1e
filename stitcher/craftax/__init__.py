"""Craftax environments for a `Collector`, with scores, lossless packings and scene rendering.

This module, `packing` and `scores` work without Craftax installed.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from stitcher._src.base.arrays import PyTree
from stitcher._src.base.checks import check_choice, check_int
from stitcher._src.inspect.achievements import read_achievements
from stitcher._src.inspect.columns import Table
from stitcher._src.inspect.curves import borders, read_run
from stitcher._src.packing.craftax import packing, plain_name
from stitcher.craftax._classic import Classic
from stitcher.craftax._full import Full
from stitcher.craftax._game import Game, import_craftax

__all__ = ["Env", "packing", "render", "render_classic", "scores"]

_NAMES = [
    f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")
]


def render(obs: Mapping[str, PyTree]) -> jax.Array:
    """Renders the pixels of Craftax-Pixels-v1, `float32[N, 130, 110, 3]`, with Craftax's code.

    It is a JAX function, for `derive={"pixels": render}`.

    Args:
        obs: Observations of `Env(..., scene=True)`. Only `"scene"` is read: `uint8[N, 593]`.
    """
    return Full.load().render(obs)


def render_classic(obs: Mapping[str, PyTree]) -> jax.Array:
    """Renders the pixels of Craftax-Classic-Pixels-v1, `float32[N, 63, 63, 3]`, with its code.

    It is a JAX function, for `derive={"pixels": render_classic}`.

    Args:
        obs: Observations of `Env(..., scene=True)`. Only `"scene"` is read: `uint8[N, 110]`.
    """
    return Classic.load().render(obs)


def scores(
    episodes: Any,
    bins: int = 1,
    *,
    achieved: str | int = "achievements",
    names: Sequence[str] | None = None,
    progress: bool = True,
) -> Table:
    """Returns a run's success rates and scores, as a dict of columns for `pandas.DataFrame`.

    An episode counts in the bin where it ended, with the achievements of its last known state, even
    if its first rows are evicted. Running episodes, and those cut off by `truncate()`, do not
    count.

    | Column | Meaning |
    |---|---|
    | `store` | The store's name, for a folder of stores. Each has its own rows |
    | `steps`, `episodes` | The store's steps at the bin's end, and the episodes that ended in it |
    | `return` | Their mean return, or NaN if any of them is partly evicted |
    | `score` | Classic: Crafter's score, `exp(mean(log(1 + rate))) - 1` (Hafner, 2021) |
    | `episode_score` | Classic: the mean of Craftax's `info["score"]`, which is per episode |
    | `return_percent` | The full game: `return` as a percentage of the maximum, 226 |
    | `rate.collect_wood`, ... | The percentage of the episodes that have that achievement |

    Args:
        episodes: A buffer, its episodes, `stitcher.open(path)` or a selection.
        bins: How many rows: equal ranges of steps, from the first held episode ending to the last.
        achieved: The key of `obs` that holds the mask, or a name such as `"extras.achievements"`.
        names: The name of each entry of the mask. By default Craftax's, for 22 or 67 entries.
        progress: Whether to show a bar, if it takes more than a second.
    """
    bins, run = check_int("bins", bins, 1), read_run(episodes, progress=progress)
    edges, tables = borders(run.table["ended"][~run.table["running"]], bins), []
    for name, store in run.stores().items():
        table = read_achievements(store, achieved, names).over(edges)
        tables.append({"store": np.full(bins, name)} | table if "store" in run.table else table)
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


class Env:
    """One of Craftax's four environments, for a `Collector` or an `OptimisticResetVecEnvWrapper`.

    It never resets itself, so the final observation is kept. A death, or beating the boss, is
    `terminated`, and the time limit is `truncated`. An observation is a dict of `"symbolic"` or
    `"pixels"`, and `"achievements"`: the mask of those unlocked so far in the episode.

    Args:
        env_name: Such as `"Craftax-Classic-Symbolic-v1"`.
        observe: A function of Craftax's state that gives a dict of more leaves for the observation.
        scene: Adds `"scene"` to a pixel observation: the few bytes that it is rendered from.
            A buffer with `derive={"pixels": env.render}` stores the scene, and no pixels.
        **params: Changes to Craftax's `EnvParams`, such as `max_timesteps=1000`.

    Attributes:
        achievements: The name of each entry of the mask, such as `"collect_wood"`.
        num_actions: The number of actions.
        params: Craftax's `EnvParams`.
    """

    _game: type[Game] | None = None  # With `scene=True`, the game that makes the scenes.

    def __init__(
        self,
        env_name: str,
        *,
        observe: Callable[[PyTree], Mapping[str, PyTree]] | None = None,
        scene: bool = False,
        **params: Any,
    ) -> None:
        name = plain_name(env_name)
        check_choice("env_name", name if name in _NAMES else env_name, _NAMES)
        if scene:
            if "Pixels" not in name:
                raise ValueError(
                    f"scene=True is for pixels, and {name} has none. Use "
                    f"{name.replace('Symbolic', 'Pixels')!r}, or leave it out and store the "
                    f"symbolic view with pack={{'symbolic': stitcher.craftax.packing({name!r})}}."
                )
            self._game = Classic if "Classic" in name else Full
        factory = import_craftax("craftax_env")
        self._env = factory.make_craftax_env_from_name(name, auto_reset=False)
        self._view, self._observe = "pixels" if "Pixels" in name else "symbolic", observe
        game = "craftax_classic" if "Classic" in name else "craftax"
        kinds = import_craftax(f"{game}.constants").Achievement
        self.achievements = tuple(kinds(i).name.lower() for i in range(len(kinds)))
        self.num_actions: int = self._env.num_actions
        self.params = self._env.default_params.replace(**params)

    @cached_property
    def render(self) -> Callable[[Mapping[str, PyTree]], jax.Array]:
        """With `scene=True`, the function from scenes to pixels: `render_classic` or `render`."""
        if self._game is None:
            raise AttributeError("An Env has `render` only with scene=True.")
        return render_classic if self._game is Classic else render

    def reset(self, key: jax.Array, params: PyTree = None) -> tuple[dict[str, PyTree], PyTree]:
        """Returns `(obs, state)` in a new world.

        Args:
            key: The PRNG key that generates the world.
            params: Craftax's `EnvParams`, in place of `self.params`.
        """
        view, state = self._env.reset(key, params or self.params)
        return self._obs(view, state), state

    def step(
        self, key: jax.Array, state: PyTree, action: ArrayLike, params: PyTree = None
    ) -> tuple[Any, ...]:
        """Returns `(obs, state, reward, terminated, truncated, info)` after a step of one lane.

        Args:
            key: For the step's randomness.
            state: Craftax's state at s_t.
            action: a_t, from 0 to `num_actions - 1`.
            params: Craftax's `EnvParams`, in place of `self.params`.
        """
        params = params or self.params
        view, state, reward, done, info = self._env.step(key, state, action, params)
        terminated = self._env.is_terminal(state.replace(timestep=0), params)  # Ignore timeouts.
        return self._obs(view, state), state, reward, terminated, done & ~terminated, info

    def _obs(self, view: jax.Array, state: PyTree) -> dict[str, PyTree]:
        more = self._observe(state) if self._observe else {}
        seen = self._game.load().observe(state) if self._game else {self._view: view}
        return {**seen, "achievements": state.achievements, **more}
