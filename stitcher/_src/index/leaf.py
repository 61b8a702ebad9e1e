"""One array of a segment: how it is stored, or derived. JAX is imported only for PRNG keys."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from stitcher._src.base.arrays import DType, HostArray, Key
from stitcher._src.base.bits import from_words, word_dtype
from stitcher._src.packing import parts
from stitcher._src.packing.parts import Packing
from stitcher._src.packing.patched import Patched, slot_bytes

if TYPE_CHECKING:
    from stitcher._src.packing.derived import Recipe


@dataclass(frozen=True)
class Leaf:
    """One array of a segment.

    Attributes:
        label: How an error names it, as in `obs['map']`.
        name: Its name in the store, such as `obs.map`, with unsafe characters replaced.
        shape: The shape of one row.
        dtype: A dtype's name, or `key<impl>` for PRNG keys.
        auto: Whether its packing, or its lack of one, is planned from the store's first segment.
    """

    label: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    packing: Packing | None = None
    auto: bool = False

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        packing = parts.from_json(entry["packing"]) if entry["packing"] else None
        shape, auto = tuple(entry["shape"]), bool(entry.get("auto"))
        return cls(entry["label"], entry["array"], shape, entry["dtype"], packing, auto)

    def to_json(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"label": self.label, "array": self.name, "shape": list(self.shape)}
        entry |= {"dtype": self.dtype, "packing": self.packing and self.packing.to_json()}
        return entry | ({"auto": True} if self.auto else {})

    @cached_property
    def steps_array(self) -> str:
        """The name of its Zarr array of steps. docs/format.md says what each array holds."""
        return f"steps/{self.name}"

    @cached_property
    def final_array(self) -> str:
        return f"final/{self.name}"

    @cached_property
    def strips_array(self) -> str:
        return f"strips/{self.name}"

    @cached_property
    def tails_array(self) -> str:
        return f"tails/{self.name}"

    @property
    def patches_array(self) -> str:
        return f"patches/{self.name}"

    @property
    def recurrent_array(self) -> str:
        return f"state/{self.name}"

    @cached_property
    def patched(self) -> Patched | None:
        """Its packing if that is `Patched`, and else `None`."""
        return self.packing if isinstance(self.packing, Patched) else None

    @property
    def slots(self) -> int:
        """How many outliers a row has room for."""
        return min(self.patched.slots, math.prod(self.shape)) if self.patched else 0

    @property
    def slot_bytes(self) -> int:
        """The size of the slot for one outlier."""
        return slot_bytes(math.prod(self.shape), self.host_dtype)

    @cached_property
    def may_vary(self) -> bool:
        """Whether the form of its packed rows depends on the data."""
        return self.auto or self.patched is not None

    @cached_property
    def key_impl(self) -> str | None:
        """For PRNG keys, the name of their generator."""
        return self.dtype[4:-1] if self.dtype.startswith("key<") else None

    @cached_property
    def host_shape(self) -> tuple[int, ...]:
        """The shape of a row in NumPy, where a PRNG key is its key data."""
        if not self.key_impl:
            return self.shape
        from stitcher._src.base.dtypes import key_data_shape

        return (*self.shape, *key_data_shape(self.key_impl))

    @cached_property
    def host_dtype(self) -> DType:
        if self.key_impl:
            return np.dtype(np.uint32)
        if self.dtype not in np.sctypeDict:
            import ml_dtypes  # noqa: F401  # It teaches NumPy "bfloat16", and can take a second.
        return np.dtype(self.dtype)

    @cached_property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of a row in Zarr."""
        if self.packing:
            return (self.packing.nbytes(math.prod(self.shape), self.host_dtype),)
        return self.host_shape

    @cached_property
    def stored_dtype(self) -> DType:
        """The dtype in Zarr, which has no bfloat16 or float8: those are stored as unsigned ints."""
        dtype = np.dtype(np.uint8) if self.packing else self.host_dtype
        return dtype if issubclass(dtype.type, np.number | np.bool_) else word_dtype(dtype)

    @cached_property
    def raw_bytes(self) -> int:
        """The size of one row as the user gave it."""
        return math.prod(self.host_shape) * self.host_dtype.itemsize

    @cached_property
    def stored_bytes(self) -> int:
        """The size of one row after packing, and before compression."""
        return math.prod(self.stored_shape) * self.stored_dtype.itemsize

    @cached_property
    def zero_bytes_are_zeros(self) -> bool:
        """Whether a stored row of zero bytes unpacks to zeros. With `Uint8(low=-1)` it does not."""
        return not self.to_numpy(self.stored_zeros()).any()

    def stored_zeros(self, *leading: int) -> HostArray:
        """Stored rows of zero bytes, with these leading axes."""
        return np.zeros((*leading, *self.stored_shape), self.stored_dtype)

    def to_numpy(self, rows: HostArray) -> HostArray:
        """Unpacks stored rows to the user's dtype and shape. PRNG keys come as their key data."""
        if not self.packing:
            return rows.view(self.host_dtype)
        words = self.packing.decode(rows, math.prod(self.shape), self.host_dtype)
        return np.reshape(from_words(words, self.host_dtype), (*rows.shape[:-1], *self.shape))


@dataclass(frozen=True, kw_only=True)
class DerivedLeaf(Leaf):
    """An array at a top-level `key` of the `field` `obs` or `goal`, which is never stored.

    Attributes:
        function: The name of the function that computes it, for messages only.
        recipe: The traced function, once the user has given it.
    """

    field: str
    key: Key
    function: str
    recipe: "Recipe | None" = None

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        field, key, function = str(entry["field"]), entry["key"], str(entry["function"])
        if field not in ("obs", "goal") or not isinstance(key, str | int):
            raise ValueError(f"{field}[{key!r}] cannot be derived")
        label, shape = f"{field}[{key!r}]", tuple(map(int, entry["shape"]))
        return cls(label, label, shape, entry["dtype"], field=field, key=key, function=function)

    def to_json(self) -> dict[str, Any]:
        entry = {"field": self.field, "key": self.key, "function": self.function}
        return entry | {"shape": list(self.shape), "dtype": self.dtype}

    def checked_recipe(self) -> "Recipe":
        """Returns the recipe, or raises a `ValueError` that names the missing function."""
        if self.recipe is None:
            raise ValueError(
                f"{self.label} is not stored: it is derived by {self.function}, and a store runs "
                f"no code. Pass derive={{{self.key!r}: that function}}, or --derive "
                f"{self.key}=MODULE:NAME to a command. A reader can also leave the key out, with "
                "None in place of the function."
            )
        return self.recipe
