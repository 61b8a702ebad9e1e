"""Where episodes begin and end: faults that other buffers have had, with the right answers."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from helpers import (
    counting,
    draw,
    filled,
    lane,
    pairs,
    reward_if_equal,
)
from stitcher import Hindsight


def test_timeout_bootstraps_from_the_final_state():
    batch = draw(filled(lane([1, 2, 100], truncated=[1], final={1: 3})), gamma=0.5)
    assert pairs(batch.obs, batch.next_obs) == {(1, 2), (2, 3)}
    assert set(batch.discount) == {0.5}
    assert np.array_equal(batch.truncated, batch.obs == 2)


def test_next_step_reset_row_is_never_a_transition():
    buffer = filled(lane([1, 2], terminated=[1]), autoreset="next_step", unfinished=False)
    assert len(buffer) == 0  # Its final observation is still to come.
    buffer.add(lane([3, 100, 101], truncated=[1]))
    buffer.wait()
    batch = draw(buffer)
    assert pairs(batch.obs, batch.next_obs) == {(1, 2), (2, 3), (100, 101)}
    assert (len(buffer), buffer.stats().steps) == (3, 5)


def test_without_final_obs_a_death_is_drawn_and_a_timeout_is_not():
    segment = lane([1, 2, 11, 12], terminated=[1], truncated=[3], goal=np.full(4, 9, np.int32))
    with pytest.warns(UserWarning, match="no deaths.*final_obs") as caught:
        buffer = filled(segment, segment, relabel=Hindsight(reward_if_equal))
    assert len(caught) == 1
    assert caught[0].filename.endswith("helpers.py")
    batch = draw(buffer)
    assert pairs(batch.obs, batch.next_obs) == {(1, 2), (2, 0), (11, 12)}
    assert np.array_equal(~batch.has_next, batch.obs == 2)
    assert np.array_equal(batch.terminated, batch.obs == 2)
    assert not batch.relabeled[batch.obs == 2].any()


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float32, jnp.bfloat16])
def test_flags_of_any_type_and_both_set_means_terminated(dtype):
    segment = lane([0, 1], terminated=[0], truncated=[0, 1], final={0: 5, 1: 6})
    flags = {name: getattr(segment, name).astype(dtype) for name in ("terminated", "truncated")}
    episodes = filled(dataclasses.replace(segment, **flags)).episodes
    assert [(e.terminated, e.truncated) for e in episodes] == [(True, False), (False, True)]


def test_lanes_end_on_their_own():
    terminated = np.zeros((6, 2), bool)
    terminated[4, 0] = terminated[2, 1] = True
    episodes = filled(dataclasses.replace(counting(0, 6), terminated=terminated)).episodes
    assert [(e.id, e.lane, e.length) for e in episodes] == [(0, 1, 3), (1, 0, 5)]


def test_saving_in_mid_episode_then_resetting_gives_two_episodes(tmp_path):
    filled(lane([0, 1, 2], final={})).save(tmp_path)
    with filled(
        lane([50, 51], terminated=[1], final={1: 52}), path=tmp_path, resume=True
    ) as buffer:
        assert [(e.length, e.truncated) for e in buffer.episodes] == [(3, True), (2, False)]
        batch = draw(buffer)
    assert pairs(batch.obs, batch.next_obs) == {(0, 1), (1, 2), (50, 51), (51, 52)}
