"""The code for people who come from other buffers, run on those buffers and checked."""

import jax
import numpy as np
import pytest

import manual

pytestmark = pytest.mark.usefixtures("lenient_jax")


def run(fence):
    return manual.run(manual.OVERVIEW, *manual.blocks("docs/migrating.md", fence))


@pytest.mark.slow
def test_flashbax_s_trajectories_get_later_states_of_their_own_episode():
    batch = jax.device_get(run("python")["batch"])
    assert batch.weight.shape == (32, 8)
    rows = np.argwhere(batch.weight)
    assert len(rows) >= 32 * 7
    after = batch.next_obs["position"]
    for b, t in rows:
        assert np.array_equal(after[b, t], batch.obs["position"][b, t] + batch.action[b, t])
        ends = np.flatnonzero(np.abs(after[b, t:]).max(axis=-1) == 5)
        stop = t + ends[0] + 1 if len(ends) else 7
        assert batch.goal[b, t].tolist() in after[b, t:stop].tolist()
        assert batch.reward[b, t] == np.array_equal(after[b, t], batch.goal[b, t])


def check_pendulum(obs, action, next_obs):
    """Each row obeys the pendulum's law, which a reset or a mixed-up axis would not."""
    speed = np.clip(obs[..., 2] + (15 * obs[..., 1] + 3 * action[..., 0]) * 0.05, -8, 8)
    np.testing.assert_allclose(next_obs[..., 2], speed, atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Creating .* WeightUpdaterBase:DeprecationWarning")
def test_torchrl_s_rollouts_and_slices_keep_their_transitions():
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchrl")
    torch.set_num_threads(1)
    names = run("py")
    assert [(e.length, e.truncated) for e in names["buffer"].episodes] == [(25, True)] * 4
    tensors = names["tensors"]
    assert isinstance(tensors.obs, torch.Tensor)
    assert tensors.truncated.any()
    check_pendulum(tensors.obs.numpy(), tensors.action.numpy(), tensors.next_obs.numpy())

    batch = jax.device_get(names["batch"])
    drawn = batch.weight > 0
    assert drawn[:, :3].all()
    check_pendulum(batch.obs[drawn], batch.action[drawn], batch.next_obs[drawn])
    for b, t in np.argwhere(drawn):
        assert batch.goal[b, t].tolist() in batch.next_obs[b, t:].tolist()
