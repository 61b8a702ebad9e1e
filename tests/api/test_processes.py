"""Forked workers are refused at once, and a sampler can be sent to a spawned one."""

import json
import multiprocessing
import pickle
import shutil

import numpy as np
import pytest

import stitcher
from helpers import (
    assert_same_bits,
    check_counting_batch,
    counting,
    draw,
    filled,
    lanes_from,
    run_python,
    same_first_column,
)

FORKS = """
import json, multiprocessing, sys, warnings
from helpers import *
from stitcher.rollouts import GymnasiumCollector
warnings.simplefilter("ignore")
folder = sys.argv[1]

def attempt(code, copy=None):
    try:
        return repr(eval(code))
    except RuntimeError as error:
        return "refused" if "fork" in str(error) and "spawn" in str(error) else repr(error)

def in_fork(*jobs):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return {job[0]: pool.apply_async(attempt, job).get(60) for job in jobs}

ram = filled(counting(0, 5))
early = in_fork(["filled(counting(0, 5), path=folder + '/early').close()"], ["ram.add(None)"])

disk = filled(counting(0, 10), path=folder + "/disk", prioritize=1)
disk.flush()
sampler, episodes = stitcher.Sampler(folder + "/disk"), stitcher.open(folder + "/disk")
batches, passes = disk.batches(4), disk.passes(4, newest=8)
sampler.sample(4), episodes[0].obs[0]
calls = '''disk.add(counting(10,15)) disk.wait() disk.flush() disk.checkpoint() disk.truncate()
    disk.close() disk.sample(4) disk.can_sample() disk.update_priorities(0,0) ram.save(folder+'/s')
    disk.in_jit.add(counting(10,15)) disk.in_jit.sample(4) next(batches) next(passes)
    sampler.sample(4) sampler.refresh() episodes[0].obs[0] stitcher.open(folder+'/disk')
    stitcher.Sampler(folder+'/disk') stitcher.verify(folder+'/disk') filled(path=folder+'/new')
'''.split()
copies = ["copy.sample(4)", sampler], ["copy[0].obs[0]", episodes]
refused = in_fork(*([call] for call in calls), *copies)
allowed = in_fork(["check_counting(ram.episodes)"])
disk.add(counting(10, 15))
disk.close()
print(json.dumps([list(early.values()), refused, list(allowed.values())]))
"""


def test_a_forked_worker_gets_an_error_that_names_spawn(tmp_path):
    early, refused, allowed = json.loads(run_python(FORKS, tmp_path))
    assert early == ["None", "refused"]  # Before TensorStore is used, its own store still works.
    assert refused == dict.fromkeys(refused, "refused")
    assert allowed == ["10"]
    assert {path.name: len(stitcher.open(path)) for path in tmp_path.iterdir()} == {
        "early": 2,
        "disk": 6,
    }


def test_a_sampler_goes_to_a_spawned_worker(tmp_path):
    filled(counting(0, 20), path=tmp_path).close()
    strategy = {stitcher.geometric(0.9): 0.5, "random": 0.5}
    relabel = stitcher.Hindsight(same_first_column, strategy=strategy)
    sampler = stitcher.Sampler(tmp_path, relabel=relabel, seed=3)
    draw(sampler)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        theirs = pool.apply_async(draw, [sampler]).get(120)
    assert_same_bits(theirs, draw(sampler))


def test_a_copy_keeps_priorities_and_lane_numbers_and_follows_the_writer(tmp_path):
    with filled(counting(0, 10), path=tmp_path / "b") as buffer:
        buffer.flush()
        sampler = stitcher.Sampler(tmp_path, prioritize=1, refresh_seconds=None, seed=0)
        filled(lanes_from(2, counting(0, 5)), path=tmp_path / "a").close()  # Found second.
        sampler.refresh()
        sampler.update_priorities(np.array([[3, 2, 3]]), [29.0])
        copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(sampler))))
        assert len(copy) == 30
        assert_same_bits(batch := draw(copy, 4096), draw(sampler, 4096))
        assert (batch.obs[:, 0] == 3002).mean() == pytest.approx(0.5, abs=0.03)
        buffer.add(counting(10, 15))
    copy.refresh()
    assert (len(copy), len(sampler)) == (40, 30)
    check_counting_batch(draw(copy))


def test_a_copy_reads_nothing_until_it_is_used(tmp_path):
    filled(counting(0, 5), path=tmp_path / "store").close()
    pickled = pickle.dumps(stitcher.Sampler(tmp_path / "store"))
    shutil.rmtree(tmp_path / "store")
    copy = pickle.loads(pickled)
    with pytest.raises(FileNotFoundError, match="not an episode store"):
        copy.sample(4)


def test_pickling_a_buffer_names_the_sampler():
    with pytest.raises(TypeError, match=r"stitcher\.Sampler\(path\)"):
        pickle.dumps(filled())
