"""The formats whose episodes lie end to end in the same arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import jax
import numpy as np

from stitcher._src.base.arrays import PyTree
from stitcher._src.base.segment import Segment
from stitcher.datasets import _endings
from stitcher.datasets._columns import Column, Rows, whole
from stitcher.datasets._cutting import (
    End,
    cut,
    cut_trajectories,
    final_states,
    jumps,
    marked,
    row_of,
)
from stitcher.datasets._endings import Endings, RowSet
from stitcher.datasets._source import Fields, Source, option, with_discrete_action

_MOSTLY = 0.75


def d4rl(source: Source) -> Iterator[Segment]:
    """A row has s_t, a_t, its reward, and whether the episode ended at s_{t+1}."""
    return transitions(source, with_discrete_action(source.fields()))


def vault(source: Source) -> Iterator[Segment]:
    """Rows as in D4RL, in several lanes, with no usual names for the flags."""
    if not ({"terminated", "truncated"} & source.options.keys() or source.ending):
        raise _no_endings(source)
    return transitions(source, source.fields())


def ogbench(source: Source) -> Iterator[Segment]:
    """`terminals` marks the row of the final state, whose action is unused.

    `masks` is 0 at a step that reached the task's goal, after which the agent went on. The state
    that follows begins the next episode, so it is not also a final observation.
    """
    for x in _ogbench(source):
        yield replace(x, final_obs=None) if x.truncated is None or not x.truncated[-1] else x


def _ogbench(source: Source) -> Iterator[Segment]:
    source = replace(source, options={**source.options, "truncated": ["terminals"]})
    fields = with_discrete_action(source.fields())
    if "next_observations" in source:  # OGBench's loader has taken those rows out.
        yield from transitions(source, fields, goes_on=True)
        return
    compact = "valids" in source  # Its loader has marked the row before each of them too.
    flag = _flag(source, "valids" if compact else "terminals")
    total = source.count_rows(fields, flag)
    found = _endings.find(source, total, goes_on=True)
    stops = sorted({0, total, *(row + 1 for row in marked(flag, zeros=compact))})
    steps = (range(start, stop - 1) for start, stop in pairwise(stops))
    flags = ((found.flags(x, None)[0], np.array(x) == x.stop - 1) for x in steps)
    yield from cut_trajectories(fields, flags, None)


def imitation(source: Source) -> Iterator[Segment]:
    """`indices` has the steps at which episodes begin. Each has a `terminal` and L + 1 `obs`."""
    fields = with_discrete_action(source.fields())
    total = source.count_rows(fields["action"], fields["reward"])
    starts, terminal = whole(_flag(source, "indices")), _flag(source, "terminal")
    stops = np.append(starts, total).astype(np.int64)
    states = total + len(stops)
    if (
        (starts % 1 != 0).any()
        or (np.diff(stops, prepend=0) < 1).any()
        or terminal.shape != stops.shape
        or any(x.shape[0] != states for x in jax.tree.leaves(fields["obs"]))
        or any(x.shape[0] not in (total, states) for x in jax.tree.leaves(fields))
    ):
        raise source.error(
            f"has {total} steps in {len(stops)} episodes, so it needs indices that rise between 0 "
            f"and {total}, a terminal for each episode, and {states} observations."
        )
    at_steps = _endings.flag_at(terminal, (stops[list(marked(terminal))] - 1).tolist(), total)
    source = replace(source, columns=source.columns | {("terminal",): at_steps})
    source = _endings.with_implied_flag(source, "terminal")
    found = _endings.find(source, total, frozenset((stops - 1).tolist()))
    flags = (found.flags(range(*x), source.ending) for x in pairwise([0, *stops.tolist()]))
    return cut_trajectories(fields, flags, source.ending, total)


def stable_baselines(source: Source) -> Iterator[Segment]:
    """`episode_starts` marks first rows."""
    fields, starts = with_discrete_action(source.fields()), _flag(source, "episode_starts")
    stops = [*marked(starts), source.count_rows(fields, starts)]
    return transitions(source, fields, frozenset(stop - 1 for stop in stops if stop))


def diffusion_policy(source: Source) -> Iterator[Segment]:
    """`meta/episode_ends` has the row after each episode's last, and `data` the arrays."""
    stops = whole(_flag(source, "meta/episode_ends"))
    columns = {
        keys[1:]: replace(column, name=column.name.removeprefix("data/"))
        for keys, column in source.columns.items()
        if keys[0] == "data" and keys[1:]
    }
    data = replace(source, columns=columns)
    flags = [x.name for x in data.spare() if _endings.is_mark(x)]
    obs = data.others([*flags, *data.names("action"), *data.reward_names()])
    fields = with_discrete_action(data.fields(obs=obs))
    total = data.count_rows(fields)
    if (stops % 1 != 0).any() or (np.diff([0, *stops.tolist(), total]) < 0).any():
        raise source.error(
            f"has {total} rows, so meta/episode_ends must be whole numbers that rise from 0 to at "
            f"most that, not {np.array2string(stops, threshold=8)}."
        )
    return transitions(data, fields, frozenset(int(stop) - 1 for stop in stops if stop))


def exported(source: Source) -> Iterator[Segment]:
    """What `export.to_zarr` writes: rows along `step`, and a table along `episode`."""
    fields = source.fields(**{key: source.names(key, key) for key in ("goal", "extras")})
    names = ("offset", "length", "terminated", "truncated", "has_final")
    table = [_flag(source, name) for name in names]
    obs = source.names("obs")
    known = all(f"final_{name}" in source for name in obs)
    finals = source.tree([f"final_{name}" for name in obs] if known else [], obs)
    source.count_rows(table, finals)
    offset, length, terminated, truncated, has_final = whole(table)
    stops = np.cumsum(length)
    if (offset != stops - length).any() or length.sum() != source.count_rows(fields):
        raise source.error("has an offset and a length that do not fit its rows. Export it again.")

    def ends() -> Iterator[End]:
        rows = Rows(finals)
        for i, stop in enumerate(stops):
            final = row_of(rows.take(1), 0)
            yield End(int(stop), terminated[i], truncated[i], final if has_final[i] else None)

    return cut(fields, ends())


def _flag(source: Source, name: str) -> Column:
    column = source.flag([name])
    assert column is not None
    return column


def _no_endings(source: Source) -> ValueError:
    return source.error(
        "does not say where episodes end, so time limits and resets cannot be seen. Name the flag "
        f"of a step that reached a terminal state with {option('terminated')}, that of a step "
        f"that was cut off with {option('truncated')}, or both. If it is one episode, pass "
        f"{option('ending', 'truncated')} or {option('ending', 'terminated')}. If it is one whose "
        f"actions lead into their rows, pass {option('format', 'dreamer')}."
    )


def transitions(
    source: Source, fields: Fields, bounds: RowSet | None = None, *, goes_on: bool = False
) -> Iterator[Segment]:
    """Cuts rows of s_t, a_t and its reward. `bounds` and `goes_on` are for `_endings.find`."""
    obs, at_every_row = fields["obs"], not source.options.get("final_obs")
    after = source.states_after(obs)
    total = source.count_rows(fields | {"obs": None})
    if not (one_more := after is None and _has_one_more(obs, total)):
        source.count_rows(fields, after)
    if not total:
        return iter(())
    if one_more:
        source = _endings.with_episode_flags(source, total)
    last, lanes = total - 1, source.lane_steps or total
    breaks = frozenset(jumps(obs, after) if after is not None else ())
    cuts = frozenset(range(lanes - 1, total, lanes)) | (breaks if at_every_row else frozenset())
    found = _endings.find(source, total, bounds, cuts=cuts, goes_on=goes_on)
    flagged, unexplained = found.rows, found.unexplained
    if one_more and flagged - {last}:  # It is not known which episode has the extra state.
        source.count_rows(fields)

    if not (
        flagged or len(found.kinds) > 1 or (found.kinds and at_every_row and after is not None)
    ):
        if not (one_more or source.ending):
            raise _no_endings(source)
        unexplained = cuts if source.lane_steps is None else frozenset()
    if "terminated" not in found.kinds:
        _endings.check_last_rewards(source, fields["reward"], unexplained)

    rows = sorted(flagged | cuts)
    finals = final_states(obs, obs, [total])
    known = {last} if one_more else set()
    if after is not None:
        known = set(rows if at_every_row else flagged) - _resets(found, breaks, last, goes_on)
        finals = final_states(after, obs, sorted(known))
    ends = (
        End(
            row + 1,
            row in found.terminated,
            row in found.truncated or not (row in flagged or row in unexplained),
            next(finals) if row in known else None,
        )
        for row in rows
    )
    return cut(fields, ends, source.ending)


def is_one_episode(source: Source, flags: Sequence[str]) -> bool:
    """Whether the observations have one row more than the actions, and than these flags."""
    obs, action = source.names("obs"), source.names("action")
    if not (obs and action):
        return False
    steps = {x.shape[0] for x in jax.tree.leaves(source.tree([*action, *flags]))}
    return len(steps) == 1 and _has_one_more(source.tree(obs), steps.pop())


def _has_one_more(obs: PyTree, steps: int) -> bool:
    return all(column.shape[0] == steps + 1 for column in jax.tree.leaves(obs))


def _resets(found: Endings, breaks: RowSet, last: int, goes_on: bool) -> RowSet:
    """Returns the last rows whose s_{t+1} is the next episode's first state, not a final one.

    That happens when `next_obs` was made by shifting `obs`, but also by chance. So it must hold at
    two endings or more, and at most of the file's endings or most of one kind.
    """
    resets: RowSet = frozenset()
    for rows in [found.truncated] if goes_on else [found.rows, found.terminated, found.truncated]:
        same = rows - breaks - {last}
        if len(same) >= max(2, _MOSTLY * len(rows - {last})):
            resets |= same | ({last} if last in rows or last not in breaks else set())
    return resets
