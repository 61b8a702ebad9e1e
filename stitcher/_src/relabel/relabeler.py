"""The one interface through which the writer, the samplers and `stitcher.relabel` get goals."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterator
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import jax

from stitcher._src.base import trees
from stitcher._src.base.arrays import (
    Array,
    DType,
    Floats,
    HostArray,
    Ints,
    Key,
    Mask,
    PyTree,
)
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.schema import Field, Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.relabel.scoring import Outcome, ScoredRows, call_on_rows
from stitcher._src.relabel.values import setting_value

RewardAt: TypeAlias = Literal["next", "current"]

MAX_K = 256
GOAL_NUMBERS = 3  # The random numbers that `draw_goals` gets for each row.


class Remaps(NamedTuple):
    """Goals to store.

    Attributes:
        records: `[rows, k]`, of the relabeler's `remap_dtype`.
        goal_counts: `Snapshot.goal_counts`, once these rows' episodes are counted.
    """

    records: HostArray
    goal_counts: Ints | None = None


class Goals(NamedTuple):
    """The goals of a batch's rows, as indices. Each array is `[N]`.

    Attributes:
        relabeled: Whether a row has a new goal.
        episode, time: The goal's state. For a row that keeps its own goal, the row's state.
        ids: The new goals themselves, if they are ids and need nothing read from that state.
    """

    relabeled: Mask
    episode: EpisodeRanges
    time: Ints
    ids: Ints | None = None


class Trajectories(NamedTuple):
    """Rows that are already on the device. Each leaf starts with `[B, T]`.

    Attributes:
        time, lane: A row's position on those two axes.
        start: The time of the first row of its episode.
        last: The time of the last known state of its episode.
    """

    obs: PyTree
    next_obs: PyTree
    own_goal: PyTree
    has_next: jax.Array
    time: jax.Array
    lane: jax.Array
    start: jax.Array
    last: jax.Array


class TrajectoryGoals(NamedTuple):
    """A goal for each row of some trajectories.

    Attributes:
        found: Whether the row has one.
        source: The ids, or the values of `goal_field` in the goals' states.
        time, lane, start: Where the goal's state lies, and where its episode starts.
    """

    found: Array
    source: PyTree
    time: Array
    lane: Array
    start: Array


class Relabeler(ABC):
    """A way to give rows new goals. It is immutable.

    Instances of the same dataclass are equal if their settings are. Other instances equal only
    themselves. Functions are equal if identical, or `partial`s of one with equal arguments.

    Attributes:
        achieved: The key of `obs`, or the function of it, that gives the goal which a state
            achieves. `None` is all of `obs`.
        desired: The key of `obs` that holds a row's own goal, if `Segment.goal` does not.
        k: The goals stored for each row.
        fraction: The chance that a row with a goal of its own is relabeled, if the user set it.
        jit: Whether `score` runs on the device, or on NumPy arrays.
        reward_at: Whether `score` looks at s_{t+1} or at s_t.
    """

    achieved: Key | Callable[[PyTree], PyTree] | None
    desired: Key | None
    k: int
    fraction: float | None
    jit: bool
    reward_at: RewardAt = "next"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Relabeler):
            return NotImplemented
        return self is other or self.comparison_key() == other.comparison_key()

    def __hash__(self) -> int:
        return hash(self.comparison_key()[0])

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "programs"}

    def comparison_key(self) -> tuple[Hashable, Hashable]:
        """Returns what `==` compares: the class and its fields, then any other attributes."""
        if not dataclasses.is_dataclass(self):
            return id(self), None
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        rest = {name: x for name, x in Relabeler.__getstate__(self).items() if name not in fields}
        return (type(self), setting_value(fields)), setting_value(rest)

    @cached_property
    def programs(self) -> dict[Hashable, Callable[..., PyTree]]:
        """The programs that `read/programs.py` compiled for this relabeler, freed along with it."""
        return {}

    @property
    @abstractmethod
    def strategy_name(self) -> str:
        """The name that a store records. Only a relabeler of the same name can resume the store."""

    @property
    def remap_dtype(self) -> DType | None:
        """The columns of one stored goal, or `None` if goals are drawn only when sampling."""
        return None

    def check_schema(self, schema: Schema) -> None:
        """Raises a `ValueError` if segments like these cannot be relabeled."""
        obs = schema.obs.outline()
        check_key("achieved", self.achieved_key, obs)
        check_key("desired", self.desired, obs)
        # A derived goal may stand in for those that an old run stored.
        is_derived = any(leaf.key == self.desired for leaf in schema.obs.derived)
        if self.desired is not None and schema.goal.leaves and not is_derived:
            raise ValueError(
                f"Both Segment.goal and desired={self.desired!r} give the row's own goal. "
                "Use one of them."
            )

    def has_other_goals(self, strategy: str | None, new_keys: Container[Key | None]) -> bool:
        """Whether a row's own goal has changed its meaning since its reward was stored.

        Args:
            strategy: The `strategy_name` that the store was written with.
            new_keys: The keys of `obs` that a reader derives, and the store never had.
        """
        return self.desired in new_keys

    def goal_field(self, schema: Schema) -> Field | None:
        """The part of `obs` to read from a goal's state, or `None` if goals are ids."""
        return schema.obs.part(self.achieved_key)

    def draw_remaps(
        self, snapshot: Snapshot, episodes: EpisodeRanges, first_row: Ints, seed: int
    ) -> Iterator[Remaps]:
        """`k` goals for each of the rows `first_row:stop` of episodes that have just ended.

        The writer calls it if there is a `remap_dtype`, once those rows are in the snapshot. It
        yields in pieces, to bound the memory. A row's goals must not depend on which episodes ended
        together, so index the random stream by the row's position among the remaps.
        """
        return iter(())

    def count_goals(self, snapshot: Snapshot) -> Ints | None:
        """Computes `Snapshot.goal_counts`, if needed, for a store written by another relabeler."""
        return None

    @abstractmethod
    def draw_goals(
        self, snapshot: Snapshot, episode: EpisodeRanges, time: Ints, wanted: Mask, uniform: Floats
    ) -> Goals:
        """Goals for a batch, on the host. Use the remaps where the snapshot has some.

        Args:
            episode, time: `[N]`: the rows.
            wanted: `[N]`: those to relabel. Each has a next state.
            uniform: `[N, GOAL_NUMBERS]`, in [0, 1).
        """

    @abstractmethod
    def draw_in_trajectories(self, rows: Trajectories, uniform: jax.Array) -> TrajectoryGoals:
        """`draw_goals` in pure JAX, for `stitcher.relabel`. `uniform` is `[2, B, T]`."""

    @abstractmethod
    def score(self, rows: ScoredRows) -> Outcome:
        """The rows' rewards and endings under the goals that they were drawn with. It is pure."""

    @property
    def gives_reward(self) -> bool:
        """Whether `score` returns a reward. It never does if the stored reward is `None`."""
        return True

    @property
    def ends_at_goal(self) -> bool:
        """Whether `score` may change how a row ends."""
        return True

    @property
    def reads_own_goal(self) -> bool:
        """Whether `score` needs a row's own goal even when the row is relabeled."""
        return True

    @property
    def counts_goals(self) -> bool:
        """Whether its draws depend on `Snapshot.goal_counts`."""
        return False

    @property
    def achieved_key(self) -> Key | None:
        """The key of `obs` that goals are made from, or `None` for all of it."""
        return None if callable(self.achieved) else self.achieved

    @property
    def host_key(self) -> Key | None:
        """The key of `obs` whose values the host reads to draw goals, if there is one."""
        return None

    @property
    def relabel_chance(self) -> float:
        return self.k / (self.k + 1) if self.fraction is None else self.fraction

    def achieved_part(self, obs: PyTree) -> PyTree:
        """The part of `obs` that goals are made from."""
        return obs if self.achieved_key is None else trees.child(obs, self.achieved_key)

    def make_goal(self, part: PyTree, shape: tuple[int, ...]) -> PyTree:
        """Returns the goals achieved by `part`, from `achieved_part`. Leaves start with `shape`."""
        if callable(self.achieved):
            return call_on_rows("achieved", self.achieved, shape, part)
        return part


def check_relabeler(relabel: object) -> None:
    if not isinstance(relabel, Relabeler | None):
        raise TypeError(
            f"relabel must be a stitcher.Hindsight, a stitcher.GoalSet or None, not {relabel!r}."
        )


def check_key(name: str, key: Key | None, obs: PyTree) -> None:
    if key is not None and key not in trees.keys(obs):
        found = f"its keys are {trees.keys(obs)}" if trees.keys(obs) else "it is a single array"
        raise ValueError(f"{name}={key!r} is not a key of obs: {found}.")


def has_own_goals(schema: Schema, relabel: Relabeler | None) -> bool:
    """Whether rows can be drawn without relabeling: they have own goals, or need no goals."""
    if schema.stale_rewards:
        return False
    return relabel is None or relabel.desired is not None or bool(schema.goal.leaves)


def has_one_reward(schema: Schema) -> bool:
    """Whether a row's reward is one number, with no tree and no shape."""
    return schema.reward.description == trees.LEAF and not schema.reward.leaves[0].shape


def takes_whole_states(relabel: Relabeler | None) -> bool:
    """Whether a goal may be a whole observation, rather than only have the same structure."""
    return relabel is None or relabel.achieved is None
