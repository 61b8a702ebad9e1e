"""An environment for collectors, whose observations say where they come from."""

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
