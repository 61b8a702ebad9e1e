"""Four ways to feed one agent on Craftax-Classic, and the tuning that each gets."""

import functools
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.learning import runs
from examples.craftax_dqn import Config, Result, train

ARMS = {
    "none": {"relabel": False},
    "segment": {"whole_episodes": False},
    "sample": {},
    "pool": {"pool": 262_144, "reuse": 1},
}
CANDIDATES = {
    "1-step": {"n_step": 1, "gamma": 0.9},
    "3-step": {"n_step": 3, "gamma": 0.9},
    "6-step": {"n_step": 6, "gamma": 0.95},
}
TUNING = {"seed": 100, "steps": 409_600, "tests": 4}


def run(name: str, **settings: Any) -> Iterator[Result]:
    folder = runs.FOLDER / name
    for result in train(Config(folder=str(folder), **settings)):
        print(f"{name}: {result.steps:,} steps, {mean_success([result])[0]:.1f}%", flush=True)
        yield result
    shutil.rmtree(folder)


def make(settings: dict[str, dict[str, Any]]) -> dict[str, list[Any]]:
    return runs.make({name: functools.partial(run, name, **own) for name, own in settings.items()})


def mean_success(curve: list[Any]) -> np.ndarray:
    """At each test, in percent, over all goals."""
    return 100 * np.array([np.mean(list(success.values())) for _, _, success in curve])


def tune() -> dict[str, dict[str, float]]:
    """Each arm's success with each candidate: the last two tests of a short run, with another seed.

    The pool is left out. It takes the settings of `sample`, so that nothing else sets them apart.
    """
    arms = [arm for arm in ARMS if arm != "pool"]
    curves = make(
        {
            f"tuning-{arm}-{name}": ARMS[arm] | candidate | TUNING
            for arm in arms
            for name, candidate in CANDIDATES.items()
        }
    )
    return {
        arm: {name: mean_success(curves[f"tuning-{arm}-{name}"])[-2:].mean() for name in CANDIDATES}
        for arm in arms
    }


def compare(seeds: int) -> dict[str, list[list[Any]]]:
    """Each arm's curve for each seed, at the example's defaults. Those won every arm's tuning."""
    curves = make(
        {
            f"craftax-{arm}-{seed}": ARMS[arm] | {"seed": seed}
            for seed in range(seeds)
            for arm in ARMS
        }
    )
    return {arm: [curves[f"craftax-{arm}-{seed}"] for seed in range(seeds)] for arm in ARMS}
