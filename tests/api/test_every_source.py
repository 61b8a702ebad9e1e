"""Every way to draw from every kind of source, with each row checked against the plain model.

All of it runs under a transfer guard, so the tests make no implicit transfer either.
"""

import contextlib
import copy
import itertools
import json
from dataclasses import replace

import jax
import numpy as np
import pytest

import stitcher
from helpers import GUARDS, assert_same_bits
from model_run import Run
from stitcher._src.read import population

pytestmark = pytest.mark.filterwarnings("ignore:Episodes outlive")

ROWS, POOL_ROWS, GAMMA = 1024, 4096, 0.5
STEPS = 16  # Of each lane, in a buffer. Adding twice as many evicts them all.
LANES_A_SOURCE = 2**24


def priority_of(time):
    """A third of the rows are as good as never drawn."""
    return np.float32(time % 3)


def through_json(token):
    return json.loads(json.dumps(token))


class Buffer:
    """A reader beside its model. Each `number` holds steps of other times."""

    def __init__(self, folder, prioritize, number=0):
        self.prioritize, self.run = prioritize, self.new_run(folder / str(number), prioritize)
        self.run.start()
        self.add(100 * number + 2 * STEPS)
        self.reader = self.open()
        self.set_priorities()

    def new_run(self, path, prioritize):
        return Run(
            lanes=3,
            reset="final_obs",
            strategy="future",
            own_goals=True,
            unfinished=False,
            pictures="packed",
            rewards="one",
            capacity=3 * STEPS,
            prioritize=prioritize,
            codec="lz4",
            path=path,
        )

    def open(self):
        return self.run.buffer

    def resume(self):
        """Takes a checkpoint, and gives a function that goes back to it."""
        token = through_json(self.reader.checkpoint())

        def go_back():
            self.close()
            self.run.open(resume=token)
            self.reader = self.open()

        return go_back

    def add(self, steps):
        run = self.run
        run.add(steps - 1, 0.15, seed=run.model.time + steps)
        run.add(1, 1, seed=0)  # Every episode ends.
        run.buffer.flush()
        run.floor = run.floor_now()

    def move_on(self):
        """Replaces all the steps."""
        self.add(2 * STEPS)
        self.set_priorities()

    def transitions(self):
        return self.run.model.transitions(self.run.floor, unfinished=False, needs_next=False)

    def index(self):
        rows = self.transitions().items()
        return np.int32([(time, lane, row.step) for (lane, time, _), row in rows])

    def set_priorities(self):
        if self.prioritize:
            self.reader.update_priorities(self.index(), priority_of(self.index()[:, 0]))

    def check(self, batch, count=1, *, mixed=False):
        """In `count` batches end to end, every row is right, and all that have a chance came."""
        batch, expected = jax.device_get(batch), self.transitions()
        if self.prioritize:
            expected = {state: row for state, row in expected.items() if priority_of(state[1])}
            weight = batch.weight.reshape(count, -1)
            corrected = weight * priority_of(batch.index[:, 0]).reshape(count, -1)
            np.testing.assert_allclose(corrected / corrected[:, :1], 1, rtol=1e-5)
            np.testing.assert_allclose(weight.max(axis=1), 1, rtol=1e-5)
        else:
            assert mixed or batch.weight is None
        assert self.run.check_rows(batch, expected) == expected.keys()
        assert 0 < batch.relabeled.mean() < 1

    def close(self):
        self.run.buffer.close()


class LiveSampler(Buffer):
    def new_run(self, path, prioritize):
        return super().new_run(None, None)

    def steps(self):
        return self.run.buffer

    def open(self, resume=None):
        options = {"relabel": self.run.relabel(), "prioritize": self.prioritize}
        return stitcher.Sampler(self.steps(), resume=resume, refresh_seconds=0, **options)

    def resume(self):
        token = through_json(self.reader.checkpoint())
        return lambda: setattr(self, "reader", self.open(token))


class StoreSampler(LiveSampler):
    def new_run(self, path, prioritize):
        return Buffer.new_run(self, path, None)

    def steps(self):
        return self.run.path

    def move_on(self):
        self.add(2 * STEPS)
        self.reader.refresh()
        self.set_priorities()


class Selection(LiveSampler):
    def steps(self):
        return [episode for episode in self.run.buffer.episodes if episode.lane != 1]

    def transitions(self):
        return {state: row for state, row in super().transitions().items() if state[0] != 1}

    def move_on(self):
        """Chosen episodes stay, even once their buffer has evicted them."""
        run = copy.copy(self.run)
        run.model = copy.deepcopy(run.model)
        self.add(2 * STEPS)
        self.run = run


class Mixture:
    """Of a buffer, which may have priorities, and a sampler, which has none."""

    def __init__(self, folder, prioritize, number=0):
        buffer = Buffer(folder, prioritize, 2 * number)
        self.parts = buffer, StoreSampler(folder, None, 2 * number + 1)
        self.prioritize, self.reader = prioritize, self.open()

    def open(self, resume=None):
        return stitcher.Mixture([(part.reader, 0.5) for part in self.parts], resume=resume)

    def resume(self):
        token, parts = through_json(self.reader.checkpoint()), [x.resume() for x in self.parts]

        def go_back():
            for part in parts:
                part()
            self.reader = self.open(token)

        return go_back

    def move_on(self):
        self.parts[0].add(2 * STEPS)
        self.parts[1].move_on()
        if self.prioritize:
            index = self.parts[0].index()
            self.reader.update_priorities(index, priority_of(index[:, 0]))

    def check(self, batch, count=1):
        batch = jax.device_get(batch)
        assert (batch.weight is not None) == bool(self.prioritize)
        for i, part in enumerate(self.parts):
            own = jax.tree.map(lambda x, i=i: x[batch.source == i], batch)
            assert 2 * len(own.index) == len(batch.index)
            first = np.int32([[0, i * LANES_A_SOURCE, 0]])
            own = replace(own, index=own.index - first, goal_index=own.goal_index - first)
            part.check(own, count, mixed=True)
            if self.prioritize:
                np.testing.assert_allclose(own.weight.mean(), batch.weight.mean(), rtol=1e-4)

    def close(self):
        for part in self.parts:
            part.close()


def key(seed=0):
    with jax.transfer_guard("allow"):
        return jax.random.key(seed)


def sample(source, make):
    for _ in range(2):
        source.check(source.reader.sample(ROWS, gamma=GAMMA))
        source.move_on()


def batches(source, make):
    with source.reader.batches(ROWS, gamma=GAMMA) as iterator:
        for _ in range(4):
            source.check(next(iterator))


def passes(source, make):
    if isinstance(source, Mixture):
        with pytest.raises(ValueError, match="cannot keep a mixture's shares"):
            source.reader.passes(8, newest=1000)
        return
    expected = source.transitions()
    given = jax.device_get(list(source.reader.passes(16, newest=1000, count=2, gamma=GAMMA)))
    rows = jax.tree.map(lambda *xs: np.concatenate(xs), *given)
    assert rows.weight is None
    assert len(rows.index) == 2 * len(expected)
    for half in (slice(len(expected)), slice(len(expected), None)):
        one_pass = jax.tree.map(lambda x, half=half: x[half], rows)
        assert source.run.check_rows(one_pass, expected) == expected.keys()


def pool(source, make):
    source.check(source.reader.pool(POOL_ROWS).sample(key(), ROWS, GAMMA))


def refill(source, make):
    pool = source.reader.pool(POOL_ROWS)
    source.move_on()
    pool = source.reader.refill(pool, POOL_ROWS)
    assert jax.device_get((pool.ready, pool.added)) == (True, POOL_ROWS)
    source.check(pool.sample(key(), ROWS, GAMMA))


def take(source, make):
    pool = source.reader.pool(POOL_ROWS)
    source.move_on()
    pool, batch, ready = source.reader.refill(pool, ROWS).take(key(), ROWS, GAMMA)
    assert jax.device_get(ready)
    source.check(batch)
    _, batch, ready = jax.device_get(pool.take(key(), ROWS, GAMMA))
    assert not any(x.any() for x in jax.tree.leaves((batch, ready)))


def draw_in_jit(in_jit):
    """A batch that is larger than the source, as minibatches that are not."""
    batch, ready = jax.lax.map(lambda _: in_jit.sample(16, gamma=GAMMA), np.arange(ROWS // 16))
    batch = jax.tree.map(lambda x: x.reshape(ROWS, *x.shape[2:]), batch)
    return batch, (ready.all(), in_jit.can_sample(16), in_jit.can_sample(ROWS))


def in_jit_sample(source, make):
    program = jax.jit(lambda: draw_in_jit(source.reader.in_jit))
    for _ in range(2):
        batch, flags = jax.device_get(program())
        assert flags == (True, True, False)
        source.check(batch, ROWS // 16)
        source.move_on()


def in_jit_pool(source, make):
    in_jit = source.reader.in_jit
    pool = jax.block_until_ready(jax.jit(lambda: in_jit.pool(POOL_ROWS))())
    source.check(pool.sample(key(), ROWS, GAMMA))
    source.move_on()
    pool = jax.jit(lambda pool: in_jit.refill(pool, POOL_ROWS))(pool)
    source.check(pool.sample(key(), ROWS, GAMMA))


def runs(source, make):
    sources = make(1), source
    runs = stitcher.Runs([x.reader for x in reversed(sources)])
    program = jax.jit(jax.vmap(lambda run: draw_in_jit(runs.in_jit(run))))
    batch, flags = jax.device_get(program(jax.device_put(np.int32([1, 0]))))
    assert np.transpose(flags).tolist() == [[True, True, False]] * 2
    for i, each in enumerate(sources):
        each.check(jax.tree.map(lambda x, i=i: x[i], batch), ROWS // 16)


def checkpoint(source, make):
    if source.prioritize and isinstance(source.reader, stitcher.Sampler):
        with pytest.raises(ValueError, match="No token holds the priorities of a Sampler"):
            source.reader.checkpoint()
        return

    def go_on(iterator):
        drawn = [source.reader.sample(ROWS, gamma=GAMMA), next(iterator), next(iterator)]
        return jax.device_get([*drawn, source.reader.pool(POOL_ROWS).sample(key(), ROWS, GAMMA)])

    iterator = source.reader.batches(ROWS, gamma=GAMMA)
    earlier = jax.device_get([next(iterator), source.reader.sample(ROWS, gamma=GAMMA)])
    go_back = source.resume()
    expected = go_on(iterator)
    go_back()
    assert_same_bits(go_on(source.reader.batches(ROWS, gamma=GAMMA)), expected)
    assert len({batch.index.tobytes() for batch in earlier + expected}) == 6
    for batch in expected:
        source.check(batch)


SOURCES = Buffer, StoreSampler, Selection, LiveSampler, Mixture
WAYS = sample, batches, passes, pool, refill, take, in_jit_sample, in_jit_pool, runs, checkpoint


def cells():
    """A program with callbacks is compiled anew in every test run, so most of those are `long`."""
    for kind, way in itertools.product(SOURCES, WAYS):
        is_long = way in (in_jit_sample, in_jit_pool, runs) and kind is not Mixture
        yield pytest.param(kind, way, marks=[pytest.mark.long] * is_long)


def run_cell(kind, way, prioritize, folder):
    with contextlib.ExitStack() as stack:

        def make(number):
            return stack.enter_context(contextlib.closing(kind(folder, prioritize, number)))

        way(make(0), make)


# A guard that is set for the process holds in the library's threads and callbacks too.
@pytest.mark.parametrize("guard", ["process", pytest.param("context", marks=pytest.mark.slow)])
@pytest.mark.parametrize("prioritize", [None, 1], ids=["uniform", "priorities"])
@pytest.mark.parametrize(("kind", "way"), list(cells()))
def test_every_way_to_draw_from_every_source(kind, way, prioritize, guard, tmp_path):
    with GUARDS[guard]():
        run_cell(kind, way, prioritize, tmp_path)


@pytest.mark.parametrize(
    "way", [pytest.param(x, marks=[pytest.mark.slow] * (x not in (sample, pool))) for x in WAYS]
)
@pytest.mark.parametrize("field", ["action", "next_obs", "goal 0"])
def test_a_fault_in_the_gather_is_caught(way, field, tmp_path, monkeypatch):
    def gather(*args, **kwargs):
        """One row in eight gets a field of its neighbour."""
        rows = original(*args, **kwargs)
        places = np.arange(len(rows.index))
        places[1::8] -= 1
        return rows._replace(values=rows.values | {field: [x[places] for x in rows.values[field]]})

    original = population.gather
    monkeypatch.setattr(population, "gather", gather)
    with pytest.raises(AssertionError) as caught:
        run_cell(Buffer, way, None, tmp_path)
    assert "check_rows" in [entry.name for entry in caught.traceback]
