"""Sets up and fills an `EpisodeBuffer` in RAM, to be measured."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from stitcher._src.api.buffer import EpisodeBuffer
from stitcher._src.base import trees
from stitcher._src.base.arrays import DType, HostArray, Ints, Key, PyTree
from stitcher._src.base.ranges import expand
from stitcher._src.base.segment import Segment
from stitcher._src.device import allocator
from stitcher._src.index.chunking import CodecChoice
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.schema import Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect.summary import read_summary
from stitcher._src.relabel.hindsight import Hindsight
from stitcher._src.relabel.relabeler import Remaps
from stitcher.memory._steps import FINAL_ROW, REMAPS, TERMINATED, Steps
from stitcher_storage import locate

_DEFAULT_CHUNK_STEPS = 128  # The longest default chunk, for large rows.


def _never_called(*arguments: Any) -> Any:
    raise AssertionError("Nothing is sampled.")


@dataclass(frozen=True, eq=False)
class _Goals(Hindsight):
    """Stores the sample's own goals, or else `k` future ones. It runs no user code.

    Attributes:
        known: `[length, lanes, k]`.
    """

    known: HostArray | None = None

    @property
    def remap_dtype(self) -> DType | None:
        return super().remap_dtype if self.known is None else self.known.dtype

    def check_schema(self, schema: Schema) -> None:
        return

    def draw_remaps(
        self, snapshot: Snapshot, episodes: EpisodeRanges, first_row: Ints, seed: int
    ) -> Iterator[Remaps]:
        if self.known is None:
            return super().draw_remaps(snapshot, episodes, first_row, seed)
        which, time = expand(first_row, episodes.stop)
        return iter([Remaps(self.known[time % len(self.known), episodes.lane[which]])])


@dataclass(frozen=True)
class Setup:
    """The arguments of a buffer.

    Attributes:
        goals: How many to store for each step. `None` stores the sample's own, if it has any.
        goal_key: The key of `obs` whose packing the goal shares, if the goal matches that part.
    """

    pack: PyTree
    chunk_steps: int | None
    goals: int | None
    goal_key: Key | None
    codec: CodecChoice = "auto"


class Ours:
    """Builds and fills buffers, one after another, from the same steps."""

    def __init__(self, steps: Steps, setup: Setup) -> None:
        self._steps, self._setup = steps, setup
        self._packed: dict[tuple[int, int], Segment] = {}
        self._buffer: EpisodeBuffer | None = None

    def start(self, length: int) -> None:
        steps, setup, known = self._steps, self._setup, None
        if setup.goals is None and REMAPS in steps.columns:
            known = steps.whole(REMAPS)
        k = setup.goals or 0 if known is None else known.shape[-1]
        options: Any = {"achieved": setup.goal_key, "k": k or 1, "remaps": bool(k)}
        goals = _Goals(_never_called, known, jit=False, **options)  # So it is not traced either.
        # A chunk is at most an eighth of the capacity, and must not be shorter than in a real run.
        least = 8 * max(setup.chunk_steps or 0, _DEFAULT_CHUNK_STEPS)
        self._buffer = EpisodeBuffer(
            max(length, least) * steps.lanes,
            autoreset="same_step",
            relabel=goals,
            pack=setup.pack,
            chunk_steps=setup.chunk_steps,
            codec=setup.codec,
            queue_bytes=2**24,
            seed=0,  # The stored goals take bytes too.
            check_final_obs=False,  # It only measures.
        )

    def add(self, start: int, stop: int) -> None:
        assert self._buffer is not None
        segment = self._packed.get((start, stop)) or self._segment(start, stop)
        # Packing is slow on a CPU, so cache it. "auto" needs a raw first segment to plan from.
        if self._setup.pack and start and (start, stop) not in self._packed:
            segment = self._packed[start, stop] = jax.device_get(self._buffer.pack(segment))
        self._buffer.add(segment, copy=False, timeout=None)
        if not start:
            self._buffer.wait(None)  # The first may compile, which must not count as a slow fill.

    def finish(self) -> None:
        assert self._buffer is not None
        self._buffer.truncate()  # Running episodes have no goals yet.

    def release(self) -> object:
        """Closes the buffer, which frees its writer's working memory, and returns it."""
        buffer, self._buffer = self._buffer, None
        assert buffer is not None
        buffer.close()
        allocator.give_back()
        return buffer

    def stored_bytes(self, scratch: Path) -> int:
        """Returns the size of the saved store, in which even part-filled chunks are compressed."""
        assert self._buffer is not None
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            self._buffer.save(folder)
            return read_summary(locate(folder)).stats.stored_bytes

    def _segment(self, start: int, stop: int) -> Segment:
        steps = self._steps

        def tree(field: str, read: Any = steps.read) -> PyTree:
            structure = trees.flatten(trees.stand_in(steps.trees[field]))[1]
            return structure.unflatten(read(name, start, stop) for name in steps.leaves[field])

        flags = steps.read(TERMINATED, start, stop), steps.done(start, stop)
        fields = {field: tree(field) for field in steps.trees}
        segment = Segment(terminated=flags[0], truncated=flags[1], **fields)
        has_finals = FINAL_ROW in steps.columns
        return replace(segment, final_obs=tree("obs", steps.final)) if has_finals else segment
