"""A compressed replay buffer with hindsight relabeling, for JAX and large observations.

`__init__.pyi` lists the public names. Each is imported when it is first used, so that the command
line starts without JAX.
"""

from pkgutil import iter_modules as _iter_modules

import lazy_loader as _lazy_loader

__getattr__, _, _names = _lazy_loader.attach_stub(__name__, __file__)

# `import *` and `help` touch every name, and some modules need a package that is optional.
_unlisted = {module.name for module in _iter_modules(__path__)} - {"craftax", "packing"}
__all__ = [name for name in _names if name not in _unlisted]


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
