"""How many programs sampling compiles, how large they are, and how long they are kept."""

import dataclasses
import gc
import pickle
import re
import weakref

import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend

from helpers import counting, draw, filled, same_first_column
from stitcher import Hindsight, geometric
from stitcher._src.read.programs import SPARE_PROGRAMS

SEGMENT = counting(0, 10, width=3)


@pytest.fixture
def compiled():
    """An entry for each program that XLA is asked for, even if it is in a cache on disk."""
    programs = []

    def listen(event, duration, **_):
        programs.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield programs
    jax.monitoring.unregister_event_duration_listener(listen)


class Constant:
    __hash__ = None

    def __init__(self, rewards):
        self.rewards = rewards

    def __call__(self, achieved, goal, extras):
        return jax.numpy.asarray(self.rewards)[goal[:, 0] * 0 + len(self.rewards) // 2]


def rewards(relabel, **options):
    with filled(SEGMENT, relabel=relabel) as buffer:
        return set(draw(buffer, 8, **options).reward.tolist())


@pytest.mark.parametrize("sharded", [False, True])
def test_a_new_but_equal_relabeler_compiles_nothing(sharded, compiled):
    options = {"sharding": jax.device_put(0).sharding} if sharded else {}
    reward_fn, counts = Constant(np.ones(1, np.float32)), []
    for _ in range(3):
        rewards(Hindsight(reward_fn, strategy={geometric(0.9): 0.5, "final": 0.5}), **options)
        counts.append(len(compiled))
        gc.collect(1)
    assert 0 < counts[0] == counts[-1]


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_new_relabeler_sees_what_its_function_reads_now(size):
    reward_fn = Constant(None)
    for reward in (1, 2):
        reward_fn.rewards = np.zeros(size, np.float32)
        reward_fn.rewards[size // 2] = reward
        assert rewards(Hindsight(reward_fn)) == {reward}


def test_a_new_relabeler_does_not_get_the_callback_of_an_earlier_one():
    def reward_fn(achieved, goal, extras):
        rows = np.full(len(goal), reward, np.float32)
        return jax.pure_callback(rows.copy, rows)

    for reward in (1, 2):
        assert rewards(Hindsight(reward_fn)) == {reward}


def test_only_a_few_programs_outlive_their_relabelers(compiled):
    kept, functions = Hindsight(Constant(np.ones(1, np.float32))), []
    rewards(kept)
    for _ in range(SPARE_PROGRAMS + 2):
        relabel = Hindsight(lambda *rows: same_first_column(*rows))
        rewards(relabel)
        functions.append(weakref.ref(relabel.reward_fn))
    compiled.clear()
    gc.collect()
    assert sum(function() is not None for function in functions) == SPARE_PROGRAMS
    rewards(kept)
    assert not compiled


def test_a_relabeler_that_was_used_still_pickles():
    rewards(relabel := Hindsight(same_first_column))
    assert pickle.loads(pickle.dumps(relabel)) == relabel


@pytest.mark.parametrize("leaves", [40, pytest.param(200, marks=pytest.mark.slow)])
def test_leaves_that_pass_through_add_no_kernels(leaves):
    obs = {f"x{i}": SEGMENT.obs + i for i in range(leaves)}
    segment = dataclasses.replace(SEGMENT, obs=obs, final_obs=obs)
    with filled(segment, relabel=Hindsight(same_first_column, achieved="x0")) as buffer:
        before = get_backend().live_executables()
        batch = buffer.sample(8)
        compiled = [x for x in get_backend().live_executables() if x not in before]
    text = "".join(module.to_string() for x in compiled for module in x.hlo_modules())
    assert 0 < len(re.findall(r" fusion\(", text)) < 20
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(batch))
    time, lane, _ = np.asarray(batch.index).T
    for name, x in obs.items():
        assert np.array_equal(batch.obs[name], x[time, lane])
