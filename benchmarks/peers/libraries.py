"""Each replay buffer, set up as its documentation advises, behind the same three calls.

Those that `stitcher memory` measures too are in the package. A class imports its library when it is
made, so that a process holds one library alone.

Rows are arrays `[T, B, ...]`: obs, next_obs, final_obs, position, next_position, action, reward
and done.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stitcher.memory._peers import (
    BATCH,
    Cpprb,
    Flashbax,
    Library,
    Rows,
    Sb3Her,
    TorchRl,
    TorchRlCompressed,
)


class Copy(Library):
    """A limit: a ring of raw frames in NumPy, and nothing else."""

    def __init__(self, example: Rows, steps: int) -> None:
        super().__init__(example, steps)
        self.ring, self.time = np.empty((steps, self.lanes, *self.shape), self.dtype), 0
        self.rng = np.random.default_rng(0)

    def add(self, rows: Rows) -> None:
        at = self.time % self.steps
        self.ring[at : at + len(rows["obs"])] = rows["obs"]
        self.time += len(rows["obs"])

    def sample(self) -> Any:
        time, lane = self.rng.integers(0, [[self.steps - 1], [self.lanes]], (2, BATCH))
        return self.ring[time, lane], self.ring[time + 1, lane]


class Codec(Library):
    """A limit: our codec and chunks on every core, on frames alone, with nothing around it."""

    def __init__(self, example: Rows, steps: int) -> None:
        from stitcher._src.index.chunking import Chunking, FirstRows, choose_chunks
        from stitcher_storage import Array

        super().__init__(example, steps)
        first = [FirstRows(example["obs"], padded=False)]
        (layout,) = choose_chunks(first, Chunking(), max_rows=max(steps // 8, 16), held_rows=steps)
        self.array, self.rng = Array.empty(layout), np.random.default_rng(0)

    def add(self, rows: Rows) -> None:
        array = self.array.append([np.ascontiguousarray(rows["obs"])])
        self.array = array.drop_before(array.stop - self.steps)

    def sample(self) -> Any:
        time = self.rng.integers(self.array.start, self.array.stop - 1, BATCH)
        lane = self.rng.integers(0, self.lanes, BATCH)
        return self.array.read(np.concatenate([time, time + 1]), np.tile(lane, 2))


class Stitcher(Library):
    """It relabels, as the two HER peers do: `future`, k=4, with a position as the goal."""

    compresses = True

    def __init__(
        self, example: Rows, steps: int, env: str, *, packed: bool = False, unpack: bool = True
    ) -> None:
        import jax

        import stitcher

        super().__init__(example, steps)
        self.packing = stitcher.craftax.packing(env) if packed else None
        self.unpack, self.template = unpack, None
        self.buffer = stitcher.EpisodeBuffer(
            self.size,
            autoreset="same_step",
            relabel=stitcher.Hindsight(lambda a, g, _: (a == g).all(-1), achieved="position"),
            pack={"frame": self.packing},
            queue_bytes=2**26,
        )
        if packed and self.shape != (self.packing.width,):  # They come packed, as from a GPU.
            zeros = np.zeros(example["done"].shape, np.float32)
            frame = np.zeros((*zeros.shape, self.packing.width), np.float32)
            blank = stitcher.Segment({"frame": frame, "position": zeros}, zeros, zeros, zeros)
            self.template = jax.device_get(self.buffer.pack(blank).obs["frame"])

    def add(self, rows: Rows) -> None:
        from dataclasses import replace

        import stitcher

        obs, final = (
            replace(self.template, data=rows[name]) if self.template else rows[name]
            for name in ("obs", "final_obs")
        )
        segment = stitcher.Segment(
            {"frame": obs, "position": rows["position"]},
            rows["action"],
            rows["reward"],
            rows["done"],
            final_obs={"frame": final, "position": rows["next_position"]},
        )
        self.buffer.add(segment, copy=False)  # As a collector does.

    def settle(self) -> None:
        self.buffer.flush()

    def sample(self) -> Any:
        import jax

        return jax.block_until_ready(self.buffer.sample(BATCH, unpack=self.unpack))

    def disk_bytes(self) -> int:
        import tempfile
        from pathlib import Path

        with tempfile.TemporaryDirectory() as folder:
            self.buffer.save(folder)
            files = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
        return files * self.size // self.buffer.stats().steps

    def stored_bytes(self) -> int:
        return self.buffer.stats().stored_bytes


class TorchRlHer(Library):
    """TorchRL's `HERReplayBuffer`: `future`, with a position as the goal. It keeps a frame twice.

    It needs each episode's steps in a row, so a user with many lanes has to gather them first. Here
    it is spared that, and takes a segment as it lies. Its goals then come from other lanes.
    """

    def __init__(self, example: Rows, steps: int) -> None:
        from torchrl.data import HERReplayBuffer, LazyTensorStorage

        def reward(rows: Any) -> Any:
            return (rows["next", "position"] == rows["desired_goal"]).all(-1, True).float()

        super().__init__(example, steps)
        self.buffer = HERReplayBuffer(
            reward,
            achieved_goal_key=("next", "position"),
            storage=LazyTensorStorage(self.size),
            batch_size=BATCH,
        )

    def add(self, rows: Rows) -> None:
        import torch
        from tensordict import TensorDict

        x = {name: torch.from_numpy(array).flatten(0, 1) for name, array in rows.items()}
        after = {"obs": x["next_obs"], "position": x["next_position"]}
        after |= {"reward": x["reward"][:, None], "done": x["done"][:, None]}
        step = {"obs": x["obs"], "action": x["action"], "desired_goal": x["position"]}
        self.buffer.extend(TensorDict(step | {"next": after}, batch_size=[rows["done"].size]))
        # Its episodes' ends are now stale. Once full, TorchRL 0.15 raises as it checks for that.
        self.buffer._last_cache_key = None  # noqa: SLF001

    def sample(self) -> Any:
        return self.buffer.sample()


class Reverb(Library):
    """A server in this process, with a trajectory writer for each lane. Items share frames."""

    compresses = True

    def __init__(self, example: Rows, steps: int) -> None:
        import reverb

        super().__init__(example, steps)
        selectors = reverb.selectors.Uniform(), reverb.selectors.Fifo()
        table = reverb.Table("steps", *selectors, self.size, reverb.rate_limiters.MinSize(1))
        self.server = reverb.Server([table])
        self.client = self.server.localhost_client()
        self.writers = [self.client.trajectory_writer(2) for _ in range(self.lanes)]

    def add(self, rows: Rows) -> None:
        for t in range(len(rows["done"])):
            for lane, writer in enumerate(self.writers):
                names = ("obs", "position", "action", "reward", "done")
                writer.append({name: rows[name][t, lane] for name in names})
                if writer.episode_steps > 1:
                    item = {name: column[-2:] for name, column in writer.history.items()}
                    writer.create_item("steps", 1.0, item)

    def settle(self) -> None:
        for writer in self.writers:
            writer.flush()

    def sample(self) -> Any:
        items = [item.data for item in self.client.sample("steps", BATCH, emit_timesteps=False)]
        return [np.stack(column) for column in zip(*items, strict=True)]


class Entry(NamedTuple):
    """One way to run a library.

    Attributes:
        make: Takes some rows and the steps of a lane. Ours also takes `env`.
        module: What must be installed for it.
        packed_input: Whether it is given Craftax's frames already packed, and not raw.
    """

    make: Callable[..., Library]
    module: str
    packed_input: bool = False


# Those with "packed" in their names run on the symbolic recordings alone.
LIBRARIES = {
    "stitcher": Entry(Stitcher, "stitcher"),
    "stitcher, packed by the CPU": Entry(partial(Stitcher, packed=True), "stitcher"),
    "flashbax": Entry(Flashbax, "flashbax"),
    "cpprb": Entry(Cpprb, "cpprb"),
    "SB3 HER": Entry(Sb3Her, "stable_baselines3"),
    "TorchRL": Entry(TorchRl, "torchrl"),
    "TorchRL HER": Entry(TorchRlHer, "torchrl"),
    "TorchRL compressed": Entry(TorchRlCompressed, "torchrl"),
    "Reverb": Entry(Reverb, "reverb"),
    "memory copy": Entry(Copy, "numpy"),
    "bare codec": Entry(Codec, "numcodecs"),
    "stitcher, packed": Entry(partial(Stitcher, packed=True), "stitcher", True),
    "stitcher, left packed": Entry(partial(Stitcher, packed=True, unpack=False), "stitcher", True),
    "flashbax, left packed": Entry(Flashbax, "flashbax", True),
    "cpprb, left packed": Entry(Cpprb, "cpprb", True),
}
