"""What a release pickled still loads, works, and can be pickled again."""

import pickle
from dataclasses import replace

import jax
import numpy as np
import pytest

import stitcher
from fixtures import format_v1
from fixtures import released_pickles as released
from helpers import assert_same_bits


@pytest.fixture(params=["as written", "pickled again"])
def load(request, monkeypatch):
    monkeypatch.chdir(released.FOLDER.parent)

    def load(name):
        value = pickle.loads((released.FOLDER / f"{name}.pkl").read_bytes())
        return value if request.param == "as written" else pickle.loads(pickle.dumps(value))

    return load


def test_values(load):
    old, new = load("values"), released.values()
    # Format 1 stored the same steps in other bytes.
    assert old == new | {"stats": replace(new["stats"], stored_bytes=old["stats"].stored_bytes)}


def test_errors(load):
    for old, new in zip(load("errors"), released.errors(), strict=True):
        assert (type(old), str(old), vars(old)) == (type(new), str(new), vars(new))


def test_segments_and_batches(load):
    trees = load("trees")
    assert_same_bits(trees, released.trees())
    with stitcher.EpisodeBuffer(
        40, autoreset="same_step", pack={"mask": released.Bits()}
    ) as buffer:
        buffer.add(trees["packed segment"])
    batch = buffer.unpack(trees["packed batch"])
    assert np.array_equal(batch.obs["mask"], np.asarray(batch.obs["time"])[:, None] % 7 > range(5))


def test_relabelers(load):
    for old, new in zip(load("relabelers"), released.relabelers(), strict=True):
        assert_same_bits(released.filled(old).sample(32), released.filled(new).sample(32))


def contents(episodes):
    rows = [(e.id, e.lane, e.start, e.obs, e.final_obs, e.remaps, e.remap_ids) for e in episodes]
    return jax.tree.map(np.asarray, rows)


def test_episodes(load):
    old, new = load("episodes"), released.episodes()
    for name in new:
        assert type(old[name]) is type(new[name])
        assert_same_bits(contents(old[name]), contents(new[name]))
    for name in ("store", "root"):
        assert_same_bits(old[name].table()["return"], new[name].table()["return"])
    assert old["list"][0] != old["goal set"][0]
    assert "episodes" in old["store"]._repr_html_()
    format_v1.check(old["store"].refresh())


def test_an_episode_from_a_buffer_that_has_drawn_windows(load):
    assert_same_bits(contents([load("after_windows")]), contents([released.after_windows()]))


def test_lazy_rows_and_advice(load):
    old, new = load("others"), released.others()
    assert_same_bits(old["rows"][1:], new["rows"][1:])
    assert old["advice"].to_json()["best"]["packing"] == {"kind": "Bits", "width": 32}
    assert "Use Bits(32)" in str(old["advice"])


@pytest.mark.slow
def test_sb3_s_saved_replay_buffer_gives_its_next_batch_and_goes_on_learning():
    model = released.sb3_model(learning_starts=0)
    model.load_replay_buffer(released.FOLDER / "sb3.pkl", truncate_last_traj=False)
    expected = pickle.loads((released.FOLDER / "sb3_batch.pkl").read_bytes())
    assert_same_bits(released.sb3_batch(model), expected)
    added = model.replay_buffer.buffer.stats().added_steps
    model.learn(20)
    assert model.replay_buffer.buffer.stats().added_steps >= added + 20
