"""`stitcher.craftax.Env` in a `Collector`, against Craftax itself stepped in a plain loop."""

import importlib.util
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import manual
import stitcher
from helpers import load_textures
from stitcher.rollouts import Collector

pytestmark = [pytest.mark.usefixtures("lenient_jax"), pytest.mark.timeout(2400)]
LANES, LIMIT = 2, 20


def weakened(state, key):
    """Half of all players are about to starve."""
    weak = jax.random.key_data(key)[0] % 2 == 0
    health, food = state.player_health, state.player_food
    return state.replace(
        player_health=jnp.where(weak, jnp.ones_like(health), health),
        player_food=jnp.where(weak, jnp.zeros_like(food), food),
    )


class Keyed(stitcher.craftax.Env):
    """Each observation holds the key that made it."""

    def reset(self, key):
        obs, state = super().reset(key)
        return obs | {"key": jax.random.key_data(key)}, weakened(state, key)

    def step(self, key, state, action):
        obs, *result = super().step(key, state, action)
        return obs | {"key": jax.random.key_data(key)}, *result


def policy(params, obs, state, key):
    return jax.random.choice(key, jnp.array([1, 2, 3, 4, 5, 5, 5]), (LANES,))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("Craftax-Classic-Symbolic-v1", marks=pytest.mark.long),
        pytest.param("Craftax-Symbolic-v1", marks=pytest.mark.slow),
        pytest.param("Craftax-Classic-Pixels-v1", marks=pytest.mark.slow),
        pytest.param("Craftax-Pixels-v1", marks=pytest.mark.slow),
    ],
)
def test_episodes_equal_a_plain_loop(name, tmp_path):
    if "Pixels" in name:
        load_textures(name)
    env = Keyed(name, max_timesteps=LIMIT, observe=lambda state: {"at": state.player_position})
    view = "pixels" if "Pixels" in name else "symbolic"
    pack = None if view == "pixels" else {view: stitcher.craftax.packing(name)}
    with stitcher.EpisodeBuffer(10_000, autoreset="same_step", pack=pack, path=tmp_path) as buffer:
        collector = Collector(buffer, env, policy, lanes=LANES, key=jax.random.key(0), resets=2)
        for _ in range(12):
            collector.collect()

    from craftax.craftax_env import make_craftax_env_from_name

    craftax, episodes = make_craftax_env_from_name(name, auto_reset=False), stitcher.open(tmp_path)
    for episode in episodes:
        stored = jax.tree.map(lambda x, last: np.r_[x[:], [last]], episode.obs, episode.final_obs)
        keys = jax.random.wrap_key_data(stored["key"])
        obs, state = craftax.reset(keys[0], env.params)
        state = jax.device_get(weakened(state, keys[0]))
        seen, rewards, ends = [(obs, state)], [], []
        for key, action in zip(keys[1:], episode.action[:], strict=True):
            obs, state, reward, done, _ = jax.device_get(
                craftax.step(key, state, action, env.params)
            )
            seen.append((obs, state))
            rewards.append(reward)
            ends.append(done)
        # With and without vmap, XLA may round a float differently.
        np.testing.assert_allclose(stored[view], [obs for obs, _ in seen], atol=1e-6, rtol=0)
        np.testing.assert_allclose(episode.reward[:], rewards, atol=1e-6, rtol=0)
        assert np.array_equal(stored["achievements"], [state.achievements for _, state in seen])
        assert np.array_equal(stored["at"], [state.player_position for _, state in seen])
        assert ends == [False] * (episode.length - 1) + [True]
        assert episode.terminated == (state.player_health <= 0)
        assert episode.terminated or episode.length == LIMIT
    assert {episode.terminated for episode in episodes} == {False, True}
    assert any(episode.obs["achievements"][:].any() for episode in episodes)
    assert len(env.achievements) == len(state.achievements)
    assert env.achievements[0] == "collect_wood"

    # A death on the very last step is a death.
    dying = state.replace(
        timestep=np.int32(LIMIT - 1), player_health=np.full_like(state.player_health, -5)
    )
    assert env.step(key, dying, action)[3:5] == (True, False)


@pytest.mark.slow
def test_the_manual_s_craftax_and_gymnax_code_runs():
    names, slow = manual.run(manual.OVERVIEW), manual.blocks("docs/rollouts.md", "py")
    for code in manual.blocks("docs/rollouts.md", "py|python"):
        if "brax" not in code and ("gymnax" not in code or importlib.util.find_spec("gymnax")):
            exec(code, names)
            assert code not in slow or len(names["buffer"].episodes) >= 4


def test_an_unknown_name_lists_the_four():
    with pytest.raises(ValueError, match="'Craftax-Classic-Pixels-v1', not 'Crafter'"):
        stitcher.craftax.Env("Crafter")


def test_without_craftax_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "craftax.craftax_env", None)
    with pytest.raises(ModuleNotFoundError, match="pip install craftax"):
        stitcher.craftax.Env("Craftax-Symbolic-v1")
