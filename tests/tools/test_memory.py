"""`stitcher memory` and `stitcher.memory.measure`."""

import dataclasses
import json
import sys
import tempfile
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import stitcher
from helpers import counting, filled, reward_if_equal, run_python, with_masks
from stitcher import packing
from stitcher.cli import main
from stitcher.memory import Report, Row, measure

PEERS = {"flashbax": "flashbax", "cpprb": "cpprb", "SB3": "stable_baselines3", "TorchRL": "torchrl"}


def quick(source, *only, **options):
    return measure(source, only=only or None, resident=False, progress=False, **options)


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Steps of 256 random bits, and a goal of as many. So none can be stored in under 64 bytes."""
    path, bits = tmp_path_factory.mktemp("memory"), (noise(2, 1024, 2, 256) & 1).astype(np.float32)
    obs = {"bits": bits[0], "id": np.zeros((1024, 2), np.int32)}
    segment = dataclasses.replace(
        counting(0, 1024, length=64), obs=obs, final_obs=obs, goal=bits[1]
    )
    relabel = stitcher.Hindsight(lambda a, g, _: (a == g).all(-1), achieved="bits", k=8)
    options = {"pack": {"bits": packing.Bits()}, "chunk_steps": 256, "capacity": 4096}
    filled(segment, path=path, relabel=relabel, **options).close()
    return path


@pytest.fixture
def no_peers(monkeypatch):
    for module in PEERS.values():
        monkeypatch.setitem(sys.modules, module, None)


@pytest.mark.usefixtures("no_peers")
def test_the_command_measures_the_whole_store(store, tmp_path, capsys):
    assert main(["info", str(store), "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    command = ["memory", str(store), "--no-resident", "--json", "--plot", str(tmp_path / "a.png")]
    assert main(command) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    rows = {row["name"]: row for row in report["rows"]}
    assert report["steps"] == 2048
    assert rows["raw"]["stored"] == info["raw_bytes"] / 2048
    assert rows["own"]["stored"] == pytest.approx(info["stored_bytes"] / 2048, rel=0.02)
    assert "chunk_steps=256" in rows["own"]["settings"]
    assert all(64 < rows[x]["stored"] < rows["none"]["stored"] for x in ("own", "auto", "advised"))
    assert (rows["cpprb"]["stored"], rows["cpprb"]["missing"][:13]) == (None, "not installed")
    assert report["versions"]["numpy"] == np.__version__
    assert "8 stored goals" in report["notes"][0]
    assert "Measuring" in err
    with Image.open(tmp_path / "a.png") as image:
        assert image.width == 990
    assert main(command) == 1
    assert "--force" in capsys.readouterr().err


def test_goals_count_and_steps_bound_the_sample(store):
    stored = [quick(store, "own", goals=k).rows["own"].stored for k in (0, None, 32)]
    assert stored[0] + 4 < stored[1] < stored[2] - 12  # A goal takes five bits or so.
    assert quick(stitcher.open(store), "none", steps=100).steps == 100


def test_a_goal_set_s_goals_are_counted_without_its_code():
    states = [set(np.flatnonzero(row < 40)) for row in noise(65, 4)]
    with filled(with_masks(*[states] * 8), relabel=stitcher.GoalSet("mask", k=16)) as buffer:
        some, none = (quick(buffer, "own", goals=k).rows["own"].stored for k in (None, 0))
    assert some > none + 4


def test_any_leaves_count_but_derived_ones():
    segment, keys = counting(0, 100), jax.random.split(jax.random.key(0), (100, 2))
    obs, reward = {"x": segment.obs}, {"a": segment.reward, "b": noise(100, 2, 3).astype("f4")}
    segment = dataclasses.replace(segment, obs=obs, final_obs=obs, reward=reward, extras=keys)
    with filled(segment, derive={"twice": lambda obs: 2 * obs["x"]}) as buffer:
        report, stats = quick(buffer, "own"), buffer.stats()
    assert report.rows["raw"].stored == (stats.raw_bytes - stats.derived_bytes) / 200
    assert report.rows["own"].stored > 8 + 3
    assert "obs['twice']" in report.notes[0]


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_final_observations_count_only_where_they_are_known(autoreset):
    with filled(
        dataclasses.replace(counting(0, 100), final_obs=None), autoreset=autoreset
    ) as buffer:
        report, episodes = quick(buffer, "own"), buffer.episodes
    assert report.steps == sum(map(len, episodes))
    finals = len(episodes) / report.steps * (autoreset == "next_step")
    assert report.rows["raw"].stored == pytest.approx(168 + 160 * finals)


@pytest.mark.parametrize(
    ("shape", "reading"), [((64, 3, 500), "3 lanes"), ((192, 500), "one lane")]
)
def test_a_file_gives_what_its_array_gives(tmp_path, shape, reading):
    frames = noise(*shape).view(np.uint16)
    np.save(tmp_path / "big.npy", frames.astype(">u2"))
    np.savez_compressed(tmp_path / "a.npz", frames=frames, other=np.arange(3))
    sources = frames, tmp_path / "big.npy", tmp_path / "a.npz"
    reports = [measure(x, only=["none"], progress=False) for x in sources]
    assert reports[0].rows == reports[1].rows == reports[2].rows
    assert all(x.steps == 192 and reading in x.source for x in reports)
    row = reports[0].rows["none"]
    assert 500 < row.stored < 550
    assert row.resident is None  # Repeats within a chunk would compress.
    assert "resident needs 512 steps" in str(reports[0])
    assert "few steps" in str(reports[0])


def test_what_cannot_be_measured_is_refused(store, tmp_path, monkeypatch):
    for source, options, message in (
        (noise(63, 5), {}, "64 or more steps, not 63"),
        (np.array(["a"] * 64), {}, "arrays of numbers"),
        ({"a": noise(64, 2), "b": noise(65, 2)}, {}, "same leading axes"),
        (noise(64, 5), {"only": ["own"]}, "no packing of their own"),
        (store, {"only": ["reverb"]}, "flashbax"),
        (store, {"lane_axis": True}, "for frames"),
        (store, {"key": "x"}, r"\.npz"),
        (store, {"steps": 8}, "steps"),
        ([], {}, "no finished episode"),
    ):
        with pytest.raises(ValueError, match=message):
            measure(source, progress=False, **options)
    other = filled(counting(0, 100), relabel=stitcher.Hindsight(reward_if_equal))
    with other, pytest.raises(ValueError, match="Measure each alone"):
        quick([*stitcher.open(store)[:2], *other.episodes])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(OSError, match="TMPDIR"):
        quick(np.broadcast_to(np.uint8(0), (2**30, 2**20)), steps=2**30)
    assert not list(tmp_path.iterdir())


def test_the_plot_labels_every_bar_within_one_column(tmp_path):
    rows = [
        Row(name="raw", library=None, settings="", stored=33_000),
        Row(name="own", library="episode-stitcher", settings="", stored=3.2, resident=4, noise=1),
        Row(name="auto", library="episode-stitcher", settings="", stored=5, resident=-1, noise=9),
        Row(name="SB3 HER", library="x", settings="", stored=660_000, resident=670_000, noise=1),
        Row(name="cpprb", library="cpprb", settings="", missing="not installed"),
    ]
    rows = {row.name: row for row in rows}
    report = Report(source="$", steps=64, lanes=1, rows=rows, notes=(), versions={})
    figure = report.plot()
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert axes.get_xscale() == "log"
    assert [x.get_text() for x in axes.texts] == [
        "33,000",
        "3.2",
        "4.0",
        "5.0",
        "660,000",
        "670,000",
    ]
    assert all(x.get_window_extent().x1 < figure.bbox.x1 for x in axes.texts)
    report.save_plot(tmp_path / "a.pdf")
    assert b"/Type3" not in (tmp_path / "a.pdf").read_bytes()


@pytest.mark.slow
def test_a_peer_s_process_needs_no_jax():
    assert (
        run_python("import sys, stitcher.memory._worker; print('jax' in sys.modules)") == "False\n"
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_resident_bytes_are_those_of_the_steps_alone():
    """Noise does not compress, so every contender needs its bytes. A process is far larger."""
    a, b = np.split(noise(1024, 2, 4000), [3000], axis=-1)
    frames = {"a": a, "b": b.view(jnp.bfloat16)}
    report = measure(frames, progress=False)
    assert report.steps == 2048
    for name, row in list(report.rows.items())[1:]:
        if name.split()[0] in PEERS and not find_spec(PEERS[name.split()[0]]):
            assert "not installed" in row.missing
            continue
        size = 4009 * (1 + (name == "SB3 HER"))
        assert row.stored == pytest.approx(size, rel=0.03), row
        most = 1.3 if "compressed" in name else 1.06  # That one keeps objects for each step.
        assert 0.9 * size < row.resident < most * size + row.noise, row
        assert row.noise < 0.1 * size, row


@pytest.mark.slow
def test_a_peer_that_fails_is_listed_with_its_error(tmp_path, monkeypatch):
    (tmp_path / "cpprb.py").write_text("raise RuntimeError('built for another NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cpprb", raising=False)
    report = quick(noise(64, 5), "none", "cpprb")
    assert report.rows["none"].stored
    assert "failed: RuntimeError: built for another NumPy" in str(report)
