"""An actor and a learner that wait for each other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from helpers import check_counting_batch, counting, filled
from stitcher import Hindsight, NotReady, RateLimit
from stitcher._src.write.writer import Writer

LIMIT = RateLimit(4, tolerance=40, min_size=20)


def test_each_side_waits_when_it_is_too_far_ahead():
    buffer = filled(counting(0, 5), rate_limit=LIMIT)
    assert not buffer.can_sample(8)
    with pytest.raises(TimeoutError, match="actor to add"):
        buffer.sample(8, timeout=0.01)
    buffer.add(counting(5, 10))
    buffer.wait()
    buffer.add(counting(10, 15))  # It earns 40 rows.
    with pytest.raises(TimeoutError, match="learner to sample, and did not add"):
        buffer.add(counting(15, 20), timeout=0.01)
    for _ in range(10):
        assert buffer.can_sample(8)
        buffer.sample(8)
    assert not buffer.can_sample(8)
    buffer.add(counting(15, 20))
    buffer.wait()
    assert buffer.stats().steps == 40


@pytest.mark.parametrize("prefetched", [False, True])
def test_threads_keep_the_ratio(prefetched):
    buffer, rows = filled(counting(0, 5), counting(5, 10), rate_limit=LIMIT), 0

    def act():
        for start in range(10, 510, 5):
            buffer.add(counting(start, start + 5), timeout=60)
            assert 4 * 2 * (start - 5) - (rows + 8) <= 40  # A batch may be on its way.

    batches = buffer.batches(8) if prefetched else iter(lambda: buffer.sample(8), None)
    with ThreadPoolExecutor() as pool, buffer:
        actor = pool.submit(act)
        while rows < 4040:
            check_counting_batch(next(batches))
            rows += 8
        actor.result()
        assert not buffer.can_sample(8)


def test_the_actor_is_never_held_up_while_no_episode_has_ended():
    segments = (counting(t, t + 5, length=500) for t in range(0, 500, 5))
    assert filled(*segments, rate_limit=LIMIT, unfinished=False).can_sample(8)


def test_a_full_buffer_can_be_sampled_even_below_min_size():
    buffer = filled(
        counting(0, 104), capacity=40, rate_limit=RateLimit(1, tolerance=200, min_size=40)
    )
    assert len(buffer) < 40
    check_counting_batch(buffer.sample(8, timeout=0))


def test_closing_ends_a_wait():
    buffer = filled(rate_limit=LIMIT)
    batches = buffer.batches(8)
    with ThreadPoolExecutor() as pool:
        learner = pool.submit(list, batches)
        buffer.close()
        assert learner.result(60) == []


def test_settings_that_would_deadlock_are_refused():
    with pytest.raises(ValueError, match="Raise tolerance from 4 to 17"):
        RateLimit(32, tolerance=4)
    with pytest.raises(ValueError, match="Lower min_size"):
        filled(capacity=10, rate_limit=LIMIT)
    buffer = filled(counting(0, 5), counting(5, 10), rate_limit=LIMIT)
    with pytest.raises(ValueError, match="segments of 10 steps, batches of 41 rows"):
        buffer.sample(41)
    buffer.sample(40)
    with pytest.raises(ValueError, match="segments of 12 steps, batches of 40 rows"):
        buffer.add(counting(10, 16))


def batches_allowed(buffer):
    count = 0
    while buffer.can_sample(8):
        buffer.sample(8)
        count += 1
    return count


def test_asking_or_timing_out_does_not_change_what_may_be_added():
    buffer = filled(counting(0, 5), rate_limit=RateLimit(1, tolerance=40))
    assert not buffer.can_sample(70)
    with pytest.raises(TimeoutError):
        buffer.sample(70, timeout=0)
    buffer.add(counting(5, 25))  # With batches of 70, these 40 steps could deadlock.
    assert batches_allowed(buffer) == 10


def test_a_batch_that_is_waiting_counts_against_a_deadlock(monkeypatch):
    buffer = filled(counting(0, 5), rate_limit=RateLimit(1, tolerance=40))
    is_waiting, wait_for = threading.Event(), Writer.wait_for
    monkeypatch.setattr(Writer, "wait_for", lambda *args: is_waiting.set() or wait_for(*args))
    with ThreadPoolExecutor() as pool, buffer:
        pool.submit(buffer.sample, 70)
        assert is_waiting.wait(60)
        with pytest.raises(ValueError, match="segments of 40 steps, batches of 70 rows"):
            buffer.add(counting(5, 25))


def test_a_call_that_fails_neither_spends_nor_earns():
    works = False

    def reward(achieved, goal, extras):
        return achieved[:, 0] if works else 0

    limit, relabel = RateLimit(1, tolerance=40), Hindsight(reward, jit=False)
    buffer = filled(counting(0, 10), rate_limit=limit, relabel=relabel, capacity=10)
    with pytest.raises(NotReady):
        buffer.sample(8, stack=64)
    with pytest.raises(ValueError, match="reward_fn returned"):
        buffer.sample(8)
    with pytest.raises(TimeoutError):
        next(buffer.batches(8, stack=64, timeout=0))
    deleted = jax.device_put(counting(10, 18))
    deleted.obs.delete()
    with pytest.raises(RuntimeError, match="deleted"):
        buffer.add(deleted)
    works = True
    assert batches_allowed(buffer) == 5


def test_a_closed_buffer_has_no_limit():
    buffer = filled(counting(0, 5), rate_limit=RateLimit(1, tolerance=40))
    assert batches_allowed(buffer) == 5
    buffer.close()
    assert buffer.can_sample(8)
    assert jax.jit(lambda: buffer.in_jit.sample(8)[1])()
