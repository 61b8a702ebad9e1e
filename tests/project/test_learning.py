"""The examples that learn, and the NumPy buffer that one of them is compared with."""

import re
import sys

import jax
import numpy as np
import pytest

from examples import bit_flipping, demonstrations
from stitcher.rollouts import Collector

pytestmark = [pytest.mark.usefixtures("lenient_jax"), pytest.mark.timeout(1200)]


def successes(example, capsys, monkeypatch, flags):
    monkeypatch.setattr(sys, "argv", ["example", *flags.split()])
    example.main()
    return [float(x) for x in re.findall(r"success +([\d.]+)%", capsys.readouterr().out)]


def test_bit_flipping_learns(capsys, monkeypatch):
    assert successes(bit_flipping, capsys, monkeypatch, "--bits=6 --cycles=15")[-1] > 80


def test_demonstrations_open_a_lock_that_chance_does_not(capsys, monkeypatch):
    assert successes(demonstrations, capsys, monkeypatch, "--iterations=40")[-1] > 45
    assert max(successes(demonstrations, capsys, monkeypatch, "--iterations=40 --share=0")) == 0


@pytest.mark.slow
def test_twenty_bits_need_hindsight(capsys, monkeypatch):
    flags = "--bits=20 --cycles=200"
    assert successes(bit_flipping, capsys, monkeypatch, flags)[-1] > 80
    assert successes(bit_flipping, capsys, monkeypatch, flags + " --no-relabel")[-1] < 2


@pytest.mark.slow
def test_the_numpy_buffer_draws_what_the_library_does(monkeypatch):
    from benchmarks.learning.overhead import NumpyBuffer

    monkeypatch.setattr(bit_flipping, "CAPACITY", 64 * 64)

    def policy(params, obs, state, key):
        return jax.random.randint(key, (64,), 0, 6)

    histograms = []
    for buffer in (NumpyBuffer(6, 0), bit_flipping.make_buffer(6, True, 0)):
        with buffer:
            env = bit_flipping.BitFlipping(6)
            collector = Collector(buffer, env, policy, lanes=64, key=jax.random.key(0))
            for _ in range(20):
                collector.collect()
            buffer.wait()
            batch = jax.device_get(buffer.sample(50_000, gamma=0.5))
        assert np.array_equal(batch.obs["bits"] ^ batch.next_obs["bits"], np.eye(6)[batch.action])
        distance = (batch.next_obs["bits"] != batch.obs["goal"]).sum(-1)
        assert np.array_equal(batch.discount, 0.5 * (distance > 0))
        assert np.array_equal(batch.reward, -1.0 * (distance > 0))
        histograms.append(np.bincount(distance, minlength=7) / len(distance))
    np.testing.assert_allclose(*histograms, atol=0.015)


@pytest.mark.slow
def test_craftax_dqn_beats_a_random_policy(capsys, monkeypatch):
    from examples import craftax_dqn

    flags = "--steps=60000 --tests=1 --test-episodes=8 --test-steps=16"
    random, learned = successes(craftax_dqn, capsys, monkeypatch, flags)
    assert learned > 1.5 * random > 0
