"""Runs of consecutive steps, for recurrent learners and world models."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias, get_args

import jax

from stitcher._src.base.arrays import PyTree
from stitcher._src.base.checks import check_choice, check_int
from stitcher._src.base.segment import GoalBatch, Record

Start: TypeAlias = Literal["any", "segment", "episode"]

MAX_LENGTH = 2**24


@dataclass(frozen=True)
class Window:
    """Which runs of steps `sample(window=...)` draws. They may span many segments.

    With `full` and `relabel`, a last row with no next state does not count, since a new goal cannot
    be scored there. So store `final_obs`, or no full window of two rows or more ends in a death.

    Attributes:
        length: L, the rows of a window. With `start="episode"`, `None` fits the longest episode
            that is held, rounded up to a power of two so that your update seldom compiles again.
        start: The first row is drawn uniformly among `"any"` rows, those that begin a
            `"segment"` with a stored state, or those that begin an `"episode"`.
        across: Whether a window continues into the lane's next episodes, instead of being padded.
            `None` pads too, but with `start="segment"` it raises if the steps after a reset would
            be in no window.
        full: Whether to draw only windows with no padding. All their rows are valid, except the
            rows at resets with `across`. Episodes that are too short are left out.
    """

    length: int | None
    _: KW_ONLY
    start: Start = "any"
    across: bool | None = None
    full: bool = False

    def __post_init__(self) -> None:
        check_choice("start", self.start, get_args(Start))
        if self.full and self.length is None:
            raise ValueError(
                "Window(full=True) needs a length, since episodes differ in theirs. Give one, and "
                "only episodes at least that long are drawn."
            )
        if self.length is not None or self.start != "episode" or self.across:
            length = check_int("A window's length", self.length, 1, MAX_LENGTH)
            object.__setattr__(self, "length", length)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class WindowBatch(Record):
    """N windows of L rows. Row `i` leads from `obs[:, i]` to `obs[:, i + 1]`.

    An episode's final state has its own position in `obs`, and the row that starts from it is not
    valid. So even across episodes, a valid row never leads to the state after a reset. A row that
    is not valid holds zeros.

    Attributes:
        obs: `[N, L + 1, ...]`, with zeros where there is no state.
        action: `[N, L, ...]`.
        reward: `[N, L, ...]`, under `goal`.
        valid: `[N, L]`: whether the row is a transition. Mask your loss with it.
        first: `[N, L]`: whether the row begins an episode.
        last: `[N, L]`: whether the row is the last drawable row of a finished episode.
        has_next: `[N, L]`: whether `obs[:, i + 1]` is known.
        terminated: `[N, L]`, under `goal`. Rows after the goal is reached are still valid.
        truncated: `[N, L]`.
        discount: `[N, L]`: `gamma`, or 0 if `terminated` or not `has_next`.
        goal: `[N, ...]`: the goal that the first row is drawn with. `None` without `relabel`.
        relabeled: `[N]`: whether `goal` is a new one.
        own_goal: `[N, L, ...]`: the stored goals.
        own_reward: `[N, L, ...]`: the stored rewards.
        extras: `[N, L, ...]`.
        state: `[N, ...]`: with `start="segment"`, the state that was stored before the first row.
        index: `[N, 3]`: the first row's time, its lane, and its step within its episode.
        goal_index: The same for the state that became the goal.
        weight: `[N]`: with priorities or several hosts, the importance weight. Otherwise `None`.
        source: `[N]`: from a `Mixture`, the position of each window's source. Otherwise `None`.
        goals: With `goals=`, a `GoalBatch` for each name. Otherwise `None`.
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    valid: jax.Array
    first: jax.Array
    last: jax.Array
    has_next: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    discount: jax.Array
    goal: PyTree
    relabeled: jax.Array
    own_goal: PyTree
    own_reward: PyTree
    extras: PyTree
    state: PyTree
    index: jax.Array
    goal_index: jax.Array
    weight: jax.Array | None
    source: jax.Array | None = None
    goals: dict[str, GoalBatch] | None = None
