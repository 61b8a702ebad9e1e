"""`stitcher copy` and `stitcher import`."""

import dataclasses
import inspect
import json
import resource
import shutil
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from helpers import FUTURE, assert_same_bits, contents, counting, filled, python
from stitcher import packing
from stitcher.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Gives a command's JSON or, if it is to fail, its one line."""
    monkeypatch.chdir(tmp_path)

    def run(*args, fails=False):
        before = contents(tmp_path)
        code = main([*map(str, args), "--json", *["-q"] * (args[0] != "info")])
        out, err = capsys.readouterr()
        assert code == fails, err
        if not fails:
            return json.loads(out)
        assert (out, err.count("\n"), contents(tmp_path)) == ("", 1, before)
        return err

    return run


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """Episodes of 5 steps, some evicted in part or whole, and two with no final observation."""
    path = tmp_path_factory.mktemp("template")
    with filled(counting(0, 173), capacity=256, relabel=FUTURE, path=path) as buffer:
        buffer.truncate()
    return path


@pytest.fixture
def store(template, tmp_path):
    return shutil.copytree(template, tmp_path / "my store")


def values(episodes):
    fields = ("obs", "action", "reward", "goal", "extras", "final_obs", "terminated")
    return [jax.tree.map(np.asarray, [getattr(e, name) for name in fields]) for e in episodes]


def assert_holds(path, episodes, **options):
    assert_same_bits(values(stitcher.open(path, **options)), values(episodes))


def loaded(result, **options):
    """A buffer with the arguments that the command printed."""
    arguments = eval(f"dict({result['arguments']})", dict(vars(packing)))
    return stitcher.EpisodeBuffer(**arguments, **options)


def test_a_copy_can_be_opened_sampled_and_resumed(run, store):
    before, episodes = contents(store), stitcher.open(store)
    assert episodes[0].evicted
    assert episodes[-1].final_obs is None
    result = run("copy", store, "a/new")
    assert (result["episodes"], result["steps"]) == (len(episodes), sum(map(len, episodes)))
    assert "Stored goals are not copied" in result["notes"][0]
    assert_holds("a/new", episodes)
    assert contents(store) == before
    assert run("info", "a/new")["stored_bytes"] == result["stored_bytes"]
    batch = jax.device_get(stitcher.Sampler("a/new", relabel=FUTURE).sample(64))
    assert np.array_equal(batch.obs[:, 0] // 1000, batch.action)
    assert batch.relabeled.all()
    with loaded(result, path="a/new", resume=True) as buffer:
        assert len(buffer.episodes) == len(episodes)
        buffer.add_episode(episodes[5])


def test_the_filters_are_those_of_episodes(run, store):
    options = [
        "--lane",
        "1",
        "--min-length",
        "5",
        "--min-return",
        "1",
        "--sort",
        "start",
        "--reverse",
        "-n",
        "3",
    ]
    ids = [x["id"] for x in run("episodes", store, *options)]
    assert len(ids) == 3
    run("copy", store, "new", *options)
    assert_holds("new", map(stitcher.open(store).by_id, ids))
    assert "None of the" in run("copy", store, "a/b/none", "--lane", 7, fails=True)
    assert "no episode with the id 0" in run("copy", store, "none", "--ids", 0, fails=True)


def wide():
    rng, segment = np.random.default_rng(0), counting(0, 20)
    obs = {
        "bits": (rng.random((20, 2, 128)) < 0.1).astype(np.float32),
        "level": rng.random((20, 2, 3), np.float32),
    }
    extras = {"big": rng.integers(2**62, size=(20, 2)), "half": segment.reward.astype(jnp.bfloat16)}
    changes = {"obs": obs, "final_obs": None, "extras": extras, "reward": rng.random((20, 2, 2))}
    return dataclasses.replace(segment, state=np.zeros((2, 3), np.float32), **changes)


@pytest.mark.parametrize(
    ("options", "kinds", "chunk_steps"),
    [
        ([], ["Bits", "Uint8"], 128),
        (["--pack", "none", "--chunk-steps", 256], [None, None], 256),
        (["--pack", "auto", "--chunk-steps", 2], ["Patched", None], 2),
    ],
)
def test_every_value_survives_a_new_packing(run, tmp_path, options, kinds, chunk_steps):
    pack = {"bits": packing.Bits(), "level": packing.Uint8()}
    own = {"pack": pack, "chunk_steps": 128, "autoreset": "next_step"}
    filled(wide(), path="old", **own).close()
    result = run("copy", "old", "new", *options)
    old = stitcher.open("old")
    assert_holds("new", [*old, *old.running])
    assert result["notes"] == ["Recurrent states are not copied."]
    assert [
        x["packing"] for x in run("info", "new")["arrays"] if "steps/obs" in x["array"]
    ] == kinds
    assert stitcher.open("new").to_zarr()["steps/obs.bits"].chunks[0] == chunk_steps
    with loaded(result, load="new") as buffer:
        assert buffer.stats().episodes == result["episodes"] > 4


def doubled(obs):
    return 2 * obs["x"]


def test_a_derived_leaf_stays_derived_or_is_left_out(run):
    segment = counting(0, 10)
    segment = dataclasses.replace(segment, obs={"x": segment.obs}, final_obs={"x": segment.obs})
    derive = {"twice": doubled}
    filled(segment, path="old", derive=derive).close()
    assert "--derive twice=" in run("copy", "old", "new", fails=True)
    run("copy", "old", "new", "--derive", f"twice={__name__}:doubled")
    assert_holds("new", stitcher.open("old", derive=derive), derive=derive)
    assert run("info", "new")["derived_bytes"]
    run("copy", "old", "less", "--derive", "twice=None")
    assert_holds("less", stitcher.open("old", derive={"twice": None}))


@pytest.mark.parametrize("array", ["steps/obs", "steps/reward", "final/obs", "episodes"])
def test_exactly_the_damaged_episodes_are_skipped(run, store, template, array):
    files = sorted((store / array).glob("c.*"))
    files[-1].write_bytes(files[-1].read_bytes()[:-1])
    damaged = stitcher.verify(store, progress=False).damaged_episodes
    sound = [e for e in stitcher.open(template) if e.id not in damaged]
    assert damaged
    assert sound
    assert run("copy", store, "new")["damaged_episodes"] == damaged
    assert_holds("new", sound)
    result = run("copy", store, "two", "--ids", damaged[0], sound[-1].id, "--min-length", 1)
    assert (result["episodes"], result["damaged_episodes"]) == (1, damaged[:1])
    assert "1 were damaged" in run("copy", store, "none", "--ids", damaged[0], fails=True)


def test_damaged_goals_cost_no_episode(run, store, template):
    next(store.glob("remaps/c.*")).unlink()
    assert run("copy", store, "new")["damaged_episodes"] == []
    assert_holds("new", stitcher.open(template))


def test_a_folder_of_stores_becomes_one(run, tmp_path):
    for name, lanes in ("a2", 1), ("a10", 3):
        filled(counting(0, 40, lanes=lanes), path=f"root/{name}", capacity=128).close()
    episodes = values(stitcher.open("root"))
    (tmp_path / "root/a10/steps/reward/c.2.0").unlink()
    damaged = stitcher.verify("root", progress=False).damaged_episodes
    assert (
        run("copy", "root", "new")["damaged_episodes"]
        == damaged
        == [f"a10/{i}" for i in range(18, 24)]
    )
    assert_same_bits(values(stitcher.open("new")), episodes[:-6])
    filled(counting(0, 5), path="root/b", pack="auto").close()
    assert "different packings" in run("copy", "root", "other", fails=True)
    filled(counting(0, 5, width=3), path="root/c").close()
    assert "obs" in run("copy", "root", "other", "--pack", "none", fails=True)


def after_each_episode(monkeypatch, action):
    add = stitcher.EpisodeBuffer.add_episode
    monkeypatch.setattr(
        stitcher.EpisodeBuffer, "add_episode", lambda *a, **k: (add(*a, **k), action())
    )


def test_a_running_writer_may_evict_what_was_chosen(run, monkeypatch):
    with filled(counting(0, 60), path="live", capacity=128) as writer:
        writer.flush()
        before, more = values(writer.episodes), [counting(60, 100)]
        after_each_episode(monkeypatch, lambda: more and (writer.add(more.pop()), writer.flush()))
        result = run("copy", "live", "new")
    assert result["damaged_episodes"] == []
    gone = result["evicted_episodes"]
    assert 0 < gone < len(before) - 1
    assert_same_bits(values(stitcher.open("new")), before[:1] + before[1 + gone :])


def test_only_a_new_or_empty_folder_outside_the_source_is_a_target(run, store, tmp_path):
    (tmp_path / "link").symlink_to(store)
    (tmp_path / "file").touch()
    for name in ("full/x", "empty"):
        (tmp_path / name).mkdir(parents=True)
    for target in (store, store / "new", "link/new"):
        assert "inside it" in run("copy", store, target, fails=True)
    for target in ("full", "file"):
        assert "already exists" in run("copy", store, target, fails=True)
    assert "is a URL" in run("copy", store, "s3://bucket/new", fails=True)
    assert "power of two" in run("copy", store, "empty", "--chunk-steps", 3, fails=True)
    run("copy", store, "empty", "-n", 1)
    assert_holds("empty", stitcher.open(store)[:1])


def test_ctrl_c_leaves_nothing(store, tmp_path, monkeypatch, capsys, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job may ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    before = contents(tmp_path)
    after_each_episode(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    assert main(["copy", str(store), str(tmp_path / "a/new")]) == 130
    assert contents(tmp_path) == before
    assert "Copying" in capsys.readouterr().err


@pytest.mark.slow
def test_a_write_that_fails_leaves_nothing(tmp_path):
    noise = np.random.default_rng(0).integers(2**31, size=(100, 2, 400), dtype=np.int32)
    segment = dataclasses.replace(counting(0, 100), obs=noise, final_obs=noise)
    filled(segment, path=tmp_path / "old").close()
    before = contents(tmp_path)
    code = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (50_000, 50_000)); "
    code += "from stitcher.cli import main; raise SystemExit(main())"
    command = [sys.executable, "-Bc", code, "copy", "old", "new", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "File too large" in done.stderr
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_kill_leaves_nothing_that_opens(store, tmp_path):
    code = """
import os, stitcher, stitcher.cli
add = stitcher.EpisodeBuffer.add_episode
def add_and_die(self, *args, **options):
    add(self, *args, **options), self.flush(), os.kill(os.getpid(), 9)
stitcher.EpisodeBuffer.add_episode = add_and_die
stitcher.cli.main()
"""
    with python(code, "copy", store, tmp_path / "runs/new", "-q") as process:
        assert process.wait() == -9
    for path in ("runs/new", "runs"):
        with pytest.raises(FileNotFoundError):
            stitcher.open(tmp_path / path)


def flat(path, steps=30, length=7, **more):
    time = np.arange(steps)
    obs = (time[:, None] % np.arange(1, 33) == 0).astype(np.float64)
    arrays = {"observations": obs, "actions": time, "rewards": time / 3}
    arrays |= {"terminals": time % length == length - 1, "timeouts": time < 0}
    np.savez(path, **arrays | more)


def test_import_stores_what_read_gives(run):
    flat("data.npz", cost=np.arange(30, dtype=np.int16))
    for name, options, pack in (("new", [], "Patched"), ("plain", ["--pack", "none"], None)):
        result = run("import", "data.npz", name, "--format", "d4rl", "--extras", "cost", *options)
        assert (result["episodes"], result["steps"]) == (5, 30)
        assert run("info", name)["arrays"][0]["packing"] == pack
        with loaded(result, load=name) as buffer:
            expected = stitcher.datasets.read("data.npz", "d4rl", extras="cost")
            for episode, segment in zip(buffer.episodes, expected, strict=True):
                rows = jax.tree.map(np.asarray, episode[:])
                assert_same_bits(rows, dataclasses.replace(segment, final_obs=None))


def test_import_asks_why_episodes_end_if_their_last_rewards_matter(run):
    time = np.arange(200, dtype=np.int32)
    rewards, starts = 1.0 * (time % 20 == 19), time % 20 == 0
    np.savez("data.npz", obs=time, actions=time, rewards=rewards, episode_starts=starts)
    assert "--ending terminated" in run("import", "data.npz", "new", fails=True)
    assert run("import", "data.npz", "new", "--ending", "terminated")["episodes"] == 10
    batch = jax.device_get(stitcher.Sampler("new", seed=0).sample(1024))
    assert batch.reward.any()
    assert np.array_equal(batch.terminated, batch.reward == 1)


def test_import_takes_episodes_that_go_on_from_each_other(run):
    """OGBench's agent goes on after a success, which a buffer must not take for a missed reset."""
    time = np.arange(400, dtype=np.float32)
    arrays = {"observations": time, "actions": time, "rewards": time, "masks": time % 5 < 4}
    np.savez("data.npz", **arrays, terminals=time == 399)
    assert run("import", "data.npz", "new", "--format", "ogbench")["episodes"] == 80
    assert [x.final_obs for x in stitcher.open("new")] == [None] * 79 + [399]


def test_import_has_a_flag_for_each_option_of_read(capsys):
    with pytest.raises(SystemExit):
        main(["import", "--help"])
    flags = capsys.readouterr().out.replace("-", "_").split()
    names = list(inspect.signature(stitcher.datasets.read).parameters)[1:]
    assert [name for name in names if f"__{name}" not in flags] == []


def test_an_import_larger_than_was_expected_evicts_nothing(run):
    time = np.arange(400_000, dtype=np.int32)
    flat(
        "data.npz",
        observations=time,
        actions=time,
        rewards=time,
        terminals=time % 10**5 == 99_999,
        timeouts=time < 0,
    )
    run("import", "data.npz", "new", "--format", "d4rl")
    assert np.array_equal(np.concatenate([e.obs[:] for e in stitcher.open("new")]), time)


def test_a_source_with_no_episode_makes_no_store(run, tmp_path):
    flat("empty.npz", steps=0)
    (tmp_path / "text").write_text("no data")
    for source in ("empty.npz", "text", "missing.npz"):
        assert source in run("import", source, "new", "--format", "d4rl", fails=True)
    filled(path="unused").close()
    assert "None of the 0" in run("copy", "unused", "new", fails=True)
