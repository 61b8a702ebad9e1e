"""Reads episodes from the files of other tools, one episode at a time."""

import os
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from stitcher._src.base.segment import Segment
from stitcher.datasets import _formats, _minari
from stitcher.datasets._source import Names, Source, checked_options
from stitcher_storage import local_path

__all__ = ["FORMATS", "read"]

FORMATS = tuple(_formats.READERS)
"""The values that `format` takes."""


def read(
    source: str | os.PathLike[str],
    format: str | None = None,
    *,
    obs: Names | None = None,
    action: Names | None = None,
    reward: Names | None = None,
    goal: Names | None = None,
    extras: Names | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    ending: Literal["terminated", "truncated"] | None = None,
    next_obs: Names | None = None,
    final_obs: Names | None = None,
) -> Generator[Segment, None, None]:
    """Yields each episode of a data set, in the form that `EpisodeBuffer.add_episode` accepts.

    An episode is a `Segment` of NumPy arrays `[L, ...]`, with no lane axis. Only its last row has
    `terminated` or `truncated` set. Its `final_obs` is one observation, or `None` if the file does
    not hold it.

    The options name arrays in the file, and override the format's usual names. One name gives that
    array, or a dict for a group such as `"infos"`. Several names give a dict, and `[]` gives
    nothing. A list of one name is the same as the name.

    Args:
        source: A local file or folder, or the id of a local Minari dataset.
        format: One of `FORMATS`, in upper or lower case. By default, it is detected.
        obs: The observations, s_t.
        action: The actions.
        reward: The rewards. They are zeros with `[]`, or if no array looks like a reward.
        goal: The goal that the agent was given at each row.
        extras: Other arrays to keep, with a row for each step.
        terminated: The flag of a step that reached a terminal state. A mask or a discount marks
            those steps with 0.
        truncated: The flag of a step after which the episode was cut off. If both flags are named,
            no other array is treated as a flag. `""` means that there is none.
        ending: Why episodes end, where the file does not say: "terminated" or "truncated".
        next_obs: s_{t+1} at every row, with a name for each of `obs`.
        final_obs: Like `next_obs`, but read only at rows with a flag.

    Raises:
        FileNotFoundError: Nothing is at `source`.
        ImportError: The format needs a package that is not installed.
        ValueError: The source is damaged, ambiguous or in an unknown format, or an option does not
            fit it. This call reads the flags and the first episode. A fault in a later episode is
            raised during iteration.
    """
    options = checked_options(
        obs=obs,
        action=action,
        reward=reward,
        goal=goal,
        extras=extras,
        terminated=terminated,
        truncated=truncated,
        next_obs=next_obs,
        final_obs=final_obs,
    )
    format = None if format is None else _formats.named(format)
    if ending not in (None, "terminated", "truncated"):
        raise ValueError(f'ending must be "terminated" or "truncated", not {ending!r}.')
    episodes = _read_ahead(_formats.episodes(Source(_find(source), {}, options, ending), format))
    next(episodes)
    return episodes


def _find(source: str | os.PathLike[str]) -> Path:
    if "://" in str(source):
        raise ValueError(f"{source} is a URL. Download it, and give the local path.")
    if not str(source):
        raise ValueError("source is empty. Give the path of a file or a folder.")
    path = local_path(source)
    if not path.exists() and not (path := _minari.installed(path)).exists():
        raise FileNotFoundError(
            f"There is no file or folder {source}, and no local Minari dataset of that id. "
            "Nothing is downloaded."
        )
    return path.absolute()  # The caller may change folder between two episodes.


def _read_ahead(episodes: Generator[Segment, None, None]) -> Generator[Any, None, None]:
    """Yields `None` once the first episode has been read, and then every episode."""
    with closing(episodes):
        first = list(islice(episodes, 1))
        yield None
        if first:
            yield first.pop()
        yield from episodes
