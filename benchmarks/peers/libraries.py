"""Each replay buffer, set up as its documentation advises, behind the same three calls.

A class imports its library when it is made, so that a process holds one library alone.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

BATCH = 256
# Arrays `[T, B, ...]`: obs, next_obs, final_obs, position, next_position, action, reward, done.
Rows = Mapping[str, np.ndarray]


class Library:
    """Holds `steps` of each lane. `sample` gives 256 rows with `obs` and `next_obs`, ready."""

    compresses = False

    def __init__(self, example: Rows, steps: int, env: str) -> None:
        self.lanes, self.shape = example["obs"].shape[1], example["obs"].shape[2:]
        self.dtype, self.steps, self.size = example["obs"].dtype, steps, steps * self.lanes

    def add(self, rows: Rows) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Returns when all that was added is stored."""

    def sample(self) -> Any:
        raise NotImplementedError

    def disk_bytes(self) -> int | None:
        return None

    def stored_bytes(self) -> int | None:
        """What the library itself says that it holds."""
        return None


class Copy(Library):
    """A limit: a ring of raw frames in NumPy, and nothing else."""

    def __init__(self, example: Rows, steps: int, env: str) -> None:
        super().__init__(example, steps, env)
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

    def __init__(self, example: Rows, steps: int, env: str) -> None:
        from concurrent.futures import ThreadPoolExecutor

        from numcodecs import Zstd

        from stitcher_storage import Layout, encoding, parallel

        super().__init__(example, steps, env)
        layout = Layout.for_lanes(self.dtype.name, self.shape, self.lanes, max_rows=8)
        self.length, self.cores = layout.chunk_rows, parallel.cores()
        self.zstd, self.pool = Zstd(), ThreadPoolExecutor(self.cores)
        self.compress = partial(encoding.compress, layout)
        self.chunks: list[bytes] = []
        self.rng = np.random.default_rng(0)

    def add(self, rows: Rows) -> None:
        def encode(runs: np.ndarray) -> list[bytes]:
            # No copy is made, unless a chunk has several frames.
            order = np.arange(runs.shape[0] * runs.shape[1])
            return list(map(bytes, self.compress(np.ascontiguousarray(runs), order=order)))

        runs = rows["obs"].reshape(-1, self.length, self.lanes, *self.shape).swapaxes(1, 2)
        for chunks in self.pool.map(encode, np.array_split(runs, min(self.cores, len(runs)))):
            self.chunks += chunks
        del self.chunks[: -self.size // self.length]

    def sample(self) -> Any:
        def decode(at: np.ndarray) -> np.ndarray:
            out = np.empty((len(at), self.length, *self.shape), self.dtype)
            return self.zstd.decode(b"".join(self.chunks[i] for i in at), out)

        wanted = self.rng.integers(0, len(self.chunks), BATCH + BATCH // self.length)
        return list(self.pool.map(decode, np.array_split(wanted, self.cores)))


class Stitcher(Library):
    """Unlike the peers but SB3, it also relabels: `future`, k=4, with a position as the goal."""

    compresses = True

    def __init__(
        self, example: Rows, steps: int, env: str, *, packed: bool = False, unpack: bool = True
    ) -> None:
        import jax

        import stitcher

        super().__init__(example, steps, env)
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


class Flashbax(Library):
    """The flat buffer, jitted, with its state donated. It stores a frame once."""

    def __init__(self, example: Rows, steps: int, env: str) -> None:
        import flashbax
        import jax

        super().__init__(example, steps, env)
        buffer = flashbax.make_flat_buffer(self.size, self.lanes, BATCH, True, self.lanes)
        self.names = ("obs", "position", "action", "reward", "done")
        self.state = buffer.init({name: example[name][0, 0] for name in self.names})
        self.write = jax.jit(
            lambda state, rows: buffer.add(state, jax.tree.map(lambda x: x.swapaxes(0, 1), rows)),
            donate_argnums=0,
        )
        self.read = jax.jit(lambda state, i: buffer.sample(state, jax.random.key(i)))
        self.ready, self.draws = jax.block_until_ready, 0

    def add(self, rows: Rows) -> None:
        self.state = self.write(self.state, {name: rows[name] for name in self.names})

    def settle(self) -> None:
        self.ready(self.state)

    def sample(self) -> Any:
        self.draws += 1
        return self.ready(self.read(self.state, self.draws))


class Cpprb(Library):
    """With `next_of`, which stores a frame once. That needs one lane's steps in a row."""

    def __init__(self, example: Rows, steps: int, env: str) -> None:
        from cpprb import ReplayBuffer

        super().__init__(example, steps, env)
        fields = {"obs": {"shape": self.shape, "dtype": self.dtype}, "position": {"shape": 2}}
        fields |= {"action": {"dtype": np.int32}, "reward": {}, "done": {}}
        self.buffer = ReplayBuffer(self.size, fields, next_of="obs")

    def add(self, rows: Rows) -> None:
        # Its best case: a whole segment in one call, though lanes then pair with their neighbours.
        names = ("obs", "next_obs", "position", "action", "reward", "done")
        self.buffer.add(**{n: rows[n].reshape(-1, *rows[n].shape[2:]) for n in names})

    def sample(self) -> Any:
        return self.buffer.sample(BATCH)


class Sb3(Library):
    """Stable-Baselines3's `HerReplayBuffer`: `future`, 4 goals, with a position as the goal."""

    def __init__(self, example: Rows, steps: int, env: str) -> None:
        from types import SimpleNamespace

        from gymnasium import spaces
        from stable_baselines3 import HerReplayBuffer

        super().__init__(example, steps, env)
        goal = spaces.Box(0, 255, (2,), np.int32)
        frame = spaces.Box(0, 255, self.shape, self.dtype)
        space = spaces.Dict(observation=frame, achieved_goal=goal, desired_goal=goal)
        rewards = SimpleNamespace(env_method=lambda _, a, g, *rest, **__: [(a == g).all(-1)])
        self.buffer = HerReplayBuffer(
            self.size, space, spaces.Discrete(64), rewards, "cpu", n_envs=self.lanes
        )

    def add(self, rows: Rows) -> None:
        for t, position in enumerate(rows["position"]):
            obs, after = (
                {"observation": frames[t], "achieved_goal": places[t], "desired_goal": position}
                for frames, places in (
                    (rows["obs"], rows["position"]),
                    (rows["next_obs"], rows["next_position"]),
                )
            )
            row = rows["action"][t], rows["reward"][t], rows["done"][t]
            self.buffer.add(obs, after, *row, [{}] * self.lanes)

    def sample(self) -> Any:
        return self.buffer.sample(BATCH)


class TorchRl(Library):
    """A `LazyTensorStorage` of transitions, each with its next frame."""

    def __init__(self, example: Rows, steps: int, env: str) -> None:
        from torchrl.data import ReplayBuffer

        super().__init__(example, steps, env)
        self.buffer = ReplayBuffer(storage=self.storage(), batch_size=BATCH)

    def storage(self) -> Any:
        from torchrl.data import LazyTensorStorage

        return LazyTensorStorage(self.size)

    def add(self, rows: Rows) -> None:
        import torch
        from tensordict import TensorDict

        names = ("obs", "next_obs", "position", "action", "reward", "done")
        tensors = {name: torch.from_numpy(rows[name]).flatten(0, 1) for name in names}
        self.buffer.extend(TensorDict(tensors, batch_size=[rows["done"].size]))

    def sample(self) -> Any:
        return self.buffer.sample()


class TorchRlCompressed(TorchRl):
    """A `CompressedListStorage`, given zstd: before Python 3.14 it would use the slower zlib."""

    compresses = True

    def storage(self) -> Any:
        import torch
        import zstandard
        from torchrl.data import CompressedListStorage

        squeeze, expand = zstandard.ZstdCompressor(3), zstandard.ZstdDecompressor()

        def compress(tensor: Any) -> Any:
            data = squeeze.compress(tensor.reshape(-1).numpy())
            return torch.frombuffer(bytearray(data), dtype=torch.uint8)

        def decompress(data: Any, metadata: Any) -> Any:
            raw = bytearray(expand.decompress(data.numpy()))
            return torch.frombuffer(raw, dtype=metadata["dtype"]).reshape(metadata["shape"])

        return CompressedListStorage(
            self.size, compression_fn=compress, decompression_fn=decompress
        )


class Reverb(Library):
    """A server in this process, with a trajectory writer for each lane. Items share frames."""

    compresses = True

    def __init__(self, example: Rows, steps: int, env: str) -> None:
        import reverb

        super().__init__(example, steps, env)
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
        module: What must be installed for it.
        packed_input: Whether it is given Craftax's frames already packed, and not raw.
    """

    make: Callable[[Rows, int, str], Library]
    module: str
    packed_input: bool = False


# Those with "packed" in their names run on the symbolic recordings alone.
LIBRARIES = {
    "stitcher": Entry(Stitcher, "stitcher"),
    "stitcher, packed by the CPU": Entry(partial(Stitcher, packed=True), "stitcher"),
    "flashbax": Entry(Flashbax, "flashbax"),
    "cpprb": Entry(Cpprb, "cpprb"),
    "SB3 HER": Entry(Sb3, "stable_baselines3"),
    "TorchRL": Entry(TorchRl, "torchrl"),
    "TorchRL compressed": Entry(TorchRlCompressed, "torchrl"),
    "Reverb": Entry(Reverb, "reverb"),
    "memory copy": Entry(Copy, "numpy"),
    "bare codec": Entry(Codec, "numcodecs"),
    "stitcher, packed": Entry(partial(Stitcher, packed=True), "stitcher", True),
    "stitcher, left packed": Entry(partial(Stitcher, packed=True, unpack=False), "stitcher", True),
    "flashbax, left packed": Entry(Flashbax, "flashbax", True),
    "cpprb, left packed": Entry(Cpprb, "cpprb", True),
}
