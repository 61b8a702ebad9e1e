"""Works out the host memory that a batch needs, to refuse one that cannot fit before it is read."""

from collections.abc import Iterable

import jax

from stitcher._src.base.units import format_bytes
from stitcher._src.device import memory
from stitcher._src.index.schema import Leaf
from stitcher._src.read.contents import Contents
from stitcher._src.read.request import BatchSpec

ALWAYS_FITS = 2**26  # Smaller batches skip the check of free memory.
_SMALL_ROW_BYTES = 2**13  # Such rows are cut out of chunks, and copied once more for the device.
# The indices and flags of one row, of one step of a sequence and of one stacked frame, as measured.
_ROW_BYTES, _STEP_BYTES, _FRAME_BYTES = 500, 300, 12


def check_fits(rows: int, spec: BatchSpec, row_bytes: int) -> None:
    """Raises a `ValueError` if a batch cannot fit in memory."""
    if (needed := rows * row_bytes) > (room := memory.room()):
        steps = f" of {spec.length:,} steps" * (spec.length != 1)
        stacks = f", with stacks of {spec.stack:,}," * (spec.stack > 1)
        raise ValueError(
            f"A batch of {rows:,} rows{steps}{stacks} needs about {needed:,} bytes "
            f"({format_bytes(needed)}) of memory, and this process has room for "
            f"{format_bytes(room)}. Draw smaller batches or shorter windows, or pass unpack=False "
            "if the observations are packed or derived."
        )


def bytes_a_row(contents: Contents, spec: BatchSpec, *, unpack: bool, on_host: bool) -> int:
    """The peak memory for each row of a batch. Measured peaks were 0.5 to 1.3 times this."""

    def stored(*names: str) -> list[Leaf]:
        fields = (contents.leaves(name) for name in names if name in contents.fields)
        return list({x.name: x for leaves in fields for x in leaves if x}.values())

    def derived(*names: str) -> int:
        fields = {name: contents.fields[name].derived for name in names if name in contents.fields}
        leaves = {x for name, each in fields.items() for x in each if x.name in contents.read[name]}
        return sum(leaf.raw_bytes for leaf in leaves)

    obs, length = stored("obs", "next_obs"), spec.length or 1
    goal = [leaf for x in contents.goals for leaf in stored(x.key) * x.stack]
    rest = stored("action", "reward", "goal", "extras")
    read = (length + spec.stack) * _read(obs) + length * _read(rest) + _read(goal)
    indices = _ROW_BYTES
    if not spec.is_plain:
        indices += (length + 1) * (_STEP_BYTES + spec.stack * _FRAME_BYTES)
    if not on_host and jax.default_backend() != "cpu":
        return read + indices  # The rest is device memory, which JAX checks itself.

    frames = spec.stack * (length + 1 if spec.window else 2)
    made = frames * sum(x.raw_bytes for x in obs if not x.packing) if spec.stack > 1 else 0
    if unpack:
        frames += frames if spec.window else spec.stack  # Scratch, on some versions of JAX.
        made += frames * _unpacked(obs) + _unpacked(goal)
        made += frames * derived("obs", "next_obs")
        made += sum(derived(x.key) * x.stack for x in contents.goals)
        made += (length if spec.window else 1) * _unpacked(rest)
    return read + max(indices, made)


def _read(leaves: Iterable[Leaf]) -> int:
    return sum(x.stored_bytes * (2 if x.stored_bytes <= _SMALL_ROW_BYTES else 1) for x in leaves)


def _unpacked(leaves: Iterable[Leaf]) -> int:
    """Returns the unpacked bytes of the packed leaves. Other leaves need no further memory."""
    return sum(leaf.raw_bytes for leaf in leaves if leaf.packing)
