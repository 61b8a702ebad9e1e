"""Opening a store loses nothing, and a token brings everything back."""

import dataclasses
import json
import threading

import numpy as np
import pytest

import stitcher
from helpers import (
    FUTURE,
    assert_same_bits,
    check_counting,
    check_counting_batch,
    contents,
    counting,
    draw,
    filled,
    run_python,
)

OPTIONS = {"capacity": 400, "relabel": FUTURE, "prioritize": 1, "keep_checkpoints": 3}


def noisy(start, stop):
    extras = np.random.default_rng(start).random((stop - start, 2, 100), np.float32)
    return dataclasses.replace(counting(start, stop), extras=extras)


def shards(folder):
    return {path: x for path, x in contents(folder).items() if x and not path.name.startswith(".")}


@pytest.fixture
def tokens(tmp_path):
    """Those of a run that has evicted, at the times 103, 303 and 503."""
    tokens = []
    with filled(path=tmp_path, **OPTIONS) as buffer:
        for start, stop in [(0, 103), (103, 303), (303, 503)]:
            buffer.add(noisy(start, stop))
            buffer.wait()
            buffer.sample(1)
            tokens.append(json.loads(json.dumps(buffer.checkpoint())))
        buffer.add(noisy(503, 511))
    return tokens


@pytest.mark.parametrize(
    "change",
    [{}, {"keep_checkpoints": 0}, {"capacity": 20}, {"max_bytes": 30_000}],
    ids=lambda change: next(iter(change), "same"),
)
def test_looking_at_a_store_changes_no_file(tmp_path, tokens, change):
    before = shards(tmp_path)
    for resume in [*tokens, *[True] * bool(change)]:
        with filled(path=tmp_path, resume=resume, shrink=True, **OPTIONS | change) as buffer:
            batch = draw(buffer)
            check_counting_batch(batch)
            buffer.update_priorities(batch.index, np.full(512, 3.0))
            buffer.truncate()
            buffer.flush()
            assert check_counting(buffer.episodes) == buffer.stats().steps
        assert shards(tmp_path) == before


@pytest.mark.parametrize("write", ["add", "checkpoint"])
def test_later_steps_go_at_the_first_write(tmp_path, tokens, write):
    with filled(path=tmp_path, resume=tokens[0], **OPTIONS) as buffer:
        assert stitcher.open(tmp_path)[-1].start == 505
        buffer.add(noisy(103, 110)) if write == "add" else buffer.checkpoint()
    assert check_counting(stitcher.open(tmp_path)) == (220 if write == "add" else 200)
    assert stitcher.verify(tmp_path, progress=False).ok
    with pytest.raises(ValueError, match="not in the history"):
        filled(path=tmp_path, resume=tokens[1], **OPTIONS)


def test_shards_that_fill_before_the_first_write_are_written_and_evicted(tmp_path):
    options = {"path": tmp_path, "capacity": 4000, "relabel": FUTURE}
    with filled(counting(0, 1500, length=1600), **options) as buffer:
        token = buffer.checkpoint()
    with filled(resume=token, **options) as buffer:
        buffer.truncate()  # Their goals take several shards.
        buffer.checkpoint()
        assert stitcher.verify(tmp_path, progress=False).ok
        assert [np.asarray(e.remaps).shape for e in stitcher.open(tmp_path)] == [(1500, 4)] * 2
        buffer.add(counting(1500, 4000))
    assert check_counting(stitcher.open(tmp_path)) == buffer.stats().steps


@pytest.mark.parametrize("how", ["path", "load"])
@pytest.mark.parametrize("limit", ["capacity", "max_bytes"])
def test_a_limit_that_would_drop_steps_is_refused_with_their_count(tmp_path, how, limit):
    filled(noisy(0, 400), path=tmp_path, capacity=800).close()
    before = shards(tmp_path)
    options = {how: tmp_path, "resume": True, limit: {"capacity": 200, "max_bytes": 90_000}[limit]}
    with filled(shrink=True, **options) as buffer:
        dropped = 800 - buffer.stats().steps
    assert 500 < dropped < 750
    with pytest.raises(ValueError, match=f"^{limit}=.* {dropped} of the 800 steps .* shrink=True"):
        filled(**options)
    assert shards(tmp_path) == before
    with filled(**options | {limit: {"capacity": 800, "max_bytes": 10**6}[limit]}) as buffer:
        assert buffer.stats().steps == 800


def test_the_limit_that_a_store_was_written_under_drops_nothing_on_opening(tmp_path):
    options = {"max_bytes": 150_000, "relabel": FUTURE}
    for stop in range(300, 420, 13):  # Some of these end with the store close to its limit.
        path = tmp_path / str(stop)
        with filled(*(noisy(t, t + 13) for t in range(0, stop, 13)), path=path, **options) as first:
            token, steps = first.checkpoint(), first.stats().steps
        loaded = filled(load=path, resume=token, **options)
        assert loaded.stats().steps == steps
        assert_same_bits(draw(loaded), draw(first))
        for _ in range(2):
            with filled(path=path, resume=True, **options) as resumed:
                assert resumed.stats().steps == steps


def test_a_token_outlives_eviction_by_max_bytes(path, tmp_path):
    with filled(noisy(0, 100), path=path, max_bytes=100_000) as buffer:
        token, expected = buffer.checkpoint(), draw(buffer)
        buffer.add(noisy(100, 600))
    if path is None:
        buffer.save(path := tmp_path / "saved")
    with filled(path=path, resume=token, max_bytes=100_000) as again:
        assert_same_bits(draw(again), expected)


def test_a_store_goes_on_keeping_its_checkpoints_unless_told_otherwise(tmp_path, tokens):
    options = OPTIONS | {"keep_checkpoints": None}
    filled(noisy(511, 900), path=tmp_path, resume=True, **options).close()
    with filled(path=tmp_path, resume=tokens[0], **options) as buffer:
        assert check_counting(buffer.episodes) == 200


def test_flush_beside_close_waits_for_the_last_commit(tmp_path, go):
    buffer = stitcher.EpisodeBuffer(100, autoreset="same_step", path=tmp_path)
    buffer.add(counting(0, 5))
    with pytest.raises(TimeoutError):
        buffer.close(timeout=0)
    threading.Timer(0.05, go.set).start()
    buffer.flush()
    assert check_counting(stitcher.open(tmp_path)) == 10


OUTGROWS = """
import resource, sys
import numpy as np, psutil, pytest, stitcher

rng, zeros = np.random.default_rng(0), np.zeros((8, 16), np.float32)
buffer = stitcher.EpisodeBuffer(10**7, autoreset="same_step")
noise = lambda: rng.integers(0, 256, (8, 16, 2**15), np.uint8)
segment = lambda: stitcher.Segment(noise(), zeros, zeros, zeros == 0)
buffer.add(segment())
buffer.wait()
limit = psutil.Process().memory_info().data + 600 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
added = 1
with pytest.raises(ValueError, match=r"about 3\\d\\d GB when full.*path=folder.*max_bytes"):
    while True:
        buffer.add(segment())
        buffer.wait()
        added += 1
buffer.save(sys.argv[1])
assert len(stitcher.open(sys.argv[1])) == 128 * added > 128 * 20
"""


def test_a_buffer_that_outgrows_the_memory_stops_while_it_can_be_saved(tmp_path):
    run_python(OUTGROWS, tmp_path)
