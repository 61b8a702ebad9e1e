"""A LeRobot data set beside the store that it is imported to: bytes, and a random batch's time.

It needs lerobot 0.6 or newer with its `dataset` extra, and so Python 3.12. The frames are
synthetic, and LeRobot's own writer encodes them with its defaults. `--dataset` takes a real one.
"""

import argparse
import contextlib
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import stitcher
from benchmarks.figures import Figure, Measured, interleaved, seconds
from stitcher import cli
from stitcher_storage.parallel import cores

FPS, BATCH, ROUNDS, BATCHES = 30, 32, 3, 4
CAMERA = "observation.images.top"


class Scene(NamedTuple):
    frames: Callable[[np.random.Generator, int], Iterator[np.ndarray]]
    shape: tuple[int, int, int]
    episodes: int
    length: int


def photograph(rng: np.random.Generator, length: int) -> Iterator[np.ndarray]:
    """As from a fixed camera: a photograph, a part that moves across it, and a sensor's noise."""
    from matplotlib import cbook
    from PIL import Image

    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = np.asarray(Image.open(file).rotate(90, expand=True).resize((640, 480)))
    for y, x in wander(rng, length) * (480 - 160, 640 - 160):
        image = photo.astype(np.float32)
        image[int(y) : int(y) + 160, int(x) : int(x) + 160] = photo[160:320, 140:300]
        image += 2 * rng.standard_normal(image.shape, np.float32)
        yield image.clip(0, 255).astype(np.uint8)


def drawing(rng: np.random.Generator, length: int) -> Iterator[np.ndarray]:
    """As from a simulator such as PushT: a disc and a block in flat colours, on white."""
    from PIL import Image, ImageDraw

    for disc, block in zip(wander(rng, length) * 340, wander(rng, length) * 280, strict=True):
        draw = ImageDraw.Draw(image := Image.new("RGB", (384, 384), "white"))
        draw.rectangle((150, 150, 240, 240), "lightgreen")
        draw.rectangle((*block, *block + np.array([100, 30])), "slategray")
        draw.ellipse((*disc, *disc + 30), "royalblue")
        yield np.asarray(image.reduce(4))


def wander(rng: np.random.Generator, length: int) -> np.ndarray:
    """A smooth path in the unit square."""
    angles = np.arange(length)[:, None] * rng.uniform(0.02, 0.06, 2) + rng.uniform(0, 6, 2)
    return (1 + np.sin(angles)) / 2


SCENES = {
    "Noisy photograph, 480x640": Scene(photograph, (480, 640, 3), 4, 100),
    "Flat drawing, 96x96": Scene(drawing, (96, 96, 3), 16, 125),
}


def record(root: Path, scene: Scene) -> None:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    numbers = ("observation.state", "action")
    features = {name: {"dtype": "float32", "shape": (6,)} for name in numbers}
    names = ["height", "width", "channels"]
    features[CAMERA] = {"dtype": "video", "shape": scene.shape, "names": names}
    writer = LeRobotDataset.create("local/set", FPS, features, root=root)
    rng = np.random.default_rng(0)
    for _ in range(scene.episodes):
        for image in scene.frames(rng, scene.length):
            values = {name: rng.random(6, np.float32) for name in numbers}
            writer.add_frame({**values, CAMERA: image, "task": "move"})
        writer.save_episode()
    writer.finalize()


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def loader_seconds(dataset: Any, workers: int) -> Callable[[], float]:
    """The mean time of a batch. Workers decode nothing before the clock starts, and stay alive."""
    from torch.utils.data import DataLoader, RandomSampler

    count = BATCHES * max(1, workers)
    rows = RandomSampler(dataset, replacement=True, num_samples=count * BATCH)
    options = {"persistent_workers": True, "multiprocessing_context": "spawn"} if workers else {}
    loader = DataLoader(dataset, BATCH, sampler=rows, num_workers=workers, **options)
    return lambda: seconds(lambda: sum(1 for _ in loader)) / count


def sample_seconds(sampler: stitcher.Sampler, only: list[str] | None) -> float:
    def draw() -> None:
        for _ in range(BATCHES):
            sampler.sample(BATCH, only=only, to="numpy")

    return seconds(draw) / BATCHES


def their_times(root: Path) -> Iterator[tuple[str, Callable[[], float]]]:
    """Each of LeRobot's decoders, with and without workers. Frames stay `uint8`, as ours do."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    for backend in ["torchcodec", "pyav"] if find_spec("torchcodec") else ["pyav"]:
        dataset = LeRobotDataset("local/set", root=root, video_backend=backend, return_uint8=True)
        for workers in 0, cores():
            yield f"{backend}, {workers} workers", loader_seconds(dataset, workers)


def figures(title: str, root: Path, scratch: Path, flags: list[str]) -> Iterator[Figure]:
    """A batch has one frame of each camera for each row, with its state and its action."""
    cases = dict(their_times(root))
    ways = list(cases)
    for codec in "lz4", "zstd":
        store, start = scratch / codec, time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            arguments = ["import", str(root), str(store), "--quiet", "--codec", codec, *flags]
            if cli.main(arguments):
                raise SystemExit(1)
        took, episodes = time.perf_counter() - start, stitcher.open(store)
        steps = sum(len(episode) for episode in episodes)
        if codec == "lz4":
            yield Figure(f"{title}: LeRobot's files", size(root) / steps, "B/step")
        yield Figure(f"{title}: store in {codec}", size(store) / steps, "B/step")
        yield Figure(f"{title}: store in {codec} / LeRobot's", size(store) / size(root), "x")
        yield Figure(f"{title}: import to {codec}", steps / took, "steps/s")
        sampler = stitcher.Sampler(store, seed=0)
        cases[codec] = partial(sample_seconds, sampler, ["obs", "action"])
        cases[f"{codec}, with next_obs"] = partial(sample_seconds, sampler, None)
    times: dict[str, Measured] = interleaved(cases, ROUNDS)
    for name, value in times.items():
        yield Figure(f"{title}: batch of {BATCH}, {name}", 1000 * value, "ms")
    best = min((times[name] for name in ways), key=float)
    for codec in "lz4", "zstd":
        yield Figure(f"{title}: LeRobot's best time / {codec}'s", best / times[codec], "x")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lerobot", description=__doc__)
    parser.add_argument("--dataset", type=Path, help="a data set's folder, in version 3")
    parser.add_argument("--ending", choices=("terminated", "truncated"), default="truncated")
    args = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", SVT_LOG="1")
    for title, scene in {args.dataset.name: None}.items() if args.dataset else SCENES.items():
        with tempfile.TemporaryDirectory() as folder:
            root = args.dataset or Path(folder, "set")
            if scene:
                record(root, scene)
            for figure in figures(title, root, Path(folder), ["--ending", args.ending]):
                print(figure, flush=True)


if __name__ == "__main__":
    main()
