"""Windows with no padding: which rows start one, and how often."""

import dataclasses
import json
import pickle
from collections import Counter

import jax
import numpy as np
import pytest
from scipy.stats import chisquare

import stitcher
from helpers import assert_same_bits, counting, draw, filled, lane, reward_if_equal
from stitcher import Hindsight, NotReady, Window
from stitcher._src.api.reader import source_of
from stitcher._src.read.request import BatchSpec

pytestmark = pytest.mark.filterwarnings("ignore:Segments have no final_obs", "ignore:Episodes out")

KEY, DRAWS = jax.random.key(0), 4096
FULL, ACROSS = Window(3, full=True), Window(3, across=True, full=True)


def episodes(**fields):
    """0 1 2 3 4 and 5 6 are terminated, 7 8 9 10 is truncated, and 11 12 13 14 still runs."""
    return lane(range(15), terminated=[4, 6], truncated=[10], **fields)


FINALS = episodes(final={4: 104, 6: 106, 10: 110})
WITH_GOALS = episodes(goal=np.zeros(15, np.int32))
RELABEL = {"relabel": Hindsight(reward_if_equal)}
CASES = {
    "final observations": (FINALS, {}, FULL, {0, 1, 2, 7, 8}),
    "none": (episodes(), {}, FULL, {0, 1, 2, 7}),
    "own goals": (WITH_GOALS, {}, FULL, {0, 1, 2, 7}),
    "relabeling needs next states": (WITH_GOALS, RELABEL, FULL, {0, 1, 7}),
    "next-step resets": (episodes(), {"autoreset": "next_step"}, FULL, {0, 1, 2, 8}),
    "unfinished": (FINALS, {"unfinished": True}, FULL, {0, 1, 2, 7, 8, 11}),
    "evicted": (FINALS, {"capacity": 13}, FULL, {2, 7, 8}),
    "episode starts": (FINALS, {}, Window(3, start="episode", full=True), {0, 7}),
    "across": (FINALS, {}, ACROSS, set(range(9))),
    "across, unfinished": (FINALS, {"unfinished": True}, ACROSS, set(range(12))),
    "across several": (FINALS, {}, Window(10, across=True, full=True), {0, 1, 2, 3}),
}


@pytest.mark.parametrize("case", CASES)
def test_first_rows(case):
    segment, options, window, expected = CASES[case]
    options = {"unfinished": False} | options
    uniform, by_priority = (filled(segment, prioritize=x, **options) for x in (None, 1))
    batches = [draw(buffer, 256, window=window) for buffer in (uniform, by_priority)]
    if window.length == 3 and window.start == "any":
        batches.append(jax.device_get(uniform.pool(2048, window=window).sample(KEY, 256)))
    for batch in batches:
        assert set(batch.obs[:, 0].tolist()) == expected
        assert np.array_equal(batch.valid, batch.obs[:, :-1] < 100)  # All but final observations.


def ragged(start, stop):
    """Episodes of 1, 4 and 9 steps, in a lane each."""
    segment = counting(start, stop, lanes=3, width=1)
    done = (segment.action + 1) % np.array([[1, 4, 9]]) == 0
    return dataclasses.replace(segment, terminated=done, state=np.zeros(3, np.int32))


# After 22 steps, each lane's finished episodes stop at 22, 20 and 18.
FIRST_ROWS = {
    FULL: [(t, 1) for t in range(20) if t % 4 < 2] + [(t, 2) for t in range(18) if t % 9 < 7],
    ACROSS: [(t, b) for b, stop in enumerate([21, 18, 16]) for t in range(stop)],
}


def assert_as_likely(batch, chances):
    counts = Counter(map(tuple, np.asarray(batch.index)[:, :2].tolist()))
    assert counts.keys() == chances.keys()
    expected = np.array(list(chances.values())) * DRAWS / sum(chances.values())
    assert chisquare([counts[row] for row in chances], expected).pvalue > 1e-4


@pytest.mark.parametrize("window", FIRST_ROWS, ids=["within", "across"])
def test_each_first_row_is_as_likely_from_every_source(window):
    buffer, chances = filled(ragged(0, 22), unfinished=False), dict.fromkeys(FIRST_ROWS[window], 1)
    assert_as_likely(buffer.sample(DRAWS, window=window), chances)
    assert_as_likely(next(buffer.batches(DRAWS, window=window)), chances)
    assert_as_likely(buffer.pool(2**18, window=window).sample(KEY, DRAWS), chances)


@pytest.mark.parametrize("window", FIRST_ROWS, ids=["within", "across"])
def test_priorities_hold_among_the_first_rows_as_a_store_grows_and_resumes(window, tmp_path):
    options = {"prioritize": 1, "path": tmp_path, "unfinished": False}
    with filled(ragged(0, 10), **options) as buffer:
        buffer.sample(1, window=window)
        for time in range(10, 22):
            buffer.add(ragged(time, time + 1))
            buffer.wait()
            buffer.sample(1, window=window)
            # Some of these start a full window only later.
            index = np.array([[t, b, 0] for t in range(time + 1) for b in range(3)])
            buffer.update_priorities(index, 1 + index[:, 0] % 3)
        token = json.loads(json.dumps(buffer.checkpoint()))
        batch = draw(buffer, DRAWS, window=window)
    assert_as_likely(batch, {(t, b): 1 + t % 3 for t, b in FIRST_ROWS[window]})
    assert np.allclose(batch.weight, 1 / (1 + batch.index[:, 0] % 3))
    with filled(resume=token, **options) as resumed:
        assert_same_bits(draw(resumed, DRAWS, window=window), batch)


def test_a_sweep_over_lengths_keeps_the_weights_of_a_few():
    buffer = filled(counting(0, 20, length=20), prioritize=1)
    population = source_of(buffer).members[0]
    for length in [*range(1, 21), 1]:
        assert population.can_draw(BatchSpec(window=Window(length, full=True)))
    assert [len(x) for x in population.selector._weights.values()] == [9]
    assert set(draw(buffer, window=FULL).index[:, 0]) == set(range(18))


def test_stacks_and_segments():
    buffer = filled(*(ragged(t, t + 2) for t in range(0, 22, 2)), capacity=45, unfinished=False)
    assert buffer.stats().steps == 45  # From time 7 on, so stacks of 3 from time 9.
    batch = draw(buffer, window=Window(3, start="segment", across=False, full=True), stack=3)
    assert set(map(tuple, batch.index[:, :2].tolist())) == {
        *[(12, 1), (16, 1)],
        *[(10, 2), (12, 2), (14, 2)],
    }
    assert batch.valid.all()


def test_inside_jit_a_batch_is_not_ready_until_an_episode_is_long_enough():
    buffer = filled(lane([0, 1], terminated=[1]))
    sample = jax.jit(lambda: buffer.in_jit.sample(2, window=FULL))
    assert not sample()[1]
    buffer.add(lane([2, 3, 4], terminated=[2]))
    batch, ready = sample()
    assert ready
    assert batch.obs.tolist() == [[2, 3, 4, 0]] * 2
    assert batch.valid.all()


@pytest.mark.parametrize("prioritize", [None, 1])
@pytest.mark.parametrize(
    ("window", "message"),
    [
        (Window(6, full=True), "No episode is long enough .* 6 rows: the longest episode has 5 "),
        (Window(14, across=True, full=True), "No lane .* 14 rows: the longest lane has 13 "),
        (Window(6, start="episode", full=True), "start of any episode.* has 5 .*unfinished=True"),
    ],
)
def test_when_nothing_is_long_enough(window, message, prioritize):
    buffer = filled(FINALS, prioritize=prioritize, unfinished=False)
    with pytest.raises(NotReady, match=message):
        buffer.sample(1, window=window)
    assert buffer.sample(1, window=dataclasses.replace(window, length=window.length - 1))


def test_a_full_window_needs_a_length():
    with pytest.raises(ValueError, match="needs a length"):
        Window(None, start="episode", full=True)


def test_checkpoints_and_pickles_of_other_windows_stay_as_they_were():
    padded = "window=3 start=any across=False stack=1 pad=zeros"
    assert BatchSpec(window=Window(3)).describe() == padded != BatchSpec(window=FULL).describe()
    earlier = Window(3)
    del vars(earlier)["full"]
    assert pickle.loads(pickle.dumps(earlier)) == Window(3) != FULL


@pytest.mark.parametrize("prioritize", [None, 1])
def test_chosen_episodes(prioritize):
    held = filled(FINALS).episodes
    sampler = stitcher.Sampler([held[2], held[1]], prioritize=prioritize)
    assert set(draw(sampler, 256, window=FULL).obs[:, 0].tolist()) == {7, 8}
