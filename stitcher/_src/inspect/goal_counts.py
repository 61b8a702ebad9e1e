"""Counts the relabeling outcomes of sampled rows, and gives goals short names."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from stitcher._src.base import trees
from stitcher._src.base.arrays import HostArray, PyTree
from stitcher._src.inspect.goal_report import LISTED, GoalSummary

_PLACES = ("ahead", "behind", "in another episode", "never reached")
_MOST_COUNTED = 2**16  # Later goals are rare, so they are not counted.
_MOST_VALUES = 8  # A goal with more numbers is not named by its values.


def check_names(names: Sequence[str] | None) -> list[str] | None:
    if isinstance(names, str):
        raise TypeError(f"names must have a name for each goal's id, not be the string {names!r}.")
    return None if names is None else [str(name) for name in names]


def is_small(goal: PyTree, *, leading: int = 0) -> bool:
    """Whether a goal has few enough numbers, after its leading axes, to be named by them."""
    return 0 < sum(math.prod(x.shape[leading:]) for x in jax.tree.leaves(goal)) <= _MOST_VALUES


def goal_name(goal: PyTree, names: Sequence[str] | None, digits: int | None = None) -> str:
    """Returns an id's entry in `names`, or a small goal's values, rounded to `digits` if given."""
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(goal)]
    is_id = len(leaves) == 1 and leaves[0].shape == () and leaves[0].dtype.kind in "iu"
    if names is not None and is_id and 0 <= leaves[0] < len(names):
        return names[int(leaves[0])]
    words = []
    for (keys, _), leaf in zip(trees.paths(goal), leaves, strict=True):
        is_rounded = digits and leaf.dtype.kind == "f"
        values = ", ".join(f"{x:.{digits}g}" if is_rounded else str(x) for x in leaf.ravel())
        key = ".".join(map(str, keys)) + "=" * bool(keys)
        words.append(key + (f"({values})" if leaf.ndim else values))
    return ", ".join(words)


class _Distinct:
    """Counts how often each distinct goal is drawn, for the first 65,536 to appear."""

    def __init__(self, names: Sequence[str] | None) -> None:
        self._names, self._counts = names, Counter[bytes]()
        self._labels: dict[bytes, str] = {}

    def add(self, goals: PyTree, goal_index: HostArray) -> None:
        """Counts some goals, with NumPy leaves `[N, ...]`. A large one is named by its state."""
        leaves, structure = trees.flatten(goals)
        for row, (time, lane, _) in enumerate(goal_index.tolist()):
            values = [leaf[row, ...] for leaf in leaves]
            key = hashlib.sha256(b"".join(x.tobytes() for x in values)).digest()
            if key not in self._labels:
                if len(self._labels) == _MOST_COUNTED:
                    continue
                goal, state = structure.unflatten(values), f"state at time {time}, lane {lane}"
                self._labels[key] = goal_name(goal, self._names) if is_small(goal) else state
            self._counts[key] += 1

    def by_name(self) -> Counter[str]:
        counts = Counter[str]()
        for key, count in self._counts.items():
            counts[self._labels[key]] += count
        return counts


class ScoredGoals(NamedTuple):
    """The fields of a batch that are counted. `reached` is the reward for reaching a row's goal."""

    relabeled: HostArray
    has_goal: HostArray
    place: HostArray
    goal_place: HostArray
    goal: PyTree
    reward: PyTree
    reached: PyTree


class GoalCounts:
    """Running totals, whose memory does not grow with the number of rows."""

    def __init__(self, names: Sequence[str] | None, *, are_ids: bool) -> None:
        self.are_ids, self._goals, self._reward = are_ids, _Distinct(names), 0.0
        self._rows, self._steps = Counter[str](), Counter[int]()

    def add(self, rows: ScoredGoals) -> None:
        new, (time, lane, step) = rows.relabeled, (rows.goal_place - rows.place).T
        reward, reached = _side_by_side(rows.reward), _side_by_side(rows.reached)
        rewarded = np.isclose(reward, reached, rtol=1e-6, atol=0).all(axis=1)
        inside = new & (lane == 0) & (time == step)  # Both episodes began at the same time.
        never = inside & (step == 0) & self.are_ids  # Such a goal has the index of its row.
        places = inside & (step > 0), inside & (step <= 0) & ~never, new & ~inside, never
        masks = {"new": new, "none": ~rows.has_goal, "hit": rewarded, "new hit": new & rewarded}
        masks |= zip(_PLACES, places, strict=True)
        self._rows.update({name: int(mask.sum()) for name, mask in masks.items()})
        self._steps.update(step[inside & ~never].tolist())
        self._reward += float(reward.sum())
        self._goals.add(jax.tree.map(lambda x: x[new], rows.goal), rows.goal_place[new])

    def summary(self, rows: int, all_ids: Sequence[str] | None) -> GoalSummary:
        counts, new, goals = self._rows, self._rows["new"] or 1, self._goals.by_name()
        goals.update(dict.fromkeys(all_ids or (), 0))
        return GoalSummary(
            rows=rows,
            relabeled=counts["new"] / rows,
            no_goal_ahead=counts["none"] / rows,
            rewarded=counts["hit"] / rows,
            rewarded_relabeled=counts["new hit"] / new,
            mean_reward=self._reward / rows,
            goals={name: n / new for name, n in goals.most_common(None if all_ids else LISTED)},
            places={name: counts[name] / new for name in _PLACES},
            steps_ahead=dict(sorted(self._steps.items())),
        )


def _side_by_side(reward: PyTree) -> HostArray:
    """Joins a reward's leaves into `[N, parts]`, in float64."""
    leaves = jax.tree.leaves(reward)
    return np.hstack([x.real.astype(np.float64).reshape(len(x), -1) for x in leaves])
