"""Batches from several sources: their shares, their rows, and what cannot mix."""

import dataclasses
from collections import Counter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import stitcher
from helpers import FUTURE, assert_same_bits, counting, draw, filled, same_first_column
from stitcher import packing

KEY = jax.random.key(0)


def tagged(tag, steps=10, *, lanes=2, length=5):
    """`counting`, in floats and with 100 * tag added to every observation."""
    segment = counting(0, steps, lanes=lanes, length=length, width=8)
    obs = np.float32(segment.obs + 100 * tag)
    return dataclasses.replace(segment, obs=obs, final_obs=-obs - 1)


def source(tag, steps=10, *, lanes=2, length=5, **options):
    return filled(tagged(tag, steps, lanes=lanes, length=length), **options)


def mixture(*shares, **options):
    return stitcher.Mixture([(source(i, **options), x) for i, x in enumerate(shares)])


def check_rows(batch):
    """Every leaf of a row is of the source and the step that `source` and `index` name."""
    batch = jax.device_get(batch)
    time, lane = batch.index[..., 0], batch.index[..., 1] - batch.source * 2**24
    assert (batch.obs == (1000 * time + lane + 100 * batch.source)[..., None]).all()
    assert np.array_equal(batch.action, time)
    assert np.array_equal(batch.reward[~batch.relabeled], lane[~batch.relabeled])
    after = np.where(batch.terminated[..., None], -batch.obs - 1, batch.obs + 1000)
    assert np.array_equal(batch.next_obs, after)
    return batch


def by_sample(mixed, size, count):
    return jax.tree.map(lambda *xs: np.stack(xs), *(mixed.sample(size) for _ in range(count)))


def by_batches(mixed, size, count):
    with mixed.batches(size, prefetch=1) as batches:
        return jax.tree.map(lambda *xs: np.stack(xs), *(next(batches) for _ in range(count)))


def by_pool(mixed, size, count):
    pool = mixed.refill(mixed.pool(2048), 512)
    return jax.jit(jax.vmap(lambda key: pool.sample(key, size)))(jax.random.split(KEY, count))


def by_in_jit(mixed, size, count):
    return jax.lax.scan(lambda *_: (None, mixed.in_jit.sample(size)[0]), None, length=count)[1]


def by_pool_in_jit(mixed, size, count):
    def step(pool, key):
        return mixed.in_jit.refill(pool, 16), pool.sample(key, size)

    keys = jax.random.split(KEY, count)
    return jax.jit(lambda: jax.lax.scan(step, mixed.in_jit.pool(512), keys)[1])()


@pytest.mark.parametrize("way", [by_sample, by_batches, by_pool, by_in_jit, by_pool_in_jit])
def test_shares_hold_in_every_batch_and_minibatch_and_on_average(way):
    shares, sizes = [0.5, 0, 0.49, 0.01], [10, 10, 200, 10]
    mixed = stitcher.Mixture([(source(i, sizes[i]), x) for i, x in enumerate(shares)])
    batches = check_rows(way(mixed, (3, 10), 200))
    for i, share in enumerate(shares):
        rows = batches.source == i
        assert (abs(rows.sum(axis=(1, 2)) - 30 * share) < 1).all()
        assert (abs(rows.sum(axis=2) - 10 * share) < 1).all()
        assert rows.sum() == pytest.approx(6000 * share, abs=22)  # 3.4 standard deviations.
        assert rows.sum(axis=(0, 2)) == pytest.approx(2000 * share, abs=15)
    # No row that a source drew is used twice, and none is favoured.
    counts = Counter(map(tuple, batches.index[batches.source == 0].tolist()))
    assert len(counts) == 20
    assert way in (by_pool, by_pool_in_jit) or stats.chisquare(list(counts.values())).pvalue > 1e-3


def test_rows_are_interleaved_and_none_is_dealt_twice():
    mixed = stitcher.Mixture(
        [(source(0, 10_000, lanes=20), 0.25), (source(1, 10_000, lanes=20), 0.75)]
    )
    batch = draw(mixed, 64)
    assert len(np.unique(batch.index, axis=0)) == 64
    assert (abs((batch.source == 0).reshape(4, 16).sum(axis=1) - 4) <= 1).all()


def test_sources_of_one_seed_draw_apart_and_keep_their_own_random_state():
    buffer, twin = source(0, 1000), source(0, 1000)
    batch = draw(stitcher.Mixture([(buffer, 0.5), (twin, 0.5)], seed=0), 64)
    assert len(set(batch.obs[:, 0].tolist())) > 56
    assert_same_bits(draw(buffer, 8), draw(source(0, 1000), 8))
    assert_same_bits(draw(stitcher.Mixture([(buffer, 0.5), (twin, 0.5)], seed=0), 64), batch)
    other = draw(stitcher.Mixture([(buffer, 0.5), (twin, 0.5)], seed=1), 64)
    assert not np.array_equal(other.index, batch.index)


@pytest.mark.parametrize("way", [by_sample, by_pool])
def test_sources_differ_in_lanes_packing_place_dtype_and_goals(way, tmp_path):
    final = stitcher.Hindsight(same_first_column, strategy="final")
    demos = filled(relabel=final, autoreset="next_step")
    for episode in source(0, lanes=1).episodes[:1]:
        obs, final_obs = np.float64(episode.obs), np.float64(episode.final_obs)
        demos.add_episode(dataclasses.replace(episode[:], obs=obs, final_obs=final_obs))
    demos.close()
    source(1, lanes=3, path=tmp_path, pack="auto").close()
    mixed = stitcher.Mixture(
        [
            (demos, 0.25),
            (stitcher.Sampler(tmp_path, relabel=FUTURE), 0.25),
            (source(2, lanes=4, relabel=FUTURE, pack=packing.Raw()), 0.25),
            (stitcher.Sampler(source(3).episodes[1:2], relabel=final), 0.25),
        ]
    )
    batch = check_rows(way(mixed, 64, 4))
    to_the_end = batch.goal_index[..., 2] == 5
    assert [to_the_end[batch.source == i].all() for i in range(4)] == [True, False, False, True]
    for index, goal in zip(batch.goal_index[0], batch.goal[0], strict=True):
        episode, row = mixed.episode_of(index)
        assert np.array_equal(goal, episode.final_obs if row == 5 else episode.obs[row])
    assert (len(mixed), mixed.sources[0], mixed.shares) == (80, demos, (0.25,) * 4)


@pytest.mark.parametrize("second", [packing.Raw(), None])
def test_a_leaf_stays_packed_if_all_sources_pack_it_alike(second):
    mixed = stitcher.Mixture([(source(0, pack=packing.Raw()), 0.5), (source(1, pack=second), 0.5)])
    batch = mixed.sample(8, unpack=False)
    assert isinstance(batch.obs, jax.Array) == (second is None)
    check_rows(mixed.unpack(batch))


class Parts(NamedTuple):
    half: jax.Array
    key: jax.Array


def test_the_user_s_classes_keys_and_narrow_nans_come_through(tmp_path):
    nan = np.array(0x7FC1, np.uint16).view(jnp.bfloat16)

    def segment(length):
        keys = jax.random.split(KEY, (length, 2))
        return dataclasses.replace(
            tagged(0, length, length=length), action=Parts(np.full((length, 2), nan), keys)
        )

    filled(segment(2), path=tmp_path).close()
    mixed = stitcher.Mixture([(stitcher.Sampler(tmp_path), 0.5), (filled(segment(3)), 0.5)])
    batch = mixed.sample(8, window="episode")
    assert type(batch.action) is Parts
    assert jnp.issubdtype(batch.action.key.dtype, jax.dtypes.prng_key)
    assert np.array_equal(
        np.asarray(batch.action.half).view(np.uint16), 0x7FC1 * np.asarray(batch.valid)
    )


def test_whole_episodes_are_padded_to_the_longest_of_any_source():
    short, long = (
        source(0, 2, length=2, lanes=1, pack=packing.Raw()),
        source(1, 7, length=7, lanes=1),
    )
    batch = draw(stitcher.Mixture([(short, 0.5), (long, 0.5)]), 4, window="episode", gamma=0.5)
    for i, own in enumerate((short, long)):
        expected = draw(own, 2, window=stitcher.Window(8, start="episode"), gamma=0.5)
        ours = jax.tree.map(lambda x: x[batch.source == i], batch)  # noqa: B023
        indices = {"index": expected.index, "goal_index": expected.goal_index, "source": None}
        assert_same_bits(dataclasses.replace(ours, **indices), expected)


@pytest.mark.parametrize("jitted", [False, True])
def test_priorities_reach_their_own_source_and_weights_keep_the_shares(jitted):
    first, plain, last = source(0, prioritize=1), source(1), source(2, prioritize=1)
    mixed = stitcher.Mixture([(first, 0.25), (plain, 0.25), (last, 0.5)])
    batch = draw(mixed, 1024)
    priorities = np.where(batch.index[:, 0] == batch.source, 9.0, 1.0)
    update = jax.jit(mixed.in_jit.update_priorities) if jitted else mixed.update_priorities
    update(batch.index, priorities)
    jax.effects_barrier()

    batch = draw(mixed, 1024)
    assert batch.weight.max() == 1
    for i, expected in enumerate([0.5, 0.1, 0.5]):
        own = batch.source == i
        favoured = batch.index[own, 0] == i
        assert favoured.mean() == pytest.approx(expected, abs=0.1)
        assert batch.weight[own].sum() / batch.weight.sum() == pytest.approx(mixed.shares[i], 1e-4)
        ratio = batch.weight[own][~favoured][0] / batch.weight[own][favoured][0]
        assert ratio == pytest.approx(1 if i == 1 else 9, 1e-4)
    assert (draw(last).index[:, 0] == 2).mean() > 0.4
    with pytest.raises(ValueError, match="from a Mixture"):
        first.update_priorities(batch.index, priorities)
    with pytest.raises(ValueError, match="No source has priorities"):
        mixture(1).update_priorities(batch.index, priorities)


def test_an_empty_source_is_waited_for_and_never_stood_in_for():
    demos, online = source(0), filled(unfinished=False)
    demos.close()
    mixed = stitcher.Mixture([(demos, 0.5), (online, 0.5)])
    assert not mixed.can_sample(8)
    for call in (mixed.sample, mixed.pool, lambda n: next(mixed.batches(n, timeout=0.01))):
        with pytest.raises(stitcher.NotReady, match="Source 1 of the mixture"):
            call(8)
    pool, batches = mixed.pool(64, like=tagged(1)), mixed.batches(8)
    assert not pool.ready
    assert not any(x.any() for x in jax.tree.leaves(pool.sample(KEY, 8)))
    online.add(tagged(1, 2))
    online.wait()
    assert not mixed.pool(64, like=tagged(1)).ready
    batch, ready = jax.jit(lambda: mixed.in_jit.sample(8))()
    assert not any(x.any() for x in jax.tree.leaves((batch, ready)))

    online.add(jax.tree.map(lambda x: x[2:], tagged(1)))
    online.wait()
    structure, pool = jax.tree.structure(pool), mixed.refill(pool, 64)
    assert (jax.tree.structure(pool), pool.ready, mixed.can_sample(8)) == (structure, True, True)
    assert (
        check_rows(pool.sample(KEY, 8)).source.sum() == check_rows(next(batches)).source.sum() == 4
    )
    online.close()
    assert list(batches) == []
    with pytest.raises(stitcher.NotReady, match="Source 0"):
        next(stitcher.Mixture([(empty := filled(), 1)]).batches(empty.close() or 8))


def test_a_rate_limit_counts_its_own_rows_and_a_timeout_keeps_the_pool():
    limited = source(1, rate_limit=stitcher.RateLimit(1, tolerance=40))
    mixed = stitcher.Mixture([(source(0), 0.5), (limited, 0.5)])
    pool, drawn = mixed.pool(64), 0
    while mixed.can_sample(8):
        drawn += int(mixed.sample(8).source.sum())
    assert drawn == 40
    with pytest.raises(TimeoutError, match="the actor to add"):
        mixed.refill(pool, 16, timeout=0.01)
    check_rows(pool.sample(KEY, 8))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"action": np.zeros((10, 2), np.uint8)},
            r"action is int32\[\] in source 0, and uint8\[\]",
        ),
        (
            {"action": np.zeros((10, 2, 3), np.int32)},
            r"action is int32\[\] .* int32\[3\] in source 1",
        ),
        ({"extras": {"logp": np.zeros((10, 2))}}, r"extras\['logp'\] is missing in source 0"),
        ({"reward": np.zeros((10, 2), np.int32)}, r"reward is float32\[\] .* int32\[\]"),
        ({"goal": np.zeros((10, 2), np.int32)}, r"goal is missing in source 0.*kind of goal"),
    ],
)
def test_sources_that_cannot_mix_are_refused_by_their_leaf(changes, message):
    first, late, odd = source(0), filled(), dataclasses.replace(tagged(1), **changes)
    mixed = stitcher.Mixture([(first, 0.5), (late, 0.5)])
    late.add(odd)
    late.wait()
    for call in (mixed.sample, mixed.pool, lambda _: stitcher.Mixture([(first, 0.5), (late, 0.5)])):
        with pytest.raises(ValueError, match=message):
            call(8)


def test_a_source_with_goals_does_not_mix_with_one_without():
    with pytest.raises(ValueError, match=r"goal is missing in source 0, and float32\[8\]"):
        stitcher.Mixture([(source(0), 0.5), (source(1, relabel=FUTURE), 0.5)]).sample(8)


def test_wrong_arguments_are_refused():
    buffer, mixed = source(0), mixture(0.5, 0.5)
    for sources, error, message in [
        ([], ValueError, "number of sources"),
        (buffer, TypeError, "a list of sources"),
        ([buffer, buffer], TypeError, "pairs of a source and a share"),
        ([(0.5, buffer)], TypeError, "Source 0 is a float"),
        ([(buffer.episodes, 1)], TypeError, "Wrap episodes"),
        ([(mixed, 1)], TypeError, "a mixture's own sources"),
        ([(buffer, 0.5), (buffer, 0.4)], ValueError, "add up to 1, not 0.9"),
        ([(buffer, -0.5), (buffer, 1.5)], ValueError, "share of source 0"),
        ([(buffer, float("nan"))], ValueError, "share of source 0"),
    ]:
        with pytest.raises(error, match=message):
            stitcher.Mixture(sources)
    for pool in (buffer.pool(16), mixture(0.25, 0.75).pool(16)):
        with pytest.raises(TypeError, match="a pool that this reader made"):
            mixed.refill(pool, 4)
    with pytest.raises(TypeError, match="this one is from a mixture with the shares"):
        buffer.refill(mixed.pool(16), 4)
    with pytest.raises(ValueError, match="sample is being traced"):
        jax.jit(lambda: mixed.sample(4))()


@pytest.mark.parametrize(
    "options",
    [{"n_step": 3, "stack": 2, "pad": "first"}, {"window": stitcher.Window(4, across=True)}],
)
def test_each_row_is_whole_as_its_own_source_gives_it(options):
    """With rewards in a tree, a leaf that one source derives, and goals scored on the host."""

    def one(tag, jit, **settings):
        segment = tagged(tag)
        obs, final_obs = ({"x": x, "twice": 2 * x} for x in (segment.obs, segment.final_obs))
        reward = {"a": segment.reward, "b": segment.obs[..., :3]}
        relabel = stitcher.Hindsight(
            lambda x, goal, _: {"a": x[:, 0] - goal[:, 0], "b": goal[:, :3]},
            achieved="x",
            strategy="final",
            jit=jit,
        )
        changed = dataclasses.replace(segment, obs=obs, final_obs=final_obs, reward=reward)
        return filled(changed, relabel=relabel, **settings)

    sources = one(0, True, derive={"twice": lambda obs: 2 * obs["x"]}), one(1, False, pack="auto")
    batch = draw(stitcher.Mixture([(x, 0.5) for x in sources]), 16, gamma=0.5, **options)
    own = [draw(x, 256, gamma=0.5, **options) for x in sources]
    for i, source in enumerate(batch.source):
        ours, offset = jax.tree.map(lambda x: x[i], batch), np.int32([0, source * 2**24, 0])  # noqa: B023
        indices = {"index": ours.index - offset, "goal_index": ours.goal_index - offset}
        at = (own[source].index == indices["index"]).all(axis=1).argmax()
        expected = jax.tree.map(lambda x: x[at], own[source])  # noqa: B023
        assert_same_bits(dataclasses.replace(ours, **indices, source=None), expected)


def test_a_new_mixture_at_each_checkpoint_resumes_bit_for_bit(tmp_path):
    def go_on(online):
        mixed = stitcher.Mixture([(demos, 0.3), (online, 0.7)], seed=10)
        pool = mixed.pool(64)
        online.add(jax.tree.map(lambda x: x[10:], tagged(1, 20)))
        online.wait()
        return mixed.sample(8), mixed.refill(pool, 16).sample(KEY, 8)

    demos = source(0)
    with source(1, path=tmp_path) as online:
        stitcher.Mixture([(demos, 0.3), (online, 0.7)]).sample(8)
        token, expected = online.checkpoint(), go_on(online)
    with filled(path=tmp_path, resume=token) as online:
        assert_same_bits(go_on(online), expected)
