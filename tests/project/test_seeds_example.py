"""The example that trains several seeds in one `jit(vmap(train))`."""

import itertools
import re
import sys

import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("lenient_jax"), pytest.mark.timeout(1200)]


def test_each_seed_learns_from_its_own_episodes(capsys, monkeypatch):
    from examples import craftax_seeds

    results, train_seeds = [], craftax_seeds.train_seeds

    def keep_results(config):
        results.extend(train_seeds(config))
        return results

    flags = "--seeds=2 --segments=24 --lanes=8 --episode-steps=20 --pool=1024 --refill=256"
    monkeypatch.setattr(craftax_seeds, "train_seeds", keep_results)
    monkeypatch.setattr(sys, "argv", ["example", *flags.split(), "--batch=32", "--hidden=32"])
    craftax_seeds.main()
    (runs, weights, figures), output = results, capsys.readouterr().out

    for seed, buffer in enumerate(runs):
        episodes = buffer.episodes
        assert len(episodes) == figures["episodes"][seed].sum() >= 8 * 9
        assert f"seed {seed}: 1,536 steps and {len(episodes)} episodes" in output
        for episode in episodes:
            masks = np.vstack([episode.obs["achievements"], episode.final_obs["achievements"]])
            steps, goal = np.arange(len(episode)), episode.goal[:]
            assert not masks[0].any()
            assert (masks[1:] >= masks[:-1]).all()
            assert not masks[steps, goal].any()
            assert np.array_equal(episode.reward[:], masks[steps + 1, goal])

        # Updates start with the segment in which the first episode ends, and never stop.
        ready, loss = figures["ready"][seed], figures["loss"][seed]
        assert np.array_equal(ready, figures["episodes"][seed].cumsum() > 0)
        assert not ready[0]
        assert np.array_equal(loss > 0, ready)
        assert np.isfinite(loss).all()
        for layer in weights["params"].values():  # Every bias starts at zero.
            assert np.isfinite(layer["bias"][seed]).all()
            assert layer["bias"][seed].any()

    worlds = [{e.obs["symbolic"][0].tobytes() for e in buffer.episodes} for buffer in runs]
    for ours, theirs in itertools.combinations(worlds, 2):
        assert len(ours) > 8
        assert not ours & theirs
    assert not np.array_equal(*figures["loss"])
    assert len(re.findall(r"loss \d\.\d{4}  goals reached +[\d.]+%", output)) == 2 * 4
