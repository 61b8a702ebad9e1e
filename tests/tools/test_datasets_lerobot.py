"""LeRobot's data sets. Every frame shows the number of its row, so a misplaced one is seen."""

import gc
import io
import json
import shutil
import subprocess
import sys
import tracemalloc
from fractions import Fraction
from importlib.metadata import version
from itertools import accumulate, groupby

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import stitcher
from stitcher import cli, datasets
from stitcher.datasets import _columns, _lerobot_parquet

FPS, LENGTHS = 10, (5, 3, 14, 4, 6)
TOTAL, LASTS = sum(LENGTHS), np.cumsum(LENGTHS) - 1
ROWS = np.arange(TOTAL)
TOP, WRIST, STATE = "observation.images.top", "observation.images.wrist", "observation.state"
PATHS = {
    2: (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    3: (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
both_versions = pytest.mark.parametrize("major", [2, 3])


def frame(number):
    """A red stripe for each bit that is set, which outlasts lossy coding."""
    image = np.zeros((48, 64, 3), np.uint8)
    image[..., 0] = np.repeat(number >> np.arange(8) & 1, 8) * 255
    return image


def shown(frames):
    return ((frames[:, 24, 4::8, 0] > 127) << np.arange(8)).sum(1)


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def write_video(file, frames, codec="libx264", ticks=None, formats=("rgb24", "yuv420p"), **options):
    """H.264 with its defaults reorders frames."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(file), "w", format="mp4") as video:
        stream = video.add_stream(codec, FPS, options={"g": "6", **options})
        coder = stream.codec_context
        (coder.height, coder.width), coder.pix_fmt = frames[0].shape[:2], formats[1]
        for tick, image in zip(ticks or range(len(frames)), frames, strict=True):
            picture = av.VideoFrame.from_ndarray(image, formats[0])
            picture.pts, picture.time_base = tick, Fraction(1, FPS)
            video.mux(stream.encode(picture))
        video.mux(stream.encode())


def write_table(file, table):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, file)


def arrow(values):
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return pa.FixedSizeListArray.from_arrays(
            arrow(values.reshape(-1, *values.shape[2:])), values.shape[1]
        )
    return pa.array(values)


def write(root, major=3, more=None, cameras=(), lengths=LENGTHS, per_file=3, **coding):
    """A chunk has two files. In version 3, each camera changes files at other episodes."""
    rows, starts = np.arange(sum(lengths)), [0, *accumulate(lengths)]
    steps = rows - np.repeat(starts[:-1], lengths)
    columns = {
        STATE: np.stack([rows, -rows], 1).astype(np.float32),
        "action": rows[:, None].astype(np.float32) + np.zeros(3, np.float32),
        "timestamp": (steps / FPS).astype(np.float32),
        "frame_index": steps,
        "episode_index": np.repeat(np.arange(len(lengths)), lengths),
        "index": rows,
        "task_index": rows % 2,
    } | (more or {})
    table = pa.table({name: arrow(x) for name, x in columns.items() if x is not None})
    listed = [{"episode_index": i, "length": x} for i, x in enumerate(lengths)]

    def files(template, count, name=None):
        for number, group in groupby(range(len(lengths)), lambda i: i // (count, 1)[major == 2]):
            place = {"chunk_index": number // 2, "file_index": number % 2}
            first, *_, last = 2 * (episodes := list(group))
            for i in episodes if name else ():
                times = (np.array(starts[i : i + 2]) - starts[first]) / FPS
                span = place | dict(zip(("from_timestamp", "to_timestamp"), times, strict=True))
                listed[i] |= {f"videos/{name}/{key}": x for key, x in span.items()}
            names = {"episode_index": number, "episode_chunk": number // 2, "video_key": name}
            yield root / template.format(**place, **names), starts[first], starts[last + 1]

    for file, start, stop in files(PATHS[major][0], per_file):
        write_table(file, table[start:stop])
    for i, name in enumerate(cameras):
        for file, start, stop in files(PATHS[major][1], (4, 2)[i], name):
            write_video(file, [frame(row + 100 * i) for row in range(start, stop)], **coding)
    (root / "meta").mkdir()
    if major == 2:
        lines = (json.dumps({key: x[key] for key in ("episode_index", "length")}) for x in listed)
        (root / "meta/episodes.jsonl").write_text("\n".join(lines) + "\n")
    else:
        write_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(listed))
    info = {
        "codebase_version": {2: "v2.1", 3: "v3.0"}[major],
        "total_episodes": len(lengths),
        "chunks_size": 2,
        "data_path": PATHS[major][0],
        "video_path": PATHS[major][1],
        "features": {name: {"dtype": "video", "shape": [3, 48, 64]} for name in cameras},
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def edit_info(root, **changes):
    file = root / "meta/info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_episode(root, number, **changes):
    listed = pq.read_table(file := root / "meta/episodes/chunk-000/file-000.parquet").to_pylist()
    listed[number] |= {f"videos/{TOP}/{key}": x for key, x in changes.items()}
    write_table(file, pa.Table.from_pylist(listed))


def read(path, **options):
    return list(datasets.read(path, **options))


def joined(episodes, pick):
    return np.concatenate([pick(x) for x in episodes])


def endings(episodes):
    return [(len(x.terminated), bool(x.terminated[-1])) for x in episodes]


def at(*rows):
    return np.isin(ROWS, rows)


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    return {x: write(tmp_path_factory.mktemp("filmed"), x, cameras=(TOP, WRIST)) for x in PATHS}


@pytest.fixture
def copy(filmed, tmp_path):
    return lambda major: shutil.copytree(filmed[major], tmp_path / "copy")


@both_versions
def test_each_row_gets_its_own_frames(major, filmed):
    episodes = read(filmed[major])
    assert endings(episodes) == [(length, False) for length in LENGTHS]
    assert episodes[0].obs.keys() == {TOP, WRIST, STATE}
    assert (episodes[0].obs[TOP].shape, episodes[0].obs[TOP].dtype) == ((5, 48, 64, 3), np.uint8)
    np.testing.assert_array_equal(joined(episodes, lambda x: shown(x.obs[TOP])), ROWS)
    np.testing.assert_array_equal(joined(episodes, lambda x: shown(x.obs[WRIST])), ROWS + 100)
    np.testing.assert_array_equal(joined(episodes, lambda x: x.obs[STATE][:, 1]), -ROWS)
    np.testing.assert_array_equal(joined(episodes, lambda x: x.action[:, 2]), ROWS)
    np.testing.assert_array_equal(joined(episodes, lambda x: x.extras["task_index"]), ROWS % 2)
    assert not any(x.reward.any() or x.final_obs is not None for x in episodes)


def test_av1(tmp_path):
    write(tmp_path, cameras=[TOP], lengths=(4, 5), codec="libsvtav1", g="2", preset="12")
    assert [shown(x).tolist() for x in (x.obs for x in read(tmp_path, obs=TOP))] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7, 8],
    ]


def test_import_needs_no_flags(filmed, tmp_path):
    cli.main(["import", str(filmed[3]), str(tmp_path / "store"), "--quiet"])
    stored = list(stitcher.open(tmp_path / "store"))
    assert [len(x) for x in stored] == list(LENGTHS)
    np.testing.assert_array_equal(joined(stored, lambda x: shown(x.obs[TOP][:])), ROWS)


@pytest.mark.parametrize("coding", [{}, {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}])
def test_frames_go_by_timestamps_and_not_by_their_count(coding, tmp_path):
    """Rows were dropped after recording, and the episodes lie in another order in the video."""
    write(tmp_path, more={"timestamp": np.array([0, 0.2, 0.3, 0, 0.5, 0.1])}, lengths=(3, 2, 1))
    spans = {"from_timestamp": (4.1, 0.7, 3.0), "to_timestamp": (4.5, 1.3, 3.2)}
    write_video(tmp_path / "top.mp4", [frame(x) for x in range(50)], **coding)
    edit_info(tmp_path, video_path="top.mp4", features={TOP: {"dtype": "video"}})
    for i in range(3):
        edit_episode(tmp_path, i, chunk_index=0, file_index=0, **{k: spans[k][i] for k in spans})
    assert [shown(x.obs[TOP]).tolist() for x in read(tmp_path)] == [[41, 43, 44], [7, 12], [31]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"from_timestamp": 0.53, "to_timestamp": 0.83}, "row 0 of episode 1 .* no frame at 0.53"),
        ({"to_timestamp": 0.7}, "frames were lost"),
        ({"from_timestamp": 0.4}, "frames of the episode before"),
        ({"from_timestamp": 50.0, "to_timestamp": 51.0}, "it ends before"),
        ({"from_timestamp": None}, "Where episode 1 has"),
        ({"from_timestamp": float("nan")}, "do not rise"),
    ],
)
def test_a_clip_that_does_not_fit_is_refused(changes, message, copy):
    edit_episode(root := copy(3), 1, **changes)
    with pytest.raises(ValueError, match=message):
        read(root)


@pytest.mark.parametrize(
    ("frames", "ticks", "message"),
    [
        ([frame(0)] * 2, None, "row 2 of episode 1 .* it ends before"),
        ([frame(0)] * 3, [0, 2, 3], "row 1 of episode 1 .* the next is at 0.2"),
        ([frame(0).transpose(1, 0, 2).copy()] * 3, None, "64x48, but the first video has 48x64"),
    ],
)
def test_a_video_that_does_not_fit_is_refused(frames, ticks, message, copy):
    write_video(
        (root := copy(2)) / f"videos/chunk-000/{TOP}/episode_000001.mp4", frames, ticks=ticks
    )
    with pytest.raises(ValueError, match=message):
        read(root)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"timestamp": np.zeros(5, np.float32)}, "timestamps of episode 0 .* do not rise"),
        ({"timestamp": None}, "no array named 'timestamp'"),
        ({"frame_index": np.array([0, 2, 1, 0, 1])}, "frame_index does not rise"),
        ({"episode_index": [0, 0, 1, 1, 1], "frame_index": None}, "2 rows of episode 0, but"),
        ({"episode_index": np.array([0, 0, 0, 7, 7])}, "episode 7, but .* gives it 0"),
        ({STATE: [[1.0], [1.0, 2.0], [], [1.0], [1.0]]}, "rows differ in length"),
        ({STATE: [[1.0], [None], [1.0], [1.0], [1.0]]}, "values are missing"),
        ({STATE: [{"x": 1}] * 5}, "not numbers or images"),
    ],
)
def test_rows_that_do_not_fit_are_refused(more, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(write(tmp_path, 3, more, [TOP], (3, 2)))


def test_rows_in_another_episodes_file_are_refused(copy):
    folder = (root := copy(2)) / "data/chunk-000"
    shutil.copy(folder / "episode_000000.parquet", folder / "episode_000001.parquet")
    with pytest.raises(ValueError, match="more rows of episode 0"):
        read(root)
    with pytest.raises(ValueError, match="puts it in another file"):
        read(folder / "episode_000001.parquet")


def test_files_must_agree_on_their_columns(tmp_path):
    table = pq.read_table(file := write(tmp_path) / "data/chunk-000/file-001.parquet")
    write_table(file, table.append_column("next.reward", pa.array(np.ones(len(table)))))
    with pytest.raises(ValueError, match=r"next\.reward, which cannot be read: only some"):
        read(tmp_path)
    write_table(file, table.set_column(0, STATE, arrow(np.ones((len(table), 1, 2), np.float32))))
    with pytest.raises(ValueError, match=r"rows of float32\[1, 2\], but the first"):
        read(tmp_path)


@both_versions
def test_images_and_arrays_in_parquet_are_exact(major, tmp_path, monkeypatch):
    monkeypatch.setattr(_columns, "BLOCK_BYTES", 64)
    images = np.stack([frame(x) for x in ROWS])
    depths, grid = 1000 * ROWS[:, None, None] + np.ones((4, 6), int), images[:, :2, ::8, 0]
    more = {TOP: list(map(png, images)), "observation.grid": grid, "observation.one": ROWS / 2}
    more["observation.depth"] = [png(x.astype(np.uint16)) for x in depths]
    episodes = read(write(tmp_path, major, more))
    expected = more | {TOP: images, "observation.depth": depths[..., None].astype(np.uint16)}
    for name, values in expected.items():
        found = np.concatenate([x.obs[name] for x in episodes])
        np.testing.assert_array_equal(found, values, strict=True)


def test_a_depth_video_gives_millimetres(tmp_path):
    file = write(tmp_path, 2, lengths=(3,)) / "depth.mp4"
    levels = [np.full((64, 64), x, np.uint16) for x in (0, 1365, 4095)]
    lossless = {"x265-params": "lossless=1:log-level=none"}
    write_video(file, levels, "libx265", formats=("gray12le",) * 2, **lossless)
    scale = {"video.depth_min": 0.5, "video.depth_max": 7.5, "video.shift": 0.5}
    for is_log, middle in (True, 1500), (False, 2833), (None, None):
        info = {"is_depth_map": True, "video.use_log": is_log, **scale}
        edit_info(tmp_path, video_path=file.name, features={TOP: {"dtype": "video", "info": info}})
        if middle:
            assert read(tmp_path)[0].obs[TOP][:, 9, 9].tolist() == [[500], [middle], [7500]]
    with pytest.raises(ValueError, match="does not give their scale"):
        read(tmp_path)


def test_text_is_left_out_and_refused_by_name(tmp_path):
    text = {"language_instruction": ["lift"] * TOTAL, "observation.words": [["a"]] * TOTAL}
    assert read(write(tmp_path, 3, text))[0].obs.shape == (5, 2)
    with pytest.raises(ValueError, match=r"text.*task_index.*meta/tasks"):
        read(tmp_path, extras="language_instruction")


def test_other_names_of_observations_and_actions(tmp_path):
    more = {"image": [png(frame(0))] * TOTAL, "joints": ROWS, "actions": ROWS, "done": at(*LASTS)}
    first = read(write(tmp_path / "a", 2, more | {STATE: None, "action": None}))[0]
    assert (first.obs.keys(), first.action.tolist()) == ({"image", "joints"}, [0, 1, 2, 3, 4])
    parts = {"action": None, "action.arm": ROWS, "action.hand": ROWS, "states": ROWS, "note": ROWS}
    first = read(write(tmp_path / "b", 3, parts))[0]
    assert first.obs.keys() == {STATE, "states"}
    assert first.action.keys() == {"action.arm", "action.hand"}
    first = read(tmp_path / "b", goal=STATE, action="action.arm", extras=["note", "index"])[0]
    assert (first.obs.shape, first.goal.shape) == ((5,), (5, 2))
    assert first.extras.keys() == {"note", "index"}


@pytest.mark.parametrize("done", [at(*LASTS), at(*LASTS, *LASTS - 1), at()])
def test_done_does_not_say_why(done, tmp_path):
    dense = write(tmp_path / "a", 3, {"next.done": done, "next.reward": ROWS % 3 / 2})
    episodes = read(dense, extras="next.done")
    assert endings(episodes) == [(length, False) for length in LENGTHS]
    np.testing.assert_array_equal(joined(episodes, lambda x: x.reward), ROWS % 3 / 2)
    np.testing.assert_array_equal(joined(episodes, lambda x: x.extras), done)
    assert endings(read(dense, terminated="next.done")) == [(x, done.any()) for x in LENGTHS]
    sparse = write(tmp_path / "b", 3, {"next.done": done, "next.reward": at(*LASTS) * 1.0})
    with pytest.raises(ValueError, match="ending="):
        read(sparse)
    assert endings(read(sparse, ending="terminated")) == [(length, True) for length in LENGTHS]


def test_flags_that_say_why_are_used(tmp_path):
    pair = {"next.done": at(*LASTS), "next.truncated": at(*LASTS[1:])}
    rlds = {"is_first": at(0, *LASTS[:-1] + 1), "is_last": at(*LASTS), "is_terminal": at(LASTS[0])}
    for name, flags in ("pair", pair), ("rlds", rlds | {"discount": np.ones(TOTAL)}):
        episodes = read(write(tmp_path / name, 3, flags | {"reward": at(*LASTS) * 1.0}))
        assert endings(episodes) == [(5, True), *((x, False) for x in LENGTHS[1:])]
        assert all(x.reward[-1] == 1 for x in episodes)


def test_an_early_flag_ends_an_episode(tmp_path):
    episodes = read(write(tmp_path, 3, {"next.done": at(1, *LASTS)}))
    assert [len(x.action) for x in episodes] == [2, 3, *LENGTHS[1:]]


def test_a_success_is_never_passed_over(tmp_path):
    write(tmp_path, 3, {"next.success": at(LASTS[0]), "next.done": at(*LASTS)})
    with pytest.raises(ValueError, match=r'reward="next\.success"'):
        read(tmp_path)
    with pytest.raises(ValueError, match=r"end at next\.success.*ending="):
        read(tmp_path, reward=[])
    episodes = read(tmp_path, reward="next.success", terminated="next.success")
    assert endings(episodes) == [(5, True), *((x, False) for x in LENGTHS[1:])]
    assert episodes[0].reward.tolist() == episodes[0].extras["next.success"].tolist()
    assert episodes[0].reward.tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("name", ["sparse_reward", "next.game_over"])
def test_what_may_be_a_reward_or_an_ending_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match=f"has {name}, which may"):
        read(write(tmp_path, 3, {name: at(2)}))


@both_versions
def test_a_partial_download_is_refused_and_its_data_folder_is_read(major, copy):
    root = copy(major)
    first, *rest = sorted(root.glob("data/*/*"))
    first.unlink()
    with pytest.raises(ValueError, match=r"of its 5 episodes.*/data\."):
        read(root)
    start = {2: 5, 3: 22}[major]
    found = joined(read(root / "data"), lambda x: shown(x.obs[TOP]))
    np.testing.assert_array_equal(found, ROWS[start:])
    assert shown(read(rest[0])[0].obs[WRIST])[0] == start + 100


@pytest.mark.parametrize(("major", "lost"), [(2, range(5, 8)), (3, range(8, 26))])
def test_the_data_folder_gives_the_episodes_whose_videos_arrived(major, lost, copy):
    root = copy(major)
    sorted(x for x in root.rglob("*.mp4") if WRIST in x.parts)[1].write_bytes(POINTER)
    with pytest.raises(ValueError, match=r"whose videos are there, give .*/data\."):
        read(root)
    episodes, rows = read(root / "data"), np.delete(ROWS, lost)
    np.testing.assert_array_equal(joined(episodes, lambda x: x.action[:, 0]), rows)
    np.testing.assert_array_equal(joined(episodes, lambda x: shown(x.obs[TOP])), rows)
    np.testing.assert_array_equal(joined(episodes, lambda x: shown(x.obs[WRIST])), rows + 100)
    assert len(read(root / "data", obs=TOP)) == len(LENGTHS)


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        (f"videos/{TOP}/*/file-001.mp4", None, "missing or empty.*obs="),
        (f"videos/{TOP}/*/file-001.mp4", POINTER, "git lfs pull.*obs="),
        (f"videos/{TOP}/*/file-000.mp4", b"ffconcat version 1.0\nfile file-001.mp4\n", "obs="),
        ("data/*/file-001.parquet", POINTER, "git lfs pull"),
        ("data/*/file-001.parquet", b"PAR1" + bytes(40), "cut short.*finalize"),
        ("meta/episodes/*/*", POINTER, "git lfs pull"),
        ("meta/episodes/*/*", None, "gives it 0"),
        ("meta/info.json", None, "Download its meta folder"),
        ("meta/info.json", b'{"codebase_version": "v1.6"}', r"v1\.6, and only versions 2 and 3"),
        ("meta/info.json", b'{"codebase_v', r"info\.json cannot be read"),
    ],
)
def test_a_file_that_did_not_arrive_is_named(pattern, content, message, copy):
    [file] = (root := copy(3)).glob(pattern)
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        datasets.read(root)
    if pattern.startswith("videos"):
        assert len(read(root, obs=[WRIST, STATE])) == len(LENGTHS)


def test_version_1_is_named(tmp_path):
    (tmp_path / "meta_data").mkdir()
    (tmp_path / "meta_data/info.json").write_text('{"fps": 10}')
    with pytest.raises(ValueError, match=r"LeRobot.*v1"):
        read(tmp_path)


def test_a_lone_parquet_file(filmed, tmp_path):
    file = shutil.copy(filmed[3] / "data/chunk-000/file-000.parquet", tmp_path / "rows")
    assert [x.obs.shape for x in read(file)] == [(length, 2) for length in LENGTHS[:3]]
    write_table(file, pa.table({"obs": [1.0]}))
    with pytest.raises(ValueError, match="is a Parquet file"):
        read(file)
    with pytest.raises(ValueError, match="not in the format lerobot"):
        read(file, format="lerobot")


@pytest.mark.parametrize(
    ("module", "package"), [("pyarrow.parquet", "pyarrow"), ("av", "av"), ("PIL.Image", "pillow")]
)
def test_a_missing_package_is_named(module, package, tmp_path, monkeypatch):
    write(tmp_path, 3, {WRIST: [png(frame(0))]}, [TOP], (1,))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises((ImportError, ValueError), match=f"pip install {package}"):
        read(tmp_path)
    if package != "pyarrow":
        assert read(tmp_path, obs=STATE)[0].obs.shape == (1, 2)


def write_large(root, kind, episodes, length, side):
    """One file, with one row group. Noise does not compress, so a file that is held would show."""
    noise = np.random.default_rng(0).integers(0, 256, (episodes * length, side, side, 3), np.uint8)
    lengths = (length,) * episodes
    if kind != "video":
        pages = {"data_page_size": 2**16, "dictionary_pagesize_limit": 2**16}
        cells = list(map(png, noise)) if kind == "image" else noise.reshape(len(noise), -1)
        file = (
            write(root, 3, {TOP: cells}, (), lengths, episodes) / "data/chunk-000/file-000.parquet"
        )
        pq.write_table(pq.read_table(file), file, write_batch_size=16, **pages)
        return root
    write(root, 3, None, (), lengths, episodes)
    write_video(root / "top.mp4", noise, preset="ultrafast", crf="5")
    edit_info(root, video_path="top.mp4", features={TOP: {"dtype": "video"}})
    for i in range(episodes):
        span = {"from_timestamp": i * length / FPS, "to_timestamp": (i + 1) * length / FPS}
        edit_episode(root, i, chunk_index=0, file_index=0, **span)
    return root


@pytest.mark.parametrize("kind", ["video", "image", "array"])
def test_memory_is_flat_at_ten_times_the_size(kind, tmp_path, monkeypatch):
    """That of NumPy and of Arrow. FFmpeg's shows only in the resident memory, below."""
    for module in _columns, _lerobot_parquet:
        monkeypatch.setattr(module, "BLOCK_BYTES", 2**16)
    peaks = []
    for count in 3, 30:
        root, in_arrow = write_large(tmp_path / str(count), kind, count, 16, 48), []
        gc.collect()  # Or what earlier tests left would be freed while this one counts.
        before = pa.total_allocated_bytes()
        tracemalloc.start()
        try:
            in_arrow += (pa.total_allocated_bytes() - before for _ in datasets.read(root))
            peaks.append(tracemalloc.get_traced_memory()[1] + max(in_arrow))
        finally:
            tracemalloc.stop()
        assert len(in_arrow) == count
    assert peaks[1] - peaks[0] < 27 * 16 * 48 * 48 * 3 / 4


RESIDENT = """
import sys, stitcher
steps = sum(len(x.action) for x in stitcher.datasets.read(sys.argv[1]))
print(steps, open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["video", "image", "array"])
def test_resident_memory_is_flat_at_ten_times_the_size(kind, tmp_path):
    peaks = []
    for count in 10, 100:  # 25 and 246 MB of frames.
        root = write_large(tmp_path / str(count), kind, count, 50, 128)
        steps, peak = map(
            int, subprocess.check_output([sys.executable, "-c", RESIDENT, root]).split()
        )
        assert steps == 50 * count
        peaks.append(peak * 1024)
    print(kind, peaks)
    assert peaks[1] - peaks[0] < 90 * 50 * 128 * 128 * 3 / 5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["av1", "h264", "image"])
def test_rows_equal_those_of_lerobots_reader(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    dataset = pytest.importorskip("lerobot.datasets.lerobot_dataset").LeRobotDataset
    release, root = tuple(map(int, version("lerobot").split(".")[:2])), tmp_path / "set"
    camera = {"dtype": "image" if kind == "image" else "video", "shape": (48, 64, 3)}
    camera["names"] = ["height", "width", "channels"]
    numbers = {STATE: (2,), "observation.grid": (2, 3), "action": (3,), "next.reward": (1,)}
    features = {name: {"dtype": "float32", "shape": x} for name, x in numbers.items()}
    features |= {"next.done": {"dtype": "bool", "shape": (1,)}, TOP: camera, WRIST: dict(camera)}
    features["note"] = {"dtype": "string", "shape": (1,)}
    options, depth = {}, "observation.images.depth"
    if release >= (0, 6):
        from lerobot.configs import RGBEncoderConfig

        features[depth] = camera | {"shape": (64, 64, 1), "info": {"is_depth_map": True}}
        options = {"rgb_encoder": RGBEncoderConfig(vcodec="h264")} if kind == "h264" else {}
    elif kind == "h264":
        if release < (0, 4):
            pytest.skip("This release writes AV1 alone.")
        options = {"vcodec": "h264"}
    writer = dataset.create("test/set", 30, features, root=root, **options)
    if release >= (0, 4):  # Several files in several chunks, with several episodes in some.
        sizes = {"data_files_size_in_mb": 0.008, "video_files_size_in_mb": 0.007}
        writer.meta.update_chunk_settings(chunks_size=2, **sizes)
    rng = np.random.default_rng(0)
    for row in ROWS:
        values = {name: rng.random(x, np.float32) for name, x in numbers.items()}
        values |= {TOP: frame(row), WRIST: frame(row + 100), "note": "text"}
        values["next.done"] = np.array([row in LASTS])
        if depth in features:
            values[depth] = np.full((64, 64, 1), 500 + 100 * row, np.uint16)
        task = f"task {row // 10}"
        writer.add_frame(*([values | {"task": task}] if release >= (0, 4) else [values, task]))
        if row in LASTS:
            writer.save_episode()
    getattr(writer, "finalize", lambda: None)()

    ours, theirs = read(root), dataset("test/set", root=root)
    assert [len(x.action) for x in ours] == list(LENGTHS)
    np.testing.assert_array_equal(joined(ours, lambda x: shown(x.obs[TOP])), ROWS)
    steps = [(x, t) for x in ours for t in range(len(x.action))]
    for row, (episode, t) in enumerate(steps):
        item = theirs[row]
        found = episode.obs | episode.extras
        found |= {"action": episode.action, "next.reward": episode.reward}
        assert found.keys() == features.keys() - {"note", "next.done"} | {"task_index"}
        for name, values in found.items():
            expected = item[name].numpy()
            if expected.ndim == 3:
                expected = np.rint(expected.transpose(1, 2, 0) * (1 if name == depth else 255))
            np.testing.assert_allclose(
                values[t], expected, rtol=0, atol=name == depth, err_msg=name
            )
