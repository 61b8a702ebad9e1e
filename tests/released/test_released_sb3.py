"""The replay buffers that SB3 saved with a release load whole."""

import pickle

import jax
import pytest

from helpers import ROOT, assert_same_bits, filled

FOLDER = ROOT / "tests/fixtures/pickles"
RELEASES = ["63d269e", "f6f5991"]


def read(name):
    return pickle.loads((FOLDER / f"{name}.pkl").read_bytes())


class WithoutSb3(pickle.Unpickler):
    """Puts a plain object in the place of each class that needs PyTorch."""

    class StandIn:
        def __init__(self, *arguments):
            pass

    def find_class(self, module, name):
        if module.startswith(("stitcher.sb3", "stable_baselines3", "torch")):
            return self.StandIn
        return super().find_class(module, name)


@pytest.mark.parametrize("release", RELEASES)
def test_the_packings_and_the_last_step_of_a_saved_buffer_work(release):
    """This needs no PyTorch, so it runs where the others do not."""
    with (FOLDER / f"sb3_{release}.pkl").open("rb") as file:
        saved = vars(WithoutSb3(file).load())
    step = jax.tree.map(lambda x: x[None], saved["_last"])
    (episode,) = filled(step, pack=saved["_options"]["pack"]).episodes.running
    assert_same_bits(episode[0].obs, jax.tree.map(lambda x: x[0, 0], step.obs))


@pytest.mark.slow
@pytest.mark.parametrize("release", [None, *RELEASES])
def test_a_saved_buffer_gives_its_next_batch_and_goes_on_learning(release):
    from fixtures.released_sb3 import sb3_batch, sb3_model

    name = f"sb3_{release}" if release else "sb3"
    model = sb3_model(release, learning_starts=0)
    model.load_replay_buffer(FOLDER / f"{name}.pkl", truncate_last_traj=False)
    assert_same_bits(sb3_batch(model), read(f"{name}_batch"))
    added = model.replay_buffer.buffer.stats().added_steps
    model.learn(20)
    assert model.replay_buffer.buffer.stats().added_steps >= added + 20


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_saved_buffer_has_all_its_episodes_and_can_end_its_running_one(release, tmp_path):
    from fixtures.released_sb3 import sb3_episodes, sb3_model

    model, (finished, running_steps) = sb3_model(release), read(f"sb3_{release}_episodes")
    model.load_replay_buffer(FOLDER / f"sb3_{release}.pkl", truncate_last_traj=False)
    assert_same_bits(sb3_episodes(model), (finished, running_steps))
    model.save_replay_buffer(tmp_path / "again.pkl")
    with pytest.warns(UserWarning, match="will be truncated"):
        model.load_replay_buffer(tmp_path / "again.pkl")
    last = model.replay_buffer.buffer.episodes[-1]
    assert (last.truncated, len(last)) == (True, running_steps + 1)  # And its last state.


@pytest.mark.slow
def test_a_saved_plain_buffer_has_all_its_rows():
    buffers = pytest.importorskip("stable_baselines3.common.buffers")
    from fixtures import saved_sb3_replay

    ours, theirs = read("sb3_replay"), saved_sb3_replay.filled(buffers.ReplayBuffer)
    for name in ("observations", "next_observations", "actions", "rewards", "dones"):
        assert_same_bits(getattr(ours, name)[:], getattr(theirs, name))
