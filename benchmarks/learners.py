"""Action chunks, and two goals a row as OGBench's learners need them.

OGBench's `GCDataset` is in its repository, not in its package. To run beside it:

    python -m benchmarks.learners path/to/ogbench/impls/utils/datasets.py
"""

import importlib.util
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import stitcher
from benchmarks.common import Workload, filled
from benchmarks.figures import Figure, latencies
from benchmarks.recording import ATARI, recording, segments

BATCH, GOAL_BATCH, GAMMA = 256, 1024, 0.99
EPISODES, STATES, WIDTH, ACTIONS = 1000, 1001, 29, 8  # The shapes of antmaze-large-navigate.
GCIQL = {
    "discount": GAMMA,
    "value_p_curgoal": 0.2,
    "value_p_trajgoal": 0.5,
    "value_p_randomgoal": 0.3,
    "value_geom_sample": True,
    "actor_p_curgoal": 0.0,
    "actor_p_trajgoal": 1.0,
    "actor_p_randomgoal": 0.0,
    "actor_geom_sample": False,
    "gc_negative": True,
    "p_aug": None,
    "frame_stack": None,
}


def chunks(work: Workload) -> Iterator[Figure]:
    """One observation and the next actions, beside a transition. Nothing is relabeled."""
    with stitcher.EpisodeBuffer(10**6, autoreset="same_step") as atari:
        for segment in segments(recording(ATARI, *work.sizes.get(ATARI, (8, 256)))):
            atari.add(segment)

    def chunked(buffer: stitcher.EpisodeBuffer, steps: int) -> Any:
        batch = buffer.sample(BATCH, only=["obs"])
        return batch, buffer.read(batch.index, offsets=range(steps), only=["action"])

    for name, buffer in (("Craftax", filled(work.packed, relabel=None)), ("Atari", atari)):
        cases: dict[Any, Any] = {steps: partial(chunked, buffer, steps) for steps in (8, 50)}
        times = latencies(cases | {"plain": partial(buffer.sample, BATCH)}, 3 * work.rounds, 50)
        yield Figure(f"{name}: sample {BATCH}", 1e3 * times["plain"], "ms")
        for steps in cases:
            ratio = times[steps] / times["plain"]
            yield Figure(f"  one frame and {steps} actions, over that", ratio, "x")


def reached(achieved: Any, goal: Any, extras: None) -> Any:
    return (achieved == goal).all(axis=-1)


def cost(achieved: Any, goal: Any, extras: None) -> Any:
    return reached(achieved, goal, extras).astype(np.float32) - 1


def two_goals(states: np.ndarray, actions: np.ndarray) -> stitcher.EpisodeBuffer:
    """GCIQL's goals. Unlike OGBench, it also takes an episode's last state as one."""
    strategy = {"current": 0.2, stitcher.geometric(GAMMA, clip=True): 0.5, "random": 0.3}
    value = stitcher.Hindsight(cost, done_fn=reached, strategy=strategy, reward_at="current")
    goals = {"actor": stitcher.Hindsight()}
    buffer = stitcher.EpisodeBuffer(10**7, autoreset="same_step", relabel=value, goals=goals)
    zeros = np.zeros(STATES - 1, np.float32)
    for obs, action in zip(states, actions, strict=True):
        buffer.add_episode(stitcher.Segment(obs[:-1], action[:-1], zeros, zeros, final_obs=obs[-1]))
    return buffer


def beside_ogbench(file: str) -> Iterator[Figure]:
    """Random walks of floats stand in for its data. Their first two columns say where they are."""
    spec = importlib.util.spec_from_file_location("ogbench_datasets", file)
    assert spec
    assert spec.loader
    theirs = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(theirs)
    rng = np.random.default_rng(0)
    states = rng.normal(size=(EPISODES, STATES, WIDTH)).astype(np.float32).cumsum(axis=1)
    states[..., 0], states[..., 1] = np.mgrid[:EPISODES, :STATES]
    actions = rng.uniform(-1, 1, (EPISODES, STATES, ACTIONS)).astype(np.float32)
    step = np.tile(np.arange(STATES), EPISODES)
    rows = {"observations": states.reshape(-1, WIDTH), "actions": actions.reshape(-1, ACTIONS)}
    rows |= {"terminals": np.float32(step >= STATES - 2), "valids": np.float32(step < STATES - 1)}
    dataset = theirs.GCDataset(theirs.Dataset.create(**rows), GCIQL)
    buffer = two_goals(states, actions)

    ours, other = buffer.sample(10**6, to="numpy"), dataset.sample(10**6)
    names = "observations", "value_goals", "actor_goals", "rewards", "masks"
    found = ours.obs, ours.goal, ours.goals["actor"].goal, ours.reward, ours.discount
    for whose, arrays in (("ours", found), ("OGBench", [other[name] for name in names])):
        yield from _statistics(whose, *arrays)

    on_device = jax.jit(lambda batch: batch)  # As a learner's update would take it.
    cases = {
        "OGBench, NumPy": partial(dataset.sample, GOAL_BATCH),
        "ours, NumPy": partial(buffer.sample, GOAL_BATCH, to="numpy"),
        "OGBench, on the device": lambda: on_device(dataset.sample(GOAL_BATCH)),
        "ours, on the device": partial(buffer.sample, GOAL_BATCH),
    }
    times = latencies(cases, 9, 100)
    with buffer.batches(GOAL_BATCH) as batches:  # Long runs, so that none lives on its head start.
        runs = latencies({"batches": lambda: [next(batches).reward for _ in range(500)]}, 9, 1)
    times["ours, on the device from batches"] = runs["batches"] / 500
    for name, time in times.items():
        yield Figure(f"{GOAL_BATCH} rows with two goals: {name}", 1e3 * time, "ms")
    for place in ("NumPy", "on the device", "on the device from batches"):
        best = min(times[f"OGBench, {place.removesuffix(' from batches')}"].rounds)
        ratio = times[f"ours, {place}"] / best
        yield Figure(f"  {place}, over OGBench's best round", ratio, "x")


def _statistics(
    whose: str, obs: Any, value: Any, actor: Any, reward: Any, mask: Any
) -> Iterator[Figure]:
    yield Figure(f"{whose}: rows with a reward of 0", 100 * (reward == 0).mean(), "%")
    yield Figure(f"{whose}: rows with a mask of 0", 100 * (mask == 0).mean(), "%")
    for name, goal in (("value", value), ("actor", actor)):
        steps = (goal[:, 1] - obs[:, 1])[is_own := goal[:, 0] == obs[:, 0]]
        yield Figure(f"{whose}: {name} goals of the row's episode", 100 * is_own.mean(), "%")
        yield Figure("  their mean distance", float(steps.mean(dtype=float)), "steps")
        for share in (50, 90):
            yield Figure(f"  its {share}th percentile", float(np.percentile(steps, share)), "steps")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for figure in beside_ogbench(sys.argv[1]):
        print(figure, flush=True)
