"""The `stitcher` command. Only the chosen subcommand is imported, so that `info` needs no JAX."""

import os
import pkgutil
import sys
from collections.abc import Sequence

from stitcher.cli._arguments import parser
from stitcher.cli._printing import printable

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand, and returns its exit code."""
    args = parser().parse_args(argv)
    try:
        code: int = pkgutil.resolve_name(args.run)(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # As in `stitcher episodes PATH | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ImportError, LookupError, OSError, TypeError, ValueError) as error:
        print("stitcher: error:", printable(" ".join(str(error).splitlines())), file=sys.stderr)
        return 1
    return code
