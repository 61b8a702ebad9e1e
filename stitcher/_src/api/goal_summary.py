"""`goal_summary`: what relabeling does to the rows that a buffer or a sampler gives."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from tqdm import tqdm

from stitcher._src.api.engine import Engine
from stitcher._src.api.reader import Reader
from stitcher._src.base.arrays import Array, HostArray, Mask, PyTree, namespace
from stitcher._src.base.checks import check_int
from stitcher._src.base.dtypes import without_keys
from stitcher._src.base.random_stream import Purpose, RandomStream
from stitcher._src.base.segment import Batch
from stitcher._src.device.placement import no_mesh
from stitcher._src.index.schema import Schema
from stitcher._src.inspect.goal_counts import GoalCounts, ScoredGoals, check_names
from stitcher._src.inspect.goal_report import GoalSummary as GoalSummary
from stitcher._src.packing.packed import unpack_tree
from stitcher._src.read import programs
from stitcher._src.read.assemble import Drawn
from stitcher._src.read.deliver import deliver
from stitcher._src.read.gather import RowRandom
from stitcher._src.read.host_sampler import HostSampler, SafeFrom
from stitcher._src.read.request import Request
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.scoring import Outcome, ScoredRows
from stitcher_storage import Evicted

_BATCH_BYTES, _BATCH_ROWS = 2**24, 2**11  # The most that are drawn at once, counted unpacked.


def goal_summary(
    source: Reader,
    rows: int = 20_000,
    *,
    names: Sequence[str] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> GoalSummary:
    """Draws single transitions as `source.sample` does, and says what relabeling did to them.

    Priorities count, as they do there. It has random numbers of its own, and neither waits for a
    `RateLimit` nor counts toward it, so the source gives the same batches afterwards.

    Args:
        source: An `EpisodeBuffer` or a `Sampler`, with a `relabel`.
        rows: How many to draw. The standard error of a share of them is at most `0.5 / rows**0.5`.
        names: For goals that are ids, the name of each, such as `env.achievements`.
        seed: Decides the draws. They are the first that a source with that seed would make.
        progress: Whether to show a bar, if it takes more than a second.

    Raises:
        NotReady: There is nothing to draw.
        ValueError: The source relabels nothing, or `names` does not fit its goal set.
    """
    engine, relabel = _checked(source)
    rows, names, sampler = check_int("rows", rows, 1), check_names(names), engine.sampler
    random = RandomStream(check_int("seed", seed, 0, 2**64), Purpose.BATCHES)
    sampler.provider.poll()
    if (schema := engine.known_schema()) is None:
        raise sampler.not_ready(Request.of(1).spec)
    all_ids = _goal_ids(schema, relabel, names)
    row_bytes = sum(leaf.raw_bytes for leaf in (*schema.leaves, *schema.derived))
    request = Request.of(max(min(rows, _BATCH_ROWS, _BATCH_BYTES // row_bytes), 1), unpack=False)

    counts = GoalCounts(names, are_ids=all_ids is not None)
    firsts = range(0, rows, request.size)
    for first in tqdm(firsts, "Drawing goals", delay=1, leave=False, disable=not progress):
        attempt = partial(_draw, sampler, relabel, random, request)
        try:
            drawn, has_goal = attempt({})
        except Evicted:
            drawn, has_goal = sampler.retry(attempt)
        (batch,) = deliver([drawn], request, relabel)
        assert isinstance(batch, Batch)
        found = _describe(batch, has_goal, relabel, counts.are_ids)
        counts.add(jax.tree.map(partial(_head, rows - first), found))
    return counts.summary(rows, all_ids)


def _checked(source: object) -> tuple[Engine, Relabeler]:
    if not isinstance(source, Reader):
        raise TypeError(
            f"goal_summary takes an EpisodeBuffer or a Sampler, not a {type(source).__name__}. For "
            "a store or a selection, give stitcher.Sampler(it, relabel=...). For a mixture, give "
            "each of its sources in turn."
        )
    engine = source._engine  # noqa: SLF001
    engine.owner.check("goal_summary")
    if engine.sampler.relabel is None:
        raise ValueError(
            "This source has no `relabel`, so it draws no goals. To try some on the same steps, "
            "give stitcher.Sampler(..., relabel=...)."
        )
    return engine, engine.sampler.relabel


def _goal_ids(schema: Schema, relabel: Relabeler, names: list[str] | None) -> list[str] | None:
    """The name of every goal, if goals are ids into a mask."""
    if relabel.goal_field(schema) is not None:
        return None
    (count,) = schema.obs.part(relabel.achieved_key).outline().shape
    if names is not None and len(names) != count:
        raise ValueError(f"names has {len(names)} entries, for a set of {count} goals.")
    return names or [str(id) for id in range(count)]


def _draw(
    sampler: HostSampler,
    relabel: Relabeler,
    stream: RandomStream,
    request: Request,
    safe_from: SafeFrom,
) -> tuple[Drawn, Mask]:
    """`HostSampler.draw`, and for which of its rows the relabeler has a goal when it is asked."""
    with sampler.candidates(request.spec, safe_from) as candidates:
        schema = sampler.schema_for(candidates.stores, request)
        random = RowRandom.draw(stream, request.size)
        shares = candidates.select(random.row)
    has_goal = np.zeros(request.size, bool)
    for store, places, (episode, time, _) in shares:
        has_next, numbers = time < episode.last_state, random.goal[places]
        has_goal[places] = relabel.draw_goals(store.snapshot, episode, time, has_next, numbers)[0]
    stored = sampler.read(shares, random, request.spec, 1, schema)
    return sampler.to_trees(stored, schema), has_goal


@no_mesh()
def _describe(batch: Batch, has_goal: Mask, relabel: Relabeler, are_ids: bool) -> ScoredGoals:
    if relabel.jit:
        goal, reached = programs.run(_at_goal, batch, relabel, are_ids)
    else:
        goal, reached = _at_goal(jax.device_get(batch), relabel, are_ids)
    found: PyTree = batch.relabeled, has_goal, batch.index, batch.goal_index, goal, batch.reward
    return ScoredGoals._make(jax.device_get((*found, reached)))


def _at_goal(batch: Batch, relabel: Relabeler, are_ids: bool) -> tuple[PyTree, PyTree]:
    """Each row's goal, unpacked, and the reward that it would get if s_{t+1} held that goal."""
    goal = achieved = unpack_tree(batch.goal)
    if are_ids:
        mask: Array = unpack_tree(relabel.achieved_part(batch.next_obs))
        achieved = namespace(mask).ones_like(mask)
    stored, every = Outcome(batch.reward, batch.terminated, batch.truncated), batch.has_next | True
    reached = relabel.score(ScoredRows(stored, achieved, every, batch.extras, goal, goal, every))
    return jax.tree.map(without_keys, goal), reached.reward


def _head(rows: int, x: HostArray) -> HostArray:
    return x[:rows]
