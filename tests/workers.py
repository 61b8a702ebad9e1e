"""Environments that step at different paces, on data that carries its lane and time."""

import jax
import numpy as np

import stitcher

WIDTH = 20  # It makes rows large enough for chunks of one lane.


def length_of(lane):
    return 5 + lane % 3


def state(lane, time):
    return np.tile(np.stack(np.broadcast_arrays(lane, time), -1), WIDTH // 2).astype(np.int32)


def segment(lanes, times, steps=1):
    """The next steps of some lanes. A final observation is its last row's, with the sign turned."""
    lane, time = np.broadcast_arrays(lanes, np.asarray(times) + np.arange(steps)[:, None])
    obs, done = state(lane, time), (time + 1) % length_of(lane) == 0
    reward = lane.astype(np.float32)
    return stitcher.Segment(obs, time.astype(np.int32), reward, done, final_obs=-obs - 1)


class Workers:
    """Adds to a buffer, and knows the `(time, lane)` of each row, in the order of `arrivals`."""

    def __init__(self, paces=None, make=segment):
        self.paces, self.make = paces or {0: 1.0, 1: 0.6, 4: 0.3, 9: 0.05}, make
        self.times, self.arrivals, self.rng = {}, [], np.random.default_rng(0)

    def add(self, buffer, lanes, steps=1, *, named=True):
        times = [self.times.get(lane, 0) for lane in lanes]
        rows = self.make(np.array(lanes, int), np.array(times, int), steps)
        buffer.add(rows, lanes=lanes if named else None)
        self.times |= {lane: time + steps for lane, time in zip(lanes, times, strict=True)}
        self.arrivals += [
            (t + i, x) for i in range(steps) for t, x in zip(times, lanes, strict=True)
        ]

    def run(self, buffer, calls, steps=1):
        """Each call has the lanes that happen to be ready."""
        for _ in range(calls):
            ready = [lane for lane, pace in self.paces.items() if self.rng.random() < pace]
            self.add(buffer, self.rng.permutation(ready).tolist(), steps)
        buffer.wait()
        return buffer

    def drawable(self, buffer):
        """Those of the newest rows whose next state is known."""
        held = self.arrivals[len(self.arrivals) - buffer.stats().steps :]
        return {(t, x) for t, x in held if t + 1 < self.times[x] or (t + 1) % length_of(x) == 0}


def check_batch(batch, first_lane=0):
    """Asserts that each row is the one that its index names, and gives their `(time, lane)`."""
    batch = jax.device_get(batch)
    time, lane, step = batch.index.T
    lane = lane - first_lane
    assert np.array_equal(batch.obs, state(lane, time))
    assert np.array_equal(batch.action, time)
    assert np.array_equal(step, time % length_of(lane))
    assert np.array_equal(batch.terminated, step == length_of(lane) - 1)
    after = np.where(batch.terminated[:, None], -batch.obs - 1, state(lane, time + 1))
    assert np.array_equal(batch.next_obs, after)
    return list(zip(time.tolist(), lane.tolist(), strict=True))


def check_episodes(episodes):
    """Asserts that each has its own rows, and gives their `(time, lane)`."""
    rows = []
    for episode in episodes:
        time = episode.start + np.arange(episode.length)
        assert len(time)
        assert np.array_equal(np.asarray(episode.obs), state(episode.lane, time))
        rows += [(t, episode.lane) for t in time.tolist()]
    return rows
