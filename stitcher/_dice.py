"""Random numbers whose whole state is a seed and a count, so that it fits in any checkpoint."""

import threading

import numpy as np
from numpy.typing import NDArray

SAMPLES, REMAPS, PREFETCH = 0, 1, 2


class Dice:
    """One of a seed's independent streams, from its `count`-th number on. It is thread-safe."""

    def __init__(self, seed: int, stream: int, count: int = 0) -> None:
        self.seed, self._stream, self.count = seed, stream, count
        bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(stream,)))
        self._generator = np.random.Generator(bits.advance(count))
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int, int, int]]:
        return Dice, (self.seed, self._stream, self.count)

    def roll(self, rows: int, columns: int) -> NDArray[np.float64]:
        """Numbers in [0, 1). Two rolls give the same rows as one roll of them all."""
        with self._lock:
            self.count += rows * columns
            return self._generator.random((rows, columns))

    def split(self) -> "Dice":
        """A new stream, which costs this one a single number."""
        return Dice(int(self.roll(1, 1)[0, 0] * 2**53), PREFETCH)
