"""Opening, locking, resuming and rolling back."""

import dataclasses
import json
import os
import signal

import numpy as np
import pytest

import stitcher
from helpers import (
    FUTURE,
    assert_same_bits,
    check_counting,
    contents,
    counting,
    draw,
    filled,
    python,
)
from stitcher import Hindsight
from stitcher.packing import Raw


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "file", [("notes.txt", "mine"), ("zarr.json", '{"zarr_format": 3, "node_type": "group"}')]
)
def test_a_folder_that_is_not_a_store_is_never_touched(tmp_path, resume, file):
    (tmp_path / file[0]).write_text(file[1])
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="not an episode store"):
        filled(path=tmp_path, resume=resume)
    with pytest.raises(FileExistsError, match="not an episode store"):
        filled(counting(0, 5)).save(tmp_path)
    with pytest.raises(FileExistsError, match="is a file"):
        filled(path=tmp_path / file[0], resume=resume)
    with pytest.raises(FileNotFoundError, match="not an episode store"):
        stitcher.open(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"resume": False}, FileExistsError, "resume=True"),
        ({"resume": "yes"}, ValueError, "resume must be"),
        ({"resume": {"generation": 1}}, ValueError, "token from checkpoint"),
        ({"autoreset": "next_step"}, ValueError, "autoreset 'same_step'"),
        ({"pack": Raw()}, ValueError, "packing"),
        ({"relabel": None}, ValueError, "strategy 'future'"),
        ({"relabel": Hindsight(FUTURE.reward_fn, strategy="final")}, ValueError, "strategy"),
        ({"relabel": Hindsight(FUTURE.reward_fn, k=8)}, ValueError, "the k 4, but .* 8"),
        ({"relabel": Hindsight(FUTURE.reward_fn, achieved="x")}, ValueError, "not a key"),
        ({"capacity": 1}, ValueError, "capacity=1"),
    ],
)
def test_a_store_refuses_other_settings_by_name(tmp_path, options, error, message):
    filled(counting(0, 7), path=tmp_path, relabel=FUTURE).close()
    before = contents(tmp_path)
    with pytest.raises(error, match=message):
        filled(**{"path": tmp_path, "resume": True, "relabel": FUTURE} | options)
    assert contents(tmp_path) == before
    filled(path=tmp_path, resume=True, relabel=FUTURE).close()  # The lock was given back.


def test_a_store_refuses_another_schema(tmp_path):
    filled(counting(0, 5), path=tmp_path).close()
    with filled(path=tmp_path, resume=True) as buffer:
        with pytest.raises(ValueError, match=r"obs has shape \(5, 2, 3\); .* \(5, 2, 40\)"):
            buffer.add(counting(5, 10, width=3))
        with pytest.raises(ValueError, match=r"action\['a'\] is new"):
            buffer.add(dataclasses.replace(counting(5, 10), action={"a": np.zeros((5, 2))}))
        buffer.add(counting(5, 10))
    assert check_counting(stitcher.open(tmp_path)) == 20


def test_a_store_with_no_steps_is_as_good_as_an_empty_folder(tmp_path):
    filled(path=tmp_path, resume=True).close()
    assert len(stitcher.open(tmp_path)) == 0
    filled(counting(0, 5), path=tmp_path, relabel=FUTURE).close()
    assert len(stitcher.open(tmp_path)) == 2


def test_save_refuses_to_overwrite_and_works_after_close(tmp_path):
    buffer = filled(counting(0, 5))
    buffer.close()
    buffer.save(tmp_path)
    with pytest.raises(FileExistsError, match="already holds a store"):
        buffer.save(tmp_path)
    assert check_counting(stitcher.open(tmp_path)) == 10


def test_a_second_writer_is_refused(tmp_path):
    with filled(counting(0, 5), path=tmp_path), pytest.raises(stitcher.StoreLocked):
        filled(path=tmp_path, resume=True)


def test_a_dead_writer_does_not_block_even_if_its_forked_worker_lives(tmp_path):
    code = """
import os, sys, time, warnings
from helpers import *
warnings.simplefilter("ignore")
buffer = filled(counting(0, 5), path=sys.argv[1])
buffer.flush()
if os.fork() == 0:
    print(os.getpid(), flush=True)
time.sleep(120)
"""
    with python(code, tmp_path) as writer:
        worker = int(writer.stdout.readline())
        try:
            with pytest.raises(stitcher.StoreLocked, match="Another buffer is writing"):
                filled(path=tmp_path, resume=True)
            writer.kill()
            writer.wait()
            with filled(path=tmp_path, resume=True) as buffer:
                assert len(buffer) == 10
        finally:
            writer.kill()
            os.kill(worker, signal.SIGKILL)


def train(buffer, start, stop):
    batches = []
    for time in range(start, stop, 7):
        buffer.add(counting(time, time + 7, length=12))
        buffer.wait()
        batches.append(draw(buffer, 32))
    return batches


@pytest.mark.parametrize("strategy", ["future", "random"])
@pytest.mark.parametrize("saved_from_ram", [False, True])
def test_a_run_from_a_checkpoint_gives_the_batches_of_one_that_never_stopped(
    tmp_path, strategy, saved_from_ram
):
    relabel = Hindsight(FUTURE.reward_fn, strategy=strategy)
    options = {"capacity": 400, "relabel": relabel, "unfinished": True}
    with filled(path=None if saved_from_ram else tmp_path, seed=5, **options) as buffer:
        train(buffer, 0, 35)
        token = json.loads(json.dumps(buffer.checkpoint()))
        expected = train(buffer, 35, 105)
        if saved_from_ram:
            buffer.save(tmp_path)
    filled(path=tmp_path, resume=True, **options).close()  # A run in between does no harm.
    for _ in range(2):
        with filled(path=tmp_path, resume=token, **options) as buffer:
            assert buffer.stats().added_steps == 70
            assert_same_bits(train(buffer, 35, 105), expected)


def test_a_checkpoint_before_the_first_step(tmp_path):
    with filled(path=tmp_path) as buffer:
        token = buffer.checkpoint()
        buffer.add(counting(0, 40))
    filled(counting(0, 5), path=tmp_path, resume=token).close()
    assert check_counting(stitcher.open(tmp_path)) == 10


def test_checkpoints_and_readers_of_an_abandoned_future_are_refused(tmp_path):
    path = tmp_path / "store"
    with filled(counting(0, 10), path=path) as buffer:
        early = buffer.checkpoint()
        before = stitcher.open(path)
        buffer.add(counting(10, 20))
        late = buffer.checkpoint()
    abandoned = stitcher.open(path)
    with filled(counting(500, 540), path=path, resume=early) as buffer:
        for _ in range(5):
            buffer.flush()
    with pytest.raises(stitcher.Evicted, match="rolled back"):
        np.asarray(abandoned[-1].obs)
    assert check_counting(before) == 20
    for target, token in ((path, late), (tmp_path / "other", early)):
        with pytest.raises(ValueError, match="not in the history"):
            filled(path=target, resume=token)
    assert len(stitcher.open(path)) == 20


def test_a_reader_keeps_its_view_until_it_refreshes(tmp_path):
    with filled(counting(0, 20), path=tmp_path, capacity=60) as buffer:
        buffer.flush()
        episodes = stitcher.open(tmp_path)
        buffer.add(counting(20, 200))
    assert len(episodes) == 8
    with pytest.raises(stitcher.Evicted, match="Refresh"):
        np.asarray(episodes[0].obs)
    assert episodes.refresh()[-1].id == 79
    assert check_counting(episodes) == 60


@pytest.mark.long
def test_a_reader_beside_a_writer_in_another_process(tmp_path):
    code = """
import itertools, sys
from helpers import *
buffer = filled(counting(0, 10), path=sys.argv[1], capacity=400, relabel=FUTURE)
buffer.flush()
print(flush=True)
for start in range(10, 10**6, 3):
    buffer.add(counting(start, start + 3))
    buffer.flush()
"""
    with python(code, tmp_path) as writer:
        try:
            writer.stdout.readline()
            episodes, rows, newest = stitcher.open(tmp_path), 0, 0
            while newest < 300 or rows < 100:
                assert writer.poll() is None
                try:
                    assert episodes.refresh()[-1].id >= newest
                    newest = episodes[-1].id
                    rows += check_counting(
                        [episodes[-1], episodes[len(episodes) // 2], episodes[0]]
                    )
                except stitcher.Evicted:
                    continue
            assert stitcher.verify(tmp_path, progress=False) == stitcher.Report([], {})
        finally:
            writer.kill()


def test_exactly_capacity_steps_survive_saving_and_reopening_twice(tmp_path):
    filled(counting(0, 50), capacity=100).save(tmp_path)
    for _ in range(2):
        with filled(capacity=100, path=tmp_path, resume=True) as buffer:
            assert len(buffer) == buffer.stats().steps == 100
    with filled(counting(50, 100), capacity=100, path=tmp_path, resume=True) as buffer:
        assert 100 <= buffer.stats().steps <= 125
