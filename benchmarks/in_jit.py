"""A whole DQN in one jitted program, through `in_jit` and through flashbax."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

import stitcher
from benchmarks.common import Workload
from benchmarks.figures import Figure, interleaved, seconds
from examples import jit_dqn as dqn

KEY = jax.random.key(0)


def step_by_step(replay: Any, key: jax.Array, steps: int) -> jax.Array:
    """PureJaxRL's loop: each step adds a row, and draws a batch. `replay` has `init` and `step`."""

    def iterate(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        (actor, learner, state), (act_key, draw_key) = carry, jax.random.split(key)
        actor, row = dqn.act(learner[0], actor, act_key)
        state, batch = replay.step(state, row, draw_key)
        learns = actor[2] > dqn.LEARNING_STARTS
        learner = jax.lax.cond(learns, dqn.update, lambda *x: x[0], learner, *batch)
        return (actor, dqn.with_target(learner, actor[2]), state), row.terminated | row.truncated

    actor, learner = (*dqn.ENV.reset(key), 0), dqn.new_learner(key)
    carry = actor, learner, replay.init(dqn.act(learner[0], actor, key)[1])
    return jax.lax.scan(iterate, carry, jax.random.split(key, steps // dqn.LANES))[1].sum(-1)


class Flashbax:
    def __init__(self) -> None:
        import flashbax

        sizes = dqn.CAPACITY, dqn.BATCH, dqn.BATCH
        self._buffer = flashbax.make_flat_buffer(*sizes, add_batch_size=dqn.LANES)

    def init(self, row: stitcher.Segment) -> Any:
        return self._buffer.init(jax.tree.map(lambda x: x[0], self._kept(row)))

    def step(self, state: Any, row: stitcher.Segment, key: jax.Array) -> tuple[Any, Any]:
        state = self._buffer.add(state, self._kept(row))
        pairs = self._buffer.sample(state, key).experience
        obs, action, reward, done = pairs.first
        return state, (obs, action, reward, dqn.GAMMA * (1 - done), pairs.second[0])

    def _kept(self, row: stitcher.Segment) -> Any:
        return row.obs, row.action, row.reward, row.terminated | row.truncated


class EachStep:
    """The port that changes least."""

    def __init__(self, buffer: stitcher.EpisodeBuffer) -> None:
        self._buffer = buffer.in_jit

    def init(self, row: stitcher.Segment) -> None:
        self._buffer.truncate()

    def step(self, state: None, row: stitcher.Segment, key: jax.Array) -> tuple[None, Any]:
        self._buffer.add(jax.tree.map(lambda x: x[None], row))
        x, _ = self._buffer.sample(dqn.BATCH, gamma=dqn.GAMMA)
        return None, (x.obs, x.action, x.reward, x.discount, x.next_obs)


def training(work: Workload) -> Iterator[Figure]:
    """examples/jit_dqn.py, and the same agent fed step by step. Compiling is left out."""
    steps = 100_000 if work.rounds > 1 else 12_000
    options: Any = {"capacity": dqn.CAPACITY, "autoreset": "same_step"}
    with stitcher.EpisodeBuffer(**options) as pooled, stitcher.EpisodeBuffer(**options) as plain:
        agents = {
            "flashbax": partial(step_by_step, Flashbax()),
            "segments and a pool": partial(dqn.train, pooled.in_jit),
            "add and sample at each step": partial(step_by_step, EachStep(plain)),
        }
        programs = {name: jax.jit(partial(train, steps=steps)) for name, train in agents.items()}
        cases = {name: partial(seconds, partial(run, KEY)) for name, run in programs.items()}
        times = interleaved(cases, work.rounds)
    best = min(times.pop("flashbax").rounds)
    yield Figure(f"DQN for {steps:,} steps with flashbax, at its best", best, "s")
    for name, time in times.items():
        yield Figure(f"  time over that, with {name}", time / best, "x")
