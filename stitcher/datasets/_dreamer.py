"""Dreamer's episodes: a `.npz` file of L + 1 rows, whose action and reward lead into their row."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stitcher._src.base.arrays import Mask
from stitcher.datasets._columns import whole
from stitcher.datasets._cutting import as_flags, cut_trajectory, rows_of
from stitcher.datasets._source import Source, option, with_discrete_action
from stitcher.segment import Segment

MARKS = ("is_first", "is_last", "is_terminal", "discount")
_NOT_OBSERVED = (*MARKS, "done", "reset", "logprob")


def files_in(folder: Path) -> list[Path]:
    """In the order of their names, with 9 before 10."""

    def order(file: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(40), file.name)

    files = (x for x in folder.iterdir() if x.suffix.lower() == ".npz" and x.name[0] != ".")
    return sorted((file for file in files if not file.is_dir()), key=order)


def dreamer(source: Source) -> Iterator[Segment]:
    obs = source.others([*_NOT_OBSERVED, *source.names("action"), *source.names("reward")])
    obs = [name for name in obs if not re.match(r"log(_|$)", name)]
    fields = with_discrete_action(source.fields(obs=obs))
    total = source.count_rows(fields)

    def flags(name: str) -> Mask:
        if (column := source.flag([name] * (name in source))) is None:
            return np.zeros(total, bool)
        source.count_rows(fields, column)
        values = whole(column)
        return as_flags(values == 0 if name == "discount" else values, column)

    if "stepid" in source or flags("is_first")[1:].any() or flags("is_last")[:-1].any():
        raise source.error(
            "is not one episode, but a stretch of a stream, like a chunk of DreamerV3's replay. "
            "There an action leads out of its row, and episodes go on in other files. Save a file "
            "for each episode, with each action and reward in the row that it led to."
        )
    names = source.names("terminated", "is_terminal", "discount")
    if source.flag(names) is None and "done" in source and "terminated" not in source.options:
        raise source.error(
            "has `done`, which may be a terminal state or a time limit. For the first, pass "
            f"{option('terminated', 'done')}. For the second, pass an empty name."
        )
    terminated = flags(names[0])[1:] if names else np.zeros(max(0, total - 1), bool)
    rows = whole(fields)
    rows |= {key: rows_of(rows[key], slice(1, None)) for key in ("action", "reward", "extras")}
    return cut_trajectory(rows, terminated, np.zeros_like(terminated))
