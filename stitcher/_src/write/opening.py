"""Starts a `Stitcher`: new in RAM, new on disk, or from a store that exists. And saves one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stitcher._src.base.random_stream import Purpose, RandomStream
from stitcher._src.index.checkpoint import roll_back
from stitcher._src.index.loading import with_episodes
from stitcher._src.index.record import Record, attributes
from stitcher._src.packing.parts import check_built_in
from stitcher._src.relabel.relabeler import has_own_goals
from stitcher._src.write.settings import Settings
from stitcher._src.write.stitching import Stitcher
from stitcher_storage import Commit, Folder, Location, Store, locate, open_arrays


def start(
    settings: Settings,
    path: Location | None,
    source: Location | None,
    resume: bool | Mapping[str, Any],
    seed: int,
) -> Stitcher:
    """Gives a stitcher that holds the folder's lock. If this raises, nothing has been written."""
    if not isinstance(resume, bool | Mapping):
        raise ValueError(
            f"resume must be True, False or a token from checkpoint(), not {resume!r}."
        )
    if source is not None:
        return load(settings, source, resume, seed)
    if path is None:
        if resume is not False:
            raise ValueError("resume needs the path of a store. A buffer in RAM starts empty.")
        return Stitcher(Store(), settings, RandomStream(seed, Purpose.BATCHES), None)
    folder, commit = _claim(path, settings)
    try:
        if isinstance(resume, Mapping):
            commit, seed = roll_back(commit, resume, folder)
        elif not resume:
            _refuse_existing(commit, folder, "Pass resume=True to continue it, or choose")
        stitcher = _continue(folder, commit or Commit(), settings, seed)
        if resume is True:
            stitcher.truncate()
        elif resume:
            stitcher.token = resume
        stitcher.enforce_limits()
    except BaseException:
        folder.release()
        raise
    return stitcher


def save(stitcher: Stitcher, path: Location) -> None:
    """Writes a store in RAM to a new folder."""
    folder, commit = _claim(path, stitcher.settings)
    try:
        _refuse_existing(commit, folder, "Delete it first, or choose")
        stitcher.commit()
        stitcher.store.save(folder)
    finally:
        folder.release()


def load(
    settings: Settings, path: Location, resume: bool | Mapping[str, Any], seed: int
) -> Stitcher:
    """Gives a stitcher in RAM that goes on from a store, which is only read."""
    folder = locate(path)
    commit = Record.current(folder).commit
    if isinstance(resume, Mapping):
        commit, seed = roll_back(commit, resume, folder)
    record, store = Record(commit, folder), Store()
    random = RandomStream(seed, Purpose.BATCHES, record.draws())
    if not _has_steps(commit):
        return Stitcher(store, settings, random, None)
    schema = record.schema()
    settings.check_continues(record.settings())
    store.arrays = {name: array.in_ram() for name, array in open_arrays(folder, commit).items()}
    own_goals = has_own_goals(schema, settings.relabel)
    snapshot = with_episodes(record.snapshot(schema, store.arrays, has_own_goals=own_goals))
    stitcher = Stitcher(store, settings, random, replace(snapshot, writer=store.writer))
    if isinstance(resume, Mapping):
        stitcher.token = resume
    else:
        stitcher.truncate()
    stitcher.enforce_limits()
    return stitcher


def _claim(path: Location, settings: Settings) -> tuple[Folder, Commit | None]:
    for packing in settings.packings.values():
        check_built_in(packing)
    folder = locate(path)
    return folder, folder.claim()


def _has_steps(commit: Commit | None) -> bool:
    """A store that never got a step holds nothing to lose, and counts as an empty folder."""
    return commit is not None and any(extent.stop for extent in commit.arrays.values())


def _refuse_existing(commit: Commit | None, folder: Folder, advice: str) -> None:
    if _has_steps(commit):
        raise FileExistsError(f"{folder.path} already holds a store. {advice} another path.")


def _continue(folder: Folder, commit: Commit, settings: Settings, seed: int) -> Stitcher:
    record = Record(commit, folder)
    random = RandomStream(seed, Purpose.BATCHES, record.draws())
    if not _has_steps(commit):
        unused = [f"{name}/{key}" for name in commit.arrays for key in folder.names(name)]
        empty = replace(commit, arrays={}, attributes=attributes(settings.to_json(), random, None))
        store = Store.on_disk(folder, empty)
        folder.delete(unused)
        return Stitcher(store, settings, random, None)

    schema = record.schema()
    settings.check_continues(record.settings())
    if settings.relabel:
        settings.relabel.check_schema(schema)
    settings.check_lanes(schema.lanes)
    arrays, own_goals = open_arrays(folder, commit), has_own_goals(schema, settings.relabel)
    snapshot = with_episodes(record.snapshot(schema, arrays, has_own_goals=own_goals))
    store = Store.on_disk(folder, commit)
    snapshot = replace(snapshot, arrays=store.arrays, writer=store.writer)
    return Stitcher(store, settings, random, snapshot)
