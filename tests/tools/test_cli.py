"""The `stitcher` command."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import zarr
from PIL import Image

import stitcher
from helpers import FUTURE, counting, filled, run_python, with_masks
from stitcher.cli import main


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Episodes of 5 steps in 2 lanes, some evicted, and then two truncated ones of 3."""
    path = tmp_path_factory.mktemp("cli") / "my store"
    with filled(counting(0, 203), capacity=256, relabel=FUTURE, path=path) as buffer:
        buffer.truncate()
        buffer.add(counting(0, 2))
    return path, buffer.stats()


@pytest.fixture
def store(written):
    return written[0]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args, code=0):
        try:
            result = main(list(map(str, args)))
        except SystemExit as stop:
            result = stop.code
        output = capsys.readouterr()
        assert result == code, output.err
        return output

    return run


def test_info_agrees_with_the_buffer_and_the_disk(run, written):
    store, stats = written
    info = json.loads(run("info", store, "--json").out)
    for name in ("steps", "added_steps", "episodes", "pending_steps", "raw_bytes"):
        assert info[name] == getattr(stats, name) > 0
    assert info["stored_bytes"] == sum(file.stat().st_size for file in store.rglob("c.*"))
    assert {a["array"] for a in info["arrays"]} == {
        file.parent.relative_to(store).as_posix() for file in store.rglob("c.*")
    }
    text = run("info", store).out
    assert f"{stats.steps} in 2 lanes, and {410 - stats.steps} evicted" in text
    assert "4 steps in 2 running episodes" in text


def test_an_empty_store(run, tmp_path):
    filled(path=tmp_path / "empty").close()
    assert "0 finished" in run("info", "empty").out
    assert json.loads(run("episodes", "empty", "--json").out) == []
    assert run("verify", "empty").out == "ok\n"


@pytest.mark.parametrize("odd_leaves", [False, True])
def test_info_imports_no_jax(store, odd_leaves, tmp_path):
    if odd_leaves:
        keys = jax.random.split(jax.random.key(0), (5, 2))
        extras = {"key": keys, "half": np.ones((5, 2, 3), jax.numpy.bfloat16)}
        segment, store = dataclasses.replace(counting(0, 5), extras=extras), tmp_path / "odd"
        filled(segment, path=store, pack=stitcher.packing.Raw()).close()
    code = "import sys, stitcher.cli; stitcher.cli.main(['info', sys.argv[1]]); print(*sys.modules)"
    output = run_python(code, store)
    assert "finished" in output
    assert not {"jax", "ml_dtypes", "zarr", "matplotlib", "pandas"} & set(output.split())


def test_episodes_are_filtered_and_sorted(run, store):
    def ids(*options):
        return [row["id"] for row in json.loads(run("episodes", store, "--json", *options).out)]

    episodes = stitcher.open(store)
    assert ids() == [e.id for e in episodes]
    assert ids("--lane=0") == [e.id for e in episodes if e.lane == 0]
    assert ids("--min-return=5") == [e.id for e in episodes if e.lane == 1 and e.length == 5]
    assert ids("--min-length=5") == [e.id for e in episodes if e.length == 5]
    assert ids("--ending=truncated") == [80, 81]
    assert ids("--ids", 79, 80, 81, "--sort=return", "--reverse", "-n2") == [79, 81]
    assert [line.split() for line in run("episodes", store, "--ids=81").out.splitlines()] == [
        ["id", "lane", "start", "length", "evicted", "return", "ending"],
        ["81", "1", "200", "3", "0", "3", "truncated"],
    ]


def test_json_stays_valid_and_text_stays_text(run, tmp_path):
    segment = counting(0, 5)
    segment.reward[0, 0] = np.nan
    filled(segment, path=tmp_path / "a\x1b[2J\nb").close()
    rows = json.loads(run("episodes", "a\x1b[2J\nb", "--json").out)
    assert [row["return"] for row in rows] == [None, 5]
    assert "a\\x1b[2J\\nb" in run("info", "a\x1b[2J\nb").out


def test_show_writes_a_filmstrip_or_an_animation(run, store, tmp_path):
    assert run("show", store, 79, "--frames=2").out == "episode-79.png\n"
    run("show", store, 79, "-o", "a.gif", "--fps=4")
    with Image.open("episode-79.png") as png, Image.open("a.gif") as gif:
        assert (png.format, gif.n_frames, gif.info["duration"]) == ("PNG", 6, 250)
    before = (tmp_path / "a.gif").read_bytes()
    assert "--force" in run("show", store, 80, "-o", "a.gif", code=1).err
    assert (tmp_path / "a.gif").read_bytes() == before
    run("show", store, 80, "-o", "a.gif", "--force")
    assert (tmp_path / "a.gif").read_bytes() != before


def test_verify_names_the_damage(run, store, tmp_path):
    output = run("verify", store)
    assert (output.out, "Verifying" in output.err) == ("ok\n", True)
    shutil.copytree(store, "copy")
    lost = tmp_path / "copy/steps/obs/c.10.0.0"
    lost.unlink()
    output = run("verify", "copy", "--json", "-q", code=1)
    report = json.loads(output.out)
    assert (report["ok"], list(report["damaged_files"])) == (False, [str(lost)])
    assert report["damaged_episodes"] == list(range(64, 72))
    assert output.err.count("\n") == 1
    assert "damaged episodes: 64 65" in run("verify", "copy", code=1).out


def test_export_to_zarr(run, store):
    output = run("export", store, "--zarr=out", "--ending=truncated", "--json").out
    assert json.loads(output) == {"target": "out", "episodes": 2, "steps": 6}
    assert zarr.open_group("out", mode="r")["action"][:].tolist() == [200, 201, 202] * 2


@pytest.mark.parametrize(
    ("options", "count"),
    [("", 2), ("--lane=1", 1), ("--min-length=3", 0), ("--finished", 0), ("--min-return=0", 0)],
)
def test_copies_and_exports_keep_running_episodes_unless_told(run, store, options, count):
    listed = json.loads(run("episodes", store, "--json", *options.split()).out)
    steps = sum(row["length"] for row in listed) + 2 * count
    for command in (["copy", store, "new"], ["export", store, "--zarr=out"]):
        result = json.loads(run(*command, "--json", *options.split()).out)
        assert (result["episodes"], result["steps"]) == (len(listed) + count, steps)
    assert len(zarr.open_group("out", mode="r")["action"][:]) == steps
    running = stitcher.open("new")[len(listed) :]
    assert [(e.action[:].tolist(), e.truncated, e.final_obs) for e in running] == [
        ([0, 1], True, None)
    ] * count


def test_a_folder_of_stores_is_copied_with_every_step(run):
    for name, steps in ("a", 7), ("b", 3):
        filled(counting(0, steps), path=f"root/{name}").close()
    assert json.loads(run("copy", "root", "new", "--json", "--sort=length").out)["steps"] == 20
    assert list(map(len, stitcher.open("new"))) == [2, 2, 3, 3, 5, 5]


def test_a_partly_evicted_episode_has_no_return_nor_has_its_copy(run, store):
    def table(path, *options):
        rows = json.loads(run("episodes", path, "--json", *options).out)
        return [(row["length"], row["evicted"], row["return"]) for row in rows]

    run("copy", store, "new", "--finished")
    run("copy", "new", "newer")
    cut = [row for row in table(store) if row[1]]
    assert [row[2] for row in cut] == [None, None]
    for path in (store, "newer"):
        assert table(path) == table(store)
        assert table(path, "--sort=return")[-2:] == cut
        assert table(path, "--sort=return", "--reverse")[-2:] == cut
        assert table(path, "--min-return=0") == table(store)[2:]


def test_minari_is_counted_as_it_is_written(run):
    import minari

    filled(counting(0, 8), path="old").close()
    result = json.loads(run("export", "old", "--minari=a-v0", "--root=sets", "--json").out)
    dataset = minari.MinariDataset(os.path.realpath("sets/a-v0/data"))
    assert (result["episodes"], result["steps"]) == (dataset.total_episodes, dataset.total_steps)
    assert dataset.total_steps == 14


@pytest.mark.slow
def test_export_to_minari(run, store, tmp_path, monkeypatch):
    import minari

    run("export", store, "--minari=walk/test-v0", "--root=sets", "--ids", 78, 79)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    assert [e.rewards.sum() for e in minari.load_dataset("walk/test-v0")] == [0, 5]


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("info", 2, "required: path"),
        ("info missing", 1, "is not an episode store"),
        ("info torn", 1, "is damaged"),
        ("episodes missing", 1, "is not an episode store"),
        ("episodes STORE -n 0", 2, "above 0"),
        ("episodes STORE --ids 3", 1, "The ids are"),
        ("verify torn", 1, "is damaged"),
        ("show STORE 999", 1, "no episode with the id 999"),
        ("show STORE 79 -o a.mp4", 1, "must end in .png"),
        ("show STORE 79 --key map", 1, "obs has no leaf 'map'"),
        ("show STORE 79 -o a.gif --fps 0", 1, "frames a second"),
        ("show STORE 79 -o no/a.gif", 1, "There is no folder no"),
        ("export STORE", 2, "--zarr --minari"),
        ("export STORE --zarr out --lane 7", 1, "None of the"),
        ("export STORE --zarr torn", 1, "torn"),
    ],
)
def test_errors_take_one_line(run, store, tmp_path, args, code, message):
    (tmp_path / "torn").mkdir()
    (tmp_path / "torn/zarr.json").write_bytes((store / "zarr.json").read_bytes()[:99])
    output = run(*(store if word == "STORE" else word for word in args.split()), code=code)
    assert message in output.err
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert [file.name for file in tmp_path.iterdir()] == ["torn"]


def test_a_closed_pipe_is_no_error_message(store):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "stitcher", "info", store]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
def test_reading_starts_no_back_end(tmp_path, monkeypatch):
    obs = {"map": np.zeros((4, 1, 1345), np.float32), "pixels": np.zeros((4, 1, 8, 8, 3), "f")}
    pack = {
        "map": stitcher.craftax.packing("Craftax-Classic-Symbolic-v1"),
        "pixels": stitcher.packing.Uint8(),
    }
    keys, ones = jax.random.split(jax.random.key(0), (4, 1)), np.ones((4, 1))
    segment = stitcher.Segment(obs, keys, ones, ones, final_obs=obs)
    filled(segment, pack=pack, path=tmp_path / "store").close()
    monkeypatch.setenv("JAX_PLATFORMS", "none")  # Starting any back end now raises.
    code = """
import jax, pytest, stitcher, stitcher.cli
episodes = stitcher.open("store")
episodes[0][0], episodes[0].final_obs, episodes[0]._repr_html_(), episodes._repr_html_()
for args in ("episodes store", "verify store", "show store 0", "export store --zarr out"):
    assert stitcher.cli.main([*args.split(), "-q"]) == 0
pytest.raises(RuntimeError, jax.devices)
"""
    assert "Wrote 4 episodes" in run_python(code, cwd=tmp_path)


def test_steps_and_running_episodes_are_listed(run, store):
    running = json.loads(run("episodes", store, "--running", "--json").out)
    assert [(x["lane"], x["length"], x["running"]) for x in running] == [(0, 2, True), (1, 2, True)]
    assert "2 so far  running" in run("episodes", store, "--running").out
    lines = run("episodes", store, "--ids", 79, "--steps", "action", "--csv").out.splitlines()
    assert lines[0] == "id,lane,step,terminated,truncated,action"
    assert lines[1:] == [f"79,1,{t},{t == 4},False,{195 + t}" for t in range(5)]
    assert "obs[39]" in run("episodes", store, "--running", "--lane", 1, "--steps").out
    assert "no lasting id" in run("episodes", store, "--running", "--ids", 1, code=1).err


def test_a_running_episode_is_shown_by_its_lane(run, store):
    assert "give `1 --running`" in run("show", store, 83, code=1).err
    assert "No episode runs in lane 2" in run("show", store, 2, "--running", code=1).err
    assert ".png" in run("show", store, 79, "--series", "-o", "a.gif", code=1).err
    assert run("show", store, 1, "--running", "--series", "reward").out == "lane-1.png\n"
    with Image.open("lane-1.png") as image:
        assert image.height > 500  # The frames alone take 365.


def test_runs_are_plotted_and_scored(run, tmp_path):
    for i in range(2):
        filled(with_masks([set(), {i}], goals=2), path=tmp_path / "lr=1" / str(i)).close()
    rows = json.loads(run("scores", "lr=1", "--achieved", "mask", "--json").out)
    assert [(x["store"], x["rate.0"]) for x in rows] == [("0", 100), ("1", 0)]
    assert "obs.mask" in run("scores", "lr=1", code=1).err
    run("plot", "lr=1", "mine=lr=1/0", "mine=lr=1/1", "-o", "a.svg")
    picture = (tmp_path / "a.svg").read_text()
    assert all(f"{label}: mean ± s.d. of 2 seeds" in picture for label in ("lr=1", "mine"))
