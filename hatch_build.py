"""Compiles the kernel for a wheel, or in place for an editable install."""

import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNEL = runpy.run_path(str(Path(__file__).parent / "storage/stitcher_storage/kernel/library.py"))
# Without the flag, Zig would build for this very processor.
ZIG = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-s"]


def own_compiler() -> list[str] | None:
    """`$CC` or `cc`, if that can build a library. On a bare macOS, `cc` exists and cannot."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("#include <string.h>\n")
        command = [*compiler, *KERNEL["FLAGS"], "probe.c", "-o", "probe.so"]
        try:
            subprocess.run(command, cwd=folder, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
    return compiler


class BuildKernel(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if own_compiler() else ["ziglang>=0.13"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library, compiler = KERNEL["FILE"], own_compiler() or ZIG
        # An editable install replaces the library in one step, since a process may have it open.
        self._folder = tempfile.TemporaryDirectory(
            dir=library.parent if version == "editable" else None
        )
        KERNEL["build"](compiler, built := Path(self._folder.name, library.name))
        if version == "editable":
            built.replace(library)
        else:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["force_include"][str(built)] = f"stitcher_storage/kernel/{library.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
