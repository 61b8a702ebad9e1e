"""A store that is stopped at any moment reopens whole, with all that was flushed."""

import contextlib
import errno
import itertools
import multiprocessing
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import stitcher
from fixtures import format_v1
from helpers import (
    FUTURE,
    ROOT,
    check_counting,
    check_counting_batch,
    counting,
    draw,
    filled,
    run_python,
)
from stitcher_storage import Directory
from stitcher_storage.folder import COPY, LOCK
from workers import Workers, check_batch, check_episodes

OPTIONS = {"capacity": 64, "relabel": FUTURE}
PRIORITIZED = OPTIONS | {"prioritize": 0.6}


def check_and_resume(path, at_least):
    """Asserts that the store is whole up to `at_least` or later, and that a run can go on."""
    if (path / "zarr.json").exists():
        check_counting(stitcher.open(path))
        assert stitcher.verify(path, progress=False).damaged_episodes == []
    with filled(path=path, resume=True, keep_checkpoints=0, shrink=True, **OPTIONS) as buffer:
        now = buffer.stats().added_steps // 2
        assert now >= at_least
        assert check_counting(buffer.episodes) == buffer.stats().steps
        assert buffer.stats().steps >= min(2 * now, 64) or at_least == 0
        buffer.add(counting(now, now + 12))
        buffer.wait()
        check_counting_batch(buffer.sample(64))
    check_counting(stitcher.open(path))
    assert stitcher.verify(path, progress=False).ok
    assert len(list((path / "steps" / "obs").glob("c.*"))) <= 4  # Nothing is left behind.
    assert [entry.name for entry in (path / LOCK).iterdir()] == ["zarr.json"]
    return now


def train(buffer, start, stop):
    """Adds, draws and sets priorities. Gives the rows that it drew, with their weights."""
    buffer.add(counting(start, stop))
    buffer.wait()
    batch = draw(buffer, 16)
    buffer.update_priorities(batch.index, 1.0 + batch.index[:, 0] % 7)
    return batch.index.tolist(), batch.weight.tolist()


def checkpoint_and_train(buffer, said):
    """A round that evicts all that was held. It says its token, and then what it drew."""
    token, now = buffer.checkpoint(), buffer.stats().added_steps // 2
    said((token, None))
    said((token, train(buffer, now, now + 41)))


def check_checkpoint(path, token, drawn):
    """Asserts that a token gives a full buffer, which draws what it drew the first time."""
    assert stitcher.verify(path, progress=False).damaged_episodes == []
    with filled(path=path, resume=token, **PRIORITIZED) as buffer:
        assert buffer.stats().steps >= 64
        check_counting(buffer.episodes)
        now = buffer.stats().added_steps // 2
        assert train(buffer, now, now + 41) == drawn or drawn is None
    assert stitcher.verify(path, progress=False).ok


def check_upgraded(path):
    """Asserts that the store of format 1 is whole, before and after another try."""
    for _ in range(2):
        episodes = stitcher.open(path)
        assert [episode.id for episode in episodes][:5] == [4, 5, 6, 7, 8]
        format_v1.check(episodes)
        assert stitcher.verify(path, progress=False).damaged_episodes == []
        format_v1.open_buffer(path, resume=True).close()
    assert stitcher.verify(path, progress=False).ok
    assert all(b"stitcher" in shard.read_bytes() for shard in path.rglob("c.*"))


class FailingDisk:
    """Fails the n-th change to the disk, and all later ones.

    Files that are handed over together are synced in no fixed order. So of those that were under
    way, a random part is kept and the rest is dropped, as a power cut would.
    """

    def __init__(self, patch, n):
        self.left, self.random, self.error = n, random.Random(n), None
        write, delete = Directory.write, Directory.delete
        patch.setattr(Directory, "write", lambda d, f: self.run(f, lambda k: write(d, {k: f[k]})))
        patch.setattr(Directory, "delete", lambda d, keys: self.run(keys, lambda k: delete(d, [k])))

    def run(self, keys, apply):
        for key in self.random.sample(list(keys), len(keys)):
            if self.left == 0:
                self.error = self.error or OSError(errno.ENOSPC, "No space left on device")
                raise self.error
            self.left -= 1
            apply(key)


def failing_in_turn(scenario, template, folder, stride=1):
    """Runs a scenario on copies of a store, each failing later. Gives each, with what it said."""
    for n in itertools.count(step=stride):
        path, said = shutil.copytree(template, folder / str(n)), []
        with pytest.MonkeyPatch.context() as patch:
            disk, raised = FailingDisk(patch, n), None
            try:
                scenario(path, said.append)
            except OSError as error:
                raised = error
        assert raised is disk.error
        yield path, said
        if not raised:
            break
    assert n > 10


def writing_and_evicting(path, flushed):
    with filled(path=path, **OPTIONS) as buffer:
        for start, stop in itertools.pairwise([0, 7, 20, 43, 50]):
            buffer.add(counting(start, stop))
            buffer.flush()
            flushed(stop)


def resuming_with_less_capacity(path, flushed):
    flushed(93)
    filled(counting(93, 99), path=path, resume=True, shrink=True, **OPTIONS).close()
    flushed(99)


def rolling_back(path, flushed):
    flushed(62)
    filled(counting(62, 70), path=path, resume=TOKENS[0], capacity=200, relabel=FUTURE).close()


def saving(path, flushed):
    buffer = filled(counting(0, 43), **OPTIONS)
    try:
        buffer.save(path)
        flushed(43)
    finally:
        buffer.add(counting(43, 50))  # A failed save leaves the buffer usable.
        buffer.close()


TOKENS = []


@pytest.mark.parametrize(
    "scenario", [writing_and_evicting, resuming_with_less_capacity, rolling_back, saving]
)
@pytest.mark.long
def test_every_storage_operation_fails_in_turn(scenario, tmp_path):
    template = tmp_path / "template"
    template.mkdir()
    if scenario in (resuming_with_less_capacity, rolling_back):
        with filled(counting(0, 62), path=template, capacity=200, relabel=FUTURE) as buffer:
            TOKENS[:] = [buffer.checkpoint()]
            buffer.add(counting(62, 93))
    for path, flushed in failing_in_turn(scenario, template, tmp_path):
        check_and_resume(path, max(flushed, default=0))


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_every_operation_of_a_checkpoint_fails_in_turn(tmp_path, stride):
    first = []
    with filled(path=tmp_path / "template", **PRIORITIZED) as buffer:
        train(buffer, 0, 50)
        checkpoint_and_train(buffer, first.append)

    def scenario(path, said):
        with filled(path=path, resume=first[-1][0], **PRIORITIZED) as buffer:
            train(buffer, 50, 91)
            for _ in range(2):  # The second frees the first token's files.
                checkpoint_and_train(buffer, said)

    for path, said in failing_in_turn(scenario, tmp_path / "template", tmp_path, stride):
        check_checkpoint(path, *[*first, *said][-1])


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_every_operation_of_an_upgrade_fails_in_turn(tmp_path, stride):
    def scenario(path, said):
        format_v1.open_buffer(path, resume=True).close()

    for path, _ in failing_in_turn(scenario, format_v1.STORE, tmp_path, stride):
        check_upgraded(path)


def test_a_failed_writer_raises_the_same_error_for_ever(tmp_path):
    buffer = filled(counting(0, 10), path=tmp_path, **OPTIONS)
    buffer.flush()
    batches = buffer.batches(4)
    with pytest.MonkeyPatch.context() as patch:
        disk = FailingDisk(patch, 0)
        buffer.add(counting(10, 20))
        with pytest.raises(OSError, match="No space"):
            buffer.flush()
    calls = [buffer.wait, buffer.flush, buffer.checkpoint, buffer.truncate, buffer.can_sample]
    calls += [lambda: buffer.add(counting(20, 30)), lambda: buffer.sample(1), lambda: next(batches)]
    for call in [*calls, buffer.close, *calls]:
        with pytest.raises(OSError, match="No space") as caught:
            call()
        assert caught.value is disk.error
    assert check_and_resume(tmp_path, 10) == 10


def test_a_real_refusal_of_the_kernel_keeps_its_errno(tmp_path):
    code = """
import resource, sys
from helpers import *
buffer = filled(counting(0, 10), path=sys.argv[1], capacity=64, relabel=FUTURE)
buffer.flush()
resource.setrlimit(resource.RLIMIT_FSIZE, (64, -1))
buffer.add(counting(10, 20))
try:
    buffer.close()
except OSError as error:
    print(error.errno, error.filename)
"""
    assert run_python(code, tmp_path).startswith(f"{errno.EFBIG} {tmp_path}")
    assert check_and_resume(tmp_path, 10) == 10


def test_steps_are_committed_in_time_without_a_flush(tmp_path, monkeypatch):
    monkeypatch.setattr("stitcher._src.write.upkeep.COMMIT_SECONDS", 0.05)
    with filled(counting(0, 5), path=tmp_path):
        episodes, deadline = stitcher.open(tmp_path), time.monotonic() + 60
        while not episodes.refresh() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert check_counting(episodes) == 10


def run_until_killed(path, mode, pipe):
    if mode == "save":
        buffer = filled(counting(0, 43), **OPTIONS)
        pipe.send("ready")
        for i in itertools.count():
            buffer.save(path / str(i))
            pipe.send(i)
    if mode == "upgrade":
        format_v1.open_buffer(None, resume=True, load=format_v1.STORE)
        pipe.send("ready")
        for i in itertools.count():
            shutil.copytree(format_v1.STORE, path / str(i))
            pipe.send(i)
            format_v1.open_buffer(path / str(i), resume=True).close()
    if mode == "checkpoint":
        buffer = filled(path=path, **PRIORITIZED)
        train(buffer, 0, 50)
        pipe.send("ready")
        while True:
            checkpoint_and_train(buffer, pipe.send)
    filled(counting(0, 5), **OPTIONS)
    pipe.send("ready")
    while True:
        with filled(path=path, resume=True, **OPTIONS) as buffer:
            now = buffer.stats().added_steps // 2
            for size in (3, 17, 1, 40):
                buffer.add(counting(now, now := now + size))
                if size != 17:
                    buffer.flush()
                    pipe.send(now)


def kill_after(seconds, *arguments):
    """Gives all that the victim said. It comes from a server that has already imported JAX."""
    context, said = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["jax", "pytest"])
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=run_until_killed, args=(*arguments, theirs))
    with ours:
        with theirs:
            child.start()
        try:
            assert ours.recv() == "ready"
            if arguments[-1] in ("checkpoint", "upgrade"):  # There must be something to check.
                said.append(ours.recv())
            time.sleep(seconds)
        finally:
            child.kill()
            child.join()
        with contextlib.suppress(EOFError):
            while True:
                said.append(ours.recv())
    assert child.exitcode == -signal.SIGKILL
    return said


@pytest.mark.parametrize(
    "kills", [5, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(3000)])]
)
@pytest.mark.long
def test_sigkill(kills, tmp_path):
    delays, now = random.Random(0), 0
    for kill in range(kills):
        mode = "save" if kill % 5 == 4 else "write"
        path = tmp_path / (f"saves{kill}" if mode == "save" else "store")
        said = kill_after(delays.uniform(0, 0.3), path, mode)
        if mode == "write":
            now = check_and_resume(path, max([now, *said])) + 12
        else:
            assert check_and_resume(path / str(len(said)), 0) in (0, 43)
            assert not said or check_and_resume(path / str(said[-1]), 43) == 43


@pytest.mark.parametrize(
    "kills", [1, pytest.param(60, marks=[pytest.mark.slow, pytest.mark.timeout(3000)])]
)
@pytest.mark.parametrize("mode", ["checkpoint", "upgrade"])
def test_sigkill_during_checkpoints_and_upgrades(mode, kills, tmp_path):
    delays = random.Random(0)
    for kill in range(kills):
        said = kill_after(delays.uniform(0, 0.3), path := tmp_path / str(kill), mode)
        if mode == "checkpoint":
            check_checkpoint(path, *said[-1])
        else:
            check_upgraded(path / str(said[-1]))


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_commit_never_depends_on_what_is_not_yet_synced(tmp_path):
    """Follows the real system calls, and keeps account of what a power cut could undo."""
    store, log = tmp_path / "new" / "store", tmp_path / "log"
    code = f"""
import os, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
from helpers import *
with filled(path=sys.argv[1], capacity=64, relabel=FUTURE) as buffer:
    for start in range(0, 90, 9):
        buffer.add(counting(start, start + 9))
        buffer.flush()
        os.access(sys.argv[1] + "/.", os.F_OK)
"""
    calls = "trace=fsync,fdatasync,/^(open|rename|mkdir|unlink|f?access)"
    command = ["strace", "-f", "-qq", "-z", "-y", "-e", calls, "-o", log, sys.executable, "-B"]
    subprocess.run([*command, "-c", code, store], check=True)

    synced, volatile, seen = set(), set(), []
    for line in log.read_text().splitlines():
        paths = re.findall(rf'["<]({re.escape(str(tmp_path))}[^">]*)', line)
        call = re.search(
            r"sync|rename|mkdir|unlink|access", re.sub(r'["<].*?[">]', "", line).lower()
        )
        if not paths or not call or (call[0] == "access" and paths != [f"{store}/."]):
            continue
        path, commits = Path(paths[-1]), {store / "zarr.json", store / COPY}
        is_private = path.is_relative_to(store / LOCK)
        if call[0] == "sync":  # Also a file that is opened with O_SYNC.
            synced.add(path)
            volatile = {entry for entry in volatile if entry.parent != path}
        elif call[0] == "rename" and not is_private:
            synced.remove(Path(paths[0]))  # Its bytes were durable before it got its name.
            assert path not in commits or volatile <= commits
            volatile.add(path)
        elif call[0] == "mkdir":
            volatile |= set() if is_private else {path}
        else:  # A deletion, which begins as a move, or the return of `flush`.
            assert not volatile
        seen.append(call[0])
    assert seen.count("access") == 10
    assert seen.count("unlink") > 5
    assert seen.count("rename") > 100


@pytest.mark.parametrize(
    "stride", [pytest.param(41, marks=pytest.mark.long), pytest.param(1, marks=pytest.mark.slow)]
)
def test_lanes_that_turn_uneven_survive_a_failure_at_any_write(stride, tmp_path):
    def scenario(path, said):
        workers = Workers()
        workers.times = {0: 10, 1: 10}
        with filled(path=path, resume=token, **OPTIONS) as buffer:
            for _ in range(2):
                said((workers.run(buffer, 5, steps=4).checkpoint(), dict(workers.times)))

    with filled(path=tmp_path / "template", **OPTIONS) as buffer:
        Workers().add(buffer, [0, 1], 10, named=False)
        token = buffer.checkpoint()
    for path, said in failing_in_turn(scenario, tmp_path / "template", tmp_path, stride):
        check_episodes(stitcher.open(path))
        assert stitcher.verify(path, progress=False).damaged_episodes == []
        workers = Workers()
        last, workers.times = said[-1] if said else (token, {0: 10, 1: 10})
        with filled(path=path, resume=last, **OPTIONS) as buffer:
            assert buffer.stats().added_steps == sum(workers.times.values())
            check_episodes(workers.run(buffer, 3, steps=4).episodes)
        check_batch(stitcher.Sampler(path).sample(64))
        assert stitcher.verify(path, progress=False).ok
