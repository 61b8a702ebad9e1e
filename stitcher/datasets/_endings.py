"""Works out where a file's episodes end and why, from every array that may mark endings."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from stitcher._src.base.arrays import HostArray, Mask, PyTree
from stitcher.datasets._columns import Column, block_rows, in_blocks, whole
from stitcher.datasets._cutting import marked
from stitcher.datasets._names import may_be_ending, meaning
from stitcher.datasets._source import Ending, Options, Source, option

RowSet = frozenset[int]
_NONE: RowSet = frozenset()
_REASONS = ("terminated", "truncated")
_FLAGS = (*_REASONS, "done", "not_done")
_STANDS_OUT = 2


class Endings(NamedTuple):
    """The last rows of episodes.

    Attributes:
        unexplained: The endings for which the file gives no reason.
        kinds: Which of "terminated" and "truncated" the file has an array for, or the user named.
    """

    terminated: RowSet
    truncated: RowSet
    unexplained: RowSet
    kinds: frozenset[str]

    @property
    def rows(self) -> RowSet:
        return self.terminated | self.truncated | self.unexplained

    def flags(self, rows: range, ending: Ending | None) -> tuple[Mask, Mask]:
        """`terminated` and `truncated` at these rows."""
        terminated, truncated, unexplained = (
            np.array([row in kind for row in rows], bool)
            for kind in (self.terminated, self.truncated, self.unexplained)
        )
        if ending == "terminated":
            return terminated | unexplained, truncated
        return terminated, truncated | unexplained


class _Mark(NamedTuple):
    name: str
    rows: RowSet


def find(
    source: Source,
    total: int,
    bounds: RowSet | None = None,
    *,
    cuts: RowSet = _NONE,
    fillers: RowSet = _NONE,
    goes_on: bool = False,
) -> Endings:
    """Finds the endings. Each array that may mark them is used, or must agree with those used.

    Args:
        total: The number of rows.
        bounds: The last rows of episodes, in a format that has its own way to mark them.
        cuts: Rows after which the caller cuts in any case.
        fillers: Rows whose flags mean nothing.
        goes_on: Whether the agent may go on after a mask of 0, as in OGBench.
    """
    marks: dict[str, list[_Mark]] = defaultdict(list)
    for kind, name, rows in _marks(source, total, goes_on) if total else ():
        marks[kind].append(_Mark(name, rows - fillers))
    kinds = {kind for kind in _REASONS if marks[kind] or kind in source.options}

    def refuse(*suspects: _Mark) -> ValueError:
        return source.error(
            f"has {' and '.join(x.name for x in suspects)}, which may mark endings, but not in "
            "agreement with the rest of the file. Name both flags, with "
            f"{option('terminated')} and {option('truncated')}. An empty name says there is none."
        )

    def merged(kind: str) -> RowSet:
        """Returns the union of a kind's marks. One must cover it all; for "terminated", each."""
        rows = _NONE.union(*(x.rows for x in marks[kind]))
        fits = [rows - x.rows <= {total - 1} for x in marks[kind]]
        differ = kind == "terminated" and len({x.rows for x in marks[kind]}) > 1
        if differ or (fits and not any(fits)):
            raise refuse(*marks[kind])
        return rows

    lasts = merged("last") | (bounds or _NONE)
    if not (kinds or lasts or marks["done"]):  # Alone, a mask may cover time limits too.
        marks["done"], marks["mask"] = marks["mask"], []
    terminated, truncated, done = map(merged, (*_REASONS, "done"))

    if marks["mask"] and "terminated" not in kinds:
        terminated = merged("mask")
        known = (done | merged("last")) - {total - 1}
        if not goes_on:
            # A mask of padding, or one that is 1 at endings, has runs of zeros.
            runs = terminated & {row + 1 for row in terminated} - truncated
            if (terminated if known else runs) - done - lasts - {total - 1}:
                raise refuse(*marks["mask"])
            if truncated <= terminated:
                terminated -= truncated
        kinds.add("terminated")
    elif "terminated" not in source.options:
        for mask in marks["mask"]:
            ended = terminated | truncated | done | lasts
            fits = terminated - truncated <= mask.rows <= ended
            opposite = total - len(mask.rows) == len(terminated) and not mask.rows & terminated
            if mask.rows and not (fits or opposite):
                raise refuse(mask)

    if "episode_terminals" in (x.name for x in marks["last"]):
        terminated -= {row - 1 for row in terminated} - lasts  # d3rlpy's own files flag two rows.
    for mark in marks["truncated"]:  # Gym's `done` includes time limits. These flags identify them.
        if "TimeLimit" in mark.name or any(meaning(x.name) == "done" for x in marks["terminated"]):
            terminated -= mark.rows

    if more := done - terminated - truncated:
        if len(kinds) == len(_REASONS) or not terminated <= done:
            raise refuse(*marks["terminated"], *marks["done"])
        if "terminated" in kinds:
            truncated |= more
        elif kinds:
            terminated |= more
        elif bounds is None and source.ending is None:
            raise ask_why(source, f"ends episodes at {marks['done'][0].name}")
    flagged = terminated | truncated | done
    stray = flagged - lasts - {total - 1}
    if stray and lasts - flagged and all({row - 1, row + 1} & lasts for row in stray):
        raise refuse(*(x for kind in (*_REASONS, "done") for x in marks[kind] if x.rows & stray))

    ended = flagged | lasts | cuts | {total - 1}
    for mark in marks["doubtful"]:
        if not (mark.rows <= ended or mark.rows - {0} <= {row + 1 for row in ended}):
            raise refuse(mark)
    unexplained = (done | lasts) - terminated - truncated
    if "terminated" in kinds:
        truncated, unexplained = truncated | unexplained, _NONE
    return Endings(terminated, truncated, unexplained, frozenset(kinds))


def flag_at(column: Column, rows: Sequence[int], total: int) -> Column:
    """Returns a replacement for `column`: a flag of `total` steps that is set at `rows`."""

    def blocks() -> Iterator[HostArray]:
        size = block_rows(16)
        return (np.isin(np.arange(x, min(x + size, total)), rows) for x in range(0, total, size))

    return replace(column, shape=(total,), dtype=np.dtype(bool), blocks=blocks)


def with_episode_flags(source: Source, steps: int) -> Source:
    """In a source of one episode, a flag with a single value is that of the last step."""
    columns = dict(source.columns)
    for keys, x in source.columns.items():
        is_flag = x.name == "success" or meaning(x.name) in (*_REASONS, "done")
        if is_flag and x.shape in ((), (1,)) and x.has_numbers:
            value = whole(replace(x, shape=(1,)))[0]
            if value in (0, 1):
                columns[keys] = flag_at(x, [steps - 1] * int(value), steps)
    return replace(source, columns=columns)


def with_implied_flag(source: Source, name: str) -> Source:
    """Treats `done`, or else the array `name`, as `terminated`, as the format's own learners do.

    Recorders may set it at a time limit too, so `ending="truncated"` makes it `truncated` instead.
    """
    spare = [x.name for x in source.spare() if x.shape]
    kinds = {meaning(x): x for x in sorted(spare, key=lambda x: "/" not in x) if x != name}
    if kinds.keys() & {"terminated", "mask"} or source.options.keys() & set(_REASONS):
        return source
    if "done" in kinds and "truncated" in kinds:
        return source
    flag = name if meaning(name) else kinds.get("done", name)
    named: Options = {source.ending or "terminated": [flag]} if flag in spare else {}
    return replace(source, options={**source.options, **named})


def ask_why(source: Source, finding: str) -> ValueError:
    name = next((x.name for x in source.spare() if meaning(x.name) == "done"), None)
    return source.error(
        f"{finding}, but does not say why they end. If each reaches a terminal state, pass "
        f"{option('ending', 'terminated')}. If each is cut off, as by a time limit, pass "
        f"{option('ending', 'truncated')}. If arrays say which, name them with "
        f"{option('terminated')} and {option('truncated')}"
        + (f", as in {option('terminated', name)}." if name else ".")
    )


def check_last_rewards(source: Source, reward: PyTree, rows: RowSet) -> None:
    """Raises an error that asks why episodes end at `rows`, if their rewards stand out.

    They stand out if their root mean square distance from the other rows' mean is over
    `_STANDS_OUT` times that of the other rows. Such rows may be terminal. Treated as truncated,
    they would be left out of batches, or bootstrapped from.
    """
    if source.ending is not None or not rows:
        return
    lasts = np.array(sorted(rows))
    for column in jax.tree.leaves(reward):
        sums, origin = np.zeros((2, 3, math.prod(column.shape[1:]))), None
        for start, block in in_blocks(column):
            values = np.nan_to_num(block.reshape(len(block), -1).real.astype(float), False, 0, 0, 0)
            if origin is None:  # Sums about a value of the data are exact for a constant reward.
                origin = values[0] * (len(lasts) < column.shape[0])
            is_last = np.isin(start + np.arange(len(block)), lasts)
            for total, part in zip(sums, (values[~is_last], values[is_last]), strict=True):
                total += [((part - origin) ** power).sum(0) for power in range(3)]
        (_, mean, square), (_, last_mean, last_square) = sums / np.maximum(sums[:, :1], 1)
        distance = last_square - 2 * mean * last_mean + mean**2
        if (distance > _STANDS_OUT**2 * (square - mean**2)).any():
            raise ask_why(source, "has episodes whose last rewards stand out")


def is_mark(column: Column) -> bool:
    """Whether an array is a flag of endings, and so not an observation."""
    return meaning(column.name) in (*_FLAGS, "mask") and math.prod(column.shape[1:]) == 1


def _marks(source: Source, total: int, goes_on: bool) -> Iterator[tuple[str, str, RowSet]]:
    """The kind, name and rows of each array that marks endings, or may."""
    named = [kind for kind in _REASONS if kind in source.options]
    for kind in named:
        if names := source.options[kind]:
            rows = _flag_rows(source, names, total)
            if re.fullmatch("masks?", names[0]) and 2 * len(rows) > total and not goes_on:
                rows = frozenset(range(total)) - rows  # This mask is 1 at endings.
            yield kind, names[0], rows
    if len(named) == len(_REASONS):
        return
    spare = [(meaning(x.name), x) for x in source.spare() if x.shape]
    has_both = set(_REASONS) <= {*named, *(kind for kind, _ in spare)}
    for means, column in spare:
        name, length, is_narrow = column.name, column.shape[0], math.prod(column.shape[1:]) == 1
        if means in (*named, "reward") or (means == "done" and has_both and not is_narrow):
            continue  # Beside both flags, a wide `done` is that of each agent.
        if means in _FLAGS and "/" not in name:
            yield _by_kind(means, name, _flag_rows(source, [name], total), total)
        elif not (column.has_numbers and is_narrow and (means or may_be_ending(name))):
            continue
        elif length == total and means in ("id", "clock"):
            rows = _restarts(column, counts=means == "clock")
            sure = means == "id" and 2 * len(rows) <= total  # Else the rows may be interleaved.
            yield "last" if sure else "doubtful", name, rows | {total - 1}
        elif length == total and (means == "mask" or _is_flag(column)):
            yield _by_kind(means, name, _flag_rows(source, [name], total), total)
        elif length == total and means in ("first", "last"):
            yield "doubtful", name, _restarts(column, counts=False)
        elif means in ("first", "last", "length") and (rows := _listed(column, means, total)):
            yield "last", name, rows
        elif means in (*_FLAGS, "first", "last") and abs(length - total) == 1 and _is_flag(column):
            _flag_rows(source, [name], total)  # Raises, since the extra row cannot be identified.


def _by_kind(kind: str | None, name: str, rows: RowSet, total: int) -> tuple[str, str, RowSet]:
    if kind == "first":
        return "last", name, frozenset(row - 1 for row in (*rows, total) if row)
    if kind in (*_FLAGS, "mask", "last"):
        return kind.removeprefix("not_"), name, rows
    return "doubtful", name, rows if 2 * len(rows) <= total else frozenset(range(total)) - rows


def _flag_rows(source: Source, names: Sequence[str], total: int) -> RowSet:
    """The rows at which a flag is 1, or a mask is 0."""
    column = source.flag(names)
    assert column is not None
    if column.shape[0] != total:
        raise source.error(
            f"has {total} steps, but {column.shape[0]} in {column.name}. Cut them to one length, "
            f"or name other flags with {option('terminated')} and {option('truncated')}."
        )
    return frozenset(marked(column, zeros=meaning(column.name) in ("mask", "not_done")))


def _is_flag(column: Column) -> bool:
    return all(((x == 0) | (x == 1)).all() for _, x in in_blocks(column))


def _restarts(column: Column, *, counts: bool) -> RowSet:
    """The rows after which a number changes or, if it `counts` steps, begins again."""
    rows: list[int] = []
    before: HostArray = np.empty(0, column.dtype)
    for start, block in in_blocks(column):
        values = np.append(before, block)
        a, b = values[:-1], values[1:]
        changes = b < a if counts else a != b
        if counts and (np.where(changes, b > 1, b != a + 1) & (a != b)).any():
            return _NONE  # It counts something else.
        rows += (start - len(before) + np.flatnonzero(changes)).tolist()
        before = values[-1:]
    return frozenset(rows)


def _listed(column: Column, kind: str, total: int) -> RowSet:
    """Returns the last rows from per-episode starts, ends or lengths, if they fit `total` rows."""
    if not 0 < column.shape[0] < total:
        return _NONE
    values = whole(column).ravel().astype(np.int64)
    if kind == "first":
        stops = np.append(values[values > 0], total)
    else:
        stops = values.cumsum() if kind == "length" else values + (values[-1] == total - 1)
    fits = stops[-1] == total and (np.diff(stops, prepend=0) > 0).all()
    return frozenset((stops - 1).tolist()) if fits else _NONE
