"""A buffer in RAM goes through `pickle` and carries on as if it had never left."""

import pickle
from functools import partial

import pytest

import stitcher
from helpers import FUTURE, assert_same_bits, check_counting, counting, draw
from stitcher._src.api import pickling


@pytest.mark.parametrize(("capacity", "steps"), [(1000, 0), (1000, 23), (100, 333), (3000, 2503)])
def test_a_thawed_buffer_gives_the_same_batches(capacity, steps):
    make = partial(stitcher.EpisodeBuffer, capacity, autoreset="same_step", relabel=FUTURE, seed=3)
    original = make()
    original.add(counting(0, steps))
    original.wait()
    if steps:
        draw(original)
    copy = original
    for _ in range(2):
        copy = pickling.thaw(pickle.loads(pickle.dumps(pickling.freeze(copy))), make)
    assert "RAM" in repr(copy)
    assert check_counting(copy.episodes) == check_counting(original.episodes)
    for start, stop in [(steps, steps + 7), (steps + 7, steps + 900)]:
        for buffer in (original, copy):
            buffer.add(counting(start, stop))
            buffer.wait()
        assert_same_bits(draw(copy), draw(original))
        assert len(copy) == len(original)
