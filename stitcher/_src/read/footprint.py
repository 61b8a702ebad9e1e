"""Works out the host memory that a batch needs, to refuse one that cannot fit before it is read."""

from collections.abc import Iterable

import jax

from stitcher._src.base.units import format_bytes
from stitcher._src.device import memory
from stitcher._src.index.schema import Field, Leaf, Schema
from stitcher._src.read.request import BatchSpec

ALWAYS_FITS = 2**26  # For less, the system need not be asked.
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


def bytes_a_row(schema: Schema, goal_field: Field | None, spec: BatchSpec, *, unpack: bool) -> int:
    """The peak memory for each row of a batch. Measured peaks were 0.5 to 1.3 times this."""
    obs, length = schema.obs.leaves, spec.length or 1
    goal = goal_field.leaves if goal_field else ()
    rest = schema.leaves[len(obs) :]
    read = (length + spec.stack) * _read(obs) + length * _read(rest) + _read(goal)
    indices = _ROW_BYTES
    if not spec.is_plain:
        indices += (length + 1) * (_STEP_BYTES + spec.stack * _FRAME_BYTES)
    if jax.default_backend() != "cpu":  # The rest is the device's, and JAX refuses it at once.
        return read + indices

    frames = spec.stack * (length + 1 if spec.window else 2)
    made = frames * sum(x.raw_bytes for x in obs if not x.packing) if spec.stack > 1 else 0
    if unpack:
        frames += frames if spec.window else spec.stack  # Scratch, on some versions of JAX.
        made += frames * _unpacked(obs) + _unpacked(goal)
        made += frames * _derived(schema.obs) + (_derived(goal_field) if goal_field else 0)
        made += (length if spec.window else 1) * _unpacked(rest)
    return read + max(indices, made)


def _read(leaves: Iterable[Leaf]) -> int:
    return sum(x.stored_bytes * (2 if x.stored_bytes <= _SMALL_ROW_BYTES else 1) for x in leaves)


def _unpacked(leaves: Iterable[Leaf]) -> int:
    """Other leaves reach the batch as they were read."""
    return sum(leaf.raw_bytes for leaf in leaves if leaf.packing)


def _derived(field: Field) -> int:
    return sum(leaf.raw_bytes for leaf in field.derived)
