"""The parts that packings are built from. `stitcher.packing` shows how they compose."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from stitcher._src.base.arrays import Array, DType, Ints, namespace
from stitcher._src.base.bits import from_bytes, to_bytes, to_words, word_dtype
from stitcher._src.base.checks import check_int

P = TypeVar("P", bound="type[Packing]")

_KINDS: dict[str, "type[Packing]"] = {}


def register(part: P) -> P:
    """Registers a part under its class name, so that a store's description can refer to it."""
    _KINDS[part.__name__] = part
    return part


class _Lookup(NamedTuple):
    """How to decode each column from the *cells*, which are the packed bytes as integers.

    A column is whether `cells[cell] & mask == match` or, where `mask` is 0, `cells[cell]` itself.
    """

    cell: Ints
    mask: Ints
    match: Ints

    @classmethod
    def of(cls, cell: ArrayLike, mask: ArrayLike = 0, match: ArrayLike = 0) -> Self:
        """The arguments broadcast, and are flattened."""
        return cls(*(x.astype(np.int64).ravel() for x in np.broadcast_arrays(cell, mask, match)))


class Packing(ABC):
    """The base class of all parts. Do not subclass it: a store saves its packing as data.

    The methods work on NumPy and JAX arrays alike. They see each value of `dtype` as a *word*,
    the unsigned integer with the same bits, so no NaN or signed zero is ever altered.

    Attributes:
        width: The number of columns, or `None` for the whole row.
    """

    width: int | None

    @property
    def lossless(self) -> bool:
        """Whether every value that is accepted comes back bit for bit."""
        return all(part.lossless for part in self._parts)

    @abstractmethod
    def nbytes(self, width: int, dtype: DType) -> int:
        """The packed size of `width` columns of `dtype`."""

    @abstractmethod
    def encode(self, words: Array, dtype: DType) -> Array:
        """Packs the `words` `[..., width]` of values of `dtype` into bytes `[..., nbytes]`."""

    def pack(self, words: Array, dtype: DType) -> tuple[Array, Array]:
        """Returns `encode`'s bytes and, per row, 1 + the first column that does not fit, or 0."""
        xp, data = namespace(words), self.encode(words, dtype)
        misfits = self.misfits(words, self.decode(data, words.shape[-1], dtype), dtype)
        first = misfits.argmax(axis=-1, keepdims=True)
        column = xp.where(xp.take_along_axis(misfits, first, axis=-1), first + 1, 0)
        return data, column[..., 0].astype(np.int32)

    def decode(self, data: Array, width: int, dtype: DType) -> Array:
        """Unpacks the bytes `data` `[..., nbytes]` into the words `[..., width]` of `dtype`.

        Every column is looked up in a small array of cells, in one pass. Joining the parts'
        own full-size results instead takes XLA four times as long on a CPU.
        """
        cells, xp = self._cells(data, width, dtype), namespace(data)
        cell, mask, match = self._plan(width)
        if mask.any() or not np.array_equal(cell, np.arange(width)):
            cells = xp.take(cells, cell, axis=-1, mode="clip")
            bits, value = (_last_axis(x.astype(cells.dtype), cells.ndim) for x in (mask, match))
            one = to_words(np.ones(1, dtype)).astype(cells.dtype)[0]
            cells = xp.where(bits == 0, cells, xp.where(cells & bits == value, one, 0))
        return cells.astype(word_dtype(dtype))

    def misfits(self, words: Array, restored: Array, dtype: DType) -> Array:
        """Returns a mask of the `words` `[..., width]` that do not fit, given `decode`'s result."""
        return words != restored

    def to_json(self) -> dict[str, Any]:
        """Returns the JSON description of this packing that a store saves."""
        return {"kind": type(self).__name__, **vars(self)}

    @property
    def _parts(self) -> list["Packing"]:
        groups = (x if isinstance(x, tuple) else [x] for x in vars(self).values())
        return [x for group in groups for x in group if isinstance(x, Packing)]

    @abstractmethod
    def _cells(self, data: Array, width: int, dtype: DType) -> Array:
        """The bytes as words, indices or groups of bits, in an integer type that holds them all."""

    def _plan(self, width: int) -> _Lookup:
        """By default, each column is a cell."""
        return _Lookup.of(np.arange(width))


class _Nested(Packing):
    """A part made of other parts. A subclass that only picks those is saved as its base class."""

    def to_json(self) -> dict[str, Any]:
        kind: Any = next(x for x in type(self).__mro__ if x in _KINDS.values())
        described = {x.name: _describe(getattr(self, x.name)) for x in fields(kind)}
        return {"kind": kind.__name__, **described}


@dataclass(frozen=True)
class _Simple(Packing):
    width: int | None = None

    def __post_init__(self) -> None:
        if self.width is not None:
            object.__setattr__(self, "width", check_int("width", self.width, 1))


@register
@dataclass(frozen=True)
class Raw(_Simple):
    """Columns that are kept as they are.

    Args:
        width: The number of columns. `None` is the whole row.
    """

    def nbytes(self, width: int, dtype: DType) -> int:
        return width * dtype.itemsize

    def encode(self, words: Array, dtype: DType) -> Array:
        return to_bytes(words)

    def _cells(self, data: Array, width: int, dtype: DType) -> Array:
        return _widen(from_bytes(data, word_dtype(dtype)), dtype)


@register
@dataclass(frozen=True)
class Bits(_Simple):
    """Columns that are each 0 or 1, as one bit each.

    Args:
        width: The number of columns. `None` is the whole row.
    """

    def nbytes(self, width: int, dtype: DType) -> int:
        return -(-width // 8)

    def encode(self, words: Array, dtype: DType) -> Array:
        return namespace(words).packbits(words != 0, axis=-1, bitorder="little")

    def _cells(self, data: Array, width: int, dtype: DType) -> Array:
        return _widen(data, dtype)

    def _plan(self, width: int) -> _Lookup:
        byte, bit = np.divmod(np.arange(width), 8)
        return _Lookup.of(byte, 1 << bit, 1 << bit)


@register
@dataclass(frozen=True)
class OneHot(_Simple):
    """Columns of which at most one is 1 and the others are 0, as an index (0 for none).

    Args:
        width: The number of columns. `None` is the whole row.
    """

    def nbytes(self, width: int, dtype: DType) -> int:
        return np.min_scalar_type(width).itemsize

    def encode(self, words: Array, dtype: DType) -> Array:
        width = words.shape[-1]
        ordinals = _last_axis(np.arange(1, width + 1).astype(np.min_scalar_type(width)), words.ndim)
        return to_bytes(((words != 0).astype(ordinals.dtype) * ordinals).max(-1, keepdims=True))

    def _cells(self, data: Array, width: int, dtype: DType) -> Array:
        return _widen(from_bytes(data, np.min_scalar_type(width)), dtype)

    def _plan(self, width: int) -> _Lookup:
        return _Lookup.of(0, 2**32 - 1, np.arange(1, width + 1))


@register
@dataclass(frozen=True)
class Uint8(_Simple):
    """Floats from `low` to `high`, each as the nearest of 256 levels. This part is lossy.

        level = round(255 * (x - low) / (high - low))

    A value changes by at most `error_bound`, plus the rounding of its own dtype. NaN and values
    outside the range are refused.

    Args:
        width: The number of columns. `None` is the whole row.
        low: The value of level 0.
        high: The value of level 255.
    """

    _: KW_ONLY
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(f"Uint8 needs finite low < high, not {self.low} and {self.high}.")
        object.__setattr__(self, "low", float(self.low))
        object.__setattr__(self, "high", float(self.high))

    @property
    def lossless(self) -> bool:
        return False

    @property
    def error_bound(self) -> float:
        """Half the distance between two levels."""
        return (self.high - self.low) / 510

    def nbytes(self, width: int, dtype: DType) -> int:
        if dtype.kind in "biuc":
            raise ValueError(f"Uint8 packs real floats, not {dtype.name}. Leave it unpacked.")
        return width

    def encode(self, words: Array, dtype: DType) -> Array:
        xp = namespace(words)
        values = xp.where(self.misfits(words, words, dtype), self.low, self._values(words, dtype))
        levels = xp.round((values - self.low) * (255 / (self.high - self.low)))
        return xp.clip(levels, 0, 255).astype(np.uint8)

    def misfits(self, words: Array, restored: Array, dtype: DType) -> Array:
        values = self._values(words, dtype)
        low, high = np.array([self.low, self.high]).astype(dtype).astype(values.dtype)
        fits: Array = (values >= low) & (values <= high)
        return ~fits

    def _cells(self, data: Array, width: int, dtype: DType) -> Array:
        # A table, since arithmetic would round differently on the host and on each device.
        levels = to_words(np.linspace(self.low, self.high, 256).astype(dtype))
        return namespace(data).take(_widen(levels, dtype), data, mode="clip")

    @staticmethod
    def _values(words: Array, dtype: DType) -> Array:
        return words.view(dtype).astype(dtype if dtype.itemsize > 4 else np.float32)


@register
@dataclass(frozen=True, init=False)
class Concat(_Nested):
    """Several packings, side by side.

    Args:
        parts: They take consecutive columns, in order. Each must state its width.
    """

    parts: tuple[Packing, ...]

    def __init__(self, *parts: Packing) -> None:
        if not parts:
            raise ValueError("Concat needs at least one part.")
        object.__setattr__(self, "parts", parts)
        object.__setattr__(self, "width", sum(map(_stated_width, parts)))

    def nbytes(self, width: int, dtype: DType) -> int:
        return sum(part.nbytes(_stated_width(part), dtype) for part in self.parts)

    def encode(self, words: Array, dtype: DType) -> Array:
        pieces = [part.encode(words[..., at], dtype) for part, at in self._columns()]
        return namespace(words).concatenate(pieces, axis=-1)

    def misfits(self, words: Array, restored: Array, dtype: DType) -> Array:
        if self.lossless:
            return super().misfits(words, restored, dtype)
        pieces = [p.misfits(words[..., at], restored[..., at], dtype) for p, at in self._columns()]
        return namespace(words).concatenate(pieces, axis=-1)

    def _cells(self, data: Array, width: int, dtype: DType) -> Array:
        pieces, start = [], 0
        for part in self.parts:
            stop = start + part.nbytes(_stated_width(part), dtype)
            pieces.append(part._cells(data[..., start:stop], _stated_width(part), dtype))
            start = stop
        return namespace(data).concatenate(pieces, axis=-1)

    def _plan(self, width: int) -> _Lookup:
        plans, cells = [], 0
        for part in self.parts:
            cell, mask, match = part._plan(_stated_width(part))
            plans.append(_Lookup.of(cells + cell, mask, match))
            cells += int(cell.max()) + 1
        return _Lookup(*np.concatenate(plans, axis=1))

    def _columns(self) -> Iterator[tuple[Packing, slice]]:
        start = 0
        for part in self.parts:
            yield part, slice(start, start := start + _stated_width(part))


@register
@dataclass(frozen=True)
class Repeat(_Nested):
    """One packing several times over, as for the tiles of a map.

    The bytes are stored as planes: the first byte of every tile, then the second, and so on.
    That puts like values together, which compresses better.

    Args:
        count: The number of tiles, which lie one after the other in the row.
        part: The packing of one tile. It must state its width.
    """

    count: int
    part: Packing

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", check_int("count", self.count, 1))
        object.__setattr__(self, "width", self.count * _stated_width(self.part))

    def nbytes(self, width: int, dtype: DType) -> int:
        return self.count * self.part.nbytes(width // self.count, dtype)

    def encode(self, words: Array, dtype: DType) -> Array:
        return _merge(self.part.encode(self._tiles(words), dtype).swapaxes(-1, -2))

    def misfits(self, words: Array, restored: Array, dtype: DType) -> Array:
        return _merge(self.part.misfits(self._tiles(words), self._tiles(restored), dtype))

    def _cells(self, data: Array, width: int, dtype: DType) -> Array:
        planes = data.reshape(*data.shape[:-1], data.shape[-1] // self.count, self.count)
        cells = self.part._cells(planes.swapaxes(-1, -2), width // self.count, dtype)
        return _merge(cells.swapaxes(-1, -2))

    def _plan(self, width: int) -> _Lookup:
        cell, mask, match = self.part._plan(width // self.count)
        tile = np.arange(self.count)[:, None]
        return _Lookup.of(cell * self.count + tile, mask, match)

    def _tiles(self, words: Array) -> Array:
        return words.reshape(*words.shape[:-1], self.count, words.shape[-1] // self.count)


def from_json(description: dict[str, Any]) -> Packing:
    """Rebuilds a packing from a store's JSON description.

    Args:
        description: What `Packing.to_json` gave.
    """
    values = {name: _restore(x) for name, x in description.items()}
    kind = _KINDS[values.pop("kind")]
    return Concat(*values["parts"]) if kind is Concat else kind(**values)


def check_built_in(packing: Packing) -> None:
    """Raises a `TypeError` unless `from_json` brings back a packing that acts like this one."""
    kind = _KINDS.get(packing.to_json()["kind"])
    methods = ("nbytes", "encode", "decode", "_cells", "_plan", "to_json")
    if not kind or any(getattr(type(packing), name) is not getattr(kind, name) for name in methods):
        raise TypeError(
            f"{type(packing).__name__} is a subclass of a packing. A store holds no code, so "
            "nobody could open it. Build the packing from the parts in stitcher.packing, in a "
            "function if it needs a name."
        )
    for part in packing._parts:
        check_built_in(part)


def check_packing(packing: Packing, label: str, row_shape: tuple[int, ...], dtype: object) -> None:
    """Raises a `ValueError` unless `packing` can pack rows of this shape and dtype."""
    width = math.prod(row_shape)
    if packing.width not in (None, width):
        raise ValueError(
            f"{label} has rows of shape {row_shape}, or {width} columns, but its packing covers "
            f"{packing.width}. Use the packing of this environment."
        )
    if not isinstance(dtype, np.dtype) or dtype.kind == "c":
        raise ValueError(f"{label} is {dtype}, which cannot be packed. Leave it out of `pack`.")
    try:
        packing.nbytes(width, dtype)
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None


def _describe(value: object) -> object:
    """A field of a part as JSON."""
    if isinstance(value, tuple):
        return list(map(_describe, value))
    if isinstance(value, range):
        return [value.start, value.stop, value.step]
    return value.to_json() if isinstance(value, Packing) else value


def _restore(value: object) -> Any:
    """The inverse of `_describe`."""
    if isinstance(value, list):
        return [range(*x) if isinstance(x, list) else _restore(x) for x in value]
    return from_json(value) if isinstance(value, dict) else value


def _widen(cells: Array, dtype: DType) -> Array:
    return cells.astype(f"u{max(dtype.itemsize, 4)}")


def _last_axis(x: Array, ndim: int) -> Array:
    return x.reshape(*[1] * (ndim - 1), len(x))


def _merge(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _stated_width(part: Packing) -> int:
    if isinstance(part, _KINDS["Patched"]):
        raise ValueError(
            "Patched must be the outermost part. Write Patched(Concat(...), slots), with plain "
            "parts inside."
        )
    if not isinstance(part, Packing) or part.width is None:
        raise ValueError(
            f"Inside Concat and Repeat, give parts with a width, like Bits(8): {part!r}"
        )
    return part.width
