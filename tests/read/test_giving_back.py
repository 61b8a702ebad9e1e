"""The memory that sampling takes beside the store, and that it comes back."""

import json
import platform
import time
import weakref

import pytest

from helpers import counting, filled, run_python
from stitcher._src.read.source import Source

LIFE = """
import json, psutil
from helpers import *
rss, sizes = lambda: psutil.Process().memory_info().rss, {}
rows = counting(0, 16, lanes=16, width=8192)
noise = np.random.default_rng(0).integers(0, 2**30, rows.obs.shape, np.int32)
with filled(rows) as buffer:
    draw(buffer, 256)
del buffer
start = rss()
with filled(*[rows] * 8) as buffer:
    with buffer.batches(256) as batches:
        for _ in range(20):
            jax.block_until_ready(next(batches))
        sizes["in use"] = rss() - start
sizes["closed"] = rss() - start
with filled(*[dataclasses.replace(rows, obs=noise)] * 16) as buffer:
    pass
sizes["full"] = rss() - start
del buffer
sizes["dropped"] = rss() - start
print(json.dumps(sizes))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is about glibc's allocator.")
def test_closing_and_dropping_give_memory_back():
    sizes = json.loads(run_python(LIFE))
    assert sizes["closed"] < 50e6, sizes  # A read may be under way, and holds 17 MB.
    assert sizes["dropped"] < sizes["full"] - 100e6, sizes


@pytest.fixture
def reads(monkeypatch):
    """For each read, a weak reference to its memory. The consumer waits."""
    found, draw = [], Source.draw

    def spy(*arguments):
        time.sleep(0.02)
        drawn = draw(*arguments)
        found.append(weakref.ref(drawn[-1].rows[0].values["obs"][0]))
        return drawn

    monkeypatch.setattr(Source, "draw", spy)
    return found


def test_a_closed_iterator_holds_no_rows(reads):
    with filled(counting(0, 20)) as buffer:
        with buffer.batches(32) as batches:
            for _ in range(4):
                next(batches)
        assert reads
        for _ in range(6000):  # A read may be under way.
            if not any(rows() is not None for rows in reads):
                break
            time.sleep(0.01)
        assert not any(rows() is not None for rows in reads)
        assert list(batches) == []
