"""Rows whose action and reward lead into them: Dreamer's episodes, and dm_env's time steps."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import jax
import numpy as np

from stitcher._src.base.segment import Segment
from stitcher.datasets import _endings
from stitcher.datasets._columns import Rows, in_blocks
from stitcher.datasets._cutting import cut_trajectory, rows_of
from stitcher.datasets._source import Source, option, with_discrete_action

MARKS = ("is_first", "is_last", "is_terminal", "discount", "step_type")
_NOT_OBSERVED = (*MARKS, "reset", "logprob")
_FIRST, _MID, _LAST = range(3)


def files_in(folder: Path) -> list[Path]:
    """In the order of their names, with 9 before 10."""

    def order(file: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(40), file.name)

    files = (x for x in folder.iterdir() if x.suffix.lower() == ".npz" and x.name[0] != ".")
    return sorted((file for file in files if not file.is_dir()), key=order)


def check_filler(source: Source) -> None:
    """Nothing leads into a first row. If something is there, it may lead out, as in RLDS."""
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


def dreamer(source: Source) -> Iterator[Segment]:
    flags = [x.name for x in source.spare() if _endings.is_mark(x)]
    obs = source.others([*_NOT_OBSERVED, *flags, *source.names("action"), *source.reward_names()])
    obs = [name for name in obs if not re.match(r"log(_|$)", name)]
    fields = with_discrete_action(source.fields(obs=obs))
    types = source.flag(["step_type"] * ("step_type" in source))
    total = source.count_rows(fields, types)
    cuts = {0, total}
    for start, block in in_blocks(types) if types else ():
        if not np.isin(block, (_FIRST, _MID, _LAST)).all():
            raise source.error("has a step_type other than dm_env's 0, 1 and 2. Mend it.")
        cuts.update((start + np.flatnonzero(block == _FIRST)).tolist())
        cuts.update((start + 1 + np.flatnonzero(block == _LAST)).tolist())
    lasts = frozenset(row - 1 for row in cuts if row)
    found = _endings.find(source, total, lasts, fillers=frozenset(cuts))
    if (found.truncated | found.unexplained) - lasts:
        raise source.error(
            "is not one episode, but a stretch of a stream, like a chunk of DreamerV3's replay. "
            "There an action leads out of its row, and episodes go on in other files. Save a file "
            "for each episode, with each action and reward in the row that it led to."
        )
    explained = "terminated" in found.kinds
    if not explained:
        if "done" in source and source.ending is None:
            raise _endings.ask_why(source, "ends an episode at done")
        _endings.check_last_rewards(source, fields["reward"], found.unexplained)
    columns = Rows(fields)
    for start, stop in pairwise(sorted(cuts)):
        rows = columns.take(stop - start)
        rows |= {key: rows_of(rows[key], slice(1, None)) for key in ("action", "reward", "extras")}
        steps = range(start + 1, stop)
        terminated = np.array([row in found.terminated for row in steps], bool)
        truncated = np.array([row in found.truncated for row in steps], bool)
        truncated[-1:] |= explained & ~terminated[-1:]
        yield from cut_trajectory(rows, terminated, truncated, source.ending)
