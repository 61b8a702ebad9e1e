"""The arrays of a source by name, and which of them is which field of a segment."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from stitcher._src.base.arrays import Key, PyTree
from stitcher.datasets._columns import Column, in_blocks
from stitcher.datasets._names import may_be_reward, meaning

Names: TypeAlias = str | Sequence[str]
Ending: TypeAlias = Literal["terminated", "truncated"]
Options: TypeAlias = Mapping[str, Sequence[str]]
Columns: TypeAlias = dict[tuple[Key, ...], Column]
Fields: TypeAlias = dict[str, PyTree]

_USUAL_NAMES = {
    "obs": ("observations", "obs", "observation"),
    "action": ("actions", "action", "acts"),
}
_NEXT = ("next_observations", "next_obs", "next_observation")
_PARTS = ("reward", "terminated", "truncated")
_INFO_GROUPS = ("next", "info", "infos")
_MAX_LISTED = 40


def checked_options(**given: Names | None) -> Options:
    """The options that were given, each as a list of names."""
    options = {}
    for key, value in given.items():
        if value is None:
            continue
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{key} must be an array's name, or a list of names, not {value!r}.")
        options[key] = list(dict.fromkeys(filter(None, names)))
    return options


def option(key: str, value: str = "NAME") -> str:
    """An option, as Python and the command line spell it."""
    return f'{key}="{value}" (--{key.replace("_", "-")} {value})'


def name_of(keys: Iterable[Key]) -> str:
    return "/".join(map(str, keys))


@dataclass(frozen=True)
class Source:
    """A file's columns, by the keys that lead to them, and the user's options.

    Attributes:
        ending: Why episodes end, where the file does not say.
        lane_steps: If the rows are those of several lanes, end to end, how many each has.
    """

    path: Path
    columns: Columns
    options: Options
    ending: Ending | None = None
    lane_steps: int | None = None

    def __contains__(self, name: str) -> bool:
        return bool(self._under(name))

    def error(self, message: str) -> ValueError:
        """An error that ends by listing the arrays."""
        found = [str(column) for column in self.columns.values()]
        listed = ", ".join(found[:_MAX_LISTED]) + ", ..." * (len(found) > _MAX_LISTED)
        return ValueError(f"{self.path} {message} It holds: {listed or 'no arrays'}.")

    def names(self, key: str, *usual: str) -> Sequence[str]:
        """Returns the names given for an option, or else the first usual name that exists."""
        if key in self.options:
            return self.options[key]
        return [name for name in usual or _USUAL_NAMES.get(key, ()) if name in self][:1]

    def spare(self) -> list[Column]:
        """Returns the columns with no role yet. Being kept in `extras` does not count as a role."""
        keys = {*_USUAL_NAMES, *self.options} - {"extras"}
        taken = [name for key in keys for name in self.names(key)]
        groups = tuple(f"{x}{name}/" for name in taken for x in ("", "next_"))
        # A reward or a flag keeps that role even if it is also an observation.
        named = [name for key in _PARTS for name in self.options.get(key, ())]
        return [
            x
            for keys, x in self.columns.items()
            if not f"{x.name}/".startswith(groups)
            or (len(keys) == 1 and x.name not in named and meaning(x.name))
        ]

    def reward_names(self) -> Sequence[str]:
        """Finds the reward under any usual name. Raises, not guesses, if the names are doubtful."""
        if "reward" in self.options:
            return self.options["reward"]
        actions = self._under(next(iter(self.names("action")), ""))
        steps = {x.shape[:1] for x in actions.values()}
        spare = [x for x in self.spare() if x.shape and may_be_reward(x.name)]
        tops = dict.fromkeys(x.name.partition("/")[0] for x in spare)
        names = [name for name in tops if meaning(name) == "reward"]
        doubtful = [
            x.name
            for x in spare
            if x.shape[:1] in steps or meaning(x.name) == "reward"
            if math.prod(x.shape[1:]) == 1 or "rew" in x.name.lower()
        ]
        if not names and len(doubtful) == 1:
            group, _, leaf = doubtful[0].rpartition("/")
            if meaning(leaf) == "reward" if group in _INFO_GROUPS else doubtful[0] in ("r", "R"):
                return doubtful
        if not names and doubtful:
            raise self.error(
                f"has {' and '.join(doubtful[:3])}, which may be the reward. Name it with "
                f"{option('reward')}, or give an empty name for rewards of zero."
            )
        for name in names[1:]:
            if not _equal(*(without_unit_axis(self.tree([x])) for x in (names[0], name))):
                raise self.error(
                    f"has both {names[0]} and {name}, which differ. Name the reward with "
                    f"{option('reward')}."
                )
        return names[:1]

    def others(self, unwanted: Iterable[str]) -> list[str]:
        """The top-level names with rows of numbers that are not unwanted, and in no option."""
        taken = {*unwanted, *(name for names in self.options.values() for name in names)}
        scalars = [(), (1,)] if any(x.shape[:1] > (1,) for x in self.columns.values()) else [()]
        tops = (
            str(keys[0])
            for keys, column in self.columns.items()
            if column.problem or (column.shape not in scalars and column.has_numbers)
        )
        return [name for name in dict.fromkeys(tops) if name not in taken]

    def tree(self, names: Sequence[str], keys: Sequence[str] | None = None) -> PyTree:
        """The column or group of one name, a dict for several, or `None` for none.

        Args:
            keys: Names to take the dict's keys from, in place of `names`.
        """
        trees = [self._tree(name) for name in names]
        if len(trees) < 2:
            return trees[0] if trees else None
        keys = keys or names
        short = [key.rpartition("/")[2] for key in keys]
        return dict(zip(short if len(set(short)) == len(short) else keys, trees, strict=True))

    def fields(self, **defaults: Sequence[str]) -> Fields:
        """The columns of `obs`, `action`, `reward`, `goal` and `extras`."""
        fields = {}
        defaults["reward"] = self.reward_names()
        for key in ("obs", "action", "reward", "goal", "extras"):
            names = self.options.get(key, defaults[key]) if key in defaults else self.names(key)
            if not names and key in ("obs", "action"):
                raise self.error(f"has no array for {key}. Name one with {option(key)}.")
            fields[key] = self.tree(names)
        return fields | {"reward": without_unit_axis(fields["reward"])}

    def states_after(self, obs: PyTree) -> PyTree:
        """The columns of s_{t+1}, by `next_obs` or `final_obs`, or `None`."""
        key = "final_obs" if self.options.get("final_obs") else "next_obs"
        if key == "final_obs" and self.options.get("next_obs"):
            raise ValueError(f"Give {option('next_obs')} or {option('final_obs')}, not both.")
        obs_names = self.names("obs")
        usual = [f"next_{name}" for name in obs_names]
        if len(obs_names) == 1 and f"next_{obs_names[0]}" in _NEXT and usual[0] not in self:
            usual = [name for name in _NEXT if name in self][:1]
        names = self.options.get(key, usual if all(name in self for name in usual) else [])
        if not names:
            return None
        after = self.tree(names, obs_names if len(names) == len(obs_names) else None)
        if _outline(after) != _outline(obs):
            raise self.error(
                f"has other keys, shapes or kinds of number in {' and '.join(names)} than in "
                f"{' and '.join(obs_names)}. Name one for each observation with {option(key)}."
            )
        return after

    def flag(self, names: Sequence[str]) -> Column | None:
        """The column of a flag. In lanes, it may have a value for each agent."""
        column = without_unit_axis(self.tree(names))
        if column is None or (
            isinstance(column, Column) and (len(column.shape) == 1 or self.lane_steps is not None)
        ):
            return column
        raise self.error(f"needs one array [N] for a flag, which {' and '.join(names)} is not.")

    def count_rows(self, *trees: PyTree) -> int:
        """The number of rows, which all these columns must share."""
        first, *rest = jax.tree.leaves(trees)
        for column in rest:
            if column.shape[0] != first.shape[0]:
                raise self.error(
                    f"has {first.shape[0]} rows in {first.name}, but {column.shape[0]} in "
                    f"{column.name}. Cut them to one length, or name other arrays, as with "
                    f"{option('obs')}."
                )
        return int(first.shape[0])

    def _under(self, name: str) -> Columns:
        return {
            keys[depth:]: column
            for keys, column in self.columns.items()
            if column.name.startswith(name)
            for depth in range(1, len(keys) + 1)
            if name_of(keys[:depth]) == name
        }

    def _tree(self, name: str) -> PyTree:
        if not (columns := self._under(name)):
            raise self.error(f"has no array named {name!r}.")
        for column in columns.values():
            if column.dtype.hasobject and not column.problem:
                raise self.error(
                    f"has Python objects or text in {column.name}. A pickle can run code, so it "
                    "is never loaded. Save arrays of numbers, one for each key, or name others."
                )
            if column.problem or not column.has_numbers or not column.shape:
                problem = column.problem or "it does not have a row of numbers for each step"
                raise self.error(f"has {column.name}, which cannot be read: {problem}.")
        return _nested(columns)


def without_unit_axis(column: PyTree) -> PyTree:
    """A lone column `[N, 1]` or `[N, 1, 1]` as `[N]`."""
    if isinstance(column, Column) and set(column.shape[1:]) == {1}:
        return replace(column, shape=column.shape[:1])
    return column


def with_discrete_action(fields: Fields) -> Fields:
    """Integers `[N, 1]` are one discrete action. Floats of that shape are a continuous one."""
    action = fields["action"]
    discrete = isinstance(action, Column) and action.dtype.kind in "iu" and len(action.shape) == 2
    return fields | {"action": without_unit_axis(action) if discrete else action}


def _outline(columns: PyTree) -> PyTree:
    return jax.tree.map(lambda x: f"{x.dtype.kind}{x.shape[1:]}", columns)


def _equal(*trees: PyTree) -> bool:
    first, second = (jax.tree.map(lambda x: str(x.shape), tree) for tree in trees)
    return first == second and all(
        np.array_equal(a.astype(np.float32), b.astype(np.float32), equal_nan=True)
        for pair in zip(*map(jax.tree.leaves, trees), strict=True)
        for _, (a, b) in in_blocks(pair)
    )


def _nested(columns: Columns) -> PyTree:
    """Dicts, and tuples where the keys count from 0."""
    if () in columns:
        return columns[()]
    groups: dict[Any, Columns] = {}
    for keys, column in columns.items():
        groups.setdefault(keys[0], {})[keys[1:]] = column
    if set(groups) == set(range(len(groups))):
        return tuple(_nested(groups[position]) for position in range(len(groups)))
    return {key: _nested(group) for key, group in groups.items()}
