"""The arguments of a buffer that decide what is written, checked."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Literal, TypeAlias, TypeVar, get_args

from stitcher._src.base.arrays import DType, Ints, Key, PyTree
from stitcher._src.base.checks import check_choice, check_int
from stitcher._src.base.segment import Autoreset
from stitcher._src.index.chunking import Chunking, CodecChoice
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.packing.craftax import kept_from
from stitcher._src.packing.derived import Derive, check_derive
from stitcher._src.packing.parts import Packing
from stitcher._src.relabel.relabeler import Relabeler, check_relabeler
from stitcher_storage import floor_pow2

Time = TypeVar("Time", int, Ints)

AUTO: Final = "auto"
Choice: TypeAlias = Packing | Literal["auto"]


@dataclass
class Settings:
    """A buffer's checked arguments. `EpisodeBuffer` documents each.

    Attributes:
        packings: Each packing in `pack`, by the keys that lead to its leaf in `obs`. Those of
            `"auto"` may lead to a subtree.
        functions: `derive`, as a dict.
    """

    capacity: int
    autoreset: Autoreset
    relabel: Relabeler | None
    pack: PyTree = None
    max_bytes: int | None = None
    chunk_steps: int | None = None
    keep_checkpoints: int | None = None
    derive: Derive | None = None
    patch_slots: int | None = None
    codec: CodecChoice = "auto"
    shrink: bool = False
    check_final_obs: bool = True
    packings: dict[tuple[Key, ...], Choice] = field(init=False)
    functions: Derive = field(init=False)

    def __post_init__(self) -> None:
        self.capacity = check_int("capacity", self.capacity, 1)
        check_choice("autoreset", self.autoreset, get_args(Autoreset))
        check_choice("codec", self.codec, get_args(CodecChoice))
        if self.max_bytes is not None:
            self.max_bytes = check_int("max_bytes", self.max_bytes, 4096)
        if self.chunk_steps is not None:
            self.chunk_steps = check_int("chunk_steps", self.chunk_steps, 1, 4096)
            if self.chunk_steps.bit_count() != 1:
                raise ValueError(f"chunk_steps must be a power of two, not {self.chunk_steps}.")
        if self.keep_checkpoints is not None:
            self.keep_checkpoints = check_int("keep_checkpoints", self.keep_checkpoints, 0)
        if self.patch_slots is not None:
            self.patch_slots = check_int("patch_slots", self.patch_slots, 1)
        check_relabeler(self.relabel)
        self.functions = check_derive(self.derive, may_leave_out=False)
        self.packings = dict(_packings(self.pack, ()))

    @property
    def remap_dtype(self) -> DType | None:
        return self.relabel.remap_dtype if self.relabel else None

    @property
    def chunking(self) -> Chunking:
        return Chunking(self.codec, self.chunk_steps)

    @property
    def checkpoints_to_keep(self) -> int:
        """Two by default, since a job can die before it has saved its newest token."""
        return 2 if self.keep_checkpoints is None else self.keep_checkpoints

    def oldest_in_capacity(self, lanes: int, time: Time) -> Time:
        """Returns the first step that the capacity keeps at `time`. It advances in blocks."""
        steps = -(-self.capacity // lanes)
        block = floor_pow2(steps // 8)
        return (time - steps) // block * block

    def oldest_kept(self, snapshot: Snapshot, time: Time) -> Time:
        """`oldest_in_capacity` for a store. With uneven lanes, both times are ticks."""
        if not (strips := snapshot.strips):
            return self.oldest_in_capacity(snapshot.schema.lanes, time)
        rows = self.oldest_in_capacity(1, time - strips.even_steps)
        return strips.tick_after(strips.even_rows + rows)

    def to_json(self) -> dict[str, Any]:
        """The settings that decide what a store's bytes mean, and so can never change."""
        packings = sorted(self.packings.items(), key=lambda item: repr(item[0]))
        pack = [[list(keys), x if isinstance(x, str) else x.to_json()] for keys, x in packings]
        return {
            "autoreset": self.autoreset,
            "strategy": self.relabel.strategy_name if self.relabel else None,
            "k": self.relabel.k if self.relabel else None,
            "pack": pack or None,
        }

    def keep_stored_packings(self, stored: Mapping[str, Any]) -> None:
        """Adopts the store's wide Craftax packing where `pack` has the equivalent compact one."""
        for keys, description in stored["pack"] or ():
            if isinstance(ours := self.packings.get(tuple(keys)), Packing):
                self.packings[tuple(keys)] = kept_from(description, ours)

    def keep_stored_checkpoints(self, count: int) -> None:
        """Unless `keep_checkpoints` was given, keeps at least the store's `count` checkpoints."""
        if self.keep_checkpoints is None:
            self.keep_checkpoints = max(count, self.checkpoints_to_keep)

    def check_continues(self, stored: Mapping[str, Any], *, any_goals: bool) -> None:
        """Raises a `ValueError` that names the first setting that differs from a store's.

        Args:
            any_goals: Whether the strategy and `k` may differ.
        """
        for name, value in self.to_json().items():
            if stored[name] != value and not (any_goals and name in ("strategy", "k")):
                what = "packing (pack=)" if name == "pack" else name
                raise ValueError(
                    f"The store was written with the {what} {stored[name]!r}, but this buffer has "
                    f"{value!r}. Resume with the same {what}, or start a store on a new path."
                )

    def check_lanes(self, lanes: int) -> None:
        if self.capacity < lanes:
            raise ValueError(
                f"capacity={self.capacity} is less than one step of {lanes} lanes. It counts steps "
                "over all environments: make it the lanes times a few episode lengths."
            )


def _packings(pack: PyTree, keys: tuple[Key, ...]) -> Iterator[tuple[tuple[Key, ...], Choice]]:
    if isinstance(pack, Packing):
        yield keys, pack
    elif isinstance(pack, str) and pack == AUTO:
        yield keys, AUTO
    elif isinstance(pack, Mapping):
        for key, value in pack.items():
            yield from _packings(value, (*keys, key))
    elif isinstance(pack, tuple | list):
        names = getattr(pack, "_fields", range(len(pack)))
        yield from _packings(dict(zip(names, pack, strict=True)), keys)
    elif pack is not None:
        raise TypeError(
            'pack must be a packing, such as stitcher.craftax.packing(env_name), or "auto", or a '
            f"dict of those by key of obs, not {pack!r}."
        )
