"""The sample that `advise` measures: runs of rows from frames, a segment or episodes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from stitcher._src.base import trees
from stitcher._src.base.arrays import HostArray, Ints, Key, PyTree
from stitcher._src.base.dtypes import is_prng_key
from stitcher._src.base.segment import Segment
from stitcher._src.index.names import REMAPS, SEGMENTS
from stitcher._src.index.schema import FIELDS, Leaf
from stitcher._src.inspect.episode import Episode, state_count
from stitcher._src.inspect.stats import array_stats
from stitcher._src.packing.packed import unpack_tree
from stitcher_storage import floor_pow2

SAMPLE_BYTES, SAMPLE_STEPS = 2**28, 64  # The most bytes to read, and the fewest steps of a lane.
LONGEST_RUN = 256
_SAMPLE_ROWS, _EPISODES, _FINALS = 2**14, 512, 256
TYPICAL_LENGTH, TYPICAL_ACTIONS, TYPICAL_REWARDS = 200, 8, 0.02
TYPICAL = (
    f"Frames show no more, so this assumes {TYPICAL_ACTIONS} actions, rare rewards, and "
    f"episodes of {TYPICAL_LENGTH} steps with final observations."
)


@dataclass(frozen=True)
class LeafSample:
    """Some rows of one array.

    Attributes:
        field: The segment's field that the array belongs to, such as `"obs"`.
        keys: The array's path within that field.
        runs: `[steps, runs, ...]`: consecutive steps, as a lane has them.
        finals: `[N, ...]`: its final observations, if those are stored apart.
        packable: Whether it can be packed. PRNG keys cannot.
    """

    field: str
    keys: tuple[Key, ...]
    label: str
    runs: HostArray
    finals: HostArray | None = None
    packable: bool = True


@dataclass(frozen=True)
class StoreSample:
    """Enough to estimate a whole store.

    Attributes:
        lanes: The number of lanes in the frames, or `None` for episodes.
        lengths: The lengths of some episodes.
        endings: The mean number of episodes that end per step of one lane.
        known: The bytes per step of the arrays that no advice changes, by label.
        assumed: What had to be assumed about the input, as sentences.
    """

    leaves: tuple[LeafSample, ...]
    lanes: int | None
    lengths: Ints
    endings: float
    known: dict[str, float] = field(default_factory=dict)
    assumed: tuple[str, ...] = ()


def take_sample(frames: PyTree, *, lane_axis: bool) -> StoreSample:
    """Reads at most `SAMPLE_BYTES`, from all over whatever `advise` was given."""
    if isinstance(frames, Sequence) and len(frames) and isinstance(frames[0], Episode):
        return _of_episodes(frames)
    if isinstance(frames, Segment):
        return _of_segment(frames, lane_axis=lane_axis)
    leaves, lanes = _of_trees({"obs": frames}, lane_axis=lane_axis)
    rng, shape = np.random.default_rng(0), leaves[0].runs.shape[:2]
    action = rng.integers(0, TYPICAL_ACTIONS, shape, np.int32)
    reward = (rng.random(shape) < TYPICAL_REWARDS).astype(np.float32)
    leaves = [replace(leaf, finals=_any_rows(leaf.runs)) for leaf in leaves]
    leaves += [LeafSample(x, (), x, rows) for x, rows in (("action", action), ("reward", reward))]
    assumed = f"{TYPICAL} A Segment shows yours."
    lengths = rng.integers(1, 2 * TYPICAL_LENGTH, _EPISODES)
    return StoreSample(tuple(leaves), lanes, lengths, 1 / TYPICAL_LENGTH, {}, (assumed,))


def _of_segment(segment: Segment, *, lane_axis: bool) -> StoreSample:
    fields = {name: getattr(segment, name) for name in FIELDS}
    leaves, lanes = _of_trees(fields, lane_axis=lane_axis)
    flags = [x for x in (segment.terminated, segment.truncated) if x is not None]
    leading = trees.flatten(segment.obs)[0][0].shape[: 1 + lane_axis]
    if any(np.shape(x) != leading for x in flags) or not flags:
        raise ValueError(f"advise needs terminated and truncated of the shape {leading}.")
    done = np.logical_or.reduce([np.asarray(x) != 0 for x in flags]).reshape(-1, lanes)
    lane, time = np.nonzero(done.T)
    lengths = time - np.where(np.diff(lane, prepend=-1) == 0, np.roll(time, 1), -1)
    assumed: tuple[str, ...] = ()
    if not len(time):
        lengths = np.array([len(done)])
        assumed = ("No episode ended in this segment, so endings are left out.",)
    elif finals := trees.flatten(segment.final_obs)[0]:
        if not trees.alike(segment.final_obs, segment.obs):
            raise ValueError("advise needs final_obs with the tree, shapes and dtypes of obs.")
        # Take final observations that are adjacent in time, as they are in a store.
        picks = np.argsort(time, kind="stable")[-min(_FINALS, _size(leaves[0].runs) // 4) :]
        index = (time[picks], lane[picks])[: 1 + lane_axis]
        finals = [_read(x, index) for x in finals if math.prod(x.shape)]
        leaves[: len(finals)] = [replace(a, finals=b) for a, b in zip(leaves, finals, strict=False)]
    known: dict[str, float] = {}
    if state := trees.flatten(segment.state)[0]:
        known["state"] = sum(_read(x, ()).nbytes for x in state) / done.size
        assumed += (f"A recurrent state is counted raw, once in {len(done)} steps.",)
    return StoreSample(tuple(leaves), lanes, lengths, len(time) / done.size, known, assumed)


def _of_trees(fields: dict[str, PyTree], *, lane_axis: bool) -> tuple[list[LeafSample], int]:
    """Returns a sample of each non-empty leaf, with `obs` first, and the number of lanes."""
    lead, found = 1 + lane_axis, list(_named_leaves(fields))
    arrays = [x for *_, x in found]
    if not trees.flatten(fields["obs"])[0] or not all(_is_numbers(x, lead) for x in arrays):
        axes = "[T, B, ...]" if lane_axis else "[T, ...]"
        raise ValueError(f"advise needs finished episodes, or arrays of numbers {axes}.")
    shape = max((x for name, *_, x in found if name == "obs"), key=_nbytes).shape
    if 0 in shape:
        raise ValueError(f"advise needs frames with values in them, not of the shape {shape}.")
    if odd := [x.shape for x in arrays if x.shape[:lead] != shape[:lead]]:
        raise ValueError(f"advise needs the same steps and lanes in {shape} and in {odd[0]}.")
    steps, lanes = shape[0], shape[1] if lane_axis else 1
    _check_steps(steps, f"the {steps} on axis 0 of {shape}")
    rows = _rows_to_take(sum(map(_nbytes, arrays)) // (steps * lanes))
    length = floor_pow2(min(steps, rows, LONGEST_RUN))
    places = steps // length * lanes
    picks = np.random.default_rng(0).choice(places, min(rows // length, places), replace=False)
    indices = [
        (slice(block * length, (block + 1) * length), lane)[:lead]
        for block, lane in (divmod(pick, lanes) for pick in sorted(picks.tolist()))
    ]
    leaves = []
    for name, keys, label, x in found:
        if math.prod(x.shape):
            runs = np.stack([_read(x, index) for index in indices], axis=1)
            leaves.append(LeafSample(name, keys, label, runs, packable=not is_prng_key(x)))
    return leaves, lanes


def _of_episodes(episodes: Sequence[Episode]) -> StoreSample:
    """Samples episodes, and joins them end to end into runs, as in a lane."""
    snapshot, rng = episodes[0]._snapshot, np.random.default_rng(0)  # noqa: SLF001
    schema = snapshot.schema
    rows = _rows_to_take(sum(leaf.raw_bytes for leaf in schema.leaves))
    chosen = [episodes[i] for i in rng.permutation(len(episodes))[:_EPISODES].tolist()]
    pieces, finals, count = [], list[list[HostArray]](), 0
    for episode in chosen:
        length = min(len(episode), max(rows // 8, LONGEST_RUN), rows - count)
        first = int(rng.integers(len(episode) - length + 1))
        own = episode._snapshot.schema  # noqa: SLF001  # Plans differ between stores.
        pieces.append(_rows(episode, own.leaves, np.arange(first, first + length)))
        if state_count(episode) > len(episode) and len(finals) < min(_FINALS, rows // 4):
            finals.append(_rows(episode, own.final_leaves, np.array([len(episode)])))
        if (count := count + length) == rows:
            break
    _check_steps(count, count)
    length = floor_pow2(min(count, LONGEST_RUN))
    outlines = {name: x.build(x.leaves) for name, x in schema.fields.items()}
    leaves = []
    for i, (name, keys, label, leaf) in enumerate(_named_leaves(outlines)):
        stream = np.concatenate([piece[i] for piece in pieces])[: count // length * length]
        runs = np.ascontiguousarray(stream.reshape(-1, length, *stream.shape[1:]).swapaxes(0, 1))
        has_finals = finals and i < len(schema.final_leaves)
        last = np.concatenate([x[i] for x in finals]) if has_finals else None
        leaves.append(LeafSample(name, keys, label, runs, last, packable=not leaf.key_impl))

    known, states = {}, {SEGMENTS, *[x.recurrent_array for x in schema.state.leaves]}
    for array in array_stats(snapshot):
        if array.array in states or (array.array == REMAPS and array.rows):
            held = array.rows if array.array == REMAPS else snapshot.steps
            known[array.label] = array.stored_bytes / held
    lengths = np.array([len(x) for x in chosen])
    endings = len(snapshot.episode_ids) / snapshot.steps
    return StoreSample(tuple(leaves), None, lengths, endings, known)


def _rows(episode: Episode, leaves: Sequence[Leaf], steps: Ints) -> list[HostArray]:
    """A schema lists only the leaves that are stored, so no derived one is computed."""
    return [episode._rows(leaf, steps) for leaf in leaves]  # noqa: SLF001


def _named_leaves(fields: dict[str, PyTree]) -> Iterator[tuple[str, tuple[Key, ...], str, Any]]:
    """Yields the field, keys, label and value of each leaf."""
    for name, tree in fields.items():
        for (keys, path), x in zip(trees.paths(tree), trees.flatten(tree)[0], strict=True):
            yield name, keys, name + path, x


def _read(x: Any, index: tuple[Any, ...]) -> HostArray:
    """Some rows of a leaf, unpacked. PRNG keys come as their key data."""
    rows = unpack_tree(jax.tree.map(lambda array: array[index], x))
    values = np.asarray(jax.random.key_data(rows) if is_prng_key(rows) else rows)
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder())


def _is_numbers(x: Any, lead: int) -> bool:
    if len(getattr(x, "shape", ())) < lead:
        return False
    return is_prng_key(x) or (x.dtype.kind not in "OSUMm" and not x.dtype.names)


def _nbytes(x: Any) -> int:
    return int(math.prod(x.shape) * x.dtype.itemsize)


def _size(runs: HostArray) -> int:
    return int(runs.shape[0] * runs.shape[1])


def _any_rows(runs: HostArray) -> HostArray:
    """Picks random rows, to stand in for final observations, which are far apart in time."""
    count = min(_FINALS, _size(runs) // 4)
    picks = np.random.default_rng(0).choice(_size(runs), count, replace=False)
    return np.asarray(runs[np.divmod(picks, runs.shape[1])])


def _rows_to_take(row_bytes: int) -> int:
    return max(min(_SAMPLE_ROWS, SAMPLE_BYTES // row_bytes), SAMPLE_STEPS)


def _check_steps(steps: int, found: object) -> None:
    if steps < SAMPLE_STEPS:
        raise ValueError(
            f"advise needs {SAMPLE_STEPS} or more consecutive steps, not {found}. Record some more."
        )
