"""The example for a pre-emptible job ends with the same weights, however it is stopped."""

import contextlib
import functools
import io
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from stitcher.cli import main

pytestmark = pytest.mark.timeout(1200)

EXAMPLE = Path(__file__).parents[2] / "examples" / "preemptible.py"
CAPACITY, STEPS = 2048, 8 * 64  # STEPS are added in each iteration.
SMALL = f"--bits=6 --capacity={CAPACITY} --iterations=40 --every=20"
MODES = pytest.mark.parametrize("mode", ["", "--pool"], ids=["priorities", "pool"])

# Runs the script, and holds it at one point until its input is closed. So a signal finds it there.
HARNESS = """
import builtins, os, runpy, sys, threading
import orbax.checkpoint as ocp
import stitcher

event, number = sys.argv[1], int(sys.argv[2])
sys.argv = sys.argv[3:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
say, wait, Buffer = print, ocp.CheckpointManager.wait_until_finished, stitcher.EpisodeBuffer

def hold():
    say("held", flush=True)
    sys.stdin.read()

def print_and_hold(*args, **kwargs):
    say(*args, **kwargs)
    if str(args[0]).split()[:2] == ["iteration", str(number)]:
        hold()

def stall_rename(name, args):
    if name == "os.rename" and str(args[1]).endswith(f"/orbax/{number}"):
        stalled.set()
        threading.Event().wait()

def hold_and_wait(manager):
    if threading.current_thread() is threading.main_thread() and manager.latest_step() == number:
        stalled.wait()
        hold()
    wait(manager)

if event == "iteration":
    builtins.print = print_and_hold
elif event == "save":  # Orbax never finishes this save, and the script goes as far as it will.
    stalled = threading.Event()
    sys.addaudithook(stall_rename)
    ocp.CheckpointManager.wait_until_finished = hold_and_wait
elif event == "no token":
    stitcher.EpisodeBuffer = lambda *args, resume=False, **kwargs: Buffer(
        *args, resume=bool(resume), **kwargs
    )
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@contextlib.contextmanager
def started(folder, flags, event=None, number=0):
    harness = ["-c", HARNESS, event, str(number)] if event else []
    command = [sys.executable, *harness, EXAMPLE, folder, *flags.split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            job.kill()


@contextlib.contextmanager
def held(folder, flags, event, number):
    with started(folder, flags, event, number) as job:
        assert "held\n" in job.stdout, "The script ended before it got there."
        yield job


def output_of(job, status=0):
    output = job.communicate()[0]
    assert job.returncode == status, output
    return output


def run(folder, flags, event=None):
    with started(folder, flags, event) as job:
        return output_of(job)


def kill(job):
    job.send_signal(signal.SIGKILL)
    assert job.wait() == -signal.SIGKILL


def weights(output):
    (digest,) = re.findall(r"^weights ([0-9a-f]{64})$", output, re.MULTILINE)
    return digest


def saves(folder):
    """The iterations whose saves Orbax has finished."""
    return sorted(int(x.name) for x in (folder / "orbax").iterdir() if x.name.isdigit())


def committed(folder):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["info", str(folder / "buffer"), "--json"]) == 0
    return SimpleNamespace(**json.loads(output.getvalue()))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def kill_well_after(folder, flags, checkpoint):
    """Kills the job once it has evicted every step that its newest checkpoint had."""
    with held(folder, flags, "iteration", checkpoint + 10) as job:
        wait_for(lambda: saves(folder) == [checkpoint])
        wait_for(lambda: committed(folder).added_steps > checkpoint * STEPS + 2 * CAPACITY)
        kill(job)
    stats = committed(folder)
    assert saves(folder) == [checkpoint]
    assert stats.steps >= CAPACITY
    assert stats.added_steps - stats.steps > checkpoint * STEPS


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The weights of a run that never stops. For slow tests, since quick ones compile otherwise."""
    return functools.cache(lambda flags: weights(run(tmp_path_factory.mktemp("whole"), flags)))


@pytest.mark.parametrize(
    "mode", ["", pytest.param("--pool", marks=pytest.mark.slow)], ids=["priorities", "pool"]
)
@pytest.mark.long
def test_a_kill_well_after_a_checkpoint_of_a_full_buffer_changes_nothing(tmp_path, mode):
    folder, flags = tmp_path / "killed", f"{SMALL} {mode}"
    assert 20 * STEPS > 2 * CAPACITY
    with started(tmp_path / "whole", f"{flags} --every=1000") as whole:
        kill_well_after(folder, flags, 20)
        output = run(folder, flags)
        assert output.startswith("resumed after iteration 20\n")
        assert weights(output) == weights(output_of(whole))


@pytest.mark.slow
@MODES
def test_sigterm_finishes_the_iteration_and_checkpoints(tmp_path, reference, mode):
    flags = f"{SMALL} {mode}"
    with held(tmp_path, flags, "iteration", 30) as job:
        job.send_signal(signal.SIGTERM)
        assert output_of(job, status=143) == "stopped after iteration 30\n"
    assert saves(tmp_path) == [30]
    output = run(tmp_path, flags)
    assert output.startswith("resumed after iteration 30\n")
    assert weights(output) == reference(flags)
    assert run(tmp_path, flags) == f"resumed after iteration 40\nweights {reference(flags)}\n"


@pytest.mark.slow
@MODES
def test_kills_before_orbax_has_saved_the_newest_token(tmp_path, reference, mode):
    flags = f"{SMALL} {mode}"
    for _ in range(2):
        with held(tmp_path, f"{flags} --every=10", "save", 20) as job:
            kill(job)
        assert saves(tmp_path) == [10]
        assert committed(tmp_path).added_steps >= 20 * STEPS
    output = run(tmp_path, flags)
    assert output.startswith("resumed after iteration 10\n")
    assert weights(output) == reference(flags)


@pytest.mark.slow
@MODES
def test_kills_at_the_start(tmp_path, reference, mode):
    flags = f"{SMALL} {mode}"
    with held(tmp_path, flags, "save", 0) as job:
        kill(job)
    assert saves(tmp_path) == []
    kill_well_after(tmp_path, flags, 0)
    output = run(tmp_path, flags)
    assert output.startswith("resumed after iteration 0\n")
    assert weights(output) == reference(flags)


@pytest.mark.slow
@MODES
def test_the_weights_depend_on_the_token_and_the_seed(tmp_path, reference, mode):
    flags = f"{SMALL} {mode}"
    kill_well_after(tmp_path, flags, 20)
    assert weights(run(tmp_path, flags, "no token")) != reference(flags)
    assert reference(f"{flags} --seed=1") != reference(flags)


@pytest.mark.slow
@MODES
def test_it_learns_at_its_default_settings(tmp_path, mode):
    successes = [float(x) for x in re.findall(r"success +([\d.]+)%", run(tmp_path, mode))]
    assert successes[0] < 10
    assert sum(successes[-3:]) / 3 > 70
