"""Cuts stretches out of one store, draws their rows' goals, and reads them."""

import numpy as np

from stitcher._src.base.arrays import Floats, HostArray, Ints, Mask
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.locations import locate
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.gather import (
    Reads,
    RowRandom,
    batch_index,
    draw_goals,
    read_recurrent_state,
)
from stitcher._src.read.pool.layout import PoolLayout, Stretches
from stitcher._src.read.provider import StoreSnapshot
from stitcher._src.read.selectors.full_windows import Full
from stitcher._src.read.selectors.selector import Selection
from stitcher._src.read.sequences import along_lanes, step_flags


def read_stretches(
    store: StoreSnapshot,
    rows: Selection,
    random: RandomStream,
    layout: PoolLayout,
    *,
    unfinished: bool,
) -> Stretches:
    """A stretch around each of these rows."""
    snapshot, count, spec = store.snapshot, len(rows.time), layout.spec
    schema, reads = layout.schema, Reads(snapshot, count, layout.schema)
    episode, time, exists = _cut(snapshot, rows, random.uniform(count, 1), layout, unfinished)
    known = exists & (time <= episode.last_state)
    valid = exists & (time < snapshot.finished.drawable_stop(episode))
    flags = step_flags(snapshot, episode, time, valid)

    middle = np.s_[:, layout.before : layout.before + layout.stretch_rows]
    can_start = valid[middle] & (time[middle] >= spec.first_time(snapshot.oldest_step))
    if full := Full.of(spec.window, relabels=layout.relabel is not None):
        limit = full.limit(snapshot, episode.take(middle), unfinished=unfinished)
        can_start &= time[middle] < limit
    flat = Selection(EpisodeRanges(*map(np.ravel, episode.take(middle))), time[middle].ravel())
    has_next = np.ravel(can_start & flags.has_next[middle])
    numbers = RowRandom.draw(random, can_start.size)
    goals = draw_goals(snapshot, layout.relabel, flat, has_next, numbers)

    def by_stretch(x: HostArray) -> HostArray:
        return x.reshape(*can_start.shape, *x.shape[1:])

    states, steps = locate(snapshot, episode, time, known), locate(snapshot, episode, time, valid)
    stretches = Stretches(
        size=can_start.sum(axis=1, dtype=np.int32),
        starts=np.argsort(~can_start, kind="stable").astype(layout.shapes(1).starts.dtype),
        index=batch_index(store, episode, time),
        flags=np.stack(flags, axis=-1),
        known=known,
        obs=reads.order(schema.obs, states, with_time=True),
        action=reads.order(schema.action, steps, with_time=True),
        reward=reads.order(schema.reward, steps, with_time=True),
        goal=reads.order(schema.goal, steps, with_time=True),
        extras=reads.order(schema.extras, steps, with_time=True),
        relabeled=by_stretch(goals.relabeled),
        goal_index=by_stretch(batch_index(store, goals.episode, goals.time)),
        goal_ids=None if goals.ids is None else by_stretch(goals.ids.astype(np.int32)),
        state=read_recurrent_state(snapshot, rows) if spec.start == "segment" else None,
    )
    if layout.relabel and (field := layout.relabel.goal_field(schema)):
        at_goal = locate(snapshot, goals.episode, goals.time, goals.relabeled)
        stretches = stretches._replace(goal_state=reads.order(field, at_goal, with_time=True))
    reads.run()
    return stretches


def _cut(
    snapshot: Snapshot, rows: Selection, uniform: Floats, layout: PoolLayout, unfinished: bool
) -> tuple[EpisodeRanges, Ints, Mask]:
    """`[N, S]`: the episode and the time of each position, and whether it exists.

    Each row lands on one of its stretch's R middle positions, by its number in `uniform`.
    """
    offset = layout.before + (uniform * layout.stretch_rows).astype(np.int64)
    steps = np.arange(layout.positions) - offset
    if layout.spec.window and layout.spec.window.across:
        return along_lanes(snapshot, rows, steps, unfinished=unfinished)
    # Any episode may follow another. In the order of the index, closed to a ring, no stretch has
    # a gap, however few steps each lane holds.
    states = snapshot.finished.states + (snapshot.running.states if unfinished else 0)
    positions = snapshot.state_positions(rows.episode, rows.time)[:, None] + steps
    episode, time = snapshot.find_states(positions % states)
    return episode, time, np.ones_like(time, bool)
