"""Quantities as people read them."""


def format_bytes(nbytes: float) -> str:
    """Bytes in three digits, as in "33.1 kB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} PB"
