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


class Stitcher(Library):
    """It relabels, as the two HER peers do: `future`, k=4, with a position as the goal."""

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


class Entry(NamedTuple):
    """One way to run a library.

    Attributes:
        make: Takes some rows and the steps of a lane. Ours also takes `env`.
        module: What must be installed for it.
        needs_packing: Whether it runs on the symbolic recordings alone, which have a packing.
        packed_input: Whether it is given Craftax's frames already packed, and not raw.
    """

    make: Callable[..., Library]
    module: str
    needs_packing: bool = False
    packed_input: bool = False


PACKED = {"needs_packing": True, "packed_input": True}
LIBRARIES = {
    "stitcher, no packing": Entry(Stitcher, "stitcher"),
    "stitcher, packs on the CPU": Entry(
        partial(Stitcher, packed=True), "stitcher", needs_packing=True
    ),
    "flashbax": Entry(Flashbax, "flashbax"),
    "cpprb": Entry(Cpprb, "cpprb"),
    "SB3 HER": Entry(Sb3Her, "stable_baselines3"),
    "TorchRL": Entry(TorchRl, "torchrl"),
    "TorchRL HER": Entry(TorchRlHer, "torchrl"),
    "TorchRL compressed": Entry(TorchRlCompressed, "torchrl"),
    "stitcher, unpacks on the CPU": Entry(partial(Stitcher, packed=True), "stitcher", **PACKED),
    "stitcher, batch stays packed": Entry(
        partial(Stitcher, packed=True, unpack=False), "stitcher", **PACKED
    ),
    "flashbax, batch stays packed": Entry(Flashbax, "flashbax", **PACKED),
    "cpprb, batch stays packed": Entry(Cpprb, "cpprb", **PACKED),
}
