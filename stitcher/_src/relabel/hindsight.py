"""Hindsight relabeling: what a goal is, how new goals are drawn, and how rows are rescored."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import Array, DType, Floats, Ints, Key, Mask, PyTree
from stitcher._src.base.checks import check_choice, check_int, check_share
from stitcher._src.base.dtypes import move
from stitcher._src.base.random_stream import Purpose, RandomStream
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.names import REMAPS
from stitcher._src.index.remaps import STATE_REMAP, pick_remap, remap_row
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.packing.masking import select
from stitcher._src.relabel.relabeler import (
    MAX_K,
    Goals,
    Relabeler,
    Remaps,
    RewardAt,
    Trajectories,
    TrajectoryGoals,
)
from stitcher._src.relabel.scoring import GoalFunction, Outcome, ScoredRows, score_with
from stitcher._src.relabel.strategies import Name, Strategy, goal_times, shares, split_rows

_GOALS_AT_ONCE = 2**20  # It bounds the memory when long episodes end.


@dataclass(frozen=True, eq=False)
class Hindsight(Relabeler):
    """Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495).

    When an episode ends, each row gets the indices of `k` states as goals. A row that is drawn
    and relabeled has one of them as its goal g, and

        reward = reward_fn(achieved(s_{t+1}), g, extras[t])

    Instances with the same settings and functions are equal, and share compiled programs.

    Attributes:
        reward_fn: `(achieved, goal, extras) -> [N]`. Each argument has leaves `[N, ...]`. If the
            stored reward has a shape or a tree, it must return the same, with leaves `[N, ...]`.
            Without one, as for an actor's goals, a batch has no `reward`.
        achieved: A key of `obs`, or a function of a batch of observations. `None` makes the
            whole observation the goal. With a key, only that part is read for a goal.
        desired: The key of `obs` that holds the row's own goal, in place of `Segment.goal`.
            The goal that a row is drawn with is written there in `obs` and `next_obs`.
        strategy: Where the goal of row t comes from, in an episode s_0..s_L:

            - `"future"`: s_{t+1}..s_L. `"final"`: s_L. `"episode"`: s_1..s_L.
            - `"current"`: s_t. `"next"`: s_{t+1}. `"random"`: any stored state.
            - A function `(t, first, last, uniform)` of arrays `[N]`, such as `geometric(0.9)`. It
              gives a step from `first` to `last` for each row. `uniform` is in [0, 1).
            - A dict that mixes strategies, such as `{"future": 0.8, "random": 0.2}`.
        k: The goals stored for each row.
        remaps: `False` stores no goals, and draws one each time that a row is sampled. Strategies
            other than `"future"`, `"final"` and `"episode"` always work that way.
        fraction: The chance that a drawn row is relabeled: `k / (k + 1)` by default. Rows with
            no goal of their own are always relabeled.
        done_fn: `(achieved, goal, extras) -> bool[N]`. A row that reaches the goal it is drawn
            with is terminated.
        goal_ends_episode: Whether the environment terminates on reaching the goal. Under a new
            goal that is not reached, such an ending becomes a truncation. Needs `done_fn`.
        jit: Whether the functions run jitted on the device, or on NumPy arrays.
        reward_at: `"current"` passes s_t to `reward_fn` and `done_fn` in place of s_{t+1}, as
            OGBench does. Goals of the strategy `"current"` are then always reached.
    """

    reward_fn: GoalFunction | None = None
    _: KW_ONLY
    achieved: Key | Callable[[PyTree], PyTree] | None = None
    desired: Key | None = None
    strategy: Strategy = "future"
    k: int = 4
    remaps: bool = True
    fraction: float | None = None
    done_fn: GoalFunction | None = None
    goal_ends_episode: bool = False
    jit: bool = True
    reward_at: RewardAt = "next"

    def __post_init__(self) -> None:
        if isinstance(self.strategy, Mapping):
            object.__setattr__(self, "strategy", dict(self.strategy))
        for strategy, share in shares(self.strategy).items():
            check_share("A strategy's share", share)
            if not callable(strategy):
                check_choice("strategy", strategy, get_args(Name))
        if abs((total := sum(shares(self.strategy).values())) - 1) > 1e-6:
            raise ValueError(f"The shares of a mixed strategy must add up to 1, not {total}.")
        object.__setattr__(self, "k", check_int("k", self.k, 1, MAX_K))
        if self.fraction is not None:
            check_share("fraction", self.fraction)
        if not all(x is None or callable(x) for x in (self.reward_fn, self.done_fn)):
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
        check_choice("reward_at", self.reward_at, get_args(RewardAt))
        if self.goal_ends_episode and self.reward_at == "current":
            raise ValueError(
                'With goal_ends_episode=True, a goal holds only in s_{t+1}, so reward_at="current" '
                'would never see it. Use reward_at="next".'
            )

    @property
    def gives_reward(self) -> bool:
        return self.reward_fn is not None

    @property
    def ends_at_goal(self) -> bool:
        return self.done_fn is not None

    @property
    def reads_own_goal(self) -> bool:
        return self.goal_ends_episode

    @property
    def strategy_name(self) -> str:
        if not isinstance(self.strategy, str):
            return "custom"
        return self.strategy if self.remaps else f"{self.strategy}, without remaps"

    @property
    def remap_dtype(self) -> DType | None:
        stores = self.remaps and self.strategy in ("future", "final", "episode")
        return STATE_REMAP if stores else None

    def draw_remaps(
        self, snapshot: Snapshot, episodes: EpisodeRanges, first_row: Ints, seed: int
    ) -> Iterator[Remaps]:
        strategy, k = cast(Name, self.strategy), self.k
        starts, stops = remap_row(episodes, first_row), episodes.remap_stop
        random = RandomStream(seed, Purpose.REMAPS, int(starts[0]) * k)
        columns = np.array([episodes.stop - stops, episodes.start, first_row, episodes.last_state])
        for low in range(starts[0], stops[-1], _GOALS_AT_ONCE // k):
            high = min(low + _GOALS_AT_ONCE // k, int(stops[-1]))
            rows = np.clip(stops, low, high) - np.clip(starts, low, high)
            remap_to_time, start, first, last = np.repeat(columns, rows, axis=1)[..., None]
            time = remap_to_time + np.arange(low, high)[:, None]
            goals = goal_times(strategy, time, start, first, last, random.uniform(high - low, k))
            # A last row with no next state is never relabeled, and gets zeros.
            offsets = np.multiply(goals - time, time < last, dtype="<i4", casting="unsafe")
            yield Remaps(offsets.view(STATE_REMAP))

    def draw_goals(
        self, snapshot: Snapshot, episode: EpisodeRanges, time: Ints, wanted: Mask, uniform: Floats
    ) -> Goals:
        choice, first_try, second_try = uniform.T
        source, goal_time, missing = episode, time.copy(), wanted
        if REMAPS in snapshot.arrays:
            stored, remap = pick_remap(snapshot, episode, time, wanted, choice)
            goal_time = time + remap["offset"]
            missing = wanted & (~stored | (goal_time < snapshot.oldest(episode.lane)))
        if not missing.any():
            return Goals(wanted, source, goal_time)
        # A row with no stored goal, or an evicted one, gets one now.
        first = np.maximum(episode.start, snapshot.oldest(episode.lane))
        columns = time, episode.start, first, episode.last_state, first_try
        for strategy, chosen in split_rows(self.strategy, choice):
            if not len(rows := (missing & chosen).nonzero()[0]):
                continue
            if strategy == "random":
                sources = np.array(source)
                found = _any_state(snapshot, episode.take(rows), first_try[rows], second_try[rows])
                sources[:, rows], goal_time[rows] = found
                source = EpisodeRanges(*sources)
            else:
                own: Any = columns if len(rows) == len(time) else [x[rows] for x in columns]
                goal_time[rows] = goal_times(strategy, *own)
        return Goals(wanted, source, goal_time)

    def draw_in_trajectories(self, rows: Trajectories, uniform: jax.Array) -> TrajectoryGoals:
        choice, number = uniform
        place = jnp.stack([rows.time, rows.lane, rows.start])
        for strategy, chosen in split_rows(self.strategy, choice):
            if strategy == "random":
                row = _any_row(rows.has_next, number)
                drawn = jnp.stack([x.ravel()[row] for x in (rows.time + 1, rows.lane, rows.start)])
            else:
                last = jnp.maximum(rows.last, rows.time + 1)
                arguments = rows.time, rows.start, rows.start, last, number
                times = goal_times(strategy, *(x.ravel() for x in arguments)).reshape(last.shape)
                drawn = jnp.stack([jnp.clip(times, rows.start, last), rows.lane, rows.start])
            place = jnp.where(chosen[None], drawn, place)
        time, lane, start = place
        # Every state but an episode's first is the next state of some row.
        source = select(
            time > start,
            _take(self.achieved_part(rows.next_obs), lane, time - 1),
            _take(self.achieved_part(rows.obs), rows.lane, time),
        )
        return TrajectoryGoals(rows.has_next, source, time, lane, start)

    def score(self, rows: ScoredRows) -> Outcome:
        ends = self.goal_ends_episode
        return score_with(rows, self.reward_fn, self.done_fn, goal_ends_episode=ends)


def _any_state(
    snapshot: Snapshot, episode: EpisodeRanges, first_try: Floats, second_try: Floats
) -> tuple[EpisodeRanges, Ints]:
    """Draws any stored state for each row, except the reset state after the row's episode."""
    total = snapshot.finished.states + snapshot.running.states
    positions = (first_try * total).astype(np.int64)
    source, time = snapshot.find_states(positions)
    # Without a `final_obs` array, the final observation takes a row of its own before the reset.
    reset_time = episode.stop + episode.has_final * (not snapshot.schema.has_final_obs)
    is_reset = (source.lane == episode.lane) & (source.start == time) & (time == reset_time)
    if not is_reset.any():
        return source, time
    others = (positions + 1 + (second_try * (total - 1)).astype(np.int64)) % total
    return snapshot.find_states(np.where(is_reset, others, positions))


def _any_row(allowed: jax.Array, uniform: jax.Array) -> jax.Array:
    """For each number, the flat position of one of the allowed rows."""
    totals = jnp.cumsum(allowed.ravel())
    number = (uniform * totals[-1].astype(uniform.dtype)).astype(totals.dtype)
    return jnp.searchsorted(totals, jnp.minimum(number, totals[-1] - 1), side="right")


def _take(tree: PyTree, lane: Array, time: Array) -> PyTree:
    return jax.tree.map(lambda x: move(operator.getitem, (x,), (lane, time)), tree)
