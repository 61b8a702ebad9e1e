"""The commit record: what a commit says about a buffer, as JSON. Only this module parses it."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import stitcher_storage as storage
from stitcher._src.base.arrays import DType, HostArray
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.index.boundaries import RUNNING, TRUNCATED, LaneProgress
from stitcher._src.index.chunking import Chunking
from stitcher._src.index.episode_index import COLUMNS, EpisodeIndex, EpisodeRanges
from stitcher._src.index.lane_times import LaneTimes
from stitcher._src.index.names import (
    ARRIVALS,
    EPISODES,
    REMAPS,
    SEGMENTS,
    STRIPS,
    leaf_arrays,
)
from stitcher._src.index.patches import Tally, page_bytes
from stitcher._src.index.remaps import ID_REMAP, STATE_REMAP, remap_dtype
from stitcher._src.index.schema import Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.index.strips import Strips
from stitcher._src.packing.parts import check_packing
from stitcher_storage import Commit, DamagedStore, Folder
from stitcher_storage.layout import MAX_LANES, MAX_ROW_BYTES

PROBE_COLUMNS = 6  # A time, a lane and a digest.


def attributes(
    settings: Mapping[str, Any], state: Mapping[str, Any], snapshot: Snapshot | None
) -> dict[str, Any]:
    """The attributes of a commit, given the buffer's settings as JSON, and its `progress`."""
    record = {
        "settings": settings,
        "schema": snapshot and snapshot.schema.to_json(),
        "episode_columns": list(EpisodeRanges._fields),
        "state": state,
    }
    if snapshot and snapshot.remap_dtype is not None:
        record["remap_columns"] = list(snapshot.remap_dtype.names or ())
    if snapshot and snapshot.chunking:
        record["chunking"] = snapshot.chunking._asdict()
    return record


def progress(
    random: RandomStream, snapshot: Snapshot | None, max_bytes: int | None
) -> dict[str, Any]:
    """The part of a commit's attributes that a checkpoint restores."""
    state: dict[str, Any] = {
        "seed": random.seed,
        "draws": random.count,
        "evicted_early": snapshot.evicted_early if snapshot else 0,
        "running": snapshot and _running(snapshot),
    }
    if snapshot and snapshot.strips:
        state["strip_steps"] = snapshot.strips.steps
    if max_bytes:
        state["max_bytes"] = max_bytes
    if snapshot and snapshot.goal_counts is not None:
        state["goal_counts"] = snapshot.goal_counts.tolist()
    if snapshot and snapshot.tallies:
        state["exceptions"] = {name: x.to_json() for name, x in snapshot.tallies.items()}
    if snapshot and snapshot.probes:
        state["probes"] = dict(snapshot.probes)
    if snapshot and snapshot.lost_heads:
        held = (x for x in snapshot.lost_heads.items() if x[0] in snapshot.episode_ids)
        state["lost_heads"] = list(map(list, held))
    return state


def _running(snapshot: Snapshot) -> dict[str, list[int]]:
    """Returns the running episodes as JSON. Uneven lane ids may be sparse, so it omits unused."""
    lanes, strips = snapshot.lanes, snapshot.strips
    columns: dict[str, HostArray] = {"start": lanes.start, "ending": lanes.ending}
    if not strips:
        return {name: x.tolist() for name, x in columns.items()}
    lane = np.arange(snapshot.lane_count)
    listed = (strips.tail_stop > 0) | (lane == lane[-1])
    columns |= {"lane": lane, "oldest": np.asarray(snapshot.oldest(lane))}
    columns |= {"tail": strips.tail_start, "stop": strips.tail_stop}
    return {name: x[listed].tolist() for name, x in columns.items()}


class Record:
    """Parses the attributes of a commit. Malformed attributes raise `DamagedStore`."""

    def __init__(self, commit: Commit, folder: Folder) -> None:
        self.commit, self._folder = commit, folder

    @classmethod
    def current(cls, folder: Folder) -> "Record":
        """Returns the last commit's record. Raises `FileNotFoundError` if there is no store."""
        if (commit := folder.commit()) is None:
            raise FileNotFoundError(
                f"{folder.path} is not an episode store: {folder.path / 'zarr.json'} is missing "
                "or is another program's. Give the `path` of an EpisodeBuffer."
            )
        return cls(commit, folder)

    def settings(self) -> dict[str, Any]:
        """The arguments that the store was written with, and must be resumed with."""
        with self.parsing() as attributes:
            return dict(attributes["settings"])

    def draws(self) -> int:
        """How many random numbers the buffer's batches had used."""
        with self.parsing() as attributes:
            return int(attributes["state"]["draws"]) if attributes else 0

    def max_bytes(self) -> float:
        """Returns the `max_bytes` that the store was written with, or infinity if it had none."""
        with self.parsing() as attributes:
            return float(attributes["state"].get("max_bytes", math.inf))

    def schema(self, *, check: bool = True) -> Schema:
        """The schema of a commit that has arrays.

        Args:
            check: Whether to check it against the arrays, as readers of rows must. It imports JAX.
        """
        with self.parsing() as attributes:
            schema = Schema.from_json(attributes["schema"])
            if check:
                self._check(schema)
        return schema

    def snapshot(
        self, schema: Schema, arrays: Mapping[str, storage.Array], *, has_own_goals: bool = True
    ) -> Snapshot:
        """Returns the commit's snapshot, with no finished episode loaded yet."""
        with self.parsing() as attributes:
            steps = arrays[schema.leaves[0].steps_array]
            state, lanes = attributes["state"], LaneProgress.fresh(schema.lanes)
            index = EpisodeIndex(steps.start, has_own_goals, first_id=arrays[EPISODES].start)
            strips = None
            if "strip_steps" in state:
                index, lanes, strips = _uneven(state, schema, arrays, index)
            elif running := state["running"]:
                start = np.array(running["start"], np.int64).reshape(schema.lanes)
                ending = np.array(running["ending"], np.int8).reshape(schema.lanes)
                if not np.all((start <= steps.stop) & (ending >= RUNNING) & (ending <= TRUNCATED)):
                    raise ValueError("its running episodes lie outside its arrays")
                lanes = LaneProgress(steps.stop, start, ending)
            counts = np.array(state["goal_counts"], np.int64) if "goal_counts" in state else None
            tallies = {name: Tally.from_json(x) for name, x in state.get("exceptions", {}).items()}
            probes = {name: _probes(x, lanes) for name, x in state.get("probes", {}).items()}
            return Snapshot(
                schema,
                arrays,
                index,
                lanes,
                evicted_early=int(state["evicted_early"]),
                remap_dtype=self._remap_dtype() if REMAPS in arrays else None,
                goal_counts=counts,
                writer=self.commit.mark.writer,
                tallies=tallies,
                probes=probes,
                lost_heads={int(id): int(rows) for id, rows in state.get("lost_heads", ())},
                chunking=Chunking(**attributes["chunking"]) if "chunking" in attributes else None,
                strategy=attributes["settings"]["strategy"],
                strips=strips,
            )

    def _remap_dtype(self) -> DType:
        attributes = self.commit.attributes
        if "remap_columns" in attributes:
            dtype = remap_dtype(attributes["remap_columns"])
        else:  # A store without `remap_columns` has one of these two dtypes.
            is_set = str(attributes["settings"]["strategy"]).startswith("goal set")
            dtype = ID_REMAP if is_set else STATE_REMAP
        if self.commit.arrays[REMAPS].layout.row_shape[1:] != (dtype.itemsize,):
            raise ValueError("the remaps have the wrong columns")
        return dtype

    def _check(self, schema: Schema) -> None:
        arrays = self.commit.arrays
        for field in (*schema.fields.values(), schema.state):
            if field.structure.num_leaves != len(field.leaves):
                raise ValueError("a tree does not match its leaves")
        for name, (leaf, _, lanes) in leaf_arrays(schema).items():
            if not 0 < leaf.raw_bytes <= MAX_ROW_BYTES:
                raise ValueError(f"{leaf.label} claims rows of {leaf.raw_bytes:,} bytes")
            if leaf.packing:
                check_packing(leaf.packing, leaf.label, leaf.host_shape, leaf.host_dtype)
            layout = arrays[name].layout
            found = layout.lanes, layout.row_shape, np.dtype(layout.dtype)
            if found != (lanes, leaf.stored_shape, leaf.stored_dtype):
                raise ValueError(f"the array {name} does not match the schema")
            if leaf.patched and arrays[leaf.patches_array].layout.row_shape != (page_bytes(leaf),):
                raise ValueError(f"the outliers of {name} do not match the schema")
        for derived in schema.derived:
            if not 0 < derived.raw_bytes <= MAX_ROW_BYTES:
                raise ValueError(f"{derived.label} claims rows of {derived.raw_bytes:,} bytes")
        if arrays[EPISODES].layout.row_shape != (COLUMNS,):
            raise ValueError("the table of episodes has the wrong columns")
        if schema.state.leaves and arrays[SEGMENTS].layout.row_shape:
            raise ValueError("the times of the segments are not a list")

    @contextlib.contextmanager
    def parsing(self) -> Iterator[Mapping[str, Any]]:
        malformed = (
            AttributeError,
            LookupError,
            OverflowError,
            RecursionError,
            TypeError,
            ValueError,
        )
        try:
            yield self.commit.attributes
        except malformed as error:
            path = self._folder.path / "zarr.json"
            raise DamagedStore(f"{path} does not describe a valid store: {error!r}") from error


def _uneven(
    state: Mapping[str, Any],
    schema: Schema,
    arrays: Mapping[str, storage.Array],
    index: EpisodeIndex,
) -> tuple[EpisodeIndex, LaneProgress, Strips]:
    """The empty index, the lanes and the unloaded strips of a store with uneven lanes."""
    running, size = state["running"], int(state["strip_steps"])
    lane = np.array(running["lane"], np.int64)
    if lane.min() < 0 or not schema.lanes <= lane.max() + 1 <= MAX_LANES or size < 1:
        raise ValueError("its lanes or its strips are impossible")
    names = "start", "ending", "oldest", "tail", "stop"
    start, ending, oldest, tail, stop = columns = np.zeros((len(names), lane.max() + 1), np.int64)
    columns[:, lane] = [running[name] for name in names]
    steps, arrivals, table = (arrays[x] for x in (schema.leaves[0].steps_array, ARRIVALS, STRIPS))
    strips = Strips(size, steps.stop, schema.lanes, tail, stop, first=table.start)
    first_tick, tick = steps.start + arrivals.start, steps.stop + arrivals.stop
    fits = [
        columns.min() >= 0 and np.all((start <= stop) & (oldest <= tail) & (tail <= stop)),
        ending.max() <= TRUNCATED,
        (oldest.sum(), stop.sum()) == (strips.rows_before(first_tick), strips.rows_before(tick)),
        (arrivals.layout.row_shape, table.layout.row_shape) == ((), (2,)),
    ]
    for leaf in schema.leaves:
        even, full, tails = (
            arrays[x] for x in (leaf.steps_array, leaf.strips_array, leaf.tails_array)
        )
        kinds = {(x.layout.dtype, x.layout.row_shape) for x in (even, full, tails)}
        fits += [
            len(kinds) == full.layout.lanes == tails.layout.lanes == 1,
            (full.start, full.stop) == (table.start * size, table.stop * size),
            tails.stop - tails.start == strips.tail_edges[-1],
        ]
    if not all(fits):
        raise ValueError("its uneven lanes do not match its arrays")
    index = replace(index, oldest_step=first_tick, oldest_times=LaneTimes(oldest))
    return index, LaneProgress(tick, start, ending.astype(np.int8), stop), strips


def _probes(rows: Any, lanes: LaneProgress) -> list[list[int]]:
    table = np.array(rows, np.int64).reshape(len(rows), PROBE_COLUMNS)
    if table.min(initial=0) < 0 or table[:, 1].max(initial=0) >= len(lanes.start):
        raise ValueError("a probe lies outside the steps")
    probes: list[list[int]] = table.tolist()
    return probes
