"""`to="numpy"` and `to="torch"`, and tensors on their way in."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import stitcher
from helpers import assert_same_bits, filled, run_python
from stitcher._src.write import arrival
from walks import FORMS, KINDS, WAYS, buffer_of, code_of, reached, reader_of, reward, walks

GOALS = {
    "relabel": stitcher.Hindsight(reward, achieved="xy", done_fn=reached),
    "goals": {"actor": stitcher.Hindsight(fraction=1)},
}
CELLS = [(kind, "sample", "plain") for kind in KINDS]
CELLS += [(kind, "sample", form) for kind in ("buffer", "mixture") for form in list(FORMS)[1:]]
CELLS += [("buffer", "batches", "plain"), ("mixture", "batches", "plain")]
CELLS += [("buffer", "passes", "plain")]


def wide_segment():
    """No value of its first two leaves fits in 32 bits."""
    xy = walks().obs["xy"]
    obs = {
        "id": xy.astype(np.int64) + 2**40,
        "angle": xy + 2.0**-30,
        "half": xy.astype(ml_dtypes.bfloat16),
        "bit": xy % 2 == 0,
    }
    return stitcher.Segment(obs, xy.astype(np.uint8), obs["angle"], walks().terminated)


def check_wide(batch):
    time, lane, _ = np.asarray(batch.index).T
    segment = jax.tree.map(lambda x: x[time, lane], wide_segment())
    for name in ("obs", "action", "reward"):
        assert_same_bits(getattr(batch, name), getattr(segment, name))


@pytest.mark.parametrize(("kind", "way", "form"), CELLS)
def test_numpy_gives_what_the_device_would(kind, way, form, tmp_path):
    def draw(to):
        with reader_of(kind, tmp_path, own_goals=True, **GOALS) as reader:
            return WAYS[way](reader, 48, gamma=0.5, to=to, **FORMS[form])

    batch = draw("numpy")
    assert_same_bits(batch, draw("jax"))
    arrays = jax.tree.leaves(batch)
    assert all(type(x) is np.ndarray and x.flags.c_contiguous and x.flags.writeable for x in arrays)
    assert not any(np.shares_memory(x, y) for i, x in enumerate(arrays) for y in arrays[:i])


def test_a_pass_ends_with_a_smaller_numpy_batch():
    with buffer_of() as buffer:
        batches = list(buffer.passes(50, newest=1000, to="numpy"))
    assert [(type(x.action), len(x.action)) for x in batches][1:] == [
        (np.ndarray, 50),
        (np.ndarray, 20),
    ]


def test_a_mixture_balances_its_weights_on_the_host_too():
    def draw(to):
        with buffer_of(prioritize=1) as first, buffer_of() as second:
            index = first.sample(64).index
            first.update_priorities(index, np.asarray(index)[:, 0] + 1.0)
            return stitcher.Mixture([(first, 0.3), (second, 0.7)], seed=0).sample((2, 16), to=to)

    batch = draw("numpy")
    assert batch.weight.dtype == np.float32
    np.testing.assert_allclose(batch.weight, draw("jax").weight, rtol=1e-5)


@pytest.mark.parametrize("pack", [None, "auto"])
def test_the_stored_dtypes_come_exactly(pack):
    with filled(wide_segment(), pack=pack) as buffer:
        check_wide(buffer.sample(64, to="numpy"))
        check_wide(buffer.read(buffer.sample(64, to="numpy").index, to="numpy"))
        assert buffer.sample(8, n_step=2, gamma=0.9, to="numpy").reward.dtype == np.float64


@pytest.mark.parametrize(
    "function", [lambda a, g, _: (a == g) - 1.0, lambda a, g, _: jnp.where(a == g, 0.0, -1.0)]
)
def test_new_rewards_have_the_stored_dtype(function):
    with buffer_of(relabel=stitcher.Hindsight(function, achieved="xy")) as buffer:
        batch = buffer.sample(64, to="numpy")
    assert (type(batch.reward), batch.reward.dtype) == (np.ndarray, np.float32)
    assert np.array_equal(batch.reward == 0, batch.next_obs["xy"] == batch.goal)


def test_derived_leaves_and_keys_come_as_arrays():
    keys = jax.random.split(jax.random.key(0), walks().action.shape)
    with buffer_of(walks().replace(extras=keys), derive={"twice": lambda x: 2 * x["xy"]}) as buffer:
        batch = buffer.sample(16, to="numpy")
    assert_same_bits(batch.obs["twice"], 2 * code_of(batch.index))
    assert_same_bits(batch.extras, jax.random.key_data(keys[*batch.index.T[:2]]))
    assert {type(x) for x in jax.tree.leaves(batch)} == {np.ndarray}


def test_a_derived_leaf_is_not_made_from_a_wrapped_integer():
    ids = np.arange(120, dtype=np.int64).reshape(40, 3)
    ids[17, 1] = 2**40 + 1
    segment = walks().replace(obs={"id": ids}, final_obs=None)
    with filled(segment, derive={"next": lambda obs: obs["id"] + 1}) as buffer:
        assert buffer.read([15, 1, 1], to="numpy").obs["next"] == 47
        with pytest.raises(ValueError, match="holds 1099511627777, which does not fit"):
            buffer.read([17, 1, 3], only=["obs"], to="numpy")
        assert buffer.read([17, 1, 3], only=["obs.id"], to="numpy").obs["id"] == 2**40 + 1


NO_BACKEND = """
import os
os.environ["JAX_PLATFORMS"] = "none_at_all"  # So any work for JAX would raise.
import stitcher, walks, helpers, sys

goals = {"actor": stitcher.Hindsight(achieved="xy", fraction=1)}
relabel = stitcher.Hindsight(walks.reward, achieved="xy", done_fn=walks.reached)
with helpers.filled(walks.walks(), relabel=relabel, goals=goals, prioritize=0.6) as buffer:
    sampler = stitcher.Sampler(buffer, relabel=relabel, goals=goals)
    for reader in (buffer, stitcher.Mixture([(buffer, 0.5), (sampler, 0.5)])):
        batch = next(reader.batches(8, n_step=2, gamma=0.9, stack=2, to=sys.argv[1]))
        reader.update_priorities(batch.index, abs(batch.reward))
        print(tuple(reader.read(batch.index, range(4), to=sys.argv[1]).action.shape))
"""


@pytest.mark.parametrize("to", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_jax_opens_no_device(to):
    assert run_python(NO_BACKEND, to).splitlines() == ["(8, 4)"] * 2


def test_jax_s_work_on_host_arrays_is_kept_to_the_cpu(monkeypatch):
    devices = {}

    def noting(name, function):
        def noted(*arguments):
            devices[name] = jax.default_device.value
            return function(*arguments)

        return noted

    monkeypatch.setattr(arrival, "pack_on_device", noting("pack", arrival.pack_on_device))
    with buffer_of(relabel=stitcher.Hindsight(noting("reward", reward), achieved="xy")) as buffer:
        next(buffer.batches(8, to="numpy"))
    assert devices == {"pack": "cpu", "reward": "cpu"}


def test_what_needs_jax_arrays_is_refused():
    sharding = jax.device_put(0).sharding
    with buffer_of() as buffer:
        for call, message in [
            (lambda: buffer.sample(8, to="cuda"), "unless it is a torch.device, must be one of"),
            (lambda: buffer.sample(8, to="numpy", sharding=sharding), "leave it out"),
            (lambda: buffer.sample(8, to="torch", unpack=False), "PyTorch cannot unpack"),
            (lambda: buffer.pool(8, to="numpy"), "Its batches are JAX arrays"),
            (lambda: jax.jit(lambda: buffer.in_jit.sample(8, to="numpy"))(), "no `to`"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                call()


@pytest.mark.parametrize(
    "text",
    [
        np.full((2, 1), "pick up the cup"),
        np.full((2, 1), b"pick up the cup"),
        np.full((2, 1), "pick up the cup", object),
        np.full((2, 1), "pick up the cup", np.dtypes.StringDType()),
        [["pick up"], ["the cup"]],
        "pick up the cup",
    ],
)
def test_strings_are_refused_with_a_way_out(text):
    flags = np.zeros((2, 1), bool)
    segment = stitcher.Segment({"task": text}, flags, flags, flags)
    with filled() as buffer:
        for add in (buffer.add, buffer.add_episode):
            with pytest.raises(ValueError, match=r"obs\['task'\].* holds strings.*np.char.encode"):
                add(segment)


def test_the_way_out_for_strings_works():
    x, flags = np.array([["öffne die Tür"], ["pick up the cup"]]), np.ones((2, 1), bool)
    task = np.char.encode(x).astype("S256")[..., None].view(np.uint8)
    with filled(stitcher.Segment(task, flags, flags, flags)) as buffer:
        batch = buffer.sample(8, to="numpy")
    assert np.array_equal(np.char.decode(batch.obs.view("S256")), x[batch.index[:, 0]])


@pytest.mark.slow
class TestTorch:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    def as_tensors(self, torch, tree):
        def to_tensor(x):
            if x.dtype == ml_dtypes.bfloat16:
                return torch.from_numpy(x.astype(np.float32)).bfloat16()
            return torch.from_numpy(np.array(x)).requires_grad_(x.dtype.kind == "f")

        return jax.tree.map(to_tensor, tree)

    def test_tensors_go_in_and_come_out_exactly(self, torch):
        segment = self.as_tensors(torch, wide_segment())
        with filled(segment, prioritize=1) as buffer:
            segment.obs["id"].zero_()  # It was copied.
            check_wide(buffer.sample(64, to="numpy"))
            batch = next(buffer.batches(64, to="torch"))
            buffer.update_priorities(batch.index, batch.reward.requires_grad_())
            again = buffer.read(batch.index, torch.tensor(0), to="torch")
            assert buffer.episode_of(torch.tensor([1, 0, 1]))[1] == 1
        time, lane, _ = batch.index.T
        expected = jax.tree.map(lambda x: x[time, lane], self.as_tensors(torch, wide_segment().obs))
        for obs in (batch.obs, again.obs):
            torch.testing.assert_close(obs, expected, rtol=0, atol=0)

    def test_the_other_calls_take_tensors(self, torch):
        segment = self.as_tensors(torch, walks())
        with buffer_of(segment) as buffer, buffer_of() as other, filled() as whole:
            assert_same_bits(buffer.sample(8), other.sample(8))
            assert_same_bits(buffer.pack(segment), other.pack(walks()))
            assert buffer.pool(8, like=segment).ready
            whole.add_episode(jax.tree.map(lambda x: x[:4, 0], segment.replace(final_obs=None)))
            assert len(whole) == 4
        rows = jax.tree.map(lambda x: x.swapaxes(0, 1), segment)
        batch = stitcher.relabel(jax.random.key(0), rows, GOALS["relabel"], autoreset="same_step")
        assert np.array_equal(batch.action, walks().action.T)

    def test_every_source_gives_tensors_on_the_device_that_is_named(self, torch, tmp_path):
        for kind in KINDS:
            with reader_of(kind, tmp_path, **GOALS) as reader:
                batch = reader.sample(8, window=3, to=torch.device("meta"))
            assert {x.device.type for x in jax.tree.leaves(batch)} == {"meta"}
        with buffer_of() as buffer:
            assert len(list(buffer.passes(50, newest=1000, to="torch"))[-1].action) == 20
