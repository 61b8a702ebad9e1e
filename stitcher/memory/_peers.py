"""Other replay buffers behind one interface. The repository's benchmarks time them too.

Each class imports its library when it is constructed, so that a process loads only one.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

BATCH = 256
# Arrays `[T, B, ...]`: obs, next_obs, action and done, and maybe reward, position and others.
Rows: TypeAlias = Mapping[str, NDArray[Any]]


class Library:
    """A peer that holds `steps` steps per lane. `sample` blocks until its 256 rows are ready.

    Attributes:
        names: The arrays that make up a step, with no next or final observation.
    """

    compresses = False

    def __init__(self, example: Rows, steps: int) -> None:
        self.lanes, self.shape = example["obs"].shape[1], example["obs"].shape[2:]
        self.dtype, self.steps, self.size = example["obs"].dtype, steps, steps * self.lanes
        self.names = [name for name in example if not name.startswith(("next_", "final_"))]

    def add(self, rows: Rows) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Blocks until everything that was added is stored."""

    def sample(self) -> Any:
        raise NotImplementedError

    def stored_bytes(self) -> int:
        """Returns the bytes of its arrays or chunks, when it is full."""
        raise NotImplementedError


class Flashbax(Library):
    """The flat buffer, jitted, with its state donated. It stores a frame once."""

    def __init__(self, example: Rows, steps: int) -> None:
        import flashbax
        import jax

        super().__init__(example, steps)
        batch = min(BATCH, self.size)
        buffer = flashbax.make_flat_buffer(self.size, self.lanes, batch, True, self.lanes)
        self.state = buffer.init({name: example[name][0, 0] for name in self.names})
        self.write = jax.jit(
            lambda state, rows: buffer.add(state, jax.tree.map(lambda x: x.swapaxes(0, 1), rows)),
            donate_argnums=0,
        )
        self.read = jax.jit(lambda state, i: buffer.sample(state, jax.random.key(i)))
        self.ready: Callable[[Any], Any] = jax.block_until_ready
        self.draws = 0

    def add(self, rows: Rows) -> None:
        self.state = self.write(self.state, {name: rows[name] for name in self.names})

    def settle(self) -> None:
        self.ready(self.state)

    def sample(self) -> Any:
        self.draws += 1
        return self.ready(self.read(self.state, self.draws))

    def stored_bytes(self) -> int:
        return sum(x.nbytes for x in self.state.experience.values())


class Cpprb(Library):
    """With `next_of`, which stores a frame once. That needs one lane's steps in a row."""

    def __init__(self, example: Rows, steps: int) -> None:
        from cpprb import ReplayBuffer

        super().__init__(example, steps)
        step = {name: example[name][0, 0] for name in self.names}
        fields = {name: {"shape": x.shape or 1, "dtype": x.dtype} for name, x in step.items()}
        self.buffer = ReplayBuffer(self.size, fields, next_of="obs")
        self.step_bytes: int = sum(x.nbytes for x in step.values())

    def add(self, rows: Rows) -> None:
        # Its best case: a whole segment in one call, though lanes then pair with their neighbours.
        names = (*self.names, "next_obs")
        self.buffer.add(**{n: rows[n].reshape(-1, *rows[n].shape[2:]) for n in names})

    def sample(self) -> Any:
        return self.buffer.sample(BATCH)

    def stored_bytes(self) -> int:
        return int(self.size * self.step_bytes)  # It does not show its arrays.


class Sb3(Library):
    """Stable-Baselines3's `ReplayBuffer`, with the option that stores a frame once."""

    def __init__(self, example: Rows, steps: int) -> None:
        from gymnasium import spaces

        super().__init__(example, steps)

        def box(name: str) -> Any:
            return spaces.Box(0, 255, example[name].shape[2:], example[name].dtype.type)

        self.buffer = self.make(box, box("action") if example["action"].shape[2:] else None)

    def make(self, box: Callable[[str], Any], actions: Any) -> Any:
        from stable_baselines3.common.buffers import ReplayBuffer

        once: dict[str, Any] = {"optimize_memory_usage": True, "handle_timeout_termination": False}
        return ReplayBuffer(self.size, box("obs"), actions, "cpu", self.lanes, **once)

    def pair(self, rows: Rows, t: int) -> tuple[Any, Any]:
        return rows["obs"][t], rows["next_obs"][t]

    def add(self, rows: Rows) -> None:
        rewards = rows.get("reward", rows["done"])  # It keeps a float32 in any case.
        for t, row in enumerate(zip(rows["action"], rewards, rows["done"], strict=True)):
            self.buffer.add(*self.pair(rows, t), *row, [{}] * self.lanes)

    def sample(self) -> Any:
        return self.buffer.sample(BATCH)

    def stored_bytes(self) -> int:
        members = vars(self.buffer).values()
        arrays = (x for m in members for x in (m.values() if isinstance(m, dict) else [m]))
        return sum(x.nbytes for x in arrays if isinstance(x, np.ndarray))


class Sb3Her(Sb3):
    """Its `HerReplayBuffer`: `future`, 4 goals. The goal is a position, or else a single byte."""

    def __init__(self, example: Rows, steps: int) -> None:
        super().__init__(self._with_goals(example), steps)

    def make(self, box: Callable[[str], Any], actions: Any) -> Any:
        from gymnasium import spaces
        from stable_baselines3 import HerReplayBuffer

        goal = box("position")
        space = spaces.Dict(observation=box("obs"), achieved_goal=goal, desired_goal=goal)
        env: Any = SimpleNamespace(env_method=lambda _, a, g, *rest, **__: [(a == g).all(-1)])
        actions = spaces.Discrete(64) if actions is None else actions
        return HerReplayBuffer(self.size, space, actions, env, "cpu", n_envs=self.lanes)

    def pair(self, rows: Rows, t: int) -> tuple[Any, Any]:
        obs, after = (
            {
                "observation": rows[f"{when}obs"][t],
                "achieved_goal": rows[f"{when}position"][t],
                "desired_goal": rows["position"][t],
            }
            for when in ("", "next_")
        )
        return obs, after

    def add(self, rows: Rows) -> None:
        super().add(self._with_goals(rows))

    @staticmethod
    def _with_goals(rows: Rows) -> Rows:
        return dict.fromkeys(("position", "next_position"), rows["obs"][:, :, :1]) | dict(rows)


class TorchRl(Library):
    """A `LazyTensorStorage` with no next frame. A pair is read by two indices, a step apart."""

    def __init__(self, example: Rows, steps: int) -> None:
        from torchrl.data import ReplayBuffer

        super().__init__(example, steps)
        self.buffer = ReplayBuffer(storage=self.storage())

    def storage(self) -> Any:
        from torchrl.data import LazyTensorStorage

        return LazyTensorStorage(self.size)

    def add(self, rows: Rows) -> None:
        import torch
        from tensordict import TensorDict

        tensors = {name: torch.from_numpy(rows[name]).flatten(0, 1) for name in self.names}
        self.buffer.extend(TensorDict(tensors, batch_size=[rows["done"].size]))

    def sample(self) -> Any:
        import torch

        first = torch.randint(len(self.buffer) - self.lanes, (BATCH,))
        return self.buffer[torch.cat([first, first + self.lanes])]

    def stored_bytes(self) -> int:
        return int(self.buffer.storage[:].bytes())


class TorchRlCompressed(TorchRl):
    """A `CompressedListStorage`, given zstd: before Python 3.14 it would use the slower zlib.

    A step's bytes are one tensor, since each tensor costs it a kilobyte or so.
    """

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

    def add(self, rows: Rows) -> None:
        import torch

        columns = [rows[name].reshape(rows["done"].size, -1).view(np.uint8) for name in self.names]
        self.buffer.extend(torch.from_numpy(np.concatenate(columns, axis=1)))

    def stored_bytes(self) -> int:
        return int(self.buffer.storage.bytes())


class Peer(NamedTuple):
    """A library, set up for the least memory.

    Attributes:
        module: What must be installed for it.
        package: The same, as pip names it.
    """

    make: type[Library]
    module: str
    package: str
    settings: str


_SB3 = "stable_baselines3", "stable-baselines3"
PEERS = {
    "flashbax": Peer(Flashbax, "flashbax", "flashbax", "make_flat_buffer"),
    "cpprb": Peer(Cpprb, "cpprb", "cpprb", 'ReplayBuffer(next_of="obs")'),
    "SB3": Peer(Sb3, *_SB3, "ReplayBuffer(optimize_memory_usage=True)"),
    "SB3 HER": Peer(Sb3Her, *_SB3, "HerReplayBuffer, which keeps each frame twice"),
    "TorchRL": Peer(TorchRl, "torchrl", "torchrl", "LazyTensorStorage, no next frame"),
    "TorchRL compressed": Peer(
        TorchRlCompressed, "torchrl", "torchrl", "CompressedListStorage, zstd 3, one tensor a step"
    ),
}
