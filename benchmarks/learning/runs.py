"""Makes training runs side by side, each on a core of its own, and keeps their curves."""

import json
import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

FOLDER = Path(".cache/learning")

Run = Callable[[], Iterable[Any]]  # Yields the points of a curve. It must pickle.


def make(runs: dict[str, Run]) -> dict[str, list[Any]]:
    """The curve of each run. Those that are already in `FOLDER` are not made again."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    paths = {name: FOLDER / f"{name}.json" for name in runs}
    if missing := [name for name, path in paths.items() if not path.exists()]:
        context, cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
        free = context.SimpleQueue()
        for core in cores:
            free.put(core)
        with ProcessPoolExecutor(len(cores), context, _take_a_core, (free, FOLDER)) as workers:
            list(workers.map(_keep, [paths[n] for n in missing], [runs[n] for n in missing]))
    return {name: json.loads(path.read_text()) for name, path in paths.items()}


def _take_a_core(free: Any, folder: Path) -> None:
    os.sched_setaffinity(0, {free.get()})
    jax.config.update("jax_compilation_cache_dir", str(folder / "programs"))


def _keep(path: Path, run: Run) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(list(run())))
    partial.replace(path)
    jax.clear_caches()
    print(f"{path.stem} is done", flush=True)
