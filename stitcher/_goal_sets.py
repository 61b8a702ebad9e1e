"""Draws the goals of a `GoalSet`. It reads the masks of an episode, and nothing else."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitcher._cutting import Floats, Ints, Mask
from stitcher._dice import REMAPS, Dice
from stitcher._schema import Leaf, Schema
from stitcher._states import locate, read
from stitcher._table import Spans, expand, slices
from stitcher._view import View
from stitcher.goal_set import GoalSet

NO_GOAL = -1
MAX_GOALS = 2**16
_CELLS = 2**23  # The states times goals that are looked at together, unless one episode has more.
_WEIGHT = 2**32  # Whole weights add up exactly, however episodes are grouped.


def check_goal_set(schema: Schema, relabel: GoalSet) -> None:
    """Raises a `ValueError` unless the schema has a mask, and an id that can name all its goals."""
    obs = schema.fields["obs"]
    masks = obs.part(relabel.achieved)
    mask = masks.build(masks.leaves)
    if not isinstance(mask, Leaf) or len(mask.shape) != 1 or mask.shape[0] > MAX_GOALS:
        raise ValueError(
            f"GoalSet needs obs[{relabel.achieved!r}] to be one array [T, B, G], a mask over at "
            f"most {MAX_GOALS:,} goals. Its rows have the shape "
            f"{masks.build([leaf.shape for leaf in masks.leaves])}."
        )
    ids = schema.fields["goal"] if relabel.desired is None else obs.part(relabel.desired)
    own = ids.build(ids.leaves)
    if not isinstance(own, Leaf) or own.shape or own.host[1].kind not in "iu":
        found = ids.build([f"{leaf.dtype}{list(leaf.shape)}" for leaf in ids.leaves])
        raise ValueError(
            "GoalSet needs each row's own goal as one integer id [T, B], in Segment.goal or at "
            f"the key `desired` of obs. Its rows are {found}."
        )
    if np.iinfo(own.host[1]).max < mask.shape[0] - 1:
        raise ValueError(
            f"{own.label} is {own.dtype}, which cannot name {mask.shape[0]} goals. Use int32."
        )


class _Runs:
    """The masks of some episodes, as runs of states in which no goal changes.

    Attributes:
        ahead: `[run, G]`: the goals that are false in a run, and true later in its episode.
        reached: `[episode, G]`: the goals that turn true in an episode.
    """

    def __init__(self, view: View, leaf: Leaf, spans: Spans, first: Ints) -> None:
        episode, time = expand(first, spans.last_state + 1)
        stored = read(view, leaf, locate(view, spans.take(episode), time, np.ones_like(time, bool)))
        begins = np.diff(episode, prepend=-1) != 0
        self._shift = np.flatnonzero(begins) - first
        changes = begins.copy()
        changes[1:] |= (stored[1:] != stored[:-1]).any(axis=1)
        self._run_of, self._heads = np.cumsum(changes) - 1, np.flatnonzero(changes)
        self._episode = episode[changes]
        self._true = leaf.to_numpy(stored[changes]).astype(bool)

        first_runs = np.flatnonzero(begins[changes])
        number = np.arange(1, len(self._heads) + 1, dtype=np.int32)[:, None]
        last_true = np.maximum.reduceat(self._true * number, first_runs)
        self.ahead: Mask = ~self._true & (last_true[self._episode] > number)
        self.reached: Mask = np.logical_or.reduceat(self.ahead, first_runs)

    def draw(
        self, relabel: GoalSet, counts: Ints, episode: Ints, time: Ints, uniform: Floats
    ) -> tuple[Ints, Ints]:
        """Goals for rows: the steps until each first holds, or 0 if it never does, and its id.

        Args:
            counts: `[episode, G]`, for the goals' rarity.
            uniform: `[row, k, 2]`.
        """
        state = (self._shift[episode] + time)[:, None]
        run = self._run_of[state]
        weights = np.ceil(_WEIGHT * np.maximum(counts, 1.0) ** -relabel.rarity).astype(np.int64)
        ids = _pick(self.ahead * weights[self._episode], run, uniform[..., 0])

        # Each goal's runs, in order. The first after the row's own is where it turns true.
        runs = len(self._heads)
        true_runs = np.append(np.flatnonzero(self._true.T), 0)
        later = true_runs[np.searchsorted(true_runs[:-1], ids * runs + run)] % runs
        offsets = np.where(ids == NO_GOAL, 0, self._heads[later] - state)
        if relabel.unreached:
            missed = _pick(~self._true & ~self.ahead, run, uniform[..., 0])
            swap = (uniform[..., 1] < relabel.unreached) & (ids != NO_GOAL) & (missed != NO_GOAL)
            offsets, ids = np.where(swap, 0, offsets), np.where(swap, missed, ids)
        return offsets, ids


def draw_set_remaps(
    view: View, relabel: GoalSet, spans: Spans, first_row: Ints, seed: int
) -> Iterator[tuple[NDArray[Any], Ints]]:
    """`k` goals for the rows `first_row:stop` of episodes that have just ended.

    Yields:
        `uint8[rows, k, 8]`: an offset and an id, each a little-endian `int32`. With them, the
        new `goal_counts`.
    """
    position = int(spans.remap_stop[0] - (spans.stop[0] - first_row[0]))
    dice, counts = Dice(seed, REMAPS, position * relabel.k * 2), _counts(view, relabel)
    held = first_row < spans.stop  # After a rollback, all rows of a running episode may be gone.
    spans, first_row = spans.take(held), first_row[held]
    for part, runs in _read_runs(view, relabel, spans, first_row):
        so_far = counts + np.cumsum(runs.reached, axis=0)
        episode, time = expand(first_row[part], spans.stop[part])
        uniform = dice.roll(len(time), relabel.k * 2).reshape(-1, relabel.k, 2)
        goals = np.stack(runs.draw(relabel, so_far, episode, time, uniform), axis=-1)
        counts = so_far[-1]
        yield goals.astype("<i4").view(np.uint8), counts


def draw_set_goals(
    view: View, relabel: GoalSet, episode: Spans, time: Ints, uniform: Floats
) -> tuple[Ints, Ints]:
    """An offset and an id for each of some rows that have no remaps, from `uniform[row, 2]`."""
    # In order of time, so that each episode is read once, from its earliest row on.
    order = np.argsort(time, kind="stable")
    keys = (episode.lane << 32 | episode.start)[order]
    _, earliest, which = np.unique(keys, return_index=True, return_inverse=True)
    spans, first = episode.take(order[earliest]), time[order[earliest]]
    goals = np.empty((2, len(time), 1), np.int64)
    for part, runs in _read_runs(view, relabel, spans, first):
        inside = (which >= part.start) & (which < part.stop)
        rows, counts = order[inside], np.broadcast_to(_counts(view, relabel), runs.reached.shape)
        local = which[inside] - part.start
        goals[:, rows] = runs.draw(relabel, counts, local, time[rows], uniform[rows, None])
    return goals[0, :, 0], goals[1, :, 0]


def count_goals(view: View, relabel: GoalSet, spans: Spans) -> Ints:
    """How many of these episodes reach each goal."""
    counts = np.zeros(_mask(view, relabel).shape, np.int64)
    for _, runs in _read_runs(view, relabel, spans, np.maximum(spans.start, view.table.floor)):
        counts += runs.reached.sum(axis=0)
    return counts


def _read_runs(
    view: View, relabel: GoalSet, spans: Spans, first: Ints
) -> Iterator[tuple[slice, _Runs]]:
    leaf = _mask(view, relabel)
    for part in slices((spans.stop + 1 - first) * max(leaf.shape[0], 8 * relabel.k), _CELLS):
        yield part, _Runs(view, leaf, spans.take(part), first[part])


def _mask(view: View, relabel: GoalSet) -> Leaf:
    return view.schema.fields["obs"].part(relabel.achieved).leaves[0]


def _counts(view: View, relabel: GoalSet) -> Ints:
    if view.goal_counts is None:
        return np.zeros(_mask(view, relabel).shape, np.int64)
    return view.goal_counts


def _pick(weights: NDArray[Any], run: Ints, uniform: Floats) -> Ints:
    """A column of `weights[run]` for each number, or `NO_GOAL` where all weights are 0."""
    totals = weights.sum(axis=1)
    targets = (np.cumsum(totals) - totals)[run] + (uniform * totals[run]).astype(np.int64)
    cells = np.searchsorted(np.cumsum(weights), targets, side="right")
    return np.where(totals[run] > 0, cells % weights.shape[1], NO_GOAL)
