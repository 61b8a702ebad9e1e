"""`Collector`: a jitted scan over an environment that is written in JAX."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from stitcher._src.api.buffer import EpisodeBuffer, store_of
from stitcher._src.base.arrays import PyTree
from stitcher._src.base.caller import refuse_tracing
from stitcher._src.base.checks import check_int, check_timeout
from stitcher._src.base.segment import Segment
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.device.narrowing import narrow
from stitcher._src.write.pack import pack_segment
from stitcher.rollouts._brax import adapted
from stitcher.rollouts._endings import step_lane
from stitcher.rollouts._lanes import hand_out, in_lanes, map_lanes, new_episodes, own_copy, restart
from stitcher.rollouts._lease import BufferLease
from stitcher.rollouts._rows import Agent, Policy, StepFunction, by_lane
from stitcher.rollouts._vector import OptimisticResetVecEnvWrapper


class Environment(Protocol):
    """One lane, as pure functions: the interface of gymnax 1.x.

    `step` need not reset. If it does, `info["final_observation"]` must be the observation before
    the reset. An environment that never resets may return five values, with one `done`, as Craftax
    does.

    With five values, `info["truncation"]` and `info["TimeLimit.truncated"]` count as
    `info["truncated"]`. With Craftax, an ending that a wrapper adds is truncated, unless it sets
    that to false. Craftax with `auto_reset=True`, and classes with `AutoReset` or `OptimisticReset`
    in their names, are taken to reset themselves.
    """

    def reset(self, key: jax.Array, /) -> tuple[PyTree, PyTree]:
        """Returns `(obs, state)`."""

    def step(self, key: jax.Array, state: PyTree, action: PyTree, /) -> tuple[Any, ...]:
        """Returns `(obs, state, reward, terminated, truncated, info)`, or `done` for both."""


class Carry(NamedTuple):
    """The state that is carried from one segment to the next."""

    obs: PyTree
    env_state: PyTree
    policy_state: PyTree
    key: jax.Array


class Collector:
    """Runs a policy in many lanes of a JAX environment, and adds the segments to a buffer.

    A segment is one jitted `lax.scan` over a vmapped step. Its carry is donated, and its rows are
    packed inside the scan. `"auto"` and `Patched` leaves are packed later by `add`, which never
    refuses their values.

    Args:
        buffer: A buffer with `autoreset="same_step"`. `None` stores nothing, as for an evaluation.
        env: An environment from gymnax, Brax or MuJoCo Playground, a `stitcher.craftax.Env`, or any
            other `Environment`, such as Craftax with `auto_reset=False` under a logging wrapper.
        policy: `(params, obs, state, key) -> action`, or `-> Act`, for all lanes at once.
        lanes: The number of environments, B.
        key: The PRNG key for the environments and the policy.
        steps: The length of a segment, T.
        policy_state: The policy's initial state, `[B, ...]`. A lane returns to it at each reset.
        record_state: Whether to store the policy's state before each segment, as `Segment.state`.
        reward_fn: `Step -> [B]`, or any tree of `[B, ...]`: the reward to store in place of the
            environment's.
        extras_fn: `Step -> tree`: the extras to store in place of the policy's.
        env_params: Passed last to the environment's `reset` and `step`, as gymnax takes them.
        resets: For optimistic resets, the number of initial states to generate per segment. Lanes
            that end take them in order, and if more lanes end, some are reused. `None` gives each
            reset its own.

    Raises:
        ValueError: The buffer has another `autoreset`.
    """

    _carry: Carry

    def __init__(
        self,
        buffer: EpisodeBuffer | None,
        env: Environment,
        policy: Policy,
        *,
        lanes: int,
        key: jax.Array,
        steps: int = 8,
        policy_state: PyTree = None,
        record_state: bool = False,
        reward_fn: StepFunction | None = None,
        extras_fn: StepFunction | None = None,
        env_params: PyTree = None,
        resets: int | None = None,
    ) -> None:
        if hasattr(env, "metadata") or not (hasattr(env, "reset") and hasattr(env, "step")):
            raise TypeError(
                f"env must have reset(key) and step(key, state, action) in JAX, unlike {env!r}. "
                "For Craftax, pass stitcher.craftax.Env(name). For Gymnasium, use "
                "GymnasiumCollector."
            )
        if isinstance(env, OptimisticResetVecEnvWrapper):
            raise TypeError(
                "env must be one lane, not an OptimisticResetVecEnvWrapper. Pass the environment "
                "that it wraps, and resets= for optimistic resets."
            )
        self._lease = BufferLease(
            buffer, "same_step", "a Collector resets a lane in the step that ends it"
        )
        self._lanes, self._steps = check_int("lanes", lanes, 1), check_int("steps", steps, 1)
        self._resets = None if resets is None else check_int("resets", resets, 1)
        policy_state = narrow(policy_state, "policy_state")
        self._agent = Agent(self._lanes, policy, policy_state, record_state, reward_fn, extras_fn)
        self._env, self._env_params = adapted(env), () if env_params is None else (env_params,)
        # A reset can take as long to compile as a step, so `reset` and `collect` share one program.
        self._new_pool = jax.jit(self._make_pool)
        self._scan = jax.jit(self._run, donate_argnums=0)
        self._start = jax.jit(self._first_carry)
        self._reset(key)

    def collect(self, params: PyTree = None, *, timeout: float | None = TIMEOUT) -> Segment:
        """Dispatches one segment, adds it to the buffer, and returns it without waiting for it.

        The buffer copies the segment to the host while the next one runs, so do not donate it. Its
        observations are as the scan left them: packed, and without the values of derived keys.

        Args:
            params: The policy's parameters: any tree of arrays. New values do not recompile.
            timeout: The seconds that `add` may wait for room, or `None` for no limit.

        Raises:
            RuntimeError: The segment would not continue the buffer's episodes. Call `reset`.
        """
        segment: Segment
        params, timeout = narrow(params, "params"), check_timeout(timeout)
        with self._lease.segment():
            pool = self._new_pool(self._carry.key)[0] if self._resets else None
            self._carry, segment = self._scan(self._carry, params, pool)
            if self._lease.buffer is not None:
                self._lease.buffer.add(segment, copy=False, timeout=timeout)
        return segment

    def rollout(self, carry: Carry, params: PyTree = None) -> tuple[Carry, Segment]:
        """Returns the next carry and segment, without adding it. It is pure, for your own `jit`.

        Args:
            carry: `collector.carry`, or the carry that the last call returned.
            params: The policy's parameters.
        """
        carry, params = narrow(carry, "carry"), narrow(params, "params")
        return self._run(carry, params, self._new_pool(carry.key)[0] if self._resets else None)

    def reset(self, key: jax.Array) -> None:
        """Starts new episodes in all lanes. The next `collect` truncates the buffer's old ones.

        Args:
            key: The PRNG key for the environments and the policy from now on.
        """
        refuse_tracing("reset")
        self._reset(key)

    @property
    def carry(self) -> Carry:
        """A copy of `(obs, env_state, policy_state, key)`, to save with `buffer.checkpoint()`.

        Set it to continue the running episodes of a buffer that was resumed from that checkpoint.
        If a collector has already added to the buffer, they are truncated instead.
        """
        return Carry(*own_copy(self._carry))

    @carry.setter
    def carry(self, carry: Carry) -> None:
        refuse_tracing("the setter of carry")
        given, expected = (jax.tree.map(jnp.shape, x) for x in (carry, self._carry))
        if given != expected:
            raise ValueError(
                f"The carry has the shapes {given}; expected {expected}. Restore it into the tree "
                "that `collector.carry` gives, with the same environment, lanes and policy_state."
            )
        self._carry = Carry(*own_copy(narrow(carry, "carry")))
        self._lease.restart(continues=True)

    def _reset(self, key: jax.Array) -> None:
        carry, size = self._start(*self._new_pool(key)), self._resets or self._lanes
        for first in range(size, self._lanes, size):
            carry = _fill(carry, first, *self._new_pool(carry.key))
        self._carry = carry
        self._lease.restart(continues=False)

    def _new_episodes(self, key: jax.Array, count: int) -> PyTree:
        return new_episodes(self._env, self._env_params, key, count)

    def _make_pool(self, key: jax.Array) -> tuple[PyTree, jax.Array]:
        pool_key, next_key, _ = jax.random.split(key, 3)  # The last is for the steps.
        return self._new_episodes(pool_key, self._resets or self._lanes), next_key

    def _first_carry(self, pool: PyTree, key: jax.Array) -> Carry:
        obs, env_state = map_lanes(lambda x: x[jnp.arange(self._lanes) % len(x)], pool)
        return Carry(*own_copy((obs, env_state, self._agent.policy_state, key)))

    def _run(self, carry: Carry, params: PyTree, pool: PyTree) -> tuple[Carry, Segment]:
        _, next_key, steps_key = jax.random.split(carry.key, 3)
        (lanes, _), segment = jax.lax.scan(
            lambda scanned, key: self._step(params, pool, *scanned, key),
            (carry[:3], jnp.int32(0)),
            jax.random.split(steps_key, self._steps),
        )
        if self._agent.record_state:
            segment = replace(segment, state=carry.policy_state)
        return Carry(*own_copy((*lanes, next_key))), segment

    def _step(
        self, params: PyTree, pool: PyTree, lanes: PyTree, used: jax.Array, key: jax.Array
    ) -> tuple[PyTree, Segment]:
        """Computes one row. `used` counts the initial states taken from `pool` so far."""
        obs, env_state, policy_state = lanes
        policy_key, step_key, reset_key = jax.random.split(key, 3)
        act = narrow(self._agent.act(params, obs, policy_state, policy_key), "The policy's Act")
        step = functools.partial(step_lane, self._env)
        next_obs, env_state, reward, terminated, truncated, info = in_lanes(
            step, self._env_params, step_key, self._lanes, env_state, act.action
        )
        done, after = terminated.astype(bool) | truncated.astype(bool), (next_obs, env_state)
        if "final_observation" in (info or ()):
            if self._resets:
                raise ValueError("This environment resets itself at every step. Leave resets out.")
            next_obs = info["final_observation"]
        elif self._resets:
            after, used = hand_out(pool, used, done, after)
        else:
            after = restart(done, self._new_episodes(reset_key, self._lanes), after)
        row = narrow(self._agent.row(obs, act, next_obs, reward, terminated, truncated, info))
        if self._lease.buffer is not None:
            store = store_of(self._lease.buffer)
            row = pack_segment(row, store.stitcher.settings, store.schema, slots=None)
        return ((*after, by_lane(done, self._agent.policy_state, act.state)), used), row


@functools.partial(jax.jit, donate_argnums=0)
def _fill(carry: Carry, first: int, pool: PyTree, key: jax.Array) -> Carry:
    """Copies the initial states in `pool` into the lanes from `first` on, dropping any extra."""
    obs, env_state = map_lanes(
        lambda x, new: x.at[first + jnp.arange(len(new))].set(new, mode="drop"), carry[:2], pool
    )
    return Carry(obs, env_state, carry.policy_state, key)
