"""What the library costs on tiny rows, beside a NumPy buffer that is written for one task."""

import time
from typing import Any

import jax
import numpy as np

import stitcher
from examples import bit_flipping


class NumpyBuffer(stitcher.EpisodeBuffer):
    """Hindsight for bit flipping as one would write it by hand: raw rings `[time, lane]`.

    It is an `EpisodeBuffer` only so that the same collector and the same loop can drive it.
    """

    def __init__(self, n: int, seed: int) -> None:
        super().__init__(1, autoreset="same_step")
        shape = (bit_flipping.CAPACITY // bit_flipping.LANES, bit_flipping.LANES)
        self.bits, self.next_bits, self.goal = np.zeros((3, *shape, n), bool)
        self.action = np.zeros(shape, np.int32)
        self.ahead = np.zeros(shape, np.int32)  # Rows to the episode's end. 0 while it runs.
        self.starts, self.now = np.zeros(shape[1], int), 0
        self.rng = np.random.default_rng(seed)

    def add(self, segment: stitcher.Segment, **options: Any) -> None:
        segment, size = jax.device_get(segment), len(self.ahead)
        rows = (self.now + np.arange(len(segment.action))) % size
        self.bits[rows], self.goal[rows] = segment.obs["bits"], segment.obs["goal"]
        self.next_bits[rows], self.action[rows] = segment.final_obs["bits"], segment.action
        self.ahead[rows] = 0
        for row, lane in np.argwhere(segment.terminated | segment.truncated):
            times = np.arange(self.starts[lane], self.now + row + 1)
            self.starts[lane] = times[-1] + 1
            self.ahead[times % size, lane] = self.starts[lane] - times
        self.now += len(rows)

    def wait(self, timeout: float | None = None) -> None:
        """`add` leaves nothing to wait for."""

    def sample(self, shape: Any, *, gamma: float) -> stitcher.Batch:
        size, lanes = self.ahead.shape
        lane = self.rng.integers(lanes, size=shape)
        row = self.rng.integers(max(self.now - size, 0), self.starts[lane]) % size
        later = (row + self.rng.integers(self.ahead[row, lane])) % size
        relabeled = self.rng.random(shape) < 0.8
        goal = np.where(relabeled[..., None], self.next_bits[later, lane], self.goal[row, lane])
        after = self.next_bits[row, lane]
        done = (after == goal).all(-1)
        unused = ("has_next", "terminated", "truncated", "goal", "extras", "index", "goal_index")
        batch = stitcher.Batch(
            obs={"bits": self.bits[row, lane], "goal": goal},
            action=self.action[row, lane],
            reward=done.astype(np.float32) - 1,
            next_obs={"bits": after, "goal": goal},
            discount=np.float32(gamma) * ~done,
            relabeled=relabeled,
            **dict.fromkeys(unused),
        )
        return jax.device_put(batch)


def measure(cycles: int) -> None:
    """Times the same training through each buffer, compilation aside."""
    makers = {
        "library": lambda: bit_flipping.make_buffer(50, True, 0),
        "NumPy": lambda: NumpyBuffer(50, 0),
    }
    seconds = {}
    for name, make in makers.items():
        with make() as buffer:
            run = bit_flipping.train(buffer, 50, cycles, 0)
            first = next(run)
            start = time.perf_counter()
            cycle, success = [first, *run][-1]
            seconds[name] = time.perf_counter() - start
        print(f"{name:8} cycles {first[0]} to {cycle} in {seconds[name]:.1f} s, to {success:.1%}")
    print(f"library / NumPy: {seconds['library'] / seconds['NumPy']:.2f}")
