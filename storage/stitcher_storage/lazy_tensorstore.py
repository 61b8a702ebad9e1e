"""`tensorstore`, imported on first use: that takes most of a second, and a commit needs none."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["ts"]


class _Lazy:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("tensorstore"), name)


if TYPE_CHECKING:
    import tensorstore as ts
else:
    ts = _Lazy()
