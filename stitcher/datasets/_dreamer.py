"""Formats that store a reward with the state it led to: Dreamer's, and dm_env's time steps."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import jax
import numpy as np

from stitcher._src.base.segment import Segment
from stitcher.datasets import _chunks, _endings
from stitcher.datasets._columns import Column, Rows, in_blocks
from stitcher.datasets._cutting import cut_trajectories, marked
from stitcher.datasets._source import Source, option, with_discrete_action

_BOUNDS = ("is_first", "is_last")
MARKS = (*_BOUNDS, "is_terminal", "discount", "step_type")
_NOT_OBSERVED = (*MARKS, "reset", "logprob")
# What DreamerV3 saves for itself: the ids of rows, and the states of its world model.
_OF_REPLAY = ("stepid", "id", "consec", "enc", "dyn", "dec", "deter", "stoch")
_FIRST, _MID, _LAST = range(3)


def check_filler(source: Source) -> None:
    """Raises if row 0 is not a filler, since actions may then follow their row, as in RLDS."""
    action, reward = source.tree(source.names("action")), source.tree(source.reward_names())
    if action is None or (total := source.count_rows(action, reward)) < 2:
        return

    def has_value(tree: object, row: int) -> bool:
        rows = Rows(tree)
        rows.skip(row)
        return any(((x != 0) & (x == x)).any() for x in jax.tree.leaves(rows.take(1)))

    if has_value(reward, 0) or (has_value(action, 0) and not has_value(action, total - 1)):
        raise two_ways(source, "its first row has a reward or an action")


def two_ways(source: Source, reason: str) -> ValueError:
    return source.error(
        f"can be read two ways, since {reason}. If actions and rewards lead into their rows, and "
        f"the first are fillers, pass {option('format', 'dreamer')}. If a row has s_t, a_t, the "
        f"reward for it and whether the episode then ended, pass {option('format', 'd4rl')}."
    )


def check_one_episode(source: Source) -> None:
    """Raises for a stream whose action alignment is unknown. `step_type` or replay ids tell it."""
    marks = [x for name in _BOUNDS if (x := _flag(source, name))]
    several = marks and _bounds(source) - {0, source.count_rows(marks)}
    if _chunks.is_chunk(source) or (several and "step_type" not in source):
        raise source.error(
            "is not one episode, but a stream that can be read two ways. If an action leads out "
            f"of its row, as in DreamerV3's replay, pass {option('format', 'dreamerv3')}. If it "
            f"leads into its row, as the reward does, pass {option('format', 'dreamer')}."
        )


def dreamer(source: Source) -> Iterator[Segment]:
    return _time_steps(source, ("action", "reward", "extras"))


def replay(request: Source) -> Iterator[Segment]:
    """Reads DreamerV3's chunks, in which a row has s_t and a_t. `request` has no columns."""
    for source in _chunks.streams(request):
        marks = (row for name in _BOUNDS if (x := _flag(source, name)) for row in marked(x))
        if request.path.is_file() and request.ending is None and next(marks, None) is None:
            raise source.error(
                "is the middle of an episode that goes on in other chunks of DreamerV3's replay. "
                f"Give their folder, or pass {option('ending', 'truncated')} for this part alone."
            )
        yield from _time_steps(source, ("reward",), _OF_REPLAY)


def _time_steps(
    source: Source, lead_in: Sequence[str], unobserved: Sequence[str] = ()
) -> Iterator[Segment]:
    flags = [x.name for x in source.spare() if _endings.is_mark(x)]
    taken = [*source.names("action"), *source.reward_names()]
    obs = source.others([*_NOT_OBSERVED, *unobserved, *flags, *taken])
    obs = [name for name in obs if not re.match(r"log(_|$)", name)]
    fields = with_discrete_action(source.fields(obs=obs))
    total = source.count_rows(fields, [_flag(source, x) for x in ("step_type", *_BOUNDS)])
    cuts = _bounds(source) | {0, total}
    lasts = frozenset(row - 1 for row in cuts if row)
    found = _endings.find(source, total, lasts, fillers=frozenset(cuts))
    if "terminated" not in found.kinds:
        if "done" in source and source.ending is None:
            raise _endings.ask_why(source, "ends an episode at done")
        _endings.check_last_rewards(source, fields["reward"], found.unexplained)
    if inner := (found.truncated | found.unexplained) - lasts:
        raise source.error(
            f"is not one episode, since one ends at row {min(inner)}. Mark where each begins, with "
            "is_first or step_type, or save a file for each."
        )
    steps = (range(start + 1, stop) for start, stop in pairwise(sorted(cuts)))
    ends = (found.flags(x, source.ending) for x in steps)
    return cut_trajectories(fields, ends, source.ending, lead_in=lead_in)


def _flag(source: Source, name: str) -> Column | None:
    return source.flag([name] * (name in source))


def _bounds(source: Source) -> set[int]:
    """The first rows of episodes, and the rows after their last."""
    cuts: set[int] = set()
    for after, name in enumerate(_BOUNDS):
        if column := _flag(source, name):
            cuts.update(row + after for row in marked(column))
    types = _flag(source, "step_type")
    for start, block in in_blocks(types) if types else ():
        if not np.isin(block, (_FIRST, _MID, _LAST)).all():
            raise source.error("has a step_type other than dm_env's 0, 1 and 2. Mend it.")
        cuts.update((start + np.flatnonzero(block == _FIRST)).tolist())
        cuts.update((start + 1 + np.flatnonzero(block == _LAST)).tolist())
    return cuts
