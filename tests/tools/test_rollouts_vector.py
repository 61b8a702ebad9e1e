"""`OptimisticResetVecEnvWrapper`, and environments with one `done` in it and in a `Collector`."""

import copy
import dataclasses
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from counter_env import KEY, LANES, Counter, Log, chance
from stitcher.rollouts import Collector
from stitcher.rollouts import OptimisticResetVecEnvWrapper as Vector


class Params(NamedTuple):
    max_timesteps: int = 5


@dataclasses.dataclass(frozen=True)
class FrozenParams:
    max_timesteps: int


class State(NamedTuple):
    world: int
    timestep: int
    dead: bool


class Clocked:
    """`Counter` with one `done`, and its time limit in the parameters."""

    default_params = Params()

    def reset(self, key, params=None):
        obs, state = Counter().reset(key)
        return obs, State(*state, False)

    def step(self, key, state, action, params=None):
        state = State(state.world, state.timestep + 1, action == 1)
        done = self.is_over(state, params or self.default_params)
        return Counter().observe(state), state, 1.0, done, {}

    def is_over(self, state, params):
        limit = params["max_timesteps"] if isinstance(params, dict) else params.max_timesteps
        return state.dead | (state.timestep >= limit)


class Game(Clocked):
    """As Craftax."""

    is_terminal = Clocked.is_over


class Plain(Counter):
    """One `done`, no clock by name, and an `info` that is a function of the two flags."""

    def __init__(self, info=lambda terminated, truncated: None):
        self.info = info

    def step(self, key, state, action):
        *result, terminated, truncated, _ = super().step(key, state, action)
        return *result, (terminated | truncated).astype(float), self.info(terminated, truncated)


class Cut:
    """A wrapper that forwards no attribute, and ends episodes after 2 steps."""

    def __init__(self, env, **info):
        self.inner, self.reset, self.info = env, env.reset, info

    def step(self, *arguments):
        obs, state, reward, done, _ = self.inner.step(*arguments)
        return obs, state, reward, done.astype(bool) | (obs["time"] == 2), self.info


def check_rows(rows, limit=5):
    """Asserts that `[T, B]` rows are `Counter`'s, with both kinds of ending."""
    died, time = rows.action == 1, rows.obs["time"] + 1
    done = died | (time == limit)
    assert np.array_equal(rows.terminated, died)
    assert np.array_equal(rows.truncated & ~died, done & ~died)
    assert np.array_equal(rows.final_obs["time"], time)
    assert np.array_equal(rows.final_obs["world"], rows.obs["world"])
    assert np.array_equal(rows.obs["time"][1:], np.where(done, 0, time)[:-1])
    assert np.array_equal(rows.obs["world"][1:] != rows.obs["world"][:-1], done[:-1])
    assert died.any()
    assert (done & ~died).any()


def rollout(env, key, params=None):
    def step(carry, key):
        obs, state = carry
        action = chance(None, obs, None, jax.random.fold_in(key, 7))
        after, state, reward, done, info = env.step(key, state, action, params)
        ending = info["terminated"], info["truncated"], info["final_observation"]
        return (after, state), stitcher.Segment(obs, action, reward, *ending, extras=done)

    return jax.lax.scan(step, env.reset(key, params), jax.random.split(key, 30))[1]


@pytest.mark.parametrize(("env", "params"), [(Counter(), None), (Log(Game()), Params(3))])
def test_a_scan_for_each_seed_gives_whole_episodes(env, params):
    keys = jax.random.split(jax.random.PRNGKey(0))
    both = jax.device_get(jax.jit(jax.vmap(lambda k: rollout(Vector(env, 4, 2), k, params)))(keys))
    for seed in range(2):
        rows = jax.tree.map(lambda x, seed=seed: x[seed], both)
        check_rows(rows, 3 if params else 5)
        assert np.array_equal(rows.extras, rows.terminated | rows.truncated)
    assert len(set(both.obs["world"][:, 0].flat)) == 2 * LANES


def test_traced_params_may_differ_by_seed():
    run = jax.jit(jax.vmap(lambda params: rollout(Vector(Game(), LANES, 4), KEY, params)))
    both = jax.device_get(run(Params(np.array([2, 4]))))
    for seed, limit in enumerate([2, 4]):
        check_rows(jax.tree.map(lambda x, seed=seed: x[seed], both), limit)


def test_lanes_that_end_together_share_a_world_only_when_all_are_taken():
    traces = []

    class Traced(Game):
        def step(self, *arguments):
            traces.append(arguments)
            return super().step(*arguments)

    env = Vector(Log(Traced()), num_envs=8, reset_ratio=3)
    assert env.num_resets == 3
    first, start = env.reset(KEY)
    for ended in ([], [0, 1], [2, 5, 7], [0, 1, 2, 4, 7], range(8)):
        action = np.isin(np.arange(8), ended).astype(np.int32)
        obs, state, _, done, info = env.step(jax.random.key(1), start, action)
        done, worlds = np.asarray(done), np.asarray(obs["world"])
        assert np.array_equal(done, action)
        assert np.array_equal(worlds != np.asarray(first["world"]), done)
        assert np.array_equal(worlds, state.env_state.world)
        assert np.array_equal(state.returns, ~done)
        assert info["returns"].tolist() == [1] * 8
        counts = np.unique(worlds[done], return_counts=True)[1]
        assert len(counts) == min(len(ended), 3)
        assert not ended or np.ptp(counts) <= 1
    env.step(KEY, state, action)
    assert len(traces) == 1


@pytest.mark.parametrize("resets", [None, 12])
def test_a_collector_takes_five_values_under_a_logging_wrapper(resets):
    options = {"resets": resets, "extras_fn": lambda step: step.info["returns"]}
    collector = Collector(None, Log(Game()), chance, lanes=LANES, key=KEY, steps=9, **options)
    rows = jax.device_get(collector.collect())
    check_rows(rows)
    assert np.array_equal(rows.extras, rows.final_obs["time"])


def endings(env, params=None):
    """How two lanes end after 2 steps, of which one dies in the second: -, death or timeout."""
    env = Vector(env, 2, 1)
    _, state = env.reset(KEY, params)
    for action in ([0, 0], [0, 1]):
        _, state, _, _, info = env.step(KEY, state, np.array(action), params)
    flags = zip(info["terminated"].tolist(), info["truncated"].tolist(), strict=True)
    return ["death" * died + "timeout" * cut or "-" for died, cut in flags]


class Unfinished(Clocked):
    def is_terminal(self, state, params):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("env", "params", "expected"),
    [
        (Game(), FrozenParams(2), ["timeout", "death"]),
        (Game(), {"max_timesteps": 2}, ["timeout", "death"]),
        (Clocked(), Params(2), ["timeout", "timeout"]),
        (Unfinished(), Params(3), ["-", "death"]),
        (Cut(Log(Game())), None, ["timeout", "death"]),
        (Cut(Game(), truncated=False), None, ["death", "death"]),
        (Cut(Game(), truncated=False), Params(2), ["timeout", "death"]),
        (Cut(Game(), terminated=True), Params(2), ["death", "death"]),
        (Cut(Plain(), truncation=1.0), None, ["timeout", "timeout"]),
    ],
)
def test_what_tells_a_timeout(env, params, expected):
    assert endings(env, params) == expected


def test_with_no_sign_of_a_time_limit_it_warns():
    with pytest.warns(UserWarning, match="every ending counts as terminated"):
        assert endings(Plain()) == ["-", "death"]


class AutoResetWrapper(Log):
    pass


class NoAutoResetWrapper(Log):
    pass


class SixValues(Log):
    def step(self, *arguments):
        *result, done, info = self._env.step(*arguments)
        return *result, done, False, info

    def reset(self, key):
        return self._env.reset(key)


def trace_vector(env):
    env = Vector(env, LANES, 2)
    jax.eval_shape(lambda: env.step(KEY, env.reset(KEY)[1], jnp.zeros(LANES, int)))


def trace_collector(env):
    Collector(None, env, chance, lanes=LANES, key=KEY).collect()


def limited(env):
    env.default_params = Params()
    return env


@pytest.mark.parametrize("trace", [trace_vector, trace_collector])
@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Cut(AutoResetWrapper(Game())), "AutoResetWrapper resets itself"),
        (SixValues(AutoResetWrapper(Game())), "AutoResetWrapper resets itself"),
        (Plain(lambda *_: {"final_observation": 0}), 'its info has "final_observation"'),
        (limited(Plain()), r"params.max_timesteps, but a timeout cannot be told"),
        (Vector(Game(), LANES, 1), "OptimisticResetVecEnvWrapper"),
        ("Craftax-Symbolic-v1", "env must have reset"),
    ],
)
def test_environments_that_are_refused(trace, env, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(env)


def test_six_values_with_a_final_observation_are_refused_by_the_wrapper():
    def step(*arguments):
        return *Counter().step(*arguments)[:5], {"final_observation": 0}

    with pytest.raises(ValueError, match="resets itself"):
        trace_vector(SimpleNamespace(reset=Counter().reset, step=step))


def test_a_wrapper_that_says_it_does_not_reset_is_believed():
    assert Vector(NoAutoResetWrapper(AutoResetWrapper(Game())), 4, 2).num_resets == 2


def test_bad_arguments():
    with pytest.raises(ValueError, match="num_envs must be"):
        Vector(Game(), 0, 1)
    with pytest.raises(ValueError, match="reset_ratio must be"):
        Vector(Game(), 4, 0)
    with pytest.raises(ValueError, match=r"action has shape \(\).* 4 lanes"):
        Vector(Game(), 4, 1).step(KEY, None, 0)


def test_attributes_are_forwarded_and_params_of_none_reach_those_that_need_them():
    class Strict(Game):
        def reset(self, key, params):
            return params is None, key

    env = copy.deepcopy(Vector(Strict(), 4, 16))
    assert (env.default_params, env.num_envs, env.num_resets) == (Params(), 4, 1)
    assert not hasattr(env, "action_space")
    assert env.reset(KEY)[0].all()


@pytest.mark.slow  # Importing gymnax takes longer than this file.
def test_gymnax_is_refused_by_the_wrapper():
    env, _ = pytest.importorskip("gymnax").make("CartPole-v1")
    with pytest.raises(ValueError, match="CartPole resets itself"):
        Vector(Log(env), 4, 2)
