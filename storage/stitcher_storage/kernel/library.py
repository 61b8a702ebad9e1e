"""How the kernel's C is built and loaded. The build runs this file alone, with no NumPy."""

import ctypes
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).parent
FILE = FOLDER / "libkernel.so"
FLAGS = ("-std=c11", "-O2", "-shared", "-pthread", "-fPIC", "-fvisibility=hidden")


def command(compiler: Sequence[str], target: Path) -> list[str]:
    """The command line that builds the library."""
    sources = map(os.fspath, sorted(FOLDER.glob("*.c")))
    return [*compiler, *FLAGS, f"-DSOURCE_DIGEST={_digest()}", *sources, "-o", os.fspath(target)]


def load(kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """The library. One from other source is refused, since it may lay its structs out otherwise."""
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
