"""Capacity and `max_bytes`, long runs, and episodes of extreme lengths."""

import dataclasses
import json

import numpy as np
import pytest

import stitcher
from helpers import (
    FUTURE,
    check_counting,
    check_counting_batch,
    counting,
    draw,
    filled,
    run_python,
)


def noisy(start, stop):
    noise = np.random.default_rng(start).integers(0, 256, (stop - start, 2, 500), np.uint8)
    return dataclasses.replace(counting(start, stop), extras=noise)


def test_stats_count_what_is_held():
    stats = filled(counting(0, 57), capacity=64).stats()
    assert (stats.added_steps, stats.steps, stats.transitions) == (114, 66, 64)
    assert (stats.episodes, stats.pending_steps, stats.evicted_unfinished_steps) == (14, 4, 0)
    assert stats.raw_bytes == 66 * (160 + 4 + 4) + 14 * 160
    assert filled().stats() == stitcher.Stats()


@pytest.mark.parametrize("max_bytes", [50_000, 400_000])
def test_max_bytes_is_kept_and_mostly_used(max_bytes, path):
    with filled(relabel=FUTURE, max_bytes=max_bytes, path=path) as buffer:
        for start in range(0, 900, 9):
            buffer.add(noisy(start, start + 9))
            buffer.wait()
            stats = buffer.stats()
            assert stats.stored_bytes <= max_bytes
            assert stats.steps == stats.added_steps or stats.stored_bytes > 0.7 * max_bytes
        assert 0.5 * max_bytes < 500 * stats.steps < max_bytes
        check_counting_batch(buffer.sample(256))
    assert check_counting(buffer.episodes[:9]) > 0
    assert not path or sum(f.stat().st_size for f in path.rglob("c.*")) <= max_bytes


def test_max_bytes_evicts_the_same_however_far_the_writer_lags():
    segments = [noisy(start, start + 3) for start in range(0, 300, 3)]
    patient = filled(max_bytes=60_000, relabel=FUTURE)
    for segment in segments:
        patient.add(segment)
        patient.wait()
    assert filled(*segments, max_bytes=60_000, relabel=FUTURE).stats() == patient.stats()


def test_a_smaller_limit_takes_effect_on_resuming(tmp_path):
    filled(noisy(0, 400), path=tmp_path, capacity=800).close()
    with filled(path=tmp_path, resume=True, capacity=400, shrink=True) as buffer:
        assert 400 <= buffer.stats().steps <= 500
    with filled(path=tmp_path, resume=True, max_bytes=100_000, shrink=True) as buffer:
        assert 50_000 < buffer.stats().stored_bytes <= 100_000
        buffer.checkpoint()
    assert check_counting(stitcher.open(tmp_path)) == buffer.stats().steps


def test_one_episode_of_100_000_steps(path, monkeypatch):
    monkeypatch.setattr("stitcher._src.relabel.hindsight._GOALS_AT_ONCE", 2**16)
    shape = {"lanes": 1, "length": 100_000, "width": 2}
    segments = (counting(t, t + 500, **shape) for t in range(0, 100_000, 500))
    with filled(*segments, relabel=FUTURE, path=path) as buffer:
        check_counting_batch(buffer.sample(256), length=100_000)
    assert check_counting(buffer.episodes, length=100_000) == 100_000
    rows = np.arange(100_000)[:, None]
    share = (np.asarray(buffer.episodes[0].remaps) - rows) / (100_000 - rows)
    assert 0 < share.min() <= share.max() <= 1
    assert share.mean() == pytest.approx(0.5, abs=0.005)


def test_4096_lanes_that_all_end_on_every_step(path):
    segments = (counting(t, t + 8, lanes=4096, length=1, width=2) for t in range(0, 64, 8))
    with filled(*segments, relabel=FUTURE, capacity=4096 * 32, path=path) as buffer:
        assert len(buffer) == len(buffer.episodes) == 4096 * 32
        batch = draw(buffer)
    check_counting_batch(batch, length=1)
    assert np.array_equal(batch.goal, batch.next_obs)


SOAK = """
import dataclasses, json, sys
import psutil
from helpers import *
from stitcher._src.device import allocator
path, steps, prefetch = sys.argv[1] or None, int(sys.argv[2]), int(sys.argv[3])
noise = np.random.default_rng(0).integers(0, 256, (16, 64, 1000), np.uint8)
process, laps = psutil.Process(), []
with filled(capacity=64 * steps, relabel=FUTURE, path=path, queue_bytes=2**23) as buffer:
    batches = buffer.batches(64, prefetch=prefetch)
    for lap in range(50):
        for start in range(lap * steps, (lap + 1) * steps, 16):
            segment = counting(start, start + 16, lanes=64)
            buffer.add(dataclasses.replace(segment, extras=noise))
            check_counting_batch(next(batches))
        buffer.wait()
        allocator.trim()  # The writer's own falls on any lap, by the clock.
        entries = list(Path(path).rglob("*")) if path else []
        laps.append([
            process.memory_info().rss, buffer.stats().stored_bytes, process.num_fds(),
            len(entries), sum(entry.stat().st_size for entry in entries),
        ])
print(json.dumps(laps))
"""


@pytest.mark.parametrize("steps", [64, pytest.param(2048, marks=pytest.mark.slow)])
@pytest.mark.timeout(1200)
@pytest.mark.optimized
@pytest.mark.long
def test_soak_of_50_times_the_capacity(path, steps):
    # A deep prefetch compiles one more program, whenever the consumer has waited often enough.
    # The compiler takes 100 MB, which only the long run can tell from a leak.
    prefetch = 8 if steps == 64 else 128
    laps = np.array(json.loads(run_python(SOAK, path or "", steps, prefetch, timeout=1100)))
    early, late = laps[10:25].max(axis=0), laps[25:].max(axis=0)
    # In the long run, resident memory swings by 100 MB from lap to lap, so its peaks say little.
    early[0], late[0] = np.median(laps[10:25, 0]), np.median(laps[25:, 0])
    # A leak of what passes through would be 20 times the capacity: 80 MB in the short run.
    assert (late <= early * 1.05 + [40e6, 0, 8, 4, 0]).all(), (early, late)


def test_episodes_that_outlive_the_buffer_warn_once():
    segments = (counting(t, t + 10, length=30) for t in range(0, 90, 10))
    with pytest.warns(UserWarning, match="Episodes outlive the buffer") as caught:
        buffer = filled(*segments, capacity=20, unfinished=False)
    buffer.sample(1)
    assert len(caught) == 1
    assert buffer.stats().evicted_unfinished_steps == 3 * 2 * 20
    assert [(e.evicted, e.length) for e in buffer.episodes] == [(20, 10)] * 2
