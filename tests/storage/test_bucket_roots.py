"""A folder of stores in a bucket, and the requests that it costs to follow one."""

import pickle
import threading
from types import SimpleNamespace

import pytest

import stitcher
from helpers import counting, filled
from stitcher._src.api.reader import source_of
from stitcher._src.read import pace
from stitcher_storage import locate
from stitcher_storage.folder import COPY


@pytest.fixture
def clock(monkeypatch):
    """The time by which searches are paced. It stands still, and a search takes none."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    searched = pace.BucketPace.searched
    monkeypatch.setattr(pace, "time", clock)
    monkeypatch.setattr(
        pace.BucketPace, "searched", lambda x, _, found: searched(x, 0, found=found)
    )
    return clock


def save(s3, name):
    filled(counting(0, 10)).save(s3.spec(f"root/{name}"))


def test_a_sampler_follows_its_stores_without_listing_them(s3, clock):
    with filled(counting(0, 10), path=s3.spec("root/a")) as writer:
        writer.flush()
        sampler = stitcher.Sampler(s3.spec("root"), refresh_seconds=0)
        writer.add(counting(10, 20))
    save(s3, "b")
    s3.log.clear()
    assert sampler.can_sample(40)
    assert s3.count("LIST") == 0

    s3.log.clear()
    s3.downloads.clear()
    assert not sampler.can_sample(41)
    with source_of(sampler).members[0].provider.retry():
        assert (s3.log, s3.downloads) == ([("GET", "root/a/zarr.json")] * 2, [])
    clock.now += 1
    assert sampler.can_sample(60)
    assert s3.count("LIST") == 1

    s3.log.clear()
    s3.downloads.clear()
    sampler.refresh()
    assert (s3.count("LIST"), s3.downloads) == (1, [])
    save(s3, "c")
    copy = pickle.loads(pickle.dumps(sampler))
    sampler.refresh()
    assert len(sampler) == len(copy) == 80

    del locate(s3.spec("root/c")).kvstore["zarr.json"]
    del locate(s3.spec("root/c")).kvstore[COPY]
    assert not sampler.can_sample(61)


@pytest.mark.parametrize(
    ("waiting", "took", "expected"),
    [
        (False, 0, [1, 2, 4, 8, 16, 32, 64, 124, 184]),
        (False, 10, [200, 400]),
        (True, 0, [1, 2, 4, 8, 13, 18]),
        (True, 10, [10, 20]),
    ],
)
def test_searches_get_rarer_while_they_find_nothing(monkeypatch, waiting, took, expected):
    now, times = 0, []
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: now))
    searches = pace.BucketPace()
    searches.searched(took, found=True)
    for now in range(expected[-1] + 1):
        if searches.is_time_to_search(waiting=waiting):
            searches.searched(took, found=False)
            times.append(now)
    assert times == expected


def test_a_sampler_with_no_data_finds_the_first_store(s3, clock):
    polling = stitcher.Sampler(s3.spec("root"), refresh_seconds=0)
    waiting = stitcher.Sampler(s3.spec("root"), refresh_seconds=None)
    s3.log.clear()
    with waiting.batches(4, timeout=0.4) as batches, pytest.raises(stitcher.SampleTimeout):
        next(batches)
    assert s3.count("LIST") <= 2

    def start_actor():
        save(s3, "a")
        clock.now += 1

    actor = threading.Thread(target=start_actor)
    actor.start()
    with waiting.batches(4) as batches:
        next(batches)
    actor.join()
    clock.now = 0
    assert polling.can_sample(20)


def test_opening_lists_a_root_once_and_a_store_never(s3):
    save(s3, "a")
    for call in [stitcher.open, stitcher.Sampler, lambda x: stitcher.verify(x, progress=False)]:
        for path, listings in [("root", 1), ("root/a", 0)]:
            s3.log.clear()
            call(s3.spec(path))
            assert s3.count("LIST") == listings
    for path, listings in [("root/new", 1), ("root/a", 0)]:
        s3.log.clear()
        locate(s3.spec(path)).claim()
        assert s3.count("LIST") == listings
    collection = stitcher.open(s3.spec("root"))
    save(s3, "b")
    assert list(collection.refresh().stores) == ["a", "b"]


def test_a_child_is_a_folder_with_either_copy_of_the_commit(s3):
    root = locate(s3.spec("root"))
    for key in ["a/zarr.json", f"b/{COPY}", "c/steps/zarr.json", "d", COPY]:
        root.kvstore[key] = b"{}"
    assert sorted(child.name for child in root._children()) == ["a", "b"]


def test_a_spec_s_context_holds_for_the_stores_under_it(s3):
    save(s3, "a")
    retries = {"max_retries": 3, "initial_delay": "1ms", "max_delay": "1ms"}
    context = {"s3_request_retries": retries, "aws_credentials#ours": {"type": "environment"}}
    root = locate(s3.spec("root", None, context=context, aws_credentials="aws_credentials#ours"))
    (child,) = root.stores()
    s3.fail("GET", "", 503, "SlowDown")
    for folder in [root, child, pickle.loads(pickle.dumps(child))]:
        s3.log.clear()
        with pytest.raises(OSError, match="All 3 retry attempts"):
            folder.commit()
        assert len(s3.log) == 4
