"""Files as people have them, files that cannot be read, and large ones."""

import json
import pickle
import shutil
import sys
import tracemalloc
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import dataset_files as files
import stitcher
from dataset_files import EPISODES, check, hdf5, less, npz, without, zarr_v2
from helpers import contents
from stitcher import datasets
from stitcher.datasets import _columns, _files

FLAGS = ("terminals", "timeouts", "episode_starts", "is_first", "is_last", "is_terminal")
LAYOUTS = {
    "d4rl": (files.d4rl(), EPISODES),
    "ogbench": (files.ogbench(), list(less(flags=True, reward=True))),
    "stable_baselines": (files.stable_baselines(), list(less(flags=True, final=True))),
    "diffusion_policy": (files.diffusion_policy(), list(less(flags=True, final=True, reward=True))),
    "dreamer": (files.dreamer(EPISODES[0]), EPISODES[:1]),
}
HABITS = {
    "columns": lambda name, x: x[:, None] if x.ndim == 1 else x,
    "float flags": lambda name, x: x.astype("f4") if name in FLAGS else x,
    "integer flags": lambda name, x: x.astype("u1") if name in FLAGS else x,
    "Fortran order": lambda name, x: np.asfortranarray(x),
    "big-endian": lambda name, x: x.astype(x.dtype.newbyteorder(">")),
}
SAVERS = {
    "npz": partial(npz, save=np.savez),
    "compressed npz": npz,
    "hdf5": hdf5,
    "compressed hdf5": partial(hdf5, compression="gzip"),
}


@pytest.mark.parametrize("format", LAYOUTS)
@pytest.mark.parametrize("habit", HABITS)
def test_habits_of_saving_change_nothing(format, habit, tmp_path, monkeypatch):
    monkeypatch.setattr(_columns, "BLOCK_BYTES", 80)
    monkeypatch.setattr(_files, "_MIN_FORTRAN_ROWS", 1)
    arrays, expected = LAYOUTS[format]
    arrays = {name: HABITS[habit](name, x) for name, x in arrays.items()}
    for name, save in ({"zarr": zarr_v2} if format == "diffusion_policy" else SAVERS).items():
        check(save(tmp_path / name, arrays), expected, format if format == "ogbench" else None)


@pytest.mark.parametrize("format", LAYOUTS)
def test_arrays_with_no_rows_have_no_episodes(format, tmp_path):
    check(npz(tmp_path / "a", {name: x[:0] for name, x in LAYOUTS[format][0].items()}), [], format)


@pytest.mark.parametrize("save", [npz, hdf5])
def test_other_keys_and_a_last_episode_with_no_flag(save, tmp_path):
    arrays = without(files.d4rl(), "next_observations")
    arrays["timeouts"][-1] = False
    arrays |= {"infos/qpos": np.ones((13, 2)), "qvel": np.ones(4), "metadata/algorithm": "SAC"}
    check(save(tmp_path / "a", arrays), less(final=True))


def test_paths_are_text_and_the_source_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "my [data] #1 é%20"
    zarr_v2(folder / "A.ZARR", files.diffusion_policy())
    (folder / "A.ZARR/data/.DS_Store").write_text("")
    npz(folder / "B.NPZ", files.d4rl())
    hdf5(folder / "C.H5", files.d4rl())
    before = contents(tmp_path)
    check(f"~/{folder.name}/A.ZARR/", LAYOUTS["diffusion_policy"][1])
    check(f"~/{folder.name}/B.NPZ", EPISODES)
    check(f"~/{folder.name}/C.H5", EPISODES)
    monkeypatch.chdir(folder)
    episodes = datasets.read("A.ZARR")
    monkeypatch.chdir(tmp_path)
    assert [x.obs[-1, 0, 0] for x in episodes] == [104, 200, 306]
    assert contents(tmp_path) == before


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([Touch(tmp_path / "ran")] * 13)
    path = npz(tmp_path / "a", files.d4rl() | {"infos": objects})
    check(path, EPISODES)
    with pytest.raises(ValueError, match="Python objects or text in infos"):
        datasets.read(path, extras="infos")
    (tmp_path / "b.npz").write_bytes(pickle.dumps(objects))
    with zipfile.ZipFile(tmp_path / "b.pt", "w") as archive:
        archive.writestr("b/data.pkl", pickle.dumps(objects))
    for name in ("b.npz", "b.pt"):
        with pytest.raises(ValueError, match="looks like a pickle"):
            datasets.read(tmp_path / name)

    arrays = files.diffusion_policy()
    path = zarr_v2(tmp_path / "c", arrays | {"data/odd": arrays["data/action"]})
    metadata = json.loads((path / "data/odd/.zarray").read_text())
    (path / "data/odd/0").write_bytes(pickle.dumps(objects))
    (path / "data/odd/.zarray").write_text(json.dumps(metadata | {"compressor": {"id": "pickle"}}))
    with pytest.raises(ValueError, match="odd, which cannot be read: it is a pickle"):
        datasets.read(path)
    changes = {"dtype": "|O", "filters": [{"id": "pickle"}]}
    (path / "data/odd/.zarray").write_text(json.dumps(metadata | changes))
    check(path, LAYOUTS["diffusion_policy"][1])
    assert not (tmp_path / "ran").exists()


def test_an_array_with_an_unknown_codec_matters_only_if_it_is_needed(tmp_path):
    arrays = files.diffusion_policy()
    file = zarr_v2(tmp_path, arrays | {"data/img": arrays["data/state"]}) / "data/img/.zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"compressor": {"id": "jpegxl"}}))
    with pytest.raises(ValueError, match=r"img, which cannot be read.*jpegxl"):
        datasets.read(tmp_path)
    check(tmp_path, LAYOUTS["diffusion_policy"][1], obs="state")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"format": "D4"}, "format must be one of minari, d4rl"),
        ({}, {"format": "Isaac Lab"}, "not in the format robomimic, which is an HDF5 file"),
        ({}, {"format": "DreamerV3"}, "has no chunk of DreamerV3's replay"),
        ({}, {"format": "minari"}, "not in the format minari"),
        ({}, {"format": "stable_baselines"}, "no array named 'episode_starts'. It holds: obs"),
        ({}, {"format": "ogbench", "truncated": "timeouts"}, "Leave out truncated="),
        ({}, {"obs": "pixels"}, r"no array named 'pixels'.*observations float32\[13, 2, 3\]"),
        ({}, {"format": "ogbench"}, "with timeouts, which the format ogbench does not have"),
        ({}, {"format": "dreamer"}, "with terminals, which the format dreamer does not have"),
        ({}, {"ending": "done"}, 'ending must be "terminated" or "truncated"'),
        ({}, {"obs": 3}, "obs must be an array's name"),
        ({}, {"action": []}, "no array for action.*--action NAME"),
        ({}, {"next_obs": "observations", "final_obs": "observations"}, "not both"),
        ({"rewards": np.zeros(12)}, {}, "13 rows in actions, but 12 in rewards"),
        ({"timeouts": np.zeros(14)}, {}, "but 14 in timeouts"),
        ({"terminals": np.full(13, 0.5)}, {}, "has the value 0.5, but a flag is 0 or 1"),
        ({"terminals": np.full(13, np.nan)}, {}, "has the value nan"),
        ({"terminals": np.zeros((13, 2))}, {}, r"one array \[N\] for a flag"),
        ({"observations": np.array(["0.jpg"] * 13)}, {}, "not have a row of numbers"),
        ({"episode_starts": np.zeros(13)}, {}, "--format stable_baselines.*--format d4rl"),
        ({"terminals": None, "timeouts": None, "dones": np.ones(13)}, {}, "--terminated NAME"),
    ],
)
def test_the_call_itself_says_what_is_wrong(changes, options, message, tmp_path):
    arrays = {name: x for name, x in (files.d4rl() | changes).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        datasets.read(npz(tmp_path / "a", arrays), **options)


def test_image_codecs_are_named_when_they_are_missing(tmp_path, monkeypatch):
    file = zarr_v2(tmp_path, files.diffusion_policy()) / "data/state/.zarray"
    codec = {"compressor": {"id": "imagecodecs_jpegxl"}}
    file.write_text(json.dumps(json.loads(file.read_text()) | codec))
    monkeypatch.setitem(sys.modules, "imagecodecs.numcodecs", None)
    with pytest.raises(ValueError, match=r"imagecodecs_jpegxl.*pip install imagecodecs"):
        datasets.read(tmp_path)


# UMI and Diffusion Policy save every argument of their own copies of these codecs.
JPEG_XL = {"id": "imagecodecs_jpegxl", "level": 99, "lossless": False, "numthreads": 1}
JPEG_XL |= dict.fromkeys(["bitspersample", "decodingspeed", "distance", "effort", "index"])
JPEG_XL |= dict.fromkeys(["keeporientation", "photometric", "planar", "usecontainer"])
JPEG_2000 = {"id": "imagecodecs_jpeg2k", "level": 50, "mct": True, "verbose": 0}
JPEG_2000 |= dict.fromkeys(["bitspersample", "codecformat", "colorspace", "numthreads", "planar"])
JPEG_2000 |= dict.fromkeys(["resolutions", "reversible", "tile"])


@pytest.mark.parametrize("codec", [JPEG_XL, JPEG_2000])
def test_frames_in_an_image_codec(codec, tmp_path):
    imagecodecs = pytest.importorskip("imagecodecs")
    frames = np.random.default_rng(0).integers(0, 256, (13, 8, 8, 3), "u1")
    folder = zarr_v2(tmp_path / "a", files.diffusion_policy() | {"data/state": frames}, rows=1)
    file = folder / "data/state/.zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"compressor": codec}))
    name = codec["id"].removeprefix("imagecodecs_")
    for row, frame in enumerate(frames):
        data = getattr(imagecodecs, f"{name}_encode")(frame, level=codec["level"])
        file.with_name(f"{row}.0.0.0").write_bytes(data)
        frames[row] = getattr(imagecodecs, f"{name}_decode")(data)
    for path in (folder, shutil.make_archive(tmp_path / "a.zarr", "zip", folder)):
        assert np.array_equal(files.joined(lambda x: x.obs, datasets.read(path)), frames)


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("a", b"PAR1" + bytes(32) + b"PAR1", "Parquet"),
        ("a", b"ARROW1\0\0", "Arrow"),
        ("a", b"\x93NUMPY\1\0", r"\.npy"),
        ("a", b"\x1f\x8b\x08", "gzip"),
        ("a", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("a.tfrecord-00000-of-00001", b"\x80\1" + bytes(10), "TFRecord"),
        ("a/meta/info.json", b"{}", "LeRobot"),
        ("a/dataset_info.json", b"{}", "RLDS"),
        ("a", b"\x28\xb5\x2f\xfd", "zstd"),
        ("a", b"\x89MCAP0", "ROS bag"),
        ("a", ["observations_0", "actions_0", "terminated_0"], "d3rlpy 2"),
        ("a", ["observation", "action", "step_type", "next_step_type"], "TF-Agents"),
    ],
)
def test_a_format_that_is_not_read_is_named(name, content, format, tmp_path):
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        hdf5(path, dict.fromkeys(content, np.zeros(3)))
    with pytest.raises(ValueError, match=format) as error:
        datasets.read(tmp_path / name.partition("/")[0])
    assert "again" not in str(error.value)


def test_sources_that_are_no_data_set(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "page").write_text("<html>Not found</html>")
    (tmp_path / "shards").mkdir()
    npz(tmp_path / "shards/0.npz", files.d4rl())
    with stitcher.EpisodeBuffer(99, autoreset="same_step", path=tmp_path / "store") as buffer:
        buffer.add_episode(replace(EPISODES[0], action=EPISODES[0].obs))
    shutil.make_archive(tmp_path / "b", "zip", tmp_path / "shards")
    messages = {"empty": "is empty", "page": "not a .npz", "shards": "is a folder", "": "a folder"}
    messages["b.zip"] = "other files, such as 0.npz. Unpack it"
    for name, message in (messages | {"store": "is a store.*stitcher copy"}).items():
        with pytest.raises(ValueError, match=message):
            datasets.read(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        datasets.read(tmp_path / "absent.npz")
    with pytest.raises(ValueError, match="is a URL"):
        datasets.read("s3://bucket/a.npz")


@pytest.mark.parametrize("kind", [*SAVERS, "zip"])
def test_a_file_that_was_cut_short(kind, tmp_path):
    if kind == "zip":
        folder = zarr_v2(tmp_path / "a", files.diffusion_policy())
        path = Path(shutil.make_archive(folder, "zip", folder))
    else:
        path = SAVERS[kind](tmp_path / "a", files.d4rl())
    data = path.read_bytes()
    for size in (9, len(data) // 2, len(data) - 30):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match="damaged or cut short"):
            datasets.read(path)


def test_damage_inside_a_file(tmp_path):
    path, arrays = tmp_path / "a", files.d4rl([files.episode(1, 2000)])
    data = npz(path, arrays, np.savez).read_bytes()
    path.write_bytes(data.replace(arrays["rewards"][-1].tobytes(), bytes(8)))
    with pytest.raises(ValueError, match=r"rewards in .*CRC.*damaged"):
        list(datasets.read(path))
    npz(path, without(arrays, "rewards"))
    with zipfile.ZipFile(path, "a") as archive, archive.open("rewards.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (13, 10**12)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match="rewards has too few bytes"):
        datasets.read(path)
    (zarr_v2(tmp_path / "b", files.diffusion_policy()) / "data/action/2").write_text("junk")
    with pytest.raises(ValueError, match=r"action in .*damaged"):
        list(datasets.read(tmp_path / "b"))


def test_a_missing_package_is_named_with_its_extra(tmp_path, monkeypatch):
    path = hdf5(tmp_path / "a", files.d4rl())
    (tmp_path / "metadata.json").write_text('{"total_steps": 0}')
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.setitem(sys.modules, "minari.dataset.minari_storage", None)
    with pytest.raises(ImportError, match=r"\.\[hdf5\]"):
        datasets.read(path)
    with pytest.raises(ImportError, match=r"\.\[minari\]"):
        datasets.read(tmp_path)


@pytest.mark.parametrize("save", [npz, hdf5])
def test_closing_the_generator_closes_the_file(save, tmp_path):
    path = save(tmp_path / "a", files.d4rl())

    def is_open():
        return str(path) in [file.path for file in psutil.Process().open_files()]

    episodes = datasets.read(path)
    assert is_open()
    episodes.close()
    assert not is_open()


@pytest.mark.parametrize("kind", ["npz", "Fortran order", "hdf5", "zarr"])
def test_memory_is_a_small_part_of_the_file(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(_columns, "BLOCK_BYTES", 2**17)
    t = np.arange(40_000)
    obs = np.repeat(t[:, None] // 500, 50, axis=1)  # 16 MB.
    arrays = {"observations": obs, "actions": t, "timeouts": t % 500 == 499}
    if kind == "npz":
        path = npz(tmp_path / "a", arrays | {"next_observations": obs})
    elif kind == "hdf5":
        path = hdf5(tmp_path / "a", arrays, compression="lzf")
    elif kind == "zarr":
        path = zarr_v2(tmp_path / "a", arrays, rows=1000)
    else:
        path = npz(tmp_path / "a", arrays | {"observations": np.asfortranarray(obs)})
    tracemalloc.start()
    try:
        numbers = [(x.obs.min(), x.obs.max()) for x in datasets.read(path)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert numbers == [(n, n) for n in range(80)]
    assert peak < obs.nbytes / 4
