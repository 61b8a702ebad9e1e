"""Tells a timeout from a terminal state, for environments that give one `done` for both."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from stitcher._src.base.arrays import PyTree
from stitcher.rollouts._lanes import describe_result
from stitcher.rollouts._wrapped import (
    FINAL_KEYS,
    layers,
    refuse_resetting_class,
    refuse_resetting_info,
)

_FLAGS = ("truncated", "truncation", "TimeLimit.truncated")  # In `info`.
_LIMITS = ("max_timesteps", "max_steps_in_episode")  # In the parameters: Craftax's and gymnax's.
_CLOCKS = ("timestep", "time")  # In the state.
_FIX = 'Have step set info["truncated"]: true at a timeout, and false otherwise.'


def step_lane(
    env: Any, key: jax.Array, state: PyTree, action: PyTree, *params: PyTree
) -> tuple[Any, ...]:
    """Steps one lane, and always returns `(obs, state, reward, terminated, truncated, info)`."""
    result = env.step(key, state, action, *params)
    count = len(result) if isinstance(result, tuple | list) else 1
    if count == 6:
        _check_one_ending(result[3:5])
        return _with_final(env, *result)
    if count != 5 or not isinstance(result[4], Mapping | None):
        raise ValueError(
            f"env.step gave {describe_result(result)}; expected (obs, state, reward, terminated, "
            "truncated, info) or (obs, state, reward, done, info), where info is a dict."
        )
    obs, state, reward, done, info = result
    _check_one_ending([done])
    refuse_resetting_class(env)
    refuse_resetting_info(info or {})
    done = jnp.asarray(done, bool)
    truncated = done & _is_timeout(env, state, info or {}, *params)
    return obs, state, reward, done & ~truncated, truncated, info


def _with_final(env: Any, obs: PyTree, *rest: PyTree) -> tuple[Any, ...]:
    """Normalizes a six-value step: a final observation is in `obs` or `"final_observation"`."""
    *_, terminated, truncated, info = rest
    name = next((name for name in FINAL_KEYS if name in (info or ())), None)
    if name is None:
        # An adapter over gymnax may well call its `step_env`, which does not reset.
        refuse_resetting_class(env, gymnax=False)
    elif name != "final_observation":  # A `Collector` reads that one, and then does not reset.
        done = jnp.asarray(terminated, bool) | jnp.asarray(truncated, bool)
        obs = jax.tree.map(lambda final, x: jnp.where(done.any(), final, x), info[name], obs)
    return obs, *rest


def _check_one_ending(flags: Sequence[PyTree]) -> None:
    for flag in flags:
        if isinstance(flag, Mapping) or jnp.asarray(flag).size != 1:
            raise ValueError(
                f"env.step gave ending flags with the shapes {jax.tree.map(jnp.shape, flag)}. "
                "Rewards may differ by agent, but an episode ends for all at once. Wrap step to "
                'give that one flag, such as done["__all__"], and put the others in info.'
            )


def _is_timeout(
    env: Any, state: PyTree, info: Mapping[str, PyTree], params: PyTree = None
) -> jax.Array:
    """Whether an episode that ends in `state` was cut short."""
    if "terminated" in info:
        return ~jnp.asarray(info["terminated"], bool)
    flag = next((jnp.asarray(info[name], bool) for name in _FLAGS if name in info), None)
    if params is None:
        params = next((x.default_params for x in layers(env) if hasattr(x, "default_params")), None)
    limit, games = _first_field(params, _LIMITS), list(_clocked(state))
    craftax = [x for x in games if type(x).__module__.startswith("craftax.")]
    games = craftax or games
    if limit and len(games) == 1:
        return _by_the_clock(env, games[0], params, limit, flag)
    if flag is not None:
        return flag
    if limit:
        raise ValueError(
            f"The environment has a time limit, params.{limit}, but a timeout cannot be told from "
            f"a terminal state: {len(games)} parts of its state have a field named timestep or "
            f"time, not 1. {_FIX}"
        )
    if craftax:
        raise ValueError(
            "Craftax's time limit is hidden by a wrapper, so a timeout cannot be told from a "
            "death. Pass Craftax's EnvParams: as env_params to a Collector, or as params to step."
        )
    warnings.warn(
        f"{type(env).__name__}.step gives one done and shows no time limit, so every ending counts "
        f"as terminated. {_FIX}",
        stacklevel=2,
    )
    return jnp.asarray(False)


def _by_the_clock(
    env: Any, game: PyTree, params: PyTree, limit: str, flag: jax.Array | None
) -> jax.Array:
    """Computes `_is_timeout` from the clock in the innermost environment's state, `game`."""
    clock = _get(game, _first_field(game, _CLOCKS))
    late = jnp.asarray(clock >= _get(params, limit))
    late = late if flag is None else late | flag
    rules = [x.is_terminal for x in layers(env) if hasattr(x, "is_terminal")]
    if not rules:
        return late
    try:
        # With the limit raised, only a terminal state ends it. So a death on the last step counts.
        over = jnp.asarray(rules[-1](game, _with(params, limit, clock + 1)), bool)
    except NotImplementedError:
        return late
    # A non-terminal ending may come from a wrapper, whose time limit we cannot see.
    return ~over if flag is None else late & ~over


def _clocked(state: PyTree) -> Iterator[PyTree]:
    """Yields the innermost parts of `state` that have a clock, skipping logging wrappers'."""
    children = jax.tree.leaves(state, is_leaf=lambda x: x is not state)
    inner = [x for child in children if child is not state for x in _clocked(child)]
    yield from inner
    if not inner and _first_field(state, _CLOCKS) and _get(state, "env_state") is None:
        yield state


def _first_field(record: PyTree, names: tuple[str, ...]) -> str:
    return next((name for name in names if _get(record, name) is not None), "")


def _get(record: PyTree, name: str) -> PyTree:
    return record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)


def _with(record: PyTree, name: str, value: PyTree) -> PyTree:
    """A copy of a dict, a named tuple or another object, with one field changed."""
    if isinstance(record, Mapping):
        return {**record, name: value}
    if hasattr(record, "_replace"):
        return record._replace(**{name: value})
    changed = copy.copy(record)
    object.__setattr__(changed, name, value)  # It may be frozen.
    return changed
