"""Random numbers whose whole state is a seed and a count, so that it fits in any checkpoint."""

import enum
import secrets
import threading

import numpy as np

from stitcher._src.base.arrays import Floats
from stitcher._src.base.checks import check_int


class Purpose(enum.IntEnum):
    """What a random stream is for. A seed has an independent stream for each purpose."""

    BATCHES = 0
    REMAPS = 1
    ITERATOR = 2
    OTHER_GOALS = 3  # A `Sampler` over a buffer must not draw the rows that the buffer does.
    MIXTURE = 4


def check_seed(seed: int | None) -> int | None:
    return None if seed is None else check_int("seed", seed, 0, 2**64)


class RandomStream:
    """A thread-safe stream of uniform numbers.

    Attributes:
        seed: If none is given, a random one is chosen, and each copy chooses its own.
        count: How many numbers were drawn. A new stream with this count continues from there.
    """

    def __init__(self, seed: int | None, purpose: Purpose, count: int = 0) -> None:
        self._given, self.purpose, self.count = seed, purpose, count
        self.seed = secrets.randbits(53) if seed is None else seed  # JSON keeps 53 bits exactly.
        bits = np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=(purpose.value,)))
        self._generator = np.random.Generator(bits.advance(count))
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int | None, Purpose, int]]:
        return RandomStream, (self._given, self.purpose, self.count)

    def uniform(self, rows: int, columns: int) -> Floats:
        """`[rows, columns]` numbers in [0, 1). Two calls give the same rows as one longer call."""
        with self._lock:
            self.count += rows * columns
            return self._generator.random((rows, columns))

    def split(self) -> "RandomStream":
        """A new stream for an iterator, seeded by one number of this stream."""
        return RandomStream(int(self.uniform(1, 1)[0, 0] * 2**53), Purpose.ITERATOR)


def further_numbers(numbers: Floats, salt: int) -> Floats:
    """Hashes `numbers` with SplitMix64 into new, independent ones. Each salt gives different ones.

    No stream is consumed, so a seed gives the same rows however many extra numbers are needed.
    """
    bits = (numbers * 2**53).astype(np.uint64) + np.uint64(salt * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits >> np.uint64(11)) * 2.0**-53
