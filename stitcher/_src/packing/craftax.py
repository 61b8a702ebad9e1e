"""The lossless packings of Craftax's symbolic observations. They do not need Craftax installed."""

import re
from dataclasses import replace

from stitcher._src.packing.parts import Bits, Concat, OneHot, Packing, Raw, Repeat
from stitcher._src.packing.patched import Patched
from stitcher._src.packing.reorder import Reorder
from stitcher._src.packing.sparse import Sparse

# 9 x 11 tiles of block, item, 40 kinds of mob and light; then the inventory and the player.
_TILES, _TILE = 99, 37 + 5 + 40 + 1
_MAP = range(0, _TILES * _TILE, _TILE)
_SYMBOLIC = Reorder(
    [*(range(tile, tile + 37 + 5) for tile in _MAP), range(_TILE - 1, _MAP.stop, _TILE)],
    Concat(
        Repeat(_TILES, Concat(OneHot(37), OneHot(5))),
        Bits(_TILES),
        Sparse(_TILES * 40, ones=16),  # A level has room for 14 mobs and projectiles.
        Raw(51),
    ),
)
# The same with a bit for each mob on each tile, as stores of formats 1 and 2 have it.
_WIDE_SYMBOLIC = Concat(Repeat(_TILES, Concat(OneHot(37), OneHot(5), Bits(41))), Raw(51))

PACKINGS = {
    "Craftax-Symbolic-v1": _SYMBOLIC,
    # 7 x 9 tiles of block and 4 kinds of mob; then the inventory and the player.
    "Craftax-Classic-Symbolic-v1": Concat(Repeat(63, Concat(OneHot(17), Bits(4))), Raw(22)),
}


def packing(env_name: str) -> Packing:
    """The lossless packing of a Craftax environment's observation.

    Args:
        env_name: `"Craftax-Symbolic-v1"` or `"Craftax-Classic-Symbolic-v1"`.

    Raises:
        ValueError: No other environment has a lossless packing.
    """
    if (name := plain_name(env_name)) not in PACKINGS:
        known = " and ".join(map(repr, PACKINGS))
        raise ValueError(
            f"There is no lossless packing for {env_name!r}, only for {known}. Pixels can be "
            "stored unpacked, or rounded to 256 levels with pack=stitcher.packing.Uint8()."
        )
    return PACKINGS[name]


def kept_from(stored: object, ours: Packing) -> Packing:
    """Returns `ours`, or its wide form if the store uses that. Both decode to the same values."""
    wide = _widened(ours)
    return wide if wide.to_json() == stored else ours


def _widened(packing: Packing) -> Packing:
    if isinstance(packing, Patched):
        return replace(packing, packing=_widened(packing.packing))
    return _WIDE_SYMBOLIC if packing == _SYMBOLIC else packing


def plain_name(env_name: str) -> str:
    """The name with its version, and without `-AutoReset` or `-NoAutoReset`."""
    return re.sub(r"(-(No)?AutoReset)?(-v1)?$", "", env_name) + "-v1"
