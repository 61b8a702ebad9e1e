"""How much more memory this process can take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def room() -> int:
    """The bytes left under the tightest limit: RAM and swap, a cgroup's, or that of `ulimit`.

    Other processes' memory is not counted, so that the answer does not fluctuate with them.
    """
    process = psutil.Process()
    used = process.memory_info()
    held = used.rss - getattr(used, "shared", 0)  # The system can drop the pages of mapped files.
    ram = min([psutil.virtual_memory().total, *_cgroup_limits()])
    rooms = [ram + psutil.swap_memory().total - held]
    if hasattr(process, "rlimit"):
        for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                rooms.append(limit - size)
    return max(int(min(rooms)), 0)


def _cgroup_limits() -> Iterator[int]:
    """Yields the limits of this process's cgroup and its ancestors, as Slurm or containers set."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents) if name else ():
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                yield int((_CGROUPS / controllers / folder / str(name)).read_text())
