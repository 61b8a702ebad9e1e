"""`add(lanes=)` and `truncate(lanes=)`. The model tests check every form of their batches."""

import copy
import dataclasses
import json
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
import stitcher.cli
from helpers import FUTURE, assert_same_bits, contents, draw, filled, pairs
from stitcher._src.api.reader import source_of
from stitcher._src.read.request import BatchSpec
from stitcher.packing import Bits
from workers import Workers, check_batch, check_episodes, length_of, segment, state


@pytest.mark.parametrize(
    ("lanes", "message"),
    [
        ([3, 3], "the id 3 twice"),
        ([0, -1], "the id -1. Number the environments"),
        ([0, 2**20], "the id 1048576"),
        (np.array([0, 2**63], np.uint64), "Number the environments"),
        ([0, 10**30], "Number the environments"),
        ([0.0, 1.0], "expected integers"),
        (jnp.array([0.0, 1.0]), r"float32\[2\]; expected integers"),
        ([True, False], "flatnonzero"),
        (["a", "b"], "expected integers"),
        ([[0, 1]], "one axis"),
        ([[0], [1, 2]], "one axis"),
        ({0, 1}, "one axis"),
        (1, r"pass \[id\]"),
    ],
)
def test_bad_ids_are_refused_and_change_nothing(lanes, message):
    buffer = filled(segment([0, 1], [0, 0], 3))
    before = buffer.stats()
    with pytest.raises(ValueError, match=message):
        buffer.add(segment([0, 1], [3, 3]), lanes=lanes)
    with pytest.raises(ValueError, match=message):
        buffer.truncate(lanes=lanes)
    buffer.wait()
    assert buffer.stats() == before


def test_a_segment_must_fit_its_ids():
    buffer, rows = filled(), segment([0, 1], [0, 0], 3)
    with pytest.raises(ValueError, match=r"1 ids.*2 lanes. Give one id for each column"):
        buffer.add(rows, lanes=[0])
    with pytest.raises(ValueError, match="Time comes first"):
        buffer.add(rows, lanes=[0, 1, 2])
    with pytest.raises(ValueError, match=r"Segment\.state cannot go with lanes="):
        buffer.add(dataclasses.replace(rows, state=np.zeros(2, np.int32)), lanes=[0, 1])
    buffer.add(rows)
    with pytest.raises(
        ValueError, match="lanes=ids"
    ):  # A call that was refused counts for nothing.
        buffer.add(segment([0], [3]))


@pytest.mark.parametrize(
    "kind", ["list", "numpy", "jax", pytest.param("torch", marks=pytest.mark.slow)]
)
def test_ids_are_any_integers_and_are_copied(kind, go):
    makers = {"list": list, "numpy": np.uint8, "jax": jnp.int32}
    ids = (makers.get(kind) or pytest.importorskip("torch").tensor)([200, 2])
    buffer = stitcher.EpisodeBuffer(100, autoreset="same_step")
    buffer.add(segment(np.zeros(0, int), np.zeros(0, int)), lanes=ids[:0])
    buffer.add(segment([200, 2], [0, 0], 3), lanes=ids, copy=False)
    if kind != "jax":
        ids[0] = 1
    go.set()
    buffer.wait()
    assert set(check_batch(buffer.sample(256))) == {(t, x) for t in (0, 1) for x in (2, 200)}


def test_a_slow_lane_costs_no_padding_and_its_rows_are_as_likely(path):
    workers = Workers()
    buffer = workers.run(filled(path=path, chunk_steps=4, capacity=4096), 150)
    assert buffer.stats().steps == buffer.stats().added_steps == len(workers.arrivals)
    expected, counts = workers.drawable(buffer), Counter(check_batch(buffer.sample(2**16)))
    assert counts.keys() == expected
    mean = 2**16 / len(expected)
    assert all(abs(count - mean) < 5 * mean**0.5 for count in counts.values())


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_frames_compress_as_well_as_with_even_lanes(codec, path):
    scenes = np.random.default_rng(0).integers(256, size=(8, 400), dtype=np.uint8)

    def frames(lanes, times, steps):
        rows = segment(lanes, times, steps)
        obs = np.concatenate([scenes[rows.obs[..., 0]], rows.obs.astype(np.uint8)], axis=-1)
        return stitcher.Segment(obs, rows.action, rows.reward, rows.action % 200 == 199)

    workers = Workers(dict.fromkeys(range(8), 0.5), frames)
    with filled(path=path, codec=codec) as uneven, filled(codec=codec) as even:
        workers.run(uneven, 800)
        even.add(frames(np.arange(8), np.zeros(8, int), 1))  # The first segment decides the chunks.
        even.add(frames(np.arange(8), np.ones(8, int), 399))
        uneven.flush()
        even.flush()
        ours, theirs = (x.stats().stored_bytes / x.stats().steps for x in (uneven, even))
    assert ours < 1.2 * theirs < 100


@pytest.mark.parametrize("options", [{"relabel": FUTURE}, {"prioritize": 0.6}])
def test_batches_do_not_depend_on_grouping_or_on_commits(options, tmp_path):
    at_once, singly = (
        filled(capacity=200, **options),
        filled(capacity=200, path=tmp_path, **options),
    )
    workers, again = Workers(), Workers()
    workers.run(at_once, 200)
    for i in range(200):
        again.run(singly, 1)
        if i % 16 == 0:
            singly.flush()
    assert_same_bits(at_once.sample(256), singly.sample(256))


@pytest.mark.parametrize("limit", [{"capacity": 256}, {"max_bytes": 20_000}])
def test_the_oldest_arrivals_go_and_a_stalled_lane_pins_nothing(limit, path):
    workers, buffer = Workers({0: 1, 1: 0.5}), filled(path=path, **limit)
    workers.add(buffer, [7, 8], 8)  # These stall in their second episodes.
    sizes = []
    for _ in range(6):
        stats = workers.run(buffer, 12, steps=20).stats()
        assert set(check_batch(buffer.sample(2**14))) == workers.drawable(buffer)
        sizes.append(stats.stored_bytes)
    assert stats.steps < stats.added_steps / 2
    assert sizes[-1] < 1.5 * sizes[2]
    assert max(sizes) <= limit.get("max_bytes", np.inf)
    assert not {7, 8} & {x.lane for x in [*buffer.episodes, *buffer.episodes.running]}

    buffer.truncate(lanes=[8, 100])  # Nothing is left of the one, and the other never came.
    assert len(buffer.episodes) == buffer.stats().episodes == stats.episodes
    workers.add(buffer, [7], 6)
    buffer.flush()
    assert set(check_batch(buffer.sample(2**14))) == workers.drawable(buffer)
    for episodes in [buffer.episodes] + ([stitcher.open(path)] if path else []):
        last, table = episodes[-1], episodes.table()
        assert (last.lane, last.start, last.length, last.evicted) == (7, 8, 4, 2)
        assert table["id"].tolist() == [x.id for x in episodes]
        assert episodes.by_id(last.id) == last
        assert np.array_equal(
            table["return"],
            np.where(table["evicted"], np.nan, table["lane"] * table["length"]),
            equal_nan=True,
        )
        with pytest.raises(IndexError, match="less some that are evicted"):
            episodes.by_id(last.id - 1)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_truncate_closes_only_those_lanes(named, autoreset):
    def plain(*arguments):
        return dataclasses.replace(segment(*arguments), final_obs=None)

    workers, buffer = Workers(make=plain), filled(autoreset=autoreset)
    workers.add(buffer, [0, 1, 2], 3, named=named)
    buffer.truncate(lanes=[1])
    workers.add(buffer, [0, 1, 2], 1, named=False)
    buffer.truncate()
    found = [(x.lane, x.start, x.length, x.truncated) for x in buffer.episodes]
    assert found == [(1, 0, 3, True), (0, 0, 4, True), (1, 3, 1, True), (2, 0, 4, True)]


def test_after_dropped_segments_truncate_closes_every_lane():
    def bits(value):
        return stitcher.Segment(np.full((2, 1, 8), value, np.float32), *np.zeros((3, 2, 1), bool))

    buffer = filled(pack=Bits())
    for lane, value in (3, 1), (5, 1), (5, 7):
        buffer.add(bits(value), lanes=[lane])
    with pytest.raises(stitcher.PackingError) as caught:
        buffer.wait()
    assert caught.value.lane == 5
    buffer.truncate(lanes=[5])
    assert [x.lane for x in buffer.episodes] == [3, 5]


def test_final_observations_that_are_resets_are_refused():
    def wrong(lanes, times, steps):
        rows = segment(lanes, times, steps)
        return dataclasses.replace(rows, final_obs=segment(lanes, times + 1, steps).obs)

    workers, buffer = Workers(make=wrong), filled()
    with pytest.raises(ValueError, match="first observation of the next episode"):
        [workers.run(buffer, 1) for _ in range(200)]  # Each reset comes in a later pass.


def weight_of(index):
    return np.float32(1 + (index[:, 0] + index[:, 1]) % 4)


def prioritize_all(reader, rows):
    index = np.int32([(time, lane, time % length_of(lane)) for time, lane in sorted(rows)])
    reader.update_priorities(index, weight_of(index))


@pytest.mark.parametrize("named", [True, False])
def test_priorities_stay_with_their_rows(named):
    workers, buffer = Workers(), filled(capacity=300, prioritize=1.0)
    workers.add(buffer, [0, 1], 20, named=named)
    buffer.wait()
    for _ in range(7):
        prioritize_all(buffer, known := workers.drawable(buffer))
        workers.run(buffer, 40)
        batch = draw(buffer, 2**14, beta=1.0)
        rows = check_batch(batch)
        assert set(rows) == workers.drawable(buffer)
        expected = np.where([row in known for row in rows], weight_of(batch.index), 4)
        np.testing.assert_allclose(batch.weight * expected, 1, rtol=1e-5)
    before = draw(buffer, 2**14, beta=1.0)
    buffer.update_priorities(
        np.int32([[0, 0, 0], [10**6, 1, 0], [0, 2, 0], [0, 50, 0]]), np.full(4, 99.0)
    )
    assert draw(buffer, 2**14, beta=1.0).weight.min() == before.weight.min()


@pytest.mark.parametrize("how", ["disk", "load"])
@pytest.mark.parametrize("options", [{"relabel": FUTURE}, {"prioritize": 1.0}])
def test_a_token_goes_on_exactly(how, options, tmp_path):
    def go_on(buffer, workers):
        batches = []
        for _ in range(3):
            batches.append(draw(workers.run(buffer, 60), 256))
            if "prioritize" in options:
                buffer.update_priorities(batches[-1].index, weight_of(batches[-1].index))
        return batches

    workers, options = Workers(), options | {"capacity": 600}
    with filled(path=tmp_path if how == "disk" else None, **options) as buffer:
        go_on(buffer, workers)
        buffer.checkpoint()
        draw(workers.run(buffer, 3), 256)  # So that the next saves only the changed priorities.
        token, then = json.loads(json.dumps(buffer.checkpoint())), copy.deepcopy(workers)
        expected = go_on(buffer, workers)
        if how == "load":
            buffer.save(tmp_path)
    place = {"path" if how == "disk" else "load": tmp_path}
    with filled(resume=token, **place, **options) as buffer:
        assert_same_bits(go_on(buffer, then), expected)
    assert stitcher.verify(tmp_path, progress=False).ok


def test_opening_refuses_to_lose_steps(tmp_path):
    workers = Workers()
    with filled(path=tmp_path) as buffer:
        tokens = [workers.run(buffer, 20).checkpoint() for _ in range(3)]
    files = contents(tmp_path)
    with pytest.raises(ValueError, match="no longer keeps that checkpoint"):
        filled(path=tmp_path, resume=tokens[0])
    with pytest.raises(ValueError, match=rf"would drop \d+ of the {len(workers.arrivals)} steps"):
        filled(path=tmp_path, resume=True, capacity=50)
    assert contents(tmp_path).keys() >= {x for x in files if "writer.lock" not in str(x)}
    with filled(path=tmp_path, resume=True) as buffer:
        assert sorted(check_episodes(buffer.episodes)) == sorted(workers.arrivals)


@pytest.mark.parametrize("source", ["path", "buffer"])
def test_a_sampler_follows_lanes_that_turn_uneven_and_grow(source, tmp_path):
    workers, buffer = Workers(), filled(path=tmp_path, capacity=256)
    sampler = stitcher.Sampler(tmp_path if source == "path" else buffer)
    workers.add(buffer, [0, 1], 30, named=False)
    for lane in range(10, 10_000, 2000):
        buffer.flush()
        sampler.refresh()
        rows, episodes = workers.drawable(buffer), stitcher.open(tmp_path)
        batch = draw(sampler, 2**13)
        assert set(check_batch(batch)) == rows
        assert set(check_batch(sampler.pool(2**13).sample(jax.random.key(0), 2**15))) <= rows
        for i in np.flatnonzero(batch.terminated)[:5]:
            episode, step = sampler.episode_of(batch.index[i])
            assert np.array_equal(episode.obs[step], batch.obs[i])
        workers.paces[lane] = 0.5
        workers.run(buffer, 40)
    newest = episodes[-3:]  # Later commits have replaced the tails in which these lay.
    buffer.flush()
    assert set(check_batch(stitcher.Sampler(newest).sample(2**13))) == set(check_episodes(newest))


def test_stores_under_a_root_keep_their_lanes_apart(tmp_path):
    buffers, sampler = [filled(path=tmp_path / name) for name in "ab"], stitcher.Sampler(tmp_path)
    workers = Workers(), Workers()
    for lanes in [0], [30, 0]:
        for own, buffer in zip(workers, buffers, strict=True):
            own.add(buffer, lanes, 6)
            buffer.flush()
        sampler.refresh()
        batch = draw(sampler, 2**13)
        for own, buffer, first in zip(workers, buffers, (0, 4096), strict=True):
            mine = batch.index[:, 1] // 4096 == first // 4096
            rows = check_batch(jax.tree.map(lambda x, mine=mine: x[mine], batch), first)
            assert set(rows) == own.drawable(buffer)


@pytest.mark.parametrize("stored", [True, False])
def test_a_goal_set_draws_goals_that_lie_ahead_in_the_row_s_own_lane(stored):
    def masks(lane, time):
        return (time[..., None] + 3 * lane[..., None]) % 40 == np.arange(0, 40, 5)

    def with_masks(lanes, times, steps):
        lane, time = np.moveaxis(segment(lanes, times, steps).obs[..., :2], -1, 0)
        obs, after = {"mask": masks(lane, time)}, {"mask": masks(lane, time + 1)}
        zeros, done = np.zeros(time.shape, np.float32), time % 37 == 36
        return stitcher.Segment(obs, time, zeros, done, final_obs=after, goal=0 * time)

    goals = stitcher.GoalSet(achieved="mask", fraction=1, rarity=0.5)
    options = {"relabel": goals, "unfinished": True}
    buffer = filled(capacity=200, check_final_obs=False, **options if stored else {})
    reader, workers = (
        buffer if stored else stitcher.Sampler(buffer, **options),
        Workers(make=with_masks),
    )
    for new in range(10, 16):
        workers.add(buffer, [new], 12)  # It stalls, and loses its rows.
        workers.run(buffer, 30)
        buffer.truncate(lanes=[new - 4] if new > 13 else [])
        batch = draw(reader, 2048)
        (time, lane, _), relabeled = batch.index.T, batch.relabeled
        assert np.array_equal(batch.obs["mask"], masks(lane, time))
        last = np.minimum(
            time // 37 * 37 + 37, [workers.times[x] - (workers.times[x] % 37 > 0) for x in lane]
        )
        until = (np.arange(0, 40, 5)[None] - (time + 3 * lane)[:, None]) % 40
        assert np.array_equal(relabeled, ((until > 0) & (until <= (last - time)[:, None])).any(1))
        arrival = time + until[np.arange(len(time)), batch.goal]
        assert np.array_equal(
            batch.goal_index[relabeled, :2].T, [arrival[relabeled], lane[relabeled]]
        )
        assert (arrival <= last)[relabeled].all()


def test_a_changed_function_is_noticed(tmp_path):
    def keyed(*arguments):
        rows = segment(*arguments)
        return dataclasses.replace(rows, obs={"x": rows.obs}, final_obs=None)

    with filled(path=tmp_path, capacity=64, derive={"y": lambda obs: obs["x"] + 1}) as buffer:
        Workers({5: 1}, keyed).run(buffer, 100)
    with pytest.raises(
        ValueError, match=r"has changed: it gives other values for step \d+ of lane 5"
    ):
        stitcher.Sampler(tmp_path, derive={"y": lambda obs: obs["x"] + 2})


@pytest.mark.parametrize("array", ["strips/obs", "tails/obs", "lanes/strips", "lanes/arrivals"])
def test_verify_names_the_episodes_that_damage_affects(array, tmp_path):
    with filled(path=tmp_path, capacity=1024) as buffer:
        Workers().run(buffer, 20, steps=7)
    file = min((tmp_path / array).glob("c.*"))
    file.write_bytes(file.read_bytes()[:-9])
    report, lost = stitcher.verify(tmp_path, progress=False), []
    for episode in stitcher.open(tmp_path):
        try:
            check_episodes([episode])
        except stitcher.DamagedStore:
            lost.append(episode.id)
    assert (list(report.damaged_files), report.damaged_episodes) == ([file], lost)
    assert bool(lost) == (array != "lanes/arrivals")


def test_the_commands_count_and_copy_every_row(tmp_path, capsys):
    workers, store, copied = Workers(), tmp_path / "store", tmp_path / "copy"
    with filled(path=store, capacity=100) as buffer:
        stats = workers.run(buffer, 30, steps=3).stats()
    assert stitcher.cli.main(["info", str(store), "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert (info["steps"], info["episodes"], info["lanes"]) == (stats.steps, stats.episodes, 4)
    assert stitcher.cli.main(["copy", str(store), str(copied)]) == 0
    rows = np.concatenate([np.asarray(x.obs) for x in stitcher.open(copied)])
    time, lane = np.array(workers.arrivals[-stats.steps :]).T
    assert sorted(rows.tolist()) == sorted(state(lane, time).tolist())


def test_read_gives_held_rows_alone():
    workers = Workers()
    buffer = workers.run(filled(capacity=256), 300)
    held = set(workers.arrivals[-buffer.stats().steps :])
    time, lane = np.mgrid[-1:302, -1:12].reshape(2, -1)
    index = np.stack([time, lane, time % length_of(lane)], -1)
    rows = jax.device_get(buffer.read(index, offsets=0, only=["obs"]))
    assert set(map(tuple, index[rows.valid, :2].tolist())) == held
    assert np.array_equal(rows.obs, state(lane, time) * rows.valid[:, None])


def test_stacked_goals_have_no_evicted_frame():
    workers, goals = Workers(), {"any": stitcher.Hindsight(strategy="random", fraction=1)}
    buffer = filled(capacity=64, goals=goals)
    workers.add(buffer, [7], 3)
    for _ in range(4):
        batch = draw(workers.run(buffer, 15), 1024, stack=3, pad="first")
        held, goal = set(workers.arrivals[-buffer.stats().steps :]), batch.goals["any"].goal
        rows = goal[..., 0] >= 0  # The others are final observations.
        assert set(map(tuple, goal[rows][:, 1::-1].tolist())) <= held
        assert (np.diff(goal[rows.all(1)][..., :2], axis=1) // 2 == 0).all()


def test_a_jitted_loop_adds_and_truncates_traced_lanes():
    buffer, ids = filled(), np.int32([[3, 1], [1, 0], [0, 3], [3, 1]])
    times = np.int32([[0, 0], [1, 0], [1, 1], [2, 2]])
    steps = jax.tree.map(lambda *x: np.stack(x), *map(segment, ids, times))

    @jax.jit
    def run(steps, ids):
        jax.lax.scan(lambda _, x: (buffer.in_jit.add(x[0], lanes=x[1]), None), None, (steps, ids))
        buffer.in_jit.truncate(lanes=ids[0, :1])
        buffer.in_jit.truncate(lanes=[0])

    run(steps, ids)
    buffer.wait()
    assert check_episodes(buffer.episodes) == [(0, 3), (1, 3), (2, 3), (0, 0), (1, 0)]
    assert check_episodes(buffer.episodes.running) == [(0, 1), (1, 1), (2, 1)]
    with pytest.raises(ValueError, match="expected integers"):
        run(steps, ids.astype(np.float32))


@pytest.mark.parametrize("prioritize", [None, 1.0])
def test_a_draw_that_was_overtaken_leaves_out_the_oldest_arrivals(prioritize):
    workers = Workers()
    buffer = workers.run(filled(capacity=128, prioritize=prioritize), 100)
    population, numbers = source_of(buffer).members[0], np.linspace(0, 0.9999, 2000)[:, None]
    safe_from = {None: len(workers.arrivals) - 50}
    (share,) = population.choose(BatchSpec(), numbers, lambda _: None, safe_from).shares
    rows = pairs(share.rows.time, share.rows.episode.lane)
    assert rows == workers.drawable(buffer) & set(workers.arrivals[-50:])
    assert set(check_batch(buffer.sample(4096))) == workers.drawable(buffer)
