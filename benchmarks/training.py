"""What a learner feels: one small DQN on Craftax-Classic, fed by flashbax and by our buffer.

Each has a process of its own, the same worlds, and the same updates for each segment.
"""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import optax

import stitcher
from benchmarks.common import Workload, peak_bytes
from benchmarks.figures import Figure, interleaved
from benchmarks.recording import SEGMENT
from stitcher.rollouts import Collector

ENV = "Craftax-Classic-Symbolic-v1"
LANES, CAPACITY, BATCH, UPDATES, HIDDEN = 64, 1_000_000, 256, 8, 256
GAMMA, EXPLORATION = 0.99, 0.5
OPTIMIZER = optax.adam(3e-4)

Tree = Any


def values(weights: Tree, obs: jax.Array) -> jax.Array:
    for layer in weights[:-1]:
        obs = jax.nn.relu(obs @ layer)
    return obs @ weights[-1]


def policy(weights: Tree, obs: Tree, state: None, key: jax.Array) -> jax.Array:
    coin, die = jax.random.split(key)
    scores = values(weights, obs["symbolic"])
    random = jax.random.randint(die, (LANES,), 0, scores.shape[-1])
    return jnp.where(jax.random.uniform(coin, (LANES,)) < EXPLORATION, random, scores.argmax(-1))


class Agent:
    """Acts and learns. A subclass gives it a buffer."""

    def __init__(self, buffer: stitcher.EpisodeBuffer | None) -> None:
        env, key = stitcher.craftax.Env(ENV), jax.random.key(0)
        self.collector = Collector(buffer, env, policy, lanes=LANES, resets=4, key=key)
        sizes = pairwise([stitcher.craftax.packing(ENV).width, HIDDEN, HIDDEN, env.num_actions])
        weights = [jax.random.normal(key, size) / size[0] ** 0.5 for size in sizes]
        self.learner = weights, weights, OPTIMIZER.init(weights)

    def learn(self, learner: Tree, source: Tree, draws: Tree) -> Tree:
        """An update for each of `draws`."""
        weights, target, moments = learner

        def loss(weights: Tree, draw: Tree) -> jax.Array:
            obs, action, reward, discount, next_obs = self.batch(source, draw)
            taken = values(weights, obs)[jnp.arange(BATCH), action]
            ahead = values(target, next_obs).max(-1)
            return optax.huber_loss(taken, reward + discount * ahead).mean()

        def update(carry: Tree, draw: Tree) -> tuple[Tree, None]:
            change, moments = OPTIMIZER.update(jax.grad(loss)(carry[0], draw), carry[1])
            return (optax.apply_updates(carry[0], change), moments), None

        (weights, moments), _ = jax.lax.scan(update, (weights, moments), draws)
        return weights, optax.incremental_update(weights, target, 0.05), moments

    def batch(self, source: Tree, draw: Tree) -> tuple[jax.Array, ...]:
        raise NotImplementedError

    def iterate(self) -> None:
        """Collects a segment, and makes its updates."""
        raise NotImplementedError


class WithFlashbax(Agent):
    """Adding, drawing and learning are one program, and the buffer's state is donated."""

    def __init__(self) -> None:
        import flashbax

        super().__init__(None)
        self.buffer = flashbax.make_flat_buffer(CAPACITY, BATCH, BATCH, True, LANES)
        example = self._rows(self.collector.collect(self.learner[0]))
        self.state = jax.jit(self.buffer.init)(jax.tree.map(lambda x: x[0, 0], example))
        self.key, self._step = jax.random.key(1), jax.jit(self._step, donate_argnums=0)

    def batch(self, source: Tree, draw: Tree) -> tuple[jax.Array, ...]:
        pair = self.buffer.sample(source, draw).experience
        obs, action, reward, done = pair.first
        return obs, action, reward, GAMMA * ~done, pair.second[0]

    def iterate(self) -> None:
        segment = self.collector.collect(self.learner[0])
        self.state, self.learner, self.key = self._step(self.state, self.learner, self.key, segment)

    def _step(self, state: Tree, learner: Tree, key: jax.Array, segment: stitcher.Segment) -> Tree:
        state, keys = (
            self.buffer.add(state, self._rows(segment)),
            jax.random.split(key, UPDATES + 1),
        )
        return state, self.learn(learner, state, keys[1:]), keys[0]

    @staticmethod
    def _rows(x: stitcher.Segment) -> Tree:
        rows = x.obs["symbolic"], x.action, x.reward, x.terminated | x.truncated
        return jax.tree.map(lambda x: x.swapaxes(0, 1), rows)


class WithStitcher(Agent):
    """Batches come from `sample`, still packed. Like flashbax, it draws from running episodes."""

    def __init__(self) -> None:
        pack = {"symbolic": stitcher.craftax.packing(ENV)}
        options = {"autoreset": "same_step", "pack": pack, "unfinished": True}
        self.buffer = stitcher.EpisodeBuffer(CAPACITY, **options)
        super().__init__(self.buffer)
        self.collector.collect(self.learner[0])
        self.buffer.wait()
        self.learn = jax.jit(self.learn)

    def batch(self, source: Tree, draw: Tree) -> tuple[jax.Array, ...]:
        x = self.buffer.unpack(draw)
        return x.obs["symbolic"], x.action, x.reward, x.discount, x.next_obs["symbolic"]

    def iterate(self) -> None:
        self.collector.collect(self.learner[0])
        batches = self.buffer.sample((UPDATES, BATCH), gamma=GAMMA, unpack=False)
        self.learner = self.learn(self.learner, None, batches)
        self.buffer.wait()  # Or the loop would run ahead, and draw from no new steps.


AGENTS = {"flashbax": WithFlashbax, "stitcher": WithStitcher}
_agent: Agent | None = None  # That of this process.


def steps_a_second(name: str, segments: int) -> float:
    global _agent
    _agent = _agent or AGENTS[name]()
    start = time.perf_counter()
    for _ in range(segments):
        _agent.iterate()
    jax.block_until_ready(_agent.learner)
    return segments * SEGMENT * LANES / (time.perf_counter() - start)


def dqn(work: Workload) -> Iterator[Figure]:
    with ExitStack() as stack:
        spawn, segments = multiprocessing.get_context("spawn"), 20 * work.rounds
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in AGENTS}

        def run(name: str) -> float:
            return pools[name].submit(steps_a_second, name, segments).result()

        rates = interleaved({name: partial(run, name) for name in AGENTS}, 2 * work.rounds - 1)
        for name, pool in pools.items():
            yield Figure(f"DQN with {name}", rates[name], "steps/s")
            yield Figure("  peak memory", pool.submit(peak_bytes).result() / 1e6, "MB")
    ratio = rates["stitcher"] / rates["flashbax"]
    yield Figure("our steps a second over flashbax's", ratio, "x")
