"""Small segments and goals that tests can check by eye."""

import contextlib
import dataclasses
import fcntl
import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

import stitcher

ROOT = Path(__file__).parents[1]


def equal(achieved, goal, extras):
    return achieved == goal


def reward_if_equal(achieved, goal, extras):
    return (achieved == goal).astype(np.float32)


def lane(obs, *, terminated=(), truncated=(), final=None, **fields):
    """A segment of one lane with scalar observations. `final` maps a row to its final state."""
    rows = np.arange(len(obs))
    if final is not None:
        fields["final_obs"] = np.array([final.get(t, -1) for t in rows], np.int32)
    segment = stitcher.Segment(
        obs=np.array(obs, np.int32),
        action=np.array(obs, np.int32) * 10,
        reward=np.full(len(obs), -1, np.float32),
        terminated=np.isin(rows, terminated),
        truncated=np.isin(rows, truncated),
        **fields,
    )
    return jax.tree.map(lambda x: x[:, None], segment)


def counting(start, stop, *, lanes=2, length=5, width=40):
    """Steps `start:stop` of episodes of `length`. Every observation is 1000 * time + lane."""
    time, lane = np.mgrid[start:stop, :lanes].astype(np.int32)
    obs = np.repeat((1000 * time + lane)[..., None], width, axis=-1)
    done = (time + 1) % length == 0
    return stitcher.Segment(obs, time, lane.astype(np.float32), done, final_obs=-obs - 1)


def lanes_from(first, segment):
    """Lets `counting` carry the lane numbers that a sampler will give it."""
    obs = segment.obs + first
    return dataclasses.replace(segment, obs=obs, final_obs=-obs - 1)


def with_masks(*masks, goals=4, own=0):
    """One lane of episodes, each a list of states, each a set of the goals that hold."""
    table = [np.array([[g in state for g in range(goals)] for state in m]) for m in masks]
    obs, after = np.concatenate([m[:-1] for m in table]), np.concatenate([m[1:] for m in table])
    done = np.concatenate([np.arange(1, len(m)) == len(m) - 1 for m in table])
    segment = stitcher.Segment(
        obs={"mask": obs},
        action=np.zeros(len(obs), np.int32),
        reward=np.full(len(obs), 7, np.float32),
        terminated=np.zeros_like(done),
        truncated=done,
        final_obs={"mask": after},
        goal=np.broadcast_to(np.int32(own), len(obs)),
    )
    return jax.tree.map(lambda x: x[:, None], segment)


def check_counting(episodes, *, length=5):
    """Asserts that episodes from `counting` are whole, and gives the rows that they hold."""
    rows = 0
    for episode in episodes:
        time = episode.start + np.arange(episode.length)
        obs = np.asarray(episode.obs)
        assert (obs == (1000 * time + episode.lane)[:, None]).all()
        assert np.array_equal(np.asarray(episode.action), time)
        assert (np.asarray(episode.reward) == episode.lane).all()
        assert episode.terminated == ((time[-1] + 1) % length == 0)
        if episode.terminated:
            assert np.array_equal(episode.final_obs, -obs[-1] - 1)
        rows += episode.length
    return rows


def check_counting_batch(batch, *, length=5):
    batch = jax.device_get(batch)
    time, lane = batch.index[..., 0], batch.index[..., 1]
    assert (batch.obs == (1000 * time + lane)[..., None]).all()
    assert np.array_equal(batch.action, time)
    assert np.array_equal(batch.terminated, (time + 1) % length == 0)
    after = np.where(batch.terminated[..., None], -batch.obs - 1, batch.obs + 1000)
    assert np.array_equal(batch.next_obs, after)


def same_first_column(achieved, goal, extras):
    return (achieved[:, 0] == goal[:, 0]).astype(np.float32)


FUTURE = stitcher.Hindsight(same_first_column)


def filled(*segments, capacity=100_000, autoreset="same_step", codec="lz4", **options):
    """A buffer with these segments. Left to choose, it would store most made-up rows in zstd."""
    if not isinstance(options.get("resume"), dict):
        options.setdefault("seed", 0)
    buffer = stitcher.EpisodeBuffer(capacity, autoreset=autoreset, codec=codec, **options)
    for segment in segments:
        buffer.add(segment)
    buffer.wait()
    return buffer


def draw(buffer, size=512, **options):
    return jax.device_get(buffer.sample(size, **options))


def contents(folder):
    """Each entry under a folder, with its bytes if it is a file."""
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def pairs(a, b):
    return set(zip(a.tolist(), b.tolist(), strict=True))


def assert_same_bits(actual, expected):
    (xs, ours), (ys, theirs) = jax.tree.flatten(actual), jax.tree.flatten(expected)
    assert ours == theirs
    for x, y in zip(map(np.asarray, xs), map(np.asarray, ys), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert x.tobytes() == y.tobytes()


@contextlib.contextmanager
def for_the_process(option, value):
    """Sets an option of JAX. Unlike its own contexts, this holds in every thread and callback."""
    with ThreadPoolExecutor() as other_thread:  # This one may be within such a context.
        before = other_thread.submit(lambda: jax.config.values[option]).result()
    jax.config.update(option, value)
    try:
        yield
    finally:
        jax.config.update(option, before)


GUARDS = {
    "process": lambda: for_the_process("jax_transfer_guard", "disallow"),
    "context": lambda: jax.transfer_guard("disallow"),
}


def load_textures(env_name):
    """One process at a time: Craftax writes its cache in place, and another could read half."""
    game = "craftax_classic" if "Classic" in env_name else "craftax"
    constants = importlib.import_module(f"craftax.{game}.constants")
    with Path(constants.__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        constants.load_all_textures()


def python(code, *args, prefix=(), **options):
    """Starts a Python process that can import these helpers."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path}
    command = [*prefix, sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, **options)


def run_python(code, *args, timeout=120, **options):
    with python(code, *args, **options) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output
