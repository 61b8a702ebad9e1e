"""Episodes whose every value says where it is from, and every way to draw from them."""

import contextlib

import jax
import numpy as np

import stitcher
from helpers import filled
from stitcher.packing import Uint8

LANES, STEPS, LANES_A_SOURCE = 3, 40, 2**24
LENGTHS = np.array([4, 7, 11])  # Of each lane's episodes.
FINAL = 500  # What a final observation has more than the reset that follows it.


def code(time, lane, step):
    """`obs["xy"]` of the state with this index."""
    lane = lane % LANES_A_SOURCE
    return np.int32(1 + 1000 * lane + time + FINAL * (step == LENGTHS[lane]))


def code_of(index):
    return code(*np.moveaxis(np.asarray(index), -1, 0))


def observe(xy):
    """Zero bytes of the picture's packing do not stand for zeros."""
    picture = np.where((xy[..., None] >> np.arange(12)[None, None]) & 1, 1, -1)
    return {"xy": xy, "picture": picture.astype(np.float32)}


def walks(start=0, stop=STEPS, *, own_goals=False, final_obs=True):
    time, lane = np.mgrid[start:stop, :LANES].astype(np.int32)
    step = time % LENGTHS[lane]
    ends = step + 1 == LENGTHS[lane]
    xy = code(time, lane, step)
    return stitcher.Segment(
        obs=observe(xy),
        action=xy * 2,
        reward=xy.astype(np.float32),
        terminated=ends & (lane != 1),
        truncated=ends & (lane == 1),
        final_obs=observe(code(time + 1, lane, step + 1)) if final_obs else None,
        goal=-(lane + 1) - time // 3 if own_goals else None,
        extras={"a": xy * 3, "b": (xy * 4, xy * 5)},
    )


def buffer_of(*segments, **options):
    pack = {"picture": Uint8(low=-1, high=1)}
    return filled(*(segments or [walks()]), pack=pack, **options)


def reached(achieved, goal, extras):
    return achieved == goal


def reward(achieved, goal, extras):
    return (achieved == goal).astype(np.float32) - 1


@contextlib.contextmanager
def reader_of(kind, folder, *, own_goals=False, **options):
    """A seeded reader. Two of one kind draw the same rows."""
    segment = walks(own_goals=own_goals)
    with contextlib.ExitStack() as stack:

        def buffer(**options):
            return stack.enter_context(buffer_of(segment, **options))

        if kind == "buffer":
            yield buffer(**options)
        elif kind == "mixture":
            other = stitcher.Sampler(buffer(), **options)
            yield stitcher.Mixture([(buffer(**options), 0.5), (other, 0.5)], seed=0)
        elif kind == "store":
            if not (folder / "store").exists():
                buffer().save(folder / "store")
            yield stitcher.Sampler(folder / "store", seed=0, **options)
        else:
            steps = buffer() if kind == "live" else buffer().episodes[:]
            yield stitcher.Sampler(steps, seed=0, **options)


def _next_batch(reader, size, **options):
    with reader.batches(size, **options) as batches:
        return next(batches)


def _from_pool(reader, size, gamma, **form):
    pool = reader.refill(reader.pool(2 * size, **form), size)
    return pool.sample(jax.random.key(0), size, gamma)


def _in_jit(reader, size, **options):
    batch, ready = jax.jit(lambda: reader.in_jit.sample(size, **options))()
    assert ready
    return batch


KINDS = "buffer", "store", "live", "chosen", "mixture"
WAYS = {
    "sample": lambda reader, size, **options: reader.sample(size, **options),
    "batches": _next_batch,
    "passes": lambda reader, size, **options: next(reader.passes(size, newest=100, **options)),
    "pool": _from_pool,
    "in_jit": _in_jit,
}
FORMS = {
    "plain": {},
    "n_step": {"n_step": 3},
    "stack": {"stack": 3},
    "window": {"window": 4},
}
# Each source and each way once, and the two that differ most from the rest with each other.
CELLS = [(kind, "sample") for kind in KINDS]
CELLS += [("buffer", way) for way in WAYS if way != "sample"]
CELLS += [("mixture", "pool"), ("mixture", "in_jit")]
