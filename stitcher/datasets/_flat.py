"""The formats whose episodes lie end to end in the same arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import jax
import numpy as np

from stitcher._src.base.arrays import PyTree
from stitcher.datasets._columns import Column, Rows, whole
from stitcher.datasets._cutting import End, cut, episode, flagged_ends, marked, row_of
from stitcher.datasets._source import Fields, Source, option, with_discrete_action
from stitcher.segment import Segment

TERMINATED = ("terminals", "terminations", "terminated")
TRUNCATED = ("timeouts", "truncations", "truncated")
_DONE = ("dones", "done")


def d4rl(source: Source) -> Iterator[Segment]:
    """A row has s_t, a_t, its reward, and whether the episode ended at s_{t+1}."""
    fields = with_discrete_action(source.fields())
    terminated = source.names("terminated", *TERMINATED)
    truncated = source.names("truncated", *TRUNCATED)
    done = source.names("done", *_DONE)
    named = {"terminated", "truncated"} & source.options.keys()
    if named or not done or bool(terminated) == bool(truncated):
        return _transitions(source, fields, terminated, truncated)
    # Beside one of the two flags, `done` marks the endings of the other kind too.
    segments = _transitions(source, fields, terminated or done, truncated or done)
    if terminated:
        return (_without(x, "truncated", where="terminated") for x in segments)
    return (_without(x, "terminated", where="truncated") for x in segments)


def vault(source: Source) -> Iterator[Segment]:
    """Rows as in D4RL, in several lanes, with no usual names for the flags."""
    names = source.names("terminated"), source.names("truncated")
    return _transitions(source, source.fields(), *names)


def ogbench(source: Source) -> Iterator[Segment]:
    """`terminals` marks a row with the final state, whose action led nowhere."""
    fields = with_discrete_action(source.fields())
    if "next_observations" in source:  # OGBench's loader has taken those rows out.
        yield from _transitions(source, fields, [], ["terminals"])
        return
    compact = "valids" in source  # Its loader has marked the row before each of them too.
    flag = _flag(source, "valids" if compact else "terminals")
    total = source.count_rows(fields, flag)
    rows, start = Rows(fields), 0
    for row in chain(marked(flag, not compact), [total - 1]):
        if row >= start:
            steps, final = rows.take(row - start), row_of(rows.take(1)["obs"], 0)
            if row > start:
                yield episode(steps, row - start, End(row, final_obs=final))
            start = row + 1


def stable_baselines(source: Source) -> Iterator[Segment]:
    """`episode_starts` marks first rows."""
    fields, starts = with_discrete_action(source.fields()), _flag(source, "episode_starts")
    total = source.count_rows(fields, starts)
    return cut(fields, map(End, chain(marked(starts), [total])))


def diffusion_policy(source: Source) -> Iterator[Segment]:
    """`meta/episode_ends` has the row after each episode's last, and `data` the arrays."""
    stops = whole(_flag(source, "meta/episode_ends"))
    columns = {
        keys[1:]: replace(column, name=column.name.removeprefix("data/"))
        for keys, column in source.columns.items()
        if keys[0] == "data" and keys[1:]
    }
    data = replace(source, columns=columns)
    obs = data.others([*data.names("action"), *data.names("reward")])
    fields = with_discrete_action(data.fields(obs=obs))
    total = data.count_rows(fields)
    if (stops % 1 != 0).any() or (np.diff([0, *stops.tolist(), total]) < 0).any():
        raise source.error(
            f"has {total} rows, so meta/episode_ends must be whole numbers that rise from 0 to at "
            f"most that, not {np.array2string(stops, threshold=8)}."
        )
    return cut(fields, map(End, chain(map(int, stops), [total])))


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


def _without(segment: Segment, flag: str, where: str) -> Segment:
    return replace(segment, **{flag: getattr(segment, flag) & ~getattr(segment, where)})


def _flag(source: Source, name: str) -> Column:
    column = source.flag([name])
    assert column is not None
    return column


def _transitions(
    source: Source, fields: Fields, terminated: Sequence[str], truncated: Sequence[str]
) -> Iterator[Segment]:
    if not (terminated or truncated or {"terminated", "truncated"} & source.options.keys()):
        raise source.error(
            "does not say where episodes end. Name the flag of a step that reached a terminal "
            f"state with {option('terminated')}, that of a step that was cut off with "
            f"{option('truncated')}, or both."
        )
    flags = source.flag(terminated), source.flag(truncated)
    at_every_row = not source.options.get("final_obs")
    after = _states_after(source, fields["obs"], "next_obs" if at_every_row else "final_obs")
    source.count_rows(fields, flags, after)
    ends = flagged_ends(
        fields["obs"], flags, after, at_every_row=at_every_row, lane_steps=source.lane_steps
    )
    return cut(fields, ends)


def _states_after(source: Source, obs: PyTree, key: str) -> PyTree:
    """The columns of s_{t+1}, or `None`."""
    if source.options.get("next_obs") and source.options.get("final_obs"):
        raise ValueError(f"Give {option('next_obs')} or {option('final_obs')}, not both.")
    obs_names = source.names("obs")
    usual = [f"next_{name}" for name in obs_names]
    names = source.options.get(key, usual if all(name in source for name in usual) else [])
    if not names:
        return None
    after = source.tree(names, obs_names if len(names) == len(obs_names) else None)
    if _outline(after) != _outline(obs):
        raise source.error(
            f"has other keys, shapes or kinds of number in {' and '.join(names)} than in "
            f"{' and '.join(obs_names)}. Name one for each observation with {option(key)}."
        )
    return after


def _outline(columns: PyTree) -> PyTree:
    return jax.tree.map(lambda x: f"{x.dtype.kind}{x.shape[1:]}", columns)
