"""Four ways to feed one agent on Craftax-Classic, each at the best of the same few settings."""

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
    "pool": {"pool": 65_536, "reuse": 4},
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


def tune() -> dict[str, str]:
    """Each arm's best candidate, by the last two tests of a short run with another seed."""
    arms = [arm for arm in ARMS if arm != "pool"]
    curves = make(
        {
            f"tuning-{arm}-{name}": ARMS[arm] | candidate | TUNING
            for arm in arms
            for name, candidate in CANDIDATES.items()
        }
    )
    best = {}
    for arm in arms:
        scores = {c: mean_success(curves[f"tuning-{arm}-{c}"])[-2:].mean() for c in CANDIDATES}
        best[arm] = max(scores, key=scores.__getitem__)
        print(f"tuning {arm}:", ", ".join(f"{c} {score:.1f}%" for c, score in scores.items()))
    return best | {"pool": best["sample"]}  # So that those two differ in the pool alone.


def compare(seeds: int) -> dict[str, list[list[Any]]]:
    """Each arm's curve for each seed."""
    best = tune()
    curves = make(
        {
            f"craftax-{arm}-{seed}": ARMS[arm] | CANDIDATES[best[arm]] | {"seed": seed}
            for seed in range(seeds)
            for arm in ARMS
        }
    )
    return {arm: [curves[f"craftax-{arm}-{seed}"] for seed in range(seeds)] for arm in ARMS}
