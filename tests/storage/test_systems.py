"""Writing as on macOS and on Windows, whose system calls are stood in for here."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

import stitcher
from helpers import check_counting, counting, filled, run_python
from stitcher_storage.syncing import sync_path


@pytest.fixture
def macos(monkeypatch):
    """The inodes that each kind of sync has reached, and the error that a full one gives."""
    seen = {"full": set(), "plain": set(), "errno": None}

    def full_sync(descriptor, command):
        assert command == 51
        if seen["errno"]:
            raise OSError(seen["errno"], os.strerror(seen["errno"]))
        seen["full"].add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda x: seen["plain"].add(os.fstat(x).st_ino))
    return seen


@pytest.mark.parametrize("refusal", [None, errno.ENOTSUP, errno.EINVAL, errno.ENOTTY])
def test_macos_syncs_each_file_before_it_is_renamed(tmp_path, monkeypatch, macos, refusal):
    macos["errno"], replace, in_time = refusal, os.replace, []
    synced, unused = (macos[x] for x in (("plain", "full") if refusal else ("full", "plain")))

    def checked_replace(source, target):
        in_time.append((inode := Path(source).stat().st_ino) in synced)
        synced.discard(inode)  # Another file may get its number.
        replace(source, target)

    monkeypatch.setattr(os, "replace", checked_replace)
    filled(counting(0, 5), path=tmp_path).close()
    assert set(in_time) == {True}
    assert {x.stat().st_ino for x in (tmp_path, tmp_path / "steps/obs")} <= synced
    assert not unused
    assert check_counting(stitcher.open(tmp_path)) == 10


def test_a_full_sync_that_fails_is_not_taken_for_a_refusal(tmp_path, macos):
    macos["errno"] = errno.EIO
    with pytest.raises(OSError, match="Input/output error"):
        sync_path(tmp_path)


def test_without_fcntl_a_buffer_saves_loads_and_keeps_to_one_writer(tmp_path):
    code = """
import like_windows, sys, stitcher_storage
del sys.modules["fcntl"]  # The tests' helpers import it.
from helpers import *
sys.modules["fcntl"] = None
filled(counting(0, 5)).save("saved")
print(check_counting(filled(counting(5, 10), load="saved").episodes))
first = filled(counting(5, 10), path="saved", resume=True)
first.flush()
filled(counting(10, 15), path="saved", resume=True).close()
try:
    first.add(counting(10, 20))
    first.close()
except stitcher.StoreLocked:
    print(check_counting(stitcher.open("saved")), stitcher.verify("saved", progress=False).ok)
"""
    assert run_python(code, cwd=tmp_path) == "20\n30 True\n"
