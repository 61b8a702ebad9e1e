"""Relabeling for goals that are ids, of which many can hold in one state."""

import contextlib
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import (
    Array,
    DType,
    Floats,
    HostArray,
    Ints,
    Key,
    Mask,
    PyTree,
    namespace,
)
from stitcher._src.base.checks import check_int, check_share
from stitcher._src.base.random_stream import Purpose, RandomStream
from stitcher._src.base.ranges import expand
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.names import REMAPS
from stitcher._src.index.remaps import ID_REMAP, pick_remap, remap_row
from stitcher._src.index.schema import Leaf, Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.relabel.mask_history import history_for, rows_by_run
from stitcher._src.relabel.mask_runs import MaskRuns, read_runs, states_at_once
from stitcher._src.relabel.relabeler import (
    MAX_K,
    Goals,
    Relabeler,
    Remaps,
    Trajectories,
    TrajectoryGoals,
    has_one_reward,
)
from stitcher._src.relabel.scoring import Outcome, ScoredRows, score_with
from stitcher_storage import Evicted

NO_GOAL = -1
MAX_GOALS = 2**16
_NAME = "goal set"
_WEIGHT = 2**32  # Integer weights add up exactly, however episodes are grouped.
_COUNTED_EPISODES = 1024  # A sampler estimates rarity from at most this many, evenly spaced.


@dataclass(frozen=True, eq=False)
class GoalSet(Relabeler):
    """Hindsight over a fixed set of goals, such as Craftax's achievements.

    A row's own goal is an integer id, which may change in mid-episode. When an episode ends, each
    row gets `k` new goals, drawn among those *ahead*: false at s_t and true in a later state. A row
    with no goal ahead keeps its own. A row is terminated if its goal, own or new, is true in
    s_{t+1}. The whole next mask is `batch.next_obs[achieved]`.

    Attributes:
        achieved: The key of `obs` that holds a mask `[G]` of the goals that are true in a state.
        desired: The key of `obs` that holds the row's own id, in place of `Segment.goal`.
        k: The goals stored for each row.
        fraction: The chance that a drawn row with a goal ahead is relabeled: `k / (k + 1)` by
            default.
        rarity: A goal that n episodes have reached so far has the weight `n ** -rarity`.
        unreached: The share of new goals that are drawn, uniformly, among those that stay false
            for the rest of the episode.
        rewards: The reward of a relabeled row that misses its goal, and of one that reaches it.
            Other rows keep the stored reward, so store the same numbers. Rewards with a shape or a
            tree need a subclass, whose `reward_fn` returns that tree and those shapes.
    """

    achieved: Key
    _: KW_ONLY
    desired: Key | None = None
    k: int = 4
    fraction: float | None = None
    rarity: float = 0.0
    unreached: float = 0.0
    rewards: tuple[float, float] = (0.0, 1.0)

    jit = True
    goal_ends_episode = False

    def __post_init__(self) -> None:
        if not isinstance(self.achieved, str | int):
            raise TypeError(
                f"achieved must be a key of obs, not {self.achieved!r}. Compute the mask in your "
                "rollout and store it with the observation, or give its function to `derive`."
            )
        if self.desired == self.achieved:
            raise ValueError(f"desired={self.desired!r} must be another key than `achieved`.")
        object.__setattr__(self, "k", check_int("k", self.k, 1, MAX_K))
        if self.fraction is not None:
            check_share("fraction", self.fraction)
        check_share("rarity", self.rarity)
        check_share("unreached", self.unreached)
        if np.shape(self.rewards) != (2,) or not all(map(math.isfinite, self.rewards)):
            raise ValueError(f"rewards must be two numbers, such as (-1, 0), not {self.rewards!r}.")

    def done_fn(self, achieved: Array, goal: Array, extras: PyTree = None) -> Array:
        """Returns `achieved[goal]`: whether each row reaches its goal. False for an unknown id.

        Args:
            achieved: `[..., G]`: the masks of s_{t+1}.
            goal: `[...]`: the ids.
            extras: Not used.
        """
        xp, goal = namespace(achieved), goal.astype(np.int32)
        held = xp.take_along_axis(achieved, xp.clip(goal, 0, achieved.shape[-1] - 1)[..., None], -1)
        return held[..., 0].astype(bool) & (goal >= 0) & (goal < achieved.shape[-1])

    def reward_fn(self, achieved: Array, goal: Array, extras: PyTree = None) -> Array:
        """`[N]`: `rewards[1]` where the goal holds, and otherwise `rewards[0]`.

        Args:
            achieved: `[N, G]`: the masks of s_{t+1}.
            goal: `[N]`: ids.
            extras: Not used.
        """
        miss, hit = np.float32(self.rewards[0]), np.float32(self.rewards[1])
        return namespace(achieved).where(self.done_fn(achieved, goal), hit, miss)

    @property
    def strategy_name(self) -> str:
        return f"{_NAME} of obs[{self.achieved!r}]"

    @property
    def remap_dtype(self) -> DType:
        return ID_REMAP

    @property
    def counts_goals(self) -> bool:
        return bool(self.rarity)

    @property
    def host_key(self) -> Key:
        return self.achieved

    def check_schema(self, schema: Schema) -> None:
        super().check_schema(schema)
        masks = schema.obs.part(self.achieved)
        mask = masks.outline()
        if not isinstance(mask, Leaf) or len(mask.shape) != 1 or mask.shape[0] > MAX_GOALS:
            raise ValueError(
                f"GoalSet needs obs[{self.achieved!r}] to be one array [T, B, G], a mask over at "
                f"most {MAX_GOALS:,} goals. Its rows have the shape "
                f"{jax.tree.map(lambda leaf: leaf.shape, mask)}."
            )
        ids = schema.goal if self.desired is None else schema.obs.part(self.desired)
        own = ids.outline()
        if not isinstance(own, Leaf) or own.shape or own.host_dtype.kind not in "iu":
            found = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", own)
            raise ValueError(
                "GoalSet needs each row's own goal as one integer id [T, B], in Segment.goal or at "
                f"the key `desired` of obs, which may be derived. Its rows are {found}."
            )
        if np.iinfo(own.host_dtype).max < mask.shape[0] - 1:
            raise ValueError(
                f"{own.label} is {own.dtype}, which cannot name {mask.shape[0]} goals. Use int32."
            )
        if not has_one_reward(schema) and type(self).reward_fn is GoalSet.reward_fn:
            stored = jax.tree.map(lambda leaf: str(leaf.shape), schema.reward.outline())
            raise ValueError(
                f"GoalSet gives a row one reward, but the stored rewards have the shape {stored}. "
                "Store the goal's reward [T, B] and put the others in extras, or subclass GoalSet "
                "with a reward_fn that returns the stored tree and shapes."
            )

    def has_other_goals(self, strategy: str | None, new_keys: Container[Key | None]) -> bool:
        other_set = str(strategy).startswith(_NAME) and strategy != self.strategy_name
        return other_set or self.achieved in new_keys or self.desired in new_keys

    def goal_field(self, schema: Schema) -> None:
        return None

    def draw_remaps(
        self, snapshot: Snapshot, episodes: EpisodeRanges, first_row: Ints, seed: int
    ) -> Iterator[Remaps]:
        position = int(remap_row(episodes, first_row)[0])
        random = RandomStream(seed, Purpose.REMAPS, position * self.k * 2)
        held = first_row < episodes.stop  # After a rollback, all rows of an episode may be gone.
        episodes, first_row, counts = episodes.take(held), first_row[held], self._counts(snapshot)
        for part, runs in self._read_runs(snapshot, episodes, first_row):
            so_far = counts + np.cumsum(runs.reached, axis=0)
            episode, time = expand(first_row[part], episodes.stop[part])
            uniform = random.uniform(len(time), self.k * 2).reshape(-1, self.k, 2)
            counts = so_far[-1]
            yield Remaps(self._draw_in_runs(runs, so_far, episode, time, uniform), counts)

    def count_goals(self, snapshot: Snapshot) -> Ints | None:
        if not self.rarity:
            return None
        finished = snapshot.finished
        episodes = finished.episodes.take(np.s_[:: finished.count // _COUNTED_EPISODES + 1])
        episodes = episodes.take(finished.first_held(episodes) < episodes.stop)
        first = finished.first_held(episodes)
        counts = np.zeros(self._mask(snapshot).shape, np.int64)
        for _, runs in self._read_runs(snapshot, episodes, first):
            counts += runs.reached.sum(axis=0)
        return counts

    def draw_goals(
        self, snapshot: Snapshot, episode: EpisodeRanges, time: Ints, wanted: Mask, uniform: Floats
    ) -> Goals:
        choice, for_new_goal = uniform[:, 0], uniform[:, 1:]
        stored, remap = np.zeros_like(wanted), np.zeros(len(time), ID_REMAP)
        if REMAPS in snapshot.arrays:
            stored, remap = pick_remap(snapshot, episode, time, wanted, choice)
        remap["id"][~stored] = NO_GOAL
        missing = wanted & ~stored
        running = episode.running & (episode.stop == snapshot.now(episode.lane))
        if len(rows := np.flatnonzero(missing & running)):
            # A history also reads earlier states, whose files may be gone while the rows' are not.
            with contextlib.suppress(Evicted):
                remap[rows] = self._draw_running(
                    snapshot, episode.lane[rows], time[rows], for_new_goal[rows]
                )
                missing[rows] = False
        if len(rows := np.flatnonzero(missing)):
            remap[rows] = self._draw_now(
                snapshot, episode.take(rows), time[rows], for_new_goal[rows]
            )
        return Goals(remap["id"] != NO_GOAL, episode, time + remap["offset"], remap["id"])

    def draw_in_trajectories(self, rows: Trajectories, uniform: jax.Array) -> TrajectoryGoals:
        own = rows.own_goal
        if getattr(own, "shape", None) != rows.time.shape or own.dtype.kind not in "iu":
            raise ValueError(
                "GoalSet needs each row's own goal as one integer id [..., T], in Segment.goal or "
                "at the key `desired` of obs."
            )
        true, true_next = (self.achieved_part(x).astype(bool) for x in (rows.obs, rows.next_obs))
        time, start, last = (x[..., None] for x in (rows.time, rows.start, rows.last))
        never = true.shape[1] + 1
        arrivals = jax.lax.cummin(jnp.where(true_next, time + 1, never), axis=1, reverse=True)
        ahead = ~true & (arrivals <= last)
        # An episode that reaches a goal is counted at its first row that has it ahead.
        seen = jnp.roll(jax.lax.cummax(jnp.where(ahead, time, -1), axis=1), 1, axis=1)
        counts = (ahead & ((time == 0) | (seen < start))).sum(axis=(0, 1), keepdims=True)
        weights = jnp.maximum(counts, 1).astype(uniform.dtype) ** -self.rarity

        coin, number = uniform
        ids, arrives = self._choose(true, ahead, weights, coin, partial(_pick_on_device, number))
        arrival = jnp.take_along_axis(arrivals, jnp.maximum(ids, 0)[..., None], axis=-1)[..., 0]
        goal_time = jnp.where(arrives, arrival, rows.time)
        found, source = ids != NO_GOAL, ids.astype(own.dtype)
        return TrajectoryGoals(found, source, goal_time, rows.lane, rows.start)

    def score(self, rows: ScoredRows) -> Outcome:
        ends = self.goal_ends_episode
        return score_with(rows, self.reward_fn, self.done_fn, goal_ends_episode=ends)

    def _choose(
        self, true: Array, ahead: Array, weights: Array, coin: Array, pick: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """Chooses new goals. The host and the device both use this rule.

        Args:
            true, ahead: `[..., G]`: the goals true in a state, and those that turn true later.
            weights: `[..., G]`: each goal's weight, from its rarity.
            coin: A number in [0, 1) for each goal to draw.
            pick: Draws ids by weights `[..., G]`, and returns `NO_GOAL` where all are 0.

        Returns:
            The ids, and whether each is reached.
        """
        xp = namespace(ahead)
        ids = pick(xp.where(ahead, weights, 0))
        if not self.unreached:
            return ids, ids != NO_GOAL
        missed = pick(~true & ~ahead)
        swap = (coin < self.unreached) & (ids != NO_GOAL) & (missed != NO_GOAL)
        return xp.where(swap, missed, ids), (ids != NO_GOAL) & ~swap

    def _draw_in_runs(
        self, runs: MaskRuns, counts: Ints, episode: Ints, time: Ints, uniform: Floats
    ) -> HostArray:
        """Remaps `[N, k]` for N rows, from `counts[episode, G]` and `uniform[N, k, 2]`."""
        episode, time, (number, coin) = episode[:, None], time[:, None], np.moveaxis(uniform, -1, 0)
        weights = self._weights(counts)
        pick = partial(_pick_on_host, number, runs.run_at(episode, time))
        ids, arrives = self._choose(runs.true, runs.ahead, weights[runs.episode], coin, pick)
        remaps = np.empty(ids.shape, ID_REMAP)
        remaps["id"] = ids
        remaps["offset"] = np.where(arrives, runs.steps_until(np.asarray(ids), episode, time), 0)
        return remaps

    def _draw_now(
        self, snapshot: Snapshot, episode: EpisodeRanges, time: Ints, uniform: Floats
    ) -> HostArray:
        """One remap for each of N rows that have none stored, from `uniform[N, 2]`."""
        # In order of time, so that each episode is read once, from its earliest row on.
        order = np.argsort(time, kind="stable")
        keys = (episode.lane << 32 | episode.start)[order]
        _, earliest, which = np.unique(keys, return_index=True, return_inverse=True)
        episodes, first = episode.take(order[earliest]), time[order[earliest]]
        remaps = np.empty((len(time), 1), ID_REMAP)
        for part, runs in self._read_runs(snapshot, episodes, first):
            inside = (which >= part.start) & (which < part.stop)
            rows, in_part = order[inside], which[inside] - part.start
            counts = np.broadcast_to(self._counts(snapshot), runs.reached.shape)
            remaps[rows] = self._draw_in_runs(
                runs, counts, in_part, time[rows], uniform[rows, None]
            )
        return remaps[:, 0]

    def _draw_running(
        self, snapshot: Snapshot, lane: Ints, time: Ints, uniform: Floats
    ) -> HostArray:
        """`_draw_now` for rows of running episodes, at a cost independent of episode length."""
        mask, order = self._mask(snapshot), np.lexsort((time, lane))
        earliest = order[np.diff(lane[order], prepend=-1) != 0]
        history = history_for(snapshot, mask, lane[earliest], time[earliest])
        weights, remaps = self._weights(self._counts(snapshot)), np.zeros(len(time), ID_REMAP)
        for rows in np.split(order, range(states_at_once(mask), len(order), states_at_once(mask))):
            run, true, ahead = rows_by_run(snapshot, mask, history, lane[rows], time[rows])
            number, coin = uniform[rows].T
            pick = partial(_pick_on_host, number, run)
            remaps["id"][rows], arrives = self._choose(true, ahead, weights, coin, pick)
            at = rows[arrives]
            arrival = history.arrivals(snapshot, mask, lane[at], time[at], remaps["id"][at])
            remaps["offset"][at] = arrival - time[at]
        return remaps

    def _weights(self, counts: Ints) -> Ints:
        weights: Floats = np.ceil(_WEIGHT * np.maximum(counts, 1.0) ** -self.rarity)
        return weights.astype(np.int64)

    def _read_runs(
        self, snapshot: Snapshot, episodes: EpisodeRanges, first: Ints
    ) -> Iterator[tuple[slice, MaskRuns]]:
        return read_runs(snapshot, self._mask(snapshot), episodes, first, self.k)

    def _mask(self, snapshot: Snapshot) -> Leaf:
        mask: Leaf = snapshot.schema.obs.part(self.achieved).outline()
        return mask

    def _counts(self, snapshot: Snapshot) -> Ints:
        if snapshot.goal_counts is None:
            return np.zeros(self._mask(snapshot).shape, np.int64)
        return snapshot.goal_counts


def _pick_on_host(uniform: Floats, run: Ints, weights: Array) -> Ints:
    """Draws a goal for each row by the integer `weights[run]`, in one search for all rows."""
    totals = np.sum(weights, axis=1)
    targets = (np.cumsum(totals) - totals)[run] + (uniform * totals[run]).astype(np.int64)
    cells = np.searchsorted(np.cumsum(weights), targets, side="right")
    return np.where(totals[run] > 0, cells % weights.shape[1], NO_GOAL)


def _pick_on_device(uniform: jax.Array, weights: Array) -> jax.Array:
    """Draws the first goal whose running sum reaches a number in (0, total]."""
    weights = jnp.asarray(weights, uniform.dtype)
    possible, sums = weights > 0, jnp.cumsum(weights, axis=-1)
    total = jnp.where(possible, sums, 0).max(axis=-1, keepdims=True)
    ids = (possible & (sums >= (1 - uniform)[..., None] * total)).argmax(axis=-1)
    return jnp.where(possible.any(axis=-1), ids, NO_GOAL)
