"""Makes a segment of each episode's rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from stitcher._src.base.arrays import HostArray, Mask, PyTree
from stitcher._src.base.segment import Segment
from stitcher.datasets._columns import Column, Rows, in_blocks
from stitcher.datasets._source import Ending, Fields


class End(NamedTuple):
    """How an episode ends. `stop` is the row after its last."""

    stop: int
    terminated: bool = False
    truncated: bool = False
    final_obs: PyTree = None


def episode(rows: Fields, length: int, end: End, ending: Ending | None) -> Segment:
    """Builds an episode. With no flag it ends by `ending`, or truncated. Rewards default to 0."""
    terminated, truncated = np.zeros(length, bool), np.zeros(length, bool)
    terminated[-1] = end.terminated or (ending == "terminated" and not end.truncated)
    truncated[-1] = end.truncated or not terminated[-1]
    if rows["reward"] is None:
        rows = rows | {"reward": np.zeros(length, np.float32)}
    return Segment(**rows, terminated=terminated, truncated=truncated, final_obs=end.final_obs)


def cut(fields: Fields, ends: Iterable[End], ending: Ending | None = None) -> Iterator[Segment]:
    """Yields the episodes of columns that hold them end to end."""
    rows, start = Rows(fields), 0
    for end in ends:
        if length := end.stop - start:
            yield episode(rows.take(length), length, end, ending)
        start = end.stop


def cut_trajectories(
    fields: Fields,
    flags: Iterable[tuple[Mask, Mask]],
    ending: Ending | None,
    steps: int | None = None,
    *,
    lead_in: Sequence[str] = (),
) -> Iterator[Segment]:
    """The episodes of columns that have a row for each state: L + 1 for a trajectory of L steps.

    Args:
        flags: `terminated` and `truncated` of each trajectory, `[L]`.
        steps: The sum of L. A column of this length has a row for each step, not for each state.
        lead_in: The fields whose row t belongs to the step into s_t, so that row 0 is a filler.
    """
    cursors = jax.tree.map(Rows, fields)

    def take(key: str, length: int) -> PyTree:
        def of(column: Column, rows: Rows) -> PyTree:
            more = column.shape[0] != steps
            return rows.take(length + more)[int(more and key in lead_in) :]

        return jax.tree.map(of, fields[key], cursors[key])

    for terminated, truncated in flags:
        rows = {key: take(key, len(terminated)) for key in fields}
        yield from cut_trajectory(rows, terminated, truncated, ending)


def cut_trajectory(
    rows: Fields, terminated: Mask, truncated: Mask, ending: Ending | None
) -> Iterator[Segment]:
    """Yields a trajectory of L steps as episodes, starting a new one after each early flag.

    If there are L + 1 observations, the first and last episodes get a final observation. The others
    get none, since a buffer refuses a run of episodes that each end where the next begins.
    """
    start, last = 0, len(terminated) - 1
    has_final = all(len(x) > len(terminated) for x in jax.tree.leaves(rows["obs"]))
    for row in np.flatnonzero(terminated | truncated | (np.arange(last + 1) == last)):
        stop = int(row) + 1
        final = row_of(rows["obs"], stop) if has_final and (not start or row == last) else None
        end = End(stop, terminated[row], truncated[row], final)
        yield episode(rows_of(rows, slice(start, stop)), stop - start, end, ending)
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


def marked(column: Column, *, zeros: bool = False) -> Iterator[int]:
    """The rows at which a flag is 1 or, with `zeros`, at which any number is 0."""
    for start, values in in_blocks(column):
        flags = as_flags(values == 0 if zeros else values, column)
        yield from (start + np.flatnonzero(flags)).tolist()


def jumps(obs: PyTree, after: PyTree) -> Iterator[int]:
    """The rows whose s_{t+1} is not the next row's observation. The first row follows the last."""
    ahead, total = Rows(obs), jax.tree.leaves(obs)[0].shape[0]
    first = ahead.take(min(1, total))
    for start, states in in_blocks(after):
        count = len(jax.tree.leaves(states)[0])
        following = ahead.take(min(count, total - start - 1))
        if start + count == total:
            following = jax.tree.map(lambda *x: np.concatenate(x), following, first)
        differs = jax.tree.leaves(jax.tree.map(_differs, states, following))
        yield from (start + np.flatnonzero(np.any(differs, axis=0))).tolist()


def final_states(after: PyTree, obs: PyTree, rows: Iterable[int]) -> Iterator[PyTree]:
    """Yields these ascending rows of `after`, with the dtypes of `obs`."""
    states, done = Rows(after), 0
    for row in rows:
        states.skip(row - done)
        yield jax.tree.map(_like, row_of(states.take(1), 0), obs)
        done = row + 1


def _like(value: HostArray, column: Column) -> HostArray:
    return value.astype(column.dtype.newbyteorder("="), copy=False)


def _differs(a: HostArray, b: HostArray) -> Mask:
    """Returns which rows differ. Floats are compared at the lower precision, and NaN equals NaN."""
    if a.dtype.kind == b.dtype.kind == "f":
        dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    differs: Mask = ((a != b) & ((a == a) | (b == b))).any(axis=tuple(range(1, a.ndim)))
    return differs
