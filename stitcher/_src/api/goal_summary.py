"""`goal_summary`: what relabeling does to the rows that a buffer or a sampler gives."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from tqdm import tqdm

from stitcher._src.api.reader import Reader, source_of
from stitcher._src.base.arrays import Array, Floats, HostArray, Mask, PyTree, namespace
from stitcher._src.base.checks import check_int
from stitcher._src.base.dtypes import without_keys
from stitcher._src.base.random_stream import Purpose, RandomStream
from stitcher._src.base.segment import Batch
from stitcher._src.device.placement import own_programs
from stitcher._src.index.schema import Schema
from stitcher._src.inspect.goal_counts import GoalCounts, ScoredGoals, check_names
from stitcher._src.inspect.goal_report import GoalSummary as GoalSummary
from stitcher._src.packing.packed import unpack_tree
from stitcher._src.read import programs
from stitcher._src.read.gather import NUMBERS_A_ROW
from stitcher._src.read.population import Population, SafeFrom
from stitcher._src.read.request import Request
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.scoring import Outcome, ScoredRows

_BATCH_BYTES, _BATCH_ROWS = 2**24, 2**11  # Limits for one batch. Bytes are counted unpacked.


def goal_summary(
    source: Reader,
    rows: int = 20_000,
    *,
    names: Sequence[str] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> GoalSummary:
    """Draws single transitions as `source.sample` does, and reports how they were relabeled.

    Priorities apply, as in `sample`. It uses its own random stream, and neither waits for a
    `RateLimit` nor counts toward it, so the source's later batches are unchanged.

    Args:
        source: An `EpisodeBuffer` or a `Sampler`, with a `relabel`.
        rows: How many to draw. The standard error of a share of them is at most `0.5 / rows**0.5`.
        names: For goals that are ids, the name of each, such as `env.achievements`.
        seed: Seeds the draws. They equal the first draws of a source with that seed.
        progress: Whether to show a bar, if it takes more than a second.

    Raises:
        NotReady: There is nothing to draw.
        ValueError: The source relabels nothing, or `names` does not fit its goal set.
    """
    population, relabel = _checked(source)
    rows, names = check_int("rows", rows, 1), check_names(names)
    random = RandomStream(check_int("seed", seed, 0, 2**64), Purpose.BATCHES)
    population.provider.poll()
    if (schema := population.provider.known_schema()) is None:
        raise population.not_ready(Request.of(1).spec)
    all_ids = _goal_ids(schema, relabel, names)
    row_bytes = sum(leaf.raw_bytes for leaf in (*schema.leaves, *schema.derived))
    request = Request.of(max(min(rows, _BATCH_ROWS, _BATCH_BYTES // row_bytes), 1), unpack=False)

    counts = GoalCounts(names, are_ids=all_ids is not None)
    firsts = range(0, rows, request.size)
    for first in tqdm(firsts, "Drawing goals", delay=1, leave=False, disable=not progress):
        numbers = random.uniform(request.size, NUMBERS_A_ROW)
        with own_programs():
            drawn = population.retrying(partial(_draw, population, relabel, request, numbers))
            found = _describe(*drawn, relabel, counts.are_ids)
        counts.add(jax.tree.map(partial(_head, rows - first), found))
    return counts.summary(rows, all_ids)


def _checked(source: object) -> tuple[Population, Relabeler]:
    if not isinstance(source, Reader) or source_of(source).shares:
        raise TypeError(
            f"goal_summary takes an EpisodeBuffer or a Sampler, not a {type(source).__name__}. For "
            "a store or a selection, give stitcher.Sampler(it, relabel=...). For a mixture, give "
            "each of its sources in turn."
        )
    source_of(source).check_caller("goal_summary")
    population = source_of(source).members[0]
    if population.relabel is None:
        raise ValueError(
            "This source has no `relabel`, so it draws no goals. To try some on the same steps, "
            "give stitcher.Sampler(..., relabel=...)."
        )
    if not population.relabel.gives_reward:
        raise ValueError("goal_summary counts rewards, so give this `relabel` a reward_fn.")
    return population, population.relabel


def _goal_ids(schema: Schema, relabel: Relabeler, names: list[str] | None) -> list[str] | None:
    """The name of every goal, if goals are ids into a mask."""
    if relabel.goal_field(schema) is not None:
        return None
    (count,) = schema.obs.part(relabel.achieved_key).outline().shape
    if names is not None and len(names) != count:
        raise ValueError(f"names has {len(names)} entries, for a set of {count} goals.")
    return names or [str(id) for id in range(count)]


def _draw(
    population: Population, relabel: Relabeler, request: Request, numbers: Floats, safe: SafeFrom
) -> tuple[Batch, Mask]:
    """Returns a batch, and a mask of the rows for which the relabeler can find a new goal."""
    choice = population.choose(request.spec, numbers, partial(population.plan, request), safe)
    has_goal = np.zeros(request.size, bool)
    for store, places, (episode, time, _) in choice.shares:
        has_next, own = time < episode.last_state, numbers[places, 2:]
        has_goal[places] = relabel.draw_goals(store.snapshot, episode, time, has_next, own)[0]
    batch = choice.plan.deliver(population.gather(choice, numbers)._replace(weight=None), request)
    assert isinstance(batch, Batch)
    return batch, has_goal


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
