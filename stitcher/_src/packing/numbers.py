"""Parts for columns that take few values: small integers, and floats on a grid."""

import functools
import numbers
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass

import numpy as np

from stitcher._src.base.arrays import Array, DType, HostArray, namespace
from stitcher._src.base.bits import from_bytes, from_words, to_bytes, to_words
from stitcher._src.base.checks import check_int
from stitcher._src.packing.parts import _last_axis, _merge, _Simple, _widen, register

_MAX_LOW = 2**23  # Every level is then exact as a float32.
_MAX_DIVISOR = 2**16


@dataclass(frozen=True)
class _Levels(_Simple):
    """Each column is an integer *level*, and is stored modulo `2**bits`. So zeros stay zeros."""

    _: KW_ONLY
    bits: int = 8
    low: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits not in (2, 4, 8, 16):
            raise ValueError(f"bits must be 2, 4, 8 or 16, not {self.bits!r}. For 1, use Bits.")
        object.__setattr__(self, "bits", int(self.bits))
        object.__setattr__(self, "low", check_int("low", self.low, -_MAX_LOW, _MAX_LOW))

    def nbytes(self, width: int, dtype: DType) -> int:
        return -(-width * self.bits // 8)

    def encode(self, words: Array, dtype: DType) -> Array:
        xp, levels = namespace(words), self._levels(from_words(words, dtype))
        if self.bits == 16:
            return to_bytes(levels.astype(np.uint16))
        codes = levels.astype(np.uint8)
        if self.bits == 8:
            return codes
        each = 8 // self.bits
        padding = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % each)]
        codes = xp.pad(codes & np.uint8(2**self.bits - 1), padding)
        shifted = [codes[..., i::each] << np.uint8(i * self.bits) for i in range(each)]
        return functools.reduce(xp.bitwise_or, shifted)

    def _cells(self, data: Array, width: int, dtype: DType) -> Array:
        codes = from_bytes(data, np.uint16) if self.bits == 16 else data
        if self.bits < 8:
            shifts = _last_axis(np.arange(0, 8, self.bits, dtype=np.uint8), data.ndim + 1)
            codes = _merge(data[..., None] >> shifts)[..., :width] & np.uint8(2**self.bits - 1)
        # A table, since arithmetic would round differently on the host and on each device.
        levels = self.low + (np.arange(2**self.bits) - self.low) % 2**self.bits
        with np.errstate(all="ignore"):
            table = _widen(to_words(self._values(levels, dtype)), dtype)
        return namespace(data).take(table, codes, mode="clip")

    def _nearest(self, values: Array, scale: float) -> Array:
        """The level nearest to each float times `scale`, or 0 if that is out of range."""
        xp, wide = namespace(values), np.float64 if values.dtype.itemsize > 4 else np.float32
        with np.errstate(all="ignore"):
            levels = xp.rint(xp.multiply(values.astype(wide), wide(scale)))
            fits = (levels >= self.low) & (levels < self.low + 2**self.bits)
        return xp.where(fits, levels, 0).astype(np.int32)

    @abstractmethod
    def _levels(self, values: Array) -> Array:
        """Returns the level of each value, as an integer of which only the lowest `bits` count."""

    @abstractmethod
    def _values(self, levels: HostArray, dtype: DType) -> HostArray:
        """Returns the value that each level stands for."""


@register
@dataclass(frozen=True)
class Integers(_Levels):
    """Whole numbers from `low` to `low + 2**bits - 1`, in any dtype, floats too.

    Args:
        width: The number of columns. `None` is the whole row.
        bits: The bits per column: 2, 4, 8 or 16.
        low: The smallest number.
    """

    def _levels(self, values: Array) -> Array:
        return values if values.dtype.kind in "biu" else self._nearest(values, 1)

    def _values(self, levels: HostArray, dtype: DType) -> HostArray:
        return levels.astype(dtype)


@register
@dataclass(frozen=True)
class Grid(_Levels):
    """Floats `k / divisor`, for whole numbers `k` from `low` to `low + 2**bits - 1`.

    Unlike `Uint8`, it rounds nothing: a float that is off the grid by one bit does not fit.

    Args:
        width: The number of columns. `None` is the whole row.
        bits: The bits per column: 2, 4, 8 or 16.
        low: The smallest `k`.
        divisor: Such as 255 for pixels, or 10 for tenths.
        multiply: Whether the floats were computed as `k * (1 / divisor)` in their own dtype, which
            rounds differently. XLA compiles a division by a constant to that form.
    """

    _: KW_ONLY
    divisor: float = 255
    multiply: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        divisor: object = self.divisor
        if not isinstance(divisor, numbers.Real) or not 1 <= float(divisor) <= _MAX_DIVISOR:
            raise ValueError(f"divisor must be a number from 1 to {_MAX_DIVISOR}, not {divisor!r}.")
        if self.multiply not in (False, True):
            raise ValueError(f"multiply must be True or False, not {self.multiply!r}.")
        object.__setattr__(self, "divisor", float(divisor))
        object.__setattr__(self, "multiply", bool(self.multiply))

    def nbytes(self, width: int, dtype: DType) -> int:
        if dtype.kind in "biuc":
            raise ValueError(f"Grid packs real floats, not {dtype.name}. Use Integers.")
        return super().nbytes(width, dtype)

    def _levels(self, values: Array) -> Array:
        step = self._step(values.dtype) if self.multiply else 0
        return self._nearest(values, 1 / step if step else self.divisor)

    def _values(self, levels: HostArray, dtype: DType) -> HostArray:
        if not self.multiply:
            return (levels / self.divisor).astype(dtype)
        return (levels.astype(dtype).astype(np.float64) * self._step(dtype)).astype(dtype)

    def _step(self, dtype: DType) -> float:
        """Returns `1 / divisor` rounded to `dtype`. In bfloat16, 255 steps overshoot by one."""
        with np.errstate(all="ignore"):
            return float(np.array(1 / self.divisor).astype(dtype))
