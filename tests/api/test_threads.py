"""The queue, the prefetcher and the ways out: nothing hangs, and nothing is shared by mistake."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import stitcher
from helpers import (
    FUTURE,
    assert_same_bits,
    check_counting,
    check_counting_batch,
    counting,
    filled,
    run_python,
)
from stitcher_storage import encoding


def test_a_full_queue_pushes_back_and_timeouts_lose_nothing(go):
    buffer, added = filled(queue_bytes=30_000), 0
    with pytest.raises(TimeoutError, match="did not add"):  # noqa: PT012
        while added < 1000:
            buffer.add(counting(added, added + 5), timeout=0.2)
            added += 5
    assert 15_000 < buffer.stats().queued_bytes <= 30_000
    for call in (buffer.wait, buffer.flush, buffer.checkpoint, buffer.truncate, buffer.close):
        with pytest.raises(TimeoutError, match="stalled"):
            call(timeout=0.01)
    go.set()
    buffer.close()
    assert check_counting(buffer.episodes) == 2 * added


def test_a_segment_larger_than_the_queue_goes_through():
    buffer = filled(*(counting(t, t + 5) for t in range(0, 50, 5)), queue_bytes=1)
    assert check_counting(buffer.episodes) == 100


@pytest.mark.parametrize(
    "name", ["add", "wait", "flush", "checkpoint", "truncate", "save", "batches", "close"]
)
def test_ctrl_c_interrupts_every_blocking_call(go, name, tmp_path):
    buffer = filled(queue_bytes=1)
    buffer.add(counting(0, 5))
    buffer.add(counting(5, 10))
    call = {
        "add": lambda: buffer.add(counting(10, 15)),
        "save": lambda: buffer.save(tmp_path),
        "batches": lambda: next(buffer.batches(1)),
    }.get(name, getattr(buffer, name))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # CI may ignore it.
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            call()
    finally:
        signal.signal(signal.SIGINT, handler)
    go.set()
    buffer.close()
    assert check_counting(buffer.episodes) == 20


def test_a_forgotten_buffer_is_closed_before_python_calls_all_finalizers(tmp_path):
    """JAX's would break a trace that the writer is in the middle of."""
    code = """
import sys, weakref
from helpers import *
buffer = filled(counting(0, 5), path=sys.argv[1])
weakref.finalize(buffer, lambda: print(len(stitcher.open(sys.argv[1]))))
"""
    assert run_python(code, tmp_path) == "2\n"


@pytest.mark.parametrize("ending", ["pass", "raise SystemExit(0)"])
@pytest.mark.long
def test_a_program_that_forgets_close_exits_with_its_data_flushed(tmp_path, ending):
    code = f"""
import sys
from helpers import *
buffer = filled(counting(0, 5, width=999), path=sys.argv[1], pack=stitcher.packing.Raw())
batches = buffer.batches(256)
next(batches)
for start in range(5, 1000, 199):
    segment = counting(start, start + 199, width=999)
    buffer.add(jax.device_put(segment) if start % 2 else segment)
{ending}
"""
    run_python(code, tmp_path)
    episodes = stitcher.open(tmp_path)
    assert len(episodes) == 400
    assert check_counting(episodes[::37]) == 55


def test_a_dropped_buffer_flushes_and_its_threads_end(tmp_path):
    before = set(threading.enumerate())
    buffer = filled(counting(0, 5), path=tmp_path)
    next(buffer.batches(4))
    buffer.add(counting(5, 10))
    started = [t for t in set(threading.enumerate()) - before if "codec" not in t.name]
    assert started
    del buffer
    gc.collect()
    for thread in started:
        thread.join(60)
        assert not thread.is_alive()
    with filled(path=tmp_path, resume=True) as buffer:
        assert len(buffer) == 20


def test_a_buffer_may_be_collected_on_a_thread_that_its_writer_waits_for(tmp_path, monkeypatch):
    before = set(threading.enumerate())
    held, encode = [filled(counting(0, 5, width=999), path=tmp_path)], encoding.encode
    (writer,) = (x for x in set(threading.enumerate()) - before if x.name == "stitcher-writer")
    added, dropped = threading.Event(), threading.Event()

    def encode_and_drop(*args):
        if "codec" in threading.current_thread().name and added.wait(60):
            held.clear()
            dropped.set()
        dropped.wait(60)
        return encode(*args)

    monkeypatch.setattr(encoding, "encode", encode_and_drop)
    held[0].add(counting(5, 300, width=999))
    added.set()
    writer.join(30)
    assert dropped.is_set()
    assert len(stitcher.open(tmp_path)) == 120


def test_adding_sampling_and_counting_from_different_threads(path):
    buffer = filled(counting(0, 10), capacity=120, relabel=FUTURE, path=path)
    done = threading.Event()

    def add():
        try:
            for start in range(10, 1210, 6):
                buffer.add(counting(start, start + 6))
                if start % 12 == 4:
                    buffer.wait()
            buffer.wait()
        finally:
            done.set()

    def repeat(action):
        action()
        while not done.wait(0.001):
            action()

    def count():
        stats = buffer.stats()
        assert stats.transitions + stats.pending_steps == stats.steps <= 150

    with buffer, buffer.batches(32) as batches, ThreadPoolExecutor(5) as pool:
        actions = [lambda: check_counting_batch(buffer.sample(32))] * 2
        actions += [lambda: check_counting_batch(next(batches)), count]
        for action in actions:
            action()
        for future in [*(pool.submit(repeat, action) for action in actions), pool.submit(add)]:
            future.result()
    assert buffer.stats().added_steps == 2420


def test_batches_wait_for_data_and_survive_a_timeout():
    buffer = filled(counting(0, 3), unfinished=False)
    batches = buffer.batches((2, 8), gamma=0.5, timeout=0.5)
    with pytest.raises(TimeoutError, match="6 steps wait in 2 unfinished") as caught:
        next(batches)
    assert isinstance(caught.value, stitcher.NotReady)
    patient = buffer.batches((2, 8), gamma=0.5)
    threading.Timer(0.1, buffer.add, [counting(3, 5)]).start()
    assert set(np.ravel(next(patient).discount).tolist()) == {0, 0.5}
    check_counting_batch(next(batches))


def test_batches_end_when_the_buffer_closes():
    buffer = filled()
    threading.Timer(0.1, buffer.close).start()
    assert list(buffer.batches(4)) == []


def test_batches_do_not_depend_on_the_prefetcher_s_pace():
    def first(count, **options):
        batches = filled(counting(0, 50), relabel=FUTURE).batches(16, **options)
        return jax.device_get([next(batches) for _ in range(count)])

    fast = first(70)
    assert_same_bits(first(70, prefetch=1), fast)
    assert len({batch.index.tobytes() for batch in fast}) == 70
    for batch in fast:
        check_counting_batch(batch)


@pytest.mark.parametrize(("added", "within"), [(1000, 1), (100, 8)])
def test_batches_are_never_stale_for_long(added, within):
    buffer = filled(counting(0, 1000))
    batches = buffer.batches(512, prefetch=8)
    for _ in range(21):
        next(batches)
    time.sleep(0.2)  # The thread reads ahead. If it is late, its batches are only fresher.
    buffer.add(counting(1000, 1000 + added))
    buffer.wait()
    late = [next(batches) for _ in range(within + (within > 1))][-1]
    assert late.action.max() >= 1000


def test_an_idle_writer_lets_segments_gather_unless_it_is_waited_for(monkeypatch):
    monkeypatch.setattr("stitcher._src.write.queue._GATHER_SECONDS", 100)
    buffer = filled(queue_bytes=60_000)
    time.sleep(0.1)  # The writer falls idle.
    buffer.add(counting(0, 5))
    time.sleep(0.1)
    assert len(buffer) == 0
    buffer.wait(timeout=30)
    assert len(buffer) == 10
    for start in range(5, 200, 5):  # More than the queue holds.
        buffer.add(counting(start, start + 5), timeout=30)
    buffer.close(timeout=30)
    assert check_counting(buffer.episodes) == 400
