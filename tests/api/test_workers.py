"""Uneven lanes from real sources: EnvPool's asynchronous mode, and processes."""

import contextlib
import selectors

import numpy as np
import pytest

import manual
import stitcher
from helpers import draw, filled, python
from workers import Workers, check_batch, check_episodes, length_of

WORKER = """
import sys, time
for _ in range(int(sys.argv[1])):
    time.sleep(float(sys.argv[2]))
    print(end=".", flush=True)
"""

WRITER = """
import sys, stitcher, workers
buffer = stitcher.EpisodeBuffer(512, autoreset="same_step", path=sys.argv[1])
own = workers.Workers()
own.run(buffer, 20).flush()
print(flush=True)
while True:
    own.run(buffer, 3, steps=4).flush()
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_the_guide_s_envpool_recipe_gives_cartpole_s_own_transitions():
    pytest.importorskip("envpool")
    buffer = manual.run(*manual.blocks("docs/workers.md", "py"))["buffer"]
    batch = draw(buffer, 2**15)
    assert buffer.stats().steps == 2000 * 4 - 16
    assert set(batch.index[:, 1].tolist()) == set(range(16))
    # A position moves by its speed, the action decides the push, and a fallen pole ends it all.
    moved = batch.obs[:, ::2] + 0.02 * batch.obs[:, 1::2]
    np.testing.assert_allclose(batch.next_obs[:, ::2], moved, atol=1e-5)
    assert np.array_equal(batch.next_obs[:, 1] > batch.obs[:, 1], batch.action == 1)
    assert np.array_equal(batch.terminated, abs(batch.next_obs[:, 2]) > np.radians(12))
    assert batch.terminated.any()
    assert (batch.reward == 1).all()


def test_processes_that_finish_at_other_times_keep_their_own_episodes():
    workers, buffer, steps = Workers(), filled(), {0: 203, 1: 52, 2: 9}
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as pipes:
        for lane, count in steps.items():
            process = stack.enter_context(python(WORKER, count, 0.2 / count))
            pipes.register(process.stdout, selectors.EVENT_READ, lane)
        while pipes.get_map():
            for pipe, _ in pipes.select():
                if done := len(pipe.fileobj.buffer.read1()):
                    workers.add(buffer, [pipe.data], done)
                else:
                    buffer.truncate(lanes=[pipe.data])
                    pipes.unregister(pipe.fileobj)
    assert workers.times == steps
    assert sorted(check_episodes(buffer.episodes)) == sorted(workers.arrivals)
    cut = {x.lane: x.length for x in buffer.episodes if x.truncated}
    assert cut == {lane: count % length_of(lane) for lane, count in steps.items()}


@pytest.mark.slow
def test_readers_keep_up_with_a_writer_whose_store_outlives_its_death(tmp_path):
    with python(WRITER, tmp_path) as writer:
        try:
            writer.stdout.readline()
            samplers = [stitcher.Sampler(tmp_path, prioritize=x) for x in (None, 0.6)]
            newest = 0
            while newest < 1000:
                assert writer.poll() is None
                for sampler in samplers:
                    sampler.refresh()
                    newest = max(check_batch(sampler.sample(256)))[0]
        finally:
            writer.kill()
    assert stitcher.verify(tmp_path, progress=False).ok
    with filled(path=tmp_path, resume=True, capacity=512) as buffer:
        assert len(set(check_episodes(buffer.episodes))) == buffer.stats().steps >= 512
