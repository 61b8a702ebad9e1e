"""An environment for collectors, whose observations say where they come from."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

KEY, LANES = jax.random.key(0), 4


class Counter:
    """Counts steps in a numbered world. Action 1 is fatal, and time runs out after 5 steps."""

    def reset(self, key):
        return (self.observe(state := (jax.random.randint(key, (), 0, 2**30), 0)), state)

    def step(self, key, state, action):
        state = (state[0], state[1] + 1)
        return self.observe(state), state, 1.0, action == 1, state[1] == 5, {"cost": 2 * state[1]}

    def observe(self, state):
        return {"world": state[0], "time": state[1], "mask": jnp.arange(8) < state[1]}


def chance(params, obs, state, key):
    return jax.random.bernoulli(key, 0.2, (LANES,)).astype(jnp.int32)


class Logged(NamedTuple):
    env_state: Any
    returns: float
    timestep: int  # The wrapper's own clock, under the name of Craftax's.


class Log:
    """A logging wrapper as Craftax's users have: five values, nested state and static params."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return obs, Logged(state, 0.0, 1_000_000)

    @functools.partial(jax.jit, static_argnums=(0, 4))
    def step(self, key, state, action, params=None):
        obs, inner, reward, done, info = self._env.step(key, state.env_state, action, params)
        state = Logged(inner, state.returns + reward, state.timestep + 1)
        return obs, state, reward, done, info | {"returns": state.returns}
