"""How the kernel's C is built and loaded. It needs no NumPy, since an install runs it alone."""

import ctypes
import hashlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).parent
FILE = FOLDER / "libkernel.so"
FLAGS = ("-std=c11", "-O2", "-shared", "-pthread", "-fPIC", "-fvisibility=hidden")


def build(compiler: Sequence[str], target: Path = FILE) -> None:
    """Compiles the library. `compiler` is a command, with any further flags."""
    sources, digest = sorted(FOLDER.glob("*.c")), f"-DSOURCE_DIGEST={_digest()}"
    subprocess.run([*compiler, *FLAGS, digest, *sources, "-o", target], check=True)


def load(kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """Loads the library. It refuses one built from other source, whose structs may differ."""
    fix = "Install episode-stitcher again with pip, which builds it: `pip install -e .` in a clone."
    try:
        library = kind(os.fspath(FILE))
    except OSError as error:
        raise ImportError(f"The compiled kernel cannot be loaded: {error}. {fix}") from error
    if library.source_digest() != _digest():
        raise ImportError(f"{FILE} was built from another version of the C beside it. {fix}")
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    for name, result, arguments in (
        ("encode_scratch", number, [pointer]),
        ("encode", None, [pointer, pointer, number, number, number, pointer, pointer, pointer]),
        ("decode", ctypes.c_bool, [pointer, pointer, pointer, number, pointer]),
        ("fetch", None, [pointer, number, pointer, number, pointer, pointer, number]),
        ("gather_scratch", number, [number, number]),
        ("gather", ctypes.c_int, [pointer, number, number, pointer, number]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _digest() -> int:
    source = b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]")))
    return int.from_bytes(hashlib.sha256(source).digest()[:4]) >> 1


if __name__ == "__main__":
    build(sys.argv[1:])
