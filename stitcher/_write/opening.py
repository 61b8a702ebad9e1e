"""Starts a buffer's state: new in RAM, new on disk, or from a store that exists."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stitcher import _record
from stitcher._dice import SAMPLES, Dice
from stitcher._schema import Schema
from stitcher._settings import Settings
from stitcher._write.admit import check_goals
from stitcher._write.stitching import Stitcher
from stitcher.packing import check_built_in
from stitcher_storage import Commit, Directory, Location, Store, locate, open_arrays


def start(
    settings: Settings,
    path: Location | None,
    resume: bool | Mapping[str, Any],
    seed: int,
) -> Stitcher:
    """Gives the state, with the folder locked. All that can be refused is, before any write."""
    if not isinstance(resume, bool | Mapping):
        raise ValueError(
            f"resume must be True, False or a token from checkpoint(), not {resume!r}."
        )
    if path is None:
        if resume is not False:
            raise ValueError("resume needs the path of a store. A buffer in RAM starts empty.")
        return Stitcher(Store(), settings, Dice(seed, SAMPLES), None)
    directory, commit = _claim(path, settings)
    try:
        if isinstance(resume, Mapping):
            commit = _record.roll_back(commit, resume, directory)
            seed = resume["state"]["seed"]
        elif not resume:
            refuse_existing(commit, directory, "Pass resume=True to continue it, or choose")
        stitcher = _continue(directory, commit or Commit(), settings, seed)
        if resume is True:
            stitcher.truncate()
        stitcher.enforce_limits()
    except BaseException:
        directory.release()
        raise
    return stitcher


def save(stitcher: Stitcher, path: Location) -> None:
    """Writes the state of a buffer in RAM to a new folder."""
    directory, commit = _claim(path, stitcher.settings)
    try:
        refuse_existing(commit, directory, "Delete it first, or choose")
        stitcher.commit()
        stitcher.store.save(directory)
    finally:
        directory.release()


def refuse_existing(commit: Commit | None, directory: Directory, advice: str) -> None:
    """A store that never got a step holds nothing to lose, and counts as an empty folder."""
    if commit and any(extent.stop for extent in commit.arrays.values()):
        raise FileExistsError(f"{directory.path} already holds a store. {advice} another path.")


def check_capacity(schema: Schema, settings: Settings) -> None:
    if settings.capacity < schema.lanes:
        raise ValueError(
            f"capacity={settings.capacity} is less than one step of {schema.lanes} lanes. It "
            "counts steps over all environments: make it the lanes times a few episode lengths."
        )


def _claim(path: Location, settings: Settings) -> tuple[Directory, Commit | None]:
    for packing in settings.packings.values():
        check_built_in(packing)
    directory = locate(path)
    return directory, directory.claim()


def _continue(directory: Directory, commit: Commit, settings: Settings, seed: int) -> Stitcher:
    draws = commit.attributes["state"]["draws"] if commit.attributes else 0
    dice = Dice(seed, SAMPLES, draws)
    if not any(extent.stop for extent in commit.arrays.values()):
        unused = [f"{name}/{key}" for name in commit.arrays for key in directory.names(name)]
        commit = replace(commit, arrays={}, attributes=_record.attributes(settings, dice, None))
        store = Store.on_disk(directory, commit)
        directory.delete(unused)
        return Stitcher(store, settings, dice, None)
    schema = _record.read_schema(commit, directory)
    settings.check_continues(commit.attributes["settings"])
    check_goals(schema, settings)
    check_capacity(schema, settings)
    arrays, dead_ends = open_arrays(directory, commit), _record.draws_dead_ends(schema, settings)
    view = _record.read_view(commit, directory, schema, arrays, dead_ends=dead_ends)
    view = _record.with_episodes(view)
    store = Store.on_disk(directory, commit)
    return Stitcher(store, settings, dice, replace(view, arrays=store.arrays, writer=store.writer))
