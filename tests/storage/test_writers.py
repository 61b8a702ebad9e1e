"""A store has one writer, whatever its file system's locks do. One that loses it stops."""

import dataclasses
import errno
import fcntl
import os
import shutil
import threading

import pytest

import stitcher
from helpers import check_counting, contents, counting, filled, run_python
from stitcher_storage import locate


def other(start, stop):
    segment = counting(start, stop)
    return dataclasses.replace(segment, obs=segment.obs + 7)


@pytest.fixture(params=["do nothing", "do not exist"])
def no_locks(request, monkeypatch):
    """As between two machines on NFS, and as on Lustre when it is mounted without `flock`."""

    def flock(descriptor, operation):
        if request.param == "do not exist":
            raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)


def stops(buffer, message, now):
    buffer.add(other(now, now + 200))
    for call in (buffer.flush, buffer.close):
        with pytest.raises(stitcher.StoreLocked, match=message):
            call()


@pytest.mark.parametrize("new_one_has_closed", [False, True])
def test_a_resubmitted_job_stops_the_old_one(tmp_path, no_locks, new_one_has_closed):
    options = {"path": tmp_path, "capacity": 100}
    old = filled(counting(0, 20), **options)
    old.flush()
    with filled(counting(20, 30), resume=True, **options) as new:
        new.close() if new_one_has_closed else new.flush()
        before = contents(tmp_path)
        stops(old, "taken over", 20)
        assert contents(tmp_path) == before
    assert check_counting(stitcher.open(tmp_path)) == 60


@pytest.mark.parametrize("mistake", [{}, {"resume": True, "autoreset": "next_step"}])
def test_a_start_that_is_refused_does_not_stop_the_writer(tmp_path, no_locks, mistake):
    with filled(counting(0, 20), path=tmp_path) as buffer:
        buffer.flush()
        with pytest.raises((FileExistsError, ValueError)):
            filled(path=tmp_path, **mistake)
        buffer.add(counting(20, 30))
    assert check_counting(stitcher.open(tmp_path)) == 60


@pytest.mark.parametrize("moment", range(0, 24, 3))
def test_a_takeover_in_the_middle_of_a_write(tmp_path, no_locks, monkeypatch, moment):
    """The old writer has made all its checks, and is held just before a file gets its name."""
    options = {"path": tmp_path, "capacity": 64}
    old = filled(counting(0, 40), **options)
    token = old.checkpoint()
    (fence,) = (str(x) for x in (tmp_path / "writer.lock").iterdir() if x.is_dir())
    held, go, left, replace = threading.Event(), threading.Event(), iter(range(moment)), os.replace

    def slow_replace(source, target):
        if fence in f"{source} {target}" and next(left, None) is None:
            held.set()
            assert go.wait(60)
        replace(source, target)

    monkeypatch.setattr(os, "replace", slow_replace)
    old.add(other(40, 200))
    assert held.wait(60)
    with filled(counting(40, 65), resume=token, **options) as new:
        new.flush()
        before = contents(tmp_path)
        go.set()
        with pytest.raises(stitcher.StoreLocked, match="taken over"):
            old.close()
        assert contents(tmp_path) == before
    assert check_counting(stitcher.open(tmp_path)) == new.stats().steps >= 64


@pytest.mark.parametrize("new_run", [False, True])
@pytest.mark.parametrize("moved", [False, True])
def test_a_writer_whose_folder_is_gone_stops(tmp_path, moved, new_run):
    path = tmp_path / "run"
    old = filled(counting(0, 20), path=path)
    old.flush()
    path.rename(tmp_path / "moved") if moved else shutil.rmtree(path)
    if new_run:
        filled(counting(0, 10), path=path).close()
    before = contents(path)
    stops(old, "moved, removed or replaced", 20)
    assert (path.exists(), contents(path)) == (new_run, before)
    if moved:
        filled(counting(20, 25), path=tmp_path / "moved", resume=True).close()
        assert check_counting(stitcher.open(tmp_path / "moved")) == 50


def test_a_writer_whose_folder_was_emptied_stops(tmp_path):
    old = filled(counting(0, 20), path=tmp_path)
    old.flush()
    for entry in tmp_path.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    stops(old, "its files were removed", 20)
    assert contents(tmp_path) == {}


def test_a_writer_never_draws_the_rows_of_the_run_that_replaced_it(tmp_path):
    old = filled(counting(0, 200), path=tmp_path / "run", capacity=400)
    old.flush()
    old.sample(256)
    shutil.rmtree(tmp_path / "run")
    filled(other(0, 200), path=tmp_path / "run", capacity=400).close()
    with pytest.raises(stitcher.Evicted, match="replaced"):
        old.sample(256)
    stops(old, "replaced", 200)


def test_a_lock_on_a_file_turns_a_writer_away_where_one_on_a_folder_does_not(tmp_path, monkeypatch):
    """On NFS and Lustre, only the locks of files reach other machines."""
    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda x, how: os.path.isdir(x) or flock(x, how))  # noqa: PTH112
    with filled(counting(0, 5), path=tmp_path) as buffer:
        with pytest.raises(stitcher.StoreLocked, match="Another buffer is writing"):
            filled(path=tmp_path, resume=True)
        buffer.add(counting(5, 10))
    assert check_counting(stitcher.open(tmp_path)) == 20


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_kernel_that_refuses_every_lock(tmp_path):
    code = """
import sys
from helpers import *
for start in (0, 100):
    filled(counting(start, start + 100), path=sys.argv[1], capacity=100, resume=True).close()
print(check_counting(stitcher.open(sys.argv[1])), stitcher.verify(sys.argv[1], progress=False).ok)
"""
    log = tmp_path / "log"
    strace = ["strace", "-f", "-o", log, "-e", "flock,fcntl", "-e", "inject=flock:error=ENOSYS"]
    assert run_python(code, tmp_path / "store", prefix=strace) == "104 True\n"
    assert "ENOSYS" in log.read_text()
    assert "SETLK" not in log.read_text()


@pytest.mark.parametrize("in_context", [False, True])
def test_the_options_of_a_spec_are_kept(tmp_path, monkeypatch, in_context):
    options = {"file_io_sync": False, "file_io_concurrency": {"limit": 3}}
    options |= {"file_io_locking": {"mode": "lockfile"}}
    spec = {"driver": "file", "path": f"{tmp_path}/a"}
    spec |= {"context": options} if in_context else options
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    filled(counting(0, 20), path=spec).close()
    assert not synced
    filled(counting(0, 20), path=tmp_path / "b").close()
    assert synced
    assert check_counting(stitcher.open(spec)) == 40
    for folder in (locate(spec), locate(spec | {"path": str(tmp_path)}).stores()[0]):
        opened = str(folder.kvstore.spec(unbind_context=True).to_json())
        assert "'limit': 3" in opened
        assert "lockfile" in opened
