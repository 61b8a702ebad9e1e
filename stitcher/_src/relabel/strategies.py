"""`Hindsight`'s strategies: which state of an episode becomes a goal. For NumPy and JAX alike."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeAlias, TypeVar

import jax
import numpy as np

from stitcher._src.base.arrays import Array, HostArray, namespace
from stitcher._src.base.checks import check_share

A = TypeVar("A", HostArray, jax.Array)

Name: TypeAlias = Literal["future", "final", "episode", "random", "current", "next"]
IndexFunction: TypeAlias = Callable[[Any, Any, Any, Any], Any]  # On NumPy or JAX arrays.
Strategy: TypeAlias = Name | IndexFunction | Mapping[Any, float]


def geometric(gamma: float, *, clip: bool = False) -> IndexFunction:
    """A strategy for `Hindsight` that prefers near goals. The goal of row t is s_{t+d}, with

        P(d) proportional to gamma ** d,  for d = 1, 2, ...

    Args:
        gamma: Between 0 and 1. In a long episode, the mean of d is `1 / (1 - gamma)`.
        clip: Whether the chance of all steps past the episode's end goes to its last state.
            Otherwise it is spread over the states that exist.
    """
    if not 0 < check_share("gamma", gamma) < 1:
        raise ValueError(f"geometric needs 0 < gamma < 1, not {gamma}. Use 'next' or 'future'.")
    return partial(_geometric, float(np.log(gamma)), clip)  # Unlike a closure, it pickles.


def _geometric(
    log_gamma: float, clip: bool, t: Array, first: Array, last: Array, uniform: Array
) -> Array:
    xp, room = namespace(uniform), (last - t).astype(uniform.dtype)
    mass = 1.0 if clip else -xp.expm1(room * log_gamma)
    steps = xp.floor(xp.log1p(-uniform * mass) / log_gamma) + 1
    return t + xp.minimum(steps, room).astype(t.dtype)


def goal_times(
    strategy: Name | IndexFunction, time: A, start: A, first: A, last: A, uniform: A
) -> Array:
    """The time of a goal for each row, from its own episode. Not for `"random"`.

    Args:
        time: The time of each row, which is less than `last`.
        start: The time of its episode's first state.
        first: The time of the first state that is held.
        last: The time of the last state that is known.
        uniform: Numbers in [0, 1). All arguments broadcast to its shape.
    """
    xp = namespace(uniform)
    if callable(strategy):
        steps = strategy(time - start, first - start, last - start, uniform)
        return start + _checked(steps, first - start, last - start)
    low, high = {
        "future": (time + 1, last),
        "final": (last, last),
        "episode": (xp.maximum(start + 1, first), last),
        "current": (time, time),
        "next": (time + 1, time + 1),
    }[strategy]
    drawn = (uniform * (high + 1 - low).astype(uniform.dtype)).astype(time.dtype)
    return xp.minimum(low + drawn, high)  # A float32 product can round up.


def shares(strategy: Strategy) -> Mapping[Name | IndexFunction, float]:
    """Returns any strategy as a mapping from strategies to their shares."""
    return strategy if isinstance(strategy, Mapping) else {strategy: 1.0}


def split_rows(strategy: Strategy, uniform: A) -> Iterator[tuple[Name | IndexFunction, A]]:
    """Yields each part of a mixed strategy, with a mask of the rows that use it."""
    mixture: Mapping[Name | IndexFunction, float] = shares(strategy)
    stops = list(accumulate(map(float, mixture.values()), initial=0.0))
    for part, (low, high) in zip(mixture, pairwise(stops), strict=True):
        yield part, (uniform >= low / stops[-1]) & (uniform < high / stops[-1])


def _checked(returned: object, first: Array, last: Array) -> Array:
    """Checks a user strategy's result. Under `jit`, a step outside the episode cannot raise."""
    steps = namespace(first).asarray(returned)
    if steps.shape != first.shape or steps.dtype.kind not in "iu":
        raise ValueError(
            f"The strategy returned {steps.dtype} of shape {steps.shape}; expected integer steps "
            f"of shape {first.shape}, like its arguments."
        )
    steps = steps.astype(first.dtype)
    if isinstance(steps, np.ndarray) and (outside := (steps < first) | (steps > last)).any():
        i = int(outside.argmax())
        raise ValueError(
            f"The strategy returned step {steps[i]} for an episode that has the states {first[i]} "
            f"to {last[i]}. Keep it from `first` to `last`."
        )
    return steps
