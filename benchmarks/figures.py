"""Results with their spread, and the stopwatches that give them."""

import operator
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax


class Measured(float):
    """The median of some rounds, or what `pick` takes.

    Arithmetic goes round by round, so a ratio keeps its spread, and gives the median.
    """

    rounds: list[float]

    def __new__(
        cls, rounds: Sequence[float], pick: Callable[..., float] = statistics.median
    ) -> Self:
        self = super().__new__(cls, pick(rounds))
        self.rounds = list(rounds)
        return self

    def _apply(self, function: Callable[[float, float], float], other: float) -> "Measured":
        others = getattr(other, "rounds", [other] * len(self.rounds))
        return Measured(list(map(function, self.rounds, others)))

    def __truediv__(self, other: float) -> "Measured":
        return self._apply(operator.truediv, other)

    def __rtruediv__(self, other: float) -> "Measured":
        return self._apply(lambda a, b: b / a, other)

    def __rmul__(self, other: float) -> "Measured":
        return self._apply(operator.mul, other)


class Figure(NamedTuple):
    """One result."""

    name: str
    value: float
    unit: str

    @property
    def spread(self) -> tuple[float, float] | None:
        """The lowest and the highest round."""
        rounds = getattr(self.value, "rounds", ())
        return (min(rounds), max(rounds)) if len(rounds) > 1 else None

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"spread": self.spread}

    def __str__(self) -> str:
        spread = " to ".join(map(_number, self.spread or ()))
        return f"{self.name:<68}{_number(self.value):>11} {self.unit:<8}{spread}".rstrip()


def seconds(function: Callable[[], Any]) -> float:
    """How long a call takes, until its result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def interleaved(
    cases: Mapping[Any, Callable[[], float]], rounds: int, repeats: int = 1
) -> dict[Any, Measured]:
    """Each case's median in each round. Cases take turns, after a round that is not counted."""
    results: dict[Any, list[float]] = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, case in cases.items():
            results[name].append(statistics.median(case() for _ in range(repeats)))
    return {name: Measured(values[1:]) for name, values in results.items()}


def latencies(
    cases: Mapping[Any, Callable[[], Any]], rounds: int, repeats: int
) -> dict[Any, Measured]:
    """The seconds that each call takes."""
    timers = {name: lambda case=case: seconds(case) for name, case in cases.items()}
    return interleaved(timers, rounds, repeats)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
