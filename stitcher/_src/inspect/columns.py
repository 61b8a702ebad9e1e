"""Builds the table of episodes, with one array for each column."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from tqdm import tqdm

from stitcher._src.base.arrays import Floats, HostArray, Ints
from stitcher._src.index.episode_index import EpisodeIndex, EpisodeRanges
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect.episode import Episode, part_names
from stitcher._src.inspect.sweep import Sweep
from stitcher._src.relabel.relabeler import has_one_reward

Table: TypeAlias = dict[str, HostArray]
Columns: TypeAlias = Mapping[str, Callable[[Episode], Any]]

_BLOCK_REWARDS = 2**20  # The most that are read at once, unless one step has more lanes.
_BUILT_IN = re.compile(r"store|id|lane|start|length|evicted|terminated|truncated|return([.\[].*)?")
_ONE_VALUE = (bool, int, float, str, np.generic)


class Source(NamedTuple):
    """Distinct episodes of one snapshot, in the order of their ids.

    Attributes:
        store: In a collection, the name of the store's folder.
    """

    snapshot: Snapshot
    ids: Ints
    ranges: EpisodeRanges
    store: str | None = None


def check_columns(columns: object) -> Columns:
    example = '{"best": lambda episode: episode.reward.max()}'
    if not isinstance(columns, Mapping | None):
        raise TypeError(f"columns must be a dict of functions, such as {example}, not {columns!r}.")
    for name, function in (columns or {}).items():
        if not isinstance(name, str) or not callable(function):
            raise TypeError(
                f"columns has {name!r}: {function!r}. Give a name and a function of an episode, "
                f"as in {example}."
            )
        if _BUILT_IN.fullmatch(name):
            raise ValueError(
                f"{name!r} is kept for a built-in column of the table. Give yours another name, "
                f"such as {'my_' + name!r}."
            )
    return columns or {}


def make_table(
    sources: Sequence[Source], columns: Columns, optional: Sequence[str], *, progress: bool
) -> Table:
    """Returns the table of the sources' episodes, source by source, in new arrays.

    Args:
        optional: Columns to include even if no episode needs them: `store`, `running` or parts of
            the return.
    """
    counts = [len(source.ids) for source in sources]
    values = {name: np.empty(sum(counts), object) for name in columns}
    tables, first = [_plain(np.zeros(0, np.int64), EpisodeIndex().episodes, EpisodeIndex(), {})], 0
    tables[0] |= {name: np.zeros(0) for name in ("return", *optional) if name.startswith("return")}
    runs = [np.zeros(0, bool)]
    for source in sources:
        snapshot, ids, ranges, _ = source
        running = ids >= snapshot.episode_ids.stop
        is_all = len(ids) == snapshot.finished.count == len(snapshot.episode_ids)
        is_all &= not snapshot.strips  # Uneven lanes cannot be read all at once.
        own = {name: x[first : first + len(ids)] for name, x in values.items()}
        if is_all and has_one_reward(snapshot.schema) and not (columns or running.any()):
            returns = {"return": _all_returns(snapshot, progress=progress)}
        else:
            returns = _sweep(source, columns, own, progress)
        plain = _plain(ids, ranges, snapshot.finished, snapshot.lost_heads)
        for column in returns.values():
            column[running | (plain["evicted"] > 0)] = np.nan
        tables.append(plain | returns)
        runs.append(running)
        first += len(ids)
    table = {}
    if "store" in optional or any(source.store is not None for source in sources):
        table["store"] = np.array([source.store or "" for source in sources], str).repeat(counts)
    for name in dict.fromkeys(name for part in tables for name in part):
        # A part of the return that one store's rewards lack is NaN there.
        table[name] = np.concatenate(
            [x[name] if name in x else np.full(len(x["id"]), np.nan) for x in tables]
        )
    if "running" in optional or any(map(np.any, runs)):
        table["running"] = np.concatenate(runs)
    return table | {name: _to_column(name, x.tolist()) for name, x in values.items()}


def _plain(
    ids: Ints, episodes: EpisodeRanges, index: EpisodeIndex, lost: Mapping[int, int]
) -> Table:
    """The columns that need nothing decoded."""
    start = index.first_held(episodes)
    evicted, copied = start - episodes.start, np.flatnonzero(np.isin(ids, list(lost)))
    evicted[copied] += np.array([lost[id] for id in ids[copied].tolist()], np.int64)
    return {
        "id": ids,
        "lane": episodes.lane,
        "start": start,
        "length": episodes.stop - start,
        "evicted": evicted,
        "terminated": episodes.terminated != 0,
        "truncated": episodes.terminated == 0,
    }


def _sweep(source: Source, columns: Columns, values: Table, progress: bool) -> Table:
    """Computes the returns and, in the same pass, fills `values` from the user's `columns`."""
    sweep, schema, count = Sweep(*source[:3]), source.snapshot.schema, len(source.ids)
    names, rewards = part_names(schema), [sweep.blocks(leaf) for leaf in schema.reward.leaves]
    totals, parts, start = np.zeros(count), np.zeros((len(names), count)), 0
    with tqdm(None, "Reading episodes", count, delay=1, leave=False, disable=not progress) as bar:
        while start < count:
            stop = min(blocks.reach(start) for blocks in rewards)
            places = sweep.order[start:stop]
            with np.errstate(invalid="ignore", over="ignore"):
                sums = np.hstack([_sums(x.rows(start, stop), x.edges[start:stop]) for x in rewards])
                totals[places] = sums.sum(axis=1)
            parts[:, places] = sums.T[: len(names)]
            if columns:
                for position, place in enumerate(places.tolist(), start):
                    episode = sweep.episode(position, source.store)
                    for name, function in columns.items():
                        values[name][place] = _call(name, function, episode)
                    bar.update()
            else:
                bar.update(stop - start)
            start = stop
    return {"return": totals} | dict(zip(names, parts, strict=True))


def _sums(rewards: HostArray, starts: Ints) -> Floats:
    """Sums the concatenated rewards of several episodes into `[episodes, parts]`."""
    flat = rewards.real.astype(np.float64).reshape(len(rewards), math.prod(rewards.shape[1:]))
    return np.add.reduceat(flat, starts - starts[0])


def _call(name: str, function: Callable[[Episode], Any], episode: Episode) -> object:
    try:
        value = function(episode)
        if isinstance(value, _ONE_VALUE):
            return value
        array = np.asarray(value)
    except Exception as error:
        error.add_note(f"It came from columns[{name!r}], for episode {episode.id}.")
        raise
    if array.ndim or array.dtype == object:
        found = f"shape {array.shape}" if array.ndim else f"a {type(value).__name__}"
        raise ValueError(
            f"columns[{name!r}] gave {found} for episode {episode.id}; expected one number, bool "
            "or string. Reduce over the steps and any other axes, as with .any() or .max()."
        )
    return array[()]


def _to_column(name: str, values: list[object]) -> HostArray:
    """Converts values to an array. An empty one is boolean, so that it also works as a mask."""
    if len({issubclass(kind, str) for kind in set(map(type, values))}) > 1:
        raise ValueError(
            f"columns[{name!r}] gave strings for some episodes, and numbers for others. Give one "
            "kind: for a missing value, an empty string or NaN."
        )
    return np.array(values) if values else np.zeros(0, bool)


def _all_returns(snapshot: Snapshot, *, progress: bool) -> Floats:
    """Sums each episode's held rewards, reading all lanes at once. Rewards must be scalars.

    Each is summed alone: differences of a running total would spread one NaN over a whole lane.
    """
    (leaf,), episodes = snapshot.schema.reward.leaves, snapshot.finished.episodes
    array, totals = snapshot.arrays[leaf.steps_array], np.zeros(len(episodes.lane))
    if not len(totals):
        return totals
    step, stop = max(_BLOCK_REWARDS // snapshot.schema.lanes, 1), int(episodes.stop[-1])
    blocks = range(max(int(episodes.start.min()), snapshot.oldest_step), stop, step)
    for low in tqdm(blocks, "Summing rewards", delay=1, leave=False, disable=not progress):
        high = min(low + step, stop)
        rewards = array.read_range(low, high).view(leaf.host_dtype).real.astype(np.float64)
        ended = int(np.searchsorted(episodes.stop, low, side="right"))
        at = ended + np.flatnonzero(episodes.start[ended:] < high)
        edges = np.clip([episodes.start[at], episodes.stop[at]], low, high) - low
        edges += episodes.lane[at] * (high - low)  # Into the lanes, laid end to end.
        order = np.argsort(edges[0])
        with np.errstate(invalid="ignore", over="ignore"):
            sums = np.add.reduceat(np.append(rewards.T, 0), edges.T[order].ravel())
            totals[at[order]] += sums[::2]
    return totals
