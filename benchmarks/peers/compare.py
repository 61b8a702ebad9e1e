"""Every library beside every other, on the same frames. They take turns, one process at a time."""

import contextlib
import importlib.util
import json
import os
import shutil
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
from benchmarks.recording import CLASSIC_PIXELS, ENV, SEGMENT, recording

RELABELING = ("SB3 HER", "TorchRL HER")
PEERS = ("flashbax", "cpprb", "TorchRL", "TorchRL compressed", "Reverb", *RELABELING)
RAW_LANES = 64  # Of raw frames. All the buffers are in memory at once, and some hold 66 kB a step.
LAPS = 20  # Of the recording, in a second buffer that spreads our working set thin.
_THREAD_HEAP_BYTES = 2**26  # The most that glibc can reuse for a thread other than the first.
_NAMESPACE = ["unshare", "--user", "--map-root-user", "--net"]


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


def interpreter(name: str) -> list[str] | None:
    """The command that starts Python for a library, or `None` if it is not installed."""
    if name != "Reverb":
        return [sys.executable] if importlib.util.find_spec(LIBRARIES[name].module) else None
    # It brings TensorFlow, so it may have an environment of its own. It listens on every interface.
    python = os.environ.get("REVERB_PYTHON") or (
        importlib.util.find_spec("reverb") and sys.executable
    )
    return [*_NAMESPACE, python] if python and shutil.which("unshare") else None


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
    names = [name for name in LIBRARIES if "Symbolic" in env or "packed" not in name]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        workers, results = {}, {}
        for name in names:
            if not (python := interpreter(name)):
                print(f"{name} is not installed, and is left out.", file=sys.stderr)
                continue
            packed = LIBRARIES[name].packed_input
            frames = Path(folder, "packed" if packed else "raw")
            if not frames.exists():
                write_frames(work, env, frames, packed=packed)
            if name == "flashbax" and _batch_bytes(frames) > _THREAD_HEAP_BYTES:
                python = ["env", "MALLOC_ARENA_MAX=1", *python]  # Or XLA's threads map each anew.
            command = [*python, "-m", "benchmarks.peers.worker", name, env, str(frames)]
            workers[name] = Process(command, stack)
            results[name] = workers[name]("fill")
            if (env, name) == (ENV, "stitcher, packed"):
                with contextlib.ExitStack() as once:
                    results[name]["larger"] = Process(command, once)("fill", LAPS)["resident"]
        rounds: dict[str, list[Any]] = {name: [] for name in workers}
        segments = work.sizes[env][1] // SEGMENT
        for _ in range(2 * work.rounds - 1):
            for name, worker in workers.items():
                batches = worker("sample", 100, 0.7)
                # A buffer that queues is timed over a whole lap, so its last pass counts little.
                rate = worker("add", segments if "stitcher" in name else segments // 8)
                rounds[name].append((batches, rate, statistics.median(worker("block", 4))))
    for name, result in results.items():
        batches, rates, blocks = zip(*rounds[name], strict=True)
        result["sample"] = Measured([1e3 * statistics.median(times) for times in batches], min)
        result["p99"] = 1e3 * float(np.percentile(np.concatenate(batches), 99))
        result |= {"adds": Measured(rates, max), "block": Measured([1e3 * x for x in blocks], min)}
    return results


def side_by_side(work: Workload) -> Iterator[Figure]:
    for env in work.sizes:
        results = measure(work, env)
        for name, result in results.items():
            for measure_name, (key, unit) in {
                "resident": ("resident", "B/step"),
                f"resident at {LAPS} laps": ("larger", "B/step"),
                "stored": ("stored", "B/step"),
                "resident beyond stored": ("working set", "MB"),
                "peak": ("peak", "B/step"),
                "on disk": ("disk", "B/step"),
                "adding": ("adds", "steps/s"),
                "time in add": ("block", "ms"),
                "sample 256": ("sample", "ms"),
                "sample 256, 99th percentile": ("p99", "ms"),
            }.items():
                if result.get(key) is not None:
                    yield Figure(f"{env}: {name}: {measure_name}", result[key], unit)
        yield from _ratios(env, results)


def _batch_bytes(frames: Path) -> int:
    return 2 * BATCH * int(np.load(frames / "obs.npy", mmap_mode="r")[0, 0].nbytes)


def _ratios(env: str, results: dict[str, dict[str, Any]]) -> Iterator[Figure]:
    peers = [result for name, result in results.items() if name in PEERS]
    plain, squeezed = ([p for p in peers if p["compresses"] == c] for c in (False, True))
    ours = results["stitcher"]

    def against(
        name: str, key: str, own: dict[str, Any], others: list[Any], target: float | None
    ) -> Iterator[Figure]:
        """How many times better our best round is than the best of any of the others."""
        if others:
            mine, values = float(own[key]), [float(other[key]) for other in others]
            ratio = mine / max(values) if key == "adds" else min(values) / mine
            yield Figure(f"{env}: {name}", ratio, "x", target and (">=", target))

    is_main, codec = env == ENV, [results["bare codec"]]
    yield from against("adding raw frames, over the bare codec", "adds", ours, codec, 0.7)
    yield from against("adding raw frames, over the fastest peer", "adds", ours, peers, None)
    relabeling = [results[name] for name in RELABELING if name in results]
    yield from against("pairs, faster than any relabeling peer", "sample", ours, relabeling, None)
    if "Symbolic" not in env:
        yield from against("smaller than the best compressing peer", "resident", ours, squeezed, 2)
        target = 2 if env == CLASSIC_PIXELS else None
        yield from against(
            "pairs, faster than any compressing peer", "sample", ours, squeezed, target
        )
        return
    packed, left = results["stitcher, packed"], results["stitcher, left packed"]
    flashbax = [results["flashbax"]] if "flashbax" in results else []
    alike = [x for name, x in results.items() if "left packed" in name and x is not left]
    cpprb = [results["cpprb"]] if "cpprb" in results else []
    for name, key, own, others, target in (
        ("adding packed rows, over cpprb's raw frames", "adds", packed, cpprb, 3.1),
        ("adding packed rows, over the fastest peer's raw frames", "adds", packed, peers, 3),
        ("adding packed rows, over the fastest peer's packed rows", "adds", packed, alike, None),
        ("pairs left packed, faster than any peer's raw frames", "sample", left, plain, 2),
        ("pairs left packed, faster than any peer's packed rows", "sample", left, alike, None),
        ("pairs unpacked, faster than flashbax", "sample", packed, flashbax, 1),
        ("pairs unpacked, faster than any compressing peer", "sample", packed, squeezed, 3),
    ):
        yield from against(name, key, own, others, target if is_main else None)
