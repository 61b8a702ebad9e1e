"""HDF5 with a group for each episode: ManiSkill, robomimic, robosuite and Isaac Lab."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from stitcher._src.base.arrays import HostArray, PyTree
from stitcher._src.base.segment import Segment
from stitcher.datasets import _endings, _files
from stitcher.datasets._columns import Column, joined, parsing, sliced
from stitcher.datasets._cutting import cut_trajectories, final_states
from stitcher.datasets._names import in_numeric_order, meaning
from stitcher.datasets._source import Columns, Fields, Source, option, with_discrete_action

_GROUP = re.compile(r"(data/)?(traj|demo)_?\d")
_OBS = ("obs", "observations", "observation", "env_states", "states")


class _Group(NamedTuple):
    source: Source
    fields: Fields
    steps: int
    found: _endings.Endings


def detect(request: Source) -> str | None:
    """Returns the format of a file of episode groups, or `None`, also if `obs` names one group."""
    if not _files.is_hdf5(request.path) or any(map(_GROUP.match, request.names("obs"))):
        return None
    names = _names(request.path)
    return None if not names else "robomimic" if "/" in names[0] else "maniskill"


def episodes(request: Source) -> Iterator[Segment]:
    """Yields the episodes of each group. `request` has no columns: each group has its own."""
    has_reward = None
    for source, fields, steps, found in _groups(request):
        if has_reward is None:
            has_reward = fields["reward"] is not None
            if has_reward and "terminated" not in found.kinds and request.ending is None:
                _check_last_rewards(request, source, fields["reward"])
        if has_reward != (fields["reward"] is not None):
            raise source.error(
                f"has {'no ' * has_reward}rewards, unlike the first episode. For rewards of zero "
                f"in all, give {option('reward')} an empty name."
            )
        terminated, truncated = found.flags(range(steps), source.ending)
        # These recorders go on after a success or a time limit, and the flag stays on.
        truncated[:-1] &= ~truncated[1:]
        if not request.options.get("terminated"):
            terminated[:-1] &= ~terminated[1:]
        fields = _with_final_state(source, fields, steps)
        yield from cut_trajectories(fields, [(terminated, truncated)], source.ending, steps)


def _names(path: Path) -> list[str]:
    with _files.hdf5_file(path) as file, parsing(path):
        inner = file["data"] if hasattr(file.get("data"), "keys") else ()
        names = [x for x in (*file, *(f"data/{name}" for name in inner)) if _GROUP.match(x)]
        return sorted(
            names if names and hasattr(file[names[0]], "keys") else [], key=in_numeric_order
        )


def _sources(request: Source) -> Iterator[Source]:
    """Reopens the file for each group, or HDF5 would cache their metadata: 17 MB for 500 groups."""
    for name in _names(request.path):
        path = request.path / name
        with _files.hdf5_file(request.path) as file:
            with parsing(path):
                attrs = file[name].attrs
                flags = [key for key in attrs if key == "success" or meaning(key)]
                columns: Columns = {(x,): sliced(path, x, np.asarray(attrs[x])) for x in flags}
                columns |= _files.hdf5_columns(path, file[name])
            yield replace(request, path=path, columns=columns)


def _groups(request: Source) -> Iterator[_Group]:
    """Yields the groups that have steps. Isaac Lab also saves resets that no step followed."""
    for source in _sources(request):
        if all(keys[0] == "initial_state" or not x.shape for keys, x in source.columns.items()):
            continue
        source = _without_notes(_with_states_before_actions(source))
        fields = with_discrete_action(source.fields())
        if not (steps := source.count_rows(fields["action"], fields["reward"])):
            continue
        for column in jax.tree.leaves(fields):
            if column.shape[0] != steps + 1:
                source.count_rows(fields["action"], column)
        source = _endings.with_implied_flag(_endings.with_episode_flags(source, steps), "success")
        yield _Group(source, fields, steps, _endings.find(source, steps))


def _without_notes(source: Source) -> Source:
    """Drops text and MimicGen's subtask flags, unless an option names them, and chooses `obs`."""
    named = tuple(f"{name}/" for names in source.options.values() for name in names)
    columns = {
        keys: x
        for keys, x in source.columns.items()
        if f"{x.name}/".startswith(named)
        or not (keys[0] == "datagen_info" or (keys[1:] and not (x.shape and x.has_numbers)))
    }
    source = replace(source, columns=columns)
    return replace(source, options={**source.options, "obs": source.names("obs", *_OBS)})


def _with_states_before_actions(source: Source) -> Source:
    """Isaac Lab records `states` after each step, and the state before them in `initial_state`."""
    if "initial_state" not in source and "states/articulation" not in source:
        return source
    columns = dict(source.columns)
    for keys, column in source.columns.items():
        if keys[0] == "states" and keys[1:]:
            first = columns.get(("initial_state", *keys[1:]))
            if first and first.shape == (1, *column.shape[1:]):
                columns[keys] = joined([first, column], like=column)
            else:
                problem = "it is recorded after each step, and initial_state lacks the one before"
                columns[keys] = replace(column, problem=problem)
    return replace(source, columns=columns)


def _with_final_state(source: Source, fields: Fields, steps: int) -> Fields:
    """Adds the last row of `next_obs` to `obs`. A `next_obs` of other leaves must be asked for."""
    obs, after = fields["obs"], None
    with suppress(*() if {"next_obs", "final_obs"} & source.options.keys() else (ValueError,)):
        after = source.states_after(obs)
    if after is None or any(x.shape[0] != steps for x in jax.tree.leaves(obs)):
        return fields
    source.count_rows(obs, after)

    def extended(column: Column, final: HostArray) -> Column:
        return joined([column, sliced(column.path, column.name, final[None])], like=column)

    final = next(final_states(after, obs, [steps - 1]))
    return fields | {"obs": jax.tree.map(extended, obs, final)}


def _check_last_rewards(request: Source, first: Source, reward: PyTree) -> None:
    """Checks the last rewards over the whole file, since one episode is too small a sample."""

    def rewarded() -> Iterator[_Group]:
        return (x for x in _groups(request) if x.fields["reward"] is not None)

    def blocks(leaf: int) -> Iterator[HostArray]:
        for group in rewarded():
            yield from jax.tree.leaves(group.fields["reward"])[leaf].blocks()

    total, lasts = 0, set()
    for _, _, steps, found in rewarded():
        total += steps
        if steps - 1 not in found.rows:
            lasts.add(total - 1)
    columns = [
        replace(x, shape=(total, *x.shape[1:]), blocks=partial(blocks, leaf))
        for leaf, x in enumerate(jax.tree.leaves(reward))
    ]
    _endings.check_last_rewards(replace(first, path=request.path), columns, frozenset(lasts))
