"""One library in a process of its own, which answers each request with a line of JSON."""

import ctypes
import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.libraries import LIBRARIES, Rows, Stitcher
from stitcher.memory._resident import held

SEGMENT = 8
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


class Worker:
    def __init__(self, name: str, env: str, folder: str) -> None:
        # Copy-on-write, since some libraries refuse arrays that are read-only.
        self.data = {
            p.stem: np.asarray(np.load(p, mmap_mode="c")) for p in Path(folder).glob("*.npy")
        }
        self.steps, self.lanes = self.data["done"].shape
        make, module, *_ = LIBRARIES[name]
        self.make, self.time = partial(make, env=env) if module == "stitcher" else make, 0

    def fill(self) -> dict[str, Any]:
        """Fills a buffer with the recording, and measures its bytes a step.

        A small one goes first, to leave out what a library loads.
        """
        small = self.make(self._rows(0), 2 * SEGMENT)
        small.add(self._rows(0))
        small.settle()
        start, size = held(), self.steps * self.lanes
        self.library = self.make(self._rows(0), self.steps)
        self.add(self.steps // SEGMENT)
        sizes = {"resident": (held() - start) / size}
        if isinstance(self.library, Stitcher):
            sizes["stored"] = self.library.stored_bytes() / size
        _reuse_freed_memory()
        return sizes

    def add(self, segments: int) -> float:
        """The steps a second, until they are stored."""
        start = time.perf_counter()
        for _ in range(segments):
            self.library.add(self._next())
        self.library.settle()
        return segments * SEGMENT * self.lanes / (time.perf_counter() - start)

    def sample(self, most: int, seconds: float) -> list[float]:
        """The seconds for each of some batches, after one that is not counted."""
        self.library.sample()
        times: list[float] = []
        while len(times) < most and (len(times) < 3 or sum(times) < seconds):
            start = time.perf_counter()
            self.library.sample()
            times.append(time.perf_counter() - start)
        return times

    def _next(self) -> Rows:
        self.time += SEGMENT
        return self._rows((self.time - SEGMENT) % self.steps)

    def _rows(self, start: int) -> Rows:
        rows = {name: x[start : start + SEGMENT] for name, x in self.data.items()}
        after = slice(start + 1, start + 1 + SEGMENT)  # These two have one more step.
        return rows | {f"next_{name}": self.data[name][after] for name in ("obs", "position")}


def _reuse_freed_memory() -> None:
    """Has glibc keep the pages of a freed batch for the next, in every library's process alike.

    stitcher gives such a hint itself. Without one, a peer spends most of a batch's time in page
    faults, and looks up to ten times as slow as it can be.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_TOP_PAD, 2**26)  # A thread's heap, which is otherwise unmapped when it is empty.
        mallopt(_M_MMAP_MAX, 0)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints is no answer.
    worker = Worker(*sys.argv[1:])
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, name)(*arguments)), file=answers)
    os._exit(0)  # Some take long to take their buffers apart.


if __name__ == "__main__":
    main()
