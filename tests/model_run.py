"""Runs a buffer beside the plain model, on data that carries its lane and step."""

import copy
import functools
import json
import math
import tempfile
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import stitcher
from helpers import draw
from model import Model
from stitcher._src.relabel.relabeler import Goals, Relabeler, TrajectoryGoals
from stitcher._src.relabel.scoring import GoalFunction, score_with
from stitcher.packing import Bits, OneHot, Patched

BATCH = 2048
STRATEGIES = [None, "future", "final", "episode", "random", "no remaps", "two ahead"]


def picture(ids):
    """72 bits that spell out a state, which make rows large enough for chunks of one lane."""
    bits = np.arange(24, dtype=np.int32)[(None,) * ids.ndim]
    return ((ids[..., None] >> bits) & 1).astype(np.float32)


PICTURES = {
    "raw": {},
    "packed": {"pack": {"picture": Bits()}},
    "overflowing": {"pack": {"picture": Patched(OneHot(), 2)}},
    "derived": {"derive": {"picture": lambda obs: picture(obs["id"])}},
}
WARNINGS = "ignore:Segments have no final_obs", "ignore:Episodes out", "ignore:The packing of"


def for_each_agent(x):
    """As many agents as some runs have lanes, steps in a return and frames in a stack."""
    return x.__array_namespace__().stack([x, 1 - x, 4 * x], axis=-1)


REWARDS = {
    "one": lambda x: x,
    "shaped": for_each_agent,
    "tree": lambda x: {"team": x + 2, "agents": [for_each_agent(x), -x[..., None]]},
}


def reward_fn(achieved, goal, extras, rewards="one"):
    """Depends on all three arguments, and on their order."""
    number = 3 * achieved[:, 1] - goal[:, 1] + 1000 * extras["cost"]
    return REWARDS[rewards](number.astype(np.float32))


@dataclass(frozen=True, eq=False)
class TwoAhead(Relabeler):
    """All that a new relabeler takes. Its goal is s_{t+2}, or the episode's last state."""

    done_fn: GoalFunction | None = None
    jit: bool = True
    rewards: str = "one"
    achieved, desired, k, fraction, strategy_name = "id", None, 3, None, "two ahead"

    def draw_goals(self, snapshot, episode, time, wanted, uniform):
        ahead = np.minimum(time + 2, episode.last_state)
        return Goals(wanted, episode, np.where(wanted, ahead, time))

    def draw_in_trajectories(self, rows, uniform):
        ahead = jnp.clip(rows.last, rows.time + 1, rows.time + 2)
        goal = rows.next_obs["id"][rows.lane, ahead - 1]
        return TrajectoryGoals(rows.has_next, goal, ahead, rows.lane, rows.start)

    def score(self, rows):
        rewards = functools.partial(reward_fn, rewards=self.rewards)
        return score_with(rows, rewards, self.done_fn, goal_ends_episode=False)


@functools.cache
def relabeler(strategy, rewards, **options):
    if strategy == "two ahead":
        return TwoAhead(rewards=rewards, **options)
    options |= {"remaps": False} if strategy == "no remaps" else {"strategy": strategy}
    function = functools.partial(reward_fn, rewards=rewards)
    return strategy and stitcher.Hindsight(function, achieved="id", k=3, **options)


@dataclass(kw_only=True)
class Run:
    lanes: int
    reset: str
    strategy: str | None
    own_goals: bool
    unfinished: bool
    pictures: str
    rewards: str
    capacity: int
    prioritize: float | None
    codec: str
    path: str | None = None
    pool_rows: int = 0  # With any, batches come from a pool of that size.
    even_adds: float = math.inf  # So many adds name no lanes. Most of the later ones name some.

    def start(self):
        next_step, final_obs = self.reset == "next_step", self.reset == "final_obs"
        self.model = Model(self.lanes, next_step=next_step, final_obs=final_obs)
        self.floor, self.saved = [0] * self.lanes, None
        self.on_disk = None  # The model and the floor of a store that was opened and not written.
        self.open(resume=False)

    def open(self, resume):
        self.buffer = stitcher.EpisodeBuffer(
            self.capacity,
            autoreset="next_step" if self.reset == "next_step" else "same_step",
            relabel=self.relabel(),
            prioritize=self.prioritize,
            **PICTURES[self.pictures],
            unfinished=self.unfinished,
            codec=self.codec,
            path=self.path,
            resume=resume,
            shrink=True,
        )

    def relabel(self):
        return relabeler(self.strategy, self.rewards)

    def stored_reward(self, time):
        return REWARDS[self.rewards](np.asarray(np.float32(time) / 2))

    def own_goal(self, ids):
        return -ids

    def add(self, steps, rate, seed):
        rng = np.random.default_rng(seed)
        named = self.choose_lanes(rng) if steps else None
        lanes = np.arange(self.lanes) if named is None else named
        terminated, truncated = rng.random((2, steps, len(lanes))) < rate
        time = np.array(self.model.times)[lanes] + np.arange(steps)[:, None]
        lane = np.broadcast_to(lanes, time.shape)
        ids = np.stack([lane, time, np.ones_like(time)], -1).astype(np.int32)
        finals = ids + np.array([0, 1, 1], np.int32)
        final_obs = {"id": finals, "picture": picture(finals)}
        for leaf in final_obs.values():
            leaf[~(terminated | truncated)] = -7  # Never to be read, and it would not pack.
        segment = stitcher.Segment(
            obs={"id": ids, "picture": picture(ids)},
            action=(time * 100 + lane).astype(np.int32),
            reward=self.stored_reward(time),
            terminated=terminated,
            truncated=truncated,
            final_obs=final_obs if self.reset == "final_obs" else None,
            goal=self.own_goal(ids) if self.own_goals else None,
            extras={"cost": lane.astype(np.int32)},
            state=self.state(),
        )
        self.buffer.add(segment, lanes=named)
        if named is not None:
            self.model.even_rows = min(self.model.even_rows, len(self.model.arrivals))
        self.on_disk = None if steps else self.on_disk
        for dead, cut in zip(terminated, truncated, strict=True):
            endings = np.where(dead, "terminated", np.where(cut, "truncated", ""))
            for one, ending in zip(lanes.tolist(), endings.tolist(), strict=True):
                self.model.step_lane(one, ending or None)
            self.model.time += 1

    def choose_lanes(self, rng):
        """Some in any order, of which the higher ones are slower. Or `None`, for all."""
        self.even_adds -= 1
        if self.even_adds >= 0 or rng.random() < 0.1:
            return None
        lanes = np.flatnonzero(rng.random(self.lanes) < 0.9 / (1 + np.arange(self.lanes) % 4))
        return rng.permutation(lanes) if len(lanes) else rng.integers(self.lanes, size=1)

    def add_singly(self, calls, rate, seed):
        for i in range(calls):
            self.add(1, rate, seed + i)

    def state(self):
        return None

    def truncate(self, lanes=None):
        self.buffer.truncate(lanes=lanes)
        self.model.truncate(lanes)

    def floor_now(self):
        return self.model.times_before(self.buffer.stats().steps)

    def reopen(self, steps, spare_path):
        self.check()
        if self.path is None:
            self.path = spare_path
            self.buffer.save(self.path)
        self.close()
        self.check_episodes(stitcher.open(self.path, derive=PICTURES[self.pictures].get("derive")))
        self.capacity = steps * self.lanes
        self.open(resume=True)
        if self.buffer.stats().steps == sum(self.model.times) - sum(self.floor):
            self.on_disk = None
        self.model.truncate()

    def close(self):
        self.buffer.close()
        self.model, self.floor = self.on_disk or (self.model, self.floor)
        self.on_disk = copy.deepcopy(self.model), self.floor

    def checkpoint(self):
        token = json.dumps(self.buffer.checkpoint())
        self.saved, self.on_disk = (token, copy.deepcopy(self.model), self.floor_now()), None

    def roll_back(self):
        if self.saved and self.path:
            self.check()
            self.close()
            self.open(resume=json.loads(self.saved[0]))
            self.model, self.floor = copy.deepcopy(self.saved[1:])  # No step of it is lost.

    def check(self):
        self.buffer.wait()
        stats, model = self.buffer.stats(), self.model
        floor = self.floor_now()
        assert stats.added_steps == sum(model.times)
        assert stats.steps >= min(self.capacity, sum(model.times) - sum(self.floor))
        assert stats.steps < self.capacity * 1.25 + self.lanes
        assert sum(floor) >= sum(self.floor)
        self.floor = floor
        assert stats.episodes == len(model.held(floor))
        assert stats.pending_steps == sum(
            model.times[e.lane] - max(e.start, floor[e.lane]) for e in model.unfinished()
        )
        self.check_episodes(self.buffer.episodes, remaps=True)
        needs_next = bool(self.strategy) and not self.own_goals
        expected = model.transitions(floor, unfinished=self.unfinished, needs_next=needs_next)
        assert len(self.buffer) == len(expected)
        self.check_sampling(expected)

    def draw(self, size, gamma=1.0, **form):
        if not self.pool_rows:
            return draw(self.buffer, size, gamma=gamma, **form)
        pool = self.buffer.pool(self.pool_rows, **form)
        pool = self.buffer.refill(pool, self.pool_rows // 3)
        return jax.device_get(pool.sample(jax.random.key(self.model.time), size, gamma))

    def check_sampling(self, expected):
        if expected:
            self.check_batch(self.draw(BATCH, gamma=0.5), expected)
        else:
            with pytest.raises(stitcher.NotReady):
                self.draw(BATCH)

    def check_episodes(self, episodes, remaps=False):
        held = self.model.held(self.floor)
        assert len(episodes) == len(held)
        ids = {id(episode): i for i, episode in enumerate(self.model.finished)}
        for i, (episode, expected) in enumerate(zip(episodes, held, strict=True)):
            evicted = max(self.floor[expected.lane] - expected.start, 0)
            assert (episode.id, episode.lane) == (ids[id(expected)], expected.lane)
            assert (episode.start, episode.evicted) == (expected.start + evicted, evicted)
            assert episode.length == expected.rows - evicted
            assert episode.terminated == (expected.ending == "terminated") != episode.truncated
            if i % max(len(held) // 8, 1):
                continue
            states = np.array(expected.states[evicted:], np.int32)
            assert np.array_equal(episode.obs["picture"], picture(states[: episode.length]))
            assert (episode.final_obs is not None) == expected.has_final
            if expected.has_final:
                assert np.array_equal(episode.final_obs["id"], states[-1])
            if remaps and self.strategy == "future":
                goals, row = np.asarray(episode.remaps), np.arange(episode.length)[:, None]
                valid = (goals > row) & (goals < len(states))
                assert np.where(row + 1 < len(states), valid, goals == -1).all()

    def check_batch(self, batch, expected):
        seen = self.check_rows(batch, expected)
        if len(expected) <= BATCH // 20 and not 0 < self.pool_rows < BATCH:
            assert seen == expected.keys()

    def check_rows(self, batch, expected):
        """Asserts that every row is one of these transitions, and gives those that came."""
        assert np.array_equal(batch.obs["picture"], picture(batch.obs["id"]))
        assert np.array_equal(batch.next_obs["picture"], picture(batch.next_obs["id"]))
        lane, time, _ = batch.obs["id"].T
        assert np.array_equal(batch.action, time * 100 + lane)
        assert np.array_equal(batch.extras["cost"], lane)
        assert np.array_equal(batch.discount, np.where(batch.terminated, 0, 0.5))
        own = ~batch.relabeled
        assert_same_rows(batch.reward, self.stored_reward(time), own)
        if self.own_goals:
            assert np.array_equal(batch.goal[own], -batch.obs["id"][own])
        elif self.strategy:
            assert batch.relabeled.all()
        if self.strategy:
            reward = reward_fn(batch.next_obs["id"], batch.goal, batch.extras, self.rewards)
            assert_same_rows(batch.reward, reward, ~own)

        allowed, seen = {}, set()
        rows = jax.tree.map(np.ndarray.tolist, {**vars(batch), "obs": None, "next_obs": None})
        for i, state in enumerate(map(tuple, batch.obs["id"].tolist())):
            transition = expected[state]
            seen.add(state)
            assert tuple(batch.next_obs["id"][i]) == (transition.next or (0, 0, 0))
            assert rows["has_next"][i] == (transition.next is not None)
            assert rows["terminated"][i] == (transition.ending == "terminated")
            assert rows["truncated"][i] == (transition.ending == "truncated")
            assert rows["index"][i] == [state[1], state[0], transition.step]
            if rows["relabeled"][i]:
                if state not in allowed:
                    allowed[state] = self.model.goals(transition, self.strategy, self.floor)
                goal = rows["goal"][i]
                assert transition.next
                assert tuple(goal) in allowed[state]
                assert rows["goal_index"][i][:2] == [goal[1], goal[0]]
        return seen


def assert_same_rows(actual, expected, rows):
    assert jax.tree.all(
        jax.tree.map(lambda x, y: np.array_equal(x[rows], y[rows]), actual, expected)
    )


runs = functools.partial(
    st.builds,
    lanes=st.sampled_from([1, 2, 3, 19]),
    reset=st.sampled_from(["final_obs", "no_final_obs", "next_step"]),
    strategy=st.sampled_from(STRATEGIES),
    own_goals=st.booleans(),
    unfinished=st.booleans(),
    pictures=st.sampled_from(list(PICTURES)),
    rewards=st.sampled_from(["one", *REWARDS]),
    capacity=st.sampled_from([19, 20, 45, 150, 700, 10_000]),
    prioritize=st.sampled_from([None, None, 0.6]),
    codec=st.sampled_from(["auto", "lz4", "lz4", "zstd"]),
)
adds = st.tuples(
    st.just("add"),
    st.sampled_from([0, 1, 2, 3, 8, 17, 50]),
    st.sampled_from([0, 0.02, 0.1, 0.4, 1]),
    st.integers(0, 1000),
)
others = st.sampled_from(
    [("check",), ("truncate",), ("truncate", [2, 0]), ("checkpoint",), ("roll_back",)]
)
reopens = st.tuples(st.just("reopen"), st.sampled_from([1, 5, 40, 1000]))


def run_beside_model(run, on_disk, operations):
    with tempfile.TemporaryDirectory() as folder:
        run.path = folder if on_disk else None
        run.start()
        try:
            for name, *arguments in operations:
                getattr(run, name)(*arguments, *[folder] * (name == "reopen"))
            run.check()
        finally:
            run.buffer.close()


programs = st.lists(adds | adds | others | reopens, min_size=4, max_size=14)
single_adds = st.tuples(
    st.just("add_singly"), st.sampled_from([5, 40]), st.sampled_from([0, 0.1]), st.integers(0, 1000)
)
uneven_programs = st.lists(adds | single_adds | others | reopens, min_size=6, max_size=16)
uneven_runs = functools.partial(
    runs, lanes=st.sampled_from([2, 3, 3, 19]), even_adds=st.sampled_from([0, 0, 2])
)
