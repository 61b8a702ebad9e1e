"""`GymnasiumCollector`: a Python loop over a Gymnasium vector environment."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import numpy as np

from stitcher._src.api.buffer import EpisodeBuffer
from stitcher._src.base.arrays import Mask, PyTree
from stitcher._src.base.caller import refuse_tracing
from stitcher._src.base.checks import check_int, check_timeout
from stitcher._src.base.segment import Segment
from stitcher._src.base.timing import TIMEOUT
from stitcher.rollouts._finals import AtariGames, copying_finals, with_finals
from stitcher.rollouts._lease import BufferLease
from stitcher.rollouts._rows import Agent, Policy, StepFunction, by_lane

Shapes: TypeAlias = dict[str, tuple[int, ...]]  # By the path of each leaf.

# The collector that last reset each environment, by the environment's `id`.
_DRIVERS: "weakref.WeakValueDictionary[int, GymnasiumCollector]" = weakref.WeakValueDictionary()


class GymnasiumCollector:
    """Runs a policy in a Gymnasium vector environment, and adds the segments to a buffer.

    Everything runs on the host. The policy gets NumPy arrays, and is called as it is: jit it
    yourself.

    With same-step resets, the final observation is `info["final_obs"]`: one for each lane, or a
    whole batch as in Isaac Lab. With resets disabled, the collector resets the lanes that ended. An
    asynchronous `batch_size` is refused: add those steps with `lanes=`.

    Args:
        buffer: A buffer with `autoreset="next_step"` if the environment resets on the next step, as
            it does by default, or `"same_step"` if it resets in the same step or not at all.
        env: A `gymnasium.vector.VectorEnv`, which you must close yourself. Do not step or reset it
            between two calls of `collect`, unless you then call `reset`.
        policy: `(params, obs, state, key) -> action`, or `-> Act`, for all lanes at once.
        key: The PRNG key for the environment's seed and the policy.
        steps: The length of a segment, T.
        policy_state: The policy's initial state, `[B, ...]`. A lane returns to it at each reset.
        record_state: Whether to store the policy's state before each segment, as `Segment.state`.
        reward_fn: `Step -> [B]`, or any tree of `[B, ...]`: the reward to store in place of the
            environment's.
        extras_fn: `Step -> tree`: the extras to store in place of the policy's.

    Raises:
        ValueError: The buffer has another `autoreset`, or the environment does not state its own.
    """

    _key: jax.Array
    _policy_state: PyTree

    def __init__(
        self,
        buffer: EpisodeBuffer | None,
        env: Any,
        policy: Policy,
        *,
        key: jax.Array,
        steps: int = 8,
        policy_state: PyTree = None,
        record_state: bool = False,
        reward_fn: StepFunction | None = None,
        extras_fn: StepFunction | None = None,
    ) -> None:
        self._env, self._unwrapped = env, getattr(env, "unwrapped", env)
        self._mode = _reset_mode(env)
        self._lease = BufferLease(
            buffer,
            "next_step" if self._mode == "NEXT_STEP" else "same_step",
            f"the environment has AutoresetMode.{self._mode}",
        )
        self._steps = check_int("steps", steps, 1)
        self._agent = Agent(env.num_envs, policy, policy_state, record_state, reward_fn, extras_fn)
        self._shapes: Shapes | None = None
        self.reset(key)

    def collect(self, params: PyTree = None, *, timeout: float | None = TIMEOUT) -> Segment:
        """Runs one segment, adds it to the buffer, and returns it as NumPy arrays.

        Args:
            params: The policy's parameters.
            timeout: The seconds that `add` may wait for room, or `None` for no limit.

        Raises:
            RuntimeError: The segment would not continue the buffer's episodes. Call `reset`.
            ValueError: The keys or shapes that `extras_fn` or the policy gives have changed.
        """
        timeout = check_timeout(timeout)
        refuse_tracing("collect")
        if _DRIVERS.get(id(self._unwrapped)) is not self:  # Another collector has reset them.
            self.reset(self._key)
        with self._lease.segment():
            state = _copy(self._policy_state) if self._agent.record_state else None
            self._key, *keys = jax.random.split(self._key, self._steps + 1)
            rows = [self._step(params, key) for key in keys]
            self._check_alike(rows)
            segment: Segment = jax.tree.map(lambda *x: np.stack(x), *rows)
            if state is not None:
                segment = replace(segment, state=state)
            if self._lease.buffer is not None:
                self._lease.buffer.add(segment, timeout=timeout)
        return segment

    def reset(self, key: jax.Array) -> None:
        """Starts new episodes in all lanes. The next `collect` truncates the buffer's old ones.

        Args:
            key: The PRNG key for the environments and the policy from now on.
        """
        refuse_tracing("reset")
        self._key, seed_key = jax.random.split(key)
        _DRIVERS.pop(id(self._unwrapped), None)
        obs, info = self._env.reset(seed=int(jax.random.randint(seed_key, (), 0, 2**30)))
        self._obs = _copy(obs)
        _check_all_lanes(self._obs, self._agent.lanes)
        is_atari = hasattr(self._unwrapped, "ale") and "frame_number" in info
        self._games = AtariGames(info) if is_atari else None
        self._policy_state = jax.tree.map(lambda x: x.copy(), self._agent.policy_state)
        self._ended, self._info = np.zeros(self._agent.lanes, bool), dict[str, Any]()
        self._lease.restart(continues=False)
        _DRIVERS[id(self._unwrapped)] = self

    def _check_alike(self, rows: list[Segment]) -> None:
        """Raises unless all rows have the keys and shapes of the first that went to the buffer."""
        first = self._shapes or _shapes(rows[0])
        for now in map(_shapes, rows):
            if changed := sorted(x for x in first | now if first.get(x) != now.get(x)):
                raise ValueError(self._describe_change(changed[0], first, now))
        if self._lease.buffer is not None:
            self._shapes = first

    def _describe_change(self, leaf: str, first: Shapes, now: Shapes) -> str:
        source = (
            "The environment" if leaf.startswith(("obs", "final_obs", "reward")) else "The policy"
        )
        if leaf.startswith("extras") and self._agent.extras_fn:
            source = "extras_fn"
        what = "is new" if leaf not in first else "is missing"
        if leaf in first and leaf in now:
            what = f"went from the shape {first[leaf]} to {now[leaf]}"
        return (
            f"{source} must give the same keys and shapes at every step, but {leaf} {what}. An "
            "info often has some keys only when an episode ends: pick the keys, with defaults, as "
            'in {"cost": step.info.get("cost", np.zeros(lanes))}.'
        )

    def _step(self, params: PyTree, key: jax.Array) -> Segment:
        obs = self._obs
        act = self._agent.act(params, obs, self._policy_state, key)
        act = replace(act, action=_copy(act.action))
        with copying_finals(self._unwrapped if self._mode == "SAME_STEP" else None):
            after, reward, terminated, truncated, info = self._env.step(_copy(act.action))
        after = next_obs = _copy(after)
        restarted = done = np.logical_or(terminated, truncated)
        went_on = ~self._games.restarted(info) if self._games else np.zeros_like(done)
        if self._mode == "NEXT_STEP":
            restarted, self._ended = self._ended, done
            if self._lease.buffer is not None and (restarted & went_on).any():
                raise ValueError(
                    "The game went on after an ending, as it does with life_loss_info=True, so a "
                    "real step would be dropped as a reset. Make the environment with "
                    'autoreset_mode="SameStep", and the buffer with autoreset="same_step".'
                )
            # If all lanes only reset, `info` lacks the keys of a step, and no row is a transition.
            info = self._info = self._info if restarted.all() else info
        elif self._mode == "SAME_STEP" and done.any():
            next_obs = with_finals(after, info, done & ~went_on)
            if (done & went_on).any():
                self._lease.vouch_for_finals()
            info = _overlay(info, info.get("final_info", {}), done)
        row = self._agent.row(obs, act, next_obs, reward, terminated, truncated, info)
        stored: Segment = _copy(replace(row, final_obs=None) if self._mode == "NEXT_STEP" else row)
        if self._mode == "DISABLED" and done.any():
            after = by_lane(done, self._env.reset(options={"reset_mask": done.copy()})[0], after)
        self._obs = after
        self._policy_state = by_lane(restarted, self._agent.policy_state, act.state)
        return stored


def _reset_mode(env: Any) -> str:
    if not hasattr(env, "num_envs"):
        raise TypeError(
            f"env must be a Gymnasium vector environment, not {env!r}. Use gymnasium.make_vec."
        )
    # Vector environments of one class share one `metadata`, and the newest overwrites its mode.
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    mode = mode if hasattr(mode, "name") else getattr(env, "metadata", {}).get("autoreset_mode")
    name: str = getattr(mode, "name", "")
    if name not in ("NEXT_STEP", "SAME_STEP", "DISABLED"):
        raise ValueError(
            f'env.metadata["autoreset_mode"] is {mode!r}. Set it to the '
            "gymnasium.vector.AutoresetMode that the environment follows (Gymnasium 1.1 or newer)."
        )
    return name


def _check_all_lanes(obs: PyTree, lanes: int) -> None:
    if shapes := [x.shape for x in jax.tree.leaves(obs) if x.shape[:1] != (lanes,)]:
        raise ValueError(
            f"env.reset gave observations of shape {shapes[0]} for {lanes} environments. Row i "
            "must always be environment i, so an asynchronous batch_size cannot be used: leave "
            "it out."
        )


def _shapes(row: Segment) -> Shapes:
    return {jax.tree_util.keystr(path)[1:]: x.shape for path, x in jax.tree.leaves_with_path(row)}


def _copy(tree: PyTree) -> PyTree:
    """Copies a tree, since environments and policies may reuse their arrays."""
    return jax.tree.map(np.array, tree)


def _overlay(info: Mapping[str, Any], final: Mapping[str, Any], done: Mask) -> dict[str, Any]:
    """`info` with the last step's values, in place of the reset's, in the lanes that ended."""
    merged = dict(info)
    for name, x in final.items():
        if isinstance(x, Mapping):
            merged[name] = _overlay(info.get(name, {}), x, done)
        else:
            merged[name] = by_lane(done, x, info.get(name, x))
    return merged
