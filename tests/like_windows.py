"""Takes from a process the file calls that Windows lacks. Import it before `stitcher`."""

import os
import shutil
import sys

assert "stitcher_storage" not in sys.modules
_open = os.open


def _open_no_folder(path, *arguments, **options):
    if os.path.isdir(path):  # noqa: PTH112
        raise PermissionError(13, "Permission denied", path)
    return _open(path, *arguments, **options)


sys.modules["fcntl"] = None
os.open, shutil._use_fd_functions = _open_no_folder, False
for name in ("O_SYNC", "RWF_NOWAIT", "pread", "preadv", "pwrite", "sched_getaffinity"):
    delattr(os, name)
