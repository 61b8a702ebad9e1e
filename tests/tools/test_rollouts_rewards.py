"""Rewards for several agents or objectives, through each collector and the vector wrapper."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from counter_env import KEY, LANES, Counter, chance
from helpers import assert_same_bits, draw, filled
from stitcher.packing import Bits
from stitcher.rollouts import Collector, GymnasiumCollector, OptimisticResetVecEnvWrapper

AGENTS = np.arange(LANES, dtype=np.int32)  # As many as lanes.


class Team(Counter):
    def step(self, key, state, action):
        obs, state, _, *rest = super().step(key, state, action)
        return obs, state, {"team": obs["time"], "each": obs["time"] * AGENTS}, *rest


def rewards_at(time):
    return {"team": time, "each": np.asarray(time)[:, None] * AGENTS}


def test_a_collector_stores_a_tree():
    buffer = filled(pack={"mask": Bits(8)})
    Collector(buffer, Team(), chance, lanes=LANES, key=KEY).collect()
    buffer.wait()
    batch = draw(buffer, 64)
    assert_same_bits(batch.reward, rewards_at(batch.next_obs["time"]))


def test_the_vector_wrapper_gives_a_tree():
    env = OptimisticResetVecEnvWrapper(Team(), LANES, 2)
    _, _, reward, _, info = env.step(KEY, env.reset(KEY)[1], jnp.arange(LANES))
    assert_same_bits(reward, rewards_at(info["final_observation"]["time"]))


@pytest.mark.parametrize("done", [{"a": False, "__all__": False}, AGENTS > 0])
def test_an_ending_for_each_agent_is_refused(done):
    class Apart(Counter):
        def step(self, key, state, action):
            return *super().step(key, state, action)[:3], done, {}

    with pytest.raises(ValueError, match=r'ends for all at once.*done\["__all__"\]'):
        Collector(None, Apart(), chance, lanes=LANES, key=KEY).collect()


def test_a_gymnasium_collector_stores_objectives():
    class Objectives(gym.vector.VectorRewardWrapper):
        def rewards(self, rewards):
            return rewards[:, None] * AGENTS

    env, buffer = Objectives(gym.make_vec("CartPole-v1", LANES)), filled(autoreset="next_step")
    push = lambda *_: np.zeros(LANES, np.int32)  # noqa: E731
    GymnasiumCollector(buffer, env, push, key=jax.random.key(0), steps=16).collect()
    buffer.wait()
    assert draw(buffer, 64).reward.tolist() == [AGENTS.tolist()] * 64
