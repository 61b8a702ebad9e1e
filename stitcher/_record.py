"""What a commit and a checkpoint say about a buffer, as JSON, and how that is read back."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stitcher._cutting import RUNNING, TRUNCATED, Ints, Lanes
from stitcher._dice import Dice
from stitcher._packed import check_packing
from stitcher._schema import Schema
from stitcher._settings import Settings
from stitcher._table import COLUMNS, Spans, Table
from stitcher._view import EPISODES, SEGMENTS, View, final_array, state_array, steps_array
from stitcher_storage import Array, Commit, DamagedStore, Directory, Evicted, Mark, open_arrays
from stitcher_storage.commit import checksum
from stitcher_storage.layout import MAX_ROW_BYTES


def attributes(settings: Settings, dice: Dice, view: View | None) -> dict[str, Any]:
    """The attributes of a commit. `state` is the part that a checkpoint restores."""
    state = {
        "seed": dice.seed,
        "draws": dice.count,
        "evicted_early": view.evicted_early if view else 0,
        "running": view
        and {"start": view.lanes.start.tolist(), "ending": view.lanes.ending.tolist()},
    }
    if view and view.goal_counts is not None:
        state["goal_counts"] = view.goal_counts.tolist()
    return {
        "settings": settings.to_json(),
        "schema": view and view.schema.to_json(),
        "episode_columns": list(Spans._fields),
        "state": state,
    }


def make_token(mark: Mark, state: Mapping[str, Any]) -> dict[str, Any]:
    token = {**mark._asdict(), "state": state}
    return token | {"crc32": checksum(token)}


def roll_back(commit: Commit | None, token: Mapping[str, Any], directory: Directory) -> Commit:
    """The commit that a checkpoint names, less what has been evicted since."""
    fields = {name: value for name, value in token.items() if name != "crc32"}
    try:
        intact = token.get("crc32") == checksum(fields)
    except TypeError:
        intact = False
    if not intact:
        raise ValueError(
            "resume must be True, False or a token from checkpoint(), unchanged. Save the token "
            "with json.dump, and load it with json.load."
        )
    mark = Mark(*(token[name] for name in Mark._fields))
    if commit is None or not commit.descends_from(mark):
        raise ValueError(
            f"The checkpoint is not in the history of {directory.path}. It is from another store, "
            "or this one was rolled back to an earlier checkpoint. Nothing was changed. Use "
            "resume=True to continue the store as it is."
        )
    commit = commit.rolled_back(mark)
    return replace(commit, attributes={**commit.attributes, "state": token["state"]})


def read_schema(commit: Commit, directory: Directory) -> Schema:
    """The schema of a commit that has arrays, checked against them."""
    with _parsing(directory):
        schema = Schema.from_json(commit.attributes["schema"])
        expected = {steps_array(leaf): (leaf, schema.lanes) for leaf in schema.leaves}
        expected |= {final_array(leaf): (leaf, 1) for leaf in schema.final_leaves}
        expected |= {state_array(leaf): (leaf, schema.lanes) for leaf in schema.state.leaves}
        for name, (leaf, lanes) in expected.items():
            if not 0 < leaf.raw_bytes <= MAX_ROW_BYTES:
                raise ValueError(f"{leaf.label} claims rows of {leaf.raw_bytes:,} bytes")
            if leaf.packing:
                check_packing(leaf.packing, leaf.label, *leaf.host)
            layout = commit.arrays[name].layout
            if (layout.lanes, layout.row_shape, np.dtype(layout.dtype)) != (lanes, *leaf.stored):
                raise ValueError(f"the array {name} does not match the schema")
        if commit.arrays[EPISODES].layout.row_shape != (COLUMNS,):
            raise ValueError("the table of episodes has the wrong columns")
        if schema.state.leaves and commit.arrays[SEGMENTS].layout.row_shape:
            raise ValueError("the times of the segments are not a list")
    return schema


def read_view(
    commit: Commit,
    directory: Directory,
    schema: Schema,
    arrays: Mapping[str, Array],
    *,
    dead_ends: bool = True,
) -> View:
    """The view that a commit describes, but with an empty table."""
    steps = arrays[steps_array(schema.leaves[0])]
    with _parsing(directory):
        state, lanes = commit.attributes["state"], Lanes.fresh(schema.lanes)
        if running := state["running"]:
            start = np.array(running["start"], np.int64).reshape(schema.lanes)
            ending = np.array(running["ending"], np.int8).reshape(schema.lanes)
            if not np.all((start <= steps.stop) & (ending >= RUNNING) & (ending <= TRUNCATED)):
                raise ValueError("its running episodes lie outside its arrays")
            lanes = Lanes(steps.stop, start, ending)
        table = Table.empty(floor=steps.start, dead_ends=dead_ends, first_id=arrays[EPISODES].start)
        counts = np.array(state["goal_counts"], np.int64) if "goal_counts" in state else None
        early, writer = int(state["evicted_early"]), commit.mark.writer
        return View(schema, arrays, table, lanes, early, goal_counts=counts, writer=writer)


def with_episodes(view: View) -> View:
    """A view with the rest of its table, and its segments, read from the store."""
    array, table = view.arrays[EPISODES], view.table
    step = max(array.layout.shard_rows, 2**18)
    for start in range(table.first_id + table.count, array.stop, step):
        table = table.append(read_spans(view, start, min(start + step, array.stop)))
    if times := view.arrays.get(SEGMENTS):
        view = replace(view, segments=times.read_range(times.start, times.stop).ravel())
    return replace(view, table=table)


def read_spans(view: View, start: int, stop: int) -> Spans:
    """The episodes with the ids `start:stop`, from the store."""
    columns: Ints = view.arrays[EPISODES].read_range(start, stop)[:, 0].T
    spans = Spans(*columns)
    inside = (spans.lane >= 0) & (spans.lane < view.schema.lanes) & (spans.stop <= view.lanes.time)
    if not np.all(inside & (spans.start >= 0) & (spans.start < spans.stop)):
        raise DamagedStore(f"Some of the episodes {start} to {stop - 1} lie outside the steps.")
    return spans


def load(directory: Directory, *, episodes: bool = True) -> View | None:
    """The view of a store's current commit, for a reader. `None` if it has no arrays yet."""
    commit = directory.commit()
    if commit is None:
        raise FileNotFoundError(
            f"{directory.path} is not an episode store: {directory.path / 'zarr.json'} is missing "
            "or is another program's. Give the `path` of an EpisodeBuffer."
        )
    if not commit.arrays:
        return None
    schema = read_schema(commit, directory)
    view = read_view(commit, directory, schema, open_arrays(directory, commit))
    # If the table is damaged, or a writer overtakes us, episodes are looked up one by one. Then
    # only those that are affected raise.
    with contextlib.suppress(DamagedStore, Evicted):
        view = with_episodes(view) if episodes else view
    return view


def draws_dead_ends(schema: Schema, settings: Settings) -> bool:
    """Whether rows that cannot be relabeled are still drawn: they need a goal of their own."""
    relabel = settings.relabel
    return relabel is None or relabel.desired is not None or bool(schema.fields["goal"].leaves)


@contextlib.contextmanager
def _parsing(directory: Directory) -> Iterator[None]:
    try:
        yield
    except (LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        path = directory.path / "zarr.json"
        raise DamagedStore(f"{path} does not describe a valid store: {error!r}") from error
