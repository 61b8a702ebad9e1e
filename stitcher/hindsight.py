"""Hindsight relabeling: what a goal is, how new ones are drawn, and what they are worth."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from stitcher._bits import Array, namespace
from stitcher._checks import check_choice, check_int, check_share
from stitcher.segment import PyTree

Name: TypeAlias = Literal["future", "final", "episode", "random", "current", "next"]
IndexFunction: TypeAlias = Callable[[Array, Array, Array, Array], Array]
Strategy: TypeAlias = Name | IndexFunction | Mapping[Any, float]
GoalFunction: TypeAlias = Callable[[PyTree, PyTree, PyTree], Any]

MAX_K = 256


@dataclass(frozen=True, eq=False)
class Hindsight:
    """Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495).

    When an episode ends, each row gets the indices of `k` states as goals. A row that is drawn
    and relabeled has one of them as its goal g, and

        reward = reward_fn(achieved(s_{t+1}), g, extras[t])

    Attributes:
        reward_fn: `(achieved, goal, extras) -> [N]`, on batches of N rows.
        achieved: A key of `obs`, or a function of a batch of observations. `None` makes the
            whole observation the goal. With a key, only that part is read for a goal.
        desired: The key of `obs` that holds the row's own goal, in place of `Segment.goal`.
            The goal that a row is drawn with is written there in `obs` and `next_obs`.
        strategy: Where goals come from, in an episode s_0..s_L. `"future"`: s_{t+1}..s_L.
            `"final"`: s_L. `"episode"`: s_1..s_L. `"random"`: any stored state.
            `"current"`: s_t. `"next"`: s_{t+1}. A function `(t, first, last, uniform)` of arrays
            gives a step from `first` to `last` for each row, as that of `geometric` does. A dict
            mixes strategies by their shares.
        k: The goals stored for each row.
        remaps: `False` stores none, and draws a goal each time that a row is sampled. All
            strategies but `"future"`, `"final"` and `"episode"` do so anyway.
        fraction: The chance that a drawn row is relabeled: `k / (k + 1)` by default. Rows with
            no goal of their own are always relabeled.
        done_fn: `(achieved, goal, extras) -> bool[N]`. A row that reaches the goal it is drawn
            with is terminated.
        goal_ends_episode: Whether the environment terminates on reaching the goal. Under a new
            goal that is not reached, such an ending becomes a truncation. Needs `done_fn`.
        jit: Whether the functions run jitted on the device, or on NumPy arrays.
    """

    reward_fn: GoalFunction
    _: KW_ONLY
    achieved: str | int | Callable[[PyTree], PyTree] | None = None
    desired: str | int | None = None
    strategy: Strategy = "future"
    k: int = 4
    remaps: bool = True
    fraction: float | None = None
    done_fn: GoalFunction | None = None
    goal_ends_episode: bool = False
    jit: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.strategy, Mapping):
            object.__setattr__(self, "strategy", dict(self.strategy))
        for strategy, share in self._mixture.items():
            check_share("A strategy's share", share)
            if not callable(strategy):
                check_choice("strategy", strategy, get_args(Name))
        if abs((total := sum(self._mixture.values())) - 1) > 1e-6:
            raise ValueError(f"The shares of a mixed strategy must add up to 1, not {total}.")
        object.__setattr__(self, "k", check_int("k", self.k, 1, MAX_K))
        if self.fraction is not None:
            check_share("fraction", self.fraction)
        if not callable(self.reward_fn) or not (self.done_fn is None or callable(self.done_fn)):
            raise TypeError("reward_fn and done_fn must be functions of (achieved, goal, extras).")
        if not (callable(self.achieved) or isinstance(self.achieved, str | int | None)):
            raise TypeError(f"achieved must be a key of obs or a function, not {self.achieved!r}.")
        if self.desired is not None and self.achieved in (None, self.desired):
            raise ValueError(
                f"With desired={self.desired!r}, `achieved` must be another key of obs or a "
                "function: it gives the goals that are written there."
            )
        if self.goal_ends_episode and self.done_fn is None:
            raise ValueError(
                "goal_ends_episode=True needs done_fn, which says whether a goal is reached."
            )

    @property
    def _achieved_key(self) -> str | int | None:
        return None if callable(self.achieved) else self.achieved

    @property
    def _fraction(self) -> float:
        return self.k / (self.k + 1) if self.fraction is None else self.fraction

    @property
    def _mixture(self) -> Mapping[Any, float]:
        return self.strategy if isinstance(self.strategy, Mapping) else {self.strategy: 1.0}

    @property
    def _stores_remaps(self) -> bool:
        return self.remaps and self.strategy in ("future", "final", "episode")

    @property
    def _name(self) -> str:
        """The strategy, as a store records it."""
        if not isinstance(self.strategy, str):
            return "custom"
        return self.strategy if self.remaps else f"{self.strategy}, without remaps"


def geometric(gamma: float, *, clip: bool = False) -> IndexFunction:
    """A strategy whose goal is s_{t+d}, where d >= 1 has a chance proportional to `gamma ** d`.

    Args:
        clip: Whether the chance of all steps past the episode's end goes to its last state.
            Otherwise it is spread over the states that exist.
    """
    if not 0 < check_share("gamma", gamma) < 1:
        raise ValueError(f"geometric needs 0 < gamma < 1, not {gamma}. Use 'next' or 'future'.")
    return partial(_geometric, float(np.log(gamma)), clip)  # Unlike a closure, it pickles.


def _geometric(
    log_gamma: float, clip: bool, t: Array, first: Array, last: Array, uniform: Array
) -> Array:
    xp, room = namespace(uniform), (last - t).astype(uniform.dtype)
    mass = 1.0 if clip else -xp.expm1(room * log_gamma)
    steps = xp.floor(xp.log1p(-uniform * mass) / log_gamma) + 1
    return t + xp.minimum(steps, room).astype(t.dtype)
