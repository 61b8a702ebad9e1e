"""Reads all that some selected rows need from one store, their goals included."""

from typing import NamedTuple, Self

import numpy as np

from stitcher._src.base.arrays import Floats, HostArray, Ints, Mask
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.locations import Locations, locate, read_leaves
from stitcher._src.index.names import SEGMENTS, recurrent_array, steps_array
from stitcher._src.index.schema import Field, Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read import widths
from stitcher._src.read.provider import StoreSnapshot
from stitcher._src.read.request import BatchSpec
from stitcher._src.read.selectors.selector import Selection
from stitcher._src.read.sequences import plan_sequences
from stitcher._src.read.stored_batch import StoredBatch
from stitcher._src.relabel.relabeler import GOAL_NUMBERS, Goals, Relabeler
from stitcher._src.relabel.transitions import Origin, RowFlags
from stitcher_storage.pieces import join

NUMBERS_A_ROW = 2 + GOAL_NUMBERS


class RowRandom(NamedTuple):
    """The numbers in [0, 1) that decide each row of a batch.

    Every row takes the same count of them. So the batches of a seed do not depend on how many are
    drawn at once.

    Attributes:
        row: `[N]`: which row it is.
        relabel: `[N]`: whether it is relabeled.
        goal: `[N, GOAL_NUMBERS]`: which goal it then gets.
    """

    row: Floats
    relabel: Floats
    goal: Floats

    @classmethod
    def draw(cls, random: RandomStream, rows: int) -> Self:
        numbers = random.uniform(rows, NUMBERS_A_ROW)
        return cls(numbers[:, 0], numbers[:, 1], numbers[:, 2:])

    def take(self, rows: Ints | slice) -> "RowRandom":
        return RowRandom(self.row[rows], self.relabel[rows], self.goal[rows])


def gather(
    store: StoreSnapshot,
    rows: Selection,
    random: RowRandom,
    spec: BatchSpec,
    length: int,
    *,
    schema: Schema,
    relabel: Relabeler | None,
    unfinished: bool,
) -> StoredBatch:
    """Reads the rows, or the sequences of `length` that begin at them, and draws their goals.

    Args:
        schema: The form to give them, from `widths`.
    """
    snapshot, (episode, time, _) = store.snapshot, rows
    reads = Reads(snapshot, len(time), schema)
    has_next = time < episode.last_state
    goals = draw_goals(snapshot, relabel, rows, has_next, random)
    goal_index = batch_index(store, goals.episode, goals.time)
    origin = Origin(goals.relabeled, batch_index(store, episode, time), goal_index)

    if spec.is_plain:
        here, after = locate(snapshot, episode, time), locate(snapshot, episode, time + 1, has_next)
        batch = StoredBatch(
            origin,
            RowFlags(has_next, *snapshot.endings(episode, time)),
            obs=reads.order(schema.obs, here),
            action=reads.order(schema.action, here),
            reward=reads.order(schema.reward, here),
            goal=reads.order(schema.goal, here),
            extras=reads.order(schema.extras, here),
            next_obs=reads.order(schema.obs, after),
        )
    else:
        plan = plan_sequences(snapshot, rows, spec, length, unfinished=unfinished)
        batch = StoredBatch(
            origin,
            plan.info,
            obs=reads.order(schema.obs, plan.frames, with_time=True),
            action=reads.order(schema.action, plan.rows, with_time=True),
            reward=reads.order(schema.reward, plan.rows, with_time=True),
            goal=reads.order(schema.goal, plan.rows, with_time=True),
            extras=reads.order(schema.extras, plan.rows, with_time=True),
            has_frame=plan.has_frame,
            state=read_recurrent_state(snapshot, rows) if spec.start == "segment" else None,
        )
    if relabel and (field := relabel.goal_field(schema)):
        at_goal = locate(snapshot, goals.episode, goals.time, goals.relabeled)
        batch = batch._replace(goal_state=reads.order(field, at_goal))
    if goals.ids is not None:
        batch = batch._replace(goal_ids=goals.ids.astype(np.int32))
    reads.run()
    return batch


def draw_goals(
    snapshot: Snapshot,
    relabel: Relabeler | None,
    rows: Selection,
    has_next: Mask,
    random: RowRandom,
) -> Goals:
    """Decides which rows are relabeled, and draws their goals."""
    if relabel is None:
        return Goals(np.zeros_like(has_next), rows.episode, rows.time)
    may_keep = snapshot.finished.has_own_goals or snapshot.schema.stale_rewards
    chance = relabel.relabel_chance if may_keep else 1
    wanted = has_next & (random.relabel < chance)
    return relabel.draw_goals(snapshot, rows.episode, rows.time, wanted, random.goal)


def batch_index(store: StoreSnapshot, episode: EpisodeRanges, time: Ints) -> HostArray:
    """`Batch.index`: the time, the lane, and the step within the episode."""
    index = np.empty((*time.shape, 3), np.int32)
    index[..., 0], index[..., 1] = time, episode.lane + store.first_lane
    index[..., 2] = time - episode.start
    return index


def read_recurrent_state(snapshot: Snapshot, rows: Selection) -> list[HostArray]:
    """The states that were stored before these rows, each of which begins a segment."""
    first = snapshot.arrays[SEGMENTS].stop - len(snapshot.segment_starts)
    segment = first + np.searchsorted(snapshot.segment_starts, rows.time)
    arrays = (snapshot.arrays[recurrent_array(leaf)] for leaf in snapshot.schema.state.leaves)
    return [array.read(segment, rows.episode.lane) for array in arrays]


class _Order(NamedTuple):
    """Values of one leaf to read into `result[position]`, with the leading axes `shape`."""

    at: Locations
    shape: tuple[int, ...]
    result: list[HostArray]
    position: int


class Reads:
    """Collects the reads of a batch, to make them in one call that decodes each chunk once."""

    def __init__(self, snapshot: Snapshot, rows: int, schema: Schema) -> None:
        self._snapshot, self._rows, self._schema = snapshot, rows, schema
        self._orders: dict[str, list[_Order]] = {}

    def order(self, field: Field, at: Locations, *, with_time: bool = False) -> list[HostArray]:
        """A list that `run` fills with the field's leaves at these locations."""
        result = [np.empty(0)] * len(field.leaves)
        shape = (self._rows, -1) if with_time else (self._rows,)
        for position, leaf in enumerate(field.leaves):
            self._orders.setdefault(leaf.name, []).append(_Order(at, shape, result, position))
        return result

    def run(self) -> None:
        wanted, targets = [], []
        for leaf, target in zip(self._snapshot.schema.leaves, self._schema.leaves, strict=True):
            orders = self._orders[leaf.name]
            # A row and the next mostly share a chunk, unless each has its own.
            shared = self._snapshot.arrays[steps_array(leaf)].layout.chunk_rows > 1
            for together in [orders] if shared else [[x] for x in orders]:
                wanted.append((leaf, _joined([order.at for order in together])))
                targets.append((target, together))
        results = read_leaves(self._snapshot, wanted)
        for (leaf, at), (target, orders), values in zip(wanted, targets, results, strict=True):
            if leaf.patched:
                values = widths.convert(values, at.present, leaf, target)
            start = 0
            for order in orders:
                part = values[start : (start := start + len(order.at.time))]
                order.result[order.position] = part.reshape(*order.shape, *part.shape[1:])


def _joined(parts: list[Locations]) -> Locations:
    return parts[0] if len(parts) == 1 else Locations(*map(join, zip(*parts, strict=True)))
