"""The work of a batch does not grow with the episodes held, nor its programs with their sizes."""

import dataclasses
import tracemalloc

import jax
import numpy as np
import pytest

import stitcher
from helpers import assert_same_bits, counting, filled
from stitcher._src.api.reader import source_of
from stitcher._src.read import passes
from stitcher._src.read.request import Request
from stitcher._src.read.selectors.selector import Selector
from stitcher.packing import Bits

LANES = 256


def short_episodes(start, stop):
    return counting(start, stop, lanes=LANES, length=1, width=1)


def on_host(**options):
    request = Request.of(8, **options)
    return lambda buffer: source_of(buffer).draw(request, source_of(buffer).state.random)


def first_of_a_pass(buffer):
    return next(buffer.passes(8, newest=LANES))


def stores_of(reader):
    return source_of(reader).members[0].provider.stores()


@pytest.mark.parametrize("capacity", [2**18, 2**30], ids=["full", "growing"])
def test_a_first_batch_after_add_makes_no_array_with_a_place_for_each_episode(capacity):
    episodes, time = 2**18, 2**18 // LANES + 130
    buffers = [
        filled(short_episodes(0, time), capacity=capacity, unfinished=True, prioritize=exponent)
        for exponent in (None, 0.6)
    ]
    forms = [
        on_host(),
        on_host(stack=4),
        on_host(window=stitcher.Window(4, across=True)),
        on_host(window=stitcher.Window(4, start="episode")),
        on_host(window=stitcher.Window(1, full=True)),
        on_host(window=stitcher.Window(4, across=True, full=True)),
        first_of_a_pass,
    ]
    for buffer in buffers:
        for now, form in enumerate(forms * 2, time):
            form(buffer)
            buffer.add(short_episodes(now, now + 1))
            buffer.wait()
            tracemalloc.start()
            try:
                form(buffer)
                _, peak = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
            assert peak < 4 * episodes


@pytest.mark.filterwarnings("ignore:Episodes outlive the buffer")
@pytest.mark.parametrize("unfinished", [False, True])
def test_first_rows_are_those_of_a_plain_list_as_a_store_grows_and_evicts(tmp_path, unfinished):
    rng, selector = np.random.default_rng(0), Selector(unfinished=unfinished)
    buffer = filled(capacity=200, path=tmp_path)
    followed, seen = None, []
    for now in range(0, 120, 3):
        segment = counting(now, now + 3, lanes=4, width=1)
        done = rng.random((3, 4)) < [0.9, 0.3, 0.1, 0.02]
        buffer.add(dataclasses.replace(segment, terminated=done, state=np.zeros(4, np.int32)))
        buffer.flush()
        followed = followed or stitcher.Sampler(tmp_path)
        followed.refresh()
        seen += stores_of(buffer)
        (theirs,) = stores_of(followed)
        assert np.array_equal(theirs.snapshot.segment_starts, seen[-1].snapshot.segment_starts)
        for store in (seen[-1], theirs, seen[len(seen) * 9 // 10]):
            snapshot = dataclasses.replace(store.snapshot)  # With nothing cached for it alone.
            first, episodes = snapshot.oldest_step + 2, snapshot.episodes(unfinished=unfinished)
            rows = [
                (time, lane, start)
                for lane, start, stop in zip(*episodes[:2], episodes.last_state, strict=True)
                for time in range(max(start, first), stop)
            ]
            for start, expected in {
                "any": rows,
                "episode": [row for row in rows if row[0] == row[2]],
                "segment": [row for row in rows if row[0] % 3 == 0],
            }.items():
                stores = [store._replace(snapshot=snapshot)]
                (found,) = selector.distributions(stores, start, [first])
                episode, time, _ = found.at(np.arange(found.total) + 0.5)
                assert list(zip(time, episode.lane, episode.start, strict=True)) == expected
    buffer.close()


def with_keys_and_bits(steps):
    segment = counting(0, steps, lanes=1, width=8)
    obs = {"bits": segment.obs % 2 == 0, "number": segment.obs}
    keys = jax.random.split(jax.random.key(0), (steps, 1))
    return dataclasses.replace(segment, obs=obs, final_obs=obs, extras=keys)


def same_number(achieved, goal, extras):
    return (achieved == goal).all(axis=-1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"unpack": False, "n_step": 3, "gamma": 1}, marks=pytest.mark.slow),
        pytest.param({"sharding": "one device", "stack": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_pass_compiles_nothing_for_its_last_batch_and_that_is_unchanged(options, monkeypatch):
    if "sharding" in options:
        options = options | {"sharding": jax.device_put(0).sharding}
    relabel = stitcher.Hindsight(same_number, achieved="number")
    ours, plain = (
        filled(with_keys_and_bits(40), relabel=relabel, pack={"bits": Bits()}) for _ in range(2)
    )
    compiled = []

    def listen(event, duration, **_):
        compiled.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        list(ours.passes(8, newest=8, **options))
        assert compiled
        compiled.clear()
        passed = [list(ours.passes(8, newest=n, **options)) for n in range(5, 20)]
        assert not compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert [[len(x.reward) for x in batches] for batches in passed[-2:]] == [[8, 8, 2], [8, 8, 3]]

    monkeypatch.setattr(passes, "_padded_size", lambda request, rows: rows % request.size)
    for _ in range(15):  # The passes before that one.
        plain.passes(8, newest=8)
    *_, expected = plain.passes(8, newest=19, **options)
    last = passed[-1][-1]
    for x, y in zip(jax.tree.leaves(last), jax.tree.leaves(expected), strict=True):
        assert (jax.typeof(x), x.sharding, x.committed) == (jax.typeof(y), y.sharding, y.committed)
    assert_same_bits(
        *(dataclasses.replace(x, extras=jax.random.key_data(x.extras)) for x in (last, expected))
    )
