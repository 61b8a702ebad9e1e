"""How one step of all lanes becomes a row, on the device or on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import Array, PyTree
from stitcher._src.base.segment import Segment
from stitcher._src.device.narrowing import narrow


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Act:
    """What a policy returns if it has more outputs than the action. Leaves are `[B, ...]`.

    Attributes:
        action: a_t.
        state: The policy's state for the next step, shaped like `policy_state`.
        goal: The goal that this action pursues. It is stored as `Segment.goal`.
        extras: Stored as `Segment.extras`.
    """

    action: PyTree
    state: PyTree = None
    goal: PyTree = None
    extras: PyTree = None


@dataclass(frozen=True, kw_only=True)
class Step:
    """One step of all lanes, as `reward_fn` and `extras_fn` see it. Leaves are `[B, ...]`.

    Attributes:
        obs: s_t.
        action: a_t.
        goal: The policy's `Act.goal`.
        extras: The policy's `Act.extras`.
        next_obs: s_{t+1}, before any reset.
        reward: The environment's own reward.
        terminated: Whether s_{t+1} is a terminal state.
        truncated: Whether the episode is cut off there.
        info: The environment's `info`.
    """

    obs: PyTree
    action: PyTree
    goal: PyTree
    extras: PyTree
    next_obs: PyTree
    reward: PyTree
    terminated: Array
    truncated: Array
    info: PyTree


Policy: TypeAlias = Callable[[PyTree, PyTree, PyTree, jax.Array], Act | PyTree]
StepFunction: TypeAlias = Callable[[Step], PyTree]


@dataclass(frozen=True)
class Agent:
    """The user's policy and functions in a rollout. See `Collector` for each field."""

    lanes: int
    policy: Policy
    policy_state: PyTree
    record_state: bool
    reward_fn: StepFunction | None
    extras_fn: StepFunction | None

    def __post_init__(self) -> None:
        if not callable(self.policy):
            raise TypeError(
                f"policy must be a function of (params, obs, state, key), not {self.policy!r}."
            )
        if self.record_state and self.policy_state is None:
            raise ValueError("record_state=True needs policy_state, the state to start from.")
        check_lanes("policy_state", self.policy_state, self.lanes)

    def act(self, params: PyTree, obs: PyTree, state: PyTree, key: jax.Array) -> Act:
        result = self.policy(params, obs, state, key)
        act = result if isinstance(result, Act) else Act(result)
        for name in ("action", "goal", "extras"):
            check_lanes(f"The policy's {name}", getattr(act, name), self.lanes)
        new, first = (jax.tree.map(np.shape, x) for x in (act.state, self.policy_state))
        if new != first:
            raise ValueError(
                f"The policy returned a state with the shapes {new}, but policy_state has {first}. "
                "Give the first state as policy_state=, and return Act(action, state=...)."
            )
        return act

    def row(self, obs: PyTree, act: Act, next_obs: PyTree, *outcome: PyTree) -> Segment:
        """The row for `outcome`: the environment's reward, its two flags and its info."""
        reward, terminated, truncated, info = outcome
        step = Step(
            obs=obs,
            action=act.action,
            goal=act.goal,
            extras=act.extras,
            next_obs=next_obs,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            info=info,
        )
        reward = self.reward_fn(step) if self.reward_fn else reward
        extras = self.extras_fn(step) if self.extras_fn else act.extras
        check_lanes("The reward", reward, self.lanes)
        check_lanes("extras_fn's result", extras, self.lanes)
        return Segment(obs, act.action, reward, terminated, truncated, next_obs, act.goal, extras)


def check_lanes(name: str, tree: PyTree, lanes: int) -> None:
    """Raises unless every leaf is `[lanes, ...]`."""
    for path, x in jax.tree.leaves_with_path(tree):
        if np.shape(x)[:1] != (lanes,):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has shape {np.shape(x)}; expected "
                f"[B, ...], with one row for each of the {lanes} lanes."
            )


def by_lane(chosen: Array, new: PyTree, old: PyTree) -> PyTree:
    """`new` in the lanes where `chosen`, and `old` in the others. NumPy stays NumPy."""

    def pick(a: Array, b: Array) -> Array:
        on_host = not any(isinstance(x, jax.Array) for x in (chosen, a, b))
        if not on_host:
            a, b = narrow(a, "The state"), narrow(b, "The state")
        lanes = chosen.reshape(-1, *[1] * (np.ndim(b) - 1))
        return np.where(lanes, a, b) if on_host else jnp.where(lanes, a, b)

    return jax.tree.map(pick, new, old)
