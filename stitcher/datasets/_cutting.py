"""Finds where episodes end, and makes a segment of each."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from stitcher._src.base.arrays import HostArray, Mask, PyTree
from stitcher.datasets._columns import Column, Rows, block_rows
from stitcher.datasets._source import Fields
from stitcher.segment import Segment

_SCAN_ROWS = 2**16


class End(NamedTuple):
    """How an episode ends. `stop` is the row after its last."""

    stop: int
    terminated: bool = False
    truncated: bool = False
    final_obs: PyTree = None


def episode(rows: Fields, length: int, end: End) -> Segment:
    """An episode with no flag is truncated, and one with no reward gets zeros."""
    terminated, truncated = np.zeros(length, bool), np.zeros(length, bool)
    terminated[-1], truncated[-1] = end.terminated, end.truncated or not end.terminated
    if rows["reward"] is None:
        rows = rows | {"reward": np.zeros(length, np.float32)}
    return Segment(**rows, terminated=terminated, truncated=truncated, final_obs=end.final_obs)


def cut(fields: Fields, ends: Iterable[End]) -> Iterator[Segment]:
    """The episodes of columns in which they lie end to end."""
    rows, start = Rows(fields), 0
    for end in ends:
        if length := end.stop - start:
            yield episode(rows.take(length), length, end)
        start = end.stop


def cut_trajectory(rows: Fields, terminated: Mask, truncated: Mask) -> Iterator[Segment]:
    """The episodes of L steps with L + 1 observations: one, and another after each early flag."""
    start, last = 0, len(terminated) - 1
    for row in np.flatnonzero(terminated | truncated | (np.arange(last + 1) == last)):
        stop = int(row) + 1
        end = End(stop, terminated[row], truncated[row], row_of(rows["obs"], stop))
        yield episode(rows_of(rows, slice(start, stop)), stop - start, end)
        start = stop


def rows_of(tree: PyTree, rows: slice) -> PyTree:
    return jax.tree.map(lambda x: x[rows], tree)


def row_of(tree: PyTree, row: int) -> PyTree:
    return jax.tree.map(lambda x: np.array(x[row]), tree)


def as_flags(values: HostArray, column: Column) -> Mask:
    flags: Mask = values.reshape(len(values), -1 if len(values) else 1) != 0
    if len(odd := values[(values != 0) & (values != 1)]):
        raise ValueError(
            f"{column.name} in {column.path} has the value {odd[0]}, but a flag is 0 or 1. Mend "
            "it, or name another array."
        )
    if (flags != flags[:, :1]).any():
        raise ValueError(
            f"{column.name} in {column.path} has several values for each step, which differ. Name "
            "an array that says when the whole episode ends."
        )
    return flags[:, 0]


def marked(column: Column, value: bool = True) -> Iterator[int]:
    """The rows at which a flag has this value."""
    rows, total = Rows(column), column.shape[0]
    for start in range(0, total, _SCAN_ROWS):
        flags = as_flags(rows.take(min(_SCAN_ROWS, total - start)), column)
        yield from (start + np.flatnonzero(flags == value)).tolist()


def flagged_ends(
    obs: PyTree,
    flags: tuple[Column | None, Column | None],
    after: PyTree,
    *,
    at_every_row: bool,
    lane_steps: int | None = None,
) -> Iterator[End]:
    """The ends of rows that hold s_t, a_t, and whether the episode ended at s_{t+1}.

    Args:
        flags: `terminated` and `truncated`.
        after: The columns of s_{t+1}, or `None`.
        at_every_row: Whether `after` holds at rows with no flag too. An episode then also ends
            where the next row does not go on from it.
        lane_steps: An episode also ends after each so many rows.
    """
    total = jax.tree.leaves(obs)[0].shape[0]
    size = min(_SCAN_ROWS, block_rows(sum(x.row_bytes for x in jax.tree.leaves((flags, after)))))
    rows, ahead = Rows((flags, after)), Rows(obs if at_every_row and after is not None else None)
    ahead.take(min(1, total))
    for start in range(0, total, size):
        count = min(size, total - start)
        values, states = rows.take(count)
        terminated, truncated = (
            np.zeros(count, bool) if column is None else as_flags(x, column)
            for x, column in zip(values, flags, strict=True)
        )
        flagged = terminated | truncated
        last = flagged | (np.arange(start + 1, start + count + 1) % (lane_steps or total) == 0)
        if (following := ahead.take(min(count, total - start - 1))) is not None:
            for differs in jax.tree.leaves(jax.tree.map(_differs, states, following)):
                last[: len(differs)] |= differs
        for row in np.flatnonzero(last).tolist():
            final = None
            if states is not None and (at_every_row or flagged[row]):
                final = jax.tree.map(_like, row_of(states, row), obs)
            yield End(start + row + 1, terminated[row], truncated[row], final)


def _like(value: HostArray, column: Column) -> HostArray:
    return value.astype(column.dtype.newbyteorder("="), copy=False)


def _differs(after: HostArray, following: HostArray) -> Mask:
    """For each row of `following`. Floats are compared at the lesser precision, and NaN is NaN."""
    a, b = after[: len(following)], following
    if a.dtype.kind == b.dtype.kind == "f":
        dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    differs: Mask = ((a != b) & ((a == a) | (b == b))).any(axis=tuple(range(1, a.ndim)))
    return differs
