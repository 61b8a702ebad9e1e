"""Takes a sample of steps from episodes or frames, and notes what it assumes or leaves out."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from stitcher._src.base import trees
from stitcher._src.base.arrays import HostArray, PyTree
from stitcher._src.base.units import format_bytes
from stitcher._src.index.remaps import read_remaps
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect.advice_samples import (
    SAMPLE_STEPS,
    TYPICAL,
    TYPICAL_ACTIONS,
    TYPICAL_LENGTH,
    TYPICAL_REWARDS,
)
from stitcher._src.inspect.episode import Episode, state_count
from stitcher.memory._steps import DONE, FINAL, FINAL_ROW, REMAPS, TERMINATED, Steps, write_columns
from stitcher_storage import Evicted, floor_pow2

Block = dict[str, HostArray]

DEFAULT_BYTES, DEFAULT_STEPS = 2**30, 2**17
_LANE_STEPS, _MOST_LANES = 1024, 64
_BLOCK_BYTES = 2**26


@dataclass
class Source:
    """Rows in a random order of episodes, so that any part of them is a fair sample.

    Attributes:
        trees, leaves: As in `Steps`.
        has_finals: Whether any of the episodes so far had a final observation.
        notes: What the sample assumes or leaves out, as sentences.
    """

    trees: dict[str, Any]
    leaves: dict[str, list[str]]
    step_bytes: int
    lanes: int
    notes: list[str] = field(default_factory=list)
    has_finals: bool = True

    def blocks(self, steps: int) -> Iterator[Block]:
        """Yields blocks of rows for each column of `Steps`, until the source is exhausted."""
        raise NotImplementedError


def default_steps(step_bytes: int) -> int:
    return max(min(DEFAULT_BYTES // step_bytes, DEFAULT_STEPS), SAMPLE_STEPS)


def take(source: Source, steps: int, folder: Path, *, progress: bool) -> Steps:
    """Writes at most `steps` steps to files in `folder`."""
    if (needed := steps * source.step_bytes) > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"{steps:,} raw steps take {format_bytes(needed)}, and {folder.parent} has "
            f"{format_bytes(free)} free. Ask for fewer steps, or set TMPDIR to another folder."
        )
    count = 0

    def counted() -> Iterator[Block]:
        nonlocal count
        with tqdm(desc="Reading", total=steps, unit="step", disable=not progress) as bar:
            for block in source.blocks(steps):
                yield block
                bar.update(new := min(len(block[DONE]), steps - count))
                if (count := count + new) == steps:
                    return

    columns = write_columns(counted(), folder)
    if count < SAMPLE_STEPS:
        raise ValueError(
            f"Measuring needs {SAMPLE_STEPS} or more steps, not {count}. Record some more. Of a "
            "store, only finished episodes count."
        )
    if not source.has_finals:
        del columns[FINAL_ROW]
    lanes = floor_pow2(min(count // _LANE_STEPS, source.lanes, _MOST_LANES))
    return Steps(source.trees, source.leaves, columns, lanes, count // lanes)


class OfEpisodes(Source):
    """A sample of episodes: their stored leaves, final observations and goals."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self._episodes, self.snapshot = episodes, episodes[0]._snapshot  # noqa: SLF001
        schema = self.snapshot.schema
        super().__init__(
            {name: x.description for name, x in schema.fields.items()},
            {name: [leaf.name for leaf in x.leaves] for name, x in schema.fields.items()},
            sum(leaf.raw_bytes for leaf in schema.leaves),
            schema.lanes,
            has_finals=False,
        )
        if schema.derived:
            labels = ", ".join(leaf.label for leaf in schema.derived)
            self.notes.append(
                f"Derived leaves are left out, of raw and of the peers too: {labels}."
            )
        if schema.state.leaves:
            self.notes.append("Recurrent states are left out.")

    def blocks(self, steps: int) -> Iterator[Block]:
        count, rng, finals = len(self._episodes), np.random.default_rng(0), 0
        longest = max(steps // 8, -(-steps // count), _LANE_STEPS)  # No episode fills the sample.
        for position in rng.choice(count, min(count, steps), replace=False).tolist():
            try:
                episode = self._episodes[position]
                length = min(len(episode), longest)
                first = int(rng.integers(len(episode) - length + 1))
                block = self._read(episode, first, first + length, finals)
            except Evicted:  # By a running writer.
                continue
            finals += bool(block[FINAL_ROW][-1] >= 0)
            self.has_finals |= state_count(episode) > len(episode)
            yield block

    def _read(self, episode: Episode, start: int, stop: int, finals: int) -> Block:
        snapshot, ranges, read = episode._snapshot, episode._range, episode._rows  # noqa: SLF001
        schema, rows = snapshot.schema, np.arange(start, stop)
        if snapshot is not self.snapshot:
            self._check_alike(snapshot)
        block = {leaf.name: read(leaf, rows) for leaf in schema.leaves}
        done = rows == stop - 1
        block |= {DONE: done, TERMINATED: done & episode.terminated}
        if state_count(episode) > stop:
            block |= {FINAL + x.name: read(x, np.array([stop])) for x in schema.obs.leaves}
        block[FINAL_ROW] = np.where(done & (state_count(episode) > stop), finals, -1)
        if snapshot.remap_dtype is not None:
            block[REMAPS] = read_remaps(snapshot, ranges.remap_stop - len(episode) + rows)
        return block

    def _check_alike(self, other: Snapshot) -> None:
        def kind(snapshot: Snapshot) -> object:
            remaps = snapshot.arrays.get(REMAPS)
            leaves = [(leaf.name, leaf.shape, leaf.dtype) for leaf in snapshot.schema.leaves]
            return leaves, remaps and remaps.layout.row_shape

        if kind(other) != kind(self.snapshot):
            raise ValueError(
                "These episodes come from stores with other leaves or goals. Measure each alone."
            )


class OfFrames(Source):
    """Observations `[T, B, ...]`, with the actions, rewards and endings that `advise` assumes."""

    def __init__(self, frames: PyTree, *, lane_axis: bool) -> None:
        arrays, lead = jax.tree.leaves(frames), 1 + lane_axis
        shapes = {np.shape(x)[:lead] for x in arrays}
        numbers = all(hasattr(x, "dtype") and x.dtype.kind in "biufcV" and x.size for x in arrays)
        if not numbers or len(shapes) != 1 or len(shape := shapes.pop()) != lead:
            axes = "[T, B, ...]" if lane_axis else "[T, ...]"
            raise ValueError(
                f"Expected a store, episodes, or frames: arrays of numbers {axes}, with values and "
                f"the same leading axes. These have the shapes {list(map(np.shape, arrays))}."
            )
        self._arrays = {f"obs {i}": x if lane_axis else x[:, None] for i, x in enumerate(arrays)}
        self._length, lanes = shape[0], shape[1] if lane_axis else 1
        self.available = self._length * lanes
        super().__init__(
            {"obs": trees.describe(frames, "frames"), "action": trees.LEAF, "reward": trees.LEAF},
            {"obs": list(self._arrays), "action": ["action"], "reward": ["reward"]},
            sum(x.nbytes for x in arrays) // self.available + 8,
            lanes,
            [f"{TYPICAL} A store shows yours."],
        )

    def blocks(self, steps: int) -> Iterator[Block]:
        length = max(min(_BLOCK_BYTES // self.step_bytes, _LANE_STEPS, steps // 8), SAMPLE_STEPS)
        places, rng, time = -(-self._length // length) * self.lanes, np.random.default_rng(0), 0
        for place in rng.choice(places, min(places, steps), replace=False).tolist():
            start, lane = place // self.lanes * length, place % self.lanes
            runs = {n: np.asarray(x[start : start + length, lane]) for n, x in self._arrays.items()}
            count = min(length, self._length - start)
            done = (time + 1 + np.arange(count)) % TYPICAL_LENGTH == 0
            time += count
            yield {n: x.astype(x.dtype.newbyteorder("="), copy=False) for n, x in runs.items()} | {
                "action": rng.integers(0, TYPICAL_ACTIONS, count, np.int32),
                "reward": (rng.random(count) < TYPICAL_REWARDS).astype(np.float32),
                DONE: done,
                TERMINATED: done,
                FINAL_ROW: np.full(count, -1),
            }
