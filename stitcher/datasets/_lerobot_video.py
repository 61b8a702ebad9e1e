"""A camera's videos as one column, with the frame at each row's timestamp."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stitcher._src.base.arrays import HostArray
from stitcher.datasets._columns import Column, Rows, parsing
from stitcher.datasets._lerobot_parquet import absence, needed

TOLERANCE = 1e-4  # In seconds. It is LeRobot's default.
_SEEK_BEYOND = 1.0  # Seconds. Closer frames are reached by decoding, not by seeking.
_DEPTH_LEVELS = 4095
# A playlist that is disguised as a video would make FFmpeg open other files, or URLs.
_VIDEOS_ONLY = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}


class Clip(NamedTuple):
    """An episode's part of a video, from `start` to `stop` seconds."""

    episode: int
    rows: int
    file: Path
    start: float
    stop: float


def camera(name: str, feature: Mapping[str, Any], clips: Sequence[Clip], times: Column) -> Column:
    """`uint8 [N, H, W, 3]` in RGB, or for depth `uint16 [N, H, W, 1]` in millimetres."""
    shape: tuple[int, ...] = (0, 0, 0)  # Never the shape of a flag, even if it cannot be read.
    depths, problem = None, None
    try:
        depths = _depths({**(feature.get("video_info") or {}), **(feature.get("info") or {})})
        files = dict.fromkeys(clip.file for clip in clips)
        if problem := next(filter(None, map(absence, files)), None):
            problem += f". For the episodes whose videos are there, give {times.path / 'data'}"
        else:
            with parsing(clips[0].file), _open(clips[0].file) as video:
                if (frame := next(video.decode(video=0), None)) is None:
                    raise ValueError("it has no frame")
                shape = (frame.height, frame.width, 3 if depths is None else 1)
    except (ValueError, ImportError) as error:
        problem = str(error).rstrip(".")
    if problem:
        problem += ". To do without this camera, name the other observations with obs= (--obs)"
    dtype = np.dtype(np.uint8 if depths is None else np.uint16)
    blocks = partial(_blocks, clips, times, shape, depths)
    return Column(times.path, name, (times.shape[0], *shape), dtype, blocks, problem)


def _depths(info: Mapping[str, Any]) -> HostArray | None:
    """The millimetres for each level of a depth video."""
    if not (info.get("is_depth_map") or info.get("video.is_depth_map")):
        return None
    scale = [info.get(f"video.{key}") for key in ("depth_min", "depth_max", "shift", "use_log")]
    if None in scale:
        raise ValueError("it is a video of depths, and info.json does not give their scale")
    least, most, shift, is_log = np.array(scale, float)
    metres = np.linspace(least, most, _DEPTH_LEVELS + 1)
    if is_log:
        metres = np.geomspace(least + shift, most + shift, _DEPTH_LEVELS + 1) - shift
    millimetres: HostArray = np.rint(1000 * metres).clip(0, 2**16 - 1).astype(np.uint16)
    return millimetres


@contextmanager
def _open(file: Path) -> Iterator[Any]:
    av = needed("av", "av")
    try:
        with av.open(str(file), container_options=_VIDEOS_ONLY) as video:
            yield video
    except av.FFmpegError as error:  # At a damaged size, it is also a MemoryError.
        raise ValueError(f"FFmpeg says of {file}: {error.strerror}") from error


def _blocks(
    clips: Sequence[Clip], times: Column, shape: tuple[int, ...], depths: HostArray | None
) -> Iterator[HostArray]:
    rows, converter = Rows(times), needed("av.video.reformatter", "av").VideoReformatter()
    for file, group in groupby(clips, lambda clip: clip.file):
        with _open(file) as video:
            for frame in _frames(video, group, rows):
                if (frame.height, frame.width) != shape[:2]:
                    raise ValueError(
                        f"{file} has frames of {frame.height}x{frame.width}, but the first video "
                        f"has {shape[0]}x{shape[1]}"
                    )
                if depths is None:
                    yield converter.reformat(frame, format="rgb24").to_ndarray()[None]
                else:
                    yield depths[frame.to_ndarray(format="gray12le")][None]


def _frames(video: Any, clips: Iterator[Clip], timestamps: Rows) -> Iterator[Any]:
    """The frame of each row of the clips of one video. No frame serves two rows of a clip."""
    stream = video.streams.video[0]
    stream.codec_context.thread_type = "AUTO"
    frames, first, last = video.decode(stream), -math.inf, -math.inf  # Of the clip before.
    for clip in clips:
        stamps = timestamps.take(clip.rows).reshape(clip.rows)
        tolerance = TOLERANCE + float(np.spacing(stamps.max())) / 2  # They are often float32.
        times = clip.start + stamps.astype(float)
        what = f"episode {clip.episode} in {clip.file}"
        if not (stamps[0] >= 0 and (np.diff(times) > 2 * tolerance).all()):
            raise ValueError(f"the timestamps of {what} do not rise from 0 or later")
        if times[-1] > clip.stop - tolerance:
            raise ValueError(
                f"{what} ends at {clip.stop:.4f} s, but has a row at {times[-1]:.4f} s, so frames "
                "were lost"
            )
        if times[0] <= last + tolerance and times[-1] >= first - tolerance:
            raise ValueError(f"{what} has frames of the episode before it")
        if not last < times[0] <= max(last, 0) + _SEEK_BEYOND:
            # FFmpeg may land on a key frame that is decoded before this one, but shown after it.
            video.seek(int(max(0, times[0] - _SEEK_BEYOND) / stream.time_base), stream=stream)
            frames = video.decode(stream)
        first, last = times[0], times[-1]
        for row, time in enumerate(times):
            frame = next((x for x in frames if x.time >= time - tolerance), None)
            if frame is None or frame.time > time + tolerance:
                found = "it ends before" if frame is None else f"the next is at {frame.time:.4f} s"
                raise ValueError(f"row {row} of {what} has no frame at {time:.4f} s: {found}")
            if frame.is_corrupt:
                raise ValueError(f"the frame of row {row} of {what} is damaged")
            yield frame
