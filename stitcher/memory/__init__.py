"""The memory benchmark, on your own store or frames. docs/memory.md gives the method."""

import lazy_loader

# A process that measures a peer imports this package, and must not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
