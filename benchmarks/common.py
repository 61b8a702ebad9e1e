"""The workload that the benchmarks share."""

import contextlib
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from tqdm import tqdm

import stitcher
from benchmarks.recording import CACHE, ENV, SEGMENT, SIZES, recording, segments

PACK = {"symbolic": stitcher.craftax.packing(ENV)}
RAW_STEPS = 64  # Of raw frames, only this many steps are kept in memory: 4 GB at 1,024 lanes.


def same_position(achieved: jax.Array, goal: jax.Array, extras: None) -> jax.Array:
    return (achieved == goal).all(-1)


def same_observation(achieved: Any, goal: Any, extras: None) -> jax.Array:
    return (achieved["symbolic"] == goal["symbolic"]).all(-1)


SMALL_GOAL = stitcher.Hindsight(same_position, achieved="position")
WHOLE_GOAL = stitcher.Hindsight(same_observation)


def new_buffer(*, packed: bool, **options: Any) -> stitcher.EpisodeBuffer:
    options = {"capacity": 10_000_000, "relabel": SMALL_GOAL, "seed": 0} | options
    return stitcher.EpisodeBuffer(autoreset="same_step", pack=PACK if packed else None, **options)


def filled(segments: Iterable[stitcher.Segment], **options: Any) -> stitcher.EpisodeBuffer:
    """A buffer in RAM that holds these packed segments."""
    buffer = new_buffer(packed=True, **options)
    for segment in segments:
        buffer.add(segment, copy=False)
    buffer.flush()
    return buffer


class Workload:
    """Recordings, in the forms that the benchmarks need. Each is made once.

    Attributes:
        sizes: The lanes and steps of each environment's recording.
        recording: That of Craftax-Symbolic, which most benchmarks use.
        many: The steps of the largest stores.
    """

    def __init__(self, sizes: Mapping[str, tuple[int, int]], rounds: int, many: int) -> None:
        self.sizes, self.rounds, self.many = sizes, rounds, many
        self.lanes, self.steps = sizes[ENV]
        self.recording = recording(ENV, *sizes[ENV])

    @classmethod
    def of(cls, *, quick: bool) -> Self:
        return cls({ENV: (32, 256)}, 1, 10**6) if quick else cls(SIZES, 3, 10**8)

    @cached_property
    def raw(self) -> list[stitcher.Segment]:
        """The first few segments, as NumPy arrays."""
        return list(segments(self.recording, min(RAW_STEPS, self.steps)))

    @cached_property
    def packed(self) -> list[stitcher.Segment]:
        """All segments, packed and on the device, as a rollout would deliver them."""
        return self.packed_of(ENV)

    def packed_of(self, env: str) -> list[stitcher.Segment]:
        """A recording's segments, packed. That is slow on a CPU, so they are kept in a file."""
        group, pack = recording(env, *self.sizes[env]), {"symbolic": stitcher.craftax.packing(env)}
        with stitcher.EpisodeBuffer(1, autoreset="same_step", pack=pack) as buffer:
            pack_segment = jax.jit(buffer.pack)
        first = pack_segment(next(segments(group)))
        digest = zlib.crc32(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(first)))
        path = CACHE / f"packed-{group['done'].shape[0]}-{digest:08x}.npz"
        if not path.exists():
            stream = tqdm(
                segments(group), "Packing", group["done"].shape[0] // SEGMENT, leave=False
            )
            rows = [jax.tree.leaves(jax.device_get(pack_segment(s))) for s in stream]
            np.savez(path.with_suffix(".partial.npz"), *map(np.stack, zip(*rows, strict=True)))
            path.with_suffix(".partial.npz").rename(path)
        with np.load(path) as file:
            leaves = zip(*file.values(), strict=True)
            return [jax.device_put(jax.tree.structure(first).unflatten(x)) for x in leaves]

    def replay(self, steps: int) -> Iterable[stitcher.Segment]:
        """At least so many steps: the packed recording, lap after lap."""
        count = -(-steps // (SEGMENT * self.lanes))
        return tqdm(islice(cycle(self.packed), count), "Filling", count, leave=False)

    @cached_property
    def full(self) -> stitcher.EpisodeBuffer:
        """A buffer in RAM that holds the whole recording, packed."""
        return filled(self.packed)

    @cached_property
    def full_unpacked(self) -> stitcher.EpisodeBuffer:
        """The same with no packing."""
        with new_buffer(packed=False) as buffer:
            for segment in tqdm(segments(self.recording), "Filling", len(self.packed), leave=False):
                buffer.add(segment, copy=False)
        return buffer


def time_adding(added: Iterable[stitcher.Segment], *, copy: bool = True, **options: Any) -> float:
    """The seconds to add packed segments to a new buffer, through `flush`."""
    with new_buffer(packed=True, **options) as buffer:
        start = time.perf_counter()
        for segment in added:
            buffer.add(segment, copy=copy)
        buffer.flush()
        return time.perf_counter() - start


def peak_bytes() -> int:
    """The most that this process has had resident."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def warm(store: str) -> None:
    """Brings a store's shards into the page cache."""
    for file in Path(store).rglob("c.*"):
        file.read_bytes()


@contextlib.contextmanager
def busy_thread() -> Iterator[None]:
    """Runs pure Python on another thread, which takes the GIL whenever it is free."""
    running = True

    def spin() -> None:
        while running:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        running = False
        thread.join()
