"""Every library beside every other, on the same frames. They take turns, one process at a time."""

import contextlib
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import Workload
from benchmarks.figures import Figure, Measured
from benchmarks.peers.libraries import BATCH, LIBRARIES
from benchmarks.recording import SEGMENT, recording

UNITS = {"resident": "B/step", "stored": "B/step", "adding": "steps/s", "sample 256": "ms"}
RAW_LANES = 64  # Of raw frames. All the buffers are in memory at once, and some hold 66 kB a step.
_THREAD_HEAP_BYTES = 2**26  # The most that glibc can reuse for a thread other than the first.


class Process:
    """A worker, whose methods are called over its standard input and output."""

    def __init__(self, command: list[str], stack: contextlib.ExitStack) -> None:
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(self._process.kill)

    def __call__(self, *request: Any) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            self._log.seek(0)
            raise RuntimeError(f"{self._process.args} failed:\n{self._log.read()[-3000:]}")
        return json.loads(answer)


def write_frames(work: Workload, env: str, folder: Path, *, packed: bool) -> None:
    """A recording as `.npy` files, which all workers map."""
    group, columns = recording(env, *work.sizes[env]), {}
    folder.mkdir()
    for name in ("position", "action", "reward", "done"):
        columns[name] = group[name][:, : None if packed else RAW_LANES]
    if packed:
        segments = work.packed_of(env)
        for name in ("obs", "final_obs"):
            columns[name] = np.concatenate([getattr(s, name)["symbolic"].data for s in segments])
    else:
        columns |= {name: group[name][:, :RAW_LANES] for name in ("obs", "final_obs")}
    for name, x in columns.items():
        np.save(folder / name, np.concatenate([x, x[:1]]) if name in ("obs", "position") else x)


def measure(work: Workload, env: str) -> dict[str, dict[str, Any]]:
    """Each library's measures. A timed one is that of its best round."""
    names = [name for name in LIBRARIES if "Symbolic" in env or not LIBRARIES[name].needs_packing]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        workers, results = {}, {}
        for name in names:
            if not importlib.util.find_spec(LIBRARIES[name].module):
                print(f"{name} is not installed, and is left out.", file=sys.stderr)
                continue
            packed = LIBRARIES[name].packed_input
            frames = Path(folder, "packed" if packed else "raw")
            if not frames.exists():
                write_frames(work, env, frames, packed=packed)
            python = [sys.executable]
            if name == "flashbax" and _batch_bytes(frames) > _THREAD_HEAP_BYTES:
                python = ["env", "MALLOC_ARENA_MAX=1", *python]  # Or XLA's threads map each anew.
            command = [*python, "-m", "benchmarks.peers.worker", name, env, str(frames)]
            workers[name] = Process(command, stack)
            results[name] = workers[name]("fill")
        rounds: dict[str, list[Any]] = {name: [] for name in workers}
        segments = work.sizes[env][1] // SEGMENT
        for _ in range(2 * work.rounds - 1):
            for name, worker in workers.items():
                batches = worker("sample", 100, 0.7)
                # A buffer that queues is timed over a whole lap, so its last pass counts little.
                rate = worker("add", segments if "stitcher" in name else segments // 8)
                rounds[name].append((1e3 * statistics.median(batches), rate))
    for name, result in results.items():
        times, rates = zip(*rounds[name], strict=True)
        result |= {"sample 256": Measured(times, min), "adding": Measured(rates, max)}
    return results


def side_by_side(work: Workload) -> Iterator[Figure]:
    for env in work.sizes:
        for name, result in measure(work, env).items():
            for key, value in result.items():
                yield Figure(f"{env}: {name}: {key}", value, UNITS[key])


def _batch_bytes(frames: Path) -> int:
    return 2 * BATCH * int(np.load(frames / "obs.npy", mmap_mode="r")[0, 0].nbytes)
