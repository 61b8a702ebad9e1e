"""Goals that are ids, with a mask of those that hold in each state."""

import dataclasses
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import stitcher
from helpers import assert_same_bits, draw, filled, with_masks
from stitcher._src.api.reader import source_of
from stitcher._src.relabel import mask_history
from stitcher.packing import Bits


def by_buffer(segment, **options):
    return draw(filled(segment, relabel=stitcher.GoalSet("mask", k=256, **options)), 8192)


def while_running(segment, **options):
    """The last episode does not end, but gets one more state, which is its final one."""
    last = jax.tree.map(lambda x: x[-1:], segment)
    last = dataclasses.replace(last, obs=last.final_obs, truncated=~last.truncated)
    truncated = segment.truncated.copy()
    truncated[-1] = False
    relabel = stitcher.GoalSet("mask", k=256, **options)
    segment = dataclasses.replace(segment, truncated=truncated)
    return draw(filled(segment, last, relabel=relabel, unfinished=True), 8192)


def by_function(segment, **options):
    copies = 8192 // len(segment.reward)
    data = jax.tree.map(lambda x: np.repeat(x.swapaxes(0, 1), copies, axis=0), segment)
    relabel = stitcher.GoalSet("mask", k=256, **options)
    batch = jax.jit(lambda key, x: stitcher.relabel(key, x, relabel, autoreset="same_step"))(
        jax.random.key(0), data
    )
    return jax.tree.map(lambda x: np.reshape(x, (-1, *x.shape[2:])), jax.device_get(batch))


def goals_at(batch, time):
    mine = (batch.index[:, 0] == time) & batch.relabeled
    return set(zip(batch.goal[mine].tolist(), batch.goal_index[mine, 2].tolist(), strict=True))


ways = pytest.mark.parametrize("way", [by_buffer, while_running, by_function])


@ways
def test_a_goal_is_false_now_and_true_later_and_its_step_is_the_first(way):
    # Goal 1 is lost again, and won back. The second episode's goal 3 is none of the first's.
    segment = with_masks([{0}, {0, 1}, {0}, {0, 1, 2}, {0, 1, 2}], [set(), {3}], own=3)
    batch = way(segment, fraction=1, rewards=(-1, 0))
    expected = [{(1, 1), (2, 3)}, {(2, 3)}, {(1, 3), (2, 3)}, set(), {(3, 1)}]
    assert [goals_at(batch, time) for time in range(5)] == expected
    reached = batch.next_obs["mask"][np.arange(len(batch.goal)), batch.goal]
    assert np.array_equal(batch.terminated, reached)
    assert np.array_equal(batch.discount, ~reached)
    nothing_ahead = batch.index[:, 0] == 3
    assert np.array_equal(batch.relabeled, ~nothing_ahead)
    assert (batch.goal[nothing_ahead] == 3).all()
    assert np.array_equal(batch.reward, np.where(nothing_ahead, 7, np.where(reached, 0, -1)))


@ways
def test_a_share_of_goals_is_never_reached(way):
    batch = way(with_masks([{0}, {0}, {0, 1}]), fraction=1, unreached=0.3)
    shares = np.bincount(batch.goal, minlength=4) / len(batch.goal)
    assert shares == pytest.approx([0, 0.7, 0.15, 0.15], abs=0.06)
    missed = batch.goal > 1
    assert not batch.reward[missed].any()
    assert np.array_equal(batch.goal_index[missed], batch.index[missed])


@ways
@pytest.mark.parametrize(("rarity", "share"), [(0, 0.5), (0.5, 0.75), (1, 0.9)])
def test_rare_goals_can_be_preferred(way, rarity, share):
    common = [[set(), {0}]] * (8 + (way is while_running))  # A running episode is not counted.
    batch = way(with_masks(*common, [set()] * 8 + [{0, 1}]), fraction=1, rarity=rarity)
    assert batch.goal[batch.index[:, 0] >= len(common)].mean() == pytest.approx(share, abs=0.04)


def test_the_commanded_goal_changes_on_success_without_a_reset():
    segment = with_masks([set(), {0}, {0}, {0, 2}, {0, 2}], own=[0, 2, 2, -1])
    batch = by_buffer(segment, fraction=0)
    rows = zip(batch.index[:, 0].tolist(), batch.goal.tolist(), batch.terminated, strict=True)
    assert set(rows) == {(0, 0, True), (1, 2, False), (2, 2, True), (3, -1, False)}


def random_masks(steps, lanes=5, goals=512):
    rng = np.random.default_rng(0)
    masks = np.logical_xor.accumulate(rng.random((steps + 1, lanes, goals)) < 0.001)
    goal = rng.integers(0, goals, (steps, lanes), np.int16)
    obs, after = ({"mask": m.astype(np.float32), "goal": goal} for m in (masks[:-1], masks[1:]))
    done = rng.random((steps, lanes)) < 0.1
    return stitcher.Segment(obs, goal, np.zeros((steps, lanes), np.float32), done, final_obs=after)


def cut(segment, start, stop):
    return jax.tree.map(lambda x: x[start:stop], segment)


GOALS = stitcher.GoalSet("mask", desired="goal", rarity=0.5)


def test_512_packed_goals_under_eviction(path, monkeypatch):
    monkeypatch.setattr("stitcher._src.relabel.mask_runs._CELLS", 2**14)
    whole = random_masks(400)
    segments = [cut(whole, t, t + 8) for t in range(0, 400, 8)]
    options = {"relabel": GOALS, "pack": {"mask": Bits()}, "capacity": 600, "unfinished": True}
    with filled(*segments, path=path, **options) as buffer:
        batch = draw(buffer, 1024)
    assert batch.goal.dtype == np.int16
    assert np.array_equal(batch.obs["goal"], batch.goal)
    assert np.array_equal(batch.next_obs["goal"], batch.goal)
    assert 0.4 < batch.relabeled.mean() < 0.8
    rows = batch.index, batch.goal, batch.goal_index
    for (time, lane, _), goal, (arrival, _, _) in zip(
        *(x[batch.relabeled] for x in rows), strict=True
    ):
        assert not whole.obs["mask"][time:arrival, lane, goal].any()
        assert whole.final_obs["mask"][arrival - 1, lane, goal]
        assert not whole.terminated[time : arrival - 1, lane].any()


def test_goals_do_not_depend_on_segments_or_on_a_checkpoint(tmp_path):
    whole = random_masks(96)
    expected = draw(filled(whole, relabel=GOALS))
    with filled(
        *(cut(whole, t, t + 3) for t in range(0, 48, 3)), relabel=GOALS, path=tmp_path
    ) as b:
        token = json.loads(json.dumps(b.checkpoint()))
        b.add(whole)
    with filled(cut(whole, 48, 96), relabel=GOALS, path=tmp_path, resume=token) as buffer:
        assert_same_bits(draw(buffer), expected)
    assert len(Counter(expected.goal.tolist())) > 50
    assert stitcher.verify(tmp_path, progress=False).ok
    with pytest.raises(ValueError, match=r"strategy .goal set of obs"):
        filled(relabel=stitcher.Hindsight(GOALS.reward_fn), path=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"goal": None}, "own goal as one integer id"),
        ({"goal": np.zeros((1, 1), np.float32)}, "own goal as one integer id"),
        ({"goal": np.zeros((1, 1), np.int8)}, "cannot name 200 goals"),
        ({"obs": {"mask": np.zeros((1, 1, 2, 2))}}, r"\[T, B, G\]"),
        ({"obs": {"other": np.zeros((1, 1, 2))}}, "not a key of obs"),
    ],
)
def test_data_that_is_no_goal_set_is_refused(change, message):
    segment = dataclasses.replace(with_masks([set(), {1}], goals=200), **change)
    with pytest.raises(ValueError, match=message):
        filled(segment, relabel=stitcher.GoalSet("mask"))


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
@pytest.mark.filterwarnings("ignore:Episodes outlive the buffer")
@pytest.mark.parametrize("then", ["truncate", "resume", "continue"])
def test_a_rollback_to_running_episodes_that_are_all_evicted(tmp_path, autoreset, then):
    def steps(start, stop):
        """Lane 0 ends at every tenth step, lane 1 at every twentieth. Goal g holds from step 3g."""
        time, lane = np.mgrid[start:stop, :2].astype(np.int32)
        step = time % (10 + 10 * lane)
        obs, final = ({"mask": s[..., None] >= 3 * np.arange(3)} for s in (step, step + 1))
        done, final = step == 9 + 10 * lane, final if autoreset == "same_step" else None
        return stitcher.Segment(obs, time, 0 * time, done, final_obs=final, goal=0 * time)

    def new(**options):
        relabel = stitcher.GoalSet("mask", fraction=1, rarity=1)
        return filled(capacity=128, autoreset=autoreset, path=tmp_path, relabel=relabel, **options)

    with new(keep_checkpoints=0) as buffer:
        buffer.add(steps(0, 10))
        token = buffer.checkpoint()
        buffer.add(steps(10, 300))
    with new(resume=token, shrink=True) as buffer:
        assert len(buffer) == 0
        if then == "truncate":
            buffer.truncate()
        elif then == "continue":
            buffer.add(steps(10, 20))
    with new(resume=True) as buffer:
        start = buffer.stats().added_steps // 2
        buffer.add(steps(start, start + 40))
    batch = draw(buffer, 2048)
    batch = jax.tree.map(lambda x: x[batch.relabeled], batch)
    assert set(batch.goal.tolist()) == {1, 2}
    assert np.array_equal(batch.goal_index[:, 0] % (10 + 10 * batch.index[:, 1]), 3 * batch.goal)
    assert stitcher.verify(tmp_path, progress=False).ok


def running(masks, ends=False):
    """A segment with the masks `[T, B, G]`."""
    zeros, obs = np.zeros(masks.shape[:2], np.int32), {"mask": masks}
    return stitcher.Segment(obs, zeros, zeros, (zeros > 0) | ends, final_obs=obs, goal=zeros)


def changing(steps, seed=0):
    """Three lanes, whose goals change at every step, now and then, or hardly ever."""
    chances = [1, 0.5, 0.1, 0.05, 0.02, 0.01, 0.003, 0]
    return np.logical_xor.accumulate(np.random.default_rng(seed).random((steps, 3, 8)) < chances)


def snapshot_of(reader):
    return source_of(reader).members[0].provider.stores()[0].snapshot


def some_goals(relabel, snapshot, rng, size=64, newest=10**9):
    """The goals of some rows of running episodes, and the arguments of the plain way."""
    rows = snapshot.running.rows
    episode, time = snapshot.running.find_rows(rng.integers(0, max(rows, 1), size * (rows > 0)))
    time, uniform = np.maximum(time, snapshot.time - newest), rng.random((len(time), 3))
    goals = relabel.draw_goals(snapshot, episode, time, time >= 0, uniform)
    return goals, (snapshot, episode, time, uniform[:, 1:])


def check_goals(relabel, snapshot, seed):
    rng = np.random.default_rng(seed)
    goals, rows = some_goals(relabel, snapshot, rng, rng.choice([1, 200]), rng.choice([5, 10**9]))
    if len(goals.time):
        plain = relabel._draw_now(*rows)
        assert np.array_equal(goals.ids, plain["id"])
        assert np.array_equal(goals.time, rows[2] + plain["offset"])


SHARED = stitcher.GoalSet("mask", rarity=0.5, unreached=0.2)


@pytest.mark.parametrize(
    ("autoreset", "tight"),
    [
        ("same_step", False),
        ("next_step", True),
        pytest.param("same_step", True, marks=pytest.mark.slow),
        pytest.param("next_step", False, marks=pytest.mark.slow),
    ],
)
def test_running_episodes_get_the_goals_of_a_full_reading(autoreset, tight, monkeypatch):
    if tight:
        monkeypatch.setattr(mask_history, "_SPARE_GAPS", -20)
        monkeypatch.setattr("stitcher._src.relabel.mask_runs._CELLS", 2**12)
    rng, seen = np.random.default_rng(0), []
    options = {"relabel": SHARED, "unfinished": True, "autoreset": autoreset, "capacity": 900}
    buffers = [filled(**options), filled(pack={"mask": Bits()}, **options)]
    masks = [changing(600, seed) for seed in (0, 1)]
    with ThreadPoolExecutor(3) as pool:
        jobs = []
        for time in range(0, 600, 30):
            for buffer, mask in zip(buffers, masks, strict=True):
                segment = running(mask[time : time + 30], rng.random((30, 3)) < [0.02, 0.003, 0])
                if autoreset == "next_step":
                    segment = dataclasses.replace(segment, final_obs=None)
                buffer.add(segment)
                if time == 450:
                    buffer.truncate()
                buffer.wait()
                seen.append(snapshot_of(buffer))
                for snapshot in (seen[-1], seen[-1], seen[rng.integers(len(seen))]):
                    jobs.append(pool.submit(check_goals, SHARED, snapshot, len(jobs)))
        for job in jobs:
            job.result()


def test_masks_from_before_a_rollback_are_forgotten(tmp_path):
    options = {"relabel": SHARED, "unfinished": True, "path": tmp_path}
    with filled(running(changing(50)), **options) as buffer:
        token = buffer.checkpoint()
        buffer.add(running(changing(100, seed=1)))
    sampler = stitcher.Sampler(tmp_path, relabel=SHARED, unfinished=True)
    some_goals(SHARED, snapshot_of(sampler), np.random.default_rng(0))
    with filled(running(changing(110, seed=2)), resume=token, **options) as buffer:
        buffer.flush()
        sampler.refresh()
        for seed in range(8):
            check_goals(SHARED, snapshot_of(sampler), seed)
            check_goals(SHARED, snapshot_of(buffer), seed)


@pytest.mark.parametrize("follow", [False, True])
def test_a_batch_reads_as_few_masks_of_long_running_episodes_as_of_short_ones(
    tmp_path, decoded, follow
):
    rng = np.random.default_rng(0)
    for length in (1000, 20_000):
        time, won = np.arange(length + 32)[:, None, None], rng.integers(0, length, (3, 8))
        masks = (time >= won) & (time < won + length // 4)
        masks[..., :1] = time % 2
        path = tmp_path / str(length)
        with filled(running(masks[:length]), relabel=SHARED, path=path) as buffer:
            buffer.flush()
            reader = stitcher.Sampler(path, relabel=SHARED) if follow else buffer
            some_goals(SHARED, snapshot_of(reader), rng)
            for start in range(length, length + 32, 8):
                buffer.add(running(masks[start : start + 8]))
                buffer.flush()
                reader.refresh() if follow else reader.wait()
                decoded.clear()
                some_goals(SHARED, snapshot_of(reader), rng)
                assert 0 < sum(read.rows for read in decoded) < 500


def test_what_is_remembered_of_masks_that_keep_changing_is_bounded(monkeypatch):
    monkeypatch.setattr(mask_history, "_SPARE_GAPS", 100)
    buffer = filled(relabel=SHARED, unfinished=True)
    for seed in range(10):
        buffer.add(running(changing(1000, seed)))
        buffer.wait()
        some_goals(SHARED, snapshot := snapshot_of(buffer), np.random.default_rng(seed))
    (versions,) = snapshot.memo.values()
    assert 0 < sum(x.nbytes for history in versions.values() for x in history) < 10_000
    check_goals(SHARED, snapshot, 0)
