"""Batches that cannot fit in memory, and timeouts at their extremes."""

import json
import math
import re
import sys
import threading
from functools import partial

import jax
import numpy as np
import pytest

import stitcher
from helpers import assert_same_bits, check_counting_batch, counting, draw, filled, run_python
from stitcher._src.device import memory


@pytest.mark.parametrize(
    ("size", "form"),
    [
        (10**12, {}),
        ((2**40, 2**40), {}),
        (10**6, {"window": 10**7}),
        (10**12, {"n_step": 2, "gamma": 1}),
    ],
    ids=str,
)
def test_an_impossible_batch_is_refused_by_every_way_in_and_changes_nothing(tmp_path, size, form):
    buffer, twin = filled(counting(0, 10), path=tmp_path), filled(counting(0, 10))
    buffer.flush()
    for call in (buffer.sample, buffer.batches, buffer.in_jit.sample):
        with pytest.raises(ValueError, match=r"needs about [\d,]+ bytes .* has room for"):
            call(size, **form)
    with pytest.raises(ValueError, match="needs about"):
        stitcher.Sampler(tmp_path).sample(size, **form)
    assert buffer.can_sample(size) is False
    assert_same_bits(draw(buffer), draw(twin))
    buffer.close()


def test_it_is_refused_when_the_rows_come_later_and_a_pass_counts_the_rows_that_exist():
    buffer = filled()
    batches = buffer.batches(10**12, window="episode")
    buffer.add(counting(0, 10))
    with pytest.raises(ValueError, match="rows of 8 steps needs about"):
        next(batches)
    assert [len(batch.reward) for batch in buffer.passes(10**12, newest=10**12)] == [20]


CAPPED = """
import json, resource, psutil
from helpers import *
from stitcher.packing import Bits
x, obs = np.ones((64, 4), np.float32), np.ones((64, 4, 8192), np.float32)
buffer = filled(stitcher.Segment(obs, x, x, x), pack=Bits())
buffer.sample(4)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, -1))
def peak():  # `ru_maxrss` would start at the peak of the process that runs the tests.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
before, errors = peak(), []
for call in (
    lambda: buffer.sample(50_000),
    lambda: buffer.sample(16, window=10_000),
    lambda: buffer.passes(256, newest=256, stack=1024),
):
    try:
        call()
    except ValueError as error:
        errors.append(str(error))
grown = peak() - before
print(json.dumps([errors, grown, len(buffer.sample(50_000, unpack=False).reward)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.optimized
@pytest.mark.long
def test_under_a_cap_nothing_is_filled_first_and_what_fits_is_drawn():
    errors, grown, packed_rows = json.loads(run_python(CAPPED))
    assert len(errors) == 3
    needed = int(re.search(r"about ([\d,]+) bytes", errors[0])[1].replace(",", ""))
    assert 1 < needed / (50_000 * 2 * 8192 * 4) < 2  # Two frames for each row, and scratch.
    assert grown < 2**25
    assert packed_rows == 50_000


@pytest.mark.parametrize(
    ("line", "folder", "name"),
    [("0::/job/step", "", "memory.max"), ("4:memory:/job/step", "memory", "memory.limit_in_bytes")],
)
def test_the_limit_of_a_job_s_cgroup_counts(tmp_path, monkeypatch, line, folder, name):
    (tmp_path / folder / "job/step").mkdir(parents=True)
    (tmp_path / folder / "job/step" / name).write_text("max\n")
    (tmp_path / folder / "job" / name).write_text(f"{2**31}\n")
    (tmp_path / "cgroup").write_text(f"1:cpu:/other\n{line}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert list(memory._cgroup_limits()) == [2**31]


@pytest.mark.parametrize("timeout", [math.inf, 1e300, np.float32("inf")])
def test_an_endless_timeout_waits(tmp_path, timeout):
    limit = stitcher.RateLimit(1, tolerance=100)
    buffer, other = (filled(rate_limit=limit, queue_bytes=1) for _ in range(2))
    for each in (buffer, other):
        threading.Timer(0.05, each.add, [counting(0, 5)]).start()
        if each is buffer:
            check_counting_batch(each.sample(4, timeout=timeout))
        else:
            check_counting_batch(next(each.batches(4, timeout=timeout)))
    for start in range(5, 20, 5):
        buffer.add(counting(start, start + 5), timeout=timeout)
    check_counting_batch(jax.jit(lambda: buffer.in_jit.sample(4, timeout=timeout)[0])())
    buffer.save(tmp_path, timeout)
    for name in ("wait", "flush", "checkpoint", "truncate", "close"):
        getattr(buffer, name)(timeout=timeout)
    assert len(buffer) == 40


@pytest.mark.parametrize("timeout", [math.nan, "5"])
def test_a_timeout_that_is_no_number_is_refused_before_anything_happens(timeout):
    buffer = filled(counting(0, 7))
    for call in (buffer.truncate, buffer.close, partial(buffer.add, counting(7, 8))):
        with pytest.raises(ValueError, match="timeout must be a number of seconds"):
            call(timeout=timeout)
    buffer.add(counting(7, 10))
    buffer.wait()
    assert [len(episode) for episode in buffer.episodes] == [5] * 4


def test_waiting_for_a_batch_ends_in_a_public_error():
    with pytest.raises(stitcher.SampleTimeout, match="No step has been stored") as caught:
        next(filled().batches(4, timeout=0))
    assert isinstance(caught.value, stitcher.NotReady)
    assert isinstance(caught.value, TimeoutError)
    assert "unfinished=True" not in str(caught.value)
