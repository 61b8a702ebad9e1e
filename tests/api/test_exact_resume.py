"""A checkpoint changes nothing, and a run that resumes from it is the run that never stopped."""

import dataclasses
import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import stitcher
from helpers import FUTURE, assert_same_bits, check_counting_batch, counting, draw, filled
from stitcher._src.api.reader import source_of

EPISODES = stitcher.Window(3, start="episode")
PRIORITIZED = {"capacity": 2048, "prioritize": 0.6}
ROWS, REFILL = 512, 100


def token_of(buffer):
    return json.loads(json.dumps(buffer.checkpoint()))


def resumed(buffer, token, path, tmp_path, **options):
    """Ends a buffer, and gives the one that goes on from its token: on disk, or in RAM."""
    if path is None:
        buffer.save(folder := tmp_path / f"saved{len(list(tmp_path.iterdir()))}")
    buffer.close()
    return filled(resume=token, **{"path": path} if path else {"load": folder}, **options)


def saved_bytes(path):
    return sum(file.stat().st_size for file in path.glob("saved/**/*") if file.is_file())


def learn(buffer, rounds, size=8):
    """Priorities of all magnitudes. Each round ends with steps that no draw has seen yet."""
    batches = []
    for i in rounds:
        batch = draw(buffer, size)
        buffer.update_priorities(batch.index, np.exp(np.random.default_rng(i).normal(i, 3, size)))
        batches += [batch, draw(buffer, 8, window=EPISODES)] if i >= 2 else [batch]
        buffer.add(counting(1000 + 23 * i, 1023 + 23 * i))
        buffer.wait()
    return batches


@pytest.mark.parametrize("unfinished", [False, True])
def test_priorities_go_on_from_each_checkpoint(path, tmp_path, unfinished):
    options = PRIORITIZED | {"unfinished": unfinished}
    expected = learn(filled(counting(0, 1000), **options), range(10))
    buffer, batches = filled(counting(0, 1000), path=path, **options), []
    for i in range(10):
        batches += learn(buffer, [i])
        token = token_of(buffer)
        if i % 6 == 1:
            buffer = resumed(buffer, token, path, tmp_path, **options)
    assert_same_bits(batches, expected)
    buffer.close()


def test_a_long_log_of_changes_gives_the_same_priorities(tmp_path):
    """The table is large beside its changes, and both evicts and moves between checkpoints."""

    def run(buffer, rounds, after_each=lambda buffer: None):
        for i in rounds:
            batch = draw(buffer, 1024)
            buffer.update_priorities(
                batch.index, np.exp(np.random.default_rng(i).normal(0, 9, 1024))
            )
            buffer.add(counting(1000 + 40 * i, 1040 + 40 * i, lanes=64, width=1))
            buffer.wait()
            after_each(buffer)
        return draw(buffer, 1024)

    options, first = PRIORITIZED | {"capacity": 2**15}, counting(0, 1000, lanes=64, width=1)
    plain, buffer = filled(first, **options), filled(first, **options)
    for rounds in (range(6), range(6, 16)):
        expected = run(plain, rounds)
        assert_same_bits(run(buffer, rounds, token_of), expected)
        buffer = resumed(buffer, token_of(buffer), None, tmp_path, **options)
    assert_same_bits(draw(buffer, 1024), draw(plain, 1024))


def test_a_kept_checkpoint_has_its_priorities_however_far_the_run_went_on(path, tmp_path):
    buffer = filled(counting(0, 1000), path=path, **PRIORITIZED)
    learn(buffer, range(3))
    token, expected = token_of(buffer), learn(buffer, range(3, 6), 1024)
    buffer.add(counting(1138, 4000))
    draw(buffer, 8)
    buffer.checkpoint()
    with resumed(buffer, token, path, tmp_path, **PRIORITIZED) as buffer:
        assert_same_bits(learn(buffer, range(3, 6), 1024), expected)


def test_a_checkpoint_writes_what_changed_and_flush_writes_no_priorities(tmp_path):
    segment = counting(0, 1000, lanes=64, width=1)
    with filled(segment, path=tmp_path, prioritize=0.6, keep_checkpoints=0) as buffer:
        buffer.checkpoint()
        index = np.mgrid[:1000, :64, :1].reshape(3, -1).T
        priorities = np.random.default_rng(0).random(len(index))
        buffer.update_priorities(index, priorities)
        buffer.flush()
        assert not (tmp_path / "saved").exists()
        buffer.checkpoint()
        whole = saved_bytes(tmp_path)
        buffer.checkpoint()
        assert saved_bytes(tmp_path) == whole > 100_000
        buffer.update_priorities(index[:100], priorities[100:200])
        buffer.checkpoint()
        assert whole < saved_bytes(tmp_path) < whole + 2000
        for i in range(30):
            buffer.update_priorities(index[:4000], priorities[i : i + 4000])
            buffer.checkpoint()
            assert saved_bytes(tmp_path) < 3 * whole


def with_one_favourite(**options):
    buffer = filled(counting(0, 20), prioritize=1.0, **options)
    buffer.update_priorities(np.array([[7, 1, 2]]), np.array([1e9]))
    return buffer


def rows(buffer):
    return set(map(tuple, draw(buffer, 1024).index[:, :2].tolist()))


@pytest.mark.parametrize("ending", ["close", "forget", "save", "save when closed"])
def test_priorities_are_restored_without_a_token(tmp_path, ending):
    buffer = with_one_favourite(path=None if "save" in ending else tmp_path)
    buffer.add(counting(20, 25))
    if "close" in ending:
        buffer.close()
    if "save" in ending:
        buffer.save(tmp_path)
    del buffer
    expected = {(7, 1)} | {(time, lane) for time in range(20, 25) for lane in range(2)}
    assert rows(filled(load=tmp_path, prioritize=1.0)) == expected
    with filled(path=tmp_path, resume=True, prioritize=1.0) as buffer:
        assert rows(buffer) == expected


def test_a_buffer_without_priorities_leaves_them_alone(tmp_path):
    with_one_favourite(path=tmp_path).close()
    with filled(path=tmp_path, resume=True) as buffer:
        assert len(rows(buffer)) == 40
        token = buffer.checkpoint()
    assert rows(filled(load=tmp_path, prioritize=1.0)) == {(7, 1)}
    assert len(rows(filled(load=tmp_path, prioritize=1.0, resume=token))) == 40


def test_priorities_that_are_older_than_all_steps_leave_the_highest(tmp_path):
    with_one_favourite(path=tmp_path).close()
    filled(counting(20, 500), path=tmp_path, resume=True, capacity=40).close()
    buffer = filled(load=tmp_path, prioritize=1.0)
    assert len(rows(buffer)) == len(buffer)
    check_counting_batch(buffer.sample(1024))


@pytest.mark.parametrize("change", [{"prioritize": 0.5}, {"prioritize": 1.0, "unfinished": False}])
def test_priorities_of_other_settings_start_afresh(tmp_path, change):
    with_one_favourite(path=tmp_path).close()
    with pytest.warns(UserWarning, match=r"prioritize=1\.0 and unfinished=True") as caught:
        buffer = filled(path=tmp_path, resume=True, **change)
    assert caught[0].filename.endswith("helpers.py")
    assert len(rows(buffer)) == 40
    buffer.close()
    filled(path=tmp_path, resume=True, **change).close()


def test_a_warning_that_is_raised_unlocks_the_store_and_keeps_the_priorities(tmp_path):
    with_one_favourite(path=tmp_path).close()
    with pytest.raises(UserWarning, match="prioritize") as _holds_the_buffer:
        filled(path=tmp_path, resume=True, prioritize=0.5)
    with filled(path=tmp_path, resume=True, prioritize=1.0) as buffer:
        assert rows(buffer) == {(7, 1)}


def test_a_token_whose_priorities_are_gone_starts_afresh(tmp_path):
    with with_one_favourite(path=tmp_path, keep_checkpoints=0) as buffer:
        token = buffer.checkpoint()
        buffer.add(counting(20, 40))
        buffer.wait()
        buffer.sample(8)
    with pytest.warns(UserWarning, match="priorities are not restored.*keep_checkpoints"):
        buffer = filled(path=tmp_path, resume=token, prioritize=1.0)
    assert len(rows(buffer)) == 40
    buffer.close()


def test_damaged_priorities_start_afresh(tmp_path):
    options = {"path": tmp_path, "prioritize": 1.0, "capacity": 64_000}
    with filled(counting(0, 1000, lanes=64, width=1), **options) as buffer:
        buffer.sample(1024)
    oldest = min(tmp_path.glob("saved/priorities/c.*"))
    oldest.write_bytes(bytes([oldest.read_bytes()[0] ^ 1]) + oldest.read_bytes()[1:])
    with pytest.warns(UserWarning, match="priorities are not restored.*damaged"):
        filled(resume=True, **options).close()


def test_a_buffer_that_saves_is_freed_without_the_collector(tmp_path):
    gc.disable()
    try:
        limit = stitcher.RateLimit(1, tolerance=99)
        buffer = with_one_favourite(path=tmp_path, rate_limit=limit)
        batches, selector = buffer.batches(8), weakref.ref(source_of(buffer).members[0].selector)
        buffer.checkpoint()
        del buffer, batches
        assert selector() is None  # It holds the priorities, which are large.
    finally:
        gc.enable()


def batches_until_the_limit(buffer):
    count = 0
    while buffer.can_sample(8):
        buffer.sample(8)
        count += 1
    return count


def test_a_token_alone_restores_the_credit_of_a_rate_limit(tmp_path):
    def limit(tolerance):
        return {"rate_limit": stitcher.RateLimit(4, tolerance=tolerance)}

    with filled(counting(0, 10), path=tmp_path, **limit(80)) as buffer:
        buffer.add(counting(10, 20))
        token = token_of(buffer)
        assert batches_until_the_limit(buffer) == 20
    assert batches_until_the_limit(filled(load=tmp_path, resume=token, **limit(80))) == 20
    assert batches_until_the_limit(filled(load=tmp_path, resume=token, **limit(16))) == 4
    assert batches_until_the_limit(filled(load=tmp_path, **limit(80))) == 10


FULL = {"capacity": 256, "relabel": FUTURE}


def feed(buffer, pool, rounds):
    for i in rounds:
        pool = buffer.refill(pool, REFILL)
        buffer.add(counting(200 + 20 * i, 220 + 20 * i))
        buffer.wait()
    return pool


def restored(template, pool):
    """A pool as a checkpointing library brings it back: its arrays alone, bound to a device."""
    arrays = [jax.device_put(np.array(x), jax.devices()[0]) for x in jax.tree.leaves(pool)]
    return jax.tree.unflatten(jax.tree.structure(template), arrays)


def test_a_pool_goes_on_from_a_checkpoint(path, tmp_path):
    plain = filled(counting(0, 200), **FULL)
    expected = feed(plain, plain.pool(ROWS), range(3))
    buffer = filled(counting(0, 200), path=path, **FULL)
    pool = feed(buffer, buffer.pool(ROWS), [0])
    buffer.checkpoint()
    pool = feed(buffer, pool, [1])
    for _ in range(2):  # The second checkpoint comes before any refill.
        buffer = resumed(buffer, token_of(buffer), path, tmp_path, **FULL)
    pool = restored(buffer.pool(ROWS, empty=True), pool)
    assert_same_bits(feed(buffer, pool, [2]), expected)
    buffer.close()


def test_a_pool_in_a_jitted_loop_goes_on_from_a_checkpoint(tmp_path):
    def refill_of(buffer):
        return jax.jit(lambda pool: buffer.in_jit.refill(pool, REFILL))

    buffer = filled(counting(0, 200), **FULL)
    refill = refill_of(buffer)
    pool = refill(buffer.pool(ROWS))
    token = token_of(buffer)
    expected = jax.block_until_ready(refill(pool))
    buffer = resumed(buffer, token, None, tmp_path, **FULL)
    assert_same_bits(refill_of(buffer)(pool), expected)


def test_several_pools_go_on_from_an_older_checkpoint(path, tmp_path):
    buffer = filled(counting(0, 200), path=path, **FULL)
    pools = [buffer.pool(ROWS), buffer.pool(ROWS, n_step=2)]
    pools = [buffer.refill(pool, REFILL) for pool in pools]
    token, saved = token_of(buffer), jax.tree.map(np.array, pools)
    expected = [buffer.refill(pool, REFILL) for pool in pools[::-1]]
    buffer.add(counting(200, 1000))
    buffer.checkpoint()
    with resumed(buffer, token, path, tmp_path, **FULL) as buffer:
        assert_same_bits([buffer.refill(pool, REFILL) for pool in saved[::-1]], expected)


def test_a_resumed_buffer_refills_with_its_own_goals(tmp_path):
    def goals_of(key):
        return stitcher.Hindsight(FUTURE.reward_fn, achieved=key)

    base = counting(0, 40, width=1)
    obs, final = ({"a": x, "b": x + 500} for x in (base.obs, base.final_obs))
    segment = dataclasses.replace(base, obs=obs, final_obs=final)
    with filled(segment, path=tmp_path, relabel=goals_of("a")) as buffer:
        buffer.refill(buffer.pool(ROWS), ROWS)
        token = buffer.checkpoint()
    buffer = filled(load=tmp_path, resume=token, relabel=goals_of("b"))
    batch = buffer.refill(buffer.pool(ROWS, empty=True), ROWS).sample(jax.random.key(0), 64)
    assert set(np.ravel(batch.goal % 1000).tolist()) <= {498, 499, 500, 501}


def test_a_checkpoint_saves_no_rows_for_a_pool(tmp_path):
    with filled(counting(0, 40), path=tmp_path, relabel=FUTURE) as buffer:
        pool = buffer.refill(buffer.pool(ROWS), ROWS)
        token = buffer.checkpoint()
    assert not list(tmp_path.glob("saved/*/c.*"))
    buffer = filled(path=tmp_path, relabel=FUTURE, resume=token)
    check_counting_batch(buffer.refill(pool, REFILL).sample(jax.random.key(0), 64))
    buffer.close()


def take(batches, count):
    return [np.asarray(next(batches).index) for _ in range(count)]


def test_iterators_go_on_from_a_checkpoint(path, tmp_path):
    def start(buffer):
        return [buffer.batches(8), buffer.batches(8, gamma=0.5), buffer.batches(8)]

    plain, buffer = (filled(counting(0, 200), path=x, **FULL) for x in (None, path))
    theirs, ours = start(plain), start(buffer)
    for count, stops in [(0, True), (5, False), (21, True), (3, True), (4, False)]:
        assert_same_bits([take(x, count) for x in ours], [take(x, count) for x in theirs])
        token = token_of(buffer)
        if stops:
            buffer = resumed(buffer, token, path, tmp_path, **FULL)
            ours = start(buffer)
    assert_same_bits(buffer.sample(8), plain.sample(8))
    buffer.close()


@pytest.mark.parametrize("style", ["keeps one", "replaces it", "drops it late", "closes it"])
def test_a_resumed_run_with_an_iterator_is_the_one_that_went_on(tmp_path, style):
    def run(buffer, rounds):
        tokens, drawn, batches = [], [], None
        for i in rounds:
            buffer.add(counting(200 + 5 * i, 205 + 5 * i))
            buffer.wait()
            if style != "keeps one" or batches is None:
                batches = buffer.batches(8)
            drawn.append(take(batches, 5))
            if style == "closes it":
                batches.close()
            tokens.append(token_of(buffer))
            if style == "drops it late":
                batches = None
        return tokens, drawn

    with filled(counting(0, 200), path=tmp_path, relabel=FUTURE) as buffer:
        tokens, expected = run(buffer, range(4))
    assert [len(token["readers"]["batches"]) for token in tokens] == [style != "closes it"] * 4
    buffer = filled(load=tmp_path, resume=tokens[1], relabel=FUTURE)
    assert_same_bits(run(buffer, range(2, 4))[1], expected[2:])


def test_two_iterators_never_give_the_same_batches():
    buffer = filled(counting(0, 200), **FULL)
    old = buffer.batches(8)
    drawn = take(old, 3)
    buffer.checkpoint()
    drawn += take(buffer.batches(8), 3) + take(old, 3)
    buffer.checkpoint()
    drawn += take(old, 3) + take(buffer.batches(8), 3) + take(old, 3)
    assert len({x.tobytes() for x in drawn}) == len(drawn)


def test_a_checkpoint_does_not_wait_for_a_consumer():
    buffer, started = filled(**FULL), threading.Event()
    with ThreadPoolExecutor(1) as thread, buffer.batches(8) as batches:
        waiting = thread.submit(lambda: started.set() or take(batches, 4))
        started.wait()
        buffer.checkpoint()
        assert not waiting.done()
        buffer.add(counting(0, 200))
        assert_same_bits(waiting.result(), take(filled(counting(0, 200), **FULL).batches(8), 4))
