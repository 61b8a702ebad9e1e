"""`read`: rows by their index, at offsets within their episodes."""

import jax
import numpy as np
import pytest

import stitcher
from helpers import GUARDS, assert_same_bits, counting, filled
from walks import (
    KINDS,
    LANES_A_SOURCE,
    LENGTHS,
    STEPS,
    buffer_of,
    code,
    code_of,
    observe,
    reader_of,
    reward,
    walks,
)

FUTURE = stitcher.Hindsight(reward, achieved="xy")
OFFSETS = range(-12, 13)


def check(chunk, index, offsets, *, oldest=0, now=STEPS):
    """`chunk` is `[N, K]`, and has exactly the rows that it should."""
    chunk, (time, lane, step) = jax.device_get(chunk), np.asarray(index).T[..., None]
    offsets, length = np.atleast_2d(offsets), LENGTHS[lane % LANES_A_SOURCE]
    valid = (step + offsets >= 0) & (step + offsets < length) & (time >= oldest)
    time, step = time + offsets, step + offsets
    valid &= (time >= oldest) & (time < now)
    assert np.array_equal(chunk.valid, valid)
    xy = code(time, lane, step) * valid
    has_next = valid & ((time + 1 < now) | (step + 1 == length))
    after = code(time + 1, lane, step + 1) * has_next
    for obs, codes, mask in ((chunk.obs, xy, valid), (chunk.next_obs, after, has_next)):
        assert np.array_equal(obs["xy"], codes)
        assert np.array_equal(obs["picture"], observe(codes)["picture"] * mask[..., None])
    assert np.array_equal(chunk.action, 2 * xy)
    assert np.array_equal(chunk.reward, xy)
    assert np.array_equal(chunk.has_next, has_next)
    assert np.array_equal(chunk.terminated | chunk.truncated, valid & (step + 1 == length))
    assert np.array_equal(chunk.discount > 0, has_next & ~chunk.terminated)
    expected = np.stack(np.broadcast_arrays(time, lane, step), axis=-1)
    assert np.array_equal(chunk.index, np.where(valid[..., None], expected, -1))
    assert not chunk.relabeled.any()
    return valid


@pytest.mark.parametrize("way", ["jax", "numpy", "in_jit"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_source_reads_within_episodes(kind, way, tmp_path):
    with reader_of(kind, tmp_path, relabel=FUTURE) as reader, GUARDS["process"]():
        index = reader.sample(64).index
        if way == "in_jit":
            chunk = jax.jit(lambda index: reader.in_jit.read(index, OFFSETS))(index)
        else:
            chunk = reader.read(index, offsets=OFFSETS, to=way)
    valid = check(chunk, index, OFFSETS)
    assert 0 < valid.mean() < 1
    if kind == "mixture":
        source = np.asarray(index)[:, 1:2] // LANES_A_SOURCE
        assert np.array_equal(chunk.source, np.where(valid, source, -1))


def test_running_episodes_are_read_up_to_their_newest_row(path):
    with buffer_of(path=path) as buffer:
        index = np.int32([[39, 1, 4], [35, 1, 0], [33, 2, 0]])
        assert check(buffer.read(index, OFFSETS), index, OFFSETS).sum() == 5 + 5 + 7


def test_each_run_reads_what_its_program_has_just_added():
    def program(run):
        runs.in_jit(run).add(counting(0, 3).replace(action=run + np.ones((3, 2), np.int32)))
        return runs.in_jit(run).read([1, 0, 1], [-1, 1, 2], only=["action"]).action

    with stitcher.Runs([filled(), filled()]) as runs:
        assert jax.jit(jax.vmap(program))(np.int32([0, 1])).tolist() == [[1, 1, 0], [2, 2, 0]]


def test_evicted_rows_are_not_valid(path):
    with buffer_of(capacity=3 * STEPS, path=path) as buffer:
        index = buffer.sample(256).index
        buffer.add(walks(STEPS, STEPS + 19))
        buffer.flush()
        oldest = STEPS + 19 - buffer.stats().steps // 3
        assert 0 < oldest < STEPS
        check(buffer.read(index, OFFSETS), index, OFFSETS, oldest=oldest, now=STEPS + 19)
        stacks = buffer.read(index, stack=3, to="numpy")
    time, _, step = np.asarray(index).T
    assert np.array_equal(stacks.valid, time - np.minimum(step, 2) >= oldest)
    assert np.array_equal(stacks.obs["xy"][:, -1], code_of(index) * stacks.valid)


def test_the_shape_is_that_of_the_index_and_then_of_the_offsets():
    with buffer_of() as buffer:
        batch = buffer.sample((2, 5))
        assert_same_bits(buffer.read(batch.index).replace(valid=None), batch)
        assert buffer.read(batch.index[0, 0]).action.shape == ()
        assert buffer.read(batch.index, 1, only=["action"]).action.shape == (2, 5)
        assert buffer.read(batch.index, [1], only=["action"]).action.shape == (2, 5, 1)
        own = np.arange(20).reshape(10, 2) % 7 - 3
        index = batch.index.reshape(10, 3)
        check(buffer.read(index, own), index, own)
        check(jax.jit(buffer.in_jit.read)(index, own), index, own)


def test_a_goal_at_the_final_state_leads_back_into_its_own_episode():
    with buffer_of(relabel=stitcher.Hindsight(reward, achieved="xy", strategy="final")) as buffer:
        index = buffer.sample(32).goal_index
        valid = check(buffer.read(index, [-1, 0, 1]), index, [-1, 0, 1])
    assert valid.tolist() == [[True, False, False]] * 32


def test_a_next_step_reset_is_no_row():
    segment = counting(0, 12, lanes=1).replace(final_obs=None)  # Rows 4 and 9 end episodes.
    with filled(segment, autoreset="next_step") as buffer:
        chunk = buffer.read([[3, 0, 3], [5, 0, 5], [6, 0, 0]], [0, 1, 2], only=["action"])
    assert chunk.action.tolist() == [[3, 4, 0], [0, 0, 0], [6, 7, 8]]


@pytest.mark.parametrize(
    "index",
    [[5, 0, 0], [5, 0, 5], [5, 3, 1], [5, -1, 1], [-1, -1, -1], [400, 0, 0], [2**40 + 5, 0, 1]],
)
def test_an_index_that_names_no_row_gives_none(index):
    with buffer_of() as buffer:
        chunk = jax.device_get(buffer.read([index], [-1, 0, 1, 2**62]))
    assert (chunk.index == -1).all()
    assert not any(x.any() for x in jax.tree.leaves(chunk.replace(index=None, goal_index=None)))


def test_episodes_that_were_not_chosen_are_not_read():
    with buffer_of() as buffer:
        sampler = stitcher.Sampler([x for x in buffer.episodes if x.lane == 1 and x.start == 7])
        index = buffer.sample(256, to="numpy").index
    time, lane, _ = index.T
    assert np.array_equal(sampler.read(index).valid, (lane == 1) & (time // 7 == 1))


def test_lanes_are_numbered_through_a_folder_of_stores(tmp_path):
    for name, start in (("a", 0), ("b", 5)):
        with filled(counting(start, start + 10)) as buffer:
            buffer.save(tmp_path / name)
    sampler = stitcher.Sampler(tmp_path, seed=0)
    batch = sampler.sample(64)
    assert_same_bits(sampler.read(batch.index).replace(valid=None), batch)


def test_it_takes_no_random_number_and_has_no_weight():
    with buffer_of(prioritize=1) as buffer, buffer_of(prioritize=1) as other:
        assert buffer.read([0, 0, 0]).weight is None
        assert_same_bits(buffer.sample(8), other.sample(8))


@pytest.mark.parametrize(
    ("index", "offsets", "options", "message"),
    [
        ([1, 2], 0, {}, r"expected integers \[..., 3\]"),
        ([1.0, 0, 1], 0, {}, "index is float64"),
        ([[0, 0, 0]] * 2, [0.5], {}, "offsets are float64"),
        ([[0, 0, 0]] * 2, range(0), {}, r"shape \(0,\)"),
        ([[0, 0, 0]] * 2, [[0]] * 3, {}, r"or \[2, K\] for each"),
        ([0, 0, 0], 0, {"only": ["act"]}, "only has 'act'"),
        ([0, 0, 0], 0, {"n_step": 2}, "not n_step"),
    ],
)
def test_wrong_arguments_are_refused(index, offsets, options, message):
    with buffer_of() as buffer, pytest.raises((ValueError, TypeError), match=message):
        buffer.read(index, offsets, **options)


def test_an_empty_buffer_and_a_traced_call_say_so():
    with filled() as buffer:
        with pytest.raises(stitcher.NotReady):
            buffer.read([0, 0, 0])
        with pytest.raises(ValueError, match="in_jit"):
            jax.jit(buffer.read)(np.int32([0, 0, 0]))
