"""Converts a RAM buffer to plain values and back, for libraries that save with `pickle`.

The values are the files of a store, so they outlast changes to our classes.
"""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stitcher._src.api.buffer import EpisodeBuffer


def freeze(buffer: EpisodeBuffer) -> dict[str, Any]:
    """Returns the compressed store, with its running episodes and random state, as plain values."""
    with tempfile.TemporaryDirectory() as folder:
        token = buffer.checkpoint()
        buffer.save(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    return {"token": token, "files": files}


def thaw(frozen: Mapping[str, Any], make: Callable[..., EpisodeBuffer]) -> EpisodeBuffer:
    """Rebuilds a RAM buffer. `make` is `EpisodeBuffer` with all but `load` and `resume` bound."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in frozen["files"].items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
        return make(load=folder, resume=frozen["token"])
