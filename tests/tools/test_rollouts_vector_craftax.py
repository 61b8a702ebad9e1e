"""Craftax itself, bare and under a logging wrapper, in the vector wrapper and in a `Collector`."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from counter_env import KEY, Log
from stitcher.rollouts import Collector
from stitcher.rollouts import OptimisticResetVecEnvWrapper as Vector

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("lenient_jax"), pytest.mark.timeout(2400)]
NAME, LIMIT = "Craftax-Classic-Symbolic-v1", 6


def make(name=NAME, auto_reset=False):
    from craftax.craftax_env import make_craftax_env_from_name

    return make_craftax_env_from_name(name, auto_reset)


def doomed(game):
    """Four lanes, of which one lives on, one dies, one runs out of time, and one does both."""
    return game.replace(
        timestep=jnp.array([0, 0, LIMIT - 1, LIMIT - 1], game.timestep.dtype),
        player_health=jnp.array([9, -5, 9, -5], game.player_health.dtype),
    )


@pytest.mark.parametrize("kind", ["bare", "logged", "ours"])
def test_deaths_timeouts_and_final_observations_for_each_seed(kind):
    craftax = make()
    params = craftax.default_params.replace(max_timesteps=LIMIT)
    inner = {"bare": craftax, "logged": Log(craftax), "ours": stitcher.craftax.Env(NAME)}[kind]

    class Revealing(Log):
        """Puts the state before any reset in `info`."""

        reset = inner.reset

        def step(self, *arguments):
            *result, info = inner.step(*arguments)
            return *result, info | {"game": result[1].env_state if kind == "logged" else result[1]}

    env = Vector(Revealing(inner), num_envs=4, reset_ratio=2)

    def run(key):
        def step(state, key):
            obs, state, _, done, info = env.step(key, state, jnp.full(4, 2), params)
            game = state.env_state if kind == "logged" else state
            views = [
                x["symbolic"] if kind == "ours" else x for x in (obs, info["final_observation"])
            ]
            expected = [jax.vmap(craftax.get_obs)(x) for x in (game, info["game"])]
            return state, (views, expected, game, info["game"], done, info)

        _, state = env.reset(key, params)
        logged = kind == "logged"
        state = state._replace(env_state=doomed(state.env_state)) if logged else doomed(state)
        return jax.lax.scan(step, state, jax.random.split(key, LIMIT + 1))[1]

    result = jax.jit(jax.vmap(run))(jax.random.split(jax.random.PRNGKey(0)))
    views, expected, game, final, done, info = jax.device_get(result)  # [seed, step, lane]
    np.testing.assert_allclose(views, expected, atol=1e-6, rtol=0)
    assert info["terminated"][:, 0].tolist() == [[False, True, False, True]] * 2
    assert info["truncated"][:, 0].tolist() == [[False, False, True, False]] * 2
    assert info["truncated"][:, LIMIT - 1, 0].all()
    assert np.array_equal(done, info["terminated"] | info["truncated"])
    assert np.array_equal(game.timestep, np.where(done, 0, final.timestep))
    assert np.array_equal((game.map != final.map).any((-2, -1)), done)
    assert len({x.tobytes() for seed in game.map[:, 0, 1:] for x in seed}) == 2 * env.num_resets
    assert env.num_actions == 17


def test_a_collector_stores_logged_craftax():
    craftax = make()
    with stitcher.EpisodeBuffer(1000, autoreset="same_step") as buffer:
        collector = Collector(
            buffer,
            Log(craftax),
            lambda *_: jnp.full(4, 2),
            lanes=4,
            key=KEY,
            resets=4,
            env_params=craftax.default_params.replace(max_timesteps=LIMIT),
            extras_fn=lambda step: step.info["returns"],
        )
        state = collector.carry.env_state
        state = state._replace(env_state=doomed(state.env_state))
        collector.carry = collector.carry._replace(env_state=state)
        collector.collect()
    first = {e.lane: e for e in buffer.episodes if e.start == 0}
    endings = [(first[lane].length, first[lane].terminated) for lane in range(4)]
    assert endings == [(LIMIT, False), (1, True), (1, False), (1, True)]
    for episode in buffer.episodes:
        health = episode.final_obs[-10]  # The first of the player's four levels.
        assert episode.terminated == (health <= 0)
        np.testing.assert_allclose(episode.extras[:], np.cumsum(episode.reward[:]), atol=1e-6)


def trace(env, params=None):
    env = Vector(env, 2, 2)
    return jax.eval_shape(
        lambda: env.step(KEY, env.reset(KEY, params)[1], jnp.zeros(2, int), params)
    )


def test_the_full_game_s_clock_is_found():
    assert trace(Log(make("Craftax-Symbolic-v1")))[4]["truncated"].shape == (2,)


def test_craftax_that_resets_itself_or_hides_its_time_limit_is_refused():
    with pytest.raises(ValueError, match=r"SymbolicEnv resets itself.*auto_reset=False"):
        Vector(Log(make(auto_reset=True)), 4, 2)
    craftax = make()
    hidden = SimpleNamespace(reset=craftax.reset, step=craftax.step)
    with pytest.raises(ValueError, match="Pass Craftax's EnvParams"):
        trace(hidden)
    assert trace(hidden, craftax.default_params)[4]["truncated"].shape == (2,)
