"""The lossless packings of Craftax's symbolic observations. They do not need Craftax installed."""

import re

from stitcher._src.packing.parts import Bits, Concat, OneHot, Packing, Raw, Repeat

PACKINGS = {
    # 9 x 11 tiles of block, item, 40 kinds of mob and light; then the inventory and the player.
    "Craftax-Symbolic-v1": Concat(Repeat(99, Concat(OneHot(37), OneHot(5), Bits(41))), Raw(51)),
    # 7 x 9 tiles of block and 4 kinds of mob; then the same.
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


def plain_name(env_name: str) -> str:
    """The name with its version, and without `-AutoReset` or `-NoAutoReset`."""
    return re.sub(r"(-(No)?AutoReset)?(-v1)?$", "", env_name) + "-v1"
