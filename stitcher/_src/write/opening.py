"""Creates a `Stitcher` for a new store, in RAM or on disk, or an existing one. Also saves one."""

import warnings
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

from stitcher._src.base.random_stream import Purpose, RandomStream
from stitcher._src.device.deriving import check_all_given, check_unchanged, with_functions
from stitcher._src.index.checkpoint import roll_back
from stitcher._src.index.loading import with_episodes, with_strips
from stitcher._src.index.names import ARRIVALS, REMAPS
from stitcher._src.index.record import Record, attributes, progress
from stitcher._src.index.schema import Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.packing.parts import Packing, check_built_in
from stitcher._src.relabel.relabeler import has_own_goals, takes_whole_states
from stitcher._src.write.settings import Settings
from stitcher._src.write.stitching import Stitcher
from stitcher_storage import Commit, Evicted, Folder, Location, Store, locate, open_arrays
from stitcher_storage.commit import Extent

Resume: TypeAlias = bool | Mapping[str, Any]
T = TypeVar("T")


def start(
    settings: Settings,
    path: Location | None,
    load: Location | None,
    resume: Resume,
    seed: int | None,
) -> Stitcher:
    """Returns a stitcher that holds the folder's lock. Nothing is deleted until it first writes."""
    if not isinstance(resume, bool | Mapping):
        raise ValueError(
            f"resume must be True, False or a token from checkpoint(), not {resume!r}."
        )
    if load is not None:
        if path is not None:
            raise ValueError(
                "load reads a store into RAM, and path keeps a buffer on disk, so give only one. "
                "To go on in a new folder, copy the store there, and pass that path and resume."
            )
        folder = locate(load)
        commit = _starting_point(folder, settings, resume or True, Record.current(folder).commit)
        try:
            return _go_on(folder, commit, settings, resume, seed, Store.in_ram)
        except Evicted as error:
            raise Evicted(
                f"A buffer is writing to {folder.path}, and deleted steps that were being loaded. "
                "Load a checkpoint that it keeps, with resume=token, or close it first."
            ) from error
    if path is None:
        if resume is not False:
            raise ValueError(
                "resume needs the path of a store, or load= to read one into RAM. Without either, "
                "a buffer starts empty."
            )
        return Stitcher(Store(), settings, RandomStream(seed, Purpose.BATCHES), None)
    folder = _destination(path, settings)
    try:
        commit = _take_over(folder, partial(_starting_point, folder, settings, resume))
        stitcher = _go_on(folder, commit, settings, resume, seed, Store.opened)
        if _loses_nothing(stitcher, commit, folder.newest_commit() or commit):
            stitcher.store.start_writing()  # This repairs and upgrades the store.
        return stitcher
    except BaseException:
        folder.release()
        raise


def save(stitcher: Stitcher, path: Location) -> None:
    """Writes a store in RAM to a new folder."""
    folder = _destination(path, stitcher.settings)
    try:
        _take_over(folder, partial(_refuse_existing, folder, "Delete it first, or choose"))
        stitcher.commit()
        stitcher.store.save(folder)
    finally:
        folder.release()


def _destination(path: Location, settings: Settings) -> Folder:
    for packing in settings.packings.values():
        if isinstance(packing, Packing):
            check_built_in(packing)
    return locate(path)


def _take_over(folder: Folder, check: Callable[[Commit | None], T]) -> T:
    """Takes over the folder as its writer if its commit passes `check`. Returns `check`'s result.

    Where file locks do not work, an earlier writer may still be running. The first check keeps a
    mistaken start from stopping it. The second covers what it committed before it was stopped.
    """
    check(folder.claim())
    folder.take_over()
    return check(folder.newest_commit())


def _starting_point(
    folder: Folder, settings: Settings, resume: Resume, commit: Commit | None
) -> Commit:
    """Returns the commit to resume from, or raises if a buffer with these settings cannot."""
    settings.keep_stored_checkpoints(len(commit.checkpoints) if commit else 0)
    newest = commit
    if isinstance(resume, Mapping):
        commit = roll_back(commit, resume, folder)
    elif not resume:
        _refuse_existing(folder, "Pass resume=True to continue it, or choose", commit)
    if commit and _has_steps(commit):
        record = Record(commit, folder)
        stored = record.schema()
        settings.keep_stored_packings(record.settings())
        settings.check_continues(
            record.settings(), any_goals=_takes_any_goals(stored, commit.arrays)
        )
        check_all_given(schema := _with_functions(stored, settings))
        if isinstance(resume, Mapping):
            _check_tails_are_kept(resume, commit, schema, folder)
        # Before the limits are checked, since a damaged record may claim any number of steps.
        snapshot = record.snapshot(schema, open_arrays(folder, commit))
        check_unchanged(with_strips(snapshot) if schema.derived else snapshot, stored)
        if settings.relabel:
            settings.relabel.check_schema(schema)
        settings.check_lanes(schema.lanes)
        held = commit.arrays[schema.leaves[0].steps_array]
        if isinstance(resume, Mapping) and newest and not snapshot.strips:
            _check_token_is_whole(resume, newest, held, folder, settings)
        kept_from, limit = (
            settings.oldest_kept(snapshot, snapshot.time),
            f"capacity={settings.capacity}",
        )
        _check_nothing_dropped(snapshot, kept_from, limit, folder, settings)
    return (commit or Commit()).keeping(settings.checkpoints_to_keep)


def _go_on(
    folder: Folder,
    commit: Commit,
    settings: Settings,
    resume: Resume,
    seed: int | None,
    make_store: Callable[[Folder, Commit], Store],
) -> Stitcher:
    record, token = Record(commit, folder), resume if isinstance(resume, Mapping) else None
    seed = token["state"]["seed"] if token and seed is None else seed
    random = RandomStream(seed, Purpose.BATCHES, record.draws())
    if not _has_steps(commit):
        state = progress(random, None, settings.max_bytes)
        empty = replace(commit, arrays={}, attributes=attributes(settings.to_json(), state, None))
        return Stitcher(make_store(folder, empty), settings, random, None, token)

    schema = _with_functions(record.schema(), settings)
    arrays = open_arrays(folder, commit)
    own_goals = has_own_goals(schema, settings.relabel)
    snapshot = with_episodes(with_strips(record.snapshot(schema, arrays, has_own_goals=own_goals)))
    if settings.relabel and _takes_any_goals(schema, arrays):
        same = record.settings()["strategy"] == settings.relabel.strategy_name
        if not same or snapshot.goal_counts is None:
            snapshot = replace(snapshot, goal_counts=settings.relabel.count_goals(snapshot))
    store = make_store(folder, commit)
    snapshot = replace(snapshot, arrays=store.arrays, writer=store.writer)
    stitcher = Stitcher(store, settings, random, snapshot, token)
    # The same `max_bytes` may count a few more bytes after reopening. Evict those only later.
    stitcher.evict(None if (settings.max_bytes or 0) >= record.max_bytes() else settings.max_bytes)
    assert stitcher.snapshot
    kept_from, limit = stitcher.snapshot.oldest_step, f"max_bytes={settings.max_bytes}"
    _check_nothing_dropped(snapshot, kept_from, limit, folder, settings)
    if not token:
        stitcher.truncate(evict=False)
    return stitcher


def _loses_nothing(stitcher: Stitcher, commit: Commit, newest: Commit) -> bool:
    """Whether resuming from `commit` keeps all the steps and checkpoints of `newest`."""
    arrays = stitcher.store.arrays
    evicts = any(x.start > commit.arrays[name].start for name, x in arrays.items())
    return not (stitcher.token or evicts or commit.checkpoints != newest.checkpoints)


def _takes_any_goals(schema: Schema, arrays: Container[str]) -> bool:
    """Whether any relabeler may resume it, as for an imported data set, which stores no remaps."""
    return schema.whole_episodes and REMAPS not in arrays


def _with_functions(stored: Schema, settings: Settings) -> Schema:
    return with_functions(stored, settings.functions, in_goal=takes_whole_states(settings.relabel))


def _check_nothing_dropped(
    held: Snapshot, kept_from: int, limit: str, folder: Folder, settings: Settings
) -> None:
    if kept_from > held.oldest_step and not settings.shrink:
        dropped, steps = (
            held.rows_before(kept_from) - held.rows_before(held.oldest_step),
            held.steps,
        )
        raise ValueError(
            f"{limit} would drop {dropped:,} of the {steps:,} steps in {folder.path}. Nothing was "
            "changed. Raise it, or pass shrink=True to go on without the oldest. To read a store "
            "of any size, use stitcher.Sampler or stitcher.open."
        )


def _check_token_is_whole(
    token: Mapping[str, Any], newest: Commit, held: Extent, folder: Folder, settings: Settings
) -> None:
    lanes, oldest = held.layout.lanes, token.get("oldest_step")
    if oldest is None:  # Tokens of format 1 do not say where their steps began.
        lost = held.start - max(settings.oldest_in_capacity(lanes, held.stop), 0)
        if lost > 0 and token["stops"] != newest.mark.stops:
            message = f"Up to {lost * lanes:,} of the checkpoint's steps were evicted since."
            warnings.warn(message, stacklevel=5)
    elif held.start > oldest and not settings.shrink:
        raise ValueError(
            f"{(held.start - oldest) * lanes:,} of the checkpoint's steps have been evicted from "
            f"{folder.path}, which keeps the steps of its newest keep_checkpoints alone. Nothing "
            "was changed. Resume from a newer token, or pass shrink=True to go on with the "
            f"{(held.stop - held.start) * lanes:,} that are left."
        )


def _check_tails_are_kept(
    token: Mapping[str, Any], commit: Commit, schema: Schema, folder: Folder
) -> None:
    """Raises if the token's tails are gone: a commit replaces those that no checkpoint keeps."""
    if "strip_steps" not in token["state"]:
        return
    running, leaf = token["state"]["running"], schema.leaves[0]
    steps, tails, arrivals = (
        commit.arrays[x] for x in (leaf.steps_array, leaf.tails_array, ARRIVALS)
    )
    has_tails = tails.stop - tails.start == sum(running["stop"]) - sum(running["tail"])
    if not has_tails or steps.start + arrivals.start > token["oldest_step"]:
        raise ValueError(
            f"{folder.path} no longer keeps that checkpoint, and a store that was added to with "
            "lanes= can only go back to its newest keep_checkpoints. Nothing was changed. Resume "
            "from a newer token, or with resume=True, and raise keep_checkpoints."
        )


def _has_steps(commit: Commit | None) -> bool:
    """Whether the store ever got a step. If not, it counts as an empty folder."""
    return commit is not None and any(extent.stop for extent in commit.arrays.values())


def _refuse_existing(folder: Folder, advice: str, commit: Commit | None) -> None:
    if _has_steps(commit):
        raise FileExistsError(f"{folder.path} already holds a store. {advice} another path.")
