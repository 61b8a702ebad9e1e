"""Measures one buffer. `main` does so in a process of its own."""

import contextlib
import os
import pickle
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from stitcher.memory._peers import PEERS, Library
from stitcher.memory._resident import held
from stitcher.memory._steps import Steps

if TYPE_CHECKING:
    from stitcher.memory._ours import Ours, Setup

GROWTH_BYTES = 2**26  # What the larger buffer should hold, to stand out from the allocator's noise.
_LEAST_SEGMENTS, _TRIAL_SEGMENTS = 8, 64
_ROUNDS = 3  # A round sometimes reuses some 10 MB that the allocator kept. The median ignores it.
_NOISE_BYTES = 2**19  # The least noise reported, since two readings may agree by chance.


@dataclass(frozen=True)
class Job:
    """What to measure.

    Attributes:
        contender: A `Setup` of ours, or a peer's name.
        seconds: About the most that filling the larger buffer may take.
    """

    steps: Steps
    contender: "Setup | str"
    scratch: Path
    resident: bool
    seconds: float


class _Theirs:
    """A peer, with the methods of `Ours`."""

    _library: Library

    def __init__(self, steps: Steps, name: str) -> None:
        self._steps, self._make = steps, PEERS[name].make

    def start(self, length: int) -> None:
        self._library = self._make(self._steps.as_bytes(0, 1), length)

    def add(self, start: int, stop: int) -> None:
        self._library.add(self._steps.as_bytes(start, stop))
        self._library.settle()

    def finish(self) -> None:
        return

    def stored_bytes(self, scratch: Path) -> int:
        return self._library.stored_bytes()

    def release(self) -> object:
        return vars(self).pop("_library")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides warnings about what would harm training, such as no final_obs. Nothing trains here."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        yield


@_quietly()
def run(job: Job) -> dict[str, Any]:
    """The fields of a `Row` that are measured."""
    steps, length = job.steps, job.steps.length
    contender: Ours | _Theirs
    if isinstance(job.contender, str):
        contender = _Theirs(steps, job.contender)
        if not PEERS[job.contender].make.compresses:  # Its bytes do not depend on the values.
            fits = GROWTH_BYTES // (steps.step_bytes * steps.lanes * steps.segment_length)
            length = min(length, max(fits, 2) * steps.segment_length)
    else:
        from stitcher.memory import _ours

        contender = _ours.Ours(steps, job.contender)
    _fill(contender, steps, length)
    stored = contender.stored_bytes(job.scratch) / (length * steps.lanes)
    contender.release()
    result: dict[str, Any] = {"stored": stored}
    if job.resident:
        result |= _resident(contender, job, stored)
    return result


def _resident(contender: "Ours | _Theirs", job: Job, stored: float) -> dict[str, Any]:
    """Measures the memory of a large buffer minus a small one, so that fixed costs cancel.

    No buffer is freed meanwhile: the next would reuse its pages, and seem smaller than it is.
    """
    steps, segment = job.steps, job.steps.segment_length
    wanted = GROWTH_BYTES / (stored * segment * steps.lanes)
    trial = max(min(steps.length // segment, int(wanted), _TRIAL_SEGMENTS), 4)
    seconds = _fill(contender, steps, trial * segment) / (trial - 1)
    contender.release()
    segments = max(int(min(wanted, job.seconds / seconds)), _LEAST_SEGMENTS)
    small, large = segments // 4 * segment, segments * segment
    kept, sizes = [], []
    for length in (small, *(small, large) * _ROUNDS):  # The first uses up already freed pages.
        _fill(contender, steps, length)
        kept.append(contender.release())
        sizes.append(held())
    grown = [after - before for before, after in pairwise(sizes)]
    more = (large - small) * steps.lanes
    rounds = [(b - a) / more for a, b in zip(grown[::2], grown[1::2], strict=True)]
    resident = median(rounds)
    return {
        "resident": resident,
        "noise": max(
            median(abs(x - resident) for x in rounds), _NOISE_BYTES / more, stored - resident
        ),
        "resident_steps": (small * steps.lanes, large * steps.lanes),
    }


def _fill(contender: "Ours | _Theirs", steps: Steps, length: int) -> float:
    """Fills a new buffer by repeating the steps. Returns the seconds after the first `add`."""
    contender.start(length)
    segments = _segments(steps, length)
    contender.add(*next(segments))
    before = time.perf_counter()
    for start, stop in segments:
        contender.add(start, stop)
    contender.finish()
    return time.perf_counter() - before


def _segments(steps: Steps, length: int) -> Iterator[tuple[int, int]]:
    start = 0
    while length:
        stop = min(start + min(steps.segment_length, length), steps.length)
        yield start, stop
        start, length = stop % steps.length, length - (stop - start)


def main() -> None:
    """Replaces the job in a file with its result."""
    file = Path(sys.argv[1])  # In a private folder, from the process that started this one.
    file.write_bytes(pickle.dumps(run(pickle.loads(file.read_bytes()))))
    os._exit(0)  # Some libraries are slow to free their buffers.
